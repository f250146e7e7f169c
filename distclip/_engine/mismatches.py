"""Refuse ranks that were set up differently. Their messages would differ in size, and Gloo would abort or NCCL hang.

Only a rank that comes later can tell. The first waits in its collective until the launcher ends the job.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence

from distclip._engine.execution import Execution
from distclip._engine.schedule import Refresh, Schedule
from distclip._layout.sharding import Axis
from distclip._layout.table import ParameterTable
from distclip._reduce.exchange import this_rank
from distclip._reduce.store import Noticeboard


def compare_settings(execution: Execution, rule: str, has_history: bool) -> None:
    """Call this once, before a clipper's first collective. Limits and paths shape no message, so they may differ."""
    table = execution.table
    crossing = _stage_and_expert_axes(table)
    axes = {message.axis.members: message.axis for _, plan in execution.plans() for message in plan.messages}
    for axis in axes.values():
        shape = _shape(execution.schedule, with_vectors=axis not in crossing)
        ours = {"rank": this_rank(), "shape": shape, "rule": rule, "has_history": has_history}
        theirs = json.loads(Noticeboard("settings", axis).first("clipper", json.dumps(ours)))
        if theirs["shape"] == shape:
            continue
        if theirs["has_history"] != has_history:
            cause = "only one of them has a `history` or a `record`. Pass those on all ranks, or on none"
        else:
            cause = f"their `rule`s are {rule} and {theirs['rule']}. Give all ranks the same rules and groups"
        raise ValueError(
            f"The Clippers of ranks {ours['rank']} and {theirs['rank']} would send different messages: {cause}."
        )


def _stage_and_expert_axes(table: ParameterTable) -> list[Axis]:
    """Return the groups whose ranks hold different parameters."""
    return [*table.private] if table.pipeline is None else [*table.private, table.pipeline]


def _shape(schedule: Schedule, with_vectors: bool) -> str:
    """A digest of what shapes the messages. Each tensor's own norms do not cross stages or private groups."""
    needs = schedule.needs
    rounds = [stage for stage in schedule.stages if stage.refresh != Refresh.RESCALE]
    facts: list[object] = [needs.order, needs.bound is None, needs.unit_factors is None]
    facts += [[len(partition) for partition in schedule.first_partitions], len(schedule.agreement.rules)]
    facts += [(stage.refresh, len(stage.agreement.rules), [*map(len, stage.partitions)]) for stage in rounds]
    if with_vectors:
        facts += [needs.norms, needs.weight_norms, needs.units, needs.for_users_rule]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def claim_names(table: ParameterTable, names: Mapping[str, Sequence[str]]) -> None:
    """A distributed checkpoint takes entries of one name for copies, so stages and experts must not share a name.

    Args:
        names: For each key of the rule's state for each tensor, its parameters' names.
    """
    known = table.names()
    for axis in _stage_and_expert_axes(table):
        board = Noticeboard("names", axis)
        own = [
            params for sharding, params in table.buckets.items() if axis is table.pipeline or axis in sharding.private
        ]
        rows = table.rows_of([param for params in own for param in params if id(param) not in table.duplicates])
        held = {known.get(row.key) for row in rows}
        claims = [(key, name) for key, of_key in names.items() for name in of_key if name in held]
        for key, name in claims:
            first = board.first(f"{key}/{name}", str(this_rank()))
            if first != str(this_rank()):
                raise ValueError(
                    f"Ranks {first} and {this_rank()} have different parameters that are both called {name}, and the "
                    "rule keeps state for each tensor under its name, so a checkpoint would mix them up. Put each "
                    "rank's modules in an nn.ModuleDict, under keys that no other stage or expert uses."
                )
