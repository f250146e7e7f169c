"""The replicas that DDP keeps. Clipping need not know them, but a record does."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from distclip._layout.groups import Axis, group_axis


def ddp_groups(roots: Iterable[nn.Module]) -> dict[int, Axis]:
    """The group over which DDP averages each parameter's gradient, by the parameter's id."""
    found: dict[int, Axis] = {}
    for root in roots:
        for module in root.modules():
            ddp: Any = module if isinstance(module, DistributedDataParallel) else _behind_replicate(module)
            if ddp is not None and ddp.process_group.size() > 1:
                found |= dict.fromkeys(map(id, ddp._module_parameters), group_axis(ddp.process_group))
    return found


def _behind_replicate(module: nn.Module) -> DistributedDataParallel | None:
    """The composable `replicate` keeps a DDP in the state that its forward hook is bound to."""
    states = [getattr(hook, "__self__", None) for hook in module._forward_pre_hooks.values()]
    wrappers = [getattr(state, "_ddp", None) for state in states]
    return next((each for each in wrappers if isinstance(each, DistributedDataParallel)), None)
