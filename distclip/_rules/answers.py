"""Ask a user's rule, and check its answer."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from distclip._engine.pending import MeasuredStats
from distclip._engine.protocol import Decision, Effect, State, Stats
from distclip._rules.rule import Rule


def checked_answer(rule: Rule, stats: Stats, state: State) -> tuple[Effect, State]:
    assert isinstance(stats, MeasuredStats)
    # Copies, since `state["count"] += 1` is natural to write and must not outlive a step that is dropped.
    norm = stats.total_norm
    stats.total_norm = norm.clone()
    answer = rule.decide(stats, {key: value.clone() for key, value in state.items()})
    name = type(rule).__name__
    if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[0], Decision)):
        raise TypeError(f"{name}.decide returned {_kind(answer)}; return a pair, as in `return Decision(...), state`.")
    effect = Effect.of(answer[0])
    learned = _checked_state(name, answer[1], state)
    if effect.bound is not None or effect.by_unit:  # It has handed on a built-in rule's answer.
        return replace(effect, skip=_checked_decision(name, Decision(skip=effect.skip), stats).skip), learned
    checked = _without_nonfinite_factors(_checked_decision(name, effect, stats), norm, stats)
    return replace(checked, exclude=effect.exclude), learned


def _checked_decision(name: str, decision: Decision, stats: MeasuredStats) -> Effect:
    fields = {
        key: _tensor(f"{name}.decide returned a {key}", value, stats.total_norm.device)
        for key in ("scale", "skip", "threshold")
        if (value := getattr(decision, key)) is not None
    }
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
        checked[key] = new = _tensor(what, learned[key], old.device)
        if new.shape != old.shape:
            raise ValueError(
                f"{what} with shape {tuple(new.shape)}, where it had {tuple(old.shape)}. Keep its shape; state with an "
                "entry for each parameter belongs in initial_tensor_state."
            )
        if _breadth(new) > _breadth(old):
            raise TypeError(f"{what} as {new.dtype}, which {old.dtype} cannot hold; start it as a float.")
    return {key: new.to(state[key].dtype) for key, new in checked.items()}


def _breadth(tensor: Tensor) -> int:
    """The order behind `torch.can_cast`, which the compiler cannot trace."""
    return 3 if tensor.is_complex() else 2 if tensor.is_floating_point() else int(tensor.dtype != torch.bool)


def _tensor(what: str, value: Any, device: torch.device) -> Tensor:
    if isinstance(value, Tensor) and not value.is_complex():
        return value.detach().to(device)
    if not isinstance(value, Real):
        raise TypeError(f"{what} that is {_kind(value)}; return a real tensor or a number.")
    dtype = torch.bool if isinstance(value, bool) else torch.int64 if isinstance(value, int) else torch.float64
    return torch.full((), value if isinstance(value, int) else float(value), dtype=dtype, device=device)


def _kind(value: Any) -> str:
    return "None" if value is None else f"a {type(value).__name__}"
