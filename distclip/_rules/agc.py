"""`AGC` clips each gradient in proportion to the norm of its parameter."""

from __future__ import annotations

import math
from typing import ClassVar

from torch import Tensor

from distclip._engine.protocol import Action, Decision, Effect, Needs, State, Stats
from distclip._layout.sources import Selectors, as_selection, lasting_selection
from distclip._rules import settings
from distclip._rules.rule import BuiltIn
from distclip._util import arguments
from distclip._util.formulas import agc_factors


class AGC(BuiltIn):
    """Adaptive gradient clipping (Brock et al., 2021): scale each gradient `g` to `|g| <= clip * max(|p|, pmin)`.

    The paper is https://arxiv.org/abs/2102.06171. Its rule is the unit-wise one.

    Args:
        clip: The largest ratio of a gradient's L2 norm to its parameter's.
        pmin: A floor for the parameter's norm, so that parameters that start at zero can move.
        unitwise: Clip each index of the first dimension by itself, as timm does. Vectors and scalars stay whole.
        exclude: Parameters, modules or name patterns to leave alone, usually the classifier.

    Example:
        >>> weight = torch.tensor([6.0, 8.0], requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> report = distclip.Clipper(weight, distclip.AGC(0.1)).clip()
        >>> weight.grad
        tensor([0.6000, 0.8000])
    """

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
        self.exclude = as_selection("exclude", exclude)

    def _needs(self) -> Needs:
        if self.unitwise:
            return Needs(action=Action.SCALES_UNITS, units=True, excludes=(self.exclude,), unit_factors=self._factors)
        return Needs(action=Action.SCALES_TENSORS, norms=True, weight_norms=True, excludes=(self.exclude,))

    def _limits_nothing(self) -> bool:
        return self.clip == math.inf

    def decide(self, stats: Stats, state: State) -> tuple[Decision, State]:
        norms = stats._units() if self.unitwise else (stats.norms, stats.weight_norms)
        return Effect(self._factors(*norms), by_unit=self.unitwise, exclude=self.exclude), state

    def _factors(self, norms: Tensor, weight_norms: Tensor) -> Tensor:
        return agc_factors(norms, weight_norms, self.clip, self.pmin)
