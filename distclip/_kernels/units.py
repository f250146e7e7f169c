"""Tensors that are read and scaled unit by unit."""

from __future__ import annotations

import functools
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from distclip._kernels import choice
from distclip._kernels.constants import vector
from distclip._kernels.devices import wide
from distclip._kernels.foreach import Foreach
from distclip._kernels.forms import Form, Stretch
from distclip._kernels.triton.group import Triton
from distclip._kernels.triton.launches import ORDERS, Launcher

_Item = TypeVar("_Item")


class Units:
    """Local tensors, divided as `forms` say; by default each is one unit. It lasts for one call.

    A `None` has zeros and is not written. A sparse tensor must be coalesced.
    """

    def __init__(
        self, tensors: list[Tensor | None], forms: list[Form] | None = None, foreach: bool | None = None
    ) -> None:
        self._foreach, self._whole = foreach, forms is None
        self._found: list[_Part] | None = None
        self._forms: list[Form] = [1] * len(tensors) if forms is None else forms
        if forms is None:
            self._firsts = list(range(len(tensors) + 1))
        else:
            self._firsts = list(accumulate([0, *[form.rows if isinstance(form, Stretch) else form for form in forms]]))
        self._count = self._firsts.pop()
        self._tensors = [tensor for tensor in tensors if tensor is not None]
        if len(self._tensors) < len(tensors):
            self._keep([tensor is not None for tensor in tensors])
        self._sparse: list[tuple[Tensor, Form, int]] = []
        if any(layout != torch.strided for layout in {tensor.layout for tensor in self._tensors}):
            self._set_sparse_aside()

    def powers(self, order: float, device: torch.device) -> Tensor:
        """The precise power of each unit, in float64. Rows have order 2 only."""
        powers = torch.zeros(self._count, dtype=torch.float64, device=device)
        for part in self._parts():
            part.read_into(powers, order)
        return powers

    def scale_(self, factors: Tensor) -> None:
        """Multiply each unit by its own entry of `factors`."""
        if factors.shape != (self._count,):  # A kernel would read past its end.
            raise ValueError(f"There are {self._count} units, but the factors have shape {tuple(factors.shape)}.")
        for part in self._parts():
            part.scale_(factors)

    def _keep(self, wanted: list[bool]) -> None:
        self._forms = [form for form, keep in zip(self._forms, wanted, strict=True) if keep]
        self._firsts = [first for first, keep in zip(self._firsts, wanted, strict=True) if keep]

    def _set_sparse_aside(self) -> None:
        for tensor, form, first in zip(self._tensors, self._forms, self._firsts, strict=True):
            if tensor.layout != torch.strided and form != 1:
                if tensor.layout not in (torch.sparse_coo, torch.sparse_csr):
                    raise ValueError(f"Unit-wise AGC cannot find the rows of a {tensor.layout} tensor; use COO or CSR.")
                self._sparse.append((tensor, form, first))
        stays = [t.layout == torch.strided or form == 1 for t, form in zip(self._tensors, self._forms, strict=True)]
        kept = [tensor for tensor, keep in zip(self._tensors, stays, strict=True) if keep]
        self._tensors = [tensor if tensor.layout == torch.strided else tensor.values() for tensor in kept]
        self._keep(stays)

    def _parts(self) -> list[_Part]:
        if self._found is None:
            self._found = self._with_triton() if choice.may_choose_triton() else self._plain(None)
            for tensor, _, first in self._sparse:
                rows = tensor.to_sparse_coo().coalesce().indices()[0]
                self._found += _scattered(tensor.values().unsqueeze(-1), rows + first, self._foreach)
        return self._found

    def _with_triton(self) -> list[_Part]:
        parts: list[_Part] = []
        left: list[int] = []
        for group, places in choice.groups(self._tensors, self._foreach, with_indices=True):
            if not isinstance(group, Triton):
                left += places
                continue
            forms = None if self._whole else _at(self._forms, places)
            launcher, unfit = group.for_units(forms, _at(self._firsts, places))
            if unfit:
                left += [places[index] for index in unfit]
                places = [places[index] for index in sorted(set(range(len(places))).difference(unfit))]
            if launcher is not None:  # No reference leads back to `self`, or gradients would wait for the collector.
                lists = _at(self._tensors, places), _at(self._forms, places), _at(self._firsts, places)
                parts.append(_Tabled(launcher, group.device, functools.partial(_plain_parts, *lists, self._foreach)))
        return parts + self._plain(sorted(left)) if left else parts

    def _plain(self, places: list[int] | None) -> list[_Part]:
        tensors, forms, firsts = _at(self._tensors, places), _at(self._forms, places), _at(self._firsts, places)
        return _plain_parts(tensors, forms, firsts, self._foreach)


class _Part(Protocol):
    """Some of the tensors. Both vectors cover all units."""

    def read_into(self, powers: Tensor, order: float) -> None: ...
    def scale_(self, factors: Tensor) -> None: ...


