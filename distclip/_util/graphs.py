"""These functions sort items into sets, by a key or by the links between them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")


def grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    """Gather the items that have the same key. The sets come in the order of their first items."""
    found: dict[Hashable, list[_Item]] = {}
    for item in items:
        found.setdefault(key(item), []).append(item)
    return list(found.values())


def components(links: Sequence[Iterable[Hashable]]) -> list[int]:
    """Join the items that share a link, directly or through others. Return the first index of each item's set."""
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
