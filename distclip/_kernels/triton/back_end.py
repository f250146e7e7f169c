"""This back end launches kernels for the tensors that fit a table of addresses, and leaves the rest to foreach."""

from __future__ import annotations

import math
from typing import NamedTuple, cast

import torch
from torch import Tensor

from distclip._kernels.foreach import ForeachBackEnd, reachable
from distclip._kernels.forms import Form
from distclip._kernels.interface import UnitKernels
from distclip._kernels.memory import all_ordinary
from distclip._kernels.triton.addresses import fits, table_of
from distclip._kernels.triton.launcher import ORDERS, Launcher


class TritonBackEnd(ForeachBackEnd):
    name = "triton"
    _halves: tuple[Launcher | None, ForeachBackEnd | None] | None = None

    def sum_of_powers(self, order: float) -> Tensor:
        if order not in ORDERS:
            return super().sum_of_powers(order)
        launcher, rest = self._split()
        if launcher is None:
            return super().sum_of_powers(order)
        power = launcher.sum_of_powers(order)
        if rest is None:
            return power
        of_rest = rest.sum_of_powers(order)
        return torch.maximum(power, of_rest) if order == math.inf else power + of_rest

    def excess(self, bound: float) -> Tensor:
        return super().excess(bound) if self._split()[0] is None else self.square_and_excess(bound)[1]

    def square_and_excess(self, bound: float) -> tuple[Tensor, Tensor]:
        launcher, rest = self._split()
        if launcher is None:
            return super().square_and_excess(bound)
        square, excess = launcher.square_and_excess(reachable(bound, self.dtype))
        return (square, excess) if rest is None else (square + rest.sum_of_powers(2.0), excess | rest.excess(bound))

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

    def by_units(self, forms: list[Form] | None, firsts: list[int] | None) -> list[UnitKernels]:
        if forms is None and firsts is None and self.has_fused_writes():
            return [_LaunchedUnits(cast(Launcher, self._split()[0]), None, None)]
        firsts = list(range(len(self.tensors))) if firsts is None else firsts
        launcher, unfit = self._launcher(forms, firsts)
        if launcher is None:
            return super().by_units(forms, firsts)
        if not unfit:
            return [_LaunchedUnits(launcher, forms, firsts)]
        fit = sorted(set(range(len(firsts))).difference(unfit))
        rest = _foreach([self.tensors[index] for index in unfit]).by_units(*_select(forms, firsts, unfit))
        return [_LaunchedUnits(launcher, *_select(forms, firsts, fit)), *rest]

    def takes(self, tensor: Tensor) -> bool:
        return fits(tensor)

    def has_fused_writes(self) -> bool:
        launcher, rest = self._split()
        return launcher is not None and not launcher.overlaps and rest is None

    def _split(self) -> tuple[Launcher | None, ForeachBackEnd | None]:
        """For the tensors as wholes: a launcher for those that fit a table, and a back end for the others."""
        if self._halves is None:
            launcher, unfit = self._launcher(None, None)
            self._halves = launcher, _foreach([self.tensors[index] for index in unfit]) if unfit else None
        return self._halves

    def _launcher(self, forms: list[Form] | None, firsts: list[int] | None) -> tuple[Launcher | None, list[int]]:
        """A launcher for the tensors that fit a table in these forms, and the positions of the others."""
        tensors = self.tensors
        table = table_of(tensors, forms, firsts) if self.ordinary else None
        if table is not None:
            return Launcher(tensors, table), []
        fitting = list(map(fits, tensors, forms or [1] * len(tensors)))
        fit = [index for index, flag in enumerate(fitting) if flag]
        chosen = [tensors[index] for index in fit]
        table = table_of(chosen, *_select(forms, firsts, fit)) if chosen else None
        if table is not None:
            return Launcher(chosen, table), [index for index, flag in enumerate(fitting) if not flag]
        return None, list(range(len(tensors)))


class _LaunchedUnits(NamedTuple):
    """Tensors that one launch covers, whatever their forms."""

    launcher: Launcher
    forms: list[Form] | None
    firsts: list[int] | None

    def read_into(self, powers: Tensor, order: float) -> None:
        if order not in ORDERS or (order != 2 and self.launcher.has_rows):
            for kernels in self._fallback():
                kernels.read_into(powers, order)
        elif powers.device == self.launcher.device:
            self.launcher.read_units(powers, order)
        else:
            own = torch.zeros_like(powers, device=self.launcher.device)
            self.launcher.read_units(own, order)
            powers.add_(own.to(powers.device))

    def scale_(self, factors: Tensor) -> None:
        if self.launcher.overlaps:
            for kernels in self._fallback():
                kernels.scale_(factors)
        else:
            self.launcher.scale_units_(factors)

    def _fallback(self) -> list[UnitKernels]:
        return _foreach(self.launcher.tensors).by_units(self.forms, self.firsts)


def _foreach(tensors: list[Tensor]) -> ForeachBackEnd:
    return ForeachBackEnd(tensors, None, all_ordinary(tensors))


def _select(
    forms: list[Form] | None, firsts: list[int] | None, indices: list[int]
) -> tuple[list[Form] | None, list[int] | None]:
    return forms and [forms[index] for index in indices], firsts and [firsts[index] for index in indices]
