"""What a device can do, and how numbers reach it without a wait."""

from __future__ import annotations

import torch
from torch import Tensor

CPU = torch.device("cpu")
_WITH_STREAMS = ("cuda", "xpu")


def wide(device: torch.device) -> torch.device:
    """Where float64 arithmetic runs for the tensors of `device`."""
    kind = device.type
    lacks_float64 = kind == "mps" or (kind == "xpu" and not torch.xpu.get_device_properties(device).has_fp64)
    return CPU if lacks_float64 else device


def capturing() -> bool:
    """Whether a CUDA graph is being captured."""
    return (
        not torch.compiler.is_compiling() and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    )


def current_stream(device: torch.device) -> torch.Stream | None:
    """Part of the key of any cached upload: another stream would neither wait for the copy nor delay the freeing."""
    return torch.accelerator.current_stream(device) if device.type in _WITH_STREAMS else None


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Copy from the host. The pinned buffer is new, and torch reuses it only once the copy has ended."""
    return values.pin_memory().to(device, non_blocking=True) if device.type in _WITH_STREAMS else values.to(device)
