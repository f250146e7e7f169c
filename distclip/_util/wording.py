"""These functions put numbers, lists, ranks and names into the texts that people read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence


def figure(value: float) -> str:
    """Write three digits, without an exponent where people would write none."""
    return f"{value:,.0f}" if 999.5 <= value < 1e7 else f"{value:.3g}"


def counted(count: int, noun: str) -> str:
    if count == 1:
        return f"{count:,} {noun}"
    ending = "es" if noun.endswith(("s", "ch")) else "s"
    return f"{count:,} {noun}{ending}"


def listed(names: Collection[str], most: int = 4) -> str:
    shown = list(names)[:most]
    if len(names) > most:
        shown.append(f"{len(names) - most:,} more")
    return f"{', '.join(shown[:-1])} and {shown[-1]}" if len(shown) > 1 else "".join(shown)


def rank_list(ranks: Collection[int]) -> str:
    ordered = sorted(ranks)
    if len(ordered) > 8:
        return f"{len(ordered):,} ranks [{', '.join(map(str, ordered[:4]))}, ..., {ordered[-1]}]"
    return f"rank {ordered[0]}" if len(ordered) == 1 else f"ranks {ordered}"


def spoken(name: str) -> str:
    """Write a parameter's label for a sentence. A bare tensor's label is only its number."""
    return f"parameter {name}" if name.isdigit() else printable(name)


def printable(text: str) -> str:
    """Escape the characters that a terminal would obey instead of showing."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def distinct_names(names: Sequence[str], qualified: Callable[[int], str]) -> list[str]:
    """Replace each name that occurs several times by what `qualified` gives for its index."""
    uses = Counter(names)
    return [qualified(index) if uses[name] > 1 else name for index, name in enumerate(names)]
