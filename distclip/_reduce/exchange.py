"""This file sends the messages that `plan.py` has planned, and so turns each rank's sums into the whole model's."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple, TypeAlias, cast

import torch
import torch.distributed as dist
from torch import Tensor

from distclip._layout.sharding import Axis, message_device_type
from distclip._reduce import plan
from distclip._reduce.plan import Cell, Message, Slot
from distclip._torch import process_groups
from distclip._torch.modes import compile_time_constant
from distclip._torch.operations import phase

Op: TypeAlias = Literal["sum", "max"]


def nonfinite_part(values: Tensor) -> Tensor:
    """Zero where `values` is finite, and `values` where it is not."""
    return values - values.nan_to_num(0.0, 0.0, 0.0)


def fold(values: Sequence[Tensor], op: Op) -> Tensor:
    return functools.reduce(torch.add if op == "sum" else torch.maximum, values)


def any_of(flags: Sequence[Tensor | None]) -> Tensor:
    """Whether any flag is set. `None` counts as false, and at least one flag must be a tensor."""
    return functools.reduce(torch.logical_or, [flag for flag in flags if flag is not None])


def this_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


@compile_time_constant
def plan_for(
    slots: tuple[Slot, ...], private: tuple[Axis, ...], pipeline: Axis | None, total: bool, may_merge: bool
) -> plan.Plan:
    return plan.plan(slots, private, pipeline, total, may_merge, this_rank())


class Shares(NamedTuple):
    """What this rank brings to a plan whose slots are the shares of the total, followed by the vectors."""

    counted: list[Tensor]  # one for each share, and at least one
    uncounted: Sequence[Tensor] = ()  # these add nothing to the total, unless they are NaN or inf
    vectors: Sequence[Tensor] = ()
    flags: Sequence[Tensor] = ()  # 0-dim bools


class Sums(NamedTuple):
    total: Tensor
    vectors: Sequence[Tensor]
    flags: Sequence[Tensor]  # whether any rank raised each


def reduce(route: plan.Plan, slots: int, shares: Shares, op: Op, widths: Mapping[int, int] | None = None) -> Sums:
    """Join float64 partial results, where `slots` of the plan's are shares of the total."""
    local = fold([*shares.counted, *[nonfinite_part(value) for value in shares.uncounted]], op)
    if not route.messages:
        return Sums(local, shares.vectors, shares.flags)
    # What is not finite travels in every message, so it also leaves replicas and private tensors that are not summed.
    nonfinite_flag = nonfinite_part(local)
    if shares.flags:
        nonfinite_flag = torch.cat([nonfinite_flag, torch.stack(list(shares.flags)).double()])
    spare = [torch.zeros_like(local)] * route.spare if route.spare else []
    values = dict(enumerate([*shares.counted[:slots], *shares.vectors, *spare, nonfinite_flag]))
    _run(route.messages, values, op, widths)
    vectors = [values.pop(slots + index) for index in range(len(shares.vectors))]
    nonfinite_flag = values.pop(slots + len(vectors) + route.spare)
    flags = (nonfinite_flag[len(local) :] > 0).unbind() if shares.flags else ()
    return Sums(fold([*values.values(), nonfinite_flag[: len(local)]], op), vectors, flags)


def reduce_each(route: plan.Plan, vectors: list[Tensor], op: Op, widths: Mapping[int, int]) -> list[Tensor]:
    """Join vectors by a plan that has no total."""
    values = dict(enumerate(vectors))
    _run(route.messages, values, op, widths)
    return [values[index] for index in range(len(vectors))]


def largest_on_host(route: plan.Plan, slots: int, numbers: list[int]) -> list[int]:
    """The largest of each whole number, none negative, on any rank. Only a group without a CPU backend costs a wait."""
    messages = [message._replace(axis=message.axis._replace(device_type="cpu")) for message in route.messages]
    ours = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    largest = reduce(route._replace(messages=tuple(messages)), slots, Shares([ours] * slots), "max").total
    return largest.long().tolist()


def _run(messages: Sequence[Message], values: dict[int, Tensor], op: Op, widths: Mapping[int, int] | None) -> None:
    """Replace the slots in `values` by their reductions. `widths` bounds a slot's length where ranks' differ."""
    if not messages:
        return
    with phase("reduce"):
        for axis, cells in messages:
            local = [fold([values.pop(slot) for slot in cell.slots], op) for cell in cells]
            replies = _largest(local, axis) if op == "max" else _sums(local, cells, axis, widths or {})
            for cell, reply in zip(cells, replies, strict=True):
                values[cell.slots[0]] = reply


def _largest(local: list[Tensor], axis: Axis) -> Sequence[Tensor]:
    """A maximum counts nothing twice, so every rank may contribute."""
    sent = torch.cat(local)
    # MAX drops NaN, so a flag travels beside each value.
    nan = sent.isnan()
    largest, nan = _all_reduce(torch.cat([sent.masked_fill(nan, 0), nan.double()]), "max", axis).chunk(2)
    return largest.masked_fill(nan > 0, torch.nan).split_with_sizes([len(value) for value in local])


def _sums(local: list[Tensor], cells: Sequence[Cell], axis: Axis, widths: Mapping[int, int]) -> list[Tensor]:
    parts = []
    starts = []
    length = 0
    for value, cell in zip(local, cells, strict=True):
        part = value if cell.contributes else nonfinite_part(value)
        before = 0
        if cell.block is not None and cell.slots[0] in widths:
            block, blocks = cell.block
            width = widths[cell.slots[0]]
            before = block * width
            part = torch.nn.functional.pad(part, (before, blocks * width - before - len(part)))
        if cell.use != "take":
            part = torch.nn.functional.pad(part, (0, 1), value=cell.tag if cell.contributes else 0.0)
        parts.append(part)
        starts.append((length + before, length + len(part) - 1))
        length += len(part)
    total = _all_reduce(torch.cat(parts), "sum", axis)
    replies = []
    for value, cell, (start, tag) in zip(local, cells, starts, strict=True):
        reply = total[start : start + len(value)]
        if cell.use == "mean":
            reply = torch.where(total[tag] > 0, reply / total[tag], reply)
        elif cell.use == "match":
            reply = torch.where(total[tag] == cell.tag, reply, value)
        replies.append(value if cell.use == "ignore" else reply)
    return replies


def _all_reduce(message: Tensor, op: Op, axis: Axis) -> Tensor:
    device = message.device
    kind = None if message.is_meta else message_device_type(axis.name, axis.device_type)
    if kind not in (None, device.type):
        message = message.to(kind)
    if torch.compiler.is_compiling():
        traceable = torch.ops._c10d_functional
        return cast(Tensor, traceable.wait_tensor(traceable.all_reduce(message, op, axis.name))).to(device)
    reduce_op = dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.MAX
    dist.all_reduce(message, reduce_op, process_groups.group_named(axis.name))
    return message.to(device)


def sending_from(device: torch.device | None) -> AbstractContextManager[Any]:
    """Make the parameters' device the current one, where torch puts objects and tensors that name no device index.

    Under DDP a script need not call `set_device`, and every rank would then send from GPU 0.
    """
    accelerator = torch.accelerator.current_accelerator()
    if device is None or accelerator is None or device.type != accelerator.type:
        return nullcontext()
    return torch.accelerator.device_index(device.index)


def gather_objects(item: Any, axis: Axis, device: torch.device) -> list[Any]:
    gathered: list[Any] = [None] * axis.size
    with sending_from(device):
        dist.all_gather_object(gathered, item, process_groups.group_named(axis.name))
    return gathered
