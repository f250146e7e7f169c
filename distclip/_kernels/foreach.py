"""The back end made of torch's own operations. It serves any tensor, and the others leave to it what they cannot do."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm

from distclip._kernels.devices import wide
from distclip._kernels.memory import all_ordinary, joined_neighbours, overlapping
from distclip._torch.kernels import has_foreach, tracing, unscale_, without_autocast


class Foreach:
    """Tensors of one device and dtype. Powers are float64, on `wide(device)`."""

    def __init__(self, tensors: list[Tensor], foreach: bool | None, ordinary: bool) -> None:
        self.tensors, self.device, self.dtype = tensors, tensors[0].device, tensors[0].dtype
        self.ordinary = ordinary
        self._fused = ordinary and has_foreach(self.device) if foreach is None else foreach
        self._joined: list[Tensor] | None = None

    # All tensors as one

    def power(self, order: float) -> Tensor:
        filled = [tensor for tensor in self.pieces() if tensor.numel()]
        if not filled:
            return torch.zeros(1, dtype=torch.float64, device=wide(self.device))
        each = self._powers(filled, order)
        return each.amax(0, keepdim=True) if order == math.inf else each.sum(0, keepdim=True)

    def excess(self, bound: float) -> Tensor:
        return self.power(math.inf)[0].to(self.dtype) > reachable(bound, self.dtype)

    def square_and_excess(self, bound: float) -> tuple[Tensor, Tensor]:
        return self.power(2.0), self.excess(bound)

    def scale_(self, factor: Tensor) -> None:
        """A factor of 1 changes nothing, and a small one does not vanish in float16."""
        self._scale_(self.pieces(), factor)

    def clamp_(self, bound: float, only_if: Tensor | None) -> None:
        bound = reachable(bound, self.dtype)
        if only_if is None:
            self._clamp_(self.pieces(), bound)
            return
        high = torch.full_like(only_if, bound, dtype=self.dtype).masked_fill(~only_if, math.inf).to(self.device)
        low = -high
        for tensor in self.pieces():
            tensor.clamp_(low, high)

    def overlaps(self) -> bool:
        return bool(overlapping(self.pieces()))

    # With torch's bits

    def exact_norms(self, order: float) -> Tensor:
        return self.exact_norms_of(self.tensors, order)

    def exact_norms_of(self, tensors: list[Tensor], order: float) -> Tensor:
        """The norms of tensors that go with these, such as their weights."""
        fused = self._fused and (tensors is self.tensors or all_ordinary(tensors))
        norms = torch._foreach_norm(tensors, order) if fused else [vector_norm(tensor, order) for tensor in tensors]
        with without_autocast():
            return torch.stack(norms)

    def exact_scale_(self, factor: Tensor) -> None:
        self._multiply_(self.tensors, factor.to(self.device))

    def exact_scale_each_(self, factors: Tensor) -> None:
        self._multiply_each_(self.tensors, list(factors.unbind()))

    def exact_clamp_(self, bound: float) -> None:
        self._clamp_(self.tensors, bound)

    # Unit by unit. No tensor is empty.

    def powers(self, order: float) -> Tensor:
        return self._powers(self.tensors, order)

    def scale_each_(self, factors: Tensor) -> None:
        entries = list(self._as_factors(factors).unbind())
        if self.dtype == torch.float16:
            for tensor, factor in zip(self.tensors, entries, strict=True):
                self._scale_([tensor], factor)
        else:
            self._multiply_each_(self._real(self.tensors), entries)

    def row_squares(self) -> Tensor:
        """The squared L2 norm of each index of the first dimension, tensor after tensor."""
        dtype = self._accumulator(2.0)
        norms = [vector_norm(t, dim=tuple(range(1, t.ndim)), dtype=dtype) for t in self.tensors]
        return torch.cat(norms).to(wide(self.device)).double().square()

    def scale_rows_(self, factors: Tensor) -> None:
        parts = self._as_factors(factors).split([len(tensor) for tensor in self.tensors])
        for tensor, part in zip(self._real(self.tensors), parts, strict=True):
            tensor.mul_(part.view(-1, *[1] * (tensor.ndim - 1)))

    def pieces(self) -> list[Tensor]:
        """The same elements in fewer tensors."""
        if self._joined is None:
            self._joined = joined_neighbours(self.tensors) if self.ordinary and not tracing() else self.tensors
        return self._joined

    def _in_one_launch(self, tensors: list[Tensor]) -> bool:
        """Tensors that overlap would race in a multi-tensor kernel. The CPU has none: it takes them in turn."""
        return self._fused and (self.device.type == "cpu" or not overlapping(tensors))

    def _powers(self, tensors: list[Tensor], order: float) -> Tensor:
        dtype, device = self._accumulator(order), wide(self.device)
        if device != self.device and dtype.to_real() == torch.float64:
            norms = [vector_norm(tensor.to(device), order, dtype=dtype) for tensor in tensors]
        elif self._fused and not torch.compiler.is_compiling():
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
        tensors, factor = self._real(tensors), self._as_factors(factor)
        if self.device.type == "cpu" or torch.compiler.is_compiling():
            self._multiply_(tensors, factor)
        elif self.dtype == torch.float16:  # `_foreach_mul_` would round the factor to float16.
            for some in [[tensor] for tensor in tensors] if len(tensors) > 1 and overlapping(tensors) else [tensors]:
                unscale_(some, factor)
        else:  # CUDA's fused kernel needs the factor in the tensors' dtype.
            self._multiply_(tensors, factor.to(tensors[0].dtype))

    def _multiply_(self, tensors: list[Tensor], factor: Tensor) -> None:
        if self._in_one_launch(tensors):
            torch._foreach_mul_(tensors, factor)
        else:
            for tensor in tensors:
                tensor.mul_(factor)

    def _multiply_each_(self, tensors: list[Tensor], factors: list[Tensor]) -> None:
        if self._in_one_launch(tensors):
            torch._foreach_mul_(tensors, factors)
        else:
            for tensor, factor in zip(tensors, factors, strict=True):
                tensor.mul_(factor)

    def _clamp_(self, tensors: list[Tensor], bound: float) -> None:
        if self._fused:  # Overlap does no harm: every writer of an element writes the same value.
            torch._foreach_clamp_min_(tensors, -bound)
            torch._foreach_clamp_max_(tensors, bound)
        else:
            for tensor in tensors:
                tensor.clamp_(-bound, bound)


def reachable(bound: float, dtype: torch.dtype) -> float:
    """A finite bound beyond a dtype's range becomes its largest number."""
    return bound if bound == math.inf else min(bound, torch.finfo(dtype).max)
