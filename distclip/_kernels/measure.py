"""Precise partial norms of local tensors on any device. Results are float64 powers, as `cpu` defines them."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm

from distclip import _compat
from distclip._kernels import cpu_sums as cpu
from distclip._kernels.dispatch import at_least, on_host, use_foreach


def power(tensors: list[Tensor], order: float, device: torch.device, foreach: bool | None = None) -> Tensor:
    """The power of all the tensors together, as a vector of one element."""
    total = torch.zeros(1, dtype=torch.float64, device=device)
    for group, _ in _compat.by_device_and_dtype(tensors):
        if on_host(group[0]):
            part = cpu.power(group, order).to(device)
        elif filled := [tensor for tensor in group if tensor.numel()]:
            each = _device_powers(filled, order, device, foreach)
            part = each.max() if order == math.inf else each.sum()
        else:
            continue
        total = torch.maximum(total, part) if order == math.inf else total + part
    return total


def powers(tensors: list[Tensor | None], order: float, device: torch.device, foreach: bool | None = None) -> Tensor:
    """The power of each tensor. A missing or empty one has zero."""
    filled = {place: tensor for place, tensor in enumerate(tensors) if tensor is not None and tensor.numel()}
    groups = _compat.by_device_and_dtype(list(filled.values()), with_indices=True)
    parts = [
        cpu.powers(group, order).to(device) if on_host(group[0]) else _device_powers(group, order, device, foreach)
        for group, _ in groups
    ]
    if len(parts) == 1 and len(filled) == len(tensors):
        return parts[0]
    # Stacked from views, since an index tensor would be a blocking copy to the device.
    places, entries = list(filled), [torch.zeros((), dtype=torch.float64, device=device)] * len(tensors)
    for (_, indices), part in zip(groups, parts, strict=True):
        for index, entry in zip(indices, part.unbind(), strict=True):
            entries[places[index]] = entry
    return torch.stack(entries)


def exceeds(tensors: list[Tensor], bound: float, device: torch.device) -> Tensor:
    """Whether clamping to ±`bound`, as each dtype rounds it, would change an element."""
    found = torch.zeros((), dtype=torch.bool, device=device)
    for group, _ in _compat.by_device_and_dtype(tensors):
        dtype = group[0].dtype
        reachable = min(bound, torch.finfo(dtype).max)
        found |= (
            cpu.exceeds(group, reachable)
            if on_host(group[0])
            else power(group, math.inf, device)[0].to(dtype) > reachable
        )
    return found


def row_squares(tensor: Tensor, device: torch.device) -> Tensor:
    """The squared L2 norm of each index of the first dimension."""
    if not tensor.numel():
        return torch.zeros(len(tensor), dtype=torch.float64, device=device)
    if on_host(tensor):
        return cpu.row_squares(tensor).to(device)
    norms: Tensor = vector_norm(tensor, dim=tuple(range(1, tensor.ndim)), dtype=_accumulator(tensor, 2.0))
    return norms.to(device).double().square()


def wide_norm_of_norms(tensors: list[Tensor], order: float) -> Tensor:
    """torch's formula in float64, for orders of zero and below, which have no partial sums."""
    norms = [vector_norm(tensor, order, dtype=at_least(tensor.dtype, torch.float64)) for tensor in tensors]
    total: Tensor = vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]), order)
    return total


def _device_powers(tensors: list[Tensor], order: float, device: torch.device, foreach: bool | None) -> Tensor:
    dtype = _accumulator(tensors[0], order)
    if use_foreach(tensors, foreach) and not torch.compiler.is_compiling():
        norms = list(torch._foreach_norm(tensors, order, dtype=dtype))
    else:
        norms = [vector_norm(tensor, order, dtype=dtype) for tensor in tensors]
    wide = torch.stack(norms).to(device).double()
    return wide if order == math.inf else wide.pow(order)


def _accumulator(tensor: Tensor, order: float) -> torch.dtype:
    """Accelerators add in a tree, where float32 is enough. Compiled CPU code keeps a running sum."""
    narrow = order in (1, 2, math.inf) and not tensor.is_cpu
    return at_least(tensor.dtype, torch.float32 if narrow else torch.float64)
