"""Before an audit sends a clipping call's messages, this file checks that every rank would send the same ones."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from distclip._diagnose.audit.local_audit import PlannedMessages, Ranks
from distclip._diagnose.finding import Finding, texts


class Refusal(NamedTuple):
    kind: type[Exception]
    text: str

    @classmethod
    def of(cls, error: Exception) -> Refusal:
        """The error itself might not survive pickling."""
        kinds = [kind for kind in (TypeError, ValueError) if isinstance(error, kind)]
        return cls(kinds[0] if kinds else RuntimeError, str(error))


class Mismatches(NamedTuple):
    """The findings against each kind of message."""

    norm: list[str]
    gradients: list[str]


def agreement(answers: Sequence[tuple[int, PlannedMessages | Refusal]]) -> Mismatches:
    """Raise if any rank has refused its arguments."""
    planned = {}
    for rank, answer in answers:
        if isinstance(answer, Refusal):
            raise answer.kind(f"The audit cannot run, because of rank {rank}: {answer.text}")
        planned[rank] = answer
    norm = Finding(
        "A clipping call would hang or mix up its messages: those of {ranks} do not match those of {others}.",
        ("Give all ranks of a group the same pipeline and Splits, empty ones too, and the same sharded parameters.",),
    )
    gradients = Finding(
        "A clipping call would hang: {ranks} and {others} differ in the gradients that must be redistributed.",
        ("Give such a gradient, a Partial one for example, to every rank of its mesh, and pass all those ranks.",),
    )
    return Mismatches(
        texts(_mismatches({rank: messages.norm for rank, messages in planned.items()}, norm)),
        texts(_mismatches({rank: messages.gradients for rank, messages in planned.items()}, gradients)),
    )


def _mismatches(messages: Mapping[int, Mapping[Ranks, object]], finding: Finding) -> Iterator[Finding]:
    firsts: dict[Ranks, int] = {}
    for rank, groups in messages.items():
        for group in groups:
            firsts.setdefault(group, rank)
    for group, first in firsts.items():
        odd = [rank for rank in group if messages.get(rank, {}).get(group) != messages[first][group]]
        if odd:
            yield finding._replace(ranks=odd, others=[first])
