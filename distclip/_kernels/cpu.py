"""The back end for tensors in host memory, where a value costs nothing to read, so that needless passes are skipped."""

from __future__ import annotations

import torch
from torch import Tensor

from distclip._base.kernels import without_autocast
from distclip._kernels import cpu_sums
from distclip._kernels.foreach import Foreach, reachable


class Cpu(Foreach):
    def power(self, order: float) -> Tensor:
        with without_autocast():
            return cpu_sums.power(self._pieces(), order).view(1)

    def excess(self, bound: float) -> Tensor:
        with without_autocast():
            return torch.tensor(cpu_sums.exceeds(self._pieces(), reachable(bound, self.dtype)), device=self.device)

    def scale_(self, factor: Tensor) -> None:
        if factor.item() != 1:
            super().scale_(factor)

    def clamp_(self, bound: float, only_if: Tensor | None) -> None:
        if only_if is None or only_if.item():
            super().clamp_(bound, None)

    def exact_scale_(self, factor: Tensor) -> None:
        # A complex inf times 1 gains a NaN, so only real tensors may skip the pass.
        if self.dtype.is_complex or factor.item() != 1:
            super().exact_scale_(factor)

    def exact_scale_each_(self, factors: Tensor) -> None:
        if self.dtype.is_complex:
            super().exact_scale_each_(factors)
        else:
            self._multiply_due_(self.tensors, factors)

    def powers(self, order: float) -> Tensor:
        with without_autocast():
            return cpu_sums.powers(self.tensors, order)

    def scale_each_(self, factors: Tensor) -> None:
        self._multiply_due_(self._real(self.tensors), self._as_factors(factors))

    def row_squares(self) -> Tensor:
        return torch.cat([cpu_sums.row_squares(tensor) for tensor in self.tensors])

    def scale_rows_(self, factors: Tensor) -> None:
        parts = self._as_factors(factors).split([len(tensor) for tensor in self.tensors])
        for tensor, part in zip(self._real(self.tensors), parts, strict=True):
            if not (part == 1).all():
                column = part.view(-1, *[1] * (tensor.ndim - 1))
                if tensor.element_size() == 2:
                    cpu_sums.scale_narrow_rows_(tensor, column)
                else:
                    tensor.mul_(column)

    def _multiply_(self, tensors: list[Tensor], factor: Tensor) -> None:
        super()._multiply_(tensors[::-1], factor)  # The norm has just read the last ones, so they are in the cache.

    def _multiply_due_(self, tensors: list[Tensor], factors: Tensor) -> None:
        if due := (factors != 1).nonzero().flatten().tolist():
            entries = factors.unbind()
            self._multiply_each_([tensors[index] for index in due], [entries[index] for index in due])

    def _clamp_(self, tensors: list[Tensor], bound: float) -> None:
        # The foreach kernels take two passes, which only small tensors can afford.
        if small := [tensor for tensor in tensors if tensor.numel() <= cpu_sums.ROW]:
            super()._clamp_(small, bound)
        for tensor in tensors:
            if tensor.numel() > cpu_sums.ROW:
                tensor.clamp_(-bound, bound)
