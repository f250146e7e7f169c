"""Checks of what users pass. They run before any gradient changes or any collective starts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

Source: TypeAlias = Tensor | nn.Module
Parameters: TypeAlias = Source | Iterable[Source]


def number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{name} must be a number, not {value!r}.") from None


def limit(name: str, value: Any) -> float:
    bound = number(name, value)
    is_traced = torch.compiler.is_compiling() and isinstance(value, Tensor)  # A graph cannot branch on it.
    if not is_traced and not bound >= 0:
        raise ValueError(f"{name} is {bound}, which would flip or poison the gradients; pass a number of 0 or more.")
    return bound


def positive_order(norm_type: Any) -> float:
    order = number("norm_type", norm_type)
    if not order > 0:
        raise ValueError(f"A norm of order {order} cannot be added up from parts; pass a norm_type above 0, or inf.")
    return order


def sources(name: str, given: Parameters) -> list[Source]:
    """Turn a tensor, a module or an iterable of them into a list, reading a generator once."""
    if isinstance(given, (Tensor, nn.Module)):
        return [given]
    if isinstance(given, (str, Mapping)) or not (isinstance(given, Iterable) or hasattr(given, "__getitem__")):
        cure = " Pass its .values()." if isinstance(given, Mapping) else ""
        raise TypeError(f"{name} must be a tensor, a module or an iterable of them, not {type(given).__name__}.{cure}")
    entries = list(given)
    for kind in set(map(type, entries)):
        if not issubclass(kind, (Tensor, nn.Module)):
            raise TypeError(
                f"{name} holds an entry of type {kind.__name__}, which is neither a tensor nor a module. "
                "Pass the model, or its parameters without names or optimizer groups around them."
            )
    return entries
