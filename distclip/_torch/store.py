"""The key-value store through which a job's ranks found each other."""

from __future__ import annotations

import torch.distributed as dist
from torch._C._distributed_c10d import Store


def default_store() -> Store:
    return dist.distributed_c10d._get_default_store()
