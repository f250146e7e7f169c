"""Send the messages of a plan."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from distclip import _compat
from distclip._layout.groups import Axis
from distclip._ranges import phase
from distclip._reduce import plan
from distclip._reduce.plan import Cell, Message, Slot

Op: TypeAlias = Literal["sum", "max"]


def nonfinite_part(values: Tensor) -> Tensor:
    """Zero where `values` is finite, and `values` where it is not."""
    return values - values.nan_to_num(0.0, 0.0, 0.0)


def fold(values: Sequence[Tensor], op: Op) -> Tensor:
    return functools.reduce(torch.add if op == "sum" else torch.maximum, values)


def this_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


@_compat.compile_time_constant
def total_plan(slots: tuple[Slot, ...], private: tuple[Axis, ...], pipeline: Axis | None) -> plan.TotalPlan:
    return plan.plan_total(slots, private, pipeline, this_rank())


@_compat.compile_time_constant
def each_plan(slots: tuple[Slot, ...], private: tuple[Axis, ...], may_merge: bool, agree: bool) -> tuple[Message, ...]:
    return plan.plan_each(slots, private, may_merge, agree, this_rank())


def reduce_total(
    route: plan.TotalPlan, partials: list[Tensor], uncounted: list[Tensor], flag: Tensor, op: Op
) -> tuple[Tensor, Tensor]:
    """Join one-element float64 partials into the model's total, and tell whether any rank raised `flag`.

    The `uncounted` values add nothing, unless they are NaN or inf.
    """
    zero = torch.zeros(1, dtype=torch.float64, device=flag.device)
    local = fold([*partials, *[nonfinite_part(value) for value in uncounted]] or [zero], op)
    if not route.messages:
        return local[0], flag
    # What is not finite travels in every message, so it also leaves replicas and private tensors that are not summed.
    alarm = torch.cat([nonfinite_part(local), zero + flag])
    values = dict(enumerate([*partials, *[zero] * route.spare, alarm]))
    run(route.messages, values, op)
    alarm = values.pop(len(partials) + route.spare)
    return (fold([zero, *values.values()], op) + alarm[:1])[0], alarm[1] > 0


def run(messages: Sequence[Message], values: dict[int, Tensor], op: Op, widths: Sequence[int] = ()) -> None:
    """Replace the slots in `values` by their reductions. `widths` bounds each slot's length on any rank."""
    if not messages:
        return
    with phase("reduce"):
        for axis, cells in messages:
            own = [fold([values.pop(slot) for slot in cell.slots], op) for cell in cells]
            replies = _largest(own, axis) if op == "max" else _sums(own, cells, axis, widths)
            for cell, reply in zip(cells, replies, strict=True):
                values[cell.slots[0]] = reply


def _largest(own: list[Tensor], axis: Axis) -> Sequence[Tensor]:
    """A maximum counts nothing twice, so every rank may speak."""
    sent = torch.cat(own)
    # MAX drops NaN, so a flag travels beside each value.
    nan = sent.isnan()
    largest, nan = _all_reduce(torch.cat([sent.masked_fill(nan, 0), nan.double()]), "max", axis).chunk(2)
    return largest.masked_fill(nan > 0, torch.nan).split_with_sizes([len(value) for value in own])


def _sums(own: list[Tensor], cells: Sequence[Cell], axis: Axis, widths: Sequence[int]) -> list[Tensor]:
    parts, starts, length = [], [], 0
    for value, cell in zip(own, cells, strict=True):
        part, before = value if cell.speaks else nonfinite_part(value), 0
        if cell.block is not None and widths:
            (block, blocks), width = cell.block, widths[cell.slots[0]]
            before = block * width
            part = torch.nn.functional.pad(part, (before, blocks * width - before - len(part)))
        if cell.use != "take":
            part = torch.nn.functional.pad(part, (0, 1), value=cell.tag if cell.speaks else 0.0)
        parts.append(part)
        starts.append((length + before, length + len(part) - 1))
        length += len(part)
    total = _all_reduce(torch.cat(parts), "sum", axis)
    replies = []
    for value, cell, (start, tag) in zip(own, cells, starts, strict=True):
        reply = total[start : start + len(value)]
        if cell.use == "mean":
            reply = torch.where(total[tag] > 0, reply / total[tag], reply)
        elif cell.use == "match":
            reply = torch.where(total[tag] == cell.tag, reply, value)
        replies.append(value if cell.use == "ignore" else reply)
    return replies


def _all_reduce(message: Tensor, op: Op, axis: Axis) -> Tensor:
    home = message.device
    if not message.is_meta and (kind := message_device_type(axis.name, axis.device_type)) not in (None, home.type):
        message = message.to(kind)
    if torch.compiler.is_compiling():
        return _compat.traceable_all_reduce(message, op, axis.name).to(home)
    dist.all_reduce(message, dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.MAX, _compat.group_named(axis.name))
    return message.to(home)


@_compat.compile_time_constant
def message_device_type(group_name: str, preferred: str | None) -> str | None:
    """Where a group's messages must be, or None if it takes them anywhere.

    The gradients have no say: ranks that chose different devices could wait in different backends.
    """
    backends = _compat.backends(_compat.group_named(group_name))
    if set(backends.values()) == {"fake"}:
        return None
    if preferred in backends:
        return preferred
    return next((kind for kind, backend in backends.items() if backend != backends.get("cpu")), "cpu")


def gather_objects(item: Any, axis: Axis) -> list[Any]:
    gathered: list[Any] = [None] * axis.size
    dist.all_gather_object(gathered, item, _compat.group_named(axis.name))
    return gathered
