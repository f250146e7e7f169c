"""The rules that a `Clipper` follows.

A rule holds settings only. Its state is a dict of tensors that the `Clipper` keeps and hands to `_threshold`, which
is pure arithmetic, so one rule can serve several clippers and nothing here reads a value on the host.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from distclip import _arguments
from distclip._arguments import Parameters

State: TypeAlias = dict[str, Tensor]
_Check: TypeAlias = Callable[[str, Any], Any]


def _above_zero(name: str, value: Any) -> float:
    bound = _arguments.limit(name, value)
    if bound == 0:
        raise ValueError(f"A {name} of 0 would erase every gradient; pass more, or use Norm(None) to clip nothing.")
    return bound


def _above_zero_or_none(name: str, value: Any) -> float | None:
    return None if value is None else _above_zero(name, value)


def _such_that(holds: Callable[[float], bool], wanted: str) -> _Check:
    def check(name: str, value: Any) -> float:
        number = _arguments.number(name, value)
        if not holds(number):
            raise ValueError(f"{name} must be {wanted}, not {value!r}.")
        return number

    return check


def _count(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} must be a whole number of 1 or more, not {value!r}.")
    return operator.index(value)


class Rule:
    """Settings that are checked whenever they are assigned. Not for subclassing outside this file."""

    _checks: ClassVar[dict[str, _Check]]

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._checks:
            raise AttributeError(f"{type(self).__name__} has no setting {name!r}; it has {', '.join(self._checks)}.")
        super().__setattr__(name, self._checks[name](name, value))

    def __repr__(self) -> str:
        settings = (f"{name}={getattr(self, name)!r}" for name in self._checks if name != "exclude")
        return f"{type(self).__name__}({', '.join(settings)})"

    def _initial_state(self, device: torch.device) -> State:
        return {}

    def _threshold(self, norm: Tensor, state: State) -> tuple[Tensor, State]:
        """The norm to clip to and the next state, for a float64 norm. Only rules that scale by one factor have it."""
        raise NotImplementedError


class Norm(Rule):
    """Clip the global norm to `max_norm`. With `None` or inf, measure and guard but scale nothing."""

    _checks: ClassVar = {"max_norm": _above_zero_or_none, "norm_type": lambda _, p: _arguments.positive_order(p)}

    def __init__(self, max_norm: float | None, norm_type: float | str = 2.0) -> None:
        self.max_norm = max_norm
        self.norm_type = _arguments.positive_order(norm_type)

    def _threshold(self, norm: Tensor, state: State) -> tuple[Tensor, State]:
        return torch.full_like(norm, self.max_norm or math.inf), state


class Value(Rule):
    """Clamp every gradient element to `[-clip_value, clip_value]`."""

    _checks: ClassVar = {"clip_value": _above_zero}

    def __init__(self, clip_value: float) -> None:
        self.clip_value = clip_value


class AGC(Rule):
    """Adaptive gradient clipping (Brock et al., 2021). The settings are those of `clip_grad_agc_`."""

    _checks: ClassVar = {
        "clip": _above_zero,
        "pmin": _arguments.limit,
        "unitwise": lambda _, value: bool(value),
        "exclude": _arguments.sources,
    }

    def __init__(self, clip: float, pmin: float = 1e-3, *, unitwise: bool = False, exclude: Parameters = ()) -> None:
        self.clip = clip
        self.pmin = pmin
        self.unitwise = unitwise
        self.exclude = _arguments.sources("exclude", exclude)


class AutoClip(Rule):
    """Clip to a percentile of the last `window` norms, this step's included (Seetharaman et al., 2020)."""

    _checks: ClassVar = {"percentile": _such_that(lambda q: 0 <= q <= 100, "from 0 to 100"), "window": _count}

    def __init__(self, percentile: float = 10.0, *, window: int = 10_000) -> None:
        self.percentile = percentile
        self.window = window

    def _initial_state(self, device: torch.device) -> State:
        return {"history": torch.zeros(self.window, dtype=torch.float64, device=device)}

    def _threshold(self, norm: Tensor, state: State) -> tuple[Tensor, State]:
        # Oldest first. No norm of zero enters, so zero marks an empty place. Padding follows a changed `window`.
        history = torch.nn.functional.pad(state["history"], (self.window - len(state["history"]), 0))
        history = torch.where(_informative(norm), torch.cat([history[1:], norm.reshape(1)]), history)
        # Interpolated by hand, because `quantile` may read a value on the host.
        count = (history > 0).sum(dtype=torch.float64)
        place = (count - 1).clamp(min=0) * (self.percentile / 100)
        around = torch.stack([place.floor(), place.ceil()]) + self.window - count.clamp(min=1)
        below, above = history.sort().values.index_select(0, around.long())
        return below.lerp(above, place.frac()).masked_fill(count == 0, math.inf), {"history": history}


class ZClip(Rule):
    """Pull back a norm whose z-score, against moving averages of earlier norms, is too high (Kumar et al., 2025).

    With `z = (norm - mean) / (std + eps)` above `z_threshold`, the norm is clipped to
    `mean + z_threshold**2 * std / z`. The averages decay by `alpha` and learn from that clipped value. `max_norm` is a
    cap at all times, and the only limit for the first `warmup_steps`.
    """

    _checks: ClassVar = {
        "alpha": _such_that(lambda alpha: 0 < alpha < 1, "between 0 and 1"),
        "z_threshold": _such_that(lambda z: z > 0, "above 0"),
        "max_norm": _above_zero_or_none,
        "warmup_steps": _count,
        "eps": _such_that(lambda eps: 0 <= eps < math.inf, "finite and 0 or more"),
    }

    def __init__(
        self,
        alpha: float = 0.97,
        z_threshold: float = 2.5,
        *,
        max_norm: float | None = 1.0,
        warmup_steps: int = 25,
        eps: float = 1e-6,
    ) -> None:
        self.alpha = alpha
        self.z_threshold = z_threshold
        self.max_norm = max_norm
        self.warmup_steps = warmup_steps
        self.eps = eps

    def _initial_state(self, device: torch.device) -> State:
        return {name: torch.zeros((), dtype=torch.float64, device=device) for name in ("count", "mean", "variance")}

    def _threshold(self, norm: Tensor, state: State) -> tuple[Tensor, State]:
        count, mean, variance = state["count"], state["mean"], state["variance"]
        warm, informative = count >= self.warmup_steps, _informative(norm)
        std = variance.sqrt()
        z = (norm - mean) / (std + self.eps)
        target = torch.where(warm & (z > self.z_threshold), mean + self.z_threshold**2 * std / z, norm)
        # Warm-up is Welford's update, which ends at the mean and population variance of its norms.
        weight = (1 / (count + 1)).masked_fill(warm, 1 - self.alpha)
        new_mean = mean + weight * (target - mean)
        spread = (target - torch.where(warm, new_mean, mean)) * (target - new_mean)
        updated = {"count": count + 1, "mean": new_mean, "variance": variance + weight * (spread - variance)}
        threshold = target.masked_fill(~(warm & informative), math.inf).clamp(max=self.max_norm or math.inf)
        return threshold, {name: torch.where(informative, value, state[name]) for name, value in updated.items()}


def _informative(norm: Tensor) -> Tensor:
    """A norm of zero would pull an adaptive threshold to zero for good, so it is left out like a non-finite one."""
    return norm.isfinite() & (norm > 0)


def checked_rule(rule: Rule) -> Rule:
    if not isinstance(rule, Rule):
        raise TypeError(f"rule must be a Norm, Value, AGC, AutoClip or ZClip, such as Norm(1.0), not {rule!r}.")
    return rule
