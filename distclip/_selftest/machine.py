"""This file finds the device and the back ends to test on this machine."""

from __future__ import annotations

import os
import platform
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

import distclip
from distclip._kernels.cpu import CpuBackEnd
from distclip._kernels.devices import CPU
from distclip._kernels.foreach import ForeachBackEnd
from distclip._kernels.interface import BackEnd
from distclip._kernels.triton import launcher
from distclip._kernels.triton.back_end import TritonBackEnd

_CPU_BYTES = 2**27
_INTERPRETER_BYTES = 2**18


class Machine(NamedTuple):
    device: torch.device
    kinds: list[type[BackEnd]]  # The back ends to check and time.
    memory: int  # Bytes for the timed gradients.
    description: str
    advice: str | None  # `None` if it depends on the times.


def this_machine() -> Machine:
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
        return Machine(CPU, [TritonBackEnd, ForeachBackEnd], _INTERPRETER_BYTES, f"{versions}\n{text}", advice)
    if not torch.cuda.is_available():
        text = f"No CUDA GPU was found, so this runs the CPU kernels (threads: {torch.get_num_threads()})."
        advice = "Do not set DISTCLIP_KERNELS=triton: it is for CUDA GPUs, and the CPU kernels are the default here."
        return Machine(CPU, [CpuBackEnd, ForeachBackEnd], _CPU_BYTES, f"{versions}\n{text}", advice)
    device = torch.device("cuda", torch.cuda.current_device())
    free = torch.cuda.mem_get_info(device)[0]
    text = f"{versions}, CUDA {torch.version.cuda}\n{torch.cuda.get_device_name(device)}, {free / 2**30:.1f} GiB free"
    memory = free // 11  # With the kernels' own vectors, that stays within a tenth.
    if kernels is None:
        return Machine(device, [ForeachBackEnd], memory, text, "Do not set DISTCLIP_KERNELS=triton: it did not load.")
    return Machine(device, [TritonBackEnd, ForeachBackEnd], memory, text, None)


def using_kernels(kind: type[BackEnd]) -> AbstractContextManager[Any]:
    return mock.patch.dict(os.environ, DISTCLIP_KERNELS="auto" if kind is CpuBackEnd else kind.name)


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)


def parameters_with(grads: list[Tensor]) -> list[Tensor]:
    """No call reads the weights, so they share the gradients' memory."""
    params: list[Tensor] = [nn.Parameter(grad) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    return params
