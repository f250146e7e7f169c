"""Kernels for unsharded gradients. They give torch's bits, and take a quicker way only where the bits are the same."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from distclip import _compat
from distclip._kernels import apply
from distclip._kernels import cpu_sums as cpu
from distclip._kernels.dispatch import on_host, use_foreach


class NormPair(NamedTuple):
    """Gradients of one device and dtype, with their L2 norms and their parameters', in that dtype."""

    grads: list[Tensor]
    grad_norms: Tensor
    param_norms: Tensor


def total_norm(tensors: list[Tensor], order: float, foreach: bool | None) -> Tensor:
    if order == math.inf and tensors and all(on_host(t) and t.is_floating_point() and t.numel() for t in tensors):
        groups = [group for group, _ in _compat.by_device_and_dtype(tensors)]
        largest = torch.stack([cpu.power(group, order) for group in groups]).max()
        if not largest.isnan():  # NaN comes in many bit patterns, and torch's is the one to return.
            return largest.to(functools.reduce(torch.promote_types, [group[0].dtype for group in groups]))
    return torch.nn.utils.get_total_norm(tensors, order, False, foreach)


def scale_(grads: list[Tensor], factor: Tensor, foreach: bool | None) -> None:
    for group, _ in _compat.by_device_and_dtype(grads):
        apply.multiply_(group, factor, foreach)


def clamp_(grads: list[Tensor], bound: float, foreach: bool | None) -> None:
    if not grads:
        try:  # Whether this is an error is torch's to say.
            torch.nn.utils.clip_grad_value_([], bound, foreach)
        except RuntimeError as error:
            raise RuntimeError("No parameter has a gradient to clamp; clip after the backward pass.") from error
    for group, _ in _compat.by_device_and_dtype(grads):
        apply.clamp_group_(group, bound, foreach)


def norm_pairs(values: list[Tensor], grads: list[Tensor], foreach: bool | None) -> list[NormPair]:
    return [
        NormPair(group, _norms(group, foreach), _norms([values[index] for index in indices], foreach))
        for group, indices in _compat.by_device_and_dtype(grads, with_indices=True)
    ]


def scale_each_(grads: list[Tensor], factors: Tensor, foreach: bool | None) -> None:
    """Multiply gradients of one device and dtype, each by its own entry of `factors`."""
    may_skip = on_host(factors) and not grads[0].is_complex()
    due = (factors != 1).nonzero().flatten().tolist() if may_skip else range(len(grads))
    if due:
        entries = factors.unbind()
        apply.multiply_each_([grads[index] for index in due], [entries[index] for index in due], foreach)


def _norms(tensors: list[Tensor], foreach: bool | None) -> Tensor:
    if use_foreach(tensors, foreach):
        return torch.stack(torch._foreach_norm(tensors))
    return torch.stack([vector_norm(tensor) for tensor in tensors])
