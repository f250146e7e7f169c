"""Where the statements of several ranks differ, in words."""

from __future__ import annotations

import math
from collections.abc import Iterable

from distclip._check.statements import Entry, Statement


def compare(statements: list[Statement]) -> Iterable[str]:
    first = statements[0]
    for other in statements[1:]:
        if other.call != first.call:
            yield f"Rank {first.rank} calls {first.call}, but rank {other.rank} calls {other.call}."
        else:
            yield from _compare_numbers(first, other)
        if other.kernels != first.kernels and other.kernels and first.kernels:
            yield (
                f"Rank {first.rank} uses the {first.kernels} kernels and rank {other.rank} the {other.kernels} ones, "
                "so their replicas may drift. Set DISTCLIP_KERNELS=foreach on all ranks."
            )
        if other.private_sizes != first.private_sizes:
            yield f"Ranks {first.rank} and {other.rank} declare different Splits without a dim."
    for scope in {scope for statement in statements for scope in statement.lists}:
        holders = {statement.rank: statement.lists[scope] for statement in statements if scope in statement.lists}
        yield from list(_compare_lists(holders)) or _compare_replicas(holders)


def _compare_numbers(first: Statement, other: Statement) -> Iterable[str]:
    cure = (
        "It must not depend on a stage's or an expert rank's own vectors."
        if first.call == "decide"
        else "Load the state on every rank, and call the Clipper on all of them."
    )
    for name in first.numbers.keys() & other.numbers.keys():
        one, two = first.numbers[name], other.numbers[name]
        if not (math.isclose(one, two, rel_tol=1e-4) or (math.isnan(one) and math.isnan(two))):
            yield f"The rule's {name} is {one:.6g} on rank {first.rank}, but {two:.6g} on rank {other.rank}. {cure}"


def _compare_lists(holders: dict[int, list[Entry]]) -> Iterable[str]:
    (first, expected), *others = holders.items()
    for rank, entries in others:
        for place in range(max(len(expected), len(entries))):
            one, other = (side[place] if place < len(side) else None for side in (expected, entries))
            if one is None or other is None or one.form != other.form:
                mine, theirs = (f"{entry.name} {entry.form}" if entry else "nothing" for entry in (one, other))
                yield f"Where rank {first} passes {mine}, rank {rank} passes {theirs}."
                break


def _compare_replicas(holders: dict[int, list[Entry]]) -> Iterable[str]:
    for entries in zip(*holders.values(), strict=True):
        firsts: dict[tuple[int, ...], tuple[int, tuple[float, ...]]] = {}
        for rank, entry in zip(holders, entries, strict=True):
            # An overflow on one rank is routine under loss scaling, and the call itself spreads the news.
            if entry.fingerprint is None or not math.isfinite(entry.fingerprint[0]):
                continue
            first, expected = firsts.setdefault(entry.piece, (rank, entry.fingerprint))
            allowed = entry.tolerance * max(expected[0], entry.fingerprint[0])
            if any(abs(one - other) > allowed for one, other in zip(expected, entry.fingerprint, strict=True)):
                yield (
                    f"The gradient of {entry.name} counts as replicated, but differs between rank {first} and rank "
                    f"{rank} (norms {expected[0]:.6g} and {entry.fingerprint[0]:.6g}). "
                    "Average it over those ranks, or declare it in a Split."
                )
