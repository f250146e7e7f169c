"""A comparison in words."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Collection, Iterator, Sequence

from distclip._diagnose.compare.differences import ABOUT_PARTIAL, Change, Comparison, Difference, by_factor
from distclip._diagnose.compare.patterns import folded
from distclip._diagnose.compare.runs import Gradient, Run
from distclip._util.wording import counted, figure, listed, spoken

_SHOWN = 4  # patterns in a list
_NEAR = 0.01  # the share by which a factor may be off the number that explains it
_LARGEST_COUNT = 32  # Above this, any factor is near a whole number.

_SAME_INPUTS = "The runs need the same weights and the same global batches, with dropout off."
_UNEVEN = (
    "If they have those, the losses are weighted differently, as by a mean of means over padded microbatches, or "
    "the gradients are not reduced over a group."
)
_TOO_LARGE = (
    "Usually a sum stands in place of a mean: the loss is not divided by the number of accumulated passes, or the "
    "gradients are summed over a group of ranks and not divided by its size."
)
_TOO_SMALL = (
    "Usually something is divided once too often: the loss by the number of accumulated passes, or the gradients by "
    "the size of a group that they should be summed over."
)
_NOT_REDUCED = (
    "the gradients are not reduced over a group, so that each rank has only its own part, or the global batch "
    "has changed with the number of ranks."
)
_ODD_FACTOR = (
    "Check what each run divides its loss by, such as the count of tokens or of passes, and that these gradients are "
    f"summed over all ranks that use their parameters. {_SAME_INPUTS}"
)


def paragraphs(comparison: Comparison) -> Iterator[str]:
    if comparison.first_step is None:
        yield _about_agreement(comparison) + _about_not_compared(comparison)
    else:
        yield " ".join(_about_differences(comparison)) + _about_not_compared(comparison)
        yield from dict.fromkeys(_causes(comparison))
    notes = " ".join(_about_names(comparison))
    if notes:
        yield notes
    yield " ".join(_about_runs(comparison))


def _about_agreement(comparison: Comparison) -> str:
    gap = comparison.largest_gap
    within = f"{max(gap, 1e-4) * 100:.2g}%" if gap < 0.1 else f"{gap:.0%}"
    if not comparison.agreeing:
        return f"same: neither run has any gradient but zeros in {_steps(comparison.steps)}."
    return (
        f"same: the gradients' norms of {counted(comparison.agreeing, 'parameter')} agree within {within} in "
        f"{_steps(comparison.steps)}.{_about_noise(comparison)}"
    )


def _about_noise(comparison: Comparison) -> str:
    count = comparison.noise
    return f" {count:,} more {'is' if count == 1 else 'are'} zero or rounding noise in both runs." if count else ""


def _about_not_compared(comparison: Comparison) -> str:
    text = ""
    if comparison.not_compared:
        names = _names(comparison.not_compared, comparison)
        text += f" The runs have no finite step in common for {names}, so those gradients were not compared."
    if comparison.partial:
        text += f" Not compared: {_names(comparison.partial, comparison)}. {ABOUT_PARTIAL}"
    return text


def _differences(comparison: Comparison) -> list[Difference]:
    """A gradient that has no ratio leaves the JSON without factors. The text still gives those of the others."""
    changes = [change for difference in comparison.differences for change in difference.changes]
    without_ratio = [change for change in changes if not math.isfinite(change.ratio)]
    found = by_factor([change for change in changes if math.isfinite(change.ratio)])
    return [*found, Difference(None, without_ratio)]


def _about_differences(comparison: Comparison) -> Iterator[str]:
    claims = [claim for difference in _differences(comparison) for claim in _claims(difference, comparison)]
    yield f"differs: from step {comparison.first_step:,}, the {claims[0]}."
    yield from (f"The {claim}." for claim in claims[1:])
    count = comparison.agreeing
    if count:
        yield f"The other {f'{count:,} agree' if count > 1 else 'one agrees'}.{_about_noise(comparison)}"
    elif comparison.noise:
        yield _about_noise(comparison).strip()


def _claims(difference: Difference, comparison: Comparison) -> Iterator[str]:
    """Without a factor, the gradients that are missing or not finite are still told apart from the rest."""
    by_claim: dict[str, list[Change]] = {}
    for change in difference.changes:
        by_claim.setdefault(_what_happened(change, difference.factor), []).append(change)
    for claim, changes in by_claim.items():
        names = _names([change.gradient for change in changes], comparison)
        yield f"gradients of {names} {claim or _about_ratios(changes)}"


def _what_happened(change: Change, factor: float | None) -> str:
    """Empty if the gradient has a ratio of its own."""
    if not math.isfinite(change.reference):
        return "are not finite in the reference alone"
    if not math.isfinite(change.other):
        return "are not finite in the other run alone"
    if not change.reference:
        return "are zero or missing in the reference"
    if not change.other:
        return "are zero or missing in the other run"
    return "" if factor is None else f"are {_times(factor)} times the reference's"


def _about_ratios(changes: list[Change]) -> str:
    ratios = [change.ratio for change in changes]
    lowest = min(changes, key=lambda change: change.ratio)
    highest = max(changes, key=lambda change: change.ratio)
    return (
        f"differ by no common factor. Their norms are a median of {_times(statistics.median(ratios))} times the "
        f"reference's, from {_times(lowest.ratio)} in {spoken(lowest.gradient.label)} to {_times(highest.ratio)} in "
        f"{spoken(highest.gradient.label)}"
    )


def _times(factor: float) -> str:
    """A small tolerance finds factors that three digits would show as 1."""
    return f"{factor:.7g}" if abs(factor - 1) < 0.005 else figure(factor)


def _causes(comparison: Comparison) -> Iterator[str]:
    unmatched = {*comparison.matches.only_reference, *comparison.matches.only_other}
    differences = _differences(comparison)
    yield from _about_replicas(comparison)
    if comparison.steps[0] < (comparison.first_step or 0):
        yield (
            "The earlier steps agree, so the weights or the batches may have parted since. Check the optimizers, "
            "their schedules, the clipping, and the order of the data."
        )
    yield from _about_factors([each.factor for each in differences if each.factor], comparison)
    for factor, changes in differences:
        ratios = [change.ratio for change in changes if change.gradient not in unmatched]
        if any(map(math.isnan, ratios)):
            yield from _about_overflow(comparison)
        if factor is None and any(0 < ratio < math.inf for ratio in ratios):
            yield f"{_SAME_INPUTS} {_UNEVEN}"
        if any(ratio in (0, math.inf) for ratio in ratios):
            yield "A gradient is missing if its parameter is frozen or unused, or if it lies behind a detach()."


def _about_replicas(comparison: Comparison) -> Iterator[str]:
    row = comparison.reference.steps.tolist().index(comparison.first_step)
    differing = {change.gradient for difference in comparison.differences for change in difference.changes}
    pairs = [pair for pair in comparison.matches.pairs if pair.reference in differing]
    for side, role in enumerate(_roles(comparison)):
        apart = [pair.reference for pair in pairs if _replicas_disagree(pair[side], row, comparison.tolerance)]
        if apart:
            yield (
                f"In {role}, the replicas of {_names([*dict.fromkeys(apart)], comparison)} disagree, and the one that "
                "is farthest off counts. They are not reduced over the ranks, or some ranks change them afterwards."
            )


def _replicas_disagree(gradient: Gradient, row: int, tolerance: float) -> bool:
    lowest, highest = gradient.extremes[row].tolist()
    return bool(highest > lowest * (1 + tolerance))


def _about_factors(factors: list[float], comparison: Comparison) -> list[str]:
    """Factors that have one cause share a paragraph."""
    by_cause: dict[str, list[str]] = {}
    for factor in factors:
        observations, cause = _cause_of(factor, comparison.reference.world, comparison.other.world)
        by_cause.setdefault(cause, []).extend(observations)
    return [" ".join([*observations, cause]) for cause, observations in by_cause.items()]


def _about_overflow(comparison: Comparison) -> Iterator[str]:
    for role, run in _roles(comparison).items():
        sources = {each.source for each in run.gradients}
        if any(source.overflowed[run.steps == comparison.first_step].any() for source in sources):
            yield (
                f"That step overflowed under the loss scaler of {role}, which skips it, so the weights part "
                "there. That may be routine; start the scaler with a lower init_scale, and record again."
            )


def _cause_of(factor: float, our_ranks: int, their_ranks: int) -> tuple[list[str], str]:
    """What is special about the factor, and what usually causes that."""
    usual = _TOO_LARGE if factor > 1 else _TOO_SMALL
    size = max(factor, 1 / factor)
    ratio = max(our_ranks / their_ranks, their_ranks / our_ranks)
    ranks = f"the ratio of the runs' ranks, {their_ranks:,} to {our_ranks:,}"
    inverse = "the inverse of " if (factor > 1) != (their_ranks > our_ranks) else ""
    if ratio > 1 and _is_near(size, ratio):
        return [f"{_times(factor)} is {inverse}{ranks}."], usual
    if ratio > 1 and _is_near(size, math.sqrt(ratio)):
        root = f"{_times(factor)} is {inverse}the root of {ranks}."
        if _is_count(size):  # A group of 2 within 4 ranks is far more common than a root that happens to be whole.
            return [root, "It may also be the size of a group."], f"{usual} Otherwise {_NOT_REDUCED}"
        return [root], f"Usually {_NOT_REDUCED}"
    if not _is_count(size):
        return [], _ODD_FACTOR
    if factor > _LARGEST_COUNT and _is_near(factor, 2 ** round(math.log2(factor))):
        return [f"{_times(factor)} is a power of two, which may be a loss scale that was never divided out."], usual
    return [f"{_times(factor)} is {'a whole number' if factor > 1 else f'1/{round(size):,}'}."], usual


def _is_near(value: float, wanted: float) -> bool:
    return math.isclose(value, wanted, rel_tol=_NEAR)


def _is_count(size: float) -> bool:
    """Whether this may be a number of passes or of ranks."""
    if size > _LARGEST_COUNT:
        return abs(size - round(size)) < 0.05 or _is_near(size, 2 ** round(math.log2(size)))
    return round(size) > 1 and _is_near(size, round(size))


def _about_names(comparison: Comparison) -> Iterator[str]:
    matches = comparison.matches
    for role, unmatched in zip(_roles(comparison), (matches.only_reference, matches.only_other), strict=True):
        if unmatched:
            yield f"Only {role} has {_names(unmatched, comparison)}."
    if matches.only_other and comparison.other.world > 1:
        yield "If weights are tied across stages, sum the copies' gradients before clipping."
    if matches.repeated:
        others = {each.name for each in comparison.reference.gradients}.difference(matches.repeated)
        names = _as_patterns(matches.repeated, others, len(matches.repeated))
        yield f"One run has {names} on more ranks than the other, so those were taken for slices or copies."
    if matches.only_reference and (matches.only_other or matches.repeated):
        yield "Parameters are matched by name, so each stage or rank should keep the whole model's names."
    renamed = [pair for pair in matches.pairs if pair.reference.name != pair.other.name]
    if renamed:
        one, two = renamed[0]
        yield (
            f"The runs number {counted(len(renamed), 'parameter')} differently, so those were matched by their order "
            f"and norms: the reference's {spoken(one.label)} is the other run's {spoken(two.label)}."
        )
    if matches.copies:
        names = listed([spoken(each.label) for each in matches.copies])
        yield f"Another rank has the norms of {names} under another name, as with tied weights, so they count once."


def _about_runs(comparison: Comparison) -> Iterator[str]:
    yield f"Compared {_steps(comparison.steps)}, to a tolerance of {comparison.tolerance * 100:g}%."
    if comparison.passed_over:
        yield f"Passed over {_steps(comparison.passed_over)}, where both runs overflowed or were not finite."
    yield f"The reference is {_run(comparison.reference)}, and the other run is {_run(comparison.other)}."


def _roles(comparison: Comparison) -> dict[str, Run]:
    return {"the reference": comparison.reference, "the other run": comparison.other}


def _run(run: Run) -> str:
    began = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(run.launch.files[0].time))
    return f"'{run.folder}' ({counted(run.world, 'rank')}, launched {began})"


def _steps(steps: Sequence[int]) -> str:
    known = set(steps)
    firsts = [step for step in steps if step - 1 not in known]
    lasts = [step for step in steps if step + 1 not in known]
    spans = [f"{a:,}" if a == b else f"{a:,} to {b:,}" for a, b in zip(firsts, lasts, strict=True)]
    if len(spans) > _SHOWN:
        return f"{len(steps):,} steps from {steps[0]:,} to {steps[-1]:,}"
    return f"{'step' if len(steps) == 1 else 'steps'} {listed(spans, _SHOWN)}"


def _names(gradients: list[Gradient], comparison: Comparison) -> str:
    matches = comparison.matches
    everything = [*(pair.reference for pair in matches.pairs), *matches.only_reference, *matches.only_other]
    chosen = set(gradients)
    others = [each for each in everything if each not in chosen]
    if not others and len(gradients) > 2:
        return f"all {len(gradients):,} parameters"
    source = gradients[0].source
    is_whole_model = chosen == {each for each in everything if each.source is source}
    if is_whole_model and len(gradients) > 2 and gradients[0].label != gradients[0].reported:
        return f"all {len(gradients):,} parameters of model {source.number + 1}"
    # A name needs its rank or its model only where a namesake is not among the chosen.
    shared = {each.name for each in others}
    names = dict.fromkeys(each.label if each.name in shared else each.name for each in gradients)
    return _as_patterns(names, {name for each in others for name in (each.name, each.label)}, len(gradients))


def _as_patterns(names: Collection[str], others: Collection[str], count: int) -> str:
    patterns = [*itertools.islice(folded(names, others), _SHOWN + 1)]
    shown = [spoken(pattern) for pattern in patterns[:_SHOWN]]
    if len(patterns) > _SHOWN:
        shown.append("others")
    total = "" if len(patterns) == count <= _SHOWN else f" ({counted(count, 'parameter')})"
    return f"{listed(shown, len(shown))}{total}"
