"""The parameters of one call, sorted by how they are spread over ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from distclip._layout import arguments, dtensor, fsdp1
from distclip._layout.arguments import Source
from distclip._layout.collect import Collection, Key, marks_on, unique
from distclip._layout.groups import PLAIN, Axis, Cut, Sharding, dtensor_sharding, group_axis
from distclip._layout.topology import Split, Topology, checked_topology


class Piece(NamedTuple):
    """What this rank holds of one of the model's tensors. An FSDP1 flat parameter has many."""

    param: Tensor
    position: int = 0  # inside a flat parameter
    original: fsdp1.Original | None = None  # set where the piece is a stretch of the flattened tensor

    @property
    def key(self) -> Key:
        return id(self.param), self.position

    @property
    def shape(self) -> torch.Size:
        """From before DTensor or FSDP1 cut it. A lazy layer that has never run has no elements."""
        if self.original is not None:
            return self.original.shape
        if isinstance(self.param, nn.UninitializedParameter):
            return torch.Size([0])
        spec = None if isinstance(self.param, DTensor) else dtensor.spec_under_ddp(self.param)
        return self.param.shape if spec is None else spec.shape

    @property
    def value(self) -> Tensor:
        return (
            torch.empty(0)
            if isinstance(self.param, nn.UninitializedParameter)
            else self.part_of(dtensor.local(self.param))
        )

    @property
    def grad(self) -> Tensor | None:
        return None if self.param.grad is None else self.part_of(dtensor.local(self.param.grad))

    def part_of(self, local: Tensor) -> Tensor:
        return local if self.original is None else local.narrow(0, self.original.offset, self.original.length)


class Layout:
    """Built anew on each call, from the parameters and the topology alone, so it cannot go stale.

    Args:
        keep_repeats: Count a plain tensor as often as it is listed, as torch does.
        stepped: The optimizers' parameters. Those that the sources lack are `watched`: not clipped, but an overflow in
            one must reach every rank.
        within: The whole models, where the sources are a part of them. They name the parameters, and a topology or a
            rule may speak of all of theirs.
    """

    def __init__(
        self,
        sources: list[Source],
        topology: Topology | None = None,
        *,
        keep_repeats: bool = False,
        stepped: list[Tensor] | None = None,
        within: Sequence[nn.Module] = (),
    ) -> None:
        checked_topology(topology)
        self.sources, self.topology, self._within = sources, topology, within
        self.collection = collection = Collection(sources)
        self.pipeline = None if topology is None else topology._pipeline
        self.private = () if topology is None else topology._private
        self.is_plain = topology is None and not collection.has_dtensors() and not collection.flats
        self.params = collection.params if self.is_plain and keep_repeats else unique(collection.params)
        self.watched = unique([param for param in stepped if id(param) not in collection.ids]) if stepped else []
        self.holds_a_stepped_parameter = bool(stepped) and not collection.ids.isdisjoint(map(id, stepped or ()))
        self.duplicates: set[int] = set()
        self._others: set[int] | None = None

        known = self._fsdp1_shardings()
        shards = filter(fsdp1.is_shard, self.params) if fsdp1.MARK in collection.marks else ()
        collection.require_wrappers(lost_shards=any(id(shard) not in known for shard in shards))
        if dtensor.DDP_MARK in collection.marks or (self.watched and dtensor.DDP_MARK in marks_on(self.watched)):
            known |= {id(p): _own_sharding(p) for p in self.params + self.watched if dtensor.spec_under_ddp(p)}
        if topology is not None:
            self._declare(topology, known)
        # No bucket is empty: a rank without parameters must not add a slot that its peers lack.
        self.buckets, self._samples = {PLAIN: self.params}, self.params
        if not (self.is_plain and self.params):
            self.buckets, samples = _sort(self.params, known)
            if collection.kinds == {DTensor} and not known:  # Those that share a spec share a dtype.
                self._samples = samples
        self.watched_buckets = _sort(self.watched, known)[0] if self.watched else {}
        if len(self.buckets) > 1 and self.is_unordered:
            self.buckets = {key: self.buckets[key] for key in sorted(self.buckets, key=Sharding.turn)}
            if len({repr(key.turn()) for key in self.buckets}) < len(self.buckets):
                self.require_order("its tensors are spread over ranks in several ways")
        if self.pipeline is not None:
            for sharding in self.buckets:
                _refuse_second_split(self.pipeline, sharding, "the pipeline group")

    @property
    def is_unordered(self) -> bool:
        return isinstance(self.sources, arguments.Unordered) and len(self.sources) > 1

    @property
    def is_scattered(self) -> bool:
        """Whether other ranks hold tensors of the model that this one has no piece of."""
        return self.pipeline is not None or bool(self.private)

    def require_order(self, purpose: str) -> None:
        if self.is_unordered:
            raise arguments.unordered("parameters", purpose)

    def result_dtype(self) -> torch.dtype:
        dtypes = dtensor.dtypes(self._samples)
        return torch.float64 if torch.float64 in dtypes or torch.complex128 in dtypes else torch.float32

    def order(self, norm_type: float | str) -> float:
        """Check the order of a norm. Only plain tensors can have one of zero or below."""
        return arguments.number("norm_type", norm_type) if self.is_plain else arguments.positive_order(norm_type)

    def require_real(self, keys: set[Key] | None = None) -> None:
        if any(dtype.is_complex for dtype in dtensor.dtypes(self._samples)) and any(
            param.is_complex() and param.requires_grad and (keys is None or (id(param), 0) in keys)
            for param in self.params
        ):
            raise RuntimeError("Complex gradients have no order to clamp by; clip their norm instead.")

    def pieces(self, params: list[Tensor]) -> Iterator[Piece]:
        originals = self.collection.originals if self.collection.flats else {}
        for param in params:
            # NO_SHARD leaves the originals in shape.
            if not originals or id(param) not in originals or param.ndim != 1:
                yield Piece(param)
            else:
                for position, original in enumerate(originals[id(param)]):
                    yield Piece(param, position, original)

    def homes(self) -> dict[Key, tuple[int, str]]:
        """As `Collection.homes`, also for bare tensors that lie within the models."""
        homes = self.collection.homes()
        if self._within and len(homes) < len(self.params):
            return homes | Collection([*self._within]).homes()
        return homes

    def select(self, name: str, entries: list[Source]) -> set[Key]:
        """Find the entries of a topology or a rule."""
        if not entries:
            return set()
        if self._others is None:
            self._others = {id(param) for param in self.watched}
            if self._within:
                self._others |= Collection([*self._within]).ids
        return self.collection.select(name, entries, self._others)

    def _fsdp1_shardings(self) -> dict[int, Sharding]:
        known: dict[int, Sharding] = {}
        seen: dict[tuple[int, int], Sharding] = {}
        for flat in self.collection.flats:
            if flat.over_dtensors:
                raise ValueError("FSDP1 over DTensors hides their placements; shard with fully_shard (FSDP2) instead.")
            if not flat.is_sharded_now:
                raise RuntimeError(
                    "This FSDP1 module's gradients are not reduced and sharded; "
                    "clip after a backward pass outside no_sync(), and outside summon_full_params()."
                )
            groups = id(flat.shard_group), id(flat.replica_group)
            if groups not in seen:
                shards, copies = (
                    [group_axis(group, flat.device_type)] if group is not None and group.size() > 1 else []
                    for group in (flat.shard_group, flat.replica_group)
                )
                seen[groups] = Sharding(tuple(Cut(axis, None) for axis in shards), tuple(copies))
            known.update(dict.fromkeys(map(id, flat.holders), seen[groups]))
        return known

    def _declare(self, topology: Topology, known: dict[int, Sharding]) -> None:
        topology._require_groups()
        by_id = {id(param): param for param in self.params + self.watched}
        self.duplicates = self._holders("duplicates", topology._duplicates)
        # Cuts first, then private groups in the topology's order: equal layouts then give equal shardings.
        turn = {axis.members: index for index, axis in enumerate(self.private)}
        splits = sorted(topology._splits, key=lambda s: turn.get(s._axis.members, 0) if s._dim is None else -1)
        declared: set[tuple[int, frozenset[int]]] = set()
        for split in splits:
            for holder in self._holders(repr(split), split._sources):
                if (holder, split._axis.members) in declared and split._axis.size > 1:
                    raise ValueError(f"A parameter is split twice over the group of {split}; list it in one Split.")
                declared.add((holder, split._axis.members))
                if (param := by_id.get(holder)) is not None:
                    known[holder] = self._split(param, known.get(holder) or _own_sharding(param), split)

    def _split(self, param: Tensor, sharding: Sharding, split: Split) -> Sharding:
        axis, dim = split._axis, split._dim
        _refuse_second_split(axis, sharding, f"the group of {split}")
        if dim is not None:
            for shape in [piece.shape for piece in self.pieces([param])]:
                if not -len(shape) <= dim < len(shape):
                    raise ValueError(f"The dim of {split} is out of range for a parameter of shape {tuple(shape)}.")
        if axis.size == 1:
            return sharding
        if dim is not None:
            return sharding._replace(cuts=(*sharding.cuts, Cut(axis, dim)))
        axis = next(private for private in self.private if private.members == axis.members)
        return sharding._replace(private=(*sharding.private, axis), home=None)

    def _holders(self, name: str, entries: list[Source]) -> set[int]:
        keys = self.select(name, entries)
        holders = {holder for holder, _ in keys}
        originals = self.collection.originals if self.collection.flats else {}
        if len(keys) != sum(len(originals[holder]) if holder in originals else 1 for holder in holders):
            raise ValueError(
                f"{name} holds only a part of an FSDP1 flat parameter; "
                "wrap that module by itself, or set use_orig_params=True."
            )
        return holders


