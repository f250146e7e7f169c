"""The one collective of `History.by_rank`."""

from __future__ import annotations

import torch
import torch.distributed as dist

from distclip._layout.groups import message_device_type
from distclip._reduce.exchange import sending_from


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
