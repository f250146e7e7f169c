"""Which tensors are copies of each other? Checking mode, `audit` and the record's reader all ask here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from distclip._layout.fingerprints import Fingerprints

_Item = TypeVar("_Item")
_NEIGHBOURS = 16  # sets that a tensor is compared with, which keeps the time linear


def sets_of_copies(
    items: Sequence[_Item],
    fingerprints_of: Callable[[_Item], Fingerprints | None],
    are_copies: Callable[[_Item, _Item], bool] | None = None,
) -> list[list[_Item]]:
    """By default, copies are those whose fingerprints differ only by rounding."""
    if len(items) == 1:  # As for every shard of a fully sharded model.
        return [[*items]]

    def match(one: _Item, other: _Item) -> bool:
        if are_copies is not None:
            return are_copies(one, other)
        ours = fingerprints_of(one)
        theirs = fingerprints_of(other)
        return ours is not None and theirs is not None and ours.is_near(theirs)

    sets: list[list[_Item]] = []
    by_bits: dict[Fingerprints | None, list[_Item]] = {}
    for item in sorted(items, key=lambda item: _direction(fingerprints_of(item))):
        bits = fingerprints_of(item)
        candidates = [by_bits.get(bits), *reversed(sets[-_NEIGHBOURS:])]
        found = next((copies for copies in candidates if copies and match(copies[0], item)), [])
        if not found:
            sets.append(found)
        found.append(item)
        by_bits[bits] = found
    return sets


def _direction(prints: Fingerprints | None) -> list[float]:
    """A key that sorts copies side by side."""
    return [each.projections[0] / each.norm if each.square else 0.0 for each in prints or ()]
