"""`Norm` clips the global norm to a fixed limit. The adaptive rules share the arithmetic that follows it."""

from __future__ import annotations

import math
from typing import ClassVar

import torch
from torch import Tensor

from distclip._engine.protocol import Decision, Effect, Needs, State, Stats
from distclip._rules import settings
from distclip._rules.rule import BuiltIn
from distclip._util import arguments
from distclip._util.formulas import clip_factor


class Norm(BuiltIn):
    """Clip the global norm to a fixed limit: above it, all gradients are scaled by `max_norm / (norm + 1e-6)`.

    This is the clipping of Pascanu et al. (2013), https://arxiv.org/abs/1211.5063, with torch's 1e-6.

    Args:
        max_norm: The limit. With `None` or inf, the rule measures and guards, but scales nothing.
        norm_type: The order of the norm: above 0, or inf.

    Example:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> report = distclip.Clipper(weight, distclip.Norm(1.0)).clip()
        >>> weight.grad
        tensor([0.6000, 0.8000])
    """

    _since_format_1 = True
    _checks: ClassVar = {
        "max_norm": settings.or_none(settings.above_zero),
        "norm_type": lambda _, order: arguments.positive_order(order),
    }

    def __init__(self, max_norm: float | None, norm_type: float | str = 2.0) -> None:
        self.max_norm = max_norm
        self.norm_type = arguments.positive_order(norm_type)

    def _needs(self) -> Needs:
        return Needs(order=self.norm_type, acts_on_total=not self._limits_nothing())

    def _limits_nothing(self) -> bool:
        return self.max_norm in (None, math.inf)

    def decide(self, stats: Stats, state: State) -> tuple[Decision, State]:
        threshold = torch.full_like(stats.total_norm, self.max_norm or math.inf)
        if self._limits_nothing():
            return Effect(torch.ones_like(threshold), threshold=threshold, is_one=True), state
        return clip_to(threshold, stats.total_norm), state


def clip_to(threshold: Tensor, norm: Tensor) -> Decision:
    return Effect(factor_to(threshold, norm), threshold=threshold)


def factor_to(threshold: Tensor, norm: Tensor) -> Tensor:
    # A norm at its threshold is left alone: an adaptive threshold often equals it, and the 1e-6 would shrink it.
    return clip_factor(threshold, norm).where(norm > threshold, 1)


def informative(norm: Tensor) -> Tensor:
    """A norm of zero would pull an adaptive threshold to zero for good, so it is left out like a non-finite one."""
    return (norm > 0) & (norm < math.inf)


def pushed(norms: Tensor, norm: Tensor) -> Tensor:
    """Return the window with one more norm, if that is informative."""
    return torch.where(informative(norm), torch.cat([norms[1:], norm.reshape(1)]), norms)
