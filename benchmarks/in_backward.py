"""`backward_and_step` beside torch's whole step and beside two backward passes: python benchmarks/in_backward.py

A step includes its forward pass. All ways take turns on one model and one optimizer. On the CPU a time is the process's
own CPU time, on the slowest rank. The peak counts the weights, the optimizer's state and all tensors of a step.
"""

import argparse
import functools
import itertools
import os
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

import distclip
from dropping import Transformer
from memory import MIB, largest
from processes import default_ranks, join, launch, leave
from shapes import local
from tables import hardware, markdown, spread
from turns import take_turns

TORCH, TWO_PASSES = "torch", "two passes"
LIMIT = 0.01  # Every step is clipped.
OPTIMIZERS = {"SGD": torch.optim.SGD, "Adafactor": torch.optim.Adafactor, "AdamW": torch.optim.AdamW}
# Width, depth and vocabulary. "large" has 85M parameters in its blocks, and "many" has 997 tensors.
MODELS = {"large": (768, 12, 256), "many": (16, 83, 256)}


class Training:
    def __init__(self, model: nn.Module, optimizer: str, tokens: Tensor) -> None:
        self.model = model
        self.params = list(model.parameters())
        self.tokens = tokens
        self.optimizer = OPTIMIZERS[optimizer](self.params, lr=1e-6)
        self.clipper = distclip.Clipper(model, distclip.Norm(LIMIT))

    def whole_step(self) -> None:
        self.model(self.tokens).backward()
        nn.utils.clip_grad_norm_(self.params, LIMIT)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def in_backward(self, **options: float) -> None:
        self.clipper.backward_and_step(self.model(self.tokens), self.optimizer, **options)

    def two_passes(self) -> None:
        """As LOMO does: one pass for the norm, and one in which each tensor is scaled and stepped."""
        norms = []

        def measure(param: Tensor) -> None:
            norms.append(torch.linalg.vector_norm(param.grad))
            param.grad = None

        def step(param: Tensor) -> None:
            param.grad.mul_(factor)
            group["params"] = [param]
            self.optimizer.step()
            param.grad = None

        (group,) = self.optimizer.param_groups
        loss = self.model(self.tokens)
        self._backward(loss, measure, retain_graph=True)
        factor = (LIMIT / torch.linalg.vector_norm(torch.stack(norms))).clamp(max=1)
        self._backward(loss, step)
        group["params"] = self.params

    def _backward(self, loss: Tensor, hook: Callable[[Tensor], None], **options: bool) -> None:
        handles = [param.register_post_accumulate_grad_hook(hook) for param in self.params]
        loss.backward(**options)
        for handle in handles:
            handle.remove()

    def peak(self, step: Callable[[], None]) -> float:
        """In MiB, on the worst rank. The resident size would show malloc's habits."""
        state = [value for each in self.optimizer.state.values() for value in each.values() if torch.is_tensor(value)]
        lasting = sum(local(tensor).nbytes for tensor in self.params + state)
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            step()
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
        return largest((lasting + max(itertools.accumulate(changes))) / MIB, self.tokens.device)


def compare(training: Training, args: argparse.Namespace) -> list[list[str]]:
    steps = {TORCH: training.whole_step}
    for cap in args.caps or ():
        steps[f"buckets of {cap:g} MiB"] = functools.partial(training.in_backward, bucket_cap_mb=cap)
    if not args.caps:
        steps["`backward_and_step`"] = training.in_backward
    if args.layouts == ["plain"]:
        steps[TWO_PASSES] = training.two_passes
    device = training.tokens.device
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    times = take_turns(steps, args.rounds, device, lambda _: None, clock)
    peaks = {name: training.peak(step) for name, step in steps.items()}
    return [
        [
            name,
            spread(times[name], 0),
            f"{times[name][1] / times[TORCH][1]:.2f}",
            f"{peaks[name]:.0f}",
            f"{peaks[name] / peaks[TORCH]:.2f}",
        ]
        for name in steps
    ]


def main(args: argparse.Namespace) -> None:
    device = join()
    for name in args.models:
        torch.manual_seed(0)
        width, depth, vocabulary = MODELS[name]
        model = Transformer(width, depth, vocabulary).to(device)
        if args.layouts == ["FSDP2"]:
            mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
            for module in (*model.blocks, model):
                fully_shard(module, mesh=mesh)
        tokens = torch.randint(vocabulary, (1, args.tokens), device=device)
        lines = [[kind, *line] for kind in args.optimizers for line in compare(Training(model, kind, tokens), args)]
        if dist.get_rank() == 0:
            params = list(model.parameters())
            about = f"{sum(map(Tensor.numel, params)):,} parameters in {len(params)} tensors, {args.tokens} tokens"
            setting = f"{hardware()}; torch {torch.__version__}"
            print(f"### {args.layouts[0]}, ranks: {dist.get_world_size()}; {about}; {setting}\n")
            header = ["Optimizer", "Step", "ms", "Over torch's", "Peak MiB", "Over torch's"]
            print(markdown(header, lines), flush=True)
    leave()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=["plain", "FSDP2"], default=["plain", "FSDP2"])
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--optimizers", nargs="+", choices=list(OPTIMIZERS), default=list(OPTIMIZERS))
    parser.add_argument("--caps", nargs="+", type=float, help="sizes of bucket in MiB, in place of the default")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if args.rounds < 2 or args.tokens < 1:
        parser.error("--rounds must be 2 or more, and --tokens 1 or more")
    if "LOCAL_RANK" in os.environ:
        main(args)
    else:
        flags = ["--models", *args.models, "--optimizers", *args.optimizers, "--tokens", args.tokens]
        flags += ["--rounds", args.rounds, *(["--caps", *args.caps] if args.caps else [])]
        for layout in args.layouts:
            ranks = default_ranks() if layout == "FSDP2" else 1
            launch(ranks, __file__, *flags, "--layouts", layout, OMP_NUM_THREADS="1")
