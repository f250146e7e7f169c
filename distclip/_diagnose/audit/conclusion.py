"""The judging rank works out the true norm and the findings here, from all ranks' shards."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from distclip._diagnose.audit import causes
from distclip._diagnose.audit.declared_norms import DeclaredLayout, DeclaredNorm, DeclaredTensor
from distclip._diagnose.audit.full_tensors import ReplicaSet, full_tensors_of, replica_sets_of
from distclip._diagnose.audit.local_audit import RankShards
from distclip._diagnose.finding import Finding, texts
from distclip._layout.fingerprints import Fingerprint, joined
from distclip._util.wording import listed, rank_list

_MOST_NORMS = 16  # Only this many norms are searched for causes, but all ranks' norms are compared.
# A gradient that should be zero, as a key's bias has, is all rounding. This share of a tolerance of the norm covers it.
_NOISE = 0.01


class Conclusion(NamedTuple):
    true_norm: float
    findings: list[str]
    remarks: list[str]


def conclude(all_ranks: list[RankShards]) -> Conclusion:
    all_ranks = sorted(all_ranks, key=lambda held: held.rank)
    without_evidence = _without_evidence(all_ranks)
    if without_evidence is not None:
        return without_evidence
    full_tensors = full_tensors_of(all_ranks)
    replica_sets = replica_sets_of(full_tensors)
    layout = DeclaredLayout(all_ranks, full_tensors)
    norms = [layout.norm_of(rank) for rank in layout.ranks_with_distinct_norms(replica_sets)[:_MOST_NORMS]]
    resharded = {replica_set for norm in norms for replica_set in _resharded_duplicates(norm)}
    replica_sets = [each for each in replica_sets if each not in resharded]
    replica_sets.sort(key=lambda each: (each.first.rank, each.first.shard.position))

    negligible = _negligible(replica_sets, norms)
    square, trusted = _true_square(replica_sets, negligible, norms)
    significant = [each for each in replica_sets if each not in negligible]
    findings = [*_repeats(all_ranks), *_miscounts(layout, norms, significant)]
    if not findings:
        slack = 2e-5 * square + sum(_allowed_error(each, each in negligible) for each in replica_sets)
        findings += _wrong_norms(all_ranks, square, slack)
    remarks = [_summary(all_ranks, math.sqrt(square))]
    if trusted:
        remarks.append(f"The topology was trusted on {listed(trusted)}: equal on several ranks, but constant or tiny.")
    return Conclusion(math.sqrt(square), texts(findings), remarks)


def _negligible(replica_sets: Sequence[ReplicaSet], norms: Sequence[DeclaredNorm]) -> set[ReplicaSet]:
    """The replica sets whose gradients are so small that they may be all rounding."""
    largest = max(sum(terms[0].full.grad.square for terms in norm.counted.values()) for norm in norms)
    grads = {each: each.first.grad for each in replica_sets}
    return {each for each, grad in grads.items() if grad.square <= (_NOISE * grad.tolerance) ** 2 * largest}


def _true_square(
    replica_sets: Sequence[ReplicaSet], negligible: set[ReplicaSet], norms: Sequence[DeclaredNorm]
) -> tuple[float, list[str]]:
    """The square of the true norm, and the tensors whose values left it to the topology how often they count."""
    squares = {each: 0.0 if each in negligible else each.first.grad.square for each in replica_sets}
    trusted: dict[str, None] = {}
    for norm in norms:
        for replica_set, terms in norm.counted.items():
            if replica_set.is_doubtful and len(terms) > 1 and replica_set in squares:
                squares[replica_set] = max(squares[replica_set], sum(term.full.grad.square for term in terms))
                trusted[replica_set.first.shard.label] = None
            elif replica_set in negligible and norm is norms[0]:
                squares[replica_set] = terms[0].full.grad.square
    return math.fsum(squares.values()), [*trusted]


def _without_evidence(all_ranks: Sequence[RankShards]) -> Conclusion | None:
    shards = [(held.rank, shard) for held in all_ranks for shard in held.shards]
    what = "No verdict: the gradients of {names} are not finite on {ranks}."
    cure = "Audit after a backward pass without NaN or inf; under a loss scale, after one that does not overflow."
    findings = [
        Finding(what, (cure,), names=[shard.label], ranks=[rank])
        for rank, shard in shards
        if not math.isfinite(shard.grad.square)
    ]
    square = sum(shard.grad.square for _, shard in shards)
    if not square:
        what = "No verdict: there are no gradients on {ranks}, or only zeros."
        cure = "Audit after a backward pass and before zero_grad(), with the parameters of the wrapped model."
        findings = [Finding(what, (cure,), ranks=[held.rank for held in all_ranks])]
    return Conclusion(square, texts(findings), []) if findings else None


def _resharded_duplicates(norm: DeclaredNorm) -> Iterator[ReplicaSet]:
    """Duplicates whose counted copy is transposed, or sliced in another way. Only sums can show that."""
    unmatched = {term.tensor for replica_set, term in norm.duplicates.items() if replica_set not in norm.counted}
    if not unmatched:
        return
    counted: dict[int, list[tuple[DeclaredTensor, tuple[Fingerprint, Fingerprint]]]] = {}
    for tensor in {term.tensor for terms in norm.counted.values() for term in terms}:
        counted.setdefault(_numel(tensor), []).append((tensor, _sums(tensor)))
    for duplicate in unmatched:
        shapes = [full.shard.shape for full in duplicate.full_tensors]
        sums = _sums(duplicate)
        if any(
            all(map(Fingerprint.is_near, sums, theirs)) and shapes != [full.shard.shape for full in tensor.full_tensors]
            for tensor, theirs in counted.get(_numel(duplicate), ())
        ):
            for full in duplicate.full_tensors:
                if full.replica_set and full.replica_set not in norm.counted:
                    yield full.replica_set


def _numel(tensor: DeclaredTensor) -> int:
    return sum(full.numel for full in tensor.full_tensors)


def _sums(tensor: DeclaredTensor) -> tuple[Fingerprint, Fingerprint]:
    """Fingerprints that ignore the order of the elements."""
    weight = joined([full.weight for full in tensor.full_tensors])
    grad = joined([full.grad for full in tensor.full_tensors])
    return weight._replace(projections=(weight.total.real,)), grad._replace(projections=(grad.total.real,))


def _repeats(all_ranks: Sequence[RankShards]) -> Iterator[Finding]:
    what = "The parameters on {ranks} list {names} more than once, and the norm counts each entry, as torch's does."
    for held in all_ranks:
        for shard in held.shards:
            if shard.times_listed > 1 and shard.grad.square:
                yield Finding(what, ("List each parameter once, or pass the module.",), [shard.label], [held.rank])


def _miscounts(
    layout: DeclaredLayout, norms: Sequence[DeclaredNorm], replica_sets: Sequence[ReplicaSet]
) -> Iterator[Finding]:
    is_explained = False
    for norm in norms:
        again = [each for each in replica_sets if not each.is_doubtful and len(norm.counted.get(each, ())) > 1]
        yield from causes.counted_again(norm, again)
        # What one rank leaves out of another's, that one leaves out of the first's: one norm tells it all.
        if not is_explained:
            uncounted = [each for each in replica_sets if each not in norm.counted]
            missed = [each for each in uncounted if each.first.shard.groups.home not in norm.outside]
            is_explained = bool(missed)
            yield from causes.left_out(layout, norm, missed)


def _allowed_error(replica_set: ReplicaSet, is_negligible: bool) -> float:
    """How far the square of a rank's norm may be off, because of which copies it hears of."""
    squares = [full.grad.square for full in replica_set.full_tensors]
    if is_negligible:
        return sum(squares)
    copies_counted = len(squares) if replica_set.is_doubtful else 1
    return (max(squares) - min(squares)) * copies_counted


def _wrong_norms(all_ranks: Sequence[RankShards], square: float, slack: float) -> Iterator[Finding]:
    what = "The norm on {ranks} is not the true one."
    cure = (
        "If a mesh leaves those ranks out, no group of the call brings them its part of the norm: "
        "declare Topology(pipeline=group), or a Split without a dim, over a group that joins them."
    )
    for held in all_ranks:
        holds_nothing = held.outside and not held.shards
        if held.norm is not None and not holds_nothing and not abs(held.norm**2 - square) <= slack:
            yield Finding(what, (cure,), ranks=[held.rank])


def _summary(all_ranks: Sequence[RankShards], true_norm: float) -> str:
    norms = sorted((held.norm, held.rank) for held in all_ranks if held.norm is not None)
    if not norms:
        return f"The true norm is {true_norm:.6g}."
    least, lowest = norms[0]
    most, highest = norms[-1]
    given = f"from {least:.6g} on rank {lowest} to {most:.6g} on rank {highest}"
    if f"{least:.6g}" == f"{most:.6g}":
        given = f"{least:.6g} on {rank_list([rank for _, rank in norms])}"
    return f"The true norm is {true_norm:.6g}; distclip gives {given}."
