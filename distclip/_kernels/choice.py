"""This is the one place that chooses a back end, by device, dtype and `DISTCLIP_KERNELS`."""

from __future__ import annotations

import os

import torch
from torch import Tensor, nn

from distclip._kernels import variants
from distclip._kernels.cpu import CpuBackEnd
from distclip._kernels.devices import CPU, capturing
from distclip._kernels.foreach import ForeachBackEnd
from distclip._kernels.interface import BackEnd
from distclip._kernels.memory import all_ordinary
from distclip._kernels.triton import launcher
from distclip._kernels.triton.back_end import TritonBackEnd
from distclip._torch.operations import by_device_and_dtype, has_foreach, tracing
from distclip._util.warnings import warn

AUTO_CHOOSES_TRITON = False  # Set it once the GPU tests in tests/kernels have passed on a real card.

_SWITCH = "DISTCLIP_KERNELS"
_passed: set[tuple[torch.device, torch.dtype]] = set()
_failures: dict[torch.device, str] = {}


def check_switch() -> None:
    """Refuse a setting that names no back end, or one that cannot be had."""
    if tracing() or _switch() != "triton":
        return
    if _interpreted():
        _choose(CPU, torch.float32, None)
    elif torch.cuda.is_initialized():
        _choose(torch.device("cuda", torch.cuda.current_device()), torch.float32, None)
    elif not torch.cuda.is_available():
        raise RuntimeError(f"{_SWITCH}=triton needs a CUDA device; unset it, or set TRITON_INTERPRET=1 at the start.")


def back_end(device: torch.device) -> str:
    """The back end for ordinary float32 tensors on `device`."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return _choose(device, torch.float32, None)[0].name


def on_host(tensor: Tensor) -> bool:
    """Whether the tensor's values may be read on the host, because that stalls nothing."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and reads_on_host()


def reads_on_host() -> bool:
    """Whether `on_host` holds for ordinary CPU tensors."""
    return not tracing() and _uses_cpu_kernels(_switch())


def back_ends(
    tensors: list[Tensor], foreach: bool | None, with_indices: bool = False
) -> list[tuple[BackEnd, list[int]]]:
    """A back end for each device and dtype, with its tensors' positions if they are asked for."""
    found = []
    for members, indices in by_device_and_dtype(tensors, with_indices):
        ordinary = all_ordinary(members)
        kind = _choose(members[0].device, members[0].dtype, foreach, ordinary)[0]
        found.append((kind(members, foreach, ordinary), indices))
    return found


def kernels_in_use(tensors: list[Tensor]) -> str:
    """One line on which back ends are used for these tensors, and why."""
    answers = set()
    for chosen, _ in back_ends(tensors, None):
        own = f"{chosen.name} ({_choose(chosen.device, chosen.dtype, None, chosen.ordinary)[1]})"
        for taken in set(map(chosen.takes, chosen.tensors)):
            answers.add(own if taken else "foreach (tensors with gaps, or without memory of their own)")
    return ", ".join(sorted(answers, reverse=True)) or "none (there are no tensors)"


def require_foreach(tensors: list[Tensor]) -> None:
    for device in {tensor.device for tensor in tensors}:
        if not has_foreach(device):
            raise RuntimeError(f"foreach=True, but {device.type} tensors have no foreach kernels; pass foreach=None.")


def _choose(
    device: torch.device, dtype: torch.dtype, foreach: bool | None, ordinary: bool = True
) -> tuple[type[BackEnd], str]:
    """A back end, and the reason for it."""
    if tracing():
        return ForeachBackEnd, "the call is being traced"
    setting = _switch()
    kind = device.type
    if setting == "foreach":
        return ForeachBackEnd, f"{_SWITCH}=foreach"
    if kind == "cpu" and _uses_cpu_kernels(setting):
        return (CpuBackEnd, "tensors in host memory") if ordinary else (ForeachBackEnd, "a tensor subclass")
    if kind not in ("cpu", "cuda"):
        return ForeachBackEnd, f"no Triton kernels for {kind}"
    if not _wants_triton(setting):
        return ForeachBackEnd, f"Triton is used only with {_SWITCH}=triton"
    if dtype not in launcher.DTYPES:
        return ForeachBackEnd, f"no Triton kernels for {dtype}"
    if foreach is not None:
        return ForeachBackEnd, "an explicit foreach="
    if kind == "cuda" and capturing():
        return ForeachBackEnd, "a CUDA graph is being captured"
    failure = _failure(device, dtype, setting)
    if failure is not None:
        return ForeachBackEnd, f"Triton failed its first use: {failure}"
    return TritonBackEnd, "in its interpreter" if kind == "cpu" else "dense CUDA tensors"


def _switch() -> str:
    given = os.environ.get(_SWITCH, "")
    setting = given.strip().lower() or "auto"
    if setting not in ("auto", "triton", "foreach"):
        raise ValueError(f"{_SWITCH}={given!r} names no back end; set it to auto, triton or foreach, or unset it.")
    return setting


def _wants_triton(setting: str) -> bool:
    return setting == "triton" or (setting == "auto" and AUTO_CHOOSES_TRITON and torch.version.cuda is not None)


def _uses_cpu_kernels(setting: str) -> bool:
    return setting == "auto" or (setting == "triton" and not _interpreted())


def _interpreted() -> bool:
    try:
        return bool(launcher.kernels().INTERPRETED)
    except Exception as error:
        raise RuntimeError(
            f"{_SWITCH}=triton, but Triton did not load ({error}); install it, or unset that."
        ) from error


def _failure(device: torch.device, dtype: torch.dtype, setting: str) -> str | None:
    """Why Triton cannot be used on this device. The first question about each dtype runs the trial."""
    if device not in _failures and (device, dtype) not in _passed:
        try:
            if launcher.kernels().INTERPRETED and device != CPU:
                raise RuntimeError("its interpreter cannot reach a device's memory, so unset TRITON_INTERPRET")
            variants.trial(TritonBackEnd, dtype, device)
            _passed.add((device, dtype))
        except Exception as error:
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            if setting == "auto" and not _failures:
                warn(
                    f"Triton failed on {device} ({reason}), so this rank clips with the foreach kernels. Replicas on "
                    f"different kernels may drift apart: set {_SWITCH}=foreach on all ranks."
                )
            _failures[device] = reason
    failure = _failures.get(device)
    if failure is not None and setting == "triton":
        raise RuntimeError(f"{_SWITCH}=triton, but Triton failed on {device} ({failure}); set {_SWITCH}=foreach.")
    return failure
