"""Small constant vectors on a device, and the sums that they describe."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from distclip._kernels.devices import CPU, capturing, current_stream, upload
from distclip._torch.kernels import tracing


def vector(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`values` on `device`, with no wait. The result is shared, so it must not be modified."""
    if tracing():
        return torch.tensor(values, dtype=dtype, device=device)
    if device.type == "cuda" and capturing():
        return from_kernel_arguments(values, dtype, device)
    return _uploaded(values, dtype, device, current_stream(device))


def segment_sums(values: Tensor, lengths: tuple[int, ...]) -> Tensor:
    """The sums of consecutive stretches of a vector, added in a fixed order."""
    if not values.numel():
        return values.new_zeros(len(lengths))
    return torch.segment_reduce(values, "sum", lengths=vector(lengths, torch.int64, values.device), unsafe=True)


def from_kernel_arguments(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A graph keeps its kernels' arguments, where a copy would make it point at memory that it does not own."""
    result = torch.zeros(len(values), dtype=torch.float64 if dtype.is_floating_point else torch.int64, device=device)
    if values:
        torch._foreach_add_(result.split(1), list(map(float if dtype.is_floating_point else int, values)))
    return result.to(dtype)


@functools.lru_cache(maxsize=256)
def _uploaded(values: tuple[float, ...], dtype: torch.dtype, device: torch.device, stream: object) -> Tensor:
    with torch.inference_mode(False):
        return upload(torch.tensor(values, dtype=dtype, device=CPU), device)
