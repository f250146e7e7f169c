"""Plan the all-reduces that turn partial results into whole ones.

A *slot* is a vector of partial results of tensors that are split over the same groups. A plan is a list of
*messages*, each an all-reduce of some slots over one group. Every rank plans alone, so each choice here must rest on
facts that all ranks of the message see alike.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from distclip._layout.sharding import Axis


class Slot(NamedTuple):
    summed: tuple[Axis, ...] = ()  # groups whose ranks hold addends of the same entries
    private: tuple[Axis, ...] = ()  # groups whose ranks hold other tensors
    home: frozenset[int] | None = None  # the ranks of its mesh, if that leaves some out
    apart: tuple[Axis, ...] = ()  # groups whose ranks hold other entries (rows) of the same tensors
    # A share of the "total" goes on over private groups and the pipeline. Vectors with an entry for each of the
    # "tensors" or "units" stay in their stage, and replicas end with the same bits for the first kind.
    kind: Literal["total", "tensors", "units"] = "total"


class Cell(NamedTuple):
    """One slot's part of a message.

    `use` says what this rank does with the sum: `take` it; take its `mean` over the replicas, which the tags count;
    take it if the contributor's tag is a `match` for this rank's, so that both hold the same piece; or `ignore` it.
    """

    slots: tuple[int, ...]  # all are folded into the first
    contributes: bool = True  # if not, this rank sends zeros, but lets NaN and inf through
    use: Literal["take", "mean", "match", "ignore"] = "take"
    tag: float = 0.0  # sent behind the slot, unless `use` is "take"
    block: tuple[int, int] | None = None  # (this rank's, all): ranks that hold different rows write side by side


class Message(NamedTuple):
    axis: Axis
    cells: tuple[Cell, ...]


class Plan(NamedTuple):
    """After the caller's slots come `spare` shares of the total that start at zero, and then the non-finite flag."""

    messages: tuple[Message, ...]
    spare: int


@functools.lru_cache(maxsize=256)
def plan(
    slots: tuple[Slot, ...], private: tuple[Axis, ...], pipeline: Axis | None, total: bool, may_merge: bool, rank: int
) -> Plan:
    """Plan a sum for each entry of each vector and, with `total`, one sum over all tensors of the model."""
    # A rank cannot know what its peers hold privately, so it offers one subtotal for each set of private groups.
    spare = [Slot(private=scope) for scope in _scopes(private) if total and (scope or pipeline)]
    route = _Route([*slots, *spare], private, rank, first_subtotal=len(slots))
    can_plan_together = not private and not pipeline
    messages = route.merged() if can_plan_together and may_merge else []
    if not messages:
        messages = [route.over(axis) for axis in route.axes]
    if total:
        route.leave_vectors_behind()
        messages += [route.over(axis) for axis in route.private]
        if pipeline is not None:
            stage_total = Cell(slots=tuple(route.pending))
            messages.append(Message(pipeline, (stage_total,)))
        nonfinite_flag = Cell(slots=(len(slots) + len(spare),))  # All ranks add to it, so NaN reaches them all.
        messages = [Message(axis, (*cells, nonfinite_flag)) for axis, cells in messages]
    with_this_rank = tuple(message for message in messages if message.axis.members)
    return Plan(with_this_rank, spare=len(spare))


def visiting_order(slots: Sequence[Slot], private: tuple[Axis, ...], rank: int) -> list[Axis]:
    """The slots' distinct groups that hold this rank, in an order in which no rank waits for one that waits for it."""
    return [axis for axis in _Route(slots, private, rank, len(slots)).axes if axis.members]


def _position_in(axes: Iterable[Axis]) -> int:
    """One number for this rank's positions in several groups."""
    return functools.reduce(lambda code, axis: code * axis.size + axis.position, axes, 0)


