"""Checks of what users pass. They run before any gradient changes or any collective starts."""

from __future__ import annotations

import gc
import inspect
import math
import operator
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor, nn

from distclip._layout import ddp

Source: TypeAlias = Tensor | nn.Module
Parameters: TypeAlias = Source | Iterable[Source]
Selectors: TypeAlias = Source | str | Iterable[Source | str]  # A string is a pattern over the parameters' names.
Selection: TypeAlias = list[Source | str]

SETS: tuple[type[Any], ...] = (set, frozenset, type(iter(set())))
_NOT_THE_USERS = (f"{Path(__file__).parents[1]}{os.sep}", f"{Path(torch.__file__).with_name('utils')}{os.sep}")


class Unordered(list[Source]):
    """What a `set` held. Its order follows addresses, so it differs from rank to rank."""


class Empty(list[Source]):
    """The nothing that an iterator gave. A stage without parameters gives it too."""


class Spent(Empty):
    """The nothing that an iterator gave because it had been read before."""


def warn(messages: Iterable[str], category: type[Warning] = UserWarning) -> None:
    """Warn at the caller's line, where Python's default filter shows each message once."""
    for message in messages:
        frame, level = inspect.currentframe(), 1
        while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            frame, level = frame.f_back, level + 1
        warnings.warn(message, category, stacklevel=level)


def number(name: str, value: Any) -> float:
    if isinstance(value, bool) or str(getattr(value, "dtype", "")).endswith("bool"):
        raise TypeError(
            f"{name} must be a number, and {value!r} would count as {int(value)}. If it was meant for a flag, pass "
            "that by name, as in unitwise=True. If it was meant to turn something off, pass None or leave it out."
        )
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{name} must be a number, not {value!r}.") from None


def is_traced(value: Any) -> bool:
    """Whether this is a value that a compiled graph cannot branch on."""
    return torch.compiler.is_compiling() and isinstance(value, Tensor)


def limit(name: str, value: Any) -> float:
    bound = number(name, value)
    if not is_traced(value) and not bound >= 0:
        raise ValueError(f"{name} is {bound}, which would flip or poison the gradients; pass a number of 0 or more.")
    return bound


def positive_order(norm_type: Any) -> float:
    order = number("norm_type", norm_type)
    if not order > 0:
        raise ValueError(f"A norm of order {order} cannot be added up from parts; pass a norm_type above 0, or inf.")
    return order


def flag(name: str, value: Any) -> bool:
    if isinstance(value, (str, bytes)):
        raise TypeError(f"{name} is the string {value!r}, and even 'false' would count as true; pass True or False.")
    return bool(value)


def whole_number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> int:
    if isinstance(value, str):  # YAML reads 1e4 as a string.
        with suppress(ValueError):
            value = float(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if not least <= (whole := operator.index(value)) <= most:
        span = f"of {least:,} or more" if most == math.inf else f"from {least:,} to {most:,}"
        raise ValueError(f"{name} is {whole:,}; pass a number {span}.")
    return whole


def sources(name: str, given: Parameters, *, may_be_empty: bool = False) -> list[Source]:
    """Turn a tensor, a module or an iterable of them into a list, reading a generator once.

    With `may_be_empty`, an iterator that gives nothing is marked only if it had been read before.
    """
    return _entries(name, given, may_be_empty, (Tensor, nn.Module))


def _entries(name: str, given: Parameters, may_be_empty: bool, kinds: tuple[type, ...]) -> list[Source]:
    if isinstance(given, (Tensor, nn.Module)):
        return [given]
    if isinstance(given, (str, Mapping)) or not (isinstance(given, Iterable) or hasattr(given, "__getitem__")):
        cure = " Pass its .values()." if isinstance(given, Mapping) else ""
        raise TypeError(f"{name} must be a tensor, a module or an iterable of them, not {type(given).__name__}.{cure}")
    if torch.compiler.is_compiling():
        entries = list(given)
    elif isinstance(given, (Unordered, Empty)):
        entries = type(given)(given)
    elif isinstance(given, Iterator):
        has_ended, hidden = _has_ended(given), ddp.left_out_of(given)
        entries = [*given, *hidden] or (Spent() if has_ended else [] if may_be_empty else Empty())
    else:
        entries = list(given)
    if not torch.compiler.is_compiling() and isinstance(given, SETS) and entries:
        entries = Unordered(entries)
    for kind in set(map(type, entries)):
        if not issubclass(kind, kinds):
            raise TypeError(
                f"{name} holds an entry of type {kind.__name__}, which is neither a tensor nor a module. "
                "Pass the model, or its parameters without names or optimizer groups around them."
            )
    return entries


def selection(name: str, given: Selectors) -> Selection:
    """As `sources`, where a string is a pattern."""
    listed: Any = [given] if isinstance(given, str) else given
    return cast(Selection, _entries(name, listed, True, (Tensor, nn.Module, str)))


def unordered(name: str, purpose: str) -> TypeError:
    return TypeError(
        f"{name} is a set, whose order differs from rank to rank and from run to run, and {purpose}. "
        "Pass the model, or a list."
    )


def _has_ended(given: Iterator[Any], depth: int = 4) -> bool:
    """A built-in iterator lets go of its source at the end, and one such as `filter` holds the iterator it reads."""
    if inspect.isgenerator(given) and inspect.getgeneratorstate(given) == inspect.GEN_CLOSED:
        return True
    held = [part for part in gc.get_referents(given) if not isinstance(part, type)]
    return not held or any(depth and isinstance(part, Iterator) and _has_ended(part, depth - 1) for part in held)
