"""A `Tiling` divides a list of tensors among a launch's programs. It depends on sizes and forms, not on addresses.

Each tensor or stretch is a *segment*: a matrix whose first row may start late and whose last may end early. One unit
is a matrix of one row. A program takes up to `height` rows and up to `CHUNK` columns, so a row may have several
*parts*, whose partial results a second launch *folds*.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from distclip._kernels.devices import CPU, upload
from distclip._kernels.forms import Form, Stretch

CHUNK = 16384
BLOCK = 4096  # Elements that a program loads at once, as 1, 4, 32 or 256 rows.
WIDE = 4  # rows at once, if they have at least 1024 columns
MEDIUM = 32  # rows at once, if they have at least 65
NARROW = 256  # rows at once, if they have fewer


class SegmentField(IntEnum):
    """The columns of `Tiling.segments`."""

    LENGTH = 0
    WIDTH = 1
    SKIP = 2  # columns that the first row lacks
    UNIT = 3  # of the first row
    HEIGHT = 4
    PARTS = 5
    PROGRAM = 6  # the segment's first program
    PARTIAL = 7  # its first partial result
    FOLD = 8  # its first fold


class Segment(NamedTuple):
    offset: int
    length: int
    width: int
    skip: int
    unit: int


class Tiling(NamedTuple):
    segments: Tensor
    owners: Tensor  # the segment of each program
    fold_owners: Tensor
    programs: int
    partials: int
    folds: int
    has_rows: bool
    offsets: list[int]
    lengths: list[int]


def segment(size: int, form: Form, first: int) -> Segment | None:
    """None if the units do not follow one another, or if the form would lead outside the tensor or its units."""
    if not isinstance(form, Stretch):
        if size and (form < 1 or size % form):
            return None
        return Segment(0, size, size // form if size else 1, 0, first)
    offset, length, start, width, rows = form
    if not length:
        return Segment(0, 0, 1, 0, first)
    if min(form) < 0 or offset + length > size:
        return None
    if rows == 1:
        return Segment(offset, length, length, 0, first)
    if not (width and rows) or start % (width * rows) + length > width * rows:
        return None
    return Segment(offset, length, width, start % width, first + start // width % rows)


def tile(
    sizes: tuple[int, ...], forms: tuple[Form, ...] | None, firsts: tuple[int, ...] | None, device: torch.device
) -> Tiling | None:
    """Without `forms` each tensor is one unit, and without `firsts` they are numbered from zero."""
    if forms is None:
        length = _on_host(sizes)
        offset = skip = torch.zeros_like(length)
        width = length.clamp(min=1)
        unit = torch.arange(len(sizes), device=CPU) if firsts is None else _on_host(firsts)
    else:
        segments = list(map(segment, sizes, forms, firsts or ()))
        if None in segments:
            return None
        offset, length, width, skip, unit = _on_host(segments).unbind(1)
    rows = _ceil(skip + length, width)
    parts = _ceil(width, CHUNK)
    height = torch.where(width >= BLOCK // WIDE, WIDE, torch.where(width > BLOCK // MEDIUM // 2, MEDIUM, NARROW))
    height = height.masked_fill((skip == 0) & (length <= width), 1)
    programs = _ceil(rows, height) * parts
    folds = rows * (parts > 1)
    counts = torch.stack([programs, folds * parts, folds], 1)
    table = torch.cat([torch.stack([length, width, skip, unit, height, parts], 1), counts.cumsum(0) - counts], 1)
    all_programs, all_partials, all_folds = counts.sum(0).tolist()
    owners = upload(torch.cat([torch.repeat_interleave(programs.int()), torch.repeat_interleave(folds.int())]), device)
    return Tiling(
        segments=upload(table, device),
        owners=owners,
        fold_owners=owners[all_programs:],
        programs=all_programs,
        partials=all_partials,
        folds=all_folds,
        has_rows=bool(height.max() > 1),
        offsets=offset.tolist(),
        lengths=length.tolist(),
    )


def _on_host(numbers: object) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device=CPU)


def _ceil(dividend: Tensor, divisor: Tensor | int) -> Tensor:
    return (dividend + divisor - 1) // divisor
