"""`Value` clamps each element of the gradients."""

from __future__ import annotations

import math
from typing import ClassVar

from distclip._engine.protocol import Action, Decision, Effect, Needs, State, Stats
from distclip._rules import settings
from distclip._rules.rule import BuiltIn


class Value(BuiltIn):
    """Clamp every gradient element to `[-clip_value, clip_value]`.

    Example:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> weight.grad = torch.tensor([0.5, -4.0])
        >>> report = distclip.Clipper(weight, distclip.Value(1.0)).clip()
        >>> weight.grad
        tensor([ 0.5000, -1.0000])
    """

    _since_format_1 = True
    _checks: ClassVar = {"clip_value": settings.above_zero}

    def __init__(self, clip_value: float) -> None:
        self.clip_value = clip_value

    def _needs(self) -> Needs:
        return Needs(action=Action.CLAMPS, clamps=(None,), bound=self.clip_value)

    def _limits_nothing(self) -> bool:
        return self.clip_value == math.inf

    def decide(self, stats: Stats, state: State) -> tuple[Decision, State]:
        return Effect(bound=self.clip_value), state
