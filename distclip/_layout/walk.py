"""From the tensors and modules that a user passes to the parameters in them, and to those parameters' names."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from distclip._layout import arguments, ddp, fsdp1, fsdp2
from distclip._layout.arguments import Parameters, Selection, Selectors, Source
from distclip._torch import modules


class Walk(NamedTuple):
    params: list[Tensor]  # in order, and with repeats
    modules: list[nn.Module]  # all, at any depth
    unlisted: list[Tensor]  # what a module's own `parameters()` leaves out


def walk(sources: list[Source]) -> Walk:
    """Build no names on the way, since most calls need none."""
    found = Walk([], [], [])
    seen: set[int] = set()
    for source in sources:
        if isinstance(source, Tensor):
            found.params.append(source)
        elif torch.compiler.is_compiling():
            for module in source.modules():
                fsdp1.refuse_tracing(module)
                ddp.refuse_tracing(module)
            found.params.extend(source.parameters())
        elif lists_its_own_parameters(source):
            _ask_module(source, found)
        else:
            inside = modules.below([source], seen=seen)
            found.modules.extend(inside)
            found.params.extend(_parameters_of(inside))
    return found


def _parameters_of(inside: list[nn.Module]) -> list[Tensor]:
    if ddp.may_hide_parameters():
        return [param for module in inside for _, param in own_parameters(module)]
    return modules.parameters_of(inside)


def _ask_module(root: nn.Module, found: Walk) -> None:
    listed = walk(arguments.sources(f"{type(root).__name__}.parameters()", root.parameters())).params
    inside = modules.below([root])
    if ddp.may_hide_parameters():
        listed += [param for module in inside for param in ddp.hidden_parameters(module).values()]
    ids = set(map(id, listed))
    found.params.extend(listed)
    found.modules.extend(inside)
    found.unlisted.extend([param for param in _parameters_of(inside) if id(param) not in ids])
    found.unlisted.extend(fsdp1.FlatParameters(inside).unlisted(ids))


def lists_its_own_parameters(module: nn.Module) -> bool:
    """Whether the user's class has its own idea of `parameters()`. torch's wrappers only change the names."""
    listers, usual = (module.parameters, module.named_parameters), (*modules.USUAL_LISTERS, fsdp1.NAMED_PARAMETERS)
    return all(map(callable, listers)) and any(getattr(lister, "__func__", None) not in usual for lister in listers)


def own_parameters(module: nn.Module) -> list[tuple[str, Tensor]]:
    hidden = ddp.hidden_parameters(module).items() if ddp.may_hide_parameters() else ()
    return [*hidden, *[(name, param) for name, param in modules.own_parameters(module).items() if param is not None]]


def unwrapped_modules(root: nn.Module, repeats: bool = False) -> Iterator[tuple[str, nn.Module]]:
    """Each module behind its prefix in the unwrapped model. With `repeats`, a shared one comes under each prefix."""

    def visit(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        seen.add(id(module))
        yield prefix, module
        children = modules.children(module)
        added = children and (fsdp1.wrapped_child(module) or ddp.wrapped_child(module) or modules.wrapped_child(module))
        for name, child in children.items():
            if child is not None and id(child) not in seen:
                yield from visit(child, prefix if name == added else f"{prefix}{name}.")
        if repeats:
            seen.remove(id(module))

    seen: set[int] = set()
    return visit(root, "")


def unique(tensors: list[Tensor]) -> list[Tensor]:
    if torch.compiler.is_compiling():
        return list(dict.fromkeys(tensors))  # An id would tie the graph to this step's tensors.
    if len(set(map(id, tensors))) == len(tensors):
        return tensors
    return list(dict(zip(map(id, tensors), tensors, strict=True)).values())


def lasting_sources(name: str, given: Parameters, *, may_be_empty: bool = False) -> list[Source]:
    """Check the sources of an object that keeps them for later calls."""
    return fsdp2.pin_(arguments.sources(name, given, may_be_empty=may_be_empty))


def lasting_selection(name: str, given: Selectors) -> Selection:
    return fsdp2.pin_(arguments.selection(name, given))
