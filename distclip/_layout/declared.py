"""Find what a user has listed, in a topology or a rule, among the parameters of a table."""

from __future__ import annotations

import difflib
import fnmatch
import functools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor
from torch.distributed.tensor import DTensor

from distclip._layout import ddp, dtensor, fsdp1, fsdp2
from distclip._layout.arguments import Source
from distclip._layout.groups import PLAIN, Cut, Sharding
from distclip._layout.rows import Key
from distclip._layout.topology import Split, Topology
from distclip._layout.walk import walk
from distclip._torch.modes import compile_time_constant

if TYPE_CHECKING:
    from distclip._layout.table import ParameterTable


def select(table: ParameterTable, label: str, entries: Sequence[Source | str]) -> set[Key]:
    """The rows that these tensors, modules and name patterns stand for. Errors call the list by its `label`."""
    chosen: set[Key] = set()
    for pattern in [entry for entry in entries if isinstance(entry, str)]:
        chosen |= _by_pattern(table, label, pattern)
    sources = [entry for entry in entries if not isinstance(entry, str)]
    found = [ddp.behind_views([each] if isinstance(each, Tensor) else walk([each]).params) for each in sources]
    unsharded = fsdp2.look_up([param for params in found for param in params if id(param) not in table.ids])
    for source, params in zip(sources, found, strict=True):
        flattened = _flattened_rows(table, source)
        params = [p for p in unsharded.replace_unsharded(params) if not (flattened and fsdp1.is_shard(p))]
        if strangers := {id(param) for param in params if id(param) not in table.ids}:
            strangers -= {id(param) for param in table.stepped_only} | (table.whole.ids if table.within else set())
            strangers -= {id(param) for param in fsdp2.look_up(table.unlisted).replace_unsharded(table.unlisted)}
        if strangers:
            what = f"a tensor of shape {tuple(source.shape)}" if isinstance(source, Tensor) else type(source).__name__
            raise ValueError(
                f"{label} holds {what}, which is not among the parameters being clipped. Wrapping a model replaces "
                "its parameters: take them from the model after wrapping, or pass the module that owns them."
            )
        chosen |= flattened | {(id(param), 0) for param in params}
    return chosen


def _flattened_rows(table: ParameterTable, source: Source) -> set[Key]:
    if not table.flats.exist:
        return set()
    if isinstance(source, Tensor):
        return {(id(source), position) for position in range(len(table.flats.originals.get(id(source), ())))}
    return {key for module in source.modules() for key in table.flats.taken_from(module).values()}


def _by_pattern(table: ParameterTable, label: str, pattern: str) -> set[Key]:
    if not (table.within or len(table.modules) == len(table.sources)):
        raise ValueError(
            f"{label} has the pattern {pattern!r}, but bare tensors have no names to match. "
            "Pass modules in place of their parameters."
        )
    keys, names = table.aliases()
    places, near = _matches(pattern, names)
    if not places:
        hint = f"The nearest names are {near}." if near else "This rank has no parameter."
        message = f"{label} has the pattern {pattern!r}, which matches no parameter's whole name on this rank. {hint}"
        if not table.lacks_others_tensors:
            raise ValueError(message)
        table.warnings.append(f"{message} That is right only if another stage or expert rank holds what it means.")
    return {keys[place] for place in places}


@compile_time_constant
def _matches(pattern: str, names: tuple[str, ...]) -> tuple[tuple[int, ...], str]:
    """The places of the names that match or, if there are none, the nearest names."""
    known = _matches_among(names)
    if pattern not in known:
        match = re.compile(fnmatch.translate(pattern)).match
        places = tuple([place for place, name in enumerate(names) if match(name)])
        near = [] if places else difflib.get_close_matches(pattern[:200], dict.fromkeys(names), cutoff=0)
        known[pattern] = places, ", ".join(near)
    return known[pattern]


@functools.lru_cache(maxsize=16)
def _matches_among(names: tuple[str, ...]) -> dict[str, tuple[tuple[int, ...], str]]:
    """Where the results for these names are kept, since each call asks the same again."""
    return {}


def shown_sharding(param: Tensor) -> Sharding:
    """How a tensor is split, by its own placements."""
    if isinstance(param, DTensor):
        return dtensor.sharding_of(param.device_mesh, param.placements)
    spec = ddp.spec_of(param)
    return PLAIN if spec is None else dtensor.sharding_of(spec.mesh, spec.placements)


def declare_(table: ParameterTable, topology: Topology, known: dict[int, Sharding]) -> None:
    """Enter a topology's duplicates in the table, and its splits in the shardings that are `known` by id."""
    topology._require_groups()
    by_id = {id(param): param for param in table.params + table.stepped_only}
    table.duplicates = _whole_parameters(table, "duplicates", topology._duplicates)
    # Cuts first, then private groups in the topology's order: equal layouts then give equal shardings.
    places = {axis.members: index for index, axis in enumerate(table.private)}
    splits = sorted(topology._splits, key=lambda s: places.get(s._axis.members, 0) if s._dim is None else -1)
    declared: set[tuple[int, frozenset[int]]] = set()
    for split in splits:
        for key in _whole_parameters(table, repr(split), split._sources):
            if (key, split._axis.members) in declared and split._axis.size > 1:
                raise ValueError(f"A parameter is split twice over the group of {split}; list it in one Split.")
            declared.add((key, split._axis.members))
            if (param := by_id.get(key)) is not None:
                known[key] = _with_split(table, param, known.get(key) or shown_sharding(param), split)


def _with_split(table: ParameterTable, param: Tensor, sharding: Sharding, split: Split) -> Sharding:
    axis, dim = split._axis, split._dim
    sharding.refuse_second_split(axis, f"the group of {split}")
    if dim is not None:
        for shape in [row.shape for row in table.rows_of([param])]:
            if not -len(shape) <= dim < len(shape):
                raise ValueError(f"The dim of {split} is out of range for a parameter of shape {tuple(shape)}.")
    if axis.size == 1:
        return sharding
    if dim is not None:
        return sharding._replace(cuts=(*sharding.cuts, Cut(axis, dim)))
    axis = next(private for private in table.private if private.members == axis.members)
    return sharding._replace(private=(*sharding.private, axis), home=None)


def _whole_parameters(table: ParameterTable, label: str, entries: list[Source]) -> set[int]:
    keys = select(table, label, entries)
    ids, originals = {key for key, _ in keys}, table.flats.originals
    if len(keys) != sum(len(originals[key]) if key in originals else 1 for key in ids):
        raise ValueError(
            f"{label} holds only a part of an FSDP1 flat parameter; "
            "wrap that module by itself, or set use_orig_params=True."
        )
    return ids
