"""The true norm and the findings, from all ranks' statements."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from distclip._diagnose.audit import causes
from distclip._diagnose.audit.census import Family, families_of, wholes_of
from distclip._diagnose.audit.statements import Statement
from distclip._diagnose.audit.views import Declared, View, Views
from distclip._diagnose.finding import Finding, texts
from distclip._layout.fingerprints import Fingerprint, joined
from distclip._util.wording import listed, rank_list

_MOST_VIEWS = 16  # that are searched for causes. All ranks' norms are compared.
# A gradient that should be zero, as a key's bias has, is all rounding. This share of a tolerance of the norm covers it.
_NOISE = 0.01


class Verdict(NamedTuple):
    true_norm: float
    findings: list[str]
    remarks: list[str]


def verdict(statements: list[Statement]) -> Verdict:
    statements = sorted(statements, key=lambda statement: statement.rank)
    if silence := _without_evidence(statements):
        return silence
    wholes = wholes_of(statements)
    families, views = families_of(wholes), Views(statements, wholes)
    seen = [views.of(rank) for rank in views.distinct(families)[:_MOST_VIEWS]]
    recut = {family for view in seen for family in _cut_otherwise(view)}
    families = sorted((f for f in families if f not in recut), key=lambda f: (f.first.rank, f.first.record.place))

    scale = max(sum(found[0].whole.grad.square for found in view.counted.values()) for view in seen)
    faint = {f for f in families if f.first.grad.square <= (_NOISE * f.first.grad.tolerance) ** 2 * scale}
    squares = {family: 0.0 if family in faint else family.first.grad.square for family in families}
    trusted: dict[str, None] = {}
    for view in seen:
        for family, found in view.counted.items():
            if family.is_doubtful and len(found) > 1 and family in squares:
                squares[family] = max(squares[family], sum(sighting.whole.grad.square for sighting in found))
                trusted[family.first.record.label] = None
            elif family in faint and view is seen[0]:
                squares[family] = found[0].whole.grad.square
    square, clear = math.fsum(squares.values()), [family for family in families if family not in faint]

    faults = [*_repeats(statements), *_miscounts(views, seen, clear)]
    slack = 2e-5 * square + sum(_leeway(family, family in faint) for family in families)
    faults = faults or list(_wrong_norms(statements, square, slack))
    remarks = [_summary(statements, math.sqrt(square))]
    if trusted:
        remarks.append(f"The topology was trusted on {listed(trusted)}: equal on several ranks, but constant or tiny.")
    return Verdict(math.sqrt(square), texts(faults), remarks)


def _without_evidence(statements: Sequence[Statement]) -> Verdict | None:
    pieces = [(statement.rank, record) for statement in statements for record in statement.records]
    what = "No verdict: the gradients of {names} are not finite on {ranks}."
    cure = "Audit after a backward pass without NaN or inf; under a loss scale, after one that does not overflow."
    faults = [Finding(what, (cure,), [r.label], [rank]) for rank, r in pieces if not math.isfinite(r.grad.square)]
    square = sum(record.grad.square for _, record in pieces)
    if not square:
        what = "No verdict: there are no gradients on {ranks}, or only zeros."
        cure = "Audit after a backward pass and before zero_grad(), with the parameters of the wrapped model."
        faults = [Finding(what, (cure,), ranks=[statement.rank for statement in statements])]
    return Verdict(square, texts(faults), []) if faults else None


def _cut_otherwise(view: View) -> Iterator[Family]:
    """Duplicates whose counted copy is transposed, or sliced in another way. Only sums can show that."""
    strays = {sighting.tensor for family, sighting in view.duplicates.items() if family not in view.counted}
    counted: dict[int, list[tuple[Declared, tuple[Fingerprint, Fingerprint]]]] = {}
    for tensor in {sighting.tensor for found in view.counted.values() for sighting in found} if strays else ():
        counted.setdefault(_numel(tensor), []).append((tensor, _sums(tensor)))
    for stray in strays:
        shapes, sums = [whole.record.shape for whole in stray.wholes], _sums(stray)
        if any(
            all(map(Fingerprint.is_near, sums, theirs)) and shapes != [whole.record.shape for whole in tensor.wholes]
            for tensor, theirs in counted.get(_numel(stray), ())
        ):
            yield from (whole.family for whole in stray.wholes if whole.family and whole.family not in view.counted)


def _numel(tensor: Declared) -> int:
    return sum(whole.numel for whole in tensor.wholes)


def _sums(tensor: Declared) -> tuple[Fingerprint, Fingerprint]:
    """Fingerprints that ignore the order of the elements."""
    weight, grad = joined([whole.weight for whole in tensor.wholes]), joined([whole.grad for whole in tensor.wholes])
    return weight._replace(projections=(weight.total.real,)), grad._replace(projections=(grad.total.real,))


def _repeats(statements: Sequence[Statement]) -> Iterator[Finding]:
    what = "The parameters on {ranks} list {names} more than once, and the norm counts each entry, as torch's does."
    for statement in statements:
        for record in statement.records:
            if record.times_listed > 1 and record.grad.square:
                yield Finding(
                    what, ("List each parameter once, or pass the module.",), [record.label], [statement.rank]
                )


def _miscounts(views: Views, seen: Sequence[View], families: Sequence[Family]) -> Iterator[Finding]:
    is_explained = False
    for view in seen:
        again = [family for family in families if not family.is_doubtful and len(view.counted.get(family, ())) > 1]
        yield from causes.counted_again(view, again)
        # What one rank leaves out of another's, that one leaves out of the first's: one view tells it all.
        if not is_explained:
            missed = [f for f in families if f not in view.counted and f.first.record.spread.home not in view.outside]
            is_explained = bool(missed)
            yield from causes.left_out(views, view, missed)


def _leeway(family: Family, is_faint: bool) -> float:
    """How far the square of a rank's norm may be off, because of which copies it hears of."""
    squares = [whole.grad.square for whole in family.wholes]
    return sum(squares) if is_faint else (max(squares) - min(squares)) * (len(squares) if family.is_doubtful else 1)


def _wrong_norms(statements: Sequence[Statement], square: float, slack: float) -> Iterator[Finding]:
    what = "The norm on {ranks} is not the true one."
    cure = (
        "If a mesh leaves those ranks out, no group of the call brings them its part of the norm: "
        "declare Topology(pipeline=group), or a Split without a dim, over a group that joins them."
    )
    for statement in statements:
        is_bystander = statement.outside and not statement.records
        if statement.norm is not None and not is_bystander and not abs(statement.norm**2 - square) <= slack:
            yield Finding(what, (cure,), ranks=[statement.rank])


def _summary(statements: Sequence[Statement], true_norm: float) -> str:
    norms = sorted((statement.norm, statement.rank) for statement in statements if statement.norm is not None)
    if not norms:
        return f"The true norm is {true_norm:.6g}."
    (least, lowest), (most, highest) = norms[0], norms[-1]
    given = f"from {least:.6g} on rank {lowest} to {most:.6g} on rank {highest}"
    if f"{least:.6g}" == f"{most:.6g}":
        given = f"{least:.6g} on {rank_list([rank for _, rank in norms])}"
    return f"The true norm is {true_norm:.6g}; distclip gives {given}."
