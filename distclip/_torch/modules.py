"""The insides of modules, and the wrappers that change nothing but names."""

from __future__ import annotations

from typing import TypeVar, cast

from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper

_Module = TypeVar("_Module", bound=nn.Module)
USUAL_LISTERS = (nn.Module.parameters, nn.Module.named_parameters, ActivationWrapper.named_parameters)


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def of_kind(modules: list[nn.Module], kind: type[_Module]) -> list[_Module]:
    """A model has many modules of few classes, so each class is looked at once."""
    kinds = {each for each in set(map(type, modules)) if issubclass(each, kind)}
    return cast(list[_Module], [module for module in modules if type(module) in kinds]) if kinds else []


def parameters_of(modules: list[nn.Module]) -> list[Tensor]:
    """Each module's own, in order."""
    return [param for module in modules for param in module._parameters.values() if param is not None]


def below(roots: list[nn.Module], stop: type[nn.Module] | None = None, seen: set[int] | None = None) -> list[nn.Module]:
    """What `modules()` gives, at a third of its cost. It leaves out the ids `seen`, and all from a `stop` down."""
    found, seen = [], set() if seen is None else seen
    stack: list[nn.Module | None] = [*reversed(roots)]
    while stack:
        module = stack.pop()
        if module is not None and id(module) not in seen and not (stop and isinstance(module, stop)):
            seen.add(id(module))
            found.append(module)
            if inside := module._modules:
                stack += reversed([*inside.values()])
    return found


def wrapped_child(module: nn.Module) -> str | None:
    """The name that activation checkpointing or `torch.compile` adds to the names of the parameters inside."""
    if isinstance(module, ActivationWrapper):
        return "_checkpoint_wrapped_module"
    return "_orig_mod" if "_orig_mod" in module._modules else None
