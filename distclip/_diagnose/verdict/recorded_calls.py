"""This reads the clipping calls out of a record, and tells those that clip from those that only log."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from distclip._history.format import CALL_FIELDS, CallSite, Fate
from distclip._history.record import Record
from distclip._history.shards import in_runs
from distclip._util.graphs import grouped

Line = tuple[str, bool]  # A call's `where` and `is_looser`.


class RecordedCall(NamedTuple):
    """One rank's call, in all the steps that have the same calls."""

    file: int
    number: int  # It is this one among the calls of a step.
    site: CallSite
    indices: Tensor  # The record has those steps at these indices.
    values: Tensor
    tensors: frozenset[int]
    tensors_of_step: frozenset[int]  # All the step's calls on this rank were given these.
    unused: frozenset[int]  # No optimizer on this rank then used these of its tensors.
    is_looser: bool  # Whether its line also clips by a lower limit in the same step, as a helper function may.

    def field(self, name: str) -> Tensor:
        return self.values[:, CALL_FIELDS.index(name)].double()

    @property
    def line(self) -> Line:
        return self.site.where, self.is_looser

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
            sets = [shared.setdefault(each, each) for each in sets]
            of_step = frozenset[int]().union(*sets)
            of_step = shared.setdefault(of_step, of_step)
            indices = record.indices[index][rows]
            looser = _looser_calls(sites, values[:, :, CALL_FIELDS.index("limit")])
            for number, site in enumerate(sites):
                call = RecordedCall(
                    file=index,
                    number=number,
                    site=site,
                    indices=indices,
                    values=values[:, number],
                    tensors=sets[number],
                    tensors_of_step=of_step,
                    unused=in_runs(tensor_of, site.unused),
                    is_looser=number in looser,
                )
                found.append(call)
    return found


def _looser_calls(sites: Sequence[CallSite], limits: Tensor) -> set[int]:
    """The numbers of the calls whose limit is always above the least one of their line."""
    found: set[int] = set()
    for numbers in grouped(range(len(sites)), lambda number: sites[number].where):
        if len(numbers) > 1:
            is_looser = (limits[:, numbers] > limits[:, numbers].amin(1, keepdim=True)).all(0)
            found.update(compress(numbers, is_looser.tolist()))
    return found


def logging_lines(calls: Sequence[RecordedCall]) -> set[Line]:
    """A call that never changed a gradient, beside one that clips the same tensors in the right place, only logs."""
    lines = {same[0].line: _LineSummary.of(same) for same in grouped(calls, lambda call: call.line)}

    def stands_in_for(line: _LineSummary, other: _LineSummary) -> bool:
        # Of two calls in the right place that never had to act, the one with the lower limit clips.
        is_stricter = other.has_clipped or not line.is_in_place or other.limit < line.limit
        return other is not line and other.is_in_place and is_stricter and not other.tensors.isdisjoint(line.tensors)

    idle = {key: line for key, line in lines.items() if not line.has_clipped}
    return {key for key, line in idle.items() if any(stands_in_for(line, other) for other in lines.values())}


class _LineSummary(NamedTuple):
    """All ranks' calls at one line."""

    has_clipped: bool
    is_in_place: bool
    limit: float
    tensors: frozenset[int]

    @staticmethod
    def of(calls: list[RecordedCall]) -> _LineSummary:
        has_clipped = any((call.field("clipped") > 0).any() or (call.field("limit") <= 0).any() for call in calls)
        fates = {call.site.fate for call in calls if call.is_limited.any()}
        limit = min(float(call.field("limit").nan_to_num(0.0, math.inf).min()) for call in calls)
        tensors = frozenset[int]().union(*{call.tensors for call in calls})
        return _LineSummary(has_clipped, Fate.RECEIVED in fates and Fate.EARLY not in fates, limit, tensors)


def steps_of(calls: Iterable[RecordedCall], record: Record) -> Tensor:
    """For each step of the record, whether one of these calls has a limit in it."""
    found = torch.zeros(len(record.snapshot.calls), dtype=torch.bool)
    for call in calls:
        found[call.indices[call.is_limited]] = True
    return found
