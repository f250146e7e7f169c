"""Memory beyond the gradients, growth over many calls, and scaling with the model: python benchmarks/memory.py

CPU memory is the peak resident size that Linux reports, counted from just after malloc gave its free blocks back.
"""

import argparse
import ctypes
import os
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import distclip
from contenders import two_norms
from processes import default_ranks, join, launch, leave
from shapes import MODELS, build, gpt2, local

RULES = [
    distclip.Norm(1.0),
    distclip.Norm(1.0, "inf"),
    distclip.Value(0.5),
    distclip.AGC(0.5),
    distclip.AGC(0.5, unitwise=True),
    distclip.AutoClip(),
    distclip.ZClip(),
    distclip.SkipSpikes(),
    distclip.Chain(distclip.SkipSpikes(), distclip.Norm(1.0)),
]
MIB = 2**20


def rules(model: torch.nn.Module) -> dict[str, distclip.Rule]:
    return {f"`{rule}`": rule for rule in RULES} | {"`Groups` with two norms": two_norms(model, 1.0)}


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text()).group(1))


def in_use(device: torch.device) -> int:
    """Bytes in use now. The peak starts again from here."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return resident("VmRSS")


def largest(value: float, device: torch.device) -> float:
    dist.all_reduce(tensor := torch.tensor(float(value), device=device), dist.ReduceOp.MAX)
    return tensor.item()


def measure(
    model: torch.nn.Module, call: Callable[[], object], device: torch.device, rounds: int
) -> tuple[float, float]:
    """The peak MiB that a clipping call adds and its median milliseconds, on the worst rank."""
    grads = [local(param.grad) for param in model.parameters()]
    saved, peaks, times = [grad.clone() for grad in grads], [], []
    for _ in range(1 + rounds):
        before = in_use(device)
        dist.barrier()
        start = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(largest(1000 * (time.perf_counter() - start), device))
        peaks.append((torch.cuda.max_memory_allocated() if device.type == "cuda" else resident("VmHWM")) - before)
        torch._foreach_copy_(grads, saved)
    return largest(max(peaks[1:]) / MIB, device), statistics.median(times[1:])  # The first call loads code.


def main(model_name: str, calls: int) -> None:
    device = join()
    say = print if dist.get_rank() == 0 else lambda *_: None

    say(f"| Peak MiB beyond the gradients of {model_name} | float32 | bfloat16 |\n| --- | --- | --- |")
    models = [build(MODELS[model_name], "FSDP2", dtype, device) for dtype in (torch.float32, torch.bfloat16)]
    columns = [
        {name: measure(model, distclip.Clipper(model, rule).clip, device, 2)[0] for name, rule in rules(model).items()}
        for model in models
    ]
    for name in columns[0]:
        say(f"| {name} | {columns[0][name]:.1f} | {columns[1][name]:.1f} |")
    del models

    say("\n| Model | Tensors | Elements | Norm: ms | Norm: MiB | AGC: ms | AGC: MiB |\n" + "| --- " * 7 + "|")
    scale = 10 if model_name == "GPT-2" else 1
    sizes = {
        "many": gpt2(16, 8 * scale, 256, 64),
        "10 times the tensors": gpt2(16, 80 * scale, 256, 64),
        "large": [[(100 * scale, 1024)] * 12],
        "10 times the elements": [[(1000 * scale, 1024)] * 12],
    }
    for name, blocks in sizes.items():
        model = build(blocks, "FSDP2", torch.float32, device)
        params, cells = list(model.parameters()), []
        for rule in (distclip.Norm(1.0), distclip.AGC(0.5)):
            cells += reversed(measure(model, distclip.Clipper(model, rule).clip, device, scale + 1))
        numbers = " | ".join(f"{cell:.1f}" for cell in cells)
        say(f"| {name} | {len(params):,} | {sum(param.numel() for param in params):,} | {numbers} |")

    model = build(gpt2(16, 1, 256, 64), "FSDP2", torch.float32, device)
    clippers, marks = [distclip.Clipper(model, rule) for rule in rules(model).values()], []
    for count in (calls // 10, calls):
        for index in range(count):
            clippers[index % len(clippers)].clip()
        marks.append(in_use(device))
    say(f"\nGrowth over {calls:,} calls, the rules in turn: {largest((marks[1] - marks[0]) / MIB, device):.2f} MiB")
    leave()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=list(MODELS), default="GPT-2")
    parser.add_argument("--calls", type=int, default=10_000)
    args = parser.parse_args()
    if "LOCAL_RANK" in os.environ:
        main(args.model, args.calls)
    else:
        flags = ["--model", args.model, "--calls", args.calls]
        launch(default_ranks(), __file__, *flags, OMP_NUM_THREADS="1")
