"""Time several calls in turns, so that a machine's drift reaches all of them alike."""

import random
import signal
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from contenders import COMPILED, Calls, Case, changes_gradients
from shapes import local
from tables import Row

WARM_UP = 2


def take_turns(
    calls: Calls,
    rounds: int,
    device: torch.device,
    after: Callable[[str], object],
    clock: Callable[[], float] = time.perf_counter,
) -> Row:
    """The quartiles of each call's milliseconds on the slowest rank, from an idle device to an idle device."""
    is_alone = dist.get_backend() == "fake"
    meet = (lambda: None) if is_alone else dist.barrier
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    times: dict[str, list[float]] = {name: [] for name in calls}
    shuffler = random.Random(0)
    for _ in range(WARM_UP + rounds):
        for name in shuffler.sample(sorted(calls), len(calls)):
            meet()
            wait()
            start = clock()
            calls[name]()
            wait()
            times[name].append(1000 * (clock() - start))
            meet()  # A quick rank's `after` must not take memory bandwidth from a slow one.
            after(name)
    slowest = torch.tensor([row[WARM_UP:] for row in times.values()], device=device)
    if not is_alone:
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
    quartiles = (statistics.quantiles(row, method="inclusive") for row in slowest.tolist())
    return dict(zip(times, quartiles, strict=True))


def time_case(case: Case, calls: Calls, params: list[Tensor], rounds: int, compile_seconds: int = 0) -> Row:
    """Every call starts from the same gradients, and must clip them or not as the case says."""
    grads = [local(param.grad) for param in params]
    saved = [grad.clone() for grad in grads]
    now, before = (max(tensors, key=Tensor.numel).view(-1)[:4096] for tensors in (grads, saved))

    def check_and_restore(name: str) -> None:
        changed = not torch.equal(now, before)
        if name != "floor" and changed != changes_gradients(case):
            raise AssertionError(f"{name} did {'' if changed else 'not '}clip in the row '{case}'.")
        torch._foreach_copy_(grads, saved)

    failed: Row = {}
    if COMPILED in calls:
        if reason := _failure(calls[COMPILED], compile_seconds):
            failed[COMPILED] = reason
        torch._foreach_copy_(grads, saved)
    working = {name: call for name, call in calls.items() if name not in failed}
    return take_turns(working, rounds, now.device, check_and_restore) | failed


class _TooSlow(BaseException):
    """Not an `Exception`, which the compiler would catch in places."""


def _failure(first_call: Callable[[], object], seconds: int) -> str | None:
    def give_up(*_: object) -> None:
        raise _TooSlow

    previous = signal.signal(signal.SIGALRM, give_up)
    signal.alarm(seconds)
    try:
        first_call()
    except _TooSlow:
        return f"did not compile in {seconds} s"
    except Exception as error:
        return " ".join(f"did not compile: {type(error).__name__}: {error}".split())[:200]
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)
    return None
