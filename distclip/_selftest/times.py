"""This file times each back end beside torch, on gradients with GPT-2's shapes, and advises which to use."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

import distclip
from distclip._kernels.foreach import ForeachBackEnd
from distclip._kernels.interface import BackEnd
from distclip._selftest.machine import parameters_with, synchronize, using_kernels

_ROUNDS = 15
_SECONDS = 2.0  # after which a case gets no more rounds
_GAP = 128  # Elements from one timed gradient's start to the next are a multiple of this, as from CUDA's allocator.

_Call = Callable[[], object]


def time_cases(
    buffer: Tensor, params: list[Tensor], kinds: list[type[BackEnd]]
) -> Iterator[tuple[str, dict[str, float]]]:
    """Each case with its median seconds: for torch, for each kind of kernels, and for the floor."""
    for label, (theirs, ours, floor) in _cases(buffer, params).items():
        calls: dict[str, tuple[_Call, type[BackEnd]]] = {kind.name: (ours, kind) for kind in kinds}
        calls.update(torch=(theirs, ForeachBackEnd), floor=(floor, ForeachBackEnd))  # These two ignore the switch.
        yield label, _medians(calls, buffer)


def gpt2_gradients(memory: int, device: torch.device) -> tuple[Tensor, list[Tensor]]:
    """One buffer of at most `memory` bytes, and parameters whose gradients lie apart in it. Rows are cut to fit."""
    w = 768
    block = [(w,), (w,), (3 * w, w), (3 * w,), (w, w), (w,), (w,), (w,), (4 * w, w), (4 * w,), (w, 4 * w), (w,)]
    whole = [(50257, w), (1024, w), (w,), (w,), *12 * block]
    divisor = math.ceil(sum(map(math.prod, whole)) / max(memory // 4 - _GAP * len(whole), 2**14))
    shapes = [(rows // divisor, *rest) for rows, *rest in whole if rows >= divisor]
    lengths = [(math.prod(shape) // _GAP + 1) * _GAP for shape in shapes]
    buffer = torch.empty(sum(lengths), dtype=torch.float32, device=device)
    runs = zip(buffer.split(lengths), shapes, strict=True)
    return buffer, parameters_with([run[: math.prod(shape)].view(shape).detach() for run, shape in runs])


def _cases(buffer: Tensor, params: list[Tensor]) -> dict[str, tuple[_Call, ...]]:
    """torch's call, ours, and the floor. Every gradient element is 1."""
    cases: dict[str, tuple[_Call, ...]] = {}
    floors: list[_Call] = [buffer.sum, lambda: (buffer.sum(), buffer.mul_(0.5))]
    for state, limit, floor in zip(["below the limit", "clipped"], [1e9, 1.0], floors, strict=True):
        theirs = partial(nn.utils.clip_grad_norm_, params, limit)
        cases[f"clip_grad_norm_, {state}"] = theirs, partial(distclip.clip_grad_norm_, params, limit), floor
        cases[f"Clipper with Norm, {state}"] = theirs, distclip.Clipper(params, distclip.Norm(limit)).clip, floor
    by_value = [partial(module.clip_grad_value_, params, 0.5) for module in (nn.utils, distclip)]
    cases["clip_grad_value_, clipped"] = *by_value, partial(buffer.mul_, 0.5)
    return cases


def _medians(calls: dict[str, tuple[_Call, type[BackEnd]]], buffer: Tensor) -> dict[str, float]:
    """Seconds from an idle device to an idle device. The calls take turns, and the first round only warms up."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.perf_counter() + _SECONDS
    for round_ in range(1 + _ROUNDS):
        for name, (call, kind) in calls.items():
            with using_kernels(kind):
                buffer.fill_(1)
                synchronize(buffer.device)
                start = time.perf_counter()
                call()
                synchronize(buffer.device)
                times[name].append(time.perf_counter() - start)
        if round_ >= 3 and time.perf_counter() > deadline:
            break
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def advice_from(times: list[dict[str, float]]) -> str:
    ratio = statistics.geometric_mean(row["foreach"] / row["triton"] for row in times)
    if ratio > 1:
        return f"Set DISTCLIP_KERNELS=triton on all ranks: it is right here, and {ratio:.2f} times as quick as foreach."
    return f"Do not set DISTCLIP_KERNELS=triton: it is right here, but only {ratio:.2f} times as quick as foreach."
