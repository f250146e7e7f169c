"""These functions read modules' private dicts, which is far quicker than torch's generators and builds no names."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torch import Tensor, nn


def registered_parameters(modules: list[nn.Module]) -> list[Tensor]:
    """The parameters of each module itself, without those of its children."""
    return [param for module in modules for param in module._parameters.values() if param is not None]


def parameter_dicts(modules: Sequence[nn.Module]) -> list[dict[str, nn.Parameter | None]]:
    return [module._parameters for module in modules]


def children(modules: Sequence[nn.Module]) -> list[dict[str, nn.Module | None]]:
    return [module._modules for module in modules]


def below(roots: Sequence[nn.Module], stop: type[nn.Module] | None = None) -> list[nn.Module]:
    """What `modules()` gives, at a fraction of its cost. It leaves out each `stop` and all below it."""
    found: dict[int, nn.Module] = {}
    _collect_(found, roots, stop)
    return [*found.values()]


def _collect_(found: dict[int, nn.Module], modules: Iterable[nn.Module | None], stop: type[nn.Module] | None) -> None:
    for module in modules:
        if module is None or id(module) in found or (stop and isinstance(module, stop)):
            continue
        found[id(module)] = module
        if module._modules:
            _collect_(found, module._modules.values(), stop)
