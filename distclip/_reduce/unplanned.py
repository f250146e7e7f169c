"""These collectives are outside any plan. They serve `audit`, `History.by_rank` and the scaler's overflow flag."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from distclip._layout.sharding import Axis, message_device_type
from distclip._reduce.exchange import sending_from
from distclip._torch import process_groups

_Item = TypeVar("_Item")
_Answer = TypeVar("_Answer")


def ask_leader(
    item: _Item, answer: Callable[[list[_Item]], _Answer], axis: Axis | None, device: torch.device | None
) -> _Answer:
    """The first rank gathers all items and runs `answer` on them. All ranks get its result, or raise its error."""
    if axis is None or axis.size == 1:
        return answer([item])
    group = process_groups.group_named(axis.name)
    leader = min(axis.members)
    items: list[Any] | None = [None] * axis.size if dist.get_rank() == leader else None
    with sending_from(device):
        dist.gather_object(item, items, leader, group)
    reply: list[Any] = [None]
    if items is not None:
        try:
            reply = [answer(items)]
        except Exception as error:
            reply = [error]
    with sending_from(device):
        dist.broadcast_object_list(reply, leader, group)
    if isinstance(reply[0], Exception):
        raise reply[0]
    return cast(_Answer, reply[0])


def from_each_rank(numbers: list[float], group: dist.ProcessGroup | None, device: torch.device) -> list[list[float]]:
    """Every rank's `numbers`, in the order of the ranks in `group`. Without a job, this process is the only rank."""
    if group is None:
        if not dist.is_initialized():
            return [numbers]
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group must be a process group that this rank is in, as mesh.get_group() gives, not {group!r}."
        )
    kind = message_device_type(group.group_name, "cpu") or "cpu"
    with sending_from(device):
        mine = torch.tensor(numbers, dtype=torch.float64, device=kind)
        everyone = mine.new_zeros(group.size(), len(numbers))
        everyone[group.rank()] = mine
        dist.all_reduce(everyone, group=group)
    return everyone.tolist()


def on_any_rank(overflow: Tensor, groups: Iterable[dist.ProcessGroup | None]) -> Tensor:
    """Send what the scaler's own `unscale_` would, since other ranks may be in that call."""
    flag = overflow.to(torch.float32).view(1)
    for group in groups:
        dist.all_reduce(flag, group=group)
    return flag[0] > 0


def on_any_process_of(accelerator: Any, overflow: Tensor) -> Tensor:
    """Bare FSDP1 shards show no group, so the accelerator's carries the flag."""
    total: Tensor = accelerator.reduce(overflow.to(accelerator.device, torch.float32), "sum")
    return total > 0
