"""A watched script's steps, and how they become the rows of this rank's files."""

from __future__ import annotations

import copy
import math
import struct
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from distclip._cli.catalog import WatchedModel, WatchedTensor
from distclip._cli.looks import Look
from distclip._history import format
from distclip._history.format import CallSite, Column
from distclip._history.recorder import columns_note, group_numbers
from distclip._history.snapshot import ABSENT
from distclip._history.writer import RecordFile, Start
from distclip._kernels import HostCopy
from distclip._util.norms import norm_of_norms
from distclip._util.wording import distinct_names

_MOST_RECORDS = 1000  # A script that makes new parameters in each step would fill the disk with files.


@dataclass(eq=False)
class SeenCall:
    """A clipping call that had an effect to have."""

    site: CallSite  # without its columns, which depend on the record
    tensors: set[WatchedTensor]
    look: Look
    limit: float | HostCopy  # NaN: it has no one limit on the norm
    norm: HostCopy | None = None  # that it clipped by
    clipped: HostCopy | None = None  # if the norm and the limit do not tell
    skipped: HostCopy | None = None


@dataclass(eq=False)
class WatchedStep:
    """All that was seen from one backward pass to the next."""

    follows_a_pass: bool
    start: Start | None = None
    order: float = 2.0
    sources: dict[WatchedTensor, Look] = field(default_factory=dict)  # the look that gives each tensor's norm
    calls: list[SeenCall] = field(default_factory=list)
    own: dict[WatchedModel, HostCopy | None] = field(default_factory=dict)
    loss_scale: HostCopy | None = None
    progress: HostCopy | None = None
    has_fingerprints: bool = False
    changed_at: float | None = None  # None: the files know all of it
    written_to: _Rows | None = None


class Journal:
    """Steps that cover the same tensors go to one file."""

    def __init__(self, folder: Path, by_rank: bool) -> None:
        self._folder, self._header = folder, {"kind": "run", "rule": "The script", "by_rank": by_rank}
        self._records: dict[tuple[Start, frozenset[WatchedTensor]], _Rows] = {}
        self._remarks: dict[Start, RecordFile] = {}
        self._said: set[tuple[Start, str, str]] = set()
        self.first_number, self._began = 0, time.time()

    @property
    def has_steps(self) -> bool:
        return bool(self._records)

    @property
    def is_empty(self) -> bool:
        return not self._records and not self._remarks

    def has_remark(self, start: Start, remark: str, where: str) -> bool:
        return (start, remark, where) in self._said

    def remark(self, start: Start, remark: str, where: str = "", names: Iterable[str] = ()) -> None:
        """Note, once, what this rank can tell by itself."""
        if not self.has_remark(start, remark, where):
            self._said.add((start, remark, where))
            if start not in self._remarks:
                # Dated back, or a launcher that has seen nothing would pass for a later start than its ranks'.
                self._remarks[start] = RecordFile(self._folder, start, time=self._began, **self._header)
            note = format.note(remark=remark, where=where, names=[*names])
            self._remarks[start].append(lambda: note)

    def write(self, step: WatchedStep) -> None:
        """A step that is still open may be written again, and the later row then stands for it."""
        step.changed_at = None
        if step.start is None or not step.sources:
            return
        if (key := (step.start, frozenset(step.sources))) not in self._records:
            if len(self._records) >= _MOST_RECORDS:
                self.remark(step.start, "too_many_records")
                return
            self._records[key] = _Rows(RecordFile(self._folder, step.start, **self._header), key[1], self.first_number)
        rows = self._records[key]
        if step.written_to is not rows:
            if step.written_to is not None:
                step.written_to.retract()
            step.written_to, rows.count = rows, rows.count + 1
        rows.append(step)


