"""What a call will measure, worked out from the layout and the needs. This is local, and reads no gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from distclip._engine.protocol import Needs, Partition
from distclip._kernels import vector, wide
from distclip._layout import dtensor
from distclip._layout.arguments import Source
from distclip._layout.collect import Key
from distclip._layout.entries import Entries, Run
from distclip._layout.groups import Sharding
from distclip._layout.layout import Layout
from distclip._reduce import exchange
from distclip._reduce.plan import Plan, Slot


class Group(NamedTuple):
    partition: int
    place: int


Scope: TypeAlias = Group | None  # what a rule is given. None: all parameters


class Part(NamedTuple):
    """A slice of one of the measured vectors."""

    length: int
    slot: Slot | None  # None: it is whole on this rank, and need not travel
    most: int | None = None  # its length on any rank, where ranks' lengths differ


class Survey:
    """Making one checks the rule's parameters against the layout, so it comes before the first collective.

    The total is a vector with a *cell* for each combination of groups, and a last one for faults. Without groups it
    has one cell.
    """

    def __init__(self, layout: Layout, needs: Needs) -> None:
        self.layout, self.needs, self.device = layout, needs, result_device(layout)
        self._entries: Entries | None = None
        self._members: dict[Scope, tuple[int, ...]] = {}
        self._excluded = {id(entries): layout.select("exclude", entries) for entries in needs.excludes}
        self.labels = [self._labels(partition) for partition in needs.partitions]
        self.radices = [len(partition) + 1 for partition in needs.partitions]
        self.cells = math.prod(self.radices) + 1 if self.radices else 1
        for clamped in needs.clamps:
            layout.require_real(None if clamped is None else self._keys_in(self.group(*clamped)))

        self.shares = [_slot_of(sharding) for sharding in layout.buckets] if needs.total else []
        for sharding in sorted(layout.watched_buckets, key=Sharding.turn) if layout.watched else ():
            if sharding.cuts and _slot_of(sharding) not in self.shares:
                self.shares.append(_slot_of(sharding))  # It holds zeros, and brings its groups into the plan.
        self.parts = self._parts()
        sent = [part for parts in self.parts.values() for part in parts if part.slot is not None]
        slots = (*self.shares, *[part.slot for part in sent if part.slot is not None])
        may_merge = all(part.most is not None or not part.slot or not part.slot.apart for part in sent)
        self.plan = exchange.plan_for(slots, layout.private, layout.pipeline, needs.total, may_merge)
        self.widths = {len(self.shares) + i: part.most for i, part in enumerate(sent) if part.most is not None}
        if sent and self.plan.messages:
            layout.require_order("ranks must add up each tensor's norm in one order")

    @property
    def entries(self) -> Entries:
        if self._entries is None:
            self._entries = Entries(self.layout, self.needs.rows)
        return self._entries

    @property
    def by_tensor(self) -> bool:
        """Whether the read goes tensor by tensor."""
        return self.needs.norms or self.needs.rows or self.cells > 1

    def _parts(self) -> dict[str, list[Part]]:
        needs, parts = self.needs, {}
        for name, wanted in (("norms", needs.norms), ("weight_norms", needs.weight_norms)):
            if wanted:
                parts[name] = [Part(run.entries, _tensor_slot(run, needs.shown)) for run in self.entries.runs]
        if needs.complete and any(map(_is_cut_by_hand, self.layout.buckets)):
            parts["numels"] = [
                Part(run.entries, _tensor_slot(run, True) if _is_cut_by_hand(run.sharding) else None)
                for run in self.entries.runs
            ]
        if needs.rows:
            rows = [Part(run.units, _unit_slot(run), run.most_units) for run in self.entries.runs]
            parts |= {"rows": rows, "weight_rows": rows}
        return parts

    def _labels(self, partition: Partition) -> tuple[int, ...]:
        places: dict[Key, int] = {}
        for place, (name, sources) in enumerate(partition.items()):
            for key in self.layout.select(f"The group {name!r}", sources):
                if places.setdefault(key, place) != place:
                    what = self.layout.collection.names().get(key, "A parameter")
                    raise ValueError(f"{what} is in the groups {[*partition][places[key]]!r} and {name!r}; pick one.")
        return tuple([places.get(key, len(partition)) for key in self.entries.keys()])  # noqa: SIM118

    def group(self, partition: Partition, place: int) -> Group:
        for index, known in enumerate(self.needs.partitions):
            if known is partition:
                return Group(index, place)
        raise TypeError("A Groups rule cannot be called from another rule; give it to the Clipper, or to a Chain.")

    def members(self, scope: Scope) -> tuple[int, ...]:
        """The entries in a scope, in the model's order."""
        if scope not in self._members:
            if scope is None:
                self._members[None] = tuple(self.entries.in_model_order())
            else:
                groups: list[list[int]] = [[] for _ in range(self.radices[scope.partition])]
                for entry in self.members(None):
                    groups[self.labels[scope.partition][entry]].append(entry)
                self._members |= {Group(scope.partition, place): tuple(found) for place, found in enumerate(groups)}
        return self._members[scope]

    def _keys_in(self, scope: Scope) -> set[Key]:
        keys = self.entries.keys()
        return {keys[entry] for entry in self.members(scope)}

    def pick(self, values: Tensor, scope: Scope) -> Tensor:
        """From a value for each entry to a new vector of a scope's, as a rule sees them."""
        return values.index_select(0, self.indices(self.members(scope)))

    def put_(self, values: Tensor, scope: Scope, picked: Tensor) -> Tensor:
        """The reverse of `pick`."""
        return values.index_copy_(0, self.indices(self.members(scope)), picked)

    def indices(self, places: Sequence[int]) -> Tensor:
        return vector(tuple(places), torch.int64, self.device)

    def per_row(self, values: Tensor) -> Tensor:
        """Repeat each entry's value for each of its units."""
        counts = self.entries.row_counts
        return values.repeat_interleave(self.indices(counts), output_size=sum(counts)) if counts else values

    def excluded(self) -> set[Key]:
        return set().union(*self._excluded.values())

    def spare(self, factors: Tensor, rows: bool, scope: Scope, exclude: list[Source]) -> Tensor:
        """Set to 1 the factors of the entries, or of their rows, that are excluded or lie outside the scope."""
        if scope is None and not exclude:
            return factors
        keys = self._excluded[id(exclude)] if id(exclude) in self._excluded else self.layout.select("exclude", exclude)
        spared = [key in keys for key in self.entries.keys()]  # noqa: SIM118
        if scope is not None:
            spared = [
                out or label != scope.place for out, label in zip(spared, self.labels[scope.partition], strict=True)
            ]
        mask = vector(tuple(spared), torch.bool, self.device)
        return factors.masked_fill(self.per_row(mask) if rows else mask, 1)

    def cell_of_each(self) -> list[int]:
        cells = [0] * self.entries.count
        for radix, labels in zip(self.radices, self.labels, strict=True):
            cells = [cell * radix + label for cell, label in zip(cells, labels, strict=True)]
        return cells

    def cells_of(self, total: Tensor, group: Group) -> Tensor:
        """A view of a group's cells."""
        return total[:-1].view(self.radices).select(group.partition, group.place)

    def later_plan(self, everyone: bool) -> tuple[Plan, list[Slot]]:
        """The plan and the shares of one more round: over all groups, or only from stage to stage."""
        layout = self.layout
        scopes = dict.fromkeys([(), *[sharding.private for sharding in layout.buckets]])
        shares = self.shares if everyone else [Slot(private=scope) for scope in scopes]
        return exchange.plan_for(tuple(shares), layout.private, layout.pipeline, True, True), shares

    def rows_differ_in_a_stage(self) -> bool:
        """Whether ranks of a stage may end the measuring without knowing if another's rows are clipped."""
        slots = [_row_groups(run) for run in self.entries.runs]
        foreseen = self.needs.row_factors is not None
        return bool(self.layout.private) or any(slot.apart and (slot.summed or not foreseen) for slot in slots)


