"""The adapter for DDP. It replicates plain tensors, so it matters only over DTensors, which it hides.

Around a tensor-parallel model, DDP turns each DTensor parameter into a plain one that carries its spec. Its first
forward pass then unregisters those, and leaves DTensor views of them in the modules.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.nn.parallel import DistributedDataParallel

from distclip._layout.groups import Axis, group_axis
from distclip._torch.modules import of_kind

MARK = "_st_info"  # the attribute that holds the spec


def spec_of(param: Tensor) -> DTensorSpec | None:
    return getattr(param, MARK, None)


def may_hide_parameters() -> bool:
    """DDP imports this module when it first wraps DTensors. Until then, no module need be searched."""
    return "torch.distributed.tensor.parallel.ddp" in sys.modules


def hidden_parameters(module: nn.Module) -> dict[str, Tensor]:
    """Those of this module's own that DDP has unregistered."""
    views = [(name, value) for name, value in vars(module).items() if type(value) is DTensor]
    return {name: param for name, view in views if (param := _behind_view(view)) is not view}


def behind_views(tensors: list[Tensor]) -> list[Tensor]:
    """Replace DDP's views by the parameters that get the gradients."""
    if torch.compiler.is_compiling() or not may_hide_parameters():
        return tensors
    return list(map(_behind_view, tensors))


def _behind_view(tensor: Tensor) -> Tensor:
    base = tensor._local_tensor._base if type(tensor) is DTensor else None
    return base if base is not None and hasattr(base, MARK) else tensor


def left_out_of(given: object) -> list[Tensor]:
    """What an unread `module.parameters()` will leave out, because DDP has unregistered it."""
    if not (may_hide_parameters() and inspect.isgenerator(given)):
        return []
    if given.gi_code is not nn.Module.parameters.__code__ or inspect.getgeneratorstate(given) != inspect.GEN_CREATED:
        return []
    call = inspect.getgeneratorlocals(given)
    inside = call["self"].modules() if call["recurse"] else [call["self"]]
    return [param for module in inside for param in hidden_parameters(module).values()]


def refuse_tracing(module: nn.Module) -> None:
    if may_hide_parameters() and any(isinstance(value, DTensor) for value in vars(module).values()):
        raise RuntimeError("DDP over DTensors cannot be traced; move the clipping call out of torch.compile.")


def wrapped_child(module: nn.Module) -> str | None:
    return "module" if isinstance(module, (DistributedDataParallel, nn.DataParallel)) else None


def wrappers(modules: list[nn.Module]) -> list[DistributedDataParallel]:
    return of_kind(modules, DistributedDataParallel)


def groups_in_lockstep(modules: list[nn.Module]) -> list[dist.ProcessGroup]:
    """The wrappers' groups, except under `join()`, where a rank that is out of data makes no more calls."""
    return [wrapper.process_group for wrapper in wrappers(modules) if not wrapper._join_config.enable]


def is_in_no_sync(modules: list[nn.Module], params: list[Tensor]) -> bool:
    """Whether a wrapper of some of these parameters is."""
    paused = [each for each in wrappers(modules) if not each.require_backward_grad_sync]
    held = {id(param) for each in paused if each.process_group.size() > 1 for param in each._module_parameters}
    return bool(held) and not held.isdisjoint(map(id, params))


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
