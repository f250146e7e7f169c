"""Did the ranks that hold the same tensors have the same gradients at a watched script's call, and treat them alike?"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distclip._diagnose.finding import Finding
from distclip._diagnose.verdict.calls import RecordedCall, steps_of
from distclip._history.format import Fate, Mark
from distclip._history.record import Record
from distclip._util.graphs import grouped
from distclip._util.wording import listed, spoken

_SAME = 1e-4  # the share by which ranks' limits may differ
_ROUNDING = 1e-3  # the same, for the factors that their gradients got
_NOISE = 0.01  # A gradient that should be zero is all rounding, so one below this share of the norm is not compared.


def clipped_alone(record: Record, calls: Sequence[RecordedCall]) -> Iterator[Finding]:
    """A rank clips a tensor, and another that holds a copy or a shard of it makes no call in that step."""
    assert record.tensors is not None
    steps = record.snapshot.field("step")
    called = defaultdict[int, Tensor](lambda: steps_of([], record))  # for each file, the steps with a limited call
    clipped = defaultdict[frozenset[int], Tensor](lambda: steps_of([], record))  # for each set of tensors
    for call in calls:
        called[call.file][call.indices[call.is_limited]] = True
        clipped[call.tensors_of_step][call.indices[call.field("clipped") > 0]] = True
    for index, (file, held) in enumerate(zip(record.files, record.tensors.tensor_of, strict=True)):
        indices = record.indices[index][:-1]  # The last step may be unfinished.
        if not len(idle := indices[~called[index][indices]]):
            continue
        for tensors, acted in clipped.items():
            if len(missed := idle[acted[idle]]) and not tensors.isdisjoint(held):
                what = (
                    f"In step {int(steps[missed[0]]):,} rank {file.rank} made no clipping call, while another rank "
                    "clipped the same tensors. Unless its own code clips alike, they drift apart."
                )
                yield _finding(what, "Make the call on every rank.", is_certain=False)
                return


def namesakes(record: Record, index: int) -> list[tuple[int, int, int]]:
    """A file's plain columns that another rank has too, with other values: the column, that file and its column."""
    assert record.tensors is not None
    tensor_of = record.tensors.tensor_of
    ours = record.files[index]
    for other, theirs in enumerate(record.files):
        if other == index:
            continue
        numbers = {column: number for number, column in enumerate(theirs.columns) if not column.cuts}
        found = [
            (number, other, numbers[column])
            for number, column in enumerate(ours.columns)
            if column in numbers and tensor_of[index][number] != tensor_of[other][numbers[column]]
        ]
        if found:
            return found
    return []


def averaged_by_the_optimizer(record: Record, calls: Sequence[RecordedCall]) -> Finding | None:
    """Ranks whose weights change and stay equal to the bit, while their gradients differ, are replicas."""
    assert record.tensors is not None
    clipping = [call for call in calls if call.file == 0 and call.is_limited.any() and call.site.fate != Fate.UNUSED]
    first = record.files[0]
    for ours, other, theirs in namesakes(record, 0) if first.checksums else ():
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
    steps = record.snapshot.field("step")
    for same in grouped(calls, lambda call: call.tensors):
        by_file = {some[0].file: some for some in grouped(same, lambda call: call.file)}
        first, *others = by_file
        ours = _Treatment.of(record, first, by_file[first]) if others else None
        for other in others:
            assert ours is not None
            theirs = _Treatment.of(record, other, by_file[other])
            ranks = f"Ranks {record.files[first].rank} and {record.files[other].rank} hold the same model"
            both = _in_lockstep(record, first, other) & ours.is_called & theirs.is_called
            other_limit = both & ~torch.isclose(ours.limit, theirs.limit, rtol=_SAME, atol=0, equal_nan=True)
            one_steps = both & (ours.has_stepped != theirs.has_stepped)
            one_steps[-1] = False  # The last step may be unfinished.
            other_factor = both & ((ours.factor - theirs.factor).abs() > _ROUNDING * ours.factor)
            if other_limit.any():
                row = int(other_limit.nonzero()[0])
                limits = f"{float(ours.limit[row]):.4g} and {float(theirs.limit[row]):.4g}"
                what = f"{ranks}, but in step {int(steps[row]):,} their limits were {limits}."
                yield _finding(what, "Give all ranks the same limit. An adaptive one must come from the whole norm.")
            elif one_steps.any():
                what = f"{ranks}, but in step {int(steps[one_steps][0]):,} only one of them stepped."
                yield _finding(what, "Agree on a skip across ranks, as distclip.Clipper does.")
            elif other_factor.any():
                what = f"{ranks}, but in step {int(steps[other_factor][0]):,} they clipped by different factors."
                yield _finding(what, "Give all ranks the same rule, with the same state.")
            else:
                continue
            return


