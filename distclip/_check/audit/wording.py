"""Faults as a few lines each, however many parameters and ranks they concern."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from distclip._util.wording import listed, rank_list


class Fault(NamedTuple):
    what: str  # with places for {names}, {ranks} and {others}
    cures: tuple[str, ...]
    names: Collection[str] = ()
    ranks: Collection[int] = ()
    others: Collection[int] = ()
    hints: tuple[str, ...] = ()  # more cures, which do not set it apart from faults that are otherwise alike


def findings(faults: Iterable[Fault]) -> list[str]:
    """One for all the faults that have the same cures."""
    alike: dict[tuple[str, tuple[str, ...]], list[Fault]] = {}
    for fault in faults:
        alike.setdefault((fault.what, fault.cures), []).append(fault)
    found = []
    for (what, cures), same in alike.items():
        names = listed(dict.fromkeys(name for fault in same for name in fault.names))
        ranks = rank_list({rank for fault in same for rank in fault.ranks})
        others = rank_list({rank for fault in same for rank in fault.others})
        hints = dict.fromkeys(hint for fault in same for hint in fault.hints)
        found.append("\n".join([what.format(names=names, ranks=ranks, others=others), *cures, *hints]))
    return found
