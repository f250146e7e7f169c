"""`distclip selftest`: whether the kernels are right on this machine, and whether Triton's are the quicker ones.

It stores nothing and changes no default, because ranks that chose their kernels apart would drift apart.
"""

from __future__ import annotations

import math
import os
import platform
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

import distclip
from distclip._kernels import variants
from distclip._kernels.cpu import CpuBackEnd
from distclip._kernels.devices import CPU
from distclip._kernels.foreach import ForeachBackEnd
from distclip._kernels.interface import BackEnd
from distclip._kernels.triton import launcher
from distclip._kernels.triton.back_end import TritonBackEnd
from distclip._kernels.variants import GuardedTensors, WrongResultError, dtype_name

_ROUNDS, _SECONDS = 15, 2.0  # A row of the table ends after that many rounds or seconds.
_CPU_BYTES, _INTERPRETER_BYTES = 2**27, 2**18
_GAP = 128  # Elements from one timed gradient's start to the next are a multiple of this, as from CUDA's allocator.

_Call = Callable[[], object]


class _Machine(NamedTuple):
    device: torch.device
    kinds: list[type[BackEnd]]  # The back ends to check and time.
    memory: int  # Bytes for the timed gradients.
    description: str
    advice: str | None  # `None` if it depends on the times.


def main() -> int:
    machine = _machine()
    print(machine.description, end="\n\n", flush=True)
    for kind in machine.kinds:
        if failure := _first_failure(kind, machine.device):
            print(f"FAILED: {failure}")
            print(f"Do not set DISTCLIP_KERNELS=triton or trust the {kind.name} kernels here, and please report this.")
            return 1
    times = _time(machine)
    print(f"\n{machine.advice or _advice(times)}")
    return 0


def _machine() -> _Machine:
    versions = f"distclip {distclip.__version__}, Python {platform.python_version()}, torch {torch.__version__}"
    try:
        kernels = launcher.kernels()
        versions += f", Triton {kernels.triton.__version__}"
    except Exception as error:  # It is missing wherever torch does not bring it along.
        kernels = None
        versions += f", no Triton ({error})"
    if kernels is not None and kernels.INTERPRETED:
        text = "TRITON_INTERPRET is set, so this runs Triton's interpreter on the CPU. Its times say nothing of a GPU."
        advice = "Do not set DISTCLIP_KERNELS=triton yet: run this on your GPU, without TRITON_INTERPRET."
        return _Machine(CPU, [TritonBackEnd, ForeachBackEnd], _INTERPRETER_BYTES, f"{versions}\n{text}", advice)
    if not torch.cuda.is_available():
        text = f"No CUDA GPU was found, so this runs the CPU kernels (threads: {torch.get_num_threads()})."
        advice = "Do not set DISTCLIP_KERNELS=triton: it is for CUDA GPUs, and the CPU kernels are the default here."
        return _Machine(CPU, [CpuBackEnd, ForeachBackEnd], _CPU_BYTES, f"{versions}\n{text}", advice)
    device = torch.device("cuda", torch.cuda.current_device())
    free = torch.cuda.mem_get_info(device)[0]
    text = f"{versions}, CUDA {torch.version.cuda}\n{torch.cuda.get_device_name(device)}, {free / 2**30:.1f} GiB free"
    memory = free // 11  # With the kernels' own vectors, that stays within a tenth.
    if kernels is None:
        return _Machine(device, [ForeachBackEnd], memory, text, "Do not set DISTCLIP_KERNELS=triton: it did not load.")
    return _Machine(device, [TritonBackEnd, ForeachBackEnd], memory, text, None)


def _served_by(kind: type[BackEnd]) -> AbstractContextManager[Any]:
    return mock.patch.dict(os.environ, DISTCLIP_KERNELS="auto" if kind is CpuBackEnd else kind.name)


def _synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)


# Results


