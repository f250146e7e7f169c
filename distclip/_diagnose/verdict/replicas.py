"""This checks that ranks which hold the same tensors had the same gradients at a call, and treated them alike."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from distclip._diagnose.finding import Finding
from distclip._diagnose.verdict.recorded_calls import RecordedCall, steps_of
from distclip._history.format import DEEPSPEED, Column, Fate, Mark
from distclip._history.record import Record
from distclip._history.shards import FileColumn
from distclip._util.graphs import grouped
from distclip._util.wording import listed, spoken

_SAME = 1e-4  # The ranks' limits may differ by this share.
_ROUNDING = 1e-3  # The norms that their optimizers receive may differ by this share.
_NOISE = 0.01  # A gradient that should be zero is all rounding, so one below this share of the norm is not compared.

_Pairs = dict[tuple[tuple[int, int], bool], list[tuple[int, int]]]


def clipped_alone(record: Record, calls: Sequence[RecordedCall]) -> Iterator[Finding]:
    """A rank clips a tensor, and another that holds a copy or a shard of it makes no call in that step."""
    assert record.tensors is not None
    steps = record.snapshot.field("step")
    called = defaultdict[int, Tensor](lambda: steps_of([], record))  # Each file has a limited call in these steps.
    clipped = defaultdict[frozenset[int], Tensor](lambda: steps_of([], record))  # Each set was clipped in these steps.
    for call in calls:
        called[call.file][call.indices[call.is_limited]] = True
        clipped[call.tensors_of_step][call.indices[call.field("clipped") > 0]] = True
    for index, (file, held) in enumerate(zip(record.files, record.tensors.tensor_of, strict=True)):
        indices = record.indices[index][:-1]  # The last step may be unfinished.
        idle = indices[~called[index][indices]]
        if not len(idle):
            continue
        for tensors, acted in clipped.items():
            missed = idle[acted[idle]]
            if len(missed) and not tensors.isdisjoint(held):
                what = (
                    f"In step {int(steps[missed[0]]):,} rank {file.rank} made no clipping call, while another rank "
                    "clipped the same tensors. Unless its own code clips alike, they drift apart."
                )
                yield _finding(what, "Make the call on every rank.", is_certain=False)
                return


class Namesake(NamedTuple):
    """A whole tensor that another rank has too, by the same name and shape, but with other gradients."""

    column: int
    other_file: int
    other_column: int


def namesakes_in(record: Record) -> list[list[Namesake]]:
    """The namesakes of each file's columns."""
    assert record.tensors is not None
    tensor_of = record.tensors.tensor_of
    holders = defaultdict[Column, dict[int, FileColumn]](dict)  # It has the first holder of each tensor.
    for index, file in enumerate(record.files):
        for number, column in enumerate(file.columns):
            if not column.cuts:
                holders[column].setdefault(tensor_of[index][number], FileColumn(index, number))
    found: list[list[Namesake]] = [[] for _ in record.files]
    for index, file in enumerate(record.files):
        for number, column in enumerate(file.columns):
            others = (holder for tensor, holder in holders[column].items() if tensor != tensor_of[index][number])
            found[index] += [Namesake(number, *holder) for holder in islice(others, 1)]
    return found


def averaged_by_the_optimizer(record: Record, calls: Sequence[RecordedCall]) -> Finding | None:
    """Ranks whose weights change and stay equal to the bit, while their gradients differ, are replicas."""
    assert record.tensors is not None
    clipping = [call for call in calls if call.file == 0 and call.is_limited.any() and call.site.fate != Fate.UNUSED]
    first = record.files[0]
    if not first.checksums:
        return None
    for ours, other, theirs in namesakes_in(record)[0]:
        our_sums = first.checksums.get(ours, {})
        their_sums = record.files[other].checksums.get(theirs, {})
        steps = our_sums.keys() & their_sums.keys()
        has_changed = len({our_sums[step] for step in steps}) > 1
        lines = [call.site.where for call in clipping if record.tensors.tensor_of[0][ours] in call.tensors]
        if lines and has_changed and all(our_sums[step] == their_sums[step] for step in steps):
            what = (
                f"Ranks {first.rank} and {record.files[other].rank} keep the same weights in "
                f"{spoken(first.columns[ours].name)}, so they are replicas. But each clips its own gradients at "
                f"{lines[0]}, and they are averaged only afterwards, as inside a distributed Muon's step."
            )
            return _finding(what, "Average the gradients first, and then clip.")
    return None


