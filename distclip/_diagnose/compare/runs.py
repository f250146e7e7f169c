"""Read the gradients' norms of two launches, for the steps that a comparison needs."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from distclip._diagnose.compare.extremes import replica_extremes
from distclip._history.folder import Launch, launches_in, without_collecting
from distclip._history.reader import RankFile
from distclip._history.record import Record
from distclip._history.snapshot import ABSENT
from distclip._util.formulas import norm_of_norms
from distclip._util.wording import rank_list

_NOISE = 1e-4  # A norm below this share of its record's total is rounding noise.
_MOST_OVERFLOWS = 200  # Halving the loss scale so often takes it from float32's largest number to far below 1.
_COPY_ALL = "Copy all machines' files into that folder"


@dataclass(eq=False)
class Source:
    """What the gradients of one record share. Each tensor has an entry for each of the `Run`'s steps."""

    number: int  # among the launch's records
    first_step: int
    model_count: int
    has_step: Tensor
    overflowed: Tensor  # whether the step was not finite under a loss scaler
    order: Tensor  # of the norms
    noise: Tensor  # the largest norm that is only rounding


@dataclass(eq=False)
class Gradient:
    """One parameter's norms from before clipping. They are 0 where it had no gradient."""

    name: str  # in its model
    reported: str  # as `report` gives it, with the rank if the record has the name more than once
    label: str  # the same, with the record's number if the launch has the name more than once
    shape: tuple[int, ...] | None
    rank: int
    source: Source
    norms: Tensor  # of one replica. The matching goes by these.
    extremes: Tensor  # by step, the lowest and the highest norm among the replicas. These are compared.


class Run(NamedTuple):
    folder: str
    launch: Launch
    steps: Tensor  # those that were read. They are the same for both runs of a comparison.
    gradients: list[Gradient]

    @property
    def world(self) -> int:
        return max(file.world for file in self.launch.files)

    def partial_names(self) -> set[str]:
        """Those whose gradients were still Partial under `run`, so that the record lacks their true norms."""
        remarks = [remark for file in self.launch.files for remark in file.remarks]
        return {name for remark in remarks if remark.name == "partial_gradients" for name in remark.details}


class _RecordFiles(NamedTuple):
    """Those of one record, with the steps that all of them have. The ranks of a killed job stop at different ones."""

    files: list[RankFile]
    steps: Tensor


def read_runs(reference: str, other: str, count: int) -> tuple[Run, Run]:
    """Of each folder's latest launch, enough to compare the first `count` steps that any two records share."""
    with without_collecting():
        first, second = _of_one_kind(_latest_launch(reference), _latest_launch(other))
        if not _identities(first).isdisjoint(_identities(second)):
            raise ValueError(
                f"The latest launch in {reference} is also the latest in {other}; record each run in a folder of its "
                "own. To choose an earlier launch, name its folder within the record's."
            )
        ours = _loaded(reference, first)
        theirs = _loaded(other, second)
        steps = _needed_steps(ours, theirs, count)
        if not len(steps):
            raise ValueError(
                f"The runs have no step in common: {reference} has {_span(ours)}, and {other} has {_span(theirs)}. "
                "Start both from the same step, and after a resume assign the Clipper's history.next_step."
            )
        # A model that shares no step with the other run must still be named, so each record's first is read too.
        steps = torch.cat([steps, *(record.steps[:1] for record in (*ours, *theirs))]).unique()
        return _run(reference, first, ours, steps), _run(other, second, theirs, steps)


def _latest_launch(folder: str) -> Launch:
    if not folder:
        raise ValueError("A folder's name is empty; name the two that the runs recorded in.")
    launches = launches_in(folder)
    if not launches:
        raise ValueError(f"There is no record in {folder}; make one with `distclip run --record {folder} SCRIPT`.")
    return launches[-1]


def _identities(launch: Launch) -> set[tuple[str, int, str, float]]:
    return {(file.job, file.rank, file.id, file.time) for file in launch.files}


def _of_one_kind(*launches: Launch) -> list[Launch]:
    """Under `run`, a Clipper may record the same gradients again. The kind of record that both launches have counts."""
    kinds = [{file.kind for file in launch.files if file.first_row} for launch in launches]
    shared = set.intersection(*kinds)
    if not shared:
        return [*launches]
    kind = "run" if "run" in shared else min(shared)
    return [Launch([file for file in launch.files if file.kind == kind]) for launch in launches]


