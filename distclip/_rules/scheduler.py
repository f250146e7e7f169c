"""A `Scheduler` turns a rule into the schedule that the engine runs.

In a schedule each rule is a function that returns an `Effect`. For a user's rule, that function checks the answer.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from distclip._engine.pending import MeasuredStats
from distclip._engine.protocol import Decision, Effect, Scope, State, Stats
from distclip._engine.schedule import Schedule, ScheduledRule, Stages, schedule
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
    """List the values of all settings. They are compared by identity, since some hold tensors."""
    settings = [*vars(rule).values()]
    if not isinstance(rule, BuiltIn):
        return [*settings, rule.needs]
    for inner in rule._inner():
        settings += _settings(inner)
    return settings


def _stages(rule: Rule, prefix: str, scope: Scope) -> Stages:
    """List a rule's stages. A combination may have many, and any other rule is one."""
    if isinstance(rule, Combination):
        if not is_ours(rule):
            raise no_decide(type(rule))
        of_each = []
        for index, (inner, group) in enumerate(zip(rule._inner(), rule._scopes(), strict=True)):
            of_each.append(_stages(inner, f"{prefix}{index}/", group or scope))
        return rule._stages(of_each)
    decide = functools.partial(_answer if is_ours(rule) else _checked_answer, rule)
    return [[ScheduledRule(type(rule).__name__, decide, needs_of(rule), prefix, scope)]]


def _answer(rule: Rule, stats: Stats, state: State) -> tuple[Effect, State]:
    decision, learned = rule.decide(stats, state)
    return Effect.of(decision), learned


def _checked_answer(rule: Rule, stats: Stats, state: State) -> tuple[Effect, State]:
    """Ask a user's rule, and raise unless its answer follows the protocol."""
    assert isinstance(stats, MeasuredStats)
    # It gets copies, since `state["count"] += 1` is natural to write and must not outlive a step that is dropped.
    norm = stats.total_norm
    stats.total_norm = norm.clone()
    answer = rule.decide(stats, {key: value.clone() for key, value in state.items()})
    name = type(rule).__name__
    if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[0], Decision)):
        raise TypeError(f"{name}.decide returned {_kind(answer)}; return a pair, as in `return Decision(...), state`.")
    effect = Effect.of(answer[0])
    learned = _checked_state(name, answer[1], state)
    if effect.bound is not None or effect.by_unit:  # It has handed on a built-in rule's answer.
        skip = _checked_decision(name, Decision(skip=effect.skip), stats).skip
        return replace(effect, skip=skip), learned
    checked = _without_nonfinite_factors(_checked_decision(name, effect, stats), norm, stats)
    return replace(checked, exclude=effect.exclude), learned


def _checked_decision(name: str, decision: Decision, stats: MeasuredStats) -> Effect:
    fields = {}
    for key in ("scale", "skip", "threshold"):
        value = getattr(decision, key)
        if value is not None:
            fields[key] = _tensor(f"{name}.decide returned a {key}", value, stats.total_norm.device)
    for key, value in fields.items():
        if value.ndim and (key != "scale" or value.shape != stats.numels.shape):
            vector = ""
            if key == "scale":
                vector = f", or a vector like stats.numels, which has {len(stats.numels)} entries"
            raise ValueError(f"{name}.decide returned a {key} of shape {tuple(value.shape)}; make it 0-dim{vector}.")
        if (value.dtype == torch.bool) != (key == "skip"):
            cure = "a comparison, which gives a bool" if key == "skip" else "a number"
            raise TypeError(f"{name}.decide returned a {key} of dtype {value.dtype}; return {cure}.")
    copies = {
        key: value.to(value.dtype if key == "skip" else torch.float64, copy=True) for key, value in fields.items()
    }
    return Effect(copies.get("scale"), copies.get("skip"), copies.get("threshold"))


def _without_nonfinite_factors(decision: Effect, norm: Tensor, stats: MeasuredStats) -> Effect:
    """A zero gradient gets 1, which mends a division by its norm. Any other such factor skips the step."""
    if decision.scale is None:
        return decision
    broken = ~(decision.scale.abs() < math.inf)
    zero = norm == 0
    if decision.scale.ndim and "norms" in stats._rule.needs.vectors:
        zero = stats._unedited("norms") == 0
    skip = (broken & ~zero).any()
    return replace(
        decision,
        scale=decision.scale.masked_fill(broken | zero, 1),
        skip=skip if decision.skip is None else skip | decision.skip,
    )


def _checked_state(name: str, learned: Any, state: State) -> State:
    if not isinstance(learned, Mapping):
        raise TypeError(f"{name}.decide returned {_kind(learned)} as its state; return the dict that it was given.")
    if learned.keys() != state.keys():
        raise ValueError(
            f"{name}.decide was given state with the keys {list(state)} and returned {list(learned)}. Return every "
            "key, and declare new ones in initial_state or initial_tensor_state."
        )
    checked = {}
    for key, old in state.items():
        what = f"{name}.decide returned the state {key!r}"
        new = _tensor(what, learned[key], old.device)
        if new.shape != old.shape:
            raise ValueError(
                f"{what} with shape {tuple(new.shape)}, where it had {tuple(old.shape)}. Keep its shape; state with an "
                "entry for each parameter belongs in initial_tensor_state."
            )
        if _breadth(new) > _breadth(old):
            raise TypeError(f"{what} as {new.dtype}, which {old.dtype} cannot hold; start it as a float.")
        checked[key] = new.to(old.dtype)
    return checked


def _breadth(tensor: Tensor) -> int:
    """Rank a dtype in the order behind `torch.can_cast`, which the compiler cannot trace."""
    if tensor.is_complex():
        return 3
    if tensor.is_floating_point():
        return 2
    return 0 if tensor.dtype == torch.bool else 1


def _tensor(what: str, value: Any, device: torch.device) -> Tensor:
    if isinstance(value, Tensor) and not value.is_complex():
        return value.detach().to(device)
    if not isinstance(value, Real):
        raise TypeError(f"{what} that is {_kind(value)}; return a real tensor or a number.")
    if isinstance(value, int):
        return torch.full((), value, dtype=torch.bool if isinstance(value, bool) else torch.int64, device=device)
    return torch.full((), float(value), dtype=torch.float64, device=device)


def _kind(value: Any) -> str:
    return "None" if value is None else f"a {type(value).__name__}"
