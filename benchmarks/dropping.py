"""The time and memory that `drop_outliers` adds to a GPT-2-like training step: python benchmarks/dropping.py"""

import argparse
import itertools
import logging
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F

import distclip
from memory import MIB, largest
from processes import default_ranks, join, launch, leave
from tables import hardware, markdown, spread
from turns import take_turns

OFF, ON = "off", "drop_outliers=True"
WARM_UP_PASSES = 20


class Transformer(nn.Module):
    """Its blocks have GPT-2's shapes at a width of 768, and its head is tied."""

    def __init__(self, width: int, depth: int, vocabulary: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, max(width // 64, 1), 4 * width, **options) for _ in range(depth))
        )

    def forward(self, tokens: Tensor) -> Tensor:
        logits = F.linear(self.blocks(self.tokens(tokens)), self.tokens.weight)
        return F.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())


class Training:
    def __init__(self, args: argparse.Namespace, drops: bool, device: torch.device) -> None:
        torch.manual_seed(0)
        self.model = Transformer(args.width, args.depth, args.vocabulary).to(device)
        if args.layouts == ["FSDP2"]:
            mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
            for module in (*self.model.blocks, self.model):
                fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.0, fused=True)  # Every step is the same.
        self.clipper = distclip.Clipper(self.model, distclip.Norm(1.0), drop_outliers=drops)
        self.tokens = torch.randint(args.vocabulary, (1, args.tokens), device=device)
        for _ in range(WARM_UP_PASSES if drops else 1):  # Short passes have larger norms, so none is dropped later.
            self.model(self.tokens[:, :2]).backward()
        self.clipper.clip()

    def step(self) -> None:
        self.optimizer.zero_grad()
        self.model(self.tokens).backward()
        self.clipper.step(self.optimizer)

    def peak(self, factor: float) -> float:
        """The MiB of tensors that a pass with this weight adds at most, on the worst rank."""
        self.optimizer.zero_grad()
        # The resident size would show malloc's habits, which hide a difference of one gradient.
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            (self.model(self.tokens) * factor).backward()
        self.clipper.clip()
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
        return largest(max(itertools.accumulate(changes)) / MIB, self.tokens.device)


def main(args: argparse.Namespace) -> None:
    logging.getLogger("distclip").setLevel(logging.ERROR)
    device = join()
    runs = {OFF: Training(args, False, device), ON: Training(args, True, device)}
    times = take_turns({name: run.step for name, run in runs.items()}, args.rounds, device, lambda _: None)
    peaks = {name: [run.peak(1.0), run.peak(torch.nan)] for name, run in runs.items()}
    if (dropped := runs[ON].clipper.metrics()["dropped"]) != 1:
        raise AssertionError(f"Only the pass that is NaN should have been dropped, but {dropped} were.")
    if dist.get_rank() == 0:
        params = list(runs[ON].model.parameters())
        model = f"{sum(map(Tensor.numel, params)):,} parameters in {len(params)} tensors, {args.tokens} tokens a pass"
        print(
            f"### {args.layouts[0]}, ranks: {dist.get_world_size()}; {model}; {hardware()}; torch {torch.__version__}"
        )
        lines = [
            [name, spread(times[name]), f"{times[name][1] / times[OFF][1]:.3f}", *(f"{mib:.0f}" for mib in peaks[name])]
            for name in runs
        ]
        print("\n" + markdown(["Clipper", "Step, ms", "Over off", "Sound pass, peak MiB", "Bad pass, peak MiB"], lines))
        print(f"The largest gradient has {max(map(Tensor.numel, params)) * 4 / MIB:.0f} MiB.\n")
    leave()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=["plain", "FSDP2"], default=["plain", "FSDP2"])
    sizes = {"width": 768, "depth": 1, "vocabulary": 4096, "tokens": 512, "rounds": 15}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    if min(getattr(args, name) for name in sizes) < 1 or args.rounds < 2:
        parser.error("--rounds must be 2 or more, and the sizes 1 or more")
    if "LOCAL_RANK" in os.environ:
        main(args)
    else:
        flags = [f"--{name}={getattr(args, name)}" for name in sizes]
        for layout in args.layouts:
            launch(
                default_ranks() if layout == "FSDP2" else 1, __file__, *flags, "--layouts", layout, OMP_NUM_THREADS="1"
            )
