"""This file tells what a device can do, and brings numbers to it without a wait."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from distclip._torch.operations import tracing

CPU = torch.device("cpu")
_WITH_STREAMS = ("cuda", "xpu")


def float64_device(device: torch.device) -> torch.device:
    """Where float64 arithmetic runs for the tensors of `device`."""
    kind = device.type
    lacks_float64 = kind == "mps" or (kind == "xpu" and not torch.xpu.get_device_properties(device).has_fp64)
    return CPU if lacks_float64 else device


def capturing() -> bool:
    """Whether a CUDA graph is being captured."""
    if torch.compiler.is_compiling():
        return False
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def current_stream(device: torch.device) -> torch.Stream | None:
    """Part of the key of any cached upload: another stream would neither wait for the copy nor delay the freeing."""
    return torch.accelerator.current_stream(device) if device.type in _WITH_STREAMS else None


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Copy from the host. The pinned buffer is new, and torch reuses it only once the copy has ended."""
    return values.pin_memory().to(device, non_blocking=True) if device.type in _WITH_STREAMS else values.to(device)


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


def is_on(tensor: Tensor, device: torch.device) -> bool:
    return tensor.device.type == device.type and device.index in (None, tensor.device.index)


def refuse_capture() -> None:
    if capturing():
        raise RuntimeError(
            "The Clipper's state is not on the device yet, and a graph that made it would reset it in every replay; "
            "call clip() once before the capture."
        )
