"""From a rule to its schedule."""

from __future__ import annotations

import functools
import operator

import torch

from distclip._engine.protocol import Effect, Scope, State, Stats
from distclip._engine.schedule import Schedule, ScheduledRule, Stages, schedule
from distclip._rules.answers import checked_answer
from distclip._rules.combination import Combination, no_decide
from distclip._rules.rule import BuiltIn, Rule, is_ours, needs_of


class Scheduler:
    """Keeps a rule's schedule until a setting of the rule, or of one inside it, is assigned.

    Args:
        shows_norms: Whether each tensor's norm is wanted in any case, as for a history.
    """

    def __init__(self, rule: Rule, shows_norms: bool) -> None:
        self._rule = rule
        self._shows_norms = shows_norms
        self._settings: list[object] = []
        self._schedule: Schedule | None = None

    def schedule(self) -> Schedule:
        if torch.compiler.is_compiling():
            return self._new_schedule()
        settings = _settings(self._rule)
        is_same = len(settings) == len(self._settings) and all(map(operator.is_, settings, self._settings))
        if self._schedule is None or not is_same:
            self._schedule = self._new_schedule()
            self._settings = settings
        return self._schedule

    def _new_schedule(self) -> Schedule:
        needs = needs_of(self._rule)
        if self._shows_norms:
            needs = needs._replace(norms=True, same_on_replicas=True)
        return schedule(_stages(self._rule, prefix="", scope=None), needs)


def _settings(rule: Rule) -> list[object]:
    settings = [*vars(rule).values()]
    if not isinstance(rule, BuiltIn):
        return [*settings, rule.needs]
    for inner in rule._inner():
        settings += _settings(inner)
    return settings


def _stages(rule: Rule, prefix: str, scope: Scope) -> Stages:
    """A combination has many, and any other rule is one stage."""
    if isinstance(rule, Combination):
        if not is_ours(rule):
            raise no_decide(type(rule))
        inside = enumerate(zip(rule._inner(), rule._scopes(), strict=True))
        return rule._stages([_stages(inner, f"{prefix}{index}/", group or scope) for index, (inner, group) in inside])
    decide = functools.partial(_answer if is_ours(rule) else checked_answer, rule)
    return [[ScheduledRule(type(rule).__name__, decide, needs_of(rule), prefix, scope)]]


def _answer(rule: Rule, stats: Stats, state: State) -> tuple[Effect, State]:
    decision, learned = rule.decide(stats, state)
    return Effect.of(decision), learned
