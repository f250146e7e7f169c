"""Put all ranks' pieces together into wholes, and sort the wholes into families. The topology has no say in either."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from distclip._diagnose.audit.statements import Record, Statement
from distclip._layout.fingerprints import Fingerprint, joined
from distclip._util.graphs import components

_Item = TypeVar("_Item")
_NEIGHBOURS = 16  # that a whole is compared with, in an order that puts copies side by side
_FEW = 4  # Below this many elements, tensors come within rounding of each other by chance.


class Whole:
    family: Family | None = None  # None: its gradient is zero

    def __init__(self, pieces: list[tuple[int, Record]]) -> None:
        self.pieces, (self.rank, self.record) = pieces, pieces[0]
        groups = {group for _, record in pieces for group in record.spread.shown}
        self.ranks = {self.rank}.union(*groups)
        self.weight = joined([record.weight for _, record in pieces])
        self.grad = joined([record.grad for _, record in pieces])
        self.numel = math.prod(self.record.shape)

    def is_like(self, other: Whole) -> bool:
        return self.weight.is_near(other.weight) and self.grad.is_near(other.grad)

    def has_bland_weights(self) -> bool:
        """Whether they are what many tensors start with."""
        return self.weight.is_constant(self.numel) if self.numel > 1 else self.weight.total in (0, 1)

    def is_bland(self) -> bool:
        """Whether a tensor that equals this one may well be another."""
        if self.numel == 1 and _is_round(self.weight) and _is_round(self.grad):
            return True
        return self.has_bland_weights() and self.grad.is_constant(self.numel)


@dataclass(eq=False)
class Family:
    wholes: list[Whole]
    is_doubtful: bool  # They agree, but that does not show them to be copies.

    @property
    def first(self) -> Whole:
        return self.wholes[0]


def wholes_of(statements: Sequence[Statement]) -> list[Whole]:
    """The ranks of a group list the tensors that it cuts in one order."""
    pieces: list[tuple[int, Record]] = []
    links: list[list[Hashable]] = []
    for statement in statements:
        seen = Counter[Hashable]()
        for record in statement.records:
            pieces.append((statement.rank, record))
            links.append([numbered(seen, (group, record.name, record.shape)) for group in record.spread.shown])
    return [Whole(found) for found in linked(pieces, links)]


def families_of(wholes: Sequence[Whole]) -> list[Family]:
    equal = _sorted_by([w for w in wholes if w.grad.square], lambda w: (w.record.shape, w.weight, w.grad))
    # Namesakes first: among all tensors of a shape, strangers could come between two copies.
    named = _merged(equal, lambda whole: (whole.record.shape, whole.record.name))
    return [family for alike in _merged(named, lambda whole: whole.record.shape) for family in _one_on_a_rank(alike)]


def numbered(seen: Counter[Hashable], key: Hashable) -> Hashable:
    seen[key] += 1
    return key, seen[key]


def linked(items: Sequence[_Item], links: Sequence[Iterable[Hashable]]) -> list[list[_Item]]:
    """Join the items that have a link in common."""
    firsts = components(links)
    return [[items[index] for index in found] for found in _sorted_by(range(len(items)), firsts.__getitem__)]


def _sorted_by(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    found: dict[Hashable, list[_Item]] = {}
    for item in items:
        found.setdefault(key(item), []).append(item)
    return list(found.values())


def _merged(sets: list[list[Whole]], key: Callable[[Whole], Hashable]) -> list[list[Whole]]:
    """Join the sets that have one key and differ only by rounding."""
    merged: list[list[Whole]] = []
    for candidates in _sorted_by(sets, lambda wholes: key(wholes[0])):
        kept: list[list[Whole]] = []
        for wholes in sorted(candidates, key=lambda found: (found[0].weight.direction(), found[0].grad.direction())):
            match = next((other for other in reversed(kept[-_NEIGHBOURS:]) if other[0].is_like(wholes[0])), None)
            if match is None:
                kept.append(wholes)
            else:
                match += wholes
        merged += kept
    return merged


def _one_on_a_rank(alike: list[Whole]) -> list[Family]:
    """Equal tensors on one rank are different tensors, unless one is given as a duplicate."""
    alike.sort(key=lambda whole: (whole.rank, whole.record.place))
    first = alike[0]
    by_chance = first.numel < _FEW and any((w.weight, w.grad) != (first.weight, first.grad) for w in alike)
    families: list[Family] = []
    taken = Counter[int]()
    for whole in alike:
        turn = 0
        if not whole.record.is_duplicate:
            turn = max(taken[rank] for rank in whole.ranks)
            for rank in whole.ranks:
                taken[rank] = turn + 1
        if turn == len(families):
            families.append(Family([], by_chance or first.is_bland()))
        whole.family = families[turn]
        families[turn].wholes.append(whole)
    return families


def _is_round(scalar: Fingerprint) -> bool:
    return (4 * abs(scalar.total)) % 1 == 0
