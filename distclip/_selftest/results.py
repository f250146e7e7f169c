"""These checks compare each back end's results with float64, and the unsharded functions' bits with torch's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import nn

import distclip
from distclip._kernels import variants
from distclip._kernels.interface import BackEnd
from distclip._kernels.triton import launcher
from distclip._kernels.variants import GuardedTensors, WrongResultError, dtype_name
from distclip._selftest.machine import parameters_with, synchronize, using_kernels


def checks_by_group(kind: type[BackEnd], device: torch.device) -> dict[str, Mapping[str, Callable[[], None]]]:
    groups: dict[str, Mapping[str, Callable[[], None]]] = {
        dtype_name(dtype): variants.checks(kind, dtype, device) for dtype in launcher.DTYPES
    }
    # These come last: a function first runs Triton's short trial, which would not say which variant is wrong.
    groups["unsharded functions"] = {
        f"{name} on {' and '.join(map(dtype_name, dtypes))}": partial(_has_torchs_bits, name, dtypes, kind, device)
        for name in ("clip_grad_norm_", "clip_grad_value_")
        for dtypes in [*[(dtype,) for dtype in launcher.DTYPES], launcher.DTYPES]
    }
    return groups


def first_failure(checks: Mapping[str, Callable[[], None]], device: torch.device) -> str | None:
    """It stops at the first, because a fault on a GPU makes everything after it fail too."""
    for name, check in checks.items():
        try:
            check()
            synchronize(device)
        except Exception as error:
            cause = error if isinstance(error, WrongResultError) else f"{type(error).__name__}: {error}"
            return f'"{name}": {cause}'
    return None


def _has_torchs_bits(name: str, dtypes: tuple[torch.dtype, ...], kind: type[BackEnd], device: torch.device) -> None:
    results = []
    for module in (distclip, nn.utils):
        samples = [GuardedTensors(dtype, device) for dtype in dtypes]
        with using_kernels(kind):
            getattr(module, name)(parameters_with([grad for sample in samples for grad in sample.tensors]), 0.37)
        results.append([sample.buffer for sample in samples])
    if not all(map(torch.equal, *results)):
        raise WrongResultError("its bits differ from torch's")