class _Route:
    """Tracks, message by message, over which groups each slot has yet to be summed."""

    def __init__(self, slots: Sequence[Slot], private: tuple[Axis, ...], rank: int, first_subtotal: int) -> None:
        self.rank = rank
        self.private = private
        self.first_subtotal = first_subtotal
        scopes = _scopes(private)
        # Shared slots lead, because only their order is the same on ranks whose private lists differ.
        order = sorted(range(len(slots)), key=lambda index: scopes.index(slots[index].private))
        self.distinct: list[Axis] = []
        self.slots: dict[int, Slot] = {}
        sort_keys: dict[Axis, tuple[bool, int, float, int]] = {}
        for index in order:
            slot = self.slots[index] = slots[index]
            mesh_size = math.inf if slot.home is None else len(slot.home)
            for axis in slot.summed:
                # Private tensors' groups come first, then meshes that leave ranks out, then small groups.
                key = (not slot.private, scopes.index(slot.private), mesh_size, axis.size)
                sort_keys.setdefault(self._representative(axis), key)
        self.axes = sorted(sort_keys, key=sort_keys.__getitem__)
        # A slot keeps its own axes, since two meshes may number the ranks of one group differently.
        self.pending = {
            index: {self._representative(axis): axis for axis in slot.summed} for index, slot in self.slots.items()
        }
        self.pending_private = {index: {axis: axis for axis in slot.private} for index, slot in self.slots.items()}
        self.held = {index for index, slot in self.slots.items() if slot.home is None or rank in slot.home}

    def _representative(self, axis: Axis) -> Axis:
        """The first of several groups with the same ranks carries the messages of them all."""
        if not any(_same(axis, other) for other in self.distinct):
            self.distinct.append(axis)
        return next(other for other in self.distinct if _same(axis, other))

    def merged(self) -> list[Message]:
        """One message for everything, if a group spans exactly the ranks involved."""
        involved = [*self.axes, *(axis for slot in self.slots.values() for axis in slot.apart)]
        span = _spanning_group(involved, self.rank) if len(self.axes) > 1 else None
        if span is None:
            return []
        cells = []
        for index, slot in self.slots.items():
            axes = (*slot.summed, *slot.apart)
            block = (_position_in(slot.apart), math.prod(axis.size for axis in slot.apart))
            contributes = _holds_first_replica(axes, span, self.rank) if _covers(slot.home, span) else None
            if contributes is None:
                # No rank can tell which replica is the first, so all contribute, and the tags count the replicas.
                share = 1 / math.prod(axis.size for axis in axes)
                cells.append(Cell((index,), contributes=index in self.held, use="mean", tag=share, block=block))
            else:
                cells.append(Cell((index,), contributes=contributes, block=block))
        return [Message(span, tuple(cells))]

    def leave_vectors_behind(self) -> None:
        self.pending = {index: axes for index, axes in self.pending.items() if self.slots[index].kind == "total"}

    def over(self, axis: Axis) -> Message:
        """Sum the slots that this group splits. For those that it does not, only its first rank contributes."""
        crossing = any(axis is private for private in self.private) and not any(self.pending.values())
        folded = self._fold_finished_private_slots()
        cells = []
        for index, pending in self.pending.items():
            slots = (index, *folded.get(index, ()))
            is_subtotal = index >= self.first_subtotal
            due = self.pending_private[index] if crossing else pending
            if axis in due:
                del due[axis]
                cells.append(Cell(slots))
            elif is_subtotal or not (self.slots[index].private or self.slots[index].kind == "units"):
                cells.append(self._replica_cell(slots, axis))
        return Message(axis, tuple(cells))

    def _fold_finished_private_slots(self) -> dict[int, list[int]]:
        subtotals = {slot.private: index for index, slot in self.slots.items() if index >= self.first_subtotal}
        folded: dict[int, list[int]] = {}
        for index in [index for index, pending in self.pending.items() if not pending]:
            scope = self.slots[index].private
            if scope and index < self.first_subtotal and scope in subtotals and self.slots[index].kind == "total":
                folded.setdefault(subtotals[scope], []).append(index)
                del self.pending[index]
        return folded

    def _replica_cell(self, slots: tuple[int, ...], axis: Axis) -> Cell:
        """For a group that does not split this slot. Its ranks take one replica's sum, so that their bits agree."""
        index = slots[0]
        home = self.slots[index].home
        pending = [*self.pending[index].values(), *self.pending_private[index]]
        is_first = self.rank == min(axis.members, default=None)
        if pending:
            # The sum is still partial, so only a rank that holds the first rank's piece may take it.
            comparable = _covers(home, axis) and not any(axis.overlaps(other) for other in pending)
            return Cell(slots, contributes=is_first, use="match" if comparable else "ignore", tag=_position_in(pending))
        if _covers(home, axis):
            return Cell(slots, contributes=is_first)
        # The slot's mesh leaves out some of the group, perhaps its first rank. So all that hold the sum contribute.
        holds = index in self.held
        if home is not None and home & axis.members:
            self.held.add(index)
        return Cell(slots, contributes=holds, use="mean", tag=1.0)


def _scopes(private: tuple[Axis, ...]) -> list[tuple[Axis, ...]]:
    return [scope for size in range(len(private) + 1) for scope in itertools.combinations(private, size)]


def _covers(home: frozenset[int] | None, axis: Axis) -> bool:
    return home is None or axis.members <= home


def _same(one: Axis, other: Axis) -> bool:
    # Equal members are not enough: two layouts may give this rank the same peers and another rank different ones.
    if one.siblings is not None and one.siblings == other.siblings:
        return True
    return bool(one.members) and one.name == other.name


def _connected_ranks(start: int, axes: Sequence[Axis]) -> frozenset[int] | None:
    """The ranks that these axes join to `start`, or None where no mesh tells the other ranks' groups."""
    reached = {start}
    size = 0
    while size < len(reached):
        size = len(reached)
        for axis in axes:
            joined = {rank for group in axis.siblings or () if not group.isdisjoint(reached) for rank in group}
            if not joined >= reached:
                return None
            reached = joined
    return frozenset(reached)


def _spanning_group(axes: list[Axis], rank: int) -> Axis | None:
    for axis in axes:
        if axis.is_world:
            return axis
    involved = _connected_ranks(rank, axes)
    candidates = itertools.chain(axes, *(axis.wider for axis in axes))
    return next((axis for axis in candidates if axis.members == involved), None)


def _holds_first_replica(axes: tuple[Axis, ...], span: Axis, rank: int) -> bool | None:
    """Whether this rank has a piece of the same replica as the span's first rank. None if ranks cannot tell."""
    if len(axes) == 1:
        return min(span.members) in axes[0].members
    if any(axis.siblings is None or not span.members <= frozenset().union(*axis.siblings) for axis in axes):
        return None
    return rank in (_connected_ranks(min(span.members), axes) or ())
