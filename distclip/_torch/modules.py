"""Modules and their wrappers."""

from __future__ import annotations

from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
from torch.distributed.fsdp import FullyShardedDataParallel

_USUAL = (
    nn.Module.parameters,
    nn.Module.named_parameters,
    FullyShardedDataParallel.named_parameters,
    ActivationWrapper.named_parameters,
)


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def wrapped_child(module: nn.Module) -> str | None:
    """The name that a wrapper adds to the names of the parameters inside it."""
    if isinstance(module, FullyShardedDataParallel):
        return "_fsdp_wrapped_module"
    if isinstance(module, ActivationWrapper):
        return "_checkpoint_wrapped_module"
    if isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return "module"
    return "_orig_mod" if "_orig_mod" in module._modules else None


def lists_its_own_parameters(module: nn.Module) -> bool:
    """Whether the user's class has its own idea of `parameters()`. torch's wrappers only change the names."""
    listers = module.parameters, module.named_parameters
    return all(map(callable, listers)) and any(getattr(lister, "__func__", None) not in _USUAL for lister in listers)


def is_joining(module: nn.parallel.DistributedDataParallel) -> bool:
    """Whether the module has been put under `join()`, where a rank that is out of data makes no more calls."""
    return bool(module._join_config.enable)
