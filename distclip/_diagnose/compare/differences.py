"""The first step in which two runs' gradients differ, and the factors by which they do."""

from __future__ import annotations

import math
import statistics
from typing import NamedTuple

import torch
from torch import Tensor

from distclip._diagnose.compare.matching import Matches, match
from distclip._diagnose.compare.pairing import Pair
from distclip._diagnose.compare.runs import Gradient, Run
from distclip._util.graphs import grouped
from distclip._util.wording import listed, spoken

_MOST_FACTORS = 3
_TIGHT = 0.01  # the share by which a ratio may be off its factor
ABOUT_PARTIAL = "`distclip run` cannot add up the norms of Partial gradients. A Clipper's record has them."


class Change(NamedTuple):
    """A gradient's two norms in one step. It is the reference's gradient, unless only the other run has its name."""

    gradient: Gradient
    reference: float
    other: float

    @property
    def ratio(self) -> float:
        """NaN if a norm is not finite, and inf if only the other run has a gradient."""
        if not math.isfinite(self.reference + self.other):
            return math.nan
        return self.other / self.reference if self.reference else math.inf


class Difference(NamedTuple):
    factor: float | None
    changes: list[Change]


class Comparison(NamedTuple):
    reference: Run
    other: Run
    matches: Matches
    tolerance: float
    steps: list[int]  # that were compared
    passed_over: list[int]  # the steps on the way that were not finite in both runs
    not_compared: list[Gradient]  # of models that have no step in common
    partial: list[Gradient]  # that were not compared either, since one run lacks their true norms
    first_step: int | None
    differences: list[Difference]
    agreeing: int  # the count of gradients that agree in the first step that differs
    noise: int  # the count of those that are zero or noise in that step, or else in all steps
    largest_gap: float  # between norms that agree, as a share


class _Block(NamedTuple):
    """Gradients that lie in one record on each side. The matrices go by step and by gradient."""

    gradients: list[Gradient]
    rows: Tensor  # the steps that are compared, among the runs'
    reference: Tensor
    other: Tensor
    is_noise: Tensor

    def gaps(self) -> Tensor:
        """The share by which the larger norm exceeds the smaller. Two that are not finite agree."""
        ours = self.reference.double()
        theirs = self.other.double()
        gaps = torch.maximum(ours, theirs) / torch.minimum(ours, theirs) - 1
        gaps[ours.isfinite() != theirs.isfinite()] = math.inf
        return gaps.nan_to_num_(0.0, math.inf).masked_fill_(self.is_noise, 0.0)


def compare_runs(reference: Run, other: Run, count: int, tolerance: float) -> Comparison:
    matches = match(reference.gradients, other.gradients)
    if not matches.pairs:
        raise _no_names(reference, other)
    ours = reference.partial_names()
    theirs = other.partial_names()
    partial = {pair: None for pair in matches.pairs if pair.reference.name in ours or pair.other.name in theirs}
    whole = [pair for pair in matches.pairs if pair not in partial]
    if not whole:
        raise ValueError(f"No gradient can be compared. {ABOUT_PARTIAL}")
    blocks = []
    passed_over = torch.zeros_like(reference.steps, dtype=torch.bool)
    for pairs in grouped(whole, lambda pair: (pair.reference.source, pair.other.source)):
        block, skipped = _block_of(pairs, count)
        _require_one_order(pairs[0], block.rows, reference, other)
        blocks.append(block)
        passed_over |= skipped
    not_compared = [each for block in blocks if not len(block.rows) for each in block.gradients]
    rows = torch.cat([block.rows for block in blocks]).unique()
    if not len(rows):
        raise _no_steps(reference, other, bool(passed_over.any()))
    blocks = [block for block in blocks if len(block.rows)]
    blocks += _unmatched_blocks(matches.only_reference, rows, is_reference=True)
    blocks += _unmatched_blocks(matches.only_other, rows, is_reference=False)

    gaps = [block.gaps() for block in blocks]
    differing = torch.cat([block.rows[(each > tolerance).any(1)] for block, each in zip(blocks, gaps, strict=True)])
    first_row = int(differing.min()) if len(differing) else None
    changes, agreeing, noise = _classified(blocks, gaps, first_row, tolerance)
    return Comparison(
        reference,
        other,
        matches,
        tolerance,
        steps=reference.steps[rows].long().tolist(),
        passed_over=reference.steps[passed_over].long().tolist(),
        not_compared=not_compared,
        partial=[pair.reference for pair in partial],
        first_step=None if first_row is None else int(reference.steps[first_row]),
        differences=by_factor(_one_for_each_gradient(changes, [*reference.gradients, *other.gradients])),
        agreeing=agreeing,
        noise=noise,
        largest_gap=max(float(each.max()) for each in gaps if each.numel()),
    )


def _block_of(pairs: list[Pair], count: int) -> tuple[_Block, Tensor]:
    """Also gives the steps that were passed over on the way to `count` that can be compared."""
    ours, theirs = _farthest_norms(pairs)
    our_source, their_source = (each.source for each in pairs[0])
    is_shared = our_source.has_step & their_source.has_step
    overflowed = our_source.overflowed & their_source.overflowed
    is_usable = is_shared & ~overflowed & (ours.isfinite() | theirs.isfinite()).any(1)
    rows = is_usable.nonzero().flatten()[:count]
    skipped = is_shared & ~is_usable & (is_usable.cumsum(0) < count)
    is_noise = (ours <= our_source.noise[:, None]) & (theirs <= their_source.noise[:, None])
    return _Block([pair.reference for pair in pairs], rows, ours[rows], theirs[rows], is_noise[rows]), skipped


