"""Train with 2% bad microbatches on two ranks, in five ways and from three seeds: python examples/drop_outliers.py"""

import argparse
import logging
import math
import os
import random
import re
import statistics
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch import Tensor, nn

import distclip
from corpus import encode, read_text, sample
from job import joined, torchrun_command
from language_model import CONTEXT, LanguageModel

RULES = {
    "Norm(1)": lambda: distclip.Norm(1.0),
    "ZClip()": distclip.ZClip,
    "SkipSpikes, then Norm": lambda: distclip.Chain(distclip.SkipSpikes(), distclip.Norm(1.0)),
    "Dropping, then Norm": lambda: distclip.Norm(1.0),
    "Knowing which were bad": lambda: distclip.Norm(1.0),
}
FAULTS = ["repeated", "nan", "noise"]
RANKS, PASSES, WINDOWS = 2, 4, 4  # Each rank makes 4 passes in a step, of 4 windows each.
BAD_SHARE, EVALUATE_EVERY = 0.02, 10


class Run(NamedTuple):
    losses: dict[int, float]  # held out, by step
    bad: int  # passes, on all ranks
    bad_dropped: int
    sound_dropped: int
    skipped: int  # steps


def bad_loss(model: nn.Module, windows: Tensor, fault: str, vocabulary: int, chance: random.Random) -> Tensor:
    if fault == "repeated":  # A corrupt document: one character, over and over.
        return model(torch.full_like(windows, chance.randrange(vocabulary)))
    if fault == "nan":
        return model(windows) * math.nan
    noise = [chance.randrange(vocabulary) for _ in range(windows.numel())]
    return 100 * model(torch.tensor(noise).view_as(windows).to(windows.device))


class DroppedPasses(logging.Filter):
    """Takes the number of each dropped pass from distclip's log, and keeps the line off the screen."""

    def __init__(self) -> None:
        super().__init__()
        self.numbers: set[int] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        self.numbers.update(map(int, re.findall(r"pass number (\d+)", record.getMessage())))
        return False


def train(name: str, seed: int, args: argparse.Namespace, device: torch.device) -> Run:
    """Every way gets the same weights, data and faults from a seed."""
    tokens, vocabulary = encode(read_text())
    training, held_out = tokens.tensor_split([len(tokens) * 9 // 10])
    held_out = sample(held_out, 64, CONTEXT + 1, torch.Generator().manual_seed(0)).to(device)
    torch.manual_seed(seed)
    model = nn.parallel.DistributedDataParallel(LanguageModel(vocabulary, width=64).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    clipper = distclip.Clipper(model, RULES[name](), drop_outliers=name.startswith("Dropping"))

    stream = RANKS * seed + dist.get_rank()
    generator, chance, losses = torch.Generator().manual_seed(stream), random.Random(stream), {}
    bad: set[int] = set()  # The numbers of the bad passes, to keep score.
    dropped = DroppedPasses()
    logging.getLogger("distclip").addFilter(dropped)
    for step in range(1, args.steps + 1):
        optimizer.zero_grad()
        for place in range(PASSES):
            windows = sample(training, WINDOWS, CONTEXT + 1, generator).to(device)
            is_bad, fault = chance.random() < BAD_SHARE, chance.choice(args.faults)
            details = random.Random(chance.random())
            with nullcontext() if place == PASSES - 1 else model.no_sync():
                if is_bad and not name.startswith("Knowing"):
                    loss = bad_loss(model, windows, fault, vocabulary, details)
                else:
                    loss = model(windows) * (not is_bad)
                (loss / PASSES).backward()
            if is_bad:
                bad.add((step - 1) * PASSES + place + 1)
        clipper.step(optimizer)
        if step % EVALUATE_EVERY == 0 or step == args.steps:
            with torch.no_grad():
                losses[step] = model.module(held_out).item()
    clipper.metrics()  # It waits until every drop has been logged.
    logging.getLogger("distclip").removeFilter(dropped)
    counts = torch.tensor([len(bad), len(dropped.numbers & bad), len(dropped.numbers - bad)], device=device)
    dist.all_reduce(counts)
    return Run(losses, *counts.tolist(), int(clipper.skipped_steps))


def plot(runs: dict[str, list[Run]]) -> Figure:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    curves, ends = figure.subplots(1, 2)
    for row, (name, seeds) in enumerate(runs.items()):
        steps = list(seeds[0].losses)
        means = [statistics.mean(run.losses[step] for run in seeds) for step in steps]
        style = {"color": "black", "linestyle": ":"} if name.startswith("Knowing") else {"color": f"C{row}"}
        curves.plot(steps, means, label=name, **style)
        ends.plot([run.losses[steps[-1]] for run in seeds], [row] * len(seeds), "o", color=style["color"], alpha=0.6)
        ends.plot(means[-1], row, "|", color=style["color"], markersize=22)
    curves.set(xlabel="step", ylabel="held-out loss, mean of the seeds", title="2% of the microbatches are bad")
    curves.legend()
    ends.set_yticks(range(len(runs)), list(runs))
    ends.invert_yaxis()
    ends.set(xlabel="held-out loss", title="At the end: each seed, and their mean")
    return figure


def main(args: argparse.Namespace, device: torch.device) -> None:
    say = print if dist.get_rank() == 0 else lambda *_, **__: None
    runs = {}
    for name in RULES:
        runs[name] = seeds = [train(name, seed, args, device) for seed in range(args.seeds)]
        ends = [run.losses[args.steps] for run in seeds]
        bad, caught, sound, skipped = (sum(counts) for counts in zip(*(run[1:] for run in seeds), strict=True))
        say(
            f"{name:23} held-out loss {statistics.mean(ends):.3f} ({', '.join(f'{end:.3f}' for end in ends)}); "
            f"dropped {caught} of {bad} bad passes and {sound} sound ones; skipped {skipped} steps",
            flush=True,
        )
    if dist.get_rank() == 0:
        args.plot.parent.mkdir(parents=True, exist_ok=True)
        plot(runs).savefig(args.plot, dpi=100)
        say(f"See {args.plot}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS, help="a bad pass has one of these")
    parser.add_argument("--plot", type=Path, default=Path("outputs/dropping.png"))
    args = parser.parse_args()
    if min(args.steps, args.seeds) < 1:
        parser.error("--steps and --seeds must be 1 or more")
    if "LOCAL_RANK" not in os.environ:  # Started by hand, so start again under torchrun.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        os.execv(sys.executable, [sys.executable, *torchrun_command(RANKS), "--", *sys.argv])
    with joined() as device:
        main(args, device)
