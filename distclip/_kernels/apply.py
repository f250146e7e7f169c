"""Scale and clamp local gradients in place."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from distclip import _compat
from distclip._kernels import cpu_sums as cpu
from distclip._kernels.cpu import _scale_narrow_rows_
from distclip._kernels.dispatch import on_host, use_foreach


def multiply_(grads: list[Tensor], factor: Tensor, foreach: bool | None) -> None:
    """Multiply gradients of one device and dtype by a 0-dim factor, with torch's bits."""
    factor = factor.to(grads[0].device)
    # A complex inf times 1 gains a NaN, so only real gradients may skip the pass.
    if on_host(factor) and not grads[0].is_complex() and factor.item() == 1:
        return
    if on_host(factor):  # The norm has just read the last ones, so they are still in the cache.
        grads = grads[::-1]
    if use_foreach(grads, foreach):
        torch._foreach_mul_(grads, factor)
    else:
        for grad in grads:
            grad.mul_(factor)


def scale_(grads: list[Tensor], factor: Tensor, foreach: bool | None = None) -> None:
    """Multiply by a 0-dim factor. A factor of 1 changes nothing, and a small one does not vanish in float16."""
    if on_host(factor) and factor.item() == 1:
        return
    for group, _ in _compat.by_device_and_dtype(grads):
        first = group[0]
        if first.is_complex():
            group = [_as_real(grad) for grad in group]
        if first.dtype == torch.float16 and not first.is_cpu and not torch.compiler.is_compiling():
            # `_foreach_mul_` would round the factor to float16, where a small one loses its digits.
            _compat.unscale_kernel_(group, factor.to(first.device, torch.float32))
        elif first.is_cpu or torch.compiler.is_compiling():
            multiply_(group, factor.to(_factor_dtype(first)), foreach)
        else:  # CUDA's fused kernel needs the factor in the gradients' dtype.
            multiply_(group, factor.to(group[0].dtype), foreach)


def scale_each_(grads: list[Tensor | None], factors: Tensor, foreach: bool | None = None) -> None:
    """Multiply each gradient by its own entry of `factors`."""
    wanted = (factors != 1).tolist() if on_host(factors) else [True] * len(grads)
    due = {place: grad for place, grad in enumerate(grads) if grad is not None and wanted[place]}
    places = list(due)
    for group, indices in _compat.by_device_and_dtype(list(due.values()), with_indices=True):
        first = group[0]
        entries = factors.to(_factor_dtype(first)).to(first.device).unbind()
        chosen = [entries[places[index]] for index in indices]
        if first.is_complex() or (first.dtype == torch.float16 and not on_host(first)):
            for grad, factor in zip(group, chosen, strict=True):
                scale_([grad], factor, foreach)
        else:
            multiply_each_(group, chosen, foreach)


def multiply_each_(grads: list[Tensor], factors: list[Tensor], foreach: bool | None) -> None:
    if use_foreach(grads, foreach):
        torch._foreach_mul_(grads, factors)
    else:
        for grad, factor in zip(grads, factors, strict=True):
            grad.mul_(factor)


def scale_rows_(grad: Tensor, factors: Tensor) -> None:
    """Multiply each index of the first dimension by its own factor."""
    if not grad.numel() or (on_host(factors) and bool((factors == 1).all())):
        return
    grad = _as_real(grad) if grad.is_complex() else grad
    column = factors.to(_factor_dtype(grad)).to(grad.device).view(-1, *[1] * (grad.ndim - 1))
    if on_host(grad) and grad.element_size() == 2:
        _scale_narrow_rows_(grad, column)
    else:
        grad.mul_(column)


def clamp_group_(grads: list[Tensor], bound: float, foreach: bool | None) -> None:
    """Clamp gradients of one device and dtype, with torch's bits."""
    batch, singles = (grads, []) if use_foreach(grads, foreach) else ([], grads)
    if batch and on_host(batch[0]):  # The foreach kernels take two passes, which only small tensors can afford.
        batch = [grad for grad in grads if grad.numel() <= cpu.ROW]
        singles = [grad for grad in grads if grad.numel() > cpu.ROW]
    if batch:
        torch._foreach_clamp_min_(batch, -bound)
        torch._foreach_clamp_max_(batch, bound)
    for grad in singles:
        grad.clamp_(-bound, bound)


def clamp_(grads: list[Tensor], bound: float, foreach: bool | None = None, only_if: Tensor | None = None) -> None:
    """Clamp to ±`bound`, which may lie beyond a dtype's range. `only_if` is a 0-dim condition."""
    if only_if is not None and on_host(only_if):
        if not only_if:
            return
        only_if = None
    for group, _ in _compat.by_device_and_dtype(grads):
        first = group[0]
        reachable = bound if bound == math.inf else min(bound, torch.finfo(first.dtype).max)
        if only_if is None:
            clamp_group_(group, reachable, foreach)
        else:
            high = torch.full_like(only_if, reachable, dtype=first.dtype).masked_fill(~only_if, math.inf)
            high = high.to(first.device)
            low = -high
            for grad in group:
                grad.clamp_(low, high)


def _factor_dtype(grad: Tensor) -> torch.dtype:
    return torch.float64 if grad.dtype in (torch.float64, torch.complex128) else torch.float32


def _as_real(grad: Tensor) -> Tensor:
    return torch.view_as_real(grad.conj() if grad.is_conj() else grad)
