"""Sorting items into sets: by a key, or by the links between them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")


def grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    """The items that have the same key, in the order of their first ones."""
    found: dict[Hashable, list[_Item]] = {}
    for item in items:
        found.setdefault(key(item), []).append(item)
    return list(found.values())


def components(links: Sequence[Iterable[Hashable]]) -> list[int]:
    """For each item, the first of those that its links lead to, directly or through others."""
    parents = list(range(len(links)))
    firsts = dict[Hashable, int]()

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for index, own in enumerate(links):
        for link in own:
            one = root(index)
            other = root(firsts.setdefault(link, index))
            parents[max(one, other)] = min(one, other)
    return [root(index) for index in range(len(links))]
