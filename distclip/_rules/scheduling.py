"""From a rule to its schedule."""

from __future__ import annotations

import functools

from distclip._engine.protocol import Effect, Partition, Scope, State, Stats
from distclip._engine.schedule import Action, Schedule, ScheduledRule, schedule
from distclip._rules.answers import checked_answer
from distclip._rules.rule import BuiltIn, Rule, is_ours, needs_of


def schedule_of(rule: Rule, shows_norms: bool = False) -> Schedule:
    """Settings may be assigned at any time, so each call makes its own. A history needs `shows_norms`."""
    needs = needs_of(rule)
    return schedule(
        stages_of(rule, "", None), needs._replace(norms=True, same_on_replicas=True) if shows_norms else needs
    )


def stages_of(rule: Rule, prefix: str, scope: Scope) -> list[list[ScheduledRule]]:
    """A combination has many, and any other rule is one stage."""
    name = type(rule).__name__
    partitions: tuple[Partition, ...] = () if scope is None else (scope.partition,)
    if not (isinstance(rule, BuiltIn) and is_ours(rule)):
        decide, partitions = functools.partial(checked_answer, rule), partitions + needs_of(rule).partitions
        return [[ScheduledRule(name, decide, Action.ANYTHING, rule.needs, partitions, prefix, scope)]]
    if (stages := rule._stages(prefix, scope)) is not None:
        return stages
    return [
        [ScheduledRule(name, functools.partial(_answer, rule), rule._action(), rule.needs, partitions, prefix, scope)]
    ]


def _answer(rule: BuiltIn, stats: Stats, state: State) -> tuple[Effect, State]:
    decision, learned = rule.decide(stats, state)
    return Effect.of(decision), learned