def _own_sharding(param: Tensor) -> Sharding:
    if isinstance(param, DTensor):
        return dtensor_sharding(param.device_mesh, param.placements)
    spec = dtensor.spec_under_ddp(param)
    return PLAIN if spec is None else dtensor_sharding(spec.mesh, spec.placements)


def _sort(params: list[Tensor], known: dict[int, Sharding]) -> tuple[dict[Sharding, list[Tensor]], list[Tensor]]:
    """The buckets, and one tensor of each kind. Most calls have a handful of kinds, and only those are looked at."""
    kinds = dtensor.kinds_of_placement(params)
    if known and not torch.compiler.is_compiling():
        kinds = [
            id(known[id(param)]) if id(param) in known else kind for param, kind in zip(params, kinds, strict=True)
        ]
    buckets: dict[Sharding, list[Tensor]] = {}
    samples = dict(zip(kinds, params, strict=True))
    homes = {
        kind: buckets.setdefault(known[id(param)] if known and id(param) in known else _own_sharding(param), [])
        for kind, param in samples.items()
    }
    if len(buckets) == 1:
        return dict.fromkeys(buckets, params), [*samples.values()]
    for kind, param in zip(kinds, params, strict=True):
        homes[kind].append(param)
    return buckets, [*samples.values()]


def _refuse_second_split(axis: Axis, sharding: Sharding, what: str) -> None:
    for other in (*(cut.axis for cut in sharding.cuts), *sharding.private):
        if axis.overlaps(other):
            raise ValueError(
                f"A parameter is split twice over ranks {sorted(axis.members & other.members)}: by {what}, and by its "
                "placements, its FSDP wrapper or another Split. Declare only what the tensors do not show."
            )
