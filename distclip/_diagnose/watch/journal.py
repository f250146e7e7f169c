"""The journal writes a watched script's steps and remarks into this process's files."""

from __future__ import annotations

import copy
import math
import time
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from distclip._diagnose.watch.catalog import WatchedTensor
from distclip._diagnose.watch.effects import Effects, number, total
from distclip._diagnose.watch.observations import SeenCall, WatchedStep
from distclip._history import format
from distclip._history.format import CallSite, CallValues, Column, Fate, OptimizerSummary, RunFields
from distclip._history.recorder import columns_note, group_numbers
from distclip._history.snapshot import ABSENT, StepRow
from distclip._history.writer import JobRank, RecordFile, writer
from distclip._util.wording import distinct_names

_MOST_RECORDS = 1000  # A script that makes new parameters in each step would fill the disk with files.
_FEW_STEPS = 10  # A model that is freed after so few is a working copy, and the next copy continues its record.


class Settings(NamedTuple):
    """What all processes of a launch share."""

    folder: str
    by_rank: bool
    launch: str
    script: str


class Journal:
    """Steps that cover the same tensors go to one file, and remarks to another."""

    def __init__(self, settings: Settings) -> None:
        self._folder = Path(settings.folder)
        self._header = {
            "kind": "run",
            "rule": "The script",
            "by_rank": settings.by_rank,
            "launch": settings.launch,
            "script": settings.script,
            "process": uuid.uuid4().hex[:8],
        }
        self._began = time.time()
        self._records: dict[tuple[JobRank, frozenset[WatchedTensor]], _RecordRows] = {}
        self._remarks: dict[JobRank, RecordFile] = {}
        self._said: set[tuple[JobRank, str, str]] = set()
        self._last: tuple[WatchedStep, _RecordRows] | None = None
        self._has_ended = True

    @property
    def has_steps(self) -> bool:
        return bool(self._records)

    @property
    def is_empty(self) -> bool:
        return not self._records and not self._remarks

    def remark(self, job: JobRank, remark: str, where: str = "", names: Iterable[str] = ()) -> None:
        """Note, once, what this rank can tell by itself."""
        if (job, remark, where) in self._said:
            return
        self._said.add((job, remark, where))
        if job not in self._remarks:
            self._remarks.setdefault(job, RecordFile(self._folder, job, time=self._began, **self._header))
        note = format.note(remark=remark, where=where, names=[*names])
        self._remarks[job].append(lambda: note)
        self._has_ended = False

    def write(self, step: WatchedStep) -> None:
        """A step that is still open may be written again, and the later row then stands for it."""
        step.changed_at = None
        job = step.job
        if job is None or not step.before:
            return
        tensors = frozenset(step.before)
        if (job, tensors) not in self._records:
            rows = self._continued(job, tensors)
            if rows is None:
                if len(self._records) >= _MOST_RECORDS:
                    self.remark(job, "too_many_records")
                    return
                file = RecordFile(self._folder, job, **self._header)
                rows = _RecordRows(file, tensors, lambda *remark: self.remark(job, *remark))
            self._records[job, tensors] = rows
        rows = self._records[job, tensors]
        if self._last != (step, rows):
            if self._last is not None and self._last[0] is step:
                self._last[1].retract()
            rows.count += 1
            self._last = step, rows
        rows.append(step)
        self._has_ended = False

    def _continued(self, job: JobRank, tensors: frozenset[WatchedTensor]) -> _RecordRows | None:
        for key, rows in self._records.items():
            continued = rows.continued_by(tensors) if key[0] == job else None
            if continued is not None:
                del self._records[key]
                return continued
        return None

    def end(self) -> None:
        """Write everything, and then say in each file that nothing is missing, if that is so."""
        if self._has_ended:
            return
        is_written = writer().flush()
        files = [*self._remarks.values(), *(rows.file for rows in self._records.values())]
        is_whole = is_written and not any(file.has_failed for file in files)
        last_frame = format.end(len(files)) if is_whole else b""  # A file that has failed tries its notes again.
        for file in files:
            file.append(lambda: last_frame)
        writer().flush()
        self._has_ended = True


