"""What combined rules, a history and `by_rank` cost beside `Norm`: python benchmarks/overheads.py

The models compute almost nothing, so `by_rank` adds a larger share to their backward pass than to a real one.
"""

import argparse
import functools
import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

import distclip
from contenders import Case, changes_gradients, two_norms
from memory import MIB, in_use, largest
from processes import default_ranks, join, launch, leave
from shapes import MODELS, build, gpt2
from tables import Row, hardware, markdown, spread
from turns import take_turns, time_case

HISTORY = 1000


def of_clipping(case: Case, model: nn.Module, rounds: int) -> Row:
    limit = 1.0 if changes_gradients(case) else 1e9
    clippers = {
        "Norm": distclip.Clipper(model, distclip.Norm(limit)),
        "Chain(SkipSpikes(), Norm)": distclip.Clipper(
            model, distclip.Chain(distclip.SkipSpikes(), distclip.Norm(limit))
        ),
        "Groups, two norms": distclip.Clipper(model, two_norms(model, limit)),
        f"history={HISTORY}": distclip.Clipper(model, distclip.Norm(limit), history=HISTORY),
    }
    return time_case(case, {name: each.clip for name, each in clippers.items()}, list(model.parameters()), rounds)


def of_by_rank(make: Callable[[], nn.Module], rounds: int, device: torch.device) -> Row:
    """Each contender has a model of its own, because `by_rank` hooks into it."""
    models = {f"history={HISTORY}": make(), "by_rank=True": make()}
    clippers = {
        name: distclip.Clipper(model, distclip.Norm(1.0), history=HISTORY, by_rank=name == "by_rank=True")
        for name, model in models.items()
    }
    losses = {}

    def forward(name: str) -> None:
        models[name].zero_grad()
        losses[name] = models[name](torch.zeros((), device=device))

    def backward_and_clip(name: str) -> None:
        losses.pop(name).backward()
        clippers[name].clip()

    for name in models:
        forward(name)
    return take_turns({name: functools.partial(backward_and_clip, name) for name in models}, rounds, device, forward)


def growth(layout: str, steps: int, device: torch.device) -> float:
    """The MiB that the worst rank gains in `steps` steps, once a ring a quarter as long is full."""
    model = build(gpt2(16, 1, 256, 64), layout, torch.float32, device)
    clipper, marks = distclip.Clipper(model, distclip.Norm(1.0), history=steps // 4, by_rank=True), []
    for count in (steps // 4, steps):
        for _ in range(count):
            model.zero_grad()
            model(torch.zeros((), device=device)).backward()
            clipper.clip()
        marks.append(in_use(device))
    return largest((marks[1] - marks[0]) / MIB, device)


def main(args: argparse.Namespace) -> None:
    device, (layout,) = join(), args.layouts
    make = functools.partial(build, MODELS[args.model], layout, torch.float32, device)
    model = make()
    rows = {name: of_clipping(Case(args.model, name), model, args.rounds) for name in ("below the limit", "clipped")}
    del model
    rows["backward, then clipped"] = of_by_rank(make, args.rounds, device)
    gained = growth(layout, args.steps, device)

    lines = []
    for case, row in rows.items():
        first = next(iter(row.values()))
        lines += [[case, name, spread(times), f"{times[1] / first[1]:.2f}"] for name, times in row.items()]
    if dist.get_rank() == 0:
        print(f"### {args.model}, {layout}, ranks: {dist.get_world_size()}; {hardware()}; torch {torch.__version__}\n")
        print(markdown(["Case", "Clipper", "ms", "Over the case's first"], lines))
        print(f"Growth over {args.steps:,} steps with a full history of {args.steps // 4:,}: {gained:.2f} MiB\n")
    leave()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=list(MODELS), default="GPT-2")
    parser.add_argument("--layouts", nargs="+", choices=["plain", "FSDP2"], default=["plain", "FSDP2"])
    parser.add_argument("--rounds", type=int, default=15, help="timed calls of each contender")
    parser.add_argument("--steps", type=int, default=4 * HISTORY, help="steps over which memory is watched")
    args = parser.parse_args()
    if args.rounds < 2 or args.steps < 4:
        parser.error("--rounds must be 2 or more, and --steps 4 or more")
    if "LOCAL_RANK" in os.environ:
        main(args)
    else:
        flags = ["--model", args.model, "--rounds", args.rounds, "--steps", args.steps]
        for layout in args.layouts:
            ranks = default_ranks() if layout == "FSDP2" else 1
            launch(ranks, __file__, *flags, "--layouts", layout, OMP_NUM_THREADS="1")
