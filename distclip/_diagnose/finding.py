"""Checking mode, `audit` and `distclip report` describe each thing that is wrong as a `Finding`."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from distclip._util.wording import listed, rank_list


class Finding(NamedTuple):
    """A fault or a doubt.

    Attributes:
        what: With places for `{names}`, `{ranks}` and `{others}`, if it has any of those.
        hints: More cures, which do not set it apart from findings that are otherwise alike.
        kind: Its name in a report.
        may_be_allowed: Whether `report --allow` can accept it.
        about: Of those that have a kind and this in common, a report shows one.
    """

    what: str
    cures: tuple[str, ...] = ()
    names: Collection[str] = ()
    ranks: Collection[int] = ()
    others: Collection[int] = ()
    hints: tuple[str, ...] = ()
    kind: str = ""
    is_certain: bool = True
    may_be_allowed: bool = True
    about: str = ""

    def text(self, separator: str = " ") -> str:
        # A line or a parameter may have braces in its name, which `format` would trip over.
        what = self.what.replace("{ranks}", rank_list(self.ranks)).replace("{others}", rank_list(self.others))
        return separator.join([what.replace("{names}", listed(self.names)), *self.cures, *self.hints])


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """One for all that differ only in their parameters, ranks and hints."""
    alike: dict[tuple[str, tuple[str, ...]], list[Finding]] = {}
    for finding in findings:
        alike.setdefault((finding.what, finding.cures), []).append(finding)
    return [
        same[0]._replace(
            names=dict.fromkeys(name for each in same for name in each.names),
            ranks={rank for each in same for rank in each.ranks},
            others={rank for each in same for rank in each.others},
            hints=tuple(dict.fromkeys(hint for each in same for hint in each.hints)),
        )
        for same in alike.values()
    ]


def texts(findings: Iterable[Finding]) -> list[str]:
    """With a line for each cure."""
    return [finding.text("\n") for finding in merged(findings)]


def distinct(findings: Iterable[Finding]) -> list[Finding]:
    """A certain finding makes a doubt about the same thing needless."""
    kept: dict[tuple[str, str], Finding] = {}
    for finding in merged(sorted(findings, key=lambda finding: not finding.is_certain)):
        kept.setdefault((finding.kind, finding.about or finding.what), finding)
    return [*kept.values()]
