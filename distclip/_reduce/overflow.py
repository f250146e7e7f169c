"""The collective of a `scaler.step` whose gradients no clipping call has judged for all ranks."""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor


def on_any_rank(overflow: Tensor, groups: Iterable[dist.ProcessGroup | None]) -> Tensor:
    """Send what the scaler's own `unscale_` would, since other ranks may be in that call."""
    flag = overflow.to(torch.float32).view(1)
    for group in groups:
        dist.all_reduce(flag, group=group)
    return flag[0] > 0
