"""A `RuleOutcome` is what came of one rule in one call. The outcomes give the report's numbers and the next state."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from distclip._engine.protocol import Effect, Scope, State, newest
from distclip._engine.schedule import ScheduledRule, Stage
from distclip._reduce.exchange import any_of


@dataclass
class RuleOutcome:
    """`skip` and `clipped` are this rank's own until the ranks have agreed on them."""

    rule: ScheduledRule
    norm: Tensor  # The rule saw this norm, which shows the effects of the earlier rules.
    effect: Effect
    skip: Tensor | None
    clipped: Tensor | None
    state_before: State
    state_after: State


def scale_and_threshold(outcomes: Sequence[RuleOutcome], scope: Scope) -> tuple[Tensor | None, Tensor | None]:
    """Return the one factor that these rules give all gradients of a scope, and their least threshold on its norm."""
    effects = [outcome.effect for outcome in outcomes if (outcome.rule.scope is None) == (scope is None)]
    scales = [effect.scale for effect in effects if effect.scale is not None]
    thresholds = [effect.threshold for effect in effects if effect.threshold is not None]
    is_uniform = len(effects) == len(outcomes) and all(effect.bound is None for effect in effects)
    has_one_factor = is_uniform and scales and not any(scale.ndim for scale in scales)
    scale = functools.reduce(torch.mul, scales) if has_one_factor else None
    threshold = functools.reduce(torch.minimum, thresholds) if thresholds else None
    return scale, threshold


def state_by_prefix(state: State, rules: list[ScheduledRule]) -> dict[str, State]:
    """Split the state into each rule's own, and take the rule's prefix off its keys."""
    parts: dict[str, State] = {rule.prefix: {} for rule in rules}
    for key, value in state.items():
        end = 0
        while key[:end] not in parts:  # A user's own keys may hold slashes too.
            end = key.index("/", end) + 1
        parts[key[:end]][key[end:]] = value
    return parts


def next_state(stages: list[Stage], outcomes: list[RuleOutcome]) -> State:
    """Join what the rules have learned. The rules after one that skips keep their old state."""
    state: State = {}
    for stage in stages:
        learners = [outcomes[index] for index in stage.rules if outcomes[index].state_after]
        if not learners:
            continue
        for_all, by_group = _skips_before(stage, outcomes)
        for outcome in learners:
            scope = outcome.rule.scope
            skips = for_all if scope is None else for_all + by_group.get(scope.position, [])
            skip = any_of(skips) if skips else None
            for key, new in outcome.state_after.items():
                if skip is not None:
                    new = _unless(skip, new, outcome.state_before[key])
                state[outcome.rule.prefix + key] = new
    return state


def _skips_before(stage: Stage, outcomes: list[RuleOutcome]) -> tuple[list[Tensor], dict[int, list[Tensor]]]:
    """Return the earlier skips that concern all of the stage's rules, and by group those of the stage's `Groups`."""
    for_all: list[Tensor] = []
    by_group: dict[int, list[Tensor]] = {}
    here = outcomes[stage.rules.start].rule.scope
    for outcome in outcomes[: stage.rules.start]:
        scope = outcome.rule.scope
        if outcome.skip is None:
            continue
        if scope is not None and here is not None and scope.partition is here.partition:
            by_group.setdefault(scope.position, []).append(outcome.skip)
        else:
            for_all.append(outcome.skip)
    return for_all, by_group


def _unless(skip: Tensor, new: Tensor, old: Tensor) -> Tensor:
    if old.shape != new.shape:  # Only a built-in rule's window can have changed its length.
        old = newest(old, len(new))
    return torch.where(skip, old, new)
