"""This sums up a record in the numbers that `distclip report --json` gives."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distclip._history.explanation import largest_parameters
from distclip._history.history import index_of
from distclip._history.record import Record
from distclip._history.snapshot import medians, merged
from distclip._history.spikes import standing_out

_DETAILED = 100  # So many steps that are not finite get their parameters and ranks. The last is among them.
_SAMPLE = 200  # A module's median norm comes from about so many steps.


class LargestModule(NamedTuple):
    name: str
    norm: float  # Both norms are medians.
    next_name: str
    next_norm: float


def summary_of(record: Record) -> dict[str, Any]:
    snapshot = record.snapshot
    steps = snapshot.field("step")
    norms = snapshot.field("norm")
    finite = norms[norms.isfinite()].sort().values
    summary = {
        "first_step": int(steps.min()),
        "last_step": int(steps.max()),
        "ranks": [file.rank for file in record.files],
        "percentiles": {str(percent): _percentile(finite, percent / 100) for percent in (50, 90, 99)},
        "clipped_fraction": float(snapshot.field("clipped").mean()),
        "largest_received": largest_received(record),
        "spikes": [
            spike._asdict() | culprits(record, index_of(snapshot, spike.step)) for spike in record.history.spikes()
        ],
        "nonfinite": _nonfinite(record),
    }
    if record.missing:
        summary["missing_ranks"] = record.missing
    drops = _drops(record)
    if drops:
        summary["dropped"] = drops
    return summary


def largest_received(record: Record) -> float | None:
    finite = record.received[record.received.isfinite()]
    return float(finite.max()) if len(finite) else None


def culprits(record: Record, index: int) -> dict[str, Any]:
    names = [record.snapshot.names[column] for column in largest_parameters(record.snapshot, index)]
    return {"parameters": names, "ranks": sorted(one.rank for one in standing_out(record.ranks_at(index)))}


def largest_module(record: Record) -> LargestModule | None:
    """Of the modules at the first depth that has several, the one that makes most of the norm, if one does."""
    snapshot = record.snapshot
    parts = [name.split(".") for name in snapshot.names]
    depths = range(1, max(map(len, parts), default=0))
    depth = next((depth for depth in depths if len({tuple(each[:depth]) for each in parts}) > 1), None)
    if depth is None:
        return None
    stride = max(len(snapshot.calls) // _SAMPLE, 1)
    sample = snapshot._replace(calls=snapshot.calls[::stride], rows=snapshot.rows[::stride])
    usual = {name: float(medians(norms).nan_to_num(0.0)) for name, norms in merged(sample, depth)}
    first, second, *_ = sorted(usual, key=usual.__getitem__, reverse=True)
    if usual[first] <= math.hypot(*(norm for name, norm in usual.items() if name != first)):
        return None
    return LargestModule(first, usual[first], second, usual[second])


def _percentile(ordered: Tensor, share: float) -> float | None:
    if not len(ordered):
        return None
    index = share * (len(ordered) - 1)
    return float(ordered[math.floor(index)].lerp(ordered[math.ceil(index)], index % 1))


def _nonfinite(record: Record) -> list[dict[str, Any]]:
    steps = record.snapshot.field("step")
    scaled = record.snapshot.field("scaled")
    broken = (~record.snapshot.field("norm").isfinite()).nonzero().flatten().tolist()
    # Routine overflows come last, so that they do not crowd out the step that ended a job.
    detailed = {*sorted(broken, key=lambda index: bool(scaled[index]))[: _DETAILED - 1], *broken[-1:]}
    found = []
    for index in broken:
        details = culprits(record, index) if index in detailed else {"parameters": [], "ranks": []}
        found.append({"step": int(steps[index]), **details, "scaled": bool(scaled[index])})
    return found


def _drops(record: Record) -> list[dict[str, int]]:
    drops = []
    for file in record.files:
        pairs = torch.stack([file.field("step"), file.field("dropped")], 1)
        for step, passes in pairs[file.field("dropped") > 0].tolist():
            drops.append({"step": int(step), "rank": file.rank, "passes": int(passes)})
    return sorted(drops, key=lambda drop: drop["step"])
