"""Global and per-tensor norms: local partial results, then one reduction."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from distclip import _compat
from distclip._kernels import exact, measure
from distclip._layout.groups import Sharding
from distclip._layout.layout import Layout
from distclip._reduce import exchange
from distclip._reduce.gradients import Gradients, local_values
from distclip._reduce.plan import Slot, TotalPlan


class Total(NamedTuple):
    norm: Tensor  # float64
    flag: Tensor  # whether any rank raised the flag that it sent along


def result_device(layout: Layout) -> torch.device:
    """Where the parameters are; on a rank without any, where its messages are."""
    if layout.params:
        device = _compat.local(layout.params[0]).device
        return torch.device("cpu") if device.type == "mps" else device  # MPS has no float64.
    axis = layout.pipeline or next(iter(layout.private), None)
    return torch.device((axis and exchange.message_device_type(axis.name, axis.device_type)) or "cpu")


def slot_of(sharding: Sharding) -> Slot:
    return Slot(tuple(cut.axis for cut in sharding.cuts), sharding.private, sharding.home)


def total_plan(layout: Layout) -> TotalPlan:
    return exchange.total_plan(tuple(slot_of(sharding) for sharding in layout.buckets), layout.private, layout.pipeline)


def global_norm(
    layout: Layout,
    grads: Gradients,
    order: float,
    foreach: bool | None = None,
    flag: Tensor | None = None,
    fault: Tensor | None = None,
) -> Total:
    """The precise norm of the whole model. A `fault` that is not finite on any rank makes it so on all."""
    device, op = result_device(layout), _op(order)
    partials = [measure.power(tensors, order, device, foreach) for tensors in grads.counted.values()]
    faults = [] if fault is None else [fault]
    if grads.duplicates:
        faults.append(measure.power(grads.duplicates, order, device, foreach))
    if flag is None:
        flag = torch.zeros((), dtype=torch.bool, device=device)
    total, flag = exchange.reduce_total(total_plan(layout), partials, faults, flag, op)
    return Total(_root(total, order), flag)


def unsharded_norm(layout: Layout, tensors: list[Tensor], order: float, foreach: bool | None, precise: bool) -> Tensor:
    """The norm of plain tensors, for any order that torch takes."""
    values = local_values(tensors)
    if order < 0 or order == math.inf:
        # The zeros that a sparse tensor leaves out decide a negative order, and an inf norm needs one element.
        values = [
            part.new_zeros(1)
            if _compat.is_sparse(whole) and part.numel() < (whole.numel() if order < 0 else 1)
            else part
            for whole, part in zip(tensors, values, strict=True)
        ]
    if not precise:
        return exact.total_norm(values, order, foreach)
    if order > 0 or not values:
        power = measure.power(values, order, result_device(layout), foreach)[0]
        return (_root(power, order) if values else power).to(layout.result_dtype())
    return measure.wide_norm_of_norms(values, order).to(layout.result_dtype())


def tensor_norms(layout: Layout, order: float) -> dict[tuple[int, int], Tensor]:
    """The precise gradient norm of each of the model's tensors that this rank has a piece of, by the piece's key."""
    device, dtype = result_device(layout), layout.result_dtype()
    buckets = {sharding: list(layout.pieces(params)) for sharding, params in layout.buckets.items()}
    values = {
        index: measure.powers([dense(piece.grad) for piece in pieces], order, device)
        for index, pieces in enumerate(buckets.values())
    }
    may_merge = layout.pipeline is None and not layout.private
    slots = tuple(slot_of(sharding) for sharding in buckets)
    exchange.run(exchange.each_plan(slots, layout.private, may_merge, True), values, _op(order))
    return {
        piece.key: norm.clone()
        for index, pieces in enumerate(buckets.values())
        for piece, norm in zip(pieces, _root(values[index], order).to(dtype), strict=True)
    }


def dense(tensor: Tensor | None) -> Tensor | None:
    """The values of a settled local gradient."""
    return tensor.values() if tensor is not None and _compat.is_sparse(tensor) else tensor


def _op(order: float) -> exchange.Op:
    return "max" if order == math.inf else "sum"


def _root(power: Tensor, order: float) -> Tensor:
    return power.clone() if order == math.inf else power.pow(1 / order)