class _Rows:
    def __init__(self, file: RecordFile, tensors: Iterable[WatchedTensor], count: int) -> None:
        self._file, self.count, self._has_fingerprints = file, count, False
        self._tensors = sorted(tensors, key=lambda each: (each.model.number if each.model else math.inf, each.number))
        self._places = {tensor: place for place, tensor in enumerate(self._tensors)}
        self._patterns: dict[tuple[CallSite, ...], int] = {(): 0}
        file.append(self._columns)

    def _columns(self) -> bytes:
        tensors = self._tensors
        groups = group_numbers(axis for each in tensors for axis in (*(cut.axis for cut in each.cuts), *each.copies))
        models = {model: index for index, model in enumerate(dict.fromkeys(each.model for each in tensors))}
        names = distinct_names(
            [each.name for each in tensors], lambda index: f"{models[tensors[index].model]}.{tensors[index].name}"
        )
        columns = []
        for each, name in zip(tensors, names, strict=True):
            cuts = [cut.axis for cut in each.cuts if cut.axis.members]
            columns.append(
                Column(
                    name,
                    each.shape,
                    tuple(groups[axis.members] for axis in cuts),
                    tuple(groups[axis.members] for axis in each.copies if axis.members),
                    tuple(axis.position for axis in cuts),
                )
            )
        return columns_note(columns, groups, columns)

    def retract(self) -> None:
        self.count -= 1
        self._file.append(lambda: format.note(retract=True))

    def append(self, step: WatchedStep) -> None:
        number = self.count - 1
        if step.has_fingerprints or (not self._has_fingerprints and any(each.fingerprints for each in self._tensors)):
            blank = [ABSENT] * 2 * format.FINGERPRINT_LENGTH
            values = format.floats(value for each in self._tensors for value in each.fingerprints or blank)
            is_of_this_step = step.has_fingerprints and not self._has_fingerprints
            frame = format.frame(format.FINGERPRINTS, struct.pack("<q", number if is_of_this_step else -1) + values)
            self._file.append(lambda: frame)
            self._has_fingerprints, step.has_fingerprints = True, False
        frozen = copy.copy(step)  # The script goes on while the thread encodes it.
        frozen.sources, frozen.own, frozen.calls = dict(step.sources), dict(step.own), [*map(copy.copy, step.calls)]
        looks = {*step.sources.values(), *(call.look for call in step.calls)}
        copies = [step.loss_scale, step.progress, *step.own.values(), *(look.norms for look in looks)]
        copies += [each for call in step.calls for each in vars(call).values() if isinstance(each, HostCopy)]
        self._file.append(lambda: self._row(frozen, looks, number), [each for each in copies if each is not None])

    def _row(self, step: WatchedStep, looks: set[Look], number: int) -> bytes:
        loss_scale = _number(step.loss_scale, 1.0) or math.nan
        seen = {look: dict(zip(look.tensors, look.norms.lists()[0], strict=True)) for look in looks}
        norms = [
            seen[look][tensor] / (loss_scale if tensor in look.scaled else 1)
            for tensor, look in zip(self._tensors, map(step.sources.__getitem__, self._tensors), strict=True)
        ]
        sites, calls = [], []
        for call in step.calls:
            columns = {self._places[tensor] for tensor in call.tensors}
            if len(step.calls) == 1:  # A script may list only the parameters that have gradients, in each step others.
                columns.update(place for place, norm in enumerate(norms) if not norm)
            sites.append(call.site._replace(columns=_runs(sorted(columns))))
            limit, norm = _number(call.limit), _number(call.norm)
            parts = torch.tensor(
                [seen[call.look][tensor] for tensor in call.tensors], dtype=torch.float64, device="cpu"
            )
            local = float(norm_of_norms(parts, call.site.order))
            scale = 1.0 if call.look.scaled.isdisjoint(call.tensors) else loss_scale
            calls.append([limit, norm, local, scale, _number(call.clipped, norm > limit and not call.site.partial)])
        note = b""
        if (pattern := tuple(sites)) not in self._patterns:
            note = format.note(pattern=self._patterns.setdefault(pattern, len(self._patterns)), calls=sites)

        factor = threshold = math.nan
        if len(limited := [call for call in calls if call[0] != math.inf]) == 1:
            limit, norm, _, scale, is_clipped = limited[0]
            threshold, factor = limit / scale, limit / norm if is_clipped and norm else math.nan
        owns = [_number(own, ABSENT) for own in step.own.values()]
        own = ABSENT if ABSENT in owns or not owns else math.hypot(*owns)
        outcome = any(call[-1] for call in calls), any(_number(call.skipped, 0) for call in step.calls)
        fields = [number, math.nan, step.order, *outcome, factor, threshold, own, 0, step.loss_scale is not None]
        fields += [self._patterns[pattern], _number(step.progress, 0)]
        return note + format.row([*fields, *(value for call in calls for value in call), *norms])


def _number(value: float | HostCopy | None, otherwise: float = math.nan) -> float:
    return float(otherwise if value is None else value.lists()[0] if isinstance(value, HostCopy) else value)


def _runs(places: list[int]) -> tuple[tuple[int, int], ...]:
    held = set(places)
    starts, ends = [at for at in places if at - 1 not in held], [at + 1 for at in places if at + 1 not in held]
    return tuple(zip(starts, ends, strict=True))
