"""Adaptive gradient clipping on any layout. A *unit* is a tensor or, unit-wise, one index of its first dimension."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from distclip import _compat
from distclip._arguments import Source
from distclip._kernels import apply, exact, measure
from distclip._layout.collect import Collection
from distclip._layout.groups import Sharding
from distclip._layout.layout import Layout, Piece
from distclip._norms import dense, result_device, slot_of
from distclip._reduce import exchange
from distclip._reduce.gradients import local_gradients, local_values
from distclip._reduce.plan import Message, Slot


@dataclass
class _Batch:
    """Pieces whose units are summed over the same groups, and so share a slot."""

    slot: Slot
    by_row: bool
    pieces: list[Piece] = field(default_factory=list)
    most_units: int | None = 0  # on any rank. None: ranks cannot know


class Units:
    """The units of one call: `measure` communicates, `factors` is arithmetic, `apply_` is local."""

    def __init__(self, layout: Layout, unitwise: bool, excluded: set[tuple[int, int]]) -> None:
        self._layout, self._device = layout, result_device(layout)
        batches: list[_Batch] = []
        for sharding, params in layout.buckets.items():
            whole = _Batch(slot_of(sharding), by_row=False)
            by_rank: dict[int, _Batch] = {}
            for piece in layout.pieces(params):
                if excluded and piece.key in excluded:
                    continue
                rank = len(piece.shape) if unitwise else 0
                if rank < 2:
                    whole.pieces.append(piece)
                    continue
                if rank not in by_rank:
                    by_rank[rank] = _Batch(_row_slot(sharding, rank), by_row=True)
                batch, most = by_rank[rank], _most_rows(sharding, piece.shape)
                batch.pieces.append(piece)
                batch.most_units = None if most is None or batch.most_units is None else batch.most_units + most
            whole.most_units = len(whole.pieces)
            batches += [batch for batch in (whole, *by_rank.values()) if batch.pieces]
        # Units that lie whole on this rank need no message.
        self._shared = [batch for batch in batches if batch.slot.summed]
        self._batches = self._shared + [batch for batch in batches if not batch.slot.summed]

    def messages(self) -> tuple[Message, ...]:
        layout = self._layout
        bounded = all(batch.most_units is not None for batch in self._shared)
        may_merge = bounded and layout.pipeline is None and not layout.private
        return exchange.each_plan(tuple(batch.slot for batch in self._shared), layout.private, may_merge, False)

    def measure(self, foreach: bool | None = None) -> None:
        values = {index: self._squares(batch, foreach) for index, batch in enumerate(self._batches)}
        exchange.run(self.messages(), values, "sum", [2 * (batch.most_units or 0) for batch in self._shared])
        self._norms = [values[index].sqrt().view(2, len(values[index]) // 2) for index in range(len(self._batches))]

    def factors(self, clip: float, pmin: float) -> list[Tensor]:
        """min(1, max(|p|, pmin) * clip / |g|) for each unit. A zero gradient gets 1, even under a limit of zero."""
        return [
            (norms.clamp(min=pmin) * clip / grad_norms).clamp(max=1).masked_fill(grad_norms == 0, 1)
            for grad_norms, norms in self._norms
        ]

    def _squares(self, batch: _Batch, foreach: bool | None) -> Tensor:
        """The local squared norms of the gradients' units, followed by those of the parameters'."""
        # A parameter's norm matters only if some rank may hold a gradient for it.
        shared = bool(batch.slot.summed)
        values = [p.value if p.grad is not None or (shared and p.param.requires_grad) else None for p in batch.pieces]
        sides = [piece.grad for piece in batch.pieces], values
        if not batch.by_row:
            return torch.cat([measure.powers([dense(t) for t in side], 2.0, self._device, foreach) for side in sides])
        return torch.cat([self._rows(p, t) for side in sides for p, t in zip(batch.pieces, side, strict=True)])

    def _rows(self, piece: Piece, tensor: Tensor | None) -> Tensor:
        if tensor is not None and piece.original is None and not _compat.is_sparse(tensor):
            return measure.row_squares(tensor, self._device)
        squares = torch.zeros(_row_count(piece), dtype=torch.float64, device=self._device)
        for runs, rows in [] if tensor is None else _runs(piece, tensor):
            squares.index_add_(0, rows.to(self._device), measure.row_squares(runs, self._device))
        return squares

    def apply_(self, factors: list[Tensor], foreach: bool | None = None) -> None:
        for batch, vector in zip(self._batches, factors, strict=True):
            if not batch.by_row:
                apply.scale_each_([dense(piece.grad) for piece in batch.pieces], vector, foreach)
                continue
            for piece, part in zip(batch.pieces, vector.split([_row_count(p) for p in batch.pieces]), strict=True):
                if piece.grad is None:
                    continue
                if piece.original is None and not _compat.is_sparse(piece.grad):
                    apply.scale_rows_(piece.grad, part)
                else:
                    for runs, rows in _runs(piece, piece.grad):
                        apply.scale_rows_(runs, part[rows.to(part.device)])


class PlainTensors:
    """`Units` for whole, unsharded tensors, with the bits of the formula evaluated in each tensor's own dtype."""

    def __init__(self, layout: Layout, excluded: set[tuple[int, int]]) -> None:
        self._params = [param for param in layout.params if param.grad is not None and (id(param), 0) not in excluded]

    def measure(self, foreach: bool | None) -> None:
        self._pairs = exact.norm_pairs(local_values(self._params), local_gradients(self._params), foreach)

    def factors(self, clip: float, pmin: float) -> list[Tensor]:
        ratios = [pair.grad_norms / (pair.param_norms.clamp(min=pmin) * clip) for pair in self._pairs]
        return [ratio.clamp(min=1).reciprocal() for ratio in ratios]

    def apply_(self, factors: list[Tensor], foreach: bool | None) -> None:
        for pair, vector in zip(self._pairs, factors, strict=True):
            exact.scale_each_(pair.grads, vector, foreach)


