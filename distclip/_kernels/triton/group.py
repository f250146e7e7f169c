"""The back end itself: it launches kernels for the tensors that fit a table, and leaves the rest to foreach."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from distclip._kernels.foreach import Foreach, reachable
from distclip._kernels.forms import Form
from distclip._kernels.memory import all_ordinary
from distclip._kernels.triton.launches import ORDERS, Launcher
from distclip._kernels.triton.tables import fits, table_of


class Triton(Foreach):
    _halves: tuple[Launcher | None, Foreach | None] | None = None

    def power(self, order: float) -> Tensor:
        if order not in ORDERS:
            return super().power(order)
        launcher, rest = self._split()
        if launcher is None:
            return super().power(order)
        power = launcher.power(order)
        if rest is None:
            return power
        return torch.maximum(power, rest.power(order)) if order == math.inf else power + rest.power(order)

    def excess(self, bound: float) -> Tensor:
        return super().excess(bound) if self._split()[0] is None else self.square_and_excess(bound)[1]

    def square_and_excess(self, bound: float) -> tuple[Tensor, Tensor]:
        launcher, rest = self._split()
        if launcher is None:
            return super().square_and_excess(bound)
        square, excess = launcher.square_and_excess(reachable(bound, self.dtype))
        return (square, excess) if rest is None else (square + rest.power(2.0), excess | rest.excess(bound))

    def scale_(self, factor: Tensor) -> None:
        launcher, rest = self._split()
        if launcher is None or launcher.overlaps:
            super().scale_(factor)
            return
        launcher.scale_(factor)
        if rest is not None:
            rest.scale_(factor)

    def clamp_(self, bound: float, only_if: Tensor | None) -> None:
        launcher, rest = self._split()
        if launcher is None or launcher.overlaps:
            super().clamp_(bound, only_if)
            return
        launcher.clamp_(reachable(bound, self.dtype), only_if)
        if rest is not None:
            rest.clamp_(bound, only_if)

    def overlaps(self) -> bool:
        launcher, rest = self._split()
        return super().overlaps() if launcher is None or rest is not None else launcher.overlaps

    def exact_scale_(self, factor: Tensor) -> None:
        if factor.ndim == 0 and (launcher := self._exact(factor.dtype)):
            launcher.scale_(factor, exact=True)
        else:
            super().exact_scale_(factor)

    def exact_scale_each_(self, factors: Tensor) -> None:
        if factors.shape == (len(self.tensors),) and (launcher := self._exact(factors.dtype)):
            launcher.scale_units_(factors, exact=True)
        else:
            super().exact_scale_each_(factors)

    def exact_clamp_(self, bound: float) -> None:
        limits = torch.finfo(self.dtype)
        # The signs of zeros under a bound of zero, and errors for one out of range, are torch's to say.
        if limits.tiny <= bound <= limits.max and (launcher := self._exact(self.dtype)):
            launcher.clamp_(bound, None)
        else:
            super().exact_clamp_(bound)

    def for_units(self, forms: list[Form] | None, firsts: list[int]) -> tuple[Launcher | None, list[int]]:
        """A launcher for the tensors that fit a table in these forms, and the positions of the others."""
        return self._tabled(None if forms is None else tuple(forms), tuple(firsts))

    def _exact(self, factor_dtype: torch.dtype) -> Launcher | None:
        launcher, rest = self._split()
        if launcher is None or launcher.overlaps or rest is not None or not factor_dtype.is_floating_point:
            return None
        # Two 0-dim tensors are multiplied in the wider of their dtypes, unlike any others.
        return launcher if factor_dtype == self.dtype or all(map(Tensor.dim, self.tensors)) else None

    def _split(self) -> tuple[Launcher | None, Foreach | None]:
        if self._halves is None:
            launcher, places = self._tabled(None, None)
            others = [self.tensors[place] for place in places]
            self._halves = launcher, Foreach(others, None, all_ordinary(others)) if others else None
        return self._halves

    def _tabled(
        self, forms: tuple[Form, ...] | None, firsts: tuple[int, ...] | None
    ) -> tuple[Launcher | None, list[int]]:
        tensors = self.tensors
        if self.ordinary and (table := table_of(tensors, forms, firsts)):
            return Launcher(tensors, table), []
        fitting = list(map(fits, tensors, forms or [1] * len(tensors)))
        inside = [place for place, fit in enumerate(fitting) if fit]
        chosen = [tensors[place] for place in inside]
        forms = forms and tuple(forms[place] for place in inside)
        firsts = firsts and tuple(firsts[place] for place in inside)
        if chosen and (table := table_of(chosen, forms, firsts)):
            return Launcher(chosen, table), [place for place, fit in enumerate(fitting) if not fit]
        return None, list(range(len(tensors)))
