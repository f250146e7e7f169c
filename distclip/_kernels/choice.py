"""The one place that chooses a back end."""

from __future__ import annotations

import os

import torch
from torch import Tensor, nn

from distclip._base.kernels import by_device_and_dtype, has_foreach, tracing
from distclip._kernels.cpu import Cpu
from distclip._kernels.foreach import Foreach
from distclip._kernels.memory import all_ordinary

_SWITCH = "DISTCLIP_KERNELS"
_warnings: list[str] = []


def check_switch() -> None:
    if not torch.compiler.is_compiling() and _switch() == "triton":
        raise RuntimeError(f"{_SWITCH}=triton, but there is no Triton back end yet; unset it.")


def deferred_warnings() -> list[str]:
    """Hand over the warnings that are due, to be raised after the call's last collective."""
    if torch.compiler.is_compiling() or not _warnings:
        return []
    due = _warnings.copy()
    _warnings.clear()
    return due


def back_end(device: torch.device) -> str:
    """The back end for ordinary float32 tensors on `device`."""
    return "cpu" if device.type == "cpu" and not tracing() and _switch() == "auto" else "foreach"


def on_host(tensor: Tensor) -> bool:
    """Whether the tensor's values may be read on the host, because that stalls nothing."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and back_end(tensor.device) == "cpu"


def groups(tensors: list[Tensor], foreach: bool | None, with_indices: bool = False) -> list[tuple[Foreach, list[int]]]:
    """A back end for each device and dtype, with its tensors' positions if they are asked for."""
    found = []
    for members, indices in by_device_and_dtype(tensors, with_indices):
        ordinary = all_ordinary(members)
        kind = Cpu if ordinary and back_end(members[0].device) == "cpu" else Foreach
        found.append((kind(members, foreach, ordinary), indices))
    return found


def serving(tensors: list[Tensor]) -> str:
    """One line on which back ends serve these tensors, and why."""
    return ", ".join(sorted({back_end(tensor.device) for tensor in tensors})) or "none"


def require_foreach(tensors: list[Tensor]) -> None:
    for device in {tensor.device for tensor in tensors}:
        if not has_foreach(device):
            raise RuntimeError(f"foreach=True, but {device.type} tensors have no foreach kernels; pass foreach=None.")


def _switch() -> str:
    given = os.environ.get(_SWITCH, "")
    setting = given.strip().lower() or "auto"
    if setting not in ("auto", "triton", "foreach"):
        raise ValueError(f"{_SWITCH}={given!r} names no back end; set it to auto, triton or foreach, or unset it.")
    return setting
