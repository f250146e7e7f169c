"""Telling all ranks of an overflow where the norm's own messages have not."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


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
