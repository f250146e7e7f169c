"""Where a clipping call on many small tensors spends its time: python benchmarks/phases.py [FSDP2|FSDP1]

Each stage is timed by a wrapper, since a profiler's own cost for each call would swamp these.
"""

import collections
import os
import statistics
import sys
import time
from typing import Any

import torch
import torch.distributed as dist

import distclip
from contenders import Case, contenders
from distclip import _functions
from distclip._kernels import Batch
from processes import default_ranks, join, launch, leave
from shapes import MODELS, build, local

STAGES = {
    "read the layout": (_functions, "_table"),
    "unwrap and check the gradients": (_functions, "LocalGradients"),
    "join the gradients, and norm kernels": (Batch, "sum_of_powers"),
    "all-reduce, with waiting for the peer": (dist, "all_reduce"),
    "scaling kernels": (Batch, "scale_"),
    "look for unreduced gradients": (_functions, "refuse_unreachable"),
    "distclip's whole call": (distclip, "clip_grad_norm_"),
}
TIMES: dict[str, list[float]] = collections.defaultdict(list)


def timed(label: str, function: Any) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = function(*args, **kwargs)
        TIMES[label].append(1000 * (time.perf_counter() - start))
        return result

    return wrapper


def main(layout: str) -> None:
    model = build(MODELS["many"], layout, torch.float32, join())
    calls, grads = contenders(Case("many", "clipped"), model, layout), [local(p.grad) for p in model.parameters()]
    originals = {label: getattr(*place) for label, place in STAGES.items()}
    for _ in range(200):
        for name in ("torch", "distclip"):
            for label, place in STAGES.items():
                setattr(*place, timed(label, originals[label]) if name == "distclip" else originals[label])
            torch._foreach_mul_(grads, 2.0)  # so that the call clips
            dist.barrier()
            (calls[name] if name == "distclip" else timed("torch's whole call", calls[name]))()
    if dist.get_rank() == 0:
        print("| Stage, on rank 0 | Median ms | Quartiles |\n| --- | --- | --- |")
        for label in [*STAGES, "torch's whole call"]:
            low, middle, high = statistics.quantiles(TIMES[label])
            print(f"| {label} | {middle:.1f} | {low:.1f} to {high:.1f} |")
    leave()


if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:
        main(sys.argv[1])
    else:
        launch(max(2, default_ranks()), __file__, *sys.argv[1:2] or ["FSDP2"], OMP_NUM_THREADS="1")