def _farthest_norms(pairs: list[Pair]) -> tuple[Tensor, Tensor]:
    """By step and by pair, the norms of both runs' lowest replicas or of their highest, whichever differ more."""
    ours = torch.stack([pair.reference.extremes for pair in pairs], 1)
    theirs = torch.stack([pair.other.extremes for pair in pairs], 1)
    side = (ours - theirs).abs().argmax(2, keepdim=True)
    return ours.gather(2, side).squeeze(2), theirs.gather(2, side).squeeze(2)


def _unmatched_blocks(gradients: list[Gradient], rows: Tensor, is_reference: bool) -> list[_Block]:
    """A name that one run lacks has a norm of 0 there. So a frozen parameter, which not all records list, agrees."""
    blocks = []
    for alike in grouped(gradients, lambda each: each.source):
        has_step = alike[0].source.has_step
        own_rows = rows if has_step[rows].any() else has_step.nonzero().flatten()[:1]
        norms = torch.stack([each.norms for each in alike], 1)[own_rows]
        zeros = torch.zeros_like(norms)
        ours, theirs = (norms, zeros) if is_reference else (zeros, norms)
        blocks.append(_Block(alike, own_rows, ours, theirs, is_noise=norms == 0))
    return blocks


def _classified(
    blocks: list[_Block], gaps: list[Tensor], row: int | None, tolerance: float
) -> tuple[list[Change], int, int]:
    """The gradients that differ in this row, and the counts of those that agree or are noise. None: in all rows."""
    changes = []
    agreeing = set[Gradient]()
    noise = set[Gradient]()
    for block, block_gaps in zip(blocks, gaps, strict=True):
        chosen = torch.ones_like(block.rows, dtype=torch.bool) if row is None else block.rows == row
        if not chosen.any():
            continue
        differs = (block_gaps[chosen] > tolerance).any(0).tolist()
        is_noise = block.is_noise[chosen].all(0).tolist()
        ours = block.reference[chosen][0].tolist()
        theirs = block.other[chosen][0].tolist()
        for index, gradient in enumerate(block.gradients):
            if differs[index]:
                changes.append(Change(gradient, ours[index], theirs[index]))
            else:
                (noise if is_noise[index] else agreeing).add(gradient)
    differing = {change.gradient for change in changes}
    return changes, len(agreeing - differing), len(noise - agreeing - differing)


def _one_for_each_gradient(changes: list[Change], gradients: list[Gradient]) -> list[Change]:
    """In the model's order. A gradient is compared with each of the other run's replicas, if those differ."""
    places = {name: place for place, name in enumerate(dict.fromkeys(each.name for each in gradients))}
    firsts = [same[0] for same in grouped(changes, lambda change: change.gradient)]
    return sorted(firsts, key=lambda change: (change.gradient.source.number, places[change.gradient.name]))


def by_factor(changes: list[Change]) -> list[Difference]:
    """The factor with the most parameters comes first."""
    if not all(math.isfinite(change.ratio) for change in changes):
        return [Difference(None, changes)]
    lowest_of: dict[float, float] = {}  # for each ratio, the lowest that has its factor
    lowest = -math.inf
    for ratio in sorted(change.ratio for change in changes):
        if ratio * (1 - _TIGHT) > lowest * (1 + _TIGHT):
            lowest = ratio
        lowest_of[ratio] = lowest
    groups = grouped(changes, lambda change: lowest_of[change.ratio])
    if len(groups) > _MOST_FACTORS:
        return [Difference(None, changes)]
    groups.sort(key=len, reverse=True)
    # The norms have the seven digits of float32, and the last is rounding.
    return [Difference(float(f"{statistics.median(each.ratio for each in group):.6g}"), group) for group in groups]


def _require_one_order(pair: Pair, rows: Tensor, reference: Run, other: Run) -> None:
    ours, theirs = (each.source.order[rows] for each in pair)
    differs = ours != theirs
    if differs.any():
        raise ValueError(
            f"{reference.folder} has norms of order {float(ours[differs][0]):g}, and {other.folder} of order "
            f"{float(theirs[differs][0]):g}, which cannot be compared. Clip both runs with the same norm_type."
        )


def _no_names(reference: Run, other: Run) -> ValueError:
    ours, theirs = (listed([spoken(each.name) for each in run.gradients], 2) or "none" for run in (reference, other))
    return ValueError(
        f"The runs have no parameter's name in common: {reference.folder} has {ours}, and {other.folder} has {theirs}. "
        "Record the same model in both, and give a Clipper the module, since a list of parameters has no names."
    )


def _no_steps(reference: Run, other: Run, has_shared_steps: bool) -> ValueError:
    runs = f"{reference.folder} and {other.folder}"
    if has_shared_steps:
        return ValueError(
            f"No step that {runs} share is finite in either, so there is nothing to compare. "
            "Record more steps, or start the scaler with a lower init_scale."
        )
    return ValueError(f"The models that {runs} share have no step in common. Start both runs from the same step.")
