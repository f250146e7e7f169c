"""Fold many parameters' names into a few patterns, such as `layers.*.experts.*`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator

_FEW = 2  # So many names say more than a pattern.


def folded(names: Collection[str], others: Collection[str]) -> Iterator[str]:
    """Patterns that cover the `names` and none of the `others`. Each covers the most of those that are left."""
    if len(names) <= _FEW:
        yield from names
        return
    too_wide = {pattern for name in others for pattern in _patterns(name)}
    left = {name: [pattern for pattern in _patterns(name) if pattern not in too_wide] for name in names}
    while True:
        sizes = Counter(pattern for patterns in left.values() for pattern in patterns)
        if max(sizes.values(), default=0) < 2:
            break
        ((widest, _),) = sizes.most_common(1)
        yield widest
        left = {name: patterns for name, patterns in left.items() if widest not in patterns}
    yield from left


def _patterns(name: str) -> dict[str, None]:
    """Those that match the name, with the most literal first."""
    parts = name.split(".")
    patterns = []
    for starred in _with_stars(parts):
        patterns.append(".".join(starred))
        patterns += [".".join([*starred[:depth], "*"]) for depth in range(len(parts) - 1, 0, -1)]
    patterns += [".".join(["*", *parts[depth:]]) for depth in range(1, len(parts))]
    patterns = [pattern.removesuffix(".*") if pattern.endswith("*.*") else pattern for pattern in patterns]
    return dict.fromkeys(pattern for pattern in patterns if pattern.strip("*."))


def _with_stars(parts: list[str]) -> Iterator[list[str]]:
    """With none of the numbers replaced, with each one alone, and with all."""
    yield parts
    for position, part in enumerate(parts):
        if part.isdecimal():
            yield [*parts[:position], "*", *parts[position + 1 :]]
    yield ["*" if part.isdecimal() else part for part in parts]
