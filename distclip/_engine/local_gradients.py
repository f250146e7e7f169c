"""`LocalGradients` holds this rank's pieces of one call's gradients, and hands them to the kernels in batches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from distclip._kernels import Batch, ExactBatch, Units, wide_norm_of_norms
from distclip._layout import dtensor
from distclip._layout.local_tensors import dense_values, each_gradient, local_tensor, misplaced_parameters, unshare_
from distclip._layout.rows import Key
from distclip._layout.table import ParameterTable
from distclip._reduce.redistribute import put_in_place_


class LocalGradients:
    """The constructor redistributes each gradient that is placed unlike its parameter, and coalesces the sparse ones.

    Args:
        exact: Read and write with torch's own arithmetic, to match it bit for bit.
        unshare: Give gradients that share memory their own.
        tensors_are_grads: Take the table's tensors in place of their gradients.
    """

    def __init__(
        self,
        table: ParameterTable,
        foreach: bool | None = None,
        *,
        exact: bool = False,
        unshare: bool = False,
        tensors_are_grads: bool = False,
    ) -> None:
        self._table = table
        self.foreach = foreach
        self._exact = exact
        self.tensors_are_grads = tensors_are_grads
        self._params = table.params_by_bucket + table.stepped_only
        self._count = len(table.params_by_bucket)
        self._by_row: list[Tensor | None] | None = None
        self._batch: Batch | None = None
        self._units: dict[bool, Units] = {}
        if tensors_are_grads:
            self._each: list[Tensor | None] = [local_tensor(tensor) for tensor in self._params]
            self._dense = False
        else:
            self._settle()
        self._stored = self._stored_in(self._each)
        may_share_memory = unshare and (table.stepped_only or self.all().overlaps())
        if may_share_memory and unshare_(self._params, self._stored):
            self._settle()
            self._stored = self._stored_in(self._each)
            self._batch = None

    def _settle(self) -> None:
        """Fetch each parameter's local gradient, and note whether all are known to be dense."""
        # The usual case, in which every gradient is dense and in place, takes one quick pass.
        ready = dtensor.ready_gradients(self._params)
        self._dense = ready is not None
        if ready is not None:
            self._each = ready
            return
        misplaced = misplaced_parameters(self._params)
        if len(misplaced) > 1:
            self._table.require_order("its Partial gradients must be summed in one order")
        if misplaced:
            put_in_place_(misplaced)
        self._each = each_gradient(self._params)

    def _stored_in(self, grads: list[Tensor | None]) -> list[Tensor]:
        """Drop the missing gradients, and replace each sparse one by the values that it stores."""
        present = [grad for grad in grads if grad is not None]
        return present if self._dense else [dense_values(grad) for grad in present]

    def all(self) -> Batch:
        """Return the gradients that are to be clipped."""
        if self._batch is None:
            stored = self._stored_in(self._each[: self._count]) if self._table.stepped_only else self._stored
            self._batch = ExactBatch(stored, self.foreach) if self._exact else Batch(stored, self.foreach)
        return self._batch

    def by_bucket(self) -> tuple[list[Batch], list[Batch]]:
        """Return each bucket's gradients that count toward the norm, and then the duplicates, which do not."""
        table = self._table
        if len(table.buckets) == 1 and not table.duplicates:
            return [self.all()], []
        duplicates: list[Tensor | None] = []
        counted = []
        start = 0
        for params in table.buckets.values():
            grads = self._each[start : start + len(params)]
            start += len(params)
            if table.duplicates:
                pairs = list(zip(params, grads, strict=True))
                duplicates += [grad for param, grad in pairs if id(param) in table.duplicates]
                grads = [grad for param, grad in pairs if id(param) not in table.duplicates]
            counted.append(Batch(self._stored_in(grads), self.foreach))
        uncounted = [Batch(self._stored_in(duplicates), self.foreach)] if duplicates else []
        return counted, uncounted

    def stepped_only(self) -> Batch:
        """Return the gradients that an optimizer steps and this call does not clip."""
        return Batch(self._stored_in(self._each[self._count :]))

    def each(self) -> list[Tensor | None]:
        """Return a gradient or `None` for each of the table's `params_by_bucket`."""
        return self._each[: self._count]

    def units(self, unitwise: bool) -> Units:
        if unitwise not in self._units:
            forms = self._table.forms(unitwise)
            # Where the units are the whole dense tensors, they can reuse the batch that exists.
            batch = self.all() if self._dense and forms is None else None
            self._units[unitwise] = Units(self._for_each_row(), forms, self.foreach, batch)
        return self._units[unitwise]

    def of_rows(self, chosen: Sequence[int]) -> Batch:
        grads = self._for_each_row()
        if not self._table.joins_parameters:
            return self.all().part(self._stored_in([grads[row] for row in chosen]))
        rows = self._table.rows
        pairs = [(rows[index], grads[index]) for index in chosen]
        parts = [row.part_of(grad) for row, grad in pairs if grad is not None]
        return self.all().part([dense_values(part) for part in parts])

    def _for_each_row(self) -> list[Tensor | None]:
        if self._by_row is None:
            self._by_row = self._table.for_each_row(self.each())
        return self._by_row

    def with_weights(self, excluded: set[Key]) -> tuple[ExactBatch, list[Tensor]]:
        """Return an exact batch of the plain gradients that are not excluded, and their parameters."""
        pairs = [
            (param, grad)
            for param, grad in zip(self._params, self._each, strict=True)
            if grad is not None and not (excluded and id(param) in excluded)
        ]
        weights = [param if self._dense else dense_values(local_tensor(param)) for param, _ in pairs]
        return ExactBatch(self._stored_in([grad for _, grad in pairs]), self.foreach), weights

    def norm_of_norms(self, order: float, dtype: torch.dtype | None = None) -> Tensor:
        """Take the norm of plain tensors by torch's formula: with its arithmetic if `exact`, else in float64."""
        if self._dense or not (order < 0 or order == math.inf):
            if self._exact:
                return cast(ExactBatch, self.all()).norm(order, dtype)
            return wide_norm_of_norms(self._stored, order)
        # The zeros that a sparse tensor leaves out decide a negative order, and an inf norm needs one element.
        wholes = [grad for grad in self._each if grad is not None]
        parts = []
        for whole, stored in zip(wholes, self._stored, strict=True):
            needed = whole.numel() if order < 0 else 1
            lacks_a_zero = whole.layout != torch.strided and stored.numel() < needed
            parts.append(stored.new_zeros(1) if lacks_a_zero else stored)
        if self._exact:
            return ExactBatch(parts, self.foreach).norm(order, dtype)
        return wide_norm_of_norms(parts, order)

    def exist(self) -> bool:
        return bool(self._stored)
