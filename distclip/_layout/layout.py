"""The parameters of one call, sorted by how they are spread over ranks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from distclip import _arguments, _compat
from distclip._arguments import Source
from distclip._layout.collect import FSDP1_WITHOUT_MODULE, Collection, unique
from distclip._layout.groups import PLAIN, Axis, Cut, Sharding, dtensor_sharding, group_axis
from distclip._layout.topology import Split, Topology, checked_topology


class Piece(NamedTuple):
    """What this rank holds of one of the model's tensors. An FSDP1 flat parameter has many."""

    param: Tensor
    value: Tensor
    grad: Tensor | None
    position: int = 0  # inside a flat parameter
    original: _compat.Original | None = None  # set where `value` and `grad` are stretches of the flattened tensor

    @property
    def key(self) -> tuple[int, int]:
        return id(self.param), self.position

    @property
    def shape(self) -> torch.Size:
        """From before DTensor or FSDP1 cut it."""
        return self.param.shape if self.original is None else self.original.shape


class Layout:
    """Built anew on each call, from the parameters and the topology alone, so it cannot go stale."""

    def __init__(self, sources: list[Source], topology: Topology | None = None, keep_repeats: bool = False) -> None:
        checked_topology(topology)
        self.collection = Collection(sources)
        self.pipeline = None if topology is None else topology._pipeline
        self.private = () if topology is None else topology._private
        self.duplicates: set[int] = set()
        params = self.collection.params
        has_dtensors = any(issubclass(kind, DTensor) for kind in set(map(type, params)))
        self.is_plain = topology is None and not has_dtensors and not self.collection.units
        self.params = params if self.is_plain and keep_repeats else unique(params)
        known = self._fsdp1_shardings()
        if topology is not None:
            self._declare(topology, known)
        # No bucket is empty: a rank without parameters must not add a slot that its peers lack.
        self.buckets = _sort(self.params, known) if has_dtensors or known or not params else {PLAIN: self.params}
        self._refuse_lost_shards(known)
        if self.pipeline is not None:
            for sharding in self.buckets:
                _refuse_second_split(self.pipeline, sharding, "the pipeline group")

    def result_dtype(self) -> torch.dtype:
        dtypes = _compat.dtypes(self.params)
        return torch.float64 if torch.float64 in dtypes or torch.complex128 in dtypes else torch.float32

    def order(self, norm_type: float | str) -> float:
        """Check the order of a norm. Only plain tensors can have one of zero or below."""
        return _arguments.number("norm_type", norm_type) if self.is_plain else _arguments.positive_order(norm_type)

    def require_real(self) -> None:
        has_complex = any(dtype.is_complex for dtype in _compat.dtypes(self.params))
        if has_complex and any(param.is_complex() and param.requires_grad for param in self.params):
            raise RuntimeError("Complex gradients have no order to clamp by; clip their norm instead.")

    def pieces(self, params: list[Tensor]) -> Iterator[Piece]:
        originals = self.collection.originals if self.collection.units else {}
        for param in params:
            value, grad = _compat.local(param), param.grad
            grad = None if grad is None else _compat.local(grad)
            # NO_SHARD leaves the originals in shape.
            if not originals or id(param) not in originals or value.ndim != 1:
                yield Piece(param, value, grad)
                continue
            for position, original in enumerate(originals[id(param)]):
                stretch = slice(original.offset, original.offset + original.length)
                yield Piece(param, value[stretch], None if grad is None else grad[stretch], position, original)

    def _fsdp1_shardings(self) -> dict[int, Sharding]:
        known: dict[int, Sharding] = {}
        seen: dict[tuple[int, int], Sharding] = {}
        for unit in self.collection.units:
            if unit.over_dtensors:
                raise ValueError("FSDP1 over DTensors hides their placements; shard with fully_shard (FSDP2) instead.")
            if not unit.is_sharded_now:
                raise RuntimeError(
                    "This FSDP1 module's gradients are not reduced and sharded; "
                    "clip after a backward pass outside no_sync(), and outside summon_full_params()."
                )
            groups = id(unit.shard_group), id(unit.replica_group)
            if groups not in seen:
                shards, copies = (
                    [group_axis(group, unit.device_type)] if group is not None and group.size() > 1 else []
                    for group in (unit.shard_group, unit.replica_group)
                )
                seen[groups] = Sharding(tuple(Cut(axis, None) for axis in shards), tuple(copies))
            known.update(dict.fromkeys(map(id, unit.holders), seen[groups]))
        return known

    def _refuse_lost_shards(self, known: dict[int, Sharding]) -> None:
        plain = self.params if known else self.buckets.get(PLAIN, [])
        wrapped = {id(holder) for unit in self.collection.units for holder in unit.holders}
        if any(id(param) not in wrapped for param in filter(_compat.is_fsdp1_shard, plain)):
            raise ValueError(FSDP1_WITHOUT_MODULE)
        if not self.params and any(
            _compat.holds_fsdp1_views(module) for root in self.collection.modules for module in root.modules()
        ):
            raise ValueError(FSDP1_WITHOUT_MODULE)

    def _declare(self, topology: Topology, known: dict[int, Sharding]) -> None:
        by_id = {id(param): param for param in self.params}
        self.duplicates = self._holders("duplicates", topology._duplicates)
        # Cuts first, then private groups in the topology's order: equal layouts then give equal shardings.
        turn = {axis.members: index for index, axis in enumerate(self.private)}
        splits = sorted(topology._splits, key=lambda s: turn.get(s._axis.members, 0) if s._dim is None else -1)
        declared: set[tuple[int, frozenset[int]]] = set()
        for split in splits:
            for holder in self._holders(repr(split), split._sources):
                if (holder, split._axis.members) in declared:
                    raise ValueError(f"A parameter is split twice over the group of {split}; list it in one Split.")
                declared.add((holder, split._axis.members))
                param = by_id[holder]
                known[holder] = self._split(param, known.get(holder) or _own_sharding(param), split)

    def _split(self, param: Tensor, sharding: Sharding, split: Split) -> Sharding:
        axis, dim = split._axis, split._dim
        _refuse_second_split(axis, sharding, f"the group of {split}")
        if dim is not None:
            inside = self.collection.originals.get(id(param), []) if self.collection.units else []
            for shape in [original.shape for original in inside] or [param.shape]:
                if not -len(shape) <= dim < len(shape):
                    raise ValueError(f"The dim of {split} is out of range for a parameter of shape {tuple(shape)}.")
        if axis.size == 1:
            return sharding
        if dim is not None:
            return sharding._replace(cuts=(*sharding.cuts, Cut(axis, dim)))
        axis = next(private for private in self.private if private.members == axis.members)
        return sharding._replace(private=(*sharding.private, axis), home=None)

    def _holders(self, name: str, entries: list[Source]) -> set[int]:
        keys = self.collection.select(name, entries)
        holders = {holder for holder, _ in keys}
        originals = self.collection.originals if self.collection.units else {}
        if len(keys) != sum(len(originals[holder]) if holder in originals else 1 for holder in holders):
            raise ValueError(
                f"{name} holds only a part of an FSDP1 flat parameter; "
                "wrap that module by itself, or set use_orig_params=True."
            )
        return holders


def _own_sharding(param: Tensor) -> Sharding:
    return dtensor_sharding(param.device_mesh, param.placements) if isinstance(param, DTensor) else PLAIN


def _sort(params: list[Tensor], known: dict[int, Sharding]) -> dict[Sharding, list[Tensor]]:
    buckets: dict[Sharding, list[Tensor]] = {}
    # Neighbours are nearly always laid out alike, and comparing them is cheaper than a look-up for each.
    for run in [[param] for param in params] if known else _compat.runs_placed_alike(params):
        sharding = known[id(run[0])] if known and id(run[0]) in known else _own_sharding(run[0])
        buckets.setdefault(sharding, []).extend(run)
    return buckets


def _refuse_second_split(axis: Axis, sharding: Sharding, what: str) -> None:
    for other in (*(cut.axis for cut in sharding.cuts), *sharding.private):
        if axis.overlaps(other):
            raise ValueError(
                f"A parameter is split twice over ranks {sorted(axis.members & other.members)}: by {what}, and by its "
                "placements, its FSDP wrapper or another Split. Declare only what the tensors do not show."
            )
