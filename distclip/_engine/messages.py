"""This file works out what a measurement or an agreement sends.

That follows from the table and the needs, and from no gradient, so all ranks issue the same collectives.
"""

from __future__ import annotations

from typing import NamedTuple

from distclip._engine.protocol import Needs
from distclip._engine.schedule import Reach
from distclip._layout.rows import RowRun
from distclip._layout.sharding import Sharding
from distclip._layout.table import ParameterTable
from distclip._reduce import exchange
from distclip._reduce.plan import Plan, Slot


class Slice(NamedTuple):
    """One run's part of a measured vector."""

    length: int
    slot: Slot | None  # It is None for a slice that is whole on this rank, and need not travel.
    most: int | None = None  # Where the ranks' lengths differ, this is the greatest.


class Messages:
    """The all-reduces of one measurement.

    Attributes:
        shares: A slot for each bucket's share of the total. Further ones hold zeros, and bring their groups in.
        slices: For each vector that is measured, its slices.
    """

    def __init__(self, table: ParameterTable, needs: Needs, reach: Reach = Reach.SHARDS) -> None:
        self.shares = shares_of(table, reach) if needs.total else []
        self.slices = _slices(table, needs)
        sent = [part for parts in self.slices.values() for part in parts if part.slot is not None]
        slots = (*self.shares, *[part.slot for part in sent if part.slot is not None])
        # The plan may merge messages only if each slice whose length differs between ranks has a known greatest one.
        may_merge = all(part.most is not None or not part.slot or not part.slot.apart for part in sent)
        self.plan = exchange.plan_for(slots, table.private, table.pipeline, needs.total, may_merge)
        self.widths = {len(self.shares) + i: part.most for i, part in enumerate(sent) if part.most is not None}
        if sent and self.plan.messages:
            table.require_order("ranks must add up each tensor's norm in one order")


def shares_of(table: ParameterTable, reach: Reach) -> list[Slot]:
    """Return the slots for a total that all ranks within `reach` hear."""
    if reach <= Reach.STAGES:
        private_groups = dict.fromkeys([(), *[sharding.private for sharding in table.buckets]])
        return [Slot(private=groups) for groups in private_groups]
    shares = [_slot_of(sharding) for sharding in table.buckets]
    others = [_slot_of(key) for key in sorted(table.stepped_only_shardings, key=Sharding.sort_key) if key.cuts]
    if reach == Reach.REPLICAS:
        others += [_with_replicas(table, sharding) for sharding in table.buckets if sharding.copies]
        replicas = dict.fromkeys(table.replica_groups(in_lockstep=True).values())
        others += [_with_replicas(table, Sharding(copies=(axis,))) for axis in replicas]
    for slot in others:
        if slot not in shares:
            shares.append(slot)
    return shares


def plan_of_total(table: ParameterTable, shares: list[Slot]) -> Plan:
    return exchange.plan_for(tuple(shares), table.private, table.pipeline, total=True, may_merge=True)


def stage_sees_all_units(table: ParameterTable, needs: Needs) -> bool:
    """Tell whether each rank ends the measurement knowing if any unit in its stage is clipped."""
    slots = [_groups_of_units(run) for run in table.runs]
    # For a rule that acts alone, each rank judges the units that it holds whole, and a flag travels with the norm.
    sends_a_flag = needs.unit_factors is not None
    has_unseen_units = any(slot.apart and (slot.summed or not sends_a_flag) for slot in slots)
    return not table.private and not has_unseen_units


def _slices(table: ParameterTable, needs: Needs) -> dict[str, list[Slice]]:
    slices = {}
    for name, wanted in (("norms", needs.norms), ("weight_norms", needs.weight_norms)):
        if wanted:
            slices[name] = [Slice(run.rows, _tensor_slot(run, needs.same_on_replicas)) for run in table.runs]
    if needs.for_users_rule and any(map(_is_cut_by_hand, table.buckets)):
        slices["numels"] = [
            Slice(run.rows, _tensor_slot(run, True) if _is_cut_by_hand(run.sharding) else None) for run in table.runs
        ]
    if needs.units:
        units = [Slice(run.units, _unit_slot(run), run.most_units) for run in table.runs]
        slices |= {"units": units, "weight_units": units}
    return slices


def _slot_of(sharding: Sharding) -> Slot:
    return Slot(tuple([cut.axis for cut in sharding.cuts]), sharding.private, sharding.home)


def _with_replicas(table: ParameterTable, sharding: Sharding) -> Slot:
    # Across stages and private groups, some ranks may lack the tensor. The plan crosses those groups anyway.
    crossed = [*sharding.private] if table.pipeline is None else [*sharding.private, table.pipeline]
    copies = [axis for axis in sharding.copies if not any(axis.overlaps(other) for other in crossed)]
    return Slot((*[cut.axis for cut in sharding.cuts], *copies), sharding.private, sharding.home)


def _is_cut_by_hand(sharding: Sharding) -> bool:
    return any(cut.is_by_hand for cut in sharding.cuts)


def _tensor_slot(run: RowRun, same_on_replicas: bool) -> Slot | None:
    slot = _slot_of(run.sharding)
    if not slot.summed and not same_on_replicas:
        return None
    return Slot(slot.summed, slot.private, slot.home, kind="tensors" if same_on_replicas else "units")


def _groups_of_units(run: RowRun) -> Slot:
    """A cut along the first dimension leaves units whole. Only the other cuts call for a sum."""
    firsts = (0, -run.ndim) if run.ndim else ()
    sharding = run.sharding
    apart = tuple([cut.axis for cut in sharding.cuts if cut.dim in firsts])
    summed = tuple([cut.axis for cut in sharding.cuts if cut.dim not in firsts])
    return Slot(summed, sharding.private, sharding.home, apart=apart, kind="units")


def _unit_slot(run: RowRun) -> Slot | None:
    slot = _groups_of_units(run)
    return slot if slot.summed else None
