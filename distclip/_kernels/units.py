"""`Units` reads and scales tensors with a norm and a factor for each tensor, or for each of its rows."""

from __future__ import annotations

from itertools import accumulate

import torch
from torch import Tensor

from distclip._kernels import choice
from distclip._kernels.batch import Batch
from distclip._kernels.forms import Form, Stretch
from distclip._kernels.interface import UnitKernels


class Units:
    """Local tensors, divided as `forms` say; by default each is one unit. It lasts for one call.

    A `None` has zeros and is not written. A sparse tensor must be coalesced. If the caller has a `batch` of the
    same tensors, its back end handles these too.
    """

    def __init__(
        self,
        tensors: list[Tensor | None],
        forms: list[Form] | None = None,
        foreach: bool | None = None,
        batch: Batch | None = None,
    ) -> None:
        self._foreach = foreach
        self._whole = forms is None
        self._batch = batch
        self._chosen: list[UnitKernels] | None = None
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
        if batch is None and {tensor.layout for tensor in self._tensors} - {torch.strided}:
            self._set_sparse_aside()

    def sums_of_powers(self, order: float, device: torch.device) -> Tensor:
        """The precise power of each unit, in float64. Rows have order 2 only."""
        powers = torch.zeros(self._count, dtype=torch.float64, device=device)
        for kernels in self._kernels():
            kernels.read_into(powers, order)
        return powers

    def scale_(self, factors: Tensor) -> None:
        """Multiply each unit by its own entry of `factors`."""
        if factors.shape != (self._count,):  # A kernel would read past its end.
            raise ValueError(f"There are {self._count} units, but the factors have shape {tuple(factors.shape)}.")
        for kernels in self._kernels():
            kernels.scale_(factors)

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

    def _kernels(self) -> list[UnitKernels]:
        if self._chosen is None:
            only = None if self._batch is None else self._batch.only_back_end()
            self._chosen = self._choose_kernels() if only is None else only.by_units(None, self._firsts)
        return self._chosen

    def _choose_kernels(self) -> list[UnitKernels]:
        chosen: list[UnitKernels] = []
        for back_end, indices in choice.back_ends(self._tensors, self._foreach, with_indices=True):
            forms = self._forms
            firsts = self._firsts
            if len(indices) < len(firsts):
                forms = [forms[index] for index in indices]
                firsts = [firsts[index] for index in indices]
            chosen += back_end.by_units(None if self._whole else forms, firsts)
        for tensor, _, first in self._sparse:
            rows = tensor.to_sparse_coo().coalesce().indices()[0]
            values = tensor.values().unsqueeze(-1)
            for back_end, _ in choice.back_ends([values] if values.numel() else [], self._foreach):
                chosen.append(back_end.by_rows(rows + first))
        return chosen
