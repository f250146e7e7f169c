"""Time all contenders of one layout. speed.py starts this under torchrun: timing.py LAYOUT ROUNDS MODELS OUTPUT"""

import itertools
import json
import random
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from contenders import CASES, Case, changes_gradients, contenders, floor
from processes import join, leave
from shapes import MODELS, build, local

WARM_UP = 2


def time_case(case: Case, model: nn.Module, layout: str, rounds: int, device: torch.device) -> dict[str, list[float]]:
    """The quartiles of each contender's milliseconds on the slowest rank."""
    grads = [local(param.grad) for param in model.parameters()]
    saved = [grad.clone() for grad in grads]
    calls = contenders(case, model, layout) | {"floor": floor(case, list(model.parameters()))}
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    times: dict[str, list[float]] = {name: [] for name in calls}
    shuffler = random.Random(0)
    # Small models are quick and noisy, so they get more rounds.
    for _ in range(WARM_UP + rounds * (3 if case.model == "many" and case.operation != "AGC" else 1)):
        for name in shuffler.sample(sorted(calls), len(calls)):
            dist.barrier()
            wait()
            start = time.perf_counter()
            calls[name]()
            wait()
            times[name].append(1000 * (time.perf_counter() - start))
            dist.barrier()  # A quick rank's copying must not take memory bandwidth from a slow one.
            changed = not torch.equal(grads[-2][:64], saved[-2][:64])
            if name != "floor" and changed != changes_gradients(case):
                raise AssertionError(f"{name} did {'' if changed else 'not '}clip in the row '{case}'.")
            torch._foreach_copy_(grads, saved)
    slowest = torch.tensor(list(times.values()), device=device)[:, WARM_UP:].contiguous()
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    quartiles = (statistics.quantiles(row, method="inclusive") for row in slowest.tolist())
    return dict(zip(times, quartiles, strict=True))


def main(layout: str, rounds: str, models: str, output: str) -> None:
    device, rows = join(), {}
    # FSDP1's method only clips norms.
    cases = [case for case in CASES if layout != "FSDP1" or case.operation.endswith(("clipped", "limit"))]
    for (name, dtype), alike in itertools.groupby(cases, lambda case: (case.model, case.dtype)):
        if name in models.split(","):
            model = build(MODELS[name], layout, dtype, device)
            rows |= {str(case): time_case(case, model, layout, int(rounds), device) for case in alike}
    if dist.get_rank() == 0:
        Path(output).write_text(json.dumps(rows))
    leave()


if __name__ == "__main__":
    main(*sys.argv[1:])
