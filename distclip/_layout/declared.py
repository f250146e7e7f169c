"""Add what a topology declares to the shardings that tensors and wrappers show."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from distclip._layout import dtensor
from distclip._layout.parameters import LocalParameters
from distclip._layout.rows import Row, holder_of
from distclip._layout.selection import select
from distclip._layout.sharding import Cut, Sharding
from distclip._layout.sources import Source
from distclip._layout.topology import Split, Topology


def declare_(params: LocalParameters, others: list[Tensor], topology: Topology, known: dict[int, Sharding]) -> set[int]:
    """Enter the splits in the shardings that are `known` by id, and return the ids of the duplicates.

    `others` are the optimizers' parameters beside `params`.
    """
    topology._require_groups()
    by_id = {id(param): param for param in params.params + others}
    duplicates = _whole_parameters(params, others, "duplicates", topology._duplicates)
    # Cuts come first, then private groups in the topology's order, so that equal layouts give equal shardings.
    turns = {axis.members: index for index, axis in enumerate(topology._private)}
    splits = sorted(topology._splits, key=lambda each: turns.get(each._axis.members, 0) if each._dim is None else -1)
    declared: set[tuple[int, frozenset[int]]] = set()
    for split in splits:
        for key in _whole_parameters(params, others, repr(split), split._sources):
            if (key, split._axis.members) in declared and split._axis.size > 1:
                raise ValueError(f"A parameter is split twice over the group of {split}; list it in one Split.")
            declared.add((key, split._axis.members))
            param = by_id.get(key)
            if param is not None:
                _check_dim(split, params.rows_of([param]))
                known[key] = _with_split(known.get(key) or dtensor.shown_sharding(param), split, topology)
    return duplicates


def _check_dim(split: Split, rows: Iterable[Row]) -> None:
    for row in rows:
        if split._dim is not None and not -len(row.shape) <= split._dim < len(row.shape):
            raise ValueError(f"The dim of {split} is out of range for a parameter of shape {tuple(row.shape)}.")


def _with_split(sharding: Sharding, split: Split, topology: Topology) -> Sharding:
    axis = split._axis
    sharding.refuse_second_split(axis, f"the group of {split}")
    if axis.size == 1:
        return sharding
    if split._dim is not None:
        return sharding._replace(cuts=(*sharding.cuts, Cut(axis, split._dim)))
    axis = next(private for private in topology._private if private.members == axis.members)
    return sharding._replace(private=(*sharding.private, axis), home=None)


def _whole_parameters(params: LocalParameters, others: list[Tensor], label: str, entries: list[Source]) -> set[int]:
    keys = select(params, label, entries, others=others)
    ids = set(map(holder_of, keys))
    if len(keys) != sum(len(params.originals[key]) if key in params.originals else 1 for key in ids):
        raise ValueError(
            f"{label} holds only a part of an FSDP1 flat parameter; "
            "wrap that module by itself, or set use_orig_params=True."
        )
    return ids
