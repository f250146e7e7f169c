"""Let one rank answer for a group, so that only it holds what all ranks say, and all hear the same."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from distclip._layout.groups import Axis
from distclip._reduce.exchange import sending_from
from distclip._torch import process_groups

_Item = TypeVar("_Item")
_Answer = TypeVar("_Answer")


def ask_leader(
    item: _Item, answer: Callable[[list[_Item]], _Answer], axis: Axis | None, device: torch.device | None
) -> _Answer:
    """Return `answer` of all ranks' items. If it raises, all ranks do."""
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