class _Tabled(NamedTuple):
    """Tensors that one launch serves, whatever their forms."""

    launcher: Launcher
    device: torch.device
    otherwise: Callable[[], list[_Part]]

    def read_into(self, powers: Tensor, order: float) -> None:
        if order not in ORDERS or (order != 2 and self.launcher.has_rows):
            for part in self.otherwise():
                part.read_into(powers, order)
        elif powers.device == self.device:
            self.launcher.read_units(powers, order)
        else:
            own = torch.zeros_like(powers, device=self.device)
            self.launcher.read_units(own, order)
            powers.add_(own.to(powers.device))

    def scale_(self, factors: Tensor) -> None:
        if self.launcher.overlaps:
            for part in self.otherwise():
                part.scale_(factors)
        else:
            self.launcher.scale_units_(factors)


class _Wholes(NamedTuple):
    """Tensors that are one unit each."""

    group: Foreach
    units: tuple[int, ...]

    def read_into(self, powers: Tensor, order: float) -> None:
        own = self.group.powers(order).to(powers.device)
        if len(own) == len(powers):
            powers.copy_(own)
        else:
            powers.index_put_((vector(self.units, torch.int64, powers.device),), own)

    def scale_(self, factors: Tensor) -> None:
        if len(self.units) < len(factors):
            factors = factors.index_select(0, vector(self.units, torch.int64, factors.device))
        self.group.scale_each_(factors)


class _Rows(NamedTuple):
    """Tensors, and the unit that each of their rows lies in."""

    group: Foreach
    units: Tensor

    def read_into(self, powers: Tensor, order: float) -> None:
        _require_l2(order)
        powers.index_add_(0, self.units.to(powers.device), self.group.row_squares().to(powers.device))

    def scale_(self, factors: Tensor) -> None:
        self.group.scale_rows_(factors.index_select(0, self.units.to(factors.device)))


def _at(items: list[_Item], places: list[int] | None) -> list[_Item]:
    """`places` ascend, so as many as there are items are all of them."""
    return items if places is None or len(places) == len(items) else [items[place] for place in places]


def _require_l2(order: float) -> None:
    if order != 2:
        raise ValueError(f"Rows have L2 norms only, not norms of order {order}.")


def _plain_parts(tensors: list[Tensor], forms: list[Form], firsts: list[int], foreach: bool | None) -> list[_Part]:
    """Parts for the back ends that know whole tensors and matrices, so that a stretch must be cut into views."""
    if forms.count(1) == len(forms) and all(tensor.numel() for tensor in tensors):
        return _wholes(tensors, firsts, foreach)
    parts: list[_Part] = []
    wholes, units, matrices, starts = [], [], [], []
    for tensor, form, first in zip(tensors, forms, firsts, strict=True):
        size = tensor.numel()
        length = form.length if isinstance(form, Stretch) else size
        if not length:
            continue
        if isinstance(form, Stretch) and length != size:
            tensor = tensor.narrow(0, form.offset, length)
        if form == 1 or (isinstance(form, Stretch) and form.rows == 1):
            wholes.append(tensor)
            units.append(first)
        elif not isinstance(form, Stretch):
            matrices.append(tensor if tensor.ndim > 1 else tensor.unsqueeze(1))
            starts.append(first)
        else:
            for matrix, row in _matrices(tensor, form):
                if row + len(matrix) <= form.rows:
                    matrices.append(matrix)
                    starts.append(first + row)
                else:
                    rows = torch.arange(row, row + len(matrix), device=tensor.device) % form.rows
                    parts += _scattered(matrix, rows + first, foreach)
    parts += _wholes(wholes, units, foreach)
    for group, indices in choice.groups(matrices, foreach, with_indices=True):
        counts = [matrix.shape[0] for matrix in group.tensors]
        parts.append(_Rows(group, _ranges(_at(starts, indices), counts, group.device)))
    return parts


def _ranges(starts: list[int], counts: list[int], device: torch.device) -> Tensor:
    """The numbers of these ranges, one after another."""
    before = list(accumulate([0, *counts]))
    total, device = before.pop(), wide(device)
    shifts = vector(tuple([start - done for start, done in zip(starts, before, strict=True)]), torch.int64, device)
    repeated = shifts.repeat_interleave(vector(tuple(counts), torch.int64, device), output_size=total)
    return repeated.add_(torch.arange(total, device=device))


def _wholes(tensors: list[Tensor], units: list[int], foreach: bool | None) -> list[_Part]:
    found = choice.groups(tensors, foreach, with_indices=True)
    return [_Wholes(group, tuple(_at(units, indices))) for group, indices in found]


def _scattered(matrix: Tensor, units: Tensor, foreach: bool | None) -> list[_Part]:
    return [_Rows(group, units) for group, _ in choice.groups([matrix] if matrix.numel() else [], foreach)]


def _matrices(elements: Tensor, stretch: Stretch) -> list[tuple[Tensor, int]]:
    """The end of a row, whole rows, and the start of a row, each with its first unit."""
    start, width, found = stretch.start, stretch.width, []
    head = min(-start % width, len(elements))
    body = (len(elements) - head) // width * width
    for part in elements.split([head, body, len(elements) - head - body]):
        if len(part):
            found.append((part.view(-1, min(width, len(part))), start // width % stretch.rows))
            start += len(part)
    return found
