"""Adaptive gradient clipping."""

from __future__ import annotations

import functools
import math
from typing import ClassVar

from torch import Tensor

from distclip._engine.protocol import Decision, Needs, Stats, UnitScale
from distclip._layout import arguments
from distclip._layout.arguments import Parameters
from distclip._layout.collect import lasting_sources
from distclip._rules import settings
from distclip._rules.rule import BuiltIn, State


class AGC(BuiltIn):
    """Adaptive gradient clipping (Brock et al., 2021): scale each gradient `g` to `|g| <= clip * max(|p|, pmin)`.

    Args:
        clip: The largest ratio of a gradient's L2 norm to its parameter's.
        pmin: A floor for the parameter's norm, so that parameters that start at zero can move.
        unitwise: Clip each index of the first dimension by itself, as timm does. Vectors and scalars stay whole.
        exclude: Parameters or modules to leave alone, usually the classifier.
    """

    needs = ("norms", "weight_norms")
    _since_format_1 = True
    _checks: ClassVar = {
        "clip": settings.above_zero,
        "pmin": arguments.limit,
        "unitwise": arguments.flag,
        "exclude": functools.partial(lasting_sources, may_be_empty=True),
    }

    def __init__(self, clip: float, pmin: float = 1e-3, *, unitwise: bool = False, exclude: Parameters = ()) -> None:
        self.clip = clip
        self.pmin = pmin
        self.unitwise = unitwise
        self.exclude = arguments.sources("exclude", exclude, may_be_empty=True)

    def _needs(self) -> Needs:
        if self.unitwise:
            return Needs(rows=True, excludes=(self.exclude,), row_factors=self._factors)
        return Needs(norms=True, weight_norms=True, excludes=(self.exclude,))

    def decide(self, stats: Stats, state: State) -> tuple[Decision, State]:
        norms = stats._rows() if self.unitwise else (stats.norms, stats.weight_norms)
        return UnitScale(self._factors(*norms), rows=self.unitwise, exclude=self.exclude), state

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