def treated_differently(record: Record, calls: Sequence[RecordedCall]) -> Iterator[Finding]:
    """Ranks that share the tensors of a call must clip by one limit, and all step or all skip."""
    for same in grouped(calls, lambda call: call.tensors):
        first, *others = grouped(same, lambda call: call.file)
        if not others:
            continue
        ours = _Treatment.of(record, first)
        for other in others:
            finding = _first_difference(record, ours, _Treatment.of(record, other))
            if finding is not None:
                yield finding
                return


def _first_difference(record: Record, ours: _Treatment, theirs: _Treatment) -> Finding | None:
    both = _in_lockstep(record, ours.file, theirs.file) & ours.is_called & theirs.is_called
    other_limit = both & ~torch.isclose(ours.limit, theirs.limit, rtol=_SAME, atol=0, equal_nan=True)
    one_steps = ours.has_stepped != theirs.has_stepped
    one_steps |= (ours.has_discarded & theirs.has_gradients) | (theirs.has_discarded & ours.has_gradients)
    one_steps &= both
    if other_limit.any():
        row = int(other_limit.nonzero()[0])
        limits = f"{float(ours.limit[row]):.4g} and {float(theirs.limit[row]):.4g}"
        what = f"{_same_model(record, ours.file, theirs.file, other_limit)} their limits were {limits}."
        return _finding(what, "Give all ranks the same limit. An adaptive one must come from the whole norm.")
    # The last step may be unfinished. It is passed over if a file lacks its end, and is a doubt otherwise.
    is_certain = bool(one_steps[:-1].any())
    have_ended = all(record.files[each.file].files_of_process for each in (ours, theirs))
    if is_certain or (one_steps[-1] and have_ended):
        what = f"{_same_model(record, ours.file, theirs.file, one_steps)} only one of them stepped on its gradients."
        return _finding(what, "Agree on a skip across ranks, as distclip.Clipper does.", is_certain)
    return None


class _Treatment(NamedTuple):
    """What one rank did to some tensors, in each step of the record."""

    file: int
    is_called: Tensor
    limit: Tensor  # It is the least one, without a loss scale.
    has_stepped: Tensor
    has_gradients: Tensor  # Its optimizers got more than zeros.
    has_discarded: Tensor  # They got only zeros, though a call had left more.

    @staticmethod
    def of(record: Record, calls: list[RecordedCall]) -> _Treatment:
        index = calls[0].file
        file = record.files[index]
        is_called, has_stepped, has_gradients, has_discarded = torch.zeros(4, len(record.received), dtype=torch.bool)
        limit = torch.full_like(record.received, math.inf)
        for call in calls:
            is_called[call.indices] = True
            limit[call.indices] = torch.minimum(limit[call.indices], call.field("limit") / call.field("loss_scale"))
        has_stepped[record.indices[index]] = file.marked(Mark.STEPPED)
        has_gradients[record.indices[index]] = file.field("received") > 0
        has_discarded[record.indices[index]] = file.marked(Mark.DISCARDED)
        return _Treatment(index, is_called, limit, has_stepped, has_gradients, has_discarded & ~has_gradients)


