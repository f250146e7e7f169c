"""The clipping calls in a record."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from distclip._history.format import CALL_FIELDS, CallSite
from distclip._history.record import Record

_FAR = 1000  # A call whose limit is this many times every norm is there to log the norm.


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
            sets = [frozenset(t for first, end in site.columns for t in tensor_of[first:end]) for site in sites]
            *sets, of_step = [shared.setdefault(each, each) for each in (*sets, frozenset[int]().union(*sets))]
            indices = record.indices[index][rows]
            for number, (site, tensors) in enumerate(zip(sites, sets, strict=True)):
                found.append(RecordedCall(index, number, site, rows, indices, values[:, number], tensors, of_step))
    return found


def only_logs(call: RecordedCall, record: Record) -> bool:
    largest = record.snapshot.field("norm").nan_to_num(0.0, 0.0).max()
    return bool((call.field("limit") > _FAR * largest * call.field("loss_scale")).all())


def steps_of(calls: Iterable[RecordedCall], record: Record) -> Tensor:
    """For each step of the record, whether one of these calls has a limit in it."""
    found = torch.zeros(len(record.snapshot.calls), dtype=torch.bool)
    for call in calls:
        found[call.indices[call.is_limited]] = True
    return found
