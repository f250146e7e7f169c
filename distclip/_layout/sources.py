"""This file turns the tensors, modules and name patterns that users pass into checked lists."""

from __future__ import annotations

import gc
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from distclip._layout import adapters
from distclip._layout.adapters.adapter import Found
from distclip._util.warnings import warn

Source: TypeAlias = Tensor | nn.Module
Parameters: TypeAlias = Source | Iterable[Source]
Selectors: TypeAlias = Source | str | Iterable[Source | str]  # A string is a pattern over the parameters' names.
Selection: TypeAlias = list[Source | str]

_Entry = TypeVar("_Entry")
LONGEST_PATTERN = 1_000  # characters. Translating one can take time that grows with their square.
SETS: tuple[type[Any], ...] = (set, frozenset, type(iter(set())))


class _MarkedList(list[Source]):
    """A list that tells where it came from. A copy is a plain list."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)


class Unordered(_MarkedList):
    """What a `set` held. Its order follows addresses, so it differs from rank to rank."""


class Empty(_MarkedList):
    """It marks an iterator that gave nothing, as that of a stage without parameters does."""


class Spent(Empty):
    """It marks an iterator that gave nothing because it had been read before."""


def as_sources(name: str, given: Parameters, *, may_be_empty: bool = False) -> list[Source]:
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
    elif isinstance(given, _MarkedList):
        entries = type(given)(given)
    elif isinstance(given, Iterator):
        was_spent = has_ended(given)
        hidden = _left_out_of(given)
        entries = [*given, *hidden]
        if not entries and was_spent:
            entries = Spent()
        elif not entries and not may_be_empty:
            entries = Empty()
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


def as_selection(name: str, given: Selectors) -> Selection:
    """As `as_sources`, where a string is a pattern."""
    listed: Any = [given] if isinstance(given, str) else given
    entries = cast(Selection, _unspent(name, _entries(name, listed, True, (Tensor, nn.Module, str))))
    for entry in entries:
        if isinstance(entry, str) and len(entry) > LONGEST_PATTERN:
            raise ValueError(
                f"{name} has a pattern of {len(entry):,} characters, and the limit is {LONGEST_PATTERN:,}; "
                "use * in it, or list several patterns."
            )
    return entries


def _unspent(name: str, entries: list[Source]) -> list[Source]:
    if isinstance(entries, Spent):
        raise ValueError(f"{name} is a spent iterator, which can be read only once; pass the model, or a list.")
    return entries


def unordered(name: str, purpose: str) -> TypeError:
    return TypeError(
        f"{name} is a set, whose order differs from rank to rank and from run to run, and {purpose}. "
        "Pass the model, or a list."
    )


def has_ended(given: Iterator[Any], depth: int = 4) -> bool:
    """A built-in iterator lets go of its source at the end, and one such as `filter` holds the iterator it reads."""
    if inspect.isgenerator(given) and inspect.getgeneratorstate(given) == inspect.GEN_CLOSED:
        return True
    held = [part for part in gc.get_referents(given) if not isinstance(part, type)]
    return not held or any(depth and isinstance(part, Iterator) and has_ended(part, depth - 1) for part in held)


def _left_out_of(given: object) -> list[Tensor]:
    """What an unread `module.parameters()` will leave out, because a wrapper has unregistered it."""
    if not (adapters.may_hide_parameters() and inspect.isgenerator(given)):
        return []
    if given.gi_code is not nn.Module.parameters.__code__ or inspect.getgeneratorstate(given) != inspect.GEN_CREATED:
        return []
    call = inspect.getgeneratorlocals(given)
    inside = call["self"].modules() if call["recurse"] else [call["self"]]
    return [param for module in inside for param in adapters.hidden_parameters(module).values()]


def lasting_sources(name: str, given: Parameters) -> list[Source]:
    """Check the sources of an object that keeps them for later calls."""
    return _pinned(_unspent(name, as_sources(name, given, may_be_empty=True)))


def lasting_selection(name: str, given: Selectors) -> Selection:
    return _pinned(as_selection(name, given))


def _pinned(entries: list[_Entry]) -> list[_Entry]:
    """Replace stand-ins now. FSDP2 forgets those on a smaller mesh at the next forward pass."""
    found = Found([entry for entry in entries if isinstance(entry, DTensor)])
    for adapter in adapters.adapt_(found):
        entries[:] = [cast(_Entry, adapter.stand_ins.get(id(entry), entry)) for entry in entries]
    return entries


def warn_if_spent(name: str, entries: Sequence[object]) -> None:
    if isinstance(entries, Empty):
        warn(
            f"`{name}` is an empty generator or a spent iterator, so no parameter was taken from it. "
            "An iterator can be read only once; pass the model, or a list."
        )