def received_differently(record: Record, calls: Sequence[RecordedCall]) -> Iterator[Finding]:
    """Whatever calls they make, ranks that hold the same whole tensors must hand their optimizers the same norm."""
    assert record.tensors is not None
    tensor_of = record.tensors.tensor_of
    # Under DeepSpeed's ZeRO, or a script's own, each rank's optimizer gets another part.
    partial = {call.file for call in calls if call.unused and call.site.fate == Fate.RECEIVED}
    partial |= {call.file for call in calls if call.site.function == DEEPSPEED}
    whole = [index for index, file in enumerate(record.files) if not any(column.cuts for column in file.columns)]
    tolerance = max([_ROUNDING, *(call.site.rounding for call in calls)])

    def received(index: int) -> Tensor:
        file = record.files[index]
        is_as_left = ~file.marked(Mark.EDITED | Mark.REPLACED | Mark.UNCLIPPED | Mark.UNDONE | Mark.DISCARDED)
        norms = torch.full_like(record.received, math.nan)
        norms[record.indices[index]] = file.field("received").where(is_as_left, math.nan)
        return norms

    for first, *others in grouped(sorted(set(whole) - partial), lambda index: tuple(tensor_of[index])):
        ours = received(first)
        for other in others:
            differs = ((ours - received(other)).abs() > tolerance * ours) & _in_lockstep(record, first, other)
            is_certain = bool(differs[:-1].any())  # Of the last step, one of several optimizers may be missing.
            if differs.any():
                what = f"{_same_model(record, first, other, differs)} they clipped by different factors."
                yield _finding(what, "Give all ranks the same calls, with the same rule and state.", is_certain)
                return


def _same_model(record: Record, one: int, other: int, steps: Tensor) -> str:
    first = int(record.snapshot.field("step")[steps][0])
    return f"Ranks {record.files[one].rank} and {record.files[other].rank} hold the same model, but in step {first:,}"


def _in_lockstep(record: Record, one: int, other: int) -> Tensor:
    """For each step, whether two files have it with the same weights and count of passes."""
    progress = torch.full((2, len(record.received)), math.nan, dtype=torch.float64)
    for row, index in zip(progress, (one, other), strict=True):
        row[record.indices[index]] = record.files[index].field("progress")
    return progress[0] == progress[1]


def averaged_afterwards(record: Record, calls: Sequence[RecordedCall]) -> Finding | None:
    """Replicas that no wrapper declares: equal weights, different gradients at the call, equal ones in the step."""
    first = record.files[0]
    changed = first.marked(Mark.EDITED | Mark.REPLACED) & steps_of(calls, record)[record.indices[0]]
    if not changed.any():
        return None
    for index, other in enumerate(record.files[1:], 1):
        if (other.signature, other.fingerprint_step) != (first.signature, first.fingerprint_step):
            continue
        plain = [number for number, column in enumerate(first.columns) if not column.cuts and not column.copies]
        pairs = [(first.fingerprints(column), other.fingerprints(column)) for column in plain]
        known = [(ours, theirs) for ours, theirs in pairs if ours and theirs]
        if not all(ours.weight.is_near(theirs.weight) for ours, theirs in known):
            continue
        if all(ours.grad.is_near(theirs.grad) for ours, theirs in known):
            continue
        received = torch.full_like(record.received, math.nan)
        received[record.indices[index]] = other.field("received")
        is_equal = torch.isclose(received[record.indices[0]], first.field("received"), rtol=1e-6, atol=0)
        if 2 * (is_equal & changed).sum() > changed.sum():
            what = (
                f"Ranks {first.rank} and {other.rank} have the same weights. Each clips its own gradients at "
                f"{calls[0].site.where}, and they are averaged only afterwards, so the limit acts on the wrong norm."
            )
            return _finding(what, "Average the gradients first, and then clip.")
    return None