class _RecordRows:
    """The steps that cover one set of tensors, and the file that they go to."""

    def __init__(self, file: RecordFile, tensors: Iterable[WatchedTensor], remark: Callable[..., None]) -> None:
        self.file = file
        self.count = 0
        self._remark = remark
        self._fingerprint_step: int | None = None  # The first step that the file has fingerprints with.
        self._summaries: set[OptimizerSummary] = set()  # The file has these already.
        self._hold(tensors)
        self._patterns: dict[tuple[CallSite, ...], int] = {(): 0}
        file.append(self._columns)

    def _hold(self, tensors: Iterable[WatchedTensor]) -> None:
        self._tensors = sorted(tensors, key=lambda each: (each.model.number if each.model else math.inf, each.number))
        self._indices = {tensor: index for index, tensor in enumerate(self._tensors)}
        self._first = self.count

    def continued_by(self, tensors: Iterable[WatchedTensor]) -> _RecordRows | None:
        """The same file for another copy of the model. This object still serves the rows that wait to be written."""
        if self.count - self._first > _FEW_STEPS or not all(each.is_gone for each in self._tensors):
            return None
        rows = copy.copy(self)
        rows._hold(tensors)
        ours, theirs = ([(each.name, each.shape, each.cuts) for each in one._tensors] for one in (self, rows))
        return rows if ours == theirs else None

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
            column = Column(
                name,
                each.shape,
                cuts=tuple(groups[axis.members] for axis in cuts),
                copies=tuple(groups[axis.members] for axis in each.copies if axis.members),
                shard_index=tuple(axis.position for axis in cuts),
            )
            columns.append(column)
        return columns_note(columns, groups, columns) + format.note(models=[model.name for model in models if model])

    def retract(self) -> None:
        self.count -= 1
        note = format.note(retract=self.count)
        self.file.append(lambda: note)

    def append(self, step: WatchedStep) -> None:
        index = self.count - 1
        are_missing = self._fingerprint_step is None and any(each.fingerprints for each in self._tensors)
        if step.has_fingerprints or are_missing:
            if self._fingerprint_step is None:
                self._fingerprint_step = index
            is_of_this_step = step.has_fingerprints and self._fingerprint_step == index
            frame = format.fingerprints(index if is_of_this_step else -1, [each.fingerprints for each in self._tensors])
            self.file.append(lambda: frame)
            step.has_fingerprints = False
        frozen = step.frozen()
        self.file.append(lambda: self._row(frozen, index), frozen.copies())

    def _row(self, step: WatchedStep, index: int) -> bytes:
        """This runs in the writer's thread."""
        effects = Effects(step)
        for where, names in effects.left_out.items():
            self._remark("left_out", where, names)
        norms = [effects.before[tensor] for tensor in self._tensors]
        # A script may list only the parameters that have gradients, in each step others.
        idle = {column for column, norm in enumerate(norms) if not norm} if len(step.calls) == 1 else set()
        pattern = tuple(self._site_of(call, step, idle) for call in step.calls)
        note = self._notes_on(step, index, effects)
        if pattern not in self._patterns:
            self._patterns[pattern] = len(self._patterns)
            note += format.note(pattern=self._patterns[pattern], calls=pattern)
        calls = [_values_of(call, effects) for call in step.calls]
        fields = RunFields(self._patterns[pattern], number(step.progress, 0), effects.received, effects.marks)
        return note + format.row(_step_row(step, index, calls, effects), norms, fields, calls)

    def _site_of(self, call: SeenCall, step: WatchedStep, idle: set[int]) -> CallSite:
        columns = idle.union(map(self._indices.__getitem__, call.tensors))
        unused = set(call.tensors) - step.used - step.originals
        return call.site._replace(columns=_runs(columns), unused=_runs({self._indices[each] for each in unused}))

    def _notes_on(self, step: WatchedStep, index: int, effects: Effects) -> bytes:
        new = [each for each in dict.fromkeys(effects.summaries) if each not in self._summaries]
        self._summaries.update(new)
        notes = [format.note(receipts=each) for each in new]
        for tensors, checksums in step.checksums:
            columns = map(self._indices.__getitem__, tensors)
            notes.append(format.note(step=index, checksums=[*zip(columns, *checksums.lists(), strict=True)]))
        return b"".join(notes)


def _values_of(call: SeenCall, effects: Effects) -> CallValues:
    found = effects.as_read[call.found]
    return CallValues(
        limit=number(call.limit),
        norm=number(call.norm),
        local=total([found[tensor] for tensor in call.tensors], call.site.order),
        loss_scale=1.0 if call.found.scaled.isdisjoint(call.tensors) else effects.loss_scale,
        clipped=effects.has_clipped(call),
    )


def _step_row(step: WatchedStep, index: int, calls: list[CallValues], effects: Effects) -> StepRow:
    pairs = zip(step.calls, calls, strict=True)
    acting = [(call.site, values) for call, values in pairs if values.limit != math.inf and call.site.fate != Fate.LATE]
    scale = threshold = math.nan
    if len(acting) == 1 and acting[0][0].limits in ("norm", "rule"):
        values = acting[0][1]
        threshold = values.limit / values.loss_scale
        if values.clipped and values.norm and not acting[0][0].partial:
            scale = values.limit / values.norm
    own = [number(norm, ABSENT) for norm in step.own.values()]
    return StepRow(
        step=index,
        norm=math.nan,  # The reader adds up the ranks' columns.
        order=step.order,
        clipped=effects.has_shrunk or any(values.clipped for _, values in acting),
        skipped=any(number(call.skipped, 0) for call in step.calls),
        scale=scale,
        threshold=threshold,
        own=ABSENT if ABSENT in own or not own else math.hypot(*own),
        dropped=0,
        scaled=step.loss_scale is not None,
    )


def _runs(columns: set[int]) -> tuple[tuple[int, int], ...]:
    firsts = sorted(column for column in columns if column - 1 not in columns)
    ends = sorted(column + 1 for column in columns if column + 1 not in columns)
    return tuple(zip(firsts, ends, strict=True))