def _loaded(folder: str, launch: Launch) -> list[_RecordFiles]:
    records = [_RecordFiles(files, _steps_of_all(files)) for files in launch.files_by_record()]
    if not records or not all(len(record.steps) for record in records):
        raise ValueError(
            f"The latest launch in {folder} has no whole step. Let the script reach its optimizer's step, and if it "
            f"has, see `distclip report {folder}`."
        )
    # A pipeline stage whose file is lost or empty would otherwise pass for gradients that the run lacks.
    counts = Counter(file.process for file in launch.files)
    lost = {file.rank for file in launch.files if (file.files_of_process or 0) > counts[file.process]}
    lost |= {file.rank for file in launch.files if not file.first_row and not file.remarks}
    if lost:
        raise ValueError(f"In {folder}, a file of {rank_list(lost)} is lost or has no step. {_COPY_ALL}, in full.")
    return records


def _steps_of_all(files: list[RankFile]) -> Tensor:
    steps: Tensor = functools.reduce(_common, (file.field("step") for file in files)).sort().values
    return steps


def _common(steps: Tensor, others: Tensor) -> Tensor:
    return steps if torch.equal(steps, others) else steps[torch.isin(steps, others)]


def _needed_steps(ours: list[_RecordFiles], theirs: list[_RecordFiles], count: int) -> Tensor:
    """Each model numbers its own steps, and it is not known yet which two records belong together."""
    if all(any(record.files[0].field("scaled").any() for record in records) for records in (ours, theirs)):
        count += _MOST_OVERFLOWS
    firsts = [
        _common(one, two)[:count] for one, two in itertools.product(_distinct_steps(ours), _distinct_steps(theirs))
    ]
    needed: Tensor = torch.cat(firsts).unique()
    return needed


def _distinct_steps(records: list[_RecordFiles]) -> list[Tensor]:
    """A script may have a thousand records, but then most have the same steps."""
    found = {(len(steps), *steps[:1].tolist(), float(steps.sum())): steps for _, steps in records}
    return [*found.values()]


def _span(records: list[_RecordFiles]) -> str:
    steps = torch.cat([record.steps for record in records])
    return f"steps {int(steps.min()):,} to {int(steps.max()):,}"


def _run(folder: str, launch: Launch, records: list[_RecordFiles], steps: Tensor) -> Run:
    run = Run(folder, launch, steps, [])
    for number, (files, whole_steps) in enumerate(records):
        kept = _common(whole_steps, steps)
        for file in files:
            file.keep_steps(kept)
        record = launch.record_of(files)
        if record.missing:
            raise ValueError(f"The record in {folder} has no file of {rank_list(record.missing)}. {_COPY_ALL}.")
        _add_record(run, record, number, first_step=int(whole_steps[0]))
    uses = Counter(each.reported for each in run.gradients)
    for each in run.gradients:
        if uses[each.reported] > 1:
            each.label += f" (model {each.source.number + 1})"
    return run


def _add_record(run: Run, record: Record, number: int, first_step: int) -> None:
    snapshot = record.snapshot
    rows = torch.searchsorted(run.steps, snapshot.field("step").contiguous())
    has_step = torch.zeros_like(run.steps, dtype=torch.bool).index_fill_(0, rows, True)
    overflowed = torch.zeros_like(has_step)
    overflowed[rows] = (snapshot.field("scaled") > 0) & ~snapshot.field("norm").isfinite()
    order = torch.full_like(run.steps, 2.0).index_copy_(0, rows, snapshot.field("order"))
    norms = snapshot.matrix.new_zeros(len(run.steps), len(snapshot.names))
    norms[rows] = snapshot.matrix.masked_fill(snapshot.matrix == ABSENT, 0.0)
    extremes = norms.new_zeros(*norms.shape, 2).index_copy_(0, rows, replica_extremes(record))
    # A NaN in one parameter leaves the others' noise as it is.
    total = norm_of_norms(norms.nan_to_num(0.0, 0.0), order)
    model_count = max(len(file.models) for file in record.files)
    source = Source(number, first_step, model_count, has_step, overflowed, order, _NOISE * total)
    for owner, name, own, bounds in zip(record.owners, snapshot.names, norms.T, extremes.unbind(1), strict=True):
        run.gradients.append(Gradient(owner.name, name, name, owner.shape, owner.rank, source, own, bounds))
