"""Did the ranks that hold the same tensors have the same gradients when a watched script clipped them?"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from distclip._diagnose.finding import Finding
from distclip._diagnose.verdict.calls import RecordedCall, steps_of
from distclip._history.format import Mark
from distclip._history.record import Record
from distclip._util.wording import listed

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
