"""Connected components, by union-find."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence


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
