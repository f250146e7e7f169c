"""This back end uses torch's own operations. It takes any tensor, and the others leave to it what they cannot do."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from distclip._kernels.devices import float64_device, vector
from distclip._kernels.forms import Form, UnitViews
from distclip._kernels.interface import BackEnd, UnitKernels
from distclip._kernels.memory import joined_neighbours, overlapping
from distclip._torch.operations import tracing, unscale_


class ForeachBackEnd(BackEnd):
    name = "foreach"

    def __init__(self, tensors: list[Tensor], foreach: bool | None, ordinary: bool) -> None:
        super().__init__(tensors, foreach, ordinary)
        self._joined: list[Tensor] | None = None

    def sum_of_powers(self, order: float) -> Tensor:
        filled = [tensor for tensor in self.pieces() if tensor.numel()]
        if not filled:
            return torch.zeros(1, dtype=torch.float64, device=float64_device(self.device))
        each = self._sums_of_powers(filled, order)
        return each.amax(0, keepdim=True) if order == math.inf else each.sum(0, keepdim=True)

    def excess(self, bound: float) -> Tensor:
        return self.sum_of_powers(math.inf)[0].to(self.dtype) > reachable(bound, self.dtype)

    def square_and_excess(self, bound: float) -> tuple[Tensor, Tensor]:
        return self.sum_of_powers(2.0), self.excess(bound)

    def scale_(self, factor: Tensor) -> None:
        self._scale_(self.pieces(), factor)

    def clamp_(self, bound: float, only_if: Tensor | None) -> None:
        bound = reachable(bound, self.dtype)
        if only_if is None:
            clamp_(self.pieces(), bound, self.foreach)
            return
        high = torch.full_like(only_if, bound, dtype=self.dtype).masked_fill(~only_if, math.inf).to(self.device)
        low = -high
        for tensor in self.pieces():
            tensor.clamp_(low, high)

    def overlaps(self) -> bool:
        return bool(overlapping(self.pieces()))

    def pieces(self) -> list[Tensor]:
        if self._joined is None:
            self._joined = joined_neighbours(self.tensors) if self.ordinary and not tracing() else self.tensors
        return self._joined

    def takes(self, tensor: Tensor) -> bool:
        return True

    def has_fused_writes(self) -> bool:
        return False

    def by_units(self, forms: list[Form] | None, firsts: list[int] | None) -> list[UnitKernels]:
        tensors = self.tensors
        firsts = list(range(len(tensors))) if firsts is None else firsts
        if (forms is None or forms.count(1) == len(forms)) and all(self._sizes()):
            return [_WholeTensors(self, tuple(firsts))]
        views = UnitViews(tensors, [1] * len(tensors) if forms is None else forms, firsts)
        found = [self._over([matrix]).by_rows(units) for matrix, units in views.wrapping]
        if views.wholes:
            found.append(_WholeTensors(self._over(views.wholes), tuple(views.whole_units)))
        if views.matrices:
            found.append(self._over(views.matrices).by_rows(views.row_units()))
        return found

    def by_rows(self, units: Tensor) -> UnitKernels:
        return _MatrixRows(self, units)

    # `by_units` and `by_rows` use the next four kernels, and give them no empty tensor.

    def sums_of_powers(self, order: float) -> Tensor:
        """The power of each tensor."""
        return self._sums_of_powers(self.tensors, order)

    def scale_each_(self, factors: Tensor) -> None:
        """Multiply each tensor by its own factor."""
        entries = list(self._as_factors(factors).unbind())
        if self.dtype == torch.float16:
            for tensor, factor in zip(self.tensors, entries, strict=True):
                self._scale_([tensor], factor)
        else:
            multiply_each_(self._real(self.tensors), entries, self.foreach)

    def row_squares(self) -> Tensor:
        """The squared L2 norm of each index of the first dimension, tensor after tensor."""
        dtype = self._accumulator(2.0)
        norms = [vector_norm(t, dim=tuple(range(1, t.ndim)), dtype=dtype) for t in self.tensors]
        return torch.cat(norms).to(float64_device(self.device)).double().square()

    def scale_rows_(self, factors: Tensor) -> None:
        """Multiply each index of the first dimension by its own factor."""
        parts = self._as_factors(factors).split([len(tensor) for tensor in self.tensors])
        for tensor, part in zip(self._real(self.tensors), parts, strict=True):
            tensor.mul_(part.view(-1, *[1] * (tensor.ndim - 1)))

    def _sizes(self) -> Sequence[int]:
        return [tensor.numel() for tensor in self.tensors]

    def _over(self, views: list[Tensor]) -> ForeachBackEnd:
        return type(self)(views, self.foreach, self.ordinary)

    def _sums_of_powers(self, tensors: list[Tensor], order: float) -> Tensor:
        dtype = self._accumulator(order)
        device = float64_device(self.device)
        if device != self.device and dtype.to_real() == torch.float64:
            norms = [vector_norm(tensor.to(device), order, dtype=dtype) for tensor in tensors]
        elif self.foreach and not torch.compiler.is_compiling():
            norms = list(torch._foreach_norm(tensors, order, dtype=dtype))
        else:
            norms = [vector_norm(tensor, order, dtype=dtype) for tensor in tensors]
        each = torch.stack(norms).to(device).double()
        return each if order == math.inf else each.pow(order)

    def _accumulator(self, order: float) -> torch.dtype:
        """Accelerators add in a tree, where float32 is enough. The CPU keeps a running sum."""
        narrow = order in (1, 2, math.inf) and self.device.type != "cpu"
        return torch.promote_types(self.dtype, torch.float32 if narrow else torch.float64)

    def _as_factors(self, factors: Tensor) -> Tensor:
        double = self.dtype in (torch.float64, torch.complex128)
        if double:  # The device that they come from may lack float64, and otherwise this one may.
            return factors.to(self.device).double()
        return factors.float().to(self.device)

    def _real(self, tensors: list[Tensor]) -> list[Tensor]:
        """A complex product would turn inf times 1 into NaN."""
        if not self.dtype.is_complex:
            return tensors
        return [torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor) for tensor in tensors]

    def _scale_(self, tensors: list[Tensor], factor: Tensor) -> None:
        tensors = self._real(tensors)
        factor = self._as_factors(factor)
        if self.device.type == "cpu" or torch.compiler.is_compiling():
            multiply_(tensors, factor, self.foreach)
        elif self.dtype == torch.float16:  # `_foreach_mul_` would round the factor to float16.
            batches = [[tensor] for tensor in tensors] if len(tensors) > 1 and overlapping(tensors) else [tensors]
            for some in batches:
                unscale_(some, factor)
        else:  # CUDA's fused kernel needs the factor in the tensors' dtype.
            multiply_(tensors, factor.to(tensors[0].dtype), self.foreach)


class _WholeTensors(NamedTuple):
    """Tensors that are one unit each."""

    back_end: ForeachBackEnd
    units: tuple[int, ...]

    def read_into(self, powers: Tensor, order: float) -> None:
        own = self.back_end.sums_of_powers(order).to(powers.device)
        if len(own) == len(powers):
            powers.copy_(own)
        else:
            powers.index_put_((vector(self.units, torch.int64, powers.device),), own)

    def scale_(self, factors: Tensor) -> None:
        if len(self.units) < len(factors):
            factors = factors.index_select(0, vector(self.units, torch.int64, factors.device))
        self.back_end.scale_each_(factors)


class _MatrixRows(NamedTuple):
    """Tensors, and the unit that each of their rows lies in."""

    back_end: ForeachBackEnd
    units: Tensor

    def read_into(self, powers: Tensor, order: float) -> None:
        if order != 2:
            raise ValueError(f"Rows have L2 norms only, not norms of order {order}.")
        powers.index_add_(0, self.units.to(powers.device), self.back_end.row_squares().to(powers.device))

    def scale_(self, factors: Tensor) -> None:
        self.back_end.scale_rows_(factors.index_select(0, self.units.to(factors.device)))


def multiply_(tensors: list[Tensor], factor: Tensor, foreach: bool) -> None:
    if foreach and _may_share_a_launch(tensors):
        torch._foreach_mul_(tensors, factor)
    else:
        for tensor in tensors:
            tensor.mul_(factor)


def multiply_each_(tensors: list[Tensor], factors: list[Tensor], foreach: bool) -> None:
    if foreach and _may_share_a_launch(tensors):
        torch._foreach_mul_(tensors, factors)
    else:
        for tensor, factor in zip(tensors, factors, strict=True):
            tensor.mul_(factor)


def clamp_(tensors: list[Tensor], bound: float, foreach: bool) -> None:
    if foreach:  # Overlap does no harm: every writer of an element writes the same value.
        torch._foreach_clamp_min_(tensors, -bound)
        torch._foreach_clamp_max_(tensors, bound)
    else:
        for tensor in tensors:
            tensor.clamp_(-bound, bound)


def _may_share_a_launch(tensors: list[Tensor]) -> bool:
    """Tensors that overlap would race in a multi-tensor kernel. The CPU has none: it takes them in turn."""
    return tensors[0].is_cpu or not overlapping(tensors)


def reachable(bound: float, dtype: torch.dtype) -> float:
    """A finite bound beyond a dtype's range becomes its largest number."""
    return bound if bound == math.inf else min(bound, torch.finfo(dtype).max)
