"""Fewer, longer tensors for the kernels that do not care where one gradient ends and the next begins."""

from __future__ import annotations

import torch
from torch import Tensor

from distclip import _compat


def joined_neighbours(tensors: list[Tensor]) -> list[Tensor]:
    """Replace each run of views that follow one another in one buffer by a single view of exactly their elements.

    FSDP hands out a module's gradients as such views, and a kernel call for each costs more than this check.
    """
    if torch.compiler.is_compiling() or not tensors or type(tensors[0]) is not Tensor:
        return tensors
    # Where gradients are views at all, these two nearly always are. Otherwise, spare the loop.
    if all(base is None for base in _compat.view_bases([tensors[0], tensors[-1]])):
        return tensors
    firsts: list[Tensor] = []
    ends: list[int] = []
    buffer, end = None, 0
    for tensor, base in zip(tensors, _compat.view_bases(tensors), strict=True):
        start, dense = tensor.data_ptr(), tensor.is_contiguous()
        if base is None or base is not buffer or start != end or not dense:
            firsts.append(tensor)
            ends.append(end)
            buffer = base if dense else None
        end = start + tensor.nbytes
    return [_stretched(first, stop - first.data_ptr()) for first, stop in zip(firsts, [*ends[1:], end], strict=True)]


def _stretched(tensor: Tensor, nbytes: int) -> Tensor:
    return tensor if nbytes == tensor.nbytes else tensor.as_strided((nbytes // tensor.element_size(),), (1,))
