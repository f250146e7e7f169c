"""A *form* says how a tensor divides into *units*, each of which has a norm and a factor of its own."""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from distclip._kernels.devices import float64_device, vector


class Stretch(NamedTuple):
    """A part of a flat tensor. Element `offset + i`, for `i < length`, is in unit `(start + i) // width % rows`."""

    offset: int
    length: int
    start: int
    width: int
    rows: int


Form = int | Stretch  # A number of units: 1 is the whole tensor, and any other is the length of its first dimension.


class UnitViews:
    """Tensors cut into views for torch's operations, which know whole tensors and rows only. No view is empty."""

    def __init__(self, tensors: list[Tensor], forms: list[Form], firsts: list[int]) -> None:
        self.wholes: list[Tensor] = []  # Each is one unit.
        self.whole_units: list[int] = []
        self.matrices: list[Tensor] = []  # Their rows are consecutive units.
        self._first_rows: list[int] = []
        self.wrapping: list[tuple[Tensor, Tensor]] = []  # Matrices whose units start over, with the unit of each row.
        for tensor, form, first in zip(tensors, forms, firsts, strict=True):
            size = tensor.numel()
            length = form.length if isinstance(form, Stretch) else size
            if not length:
                continue
            if isinstance(form, Stretch) and length != size:
                tensor = tensor.narrow(0, form.offset, length)
            if form == 1 or (isinstance(form, Stretch) and form.rows == 1):
                self.wholes.append(tensor)
                self.whole_units.append(first)
            elif isinstance(form, Stretch):
                self._add_stretch(tensor, form, first)
            else:
                self.matrices.append(tensor if tensor.ndim > 1 else tensor.unsqueeze(1))
                self._first_rows.append(first)

    def row_units(self) -> Tensor:
        """The unit of each row of `matrices`, one matrix after another."""
        counts = [matrix.shape[0] for matrix in self.matrices]
        before = list(accumulate([0, *counts]))
        total = before.pop()
        device = float64_device(self.matrices[0].device)
        shifts = tuple([first - done for first, done in zip(self._first_rows, before, strict=True)])
        lengths = vector(tuple(counts), torch.int64, device)
        repeated = vector(shifts, torch.int64, device).repeat_interleave(lengths, output_size=total)
        return repeated.add_(torch.arange(total, device=device))

    def _add_stretch(self, elements: Tensor, stretch: Stretch, first: int) -> None:
        """Add up to three matrices: the end of a row, whole rows, and the start of a row."""
        start = stretch.start
        width = stretch.width
        head = min(-start % width, len(elements))
        body = (len(elements) - head) // width * width
        for part in elements.split([head, body, len(elements) - head - body]):
            if not len(part):
                continue
            matrix = part.view(-1, min(width, len(part)))
            row = start // width % stretch.rows
            if row + len(matrix) <= stretch.rows:
                self.matrices.append(matrix)
                self._first_rows.append(first + row)
            else:
                rows = torch.arange(row, row + len(matrix), device=matrix.device) % stretch.rows
                self.wrapping.append((matrix, rows + first))
            start += len(part)