def excluded_keys(collection: Collection, exclude: list[Source]) -> set[tuple[int, int]]:
    return collection.select("exclude", exclude) if exclude else set()


def _row_slot(sharding: Sharding, rank: int) -> Slot:
    """A cut along the first dimension leaves rows whole. Only the other cuts call for a sum."""
    across = [cut for cut in sharding.cuts if cut.dim in (0, -rank)]
    summed = tuple(cut.axis for cut in sharding.cuts if cut.dim not in (0, -rank))
    return Slot(summed, sharding.private, sharding.home, tuple(cut.axis for cut in across))


def _most_rows(sharding: Sharding, shape: torch.Size) -> int | None:
    rows = shape[0]
    for cut in sharding.cuts:
        if cut.dim in (0, -len(shape)):
            if cut.stripes is None:
                return None
            rows = cut.stripes * -(-rows // (cut.stripes * cut.axis.size))
    return rows


def _row_count(piece: Piece) -> int:
    return len(piece.value) if piece.original is None else piece.shape[0]


def _runs(piece: Piece, tensor: Tensor) -> list[tuple[Tensor, Tensor]]:
    """View a sparse tensor or an FSDP1 stretch as runs of elements, each inside one row, and give those rows."""
    if piece.original is None:
        if tensor.layout not in (torch.sparse_coo, torch.sparse_csr):
            raise ValueError(f"Unit-wise AGC cannot find the rows of a {tensor.layout} tensor; use COO or CSR.")
        return [(tensor.values().unsqueeze(-1), tensor.to_sparse_coo().coalesce().indices()[0])]
    if not len(tensor):
        return []
    start, width = piece.original.start, piece.original.row_stride
    head = min(-start % width, len(tensor))
    body = (len(tensor) - head) // width * width
    found = []
    for part in tensor.split([head, body, len(tensor) - head - body]):
        if len(part):
            runs = part.view(-1, min(width, len(part)))
            rows = torch.arange(start // width, start // width + len(runs), device=tensor.device) % piece.shape[0]
            found.append((runs, rows))
            start += len(part)
    return found
