"""The clipping calls in a record."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distclip._history.format import CALL_FIELDS, CallSite, Fate
from distclip._history.record import Record
from distclip._history.shards import in_runs
from distclip._util.graphs import grouped


class RecordedCall(NamedTuple):
    """One rank's call, in all the steps that have the same calls."""

    file: int
    number: int  # among the calls of a step
    site: CallSite
    rows: Tensor  # of the file
    indices: Tensor  # of those steps in the record
    values: Tensor
    tensors: frozenset[int]
    tensors_of_step: frozenset[int]  # of all the step's calls on this rank
    unused: frozenset[int]  # those of its tensors that no optimizer on this rank then used

    def field(self, name: str) -> Tensor:
        return self.values[:, CALL_FIELDS.index(name)].double()

    @property
    def is_limited(self) -> Tensor:
        """For each of its steps, whether it does more than measure."""
        return self.field("limit") != math.inf


def calls_in(record: Record) -> list[RecordedCall]:
    assert record.tensors is not None
    found = []
    shared: dict[frozenset[int], frozenset[int]] = {}  # Most ranks have the same sets.
    for index, (file, tensor_of) in enumerate(zip(record.files, record.tensors.tensor_of, strict=True)):
        for sites, rows, values in file.patterns:
            sets = [in_runs(tensor_of, site.columns) for site in sites]
            *sets, of_step = [shared.setdefault(each, each) for each in (*sets, frozenset[int]().union(*sets))]
            indices = record.indices[index][rows]
            for number, (site, tensors) in enumerate(zip(sites, sets, strict=True)):
                unused = in_runs(tensor_of, site.unused)
                call = RecordedCall(index, number, site, rows, indices, values[:, number], tensors, of_step, unused)
                found.append(call)
    return found


def logging_lines(calls: Sequence[RecordedCall]) -> set[str]:
    """A call that never changed a gradient, beside one that clips the same tensors in the right place, only logs."""
    lines = {same[0].site.where: _Line.of(same) for same in grouped(calls, lambda call: call.site.where)}

    def stands_in_for(line: _Line, other: _Line) -> bool:
        # Of two calls in the right place that never had to act, the one with the lower limit clips.
        is_stricter = other.has_clipped or not line.is_in_place or other.limit < line.limit
        return other is not line and other.is_in_place and is_stricter and not other.tensors.isdisjoint(line.tensors)

    idle = {where: line for where, line in lines.items() if not line.has_clipped}
    return {where for where, line in idle.items() if any(stands_in_for(line, other) for other in lines.values())}


class _Line(NamedTuple):
    """All ranks' calls at one line."""

    has_clipped: bool
    is_in_place: bool
    limit: float
    tensors: frozenset[int]

    @staticmethod
    def of(calls: list[RecordedCall]) -> _Line:
        has_clipped = any((call.field("clipped") > 0).any() or (call.field("limit") <= 0).any() for call in calls)
        fates = {call.site.fate for call in calls if call.is_limited.any()}
        limit = min(float(call.field("limit").nan_to_num(0.0, math.inf).min()) for call in calls)
        tensors = frozenset[int]().union(*{call.tensors for call in calls})
        return _Line(has_clipped, Fate.RECEIVED in fates and Fate.EARLY not in fates, limit, tensors)


def steps_of(calls: Iterable[RecordedCall], record: Record) -> Tensor:
    """For each step of the record, whether one of these calls has a limit in it."""
    found = torch.zeros(len(record.snapshot.calls), dtype=torch.bool)
    for call in calls:
        found[call.indices[call.is_limited]] = True
    return found
