"""This file walks the tensors and modules that a user passes, and lists the parameters in them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from distclip._layout import adapters
from distclip._layout.adapters.adapter import Found
from distclip._layout.sources import Source, as_sources
from distclip._torch import modules

NO_ID = id(None)  # It stands for a parameter that is not there, as in a layer without a bias.


def walk(sources: list[Source], within: Sequence[nn.Module] = ()) -> Found:
    """The parameters come in order, and with repeats. No name is built, since most calls need none."""
    found = Found(cast(list[Tensor], sources), within=within)
    if not any(issubclass(kind, nn.Module) for kind in found.param_kinds):
        return found
    params: list[Tensor] = []
    roots: list[nn.Module] = []
    inside: list[nn.Module] = []
    unlisted: list[Tensor] = []
    for source in sources:
        if isinstance(source, Tensor):
            params.append(source)
            continue
        roots.append(source)
        if torch.compiler.is_compiling():
            params += _traced_parameters(source)
            continue
        below = modules.below([source])
        inside += below
        if lists_its_own_parameters(source):
            listed = _listed_parameters(source, below)
            ids = set(map(id, listed))
            params += listed
            unlisted += [param for param in _all_parameters(below) if id(param) not in ids]
        else:
            params += _all_parameters(below)
    if len(roots) > 1 and inside:
        inside = modules.below(roots)
    return Found(params, roots=roots, modules=inside, unlisted=unlisted, within=within)


def _traced_parameters(root: nn.Module) -> list[Tensor]:
    for module in root.modules():
        for kind in adapters.ADAPTERS:
            kind.refuse_tracing(module)
    return [*root.parameters()]


def _all_parameters(inside: list[nn.Module]) -> list[Tensor]:
    if adapters.may_hide_parameters():
        return [param for module in inside for param in own_parameters(module).values()]
    return modules.registered_parameters(inside)


def _listed_parameters(root: nn.Module, inside: list[nn.Module]) -> list[Tensor]:
    listed = walk(as_sources(f"{type(root).__name__}.parameters()", root.parameters())).params
    if adapters.may_hide_parameters():
        return listed + [param for module in inside for param in adapters.hidden_parameters(module).values()]
    return listed


def lists_its_own_parameters(module: nn.Module) -> bool:
    """Whether the user's class has its own idea of `parameters()`. torch's wrappers only change the names."""
    listers = module.parameters, module.named_parameters
    if not all(map(callable, listers)):
        return False
    return not all(getattr(lister, "__module__", "").startswith("torch.") for lister in listers)


def own_parameters(module: nn.Module) -> dict[str, Tensor]:
    registered = {name: param for name, param in modules.parameter_dicts([module])[0].items() if param is not None}
    return adapters.hidden_parameters(module) | registered if adapters.may_hide_parameters() else {**registered}


def unique(tensors: list[Tensor]) -> list[Tensor]:
    if torch.compiler.is_compiling():
        return list(dict.fromkeys(tensors))  # An id would tie the graph to this step's tensors.
    if len(set(map(id, tensors))) == len(tensors):
        return tensors
    return list(dict(zip(map(id, tensors), tensors, strict=True)).values())


def ids_of(items: Sequence[object]) -> list[Any]:
    """The compiler can trace `id` only in a loop, which is slower."""
    if torch.compiler.is_compiling():
        return [NO_ID if item is None else id(item) for item in items]
    return list(map(id, items))