def result_device(layout: Layout) -> torch.device:
    """Where the parameters are that train; on a rank without any parameter, where its messages are."""
    fallback = None
    for param in layout.params:
        device = dtensor.local(param).device
        if device.type != "meta" and param.requires_grad:
            return wide(device)
        if fallback is None or fallback.type == "meta":
            fallback = device
    if fallback is not None:
        return wide(fallback)
    axis = layout.pipeline or next(iter(layout.private), None)
    return torch.device((axis and exchange.message_device_type(axis.name, axis.device_type)) or "cpu")


def _slot_of(sharding: Sharding) -> Slot:
    return Slot(tuple([cut.axis for cut in sharding.cuts]), sharding.private, sharding.home)


def _is_cut_by_hand(sharding: Sharding) -> bool:
    return any(cut.dim is not None and cut.stripes is None for cut in sharding.cuts)


def _tensor_slot(run: Run, shown: bool) -> Slot | None:
    summed, private, home, *_ = _slot_of(run.sharding)
    return Slot(summed, private, home, (), "tensors" if shown else "units") if summed or shown else None


def _row_groups(run: Run) -> Slot:
    """A cut along the first dimension leaves rows whole. Only the other cuts call for a sum."""
    firsts, sharding = (0, -run.ndim) if run.ndim else (), run.sharding
    apart = tuple([cut.axis for cut in sharding.cuts if cut.dim in firsts])
    summed = tuple([cut.axis for cut in sharding.cuts if cut.dim not in firsts])
    return Slot(summed, sharding.private, sharding.home, apart, "units")


def _unit_slot(run: Run) -> Slot | None:
    slot = _row_groups(run)
    return slot if slot.summed else None
