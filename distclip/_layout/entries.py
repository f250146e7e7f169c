"""The model's tensors that this rank has a piece of, as the entries of vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch

from distclip._kernels import Stretch
from distclip._layout import dtensor
from distclip._layout.collect import Key
from distclip._layout.groups import Sharding
from distclip._layout.layout import Layout, Piece

_Item = TypeVar("_Item")


class Run(NamedTuple):
    """Neighbouring entries that are laid out alike. A *unit* is a whole tensor, or one index of its first dimension."""

    sharding: Sharding
    ndim: int  # of tensors whose units are rows, else 0
    entries: int
    units: int
    most_units: int | None  # on any rank. None: ranks cannot know


class Entries:
    """They come bucket by bucket, so that a bucket's share of a vector is one slice. `rows` also sorts by `ndim`."""

    def __init__(self, layout: Layout, rows: bool) -> None:
        self._layout = layout
        self.params = [param for params in layout.buckets.values() for param in params]
        self.runs = [Run(key, 0, len(params), len(params), len(params)) for key, params in layout.buckets.items()]
        self._pieces: list[Piece] | None = None  # Left out while each parameter is one entry, in its place.
        self._holders: list[int] | None = None
        self.row_counts: list[int] = []
        if rows or layout.collection.flats:
            self._cut_into_pieces(rows)
        self.count = sum([run.entries for run in self.runs])

    def _cut_into_pieces(self, rows: bool) -> None:
        self._pieces, self._holders, self.runs = [], [], []
        places = {id(param): place for place, param in enumerate(self.params)}
        with dtensor.quick_attributes():
            for sharding, params in self._layout.buckets.items():
                by_ndim: dict[int, list[tuple[Piece, torch.Size]]] = {}
                for piece in self._layout.pieces(params):
                    shape = piece.shape
                    by_ndim.setdefault(len(shape) if rows and len(shape) > 1 else 0, []).append((piece, shape))
                for ndim, members in by_ndim.items():
                    counts = [_row_count(piece) if ndim else 1 for piece, _ in members]
                    most = _most_rows(sharding, [shape for _, shape in members]) if ndim else len(members)
                    self.runs.append(Run(sharding, ndim, len(members), sum(counts), most))
                    self.row_counts += counts
                    self._pieces += [piece for piece, _ in members]
                    self._holders += [places[id(piece.param)] for piece, _ in members]

    def pieces(self) -> list[Piece]:
        return [Piece(param) for param in self.params] if self._pieces is None else self._pieces

    def keys(self) -> list[Key]:
        return [(id(param), 0) for param in self.params] if self._pieces is None else [p.key for p in self._pieces]

    def of_holders(self, items: list[_Item]) -> list[_Item]:
        """From an item for each of `params` to one for each entry."""
        return items if self._holders is None else [items[holder] for holder in self._holders]

    def forms(self, rows: bool) -> list[int | Stretch] | None:
        """How each entry lies in its holder, as one unit or as `rows`."""
        if self._pieces is None:
            return None
        counts = self.row_counts if rows else [1] * self.count
        return [
            count if part is None else Stretch(part.offset, part.length, part.start, max(part.row_stride, 1), count)
            for (_, _, part), count in zip(self._pieces, counts, strict=True)
        ]

    def in_model_order(self) -> Sequence[int]:
        """The entries in the order of `named_grad_norms`, or of the list that was given."""
        layout = self._layout
        if self._pieces is None and len(layout.buckets) < 2:
            return range(self.count)
        listed = layout.collection.homes() if layout.collection.flats else [(id(p), 0) for p in layout.params]
        turn = {key: place for place, key in enumerate(listed)}
        turns = [turn.get(key, len(turn)) for key in self.keys()]
        return sorted(range(self.count), key=turns.__getitem__)

    def names(self) -> list[str | None]:
        """The name of each entry in the module that holds it."""
        homes = self._layout.homes()
        return [homes[key][1] if key in homes else None for key in self.keys()]


def _row_count(piece: Piece) -> int:
    return dtensor.local(piece.param).shape[0] if piece.original is None else piece.original.shape[0]


def _most_rows(sharding: Sharding, shapes: list[torch.Size]) -> int | None:
    rows = [shape[0] for shape in shapes]
    for cut in sharding.cuts:
        if cut.dim in (0, -len(shapes[0])):
            if cut.stripes is None:
                return None
            rows = [cut.stripes * -(-count // (cut.stripes * cut.axis.size)) for count in rows]
    return sum(rows)
