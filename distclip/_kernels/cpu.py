"""This back end is for tensors in host memory. A value costs nothing to read there, so it skips needless passes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from operator import not_

import torch
from torch import Tensor

from distclip._kernels import cpu_sums, foreach
from distclip._kernels.cpu_sums import CHUNK, ROW, SMALL, Packing
from distclip._kernels.foreach import ForeachBackEnd, reachable
from distclip._kernels.memory import overlapping
from distclip._torch.operations import unscale_, without_autocast

_GRAD_SCALER_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class CpuBackEnd(ForeachBackEnd):
    name = "cpu"
    on_host = True
    _packed: Packing | None = None

    def sum_of_powers(self, order: float) -> Tensor:
        with without_autocast():
            return cpu_sums.sum_of_powers(self.pieces(), self._packing(), order).view(1)

    def excess(self, bound: float) -> Tensor:
        with without_autocast():
            exceeds = cpu_sums.exceeds(self.pieces(), self._packing(), reachable(bound, self.dtype))
        return torch.tensor(exceeds, device=self.device)

    def scale_(self, factor: Tensor) -> None:
        if factor.item() == 1:
            return
        if self.dtype in _GRAD_SCALER_DTYPES:
            multiply_by_size_(self.pieces(), self._as_factors(factor), self.foreach, self._known_sizes())
        else:
            multiply_(self._real(self.pieces()), self._as_factors(factor), self.foreach)

    def clamp_(self, bound: float, only_if: Tensor | None) -> None:
        if only_if is None or only_if.item():
            clamp_by_size_(self.pieces(), reachable(bound, self.dtype), self.foreach, self._known_sizes())

    def overlaps(self) -> bool:
        return bool(overlapping(self.pieces(), self._packing().sizes))

    def sums_of_powers(self, order: float) -> Tensor:
        with without_autocast():
            return cpu_sums.sums_of_powers(self.tensors, self._sizes(), order)

    def scale_each_(self, factors: Tensor) -> None:
        multiply_unless_one_(self._real(self.tensors), self._as_factors(factors), self.foreach)

    def row_squares(self) -> Tensor:
        with without_autocast():
            return cpu_sums.row_squares(self.tensors)

    def scale_rows_(self, factors: Tensor) -> None:
        factors = self._as_factors(factors)
        rows = [tensor.shape[0] for tensor in self.tensors]
        lengths = torch.tensor(rows, device=self.device)
        due = torch.segment_reduce((factors != 1).float(), "max", lengths=lengths, unsafe=True).tolist()
        columns = factors.unsqueeze(1).split_with_sizes(rows)
        for tensor, column in compress(zip(self._real(self.tensors), columns, strict=True), due):
            if tensor.ndim != 2:
                column = column.view(-1, *[1] * (tensor.ndim - 1))
            if tensor.element_size() == 2 and tensor.numel() > SMALL:
                _scale_narrow_rows_(tensor, column)
            else:
                tensor.mul_(column)

    def _packing(self) -> Packing:
        """With many small tensors, each look at all of them costs a tenth of a write, so their shapes are read once."""
        if self._packed is None:
            self._packed = cpu_sums.packing(tuple([piece.shape for piece in self.pieces()]))
        return self._packed

    def _sizes(self) -> Sequence[int]:
        if self._packed is not None and self.pieces() is self.tensors:
            return self._packed.sizes
        return tuple(map(Tensor.numel, self.tensors))

    def _known_sizes(self) -> tuple[int, ...] | None:
        return None if self._packed is None else self._packed.sizes


def multiply_(tensors: list[Tensor], factor: Tensor, use_foreach: bool) -> None:
    """It starts at the end: the norm has just read the last tensors, so they are in the cache."""
    foreach.multiply_(tensors[::-1], factor, use_foreach)


def multiply_by_size_(
    tensors: list[Tensor], factor: Tensor, use_foreach: bool, sizes: tuple[int, ...] | None = None
) -> None:
    """GradScaler's kernel costs less for each tensor than `mul_`, and a little more for each element."""
    small, large = _by_size(tensors, sizes, SMALL) if use_foreach else ([], tensors)
    if large:
        multiply_(large, factor, use_foreach)
    if small:
        unscale_(small, factor)


def multiply_unless_one_(tensors: list[Tensor], factors: Tensor, use_foreach: bool) -> None:
    """Multiply each tensor by its own factor, and do not touch those whose factor is 1."""
    due = (factors != 1).tolist()
    if any(due):
        foreach.multiply_each_(list(compress(tensors, due)), list(compress(factors.unbind(), due)), use_foreach)


def clamp_by_size_(
    tensors: list[Tensor], bound: float, use_foreach: bool, sizes: tuple[int, ...] | None = None
) -> None:
    small, large = _by_size(tensors, sizes, ROW)
    if small:  # The foreach kernels take two passes, which only small tensors can afford.
        foreach.clamp_(small, bound, use_foreach)
    foreach.clamp_(large, bound, False)


def _by_size(tensors: list[Tensor], sizes: tuple[int, ...] | None, limit: int) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors of at most `limit` elements, and the others."""
    sizes = sizes or tuple(map(Tensor.numel, tensors))
    if max(sizes) <= limit:
        return tensors, []
    small = [size <= limit for size in sizes]
    return list(compress(tensors, small)), list(compress(tensors, map(not_, small)))


def _scale_narrow_rows_(tensor: Tensor, column: Tensor) -> None:
    """Multiply 16-bit rows by float32 factors. `mul_` on mixed dtypes would first copy the whole tensor."""
    rows = CHUNK // (tensor.numel() // len(tensor))
    if tensor.is_contiguous():
        # Batch norm does it in one pass: (x - 0) / sqrt(1) * factor + bias, where a bias of -0 keeps a zero's sign.
        x = tensor.view(1, len(tensor), -1)
        factors = column.flatten().contiguous()
        mean = torch.zeros_like(factors)
        variance = torch.ones_like(factors)
        outputs = x, factors.new_empty(0), factors.new_empty(0)
        torch.native_batch_norm(x, factors, -mean, mean, variance, False, 0.0, 0.0, out=outputs)
    elif rows:
        for block, part in zip(tensor.split(rows), column.split(rows), strict=True):
            block.copy_(cpu_sums.in_scratch(block, torch.float32).mul_(part))
    else:
        for row, factor in zip(tensor, column.flatten(), strict=True):
            row.mul_(factor)
