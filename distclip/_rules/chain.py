"""Rules one after another."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from distclip._engine.protocol import Decision, Needs, Stats
from distclip._reduce.exchange import any_of
from distclip._rules.combination import Combination, gathered, outcomes_of
from distclip._rules.consult import Verdict, consult
from distclip._rules.groups import Groups
from distclip._rules.norm import newest
from distclip._rules.rule import Rule, State, checked_rule, described, signature


def _checked_rules(name: str, rules: Iterable[Rule]) -> tuple[Rule, ...]:
    checked = tuple(checked_rule(rule, "Each argument of Chain") for rule in rules)
    if not checked:
        raise ValueError("A Chain needs a rule; to measure and clip nothing, use Norm(None).")
    if repeated := [name for name, count in Counter(_reported_groups(checked)).items() if count > 1]:
        raise ValueError(f"Two Groups in this Chain report as {repeated[0]!r}; give each group a name of its own.")
    return checked


def _reported_groups(rules: Sequence[Rule]) -> Iterable[str]:
    for rule in rules:
        if isinstance(rule, Chain):
            yield from _reported_groups(rule.rules)
        elif isinstance(rule, Groups):
            yield from rule._names()


class Chain(Combination):
    """Apply rules in order, each to the gradients as the earlier ones left them.

    Factors multiply, so rules that scale share one read, one write and one message. The rules after one that skips
    keep their state.

    Attributes:
        rules: The rules, whose settings a schedule may assign.
    """

    _checks: ClassVar = {"rules": _checked_rules}

    def __init__(self, *rules: Rule) -> None:
        self.rules = rules
        self._needs()

    def decide(self, stats: Stats, state: State) -> tuple[Decision, State]:
        view, parts = self._view(stats), self._dealt_out(state)
        verdicts: list[Verdict] = []
        for place, rule in enumerate(self.rules):
            if place:
                view._draft.catch_up(view._scope)
            skips = [outcome.skip for outcome in outcomes_of(verdicts) if outcome.skip is not None]
            verdict, learned = consult(rule, view._draft, view._scope, parts[place])
            parts[place] = _unless(any_of(skips), learned, parts[place]) if skips and learned else learned
            verdicts.append(verdict)
        return _in_sum(verdicts), gathered(parts)

    def _inner(self) -> Sequence[Rule]:
        return self.rules

    def _needs(self) -> Needs:
        return functools.reduce(Needs.joined, self._inner_needs(), Needs())

    def _settings(self) -> list[str]:
        return [described(rule) for rule in self.rules]

    def _signature(self) -> str:
        return f"Chain({', '.join(map(signature, self.rules))})"


def _unless(skipped: Tensor, learned: State, before: State) -> State:
    # Only a built-in rule's window can have changed its length.
    before = {
        key: old if old.shape == learned[key].shape else newest(old, len(learned[key])) for key, old in before.items()
    }
    return {key: torch.where(skipped, before[key], new) for key, new in learned.items()}


def _in_sum(verdicts: list[Verdict]) -> Verdict:
    uniform = all(verdict.uniform for verdict in verdicts)
    scales = [verdict.scale for verdict in verdicts if verdict.scale is not None]
    thresholds = [verdict.threshold for verdict in verdicts if verdict.threshold is not None]
    return Verdict(
        scale=functools.reduce(torch.mul, scales) if uniform and scales else None,
        threshold=functools.reduce(torch.minimum, thresholds) if thresholds else None,
        outcomes=outcomes_of(verdicts),
        uniform=uniform,
        groups={name: inner for verdict in verdicts for name, inner in verdict.groups.items()},
    )
