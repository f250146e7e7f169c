"""The parameter table has a `Row` for each tensor of the model that this rank holds a piece of."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from distclip._layout import dtensor
from distclip._layout.adapters.adapter import Original
from distclip._layout.sharding import Sharding

Key: TypeAlias = int | tuple[int, int]  # tells rows apart


def key_of(param_id: int, position: int) -> Key:
    """Most parameters have one row, and their bare ids are quicker to look up."""
    return (param_id, position) if position else param_id


def holder_of(key: Key) -> int:
    """The id of the row's parameter."""
    return key if isinstance(key, int) else key[0]


class Row(NamedTuple):
    param: Tensor  # the tensor whose `.grad` holds the gradient. Many rows may share a flat parameter.
    position: int = 0  # inside a flat parameter
    original: Original | None = None  # set where the piece is a stretch of the flattened tensor

    @property
    def key(self) -> Key:
        return key_of(id(self.param), self.position)

    @property
    def shape(self) -> torch.Size:
        """The shape before any wrapper cut the tensor. A lazy layer that has never run has no elements."""
        if self.original is not None:
            return self.original.shape
        if isinstance(self.param, nn.UninitializedParameter):
            return torch.Size([0])
        spec = None if isinstance(self.param, DTensor) else dtensor.hidden_spec(self.param)
        return self.param.shape if spec is None else spec.shape

    @property
    def value(self) -> Tensor:
        """This rank's piece of the weights."""
        if isinstance(self.param, nn.UninitializedParameter):
            return torch.empty(0)
        return self.part_of(dtensor.local(self.param))

    @property
    def grad(self) -> Tensor | None:
        """This rank's piece of the gradient."""
        return None if self.param.grad is None else self.part_of(dtensor.local(self.param.grad))

    def part_of(self, local: Tensor) -> Tensor:
        return local if self.original is None else local.narrow(0, self.original.offset, self.original.length)


class RowRun(NamedTuple):
    """Neighbouring rows that are split alike, so that their norms are one slice of a message.

    A *unit* is what gets a factor of its own: a whole tensor or, in unit-wise AGC, one index of its first dimension.
    """

    sharding: Sharding
    ndim: int  # of tensors that have a unit for each index, else 0
    rows: int
    units: int
    most_units: int | None  # on any rank. None: ranks cannot know

    @staticmethod
    def of_tensors(sharding: Sharding, count: int) -> RowRun:
        """Tensors that are one unit each."""
        return RowRun(sharding, ndim=0, rows=count, units=count, most_units=count)


def cut_into_runs(sharding: Sharding, rows: list[Row], unitwise: bool) -> list[tuple[RowRun, list[Row], list[int]]]:
    """The runs among rows of one sharding, each with its rows and their numbers of units."""
    if not unitwise:
        return [(RowRun.of_tensors(sharding, len(rows)), rows, [1] * len(rows))]
    by_ndim: dict[int, list[Row]] = {}
    for row in rows:
        ndim = len(row.shape)
        by_ndim.setdefault(ndim if ndim > 1 else 0, []).append(row)
    runs = []
    for ndim, members in by_ndim.items():
        counts = [_local_units(row) if ndim else 1 for row in members]
        most = _most_units(sharding, [row.shape for row in members]) if ndim else len(members)
        runs.append((RowRun(sharding, ndim, len(members), sum(counts), most), members, counts))
    return runs


def _local_units(row: Row) -> int:
    return dtensor.local(row.param).shape[0] if row.original is None else row.original.shape[0]


def _most_units(sharding: Sharding, shapes: list[torch.Size]) -> int | None:
    units = [shape[0] for shape in shapes]
    for cut in sharding.cuts:
        if cut.dim in (0, -len(shapes[0])):
            if cut.stripes is None:
                return None
            pieces = cut.stripes * cut.axis.size
            units = [cut.stripes * ((count + pieces - 1) // pieces) for count in units]
    return sum(units)