def unsynchronised(record: Record, calls: Sequence[RecordedCall]) -> tuple[list[Finding], Tensor]:
    """Compare replicas by their fingerprints in one step, and by their norms in all.

    Returns:
        The findings, and for each step whether replicas differ in it.
    """
    clips = steps_of(calls, record)
    steps = record.snapshot.field("step")
    differing = torch.zeros_like(clips)
    # The first file of a pair comes back in the next pairs.
    sum_of_norms = functools.lru_cache(2)(functools.partial(_sum_of_norms, record))
    fingerprints_of = functools.lru_cache(2)(lambda index, columns: [*map(record.files[index].fingerprints, columns)])
    found: dict[bool, Finding] = {}
    may_join = any(file.marked(Mark.MAY_JOIN).any() for file in record.files)
    for (pair, is_declared), columns in _pairs_of_replicas(record, calls).items():
        one, two = (record.files[file] for file in pair)
        our_columns, their_columns = zip(*columns, strict=True)
        ours = sum_of_norms(pair[0], our_columns)
        theirs = sum_of_norms(pair[1], their_columns)
        prints = zip(fingerprints_of(pair[0], our_columns), fingerprints_of(pair[1], their_columns), strict=True)
        grads = [
            (a.grad, b.grad, one.columns[at].name) for at, (a, b) in zip(our_columns, prints, strict=True) if a and b
        ]
        tolerance = max([a.tolerance for a, _, _ in grads], default=1e-3)
        apart = ((ours - theirs).abs() > tolerance * torch.maximum(ours, theirs)) & clips
        if may_join:
            apart &= _in_lockstep(record, *pair)
        names = []
        fingerprinted = (steps == one.fingerprint_step) & clips
        if one.fingerprint_step == two.fingerprint_step and fingerprinted.any():
            floor = _NOISE * math.hypot(*[a.norm for a, _, _ in grads])
            names = [name for a, b, name in grads if a != b and not a.is_near(b, floor)]
            if names:
                apart |= fingerprinted
        if not apart.any():
            continue
        differing |= apart
        index = int(apart.nonzero()[0])
        progress = [record.files[file].field("progress")[record.indices[file] == index] for file in pair]
        is_certain = is_declared and torch.equal(*progress)
        what = (
            f"Ranks {one.rank} and {two.rank} are replicas, but in step {int(steps[index]):,} they had different "
            f"gradients{f' for {listed(names)}' if names else ''} when the script clipped."
        )
        cure = (
            "Clip after the gradients are averaged: run the last backward pass outside no_sync(), and call the "
            "wrapper, not the module inside it."
        )
        if not is_declared:
            cure = "No wrapper averages them, and they agree in most steps. Average the gradients before each call."
        elif not is_certain:
            cure = "So did their weights or their counts of passes, so they may only have numbered their steps apart."
        found.setdefault(is_certain, _finding(what, cure, is_certain))
    return [*found.values()], differing


def _pairs_of_replicas(record: Record, calls: Sequence[RecordedCall]) -> _Pairs:
    """Each pair of files and whether a wrapper declares it, with the pairs of their columns that a call clips."""
    assert record.tensors is not None
    clipped = frozenset[int]().union(*{call.tensors for call in calls if call.is_limited.any()})
    pairs: _Pairs = {}
    for is_declared, sets in ((True, record.tensors.replicas), (False, record.tensors.lookalikes)):
        for (first, column), *others in sets:
            if record.tensors.tensor_of[first][column] in clipped:
                for other, their_column in others:
                    pairs.setdefault(((first, other), is_declared), []).append((column, their_column))
    return pairs


def _sum_of_norms(record: Record, index: int, columns: tuple[int, ...]) -> Tensor:
    sums = torch.full_like(record.received, math.nan)
    for rows, norms in record.files[index].norms():
        sums[record.indices[index][rows]] = norms[:, columns].sum(1, dtype=torch.float64)
    return sums


def _finding(what: str, cure: str, is_certain: bool = True) -> Finding:
    return Finding(what, (cure,), kind="unsynchronised", is_certain=is_certain, about="all")