class _Treatment(NamedTuple):
    """What one rank did to some tensors, in each step of the record."""

    is_called: Tensor
    limit: Tensor  # the least one, without a loss scale
    has_stepped: Tensor
    factor: Tensor  # from the call's gradients to the optimizers'. NaN unless both are the same whole tensors

    @staticmethod
    def of(record: Record, index: int, calls: list[RecordedCall]) -> _Treatment:
        file = record.files[index]
        is_called = steps_of([], record)
        has_stepped = steps_of([], record)
        limit = torch.full_like(record.received, math.inf)
        factor = torch.full_like(record.received, math.nan)
        is_whole = not any(column.cuts for column in file.columns)
        is_as_left = file.marked(Mark.STEPPED) & ~file.marked(Mark.EDITED | Mark.REPLACED | Mark.UNCLIPPED)
        for call in calls:
            is_called[call.indices] = True
            limit[call.indices] = torch.minimum(limit[call.indices], call.field("limit") / call.field("loss_scale"))
            if is_whole and call.site.limits == "rule" and not call.site.is_repeat and not call.unused:
                received = file.field("received").where(is_as_left, math.nan)
                factor[call.indices] = received[call.rows] / call.field("local")
        has_stepped[record.indices[index]] = file.marked(Mark.STEPPED)
        return _Treatment(is_called, limit, has_stepped, factor)


def _in_lockstep(record: Record, one: int, other: int) -> Tensor:
    """For each step, whether two files have it with the same weights and count of passes."""
    progress = torch.full((2, len(record.received)), math.nan, dtype=torch.float64)
    for row, index in zip(progress, (one, other), strict=True):
        row[record.indices[index]] = record.files[index].field("progress")
    return progress[0] == progress[1]


def _may_join(record: Record) -> bool:
    return any(file.marked(Mark.MAY_JOIN).any() for file in record.files)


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
    """Compare a wrapper's replicas by their fingerprints in one step, and by their norms in all.

    Returns:
        The findings, and for each step whether replicas differ in it.
    """
    clips = steps_of(calls, record)
    steps = record.snapshot.field("step")
    differing = torch.zeros_like(clips)
    sums: dict[tuple[int, tuple[int, ...]], Tensor] = {}  # of the first file of each pair, which comes back
    found: dict[bool, Finding] = {}
    may_join = _may_join(record)
    for pair, columns in _pairs_of_replicas(record, calls).items():
        one, two = (record.files[file] for file in pair)
        our_columns, their_columns = zip(*columns, strict=True)
        if (pair[0], our_columns) not in sums:
            sums[pair[0], our_columns] = _sum_of_norms(record, pair[0], our_columns)
        ours = sums[pair[0], our_columns]
        theirs = _sum_of_norms(record, pair[1], their_columns)
        prints = [(one.fingerprints(a), two.fingerprints(b), one.columns[a].name) for a, b in columns]
        grads = [(a.grad, b.grad, name) for a, b, name in prints if a and b]
        tolerance = max([a.tolerance for a, _, _ in grads], default=1e-3)
        apart = ((ours - theirs).abs() > tolerance * torch.maximum(ours, theirs)) & clips
        if may_join:
            apart &= _in_lockstep(record, *pair)
        names = []
        if one.fingerprint_step == two.fingerprint_step and (at := (steps == one.fingerprint_step) & clips).any():
            floor = _NOISE * math.hypot(*[a.norm for a, _, _ in grads])
            if names := [name for a, b, name in grads if a != b and not a.is_near(b, floor)]:
                apart |= at
        if not apart.any():
            continue
        differing |= apart
        index = int(apart.nonzero()[0])
        progress = [record.files[file].field("progress")[record.indices[file] == index] for file in pair]
        is_certain = torch.equal(*progress)
        what = (
            f"Ranks {one.rank} and {two.rank} are replicas, but in step {int(steps[index]):,} they had different "
            f"gradients{f' for {listed(names)}' if names else ''} when the script clipped."
        )
        cure = (
            "Clip after the gradients are averaged: run the last backward pass outside no_sync(), and call the "
            "wrapper, not the module inside it."
        )
        doubt = "So did their weights or their counts of passes, so they may only have numbered their steps apart."
        found.setdefault(is_certain, _finding(what, cure if is_certain else doubt, is_certain))
    return [*found.values()], differing


def _pairs_of_replicas(record: Record, calls: Sequence[RecordedCall]) -> dict[tuple[int, int], list[tuple[int, int]]]:
    """Each pair of files, with the pairs of their columns that a call clips."""
    assert record.tensors is not None
    clipped = frozenset[int]().union(*{call.tensors for call in calls if call.is_limited.any()})
    pairs: dict[tuple[int, int], list[tuple[int, int]]] = {}
    for (first, column), *others in record.tensors.replicas:
        if record.tensors.tensor_of[first][column] in clipped:
            for other, their_column in others:
                pairs.setdefault((first, other), []).append((column, their_column))
    return pairs


def _sum_of_norms(record: Record, index: int, columns: tuple[int, ...]) -> Tensor:
    sums = torch.full_like(record.received, math.nan)
    for rows, norms in record.files[index].norms():
        sums[record.indices[index][rows]] = norms[:, columns].sum(1, dtype=torch.float64)
    return sums


def _finding(what: str, cure: str, is_certain: bool = True) -> Finding:
    return Finding(what, (cure,), kind="unsynchronised", is_certain=is_certain, about="all")
