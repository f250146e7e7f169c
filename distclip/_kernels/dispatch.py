"""Which kind of kernel a list of tensors gets."""

from __future__ import annotations

import torch
from torch import Tensor

from distclip import _compat


def on_host(tensor: Tensor) -> bool:
    """Whether the tensor's values are in CPU memory now, so that reading them stalls nothing."""
    return not torch.compiler.is_compiling() and tensor.is_cpu and type(tensor) in (Tensor, torch.nn.Parameter)


def require_foreach(tensors: list[Tensor]) -> None:
    for device in {tensor.device for tensor in tensors}:
        if not _compat.has_foreach(device):
            raise RuntimeError(f"foreach=True, but {device.type} tensors have no foreach kernels; pass foreach=None.")


def use_foreach(tensors: list[Tensor], foreach: bool | None) -> bool:
    """Choose as torch does, for tensors on one device."""
    if foreach is not None:
        return foreach
    return _compat.has_foreach(tensors[0].device) and _compat.all_ordinary(tensors)


def at_least(dtype: torch.dtype, floor: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, floor)
