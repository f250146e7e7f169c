"""Adaptive gradient clipping."""

from __future__ import annotations

import math
from typing import ClassVar

from torch import Tensor

from distclip._engine.protocol import Decision, Effect, Needs, State, Stats
from distclip._engine.schedule import Action
from distclip._layout import arguments
from distclip._layout.arguments import Selectors
from distclip._layout.walk import lasting_selection
from distclip._rules import settings
from distclip._rules.rule import BuiltIn


class AGC(BuiltIn):
    """Adaptive gradient clipping (Brock et al., 2021): scale each gradient `g` to `|g| <= clip * max(|p|, pmin)`.

    Args:
        clip: The largest ratio of a gradient's L2 norm to its parameter's.
        pmin: A floor for the parameter's norm, so that parameters that start at zero can move.
        unitwise: Clip each index of the first dimension by itself, as timm does. Vectors and scalars stay whole.
        exclude: Parameters, modules or name patterns to leave alone, usually the classifier.
    """

    needs = ("norms", "weight_norms")
    _since_format_1 = True
    _checks: ClassVar = {
        "clip": settings.above_zero,
        "pmin": arguments.limit,
        "unitwise": arguments.flag,
        "exclude": lasting_selection,
    }

    def __init__(self, clip: float, pmin: float = 1e-3, *, unitwise: bool = False, exclude: Selectors = ()) -> None:
        self.clip = clip
        self.pmin = pmin
        self.unitwise = unitwise
        self.exclude = arguments.selection("exclude", exclude)

    def _needs(self) -> Needs:
        if self.unitwise:
            return Needs(units=True, excludes=(self.exclude,), unit_factors=self._factors)
        return Needs(norms=True, weight_norms=True, excludes=(self.exclude,))

    def _action(self) -> Action:
        return Action.SCALES_UNITS if self.unitwise else Action.SCALES_TENSORS

    def _limits_nothing(self) -> bool:
        return self.clip == math.inf

    def decide(self, stats: Stats, state: State) -> tuple[Decision, State]:
        norms = stats._units() if self.unitwise else (stats.norms, stats.weight_norms)
        return Effect(self._factors(*norms), by_unit=self.unitwise, exclude=self.exclude), state

    def _factors(self, norms: Tensor, weight_norms: Tensor) -> Tensor:
        return factors(norms, weight_norms, self.clip, self.pmin)


def factors(norms: Tensor, weight_norms: Tensor, clip: float, pmin: float) -> Tensor:
    limits = _limits(weight_norms, clip, pmin)
    return (limits / norms).masked_fill(norms <= limits, 1)


def narrow_factors(norms: Tensor, weight_norms: Tensor, clip: float, pmin: float) -> Tensor:
    """`factors` with the roundings of the usual foreach expression, for norms in the tensors' own dtype."""
    limits = _limits(weight_norms, clip, pmin)
    return (norms / limits).reciprocal().masked_fill(norms <= limits, 1)


def _limits(weight_norms: Tensor, clip: float, pmin: float) -> Tensor:
    """A NaN weight, or an infinite `clip` on zero weights, sets no limit. It must not spread to a sound gradient."""
    return (weight_norms.clamp(min=pmin) * clip).nan_to_num(math.inf, math.inf)