def _first_failure(kind: type[BackEnd], device: torch.device) -> str | None:
    """It stops at the first, because a fault on a GPU makes everything after it fail too."""
    groups = {dtype_name(dtype): variants.checks(kind, dtype, device) for dtype in launcher.DTYPES}
    # Last, since a function first runs Triton's short trial, which would not say which variant is wrong.
    groups["unsharded functions"] = {
        f"{name} on {' and '.join(map(dtype_name, dtypes))}": partial(_has_torchs_bits, name, dtypes, kind, device)
        for name in ("clip_grad_norm_", "clip_grad_value_")
        for dtypes in [*[(dtype,) for dtype in launcher.DTYPES], launcher.DTYPES]
    }
    for group, checks in groups.items():
        for name, check in checks.items():
            try:
                check()
                _synchronize(device)
            except Exception as error:
                cause = error if isinstance(error, WrongResultError) else f"{type(error).__name__}: {error}"
                return f'{kind.name} kernels, {group}, "{name}": {cause}'
        print(f"{kind.name} kernels, {group}: all {len(checks)} checks pass", flush=True)
    return None


def _has_torchs_bits(name: str, dtypes: tuple[torch.dtype, ...], kind: type[BackEnd], device: torch.device) -> None:
    results = []
    for module in (distclip, nn.utils):
        samples = [GuardedTensors(dtype, device) for dtype in dtypes]
        with _served_by(kind):
            getattr(module, name)(_parameters([grad for sample in samples for grad in sample.tensors]), 0.37)
        results.append([sample.buffer for sample in samples])
    if not all(map(torch.equal, *results)):
        raise WrongResultError("its bits differ from torch's")


def _parameters(grads: list[Tensor]) -> list[Tensor]:
    """No call reads the weights, so they share the gradients' memory."""
    params: list[Tensor] = [nn.Parameter(grad) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    return params


# Times


def _time(machine: _Machine) -> list[dict[str, float]]:
    """Print a table of median times, and return its rows."""
    buffer, params = _gpt2(machine.memory, machine.device)
    columns = ["torch", *[kind.name for kind in reversed(machine.kinds)], "floor"]
    print(f"\nMilliseconds for {len(params)} float32 gradients after GPT-2's shapes, {buffer.nbytes / 2**20:.2f} MiB.")
    print("The floor is the memory traffic alone, on one tensor.")
    print(f"{'':34}" + "".join(f"{column:>10}" for column in columns))
    table = []
    for label, (theirs, ours, floor) in _cases(buffer, params).items():
        calls: dict[str, tuple[_Call, type[BackEnd]]] = {kind.name: (ours, kind) for kind in machine.kinds}
        calls.update(torch=(theirs, ForeachBackEnd), floor=(floor, ForeachBackEnd))  # These two ignore the switch.
        table.append(_medians(calls, buffer))
        print(f"{label:34}" + "".join(f"{1000 * table[-1][column]:10.3f}" for column in columns), flush=True)
    return table


def _gpt2(memory: int, device: torch.device) -> tuple[Tensor, list[Tensor]]:
    """One buffer of at most `memory` bytes, and parameters whose gradients lie apart in it. Rows are cut to fit."""
    w = 768
    block = [(w,), (w,), (3 * w, w), (3 * w,), (w, w), (w,), (w,), (w,), (4 * w, w), (4 * w,), (w, 4 * w), (w,)]
    whole = [(50257, w), (1024, w), (w,), (w,), *12 * block]
    divisor = math.ceil(sum(map(math.prod, whole)) / max(memory // 4 - _GAP * len(whole), 2**14))
    shapes = [(rows // divisor, *rest) for rows, *rest in whole if rows >= divisor]
    lengths = [(math.prod(shape) // _GAP + 1) * _GAP for shape in shapes]
    buffer = torch.empty(sum(lengths), dtype=torch.float32, device=device)
    runs = zip(buffer.split(lengths), shapes, strict=True)
    return buffer, _parameters([run[: math.prod(shape)].view(shape).detach() for run, shape in runs])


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
            with _served_by(kind):
                buffer.fill_(1)
                _synchronize(buffer.device)
                start = time.perf_counter()
                call()
                _synchronize(buffer.device)
                times[name].append(time.perf_counter() - start)
        if round_ >= 3 and time.perf_counter() > deadline:
            break
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def _advice(times: list[dict[str, float]]) -> str:
    ratio = statistics.geometric_mean(row["foreach"] / row["triton"] for row in times)
    if ratio > 1:
        return f"Set DISTCLIP_KERNELS=triton on all ranks: it is right here, and {ratio:.2f} times as quick as foreach."
    return f"Do not set DISTCLIP_KERNELS=triton: it is right here, but only {ratio:.2f} times as quick as foreach."
