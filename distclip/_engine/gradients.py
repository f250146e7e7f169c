"""The local gradients of one call, settled and ready for the kernels."""

from __future__ import annotations

import math
from typing import cast

import torch
from torch import Tensor

from distclip._kernels import Batch, ExactBatch, Units, wide_norm_of_norms
from distclip._layout import dtensor
from distclip._layout.collect import Key
from distclip._layout.entries import Entries
from distclip._layout.gradients import dense_values, each_gradient, local_tensor, misplaced_parameters, unshare_
from distclip._layout.layout import Layout
from distclip._reduce.redistribute import put_in_place_


class Gradients:
    """Making one redistributes each gradient that is placed unlike its parameter, and coalesces the sparse ones.

    Args:
        exact: Read and write with torch's bits.
        unshare: Give gradients that share memory their own.
        themselves: Take the layout's tensors in place of their gradients.
    """

    def __init__(
        self,
        layout: Layout,
        foreach: bool | None = None,
        *,
        exact: bool = False,
        unshare: bool = False,
        themselves: bool = False,
    ) -> None:
        self._layout, self.foreach, self._exact, self.themselves = layout, foreach, exact, themselves
        self._params: list[Tensor] = []
        for params in layout.buckets.values():
            self._params += params
        self._count = len(self._params)
        self._params += layout.watched
        self._batch: Batch | None = None
        self._units: dict[bool, Units] = {}
        if themselves:
            self._each: list[Tensor | None] = [local_tensor(tensor) for tensor in self._params]
            self._dense = False
        else:
            self._settle()
        self._stored = self._stored_in(self._each)
        if unshare and (layout.watched or self.all().overlaps()) and unshare_(self._params, self._stored):
            self._settle()
            self._stored, self._batch = self._stored_in(self._each), None

    def _settle(self) -> None:
        ready = dtensor.ready_gradients(self._params)
        if ready is None and (misplaced := misplaced_parameters(self._params)):
            if len(misplaced) > 1:
                self._layout.require_order("its Partial gradients must be summed in one order")
            put_in_place_(misplaced)
        self._each, self._dense = each_gradient(self._params) if ready is None else ready, ready is not None

    def _stored_in(self, grads: list[Tensor | None]) -> list[Tensor]:
        present = [grad for grad in grads if grad is not None]
        return present if self._dense else [dense_values(grad) for grad in present]

    def all(self) -> Batch:
        """Those that are to be clipped."""
        if self._batch is None:
            stored = self._stored_in(self._each[: self._count]) if self._layout.watched else self._stored
            self._batch = (ExactBatch if self._exact else Batch)(stored, self.foreach)
        return self._batch

    def shares(self) -> tuple[list[Batch], list[Batch]]:
        """Those that count toward the norm, for each bucket, and the duplicates, which do not."""
        layout = self._layout
        if len(layout.buckets) == 1 and not layout.duplicates:
            return [self.all()], []
        duplicates: list[Tensor | None] = []
        counted, start = [], 0
        for params in layout.buckets.values():
            grads = self._each[start : start + len(params)]
            start += len(params)
            if layout.duplicates:
                pairs = list(zip(params, grads, strict=True))
                duplicates += [grad for param, grad in pairs if id(param) in layout.duplicates]
                grads = [grad for param, grad in pairs if id(param) not in layout.duplicates]
            counted.append(Batch(self._stored_in(grads), self.foreach))
        return counted, [Batch(self._stored_in(duplicates), self.foreach)] if duplicates else []

    def watched(self) -> Batch:
        return Batch(self._stored_in(self._each[self._count :]))

    def each(self) -> list[Tensor | None]:
        """One for each of `Entries.params`."""
        return self._each[: self._count]

    def units(self, entries: Entries, rows: bool) -> Units:
        if rows not in self._units:
            self._units[rows] = Units(entries.of_holders(self.each()), entries.forms(rows), self.foreach)
        return self._units[rows]

    def some(self, entries: Entries, chosen: tuple[int, ...]) -> Batch:
        grads, pieces = entries.of_holders(self.each()), entries.pieces()
        parts = [pieces[entry].part_of(grad) for entry in chosen if (grad := grads[entry]) is not None]
        return Batch([dense_values(part) for part in parts], self.foreach)

    def with_weights(self, excluded: set[Key]) -> tuple[ExactBatch, list[Tensor]]:
        """Plain gradients, for writes with torch's bits, and their parameters."""
        pairs = [
            (param, grad)
            for param, grad in zip(self._params, self._each, strict=True)
            if grad is not None and not (excluded and (id(param), 0) in excluded)
        ]
        weights = [param if self._dense else dense_values(local_tensor(param)) for param, _ in pairs]
        return ExactBatch(self._stored_in([grad for _, grad in pairs]), self.foreach), weights

    def norm_of_norms(self, order: float) -> Tensor:
        """torch's formula on plain tensors: with its bits if `exact`, else in float64."""
        if self._dense or not (order < 0 or order == math.inf):
            return cast(ExactBatch, self.all()).norm(order) if self._exact else wide_norm_of_norms(self._stored, order)
        # The zeros that a sparse tensor leaves out decide a negative order, and an inf norm needs one element.
        wholes = [grad for grad in self._each if grad is not None]
        parts = [
            part.new_zeros(1)
            if whole.layout != torch.strided and part.numel() < (whole.numel() if order < 0 else 1)
            else part
            for whole, part in zip(wholes, self._stored, strict=True)
        ]
        return ExactBatch(parts, self.foreach).norm(order) if self._exact else wide_norm_of_norms(parts, order)

    def exist(self) -> bool:
        return bool(self._stored)
