"""Find the tensors, modules and name patterns that a rule or a topology lists among a call's parameters."""

from __future__ import annotations

import difflib
import fnmatch
import functools
import re
from collections.abc import Sequence
from itertools import chain

from torch import Tensor, nn

from distclip._layout.parameters import LocalParameters
from distclip._layout.rows import Key, holder_of
from distclip._layout.sources import Source
from distclip._layout.walk import own_parameters, walk
from distclip._torch.modes import compile_time_constant
from distclip._util.warnings import warn


def select(
    params: LocalParameters,
    label: str,
    entries: Sequence[Source | str],
    *,
    others: Sequence[Tensor] = (),
    may_be_elsewhere: bool = False,
) -> set[Key]:
    """The rows that the entries stand for.

    Args:
        label: What errors call the list.
        others: More tensors that it may hold, such as the optimizers'.
        may_be_elsewhere: Whether a pattern may mean tensors that only other ranks have.
    """
    chosen: set[Key] = set()
    for entry in entries:
        if isinstance(entry, str):
            chosen.update(_by_pattern(params, label, entry, may_be_elsewhere))
        else:
            chosen.update(_by_source(params, label, entry, others))
    return chosen


def _by_source(params: LocalParameters, label: str, source: Source, others: Sequence[Tensor]) -> list[Key]:
    tensors = [source] if isinstance(source, Tensor) else walk([source]).params
    keys: list[Key] = []
    if params.joins_parameters and isinstance(source, nn.Module):
        keys = [key for module in source.modules() for key in params.own_keys(module).values()]
        keys = [key for key in keys if holder_of(key) in params.originals]
        if keys:
            shown = {id(param) for module in source.modules() for param in _shown_for_originals(params, module)}
            tensors = [tensor for tensor in tensors if id(tensor) not in shown and id(tensor) not in params.originals]
    if not all(id(tensor) in params.ids for tensor in tensors):
        tensors = LocalParameters([*tensors]).params
        _refuse_unknown(params, label, source, {id(tensor) for tensor in tensors} - {id(each) for each in others})
    return keys + [row.key for row in params.rows_of(tensors)]


def _shown_for_originals(params: LocalParameters, module: nn.Module) -> list[Tensor]:
    """Views that stand in a module for parameters that a wrapper has joined."""
    keys = params.own_keys(module)
    return [view for name, view in own_parameters(module).items() if holder_of(keys.get(name, 0)) in params.originals]


def _refuse_unknown(params: LocalParameters, label: str, source: Source, ids: set[int]) -> None:
    ids = ids - params.ids
    if ids and params.within:
        ids -= params.whole.ids
    if ids and params.found.unlisted:
        ids -= LocalParameters([*params.found.unlisted]).ids
    if ids:
        what = f"a tensor of shape {tuple(source.shape)}" if isinstance(source, Tensor) else type(source).__name__
        raise ValueError(
            f"{label} holds {what}, which is not among the parameters being clipped. Wrapping a model replaces "
            "its parameters: take them from the model after wrapping, or pass the module that owns them."
        )


def _by_pattern(params: LocalParameters, label: str, pattern: str, may_be_elsewhere: bool) -> list[Key]:
    if not (params.within or len(params.modules) == len(params.sources)):
        raise ValueError(
            f"{label} has the pattern {pattern!r}, but bare tensors have no names to match. "
            "Pass modules in place of their parameters."
        )
    named = params.named_keys(repeats=True)
    keys = [*chain.from_iterable([each.keys for each in named])]
    indices, near = _matches(pattern, tuple(chain.from_iterable([each.names for each in named])))
    if not indices:
        hint = f"The nearest names are {near}." if near else "This rank has no parameter."
        message = f"{label} has the pattern {pattern!r}, which matches no parameter's whole name on this rank. {hint}"
        if not may_be_elsewhere:
            raise ValueError(message)
        warn(f"{message} That is right only if another stage or expert rank holds what it means.")
    return [keys[index] for index in indices]


@compile_time_constant
def _matches(pattern: str, names: tuple[str, ...]) -> tuple[tuple[int, ...], str]:
    """The indices of the names that match or, if there are none, the nearest names."""
    known = _matches_among(names)
    if pattern not in known:
        match = re.compile(fnmatch.translate(pattern)).match
        indices = tuple([index for index, name in enumerate(names) if match(name)])
        near = [] if indices else difflib.get_close_matches(pattern[:200], dict.fromkeys(names), cutoff=0)
        known[pattern] = indices, ", ".join(near)
    return known[pattern]


@functools.lru_cache(maxsize=16)
def _matches_among(names: tuple[str, ...]) -> dict[str, tuple[tuple[int, ...], str]]:
    """Where the results for these names are kept, since each call asks the same again."""
    return {}
