"""Each wrapper has an adapter. A new one is a subclass of `Adapter` in a file here, and an entry in `ADAPTERS`."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from distclip._layout.adapters.adapter import Adapter, Found, unknown_torch
from distclip._layout.adapters.ddp import Ddp
from distclip._layout.adapters.fsdp1 import Fsdp1
from distclip._layout.adapters.fsdp2 import Fsdp2
from distclip._layout.adapters.renaming import ActivationCheckpointing, Compiled
from distclip._torch import modules

ADAPTERS: list[type[Adapter]] = [Fsdp1, Ddp, Fsdp2, ActivationCheckpointing, Compiled]


def adapt_(found: Found) -> list[Adapter]:
    """Leave in `found.params` the parameters that get the reduced gradients."""
    try:
        return [kind(found) for kind in ADAPTERS]
    except AttributeError as error:
        raise unknown_torch(error) from error


def may_hide_parameters() -> bool:
    if torch.compiler.is_compiling():  # `refuse_tracing` has ruled that out.
        return False
    return any([kind.may_hide_parameters() for kind in ADAPTERS])  # noqa: C419  A list is quicker.


def hidden_parameters(module: nn.Module) -> dict[str, Tensor]:
    return {name: param for kind in ADAPTERS for name, param in kind.hidden_parameters(module).items()}


def wrapped_children(kind: type[nn.Module]) -> tuple[str, ...]:
    """The children of such a module whose names are no part of the unwrapped model's."""
    return tuple([each.child for each in ADAPTERS if each.child and issubclass(kind, each.wrappers)])


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside any wrappers."""
    for name in wrapped_children(type(module)):
        child = modules.children([module])[0].get(name)
        if child is not None:
            return unwrapped(child)
    return module
