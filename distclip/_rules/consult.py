"""Ask a rule, check a user's answer, and enter the decision in the draft."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from distclip._engine.draft import Draft, Outcome, View
from distclip._engine.protocol import Clamp, Decision, UnitScale
from distclip._engine.survey import Scope
from distclip._rules.rule import Rule, State, is_ours


@dataclass(frozen=True)
class Verdict(Decision):
    """A decision that the draft has taken, as a report needs it. Whether it skips or clips is in its `outcomes`."""

    outcomes: tuple[Outcome, ...] = ()
    uniform: bool = True  # whether it treats all gradients of its scope alike
    groups: dict[str, tuple[Tensor, Verdict]] = field(default_factory=dict)  # each with its norm


def consult(rule: Rule, draft: Draft, scope: Scope, state: State) -> tuple[Verdict, State]:
    stats, by_tensor = View(draft, scope, type(rule).__name__, rule.needs), bool(rule.needs)
    if is_ours(rule):
        decision, learned = rule.decide(stats, state)
    else:
        decision, learned = _ask_a_users_rule(rule, stats, state)
        by_tensor = by_tensor or bool(rule.initial_tensor_state()) or "numels" in stats._vectors
    if isinstance(decision, Verdict):
        return decision, learned
    outcome = draft.take(scope, decision, by_tensor)
    uniform = not isinstance(decision, Clamp) and (decision.scale is None or not decision.scale.ndim)
    return Verdict(decision.scale if uniform else None, None, decision.threshold, (outcome,), uniform), learned


def _ask_a_users_rule(rule: Rule, stats: View, state: State) -> tuple[Decision, State]:
    # Copies, since `state["count"] += 1` is natural to write and must not outlive a step that is dropped.
    norm, stats.total_norm = stats.total_norm, stats.total_norm.clone()
    answer, name = rule.decide(stats, {key: value.clone() for key, value in state.items()}), type(rule).__name__
    if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[0], Decision)):
        raise TypeError(f"{name}.decide returned {_kind(answer)}; return a pair, as in `return Decision(...), state`.")
    learned = _checked_state(name, answer[1], state)
    if isinstance(answer[0], (Verdict, Clamp, UnitScale)):  # It has handed on a built-in rule's answer.
        return answer[0], learned
    return _without_nonfinite_factors(_checked_decision(name, answer[0], stats), norm, stats), learned


def _checked_decision(name: str, decision: Decision, stats: View) -> Decision:
    fields = {
        key: _tensor(f"{name}.decide returned a {key}", value, stats.total_norm.device)
        for key in ("scale", "skip", "threshold")
        if (value := getattr(decision, key)) is not None
    }
    for key, value in fields.items():
        if value.ndim and (key != "scale" or value.shape != stats.numels.shape):
            vector = f", or a vector like stats.numels, which has {len(stats.numels)} entries" * (key == "scale")
            raise ValueError(f"{name}.decide returned a {key} of shape {tuple(value.shape)}; make it 0-dim{vector}.")
        if (value.dtype == torch.bool) != (key == "skip"):
            cure = "a comparison, which gives a bool" if key == "skip" else "a number"
            raise TypeError(f"{name}.decide returned a {key} of dtype {value.dtype}; return {cure}.")
    return Decision(
        **{key: value.to(value.dtype if key == "skip" else torch.float64, copy=True) for key, value in fields.items()}
    )


def _without_nonfinite_factors(decision: Decision, norm: Tensor, stats: View) -> Decision:
    """A zero gradient gets 1, which mends a division by its norm. Any other such factor skips the step."""
    if decision.scale is None:
        return decision
    broken, zero = ~(decision.scale.abs() < math.inf), norm == 0
    if decision.scale.ndim and "norms" in stats._needs:
        zero = stats._fresh("norms") == 0
    skip = (broken & ~zero).any()
    return dataclasses.replace(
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
