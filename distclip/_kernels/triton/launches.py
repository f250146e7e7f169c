"""A thin wrapper around each kernel."""

from __future__ import annotations

import functools
import importlib
import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from distclip._kernels.devices import CPU
from distclip._kernels.triton.tables import Table

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
ORDERS = {1.0: 1, 2.0: 2, math.inf: 0}


@functools.cache
def kernels() -> ModuleType:
    return importlib.import_module("distclip._kernels.triton.kernels")


class Launcher:
    """Tensors of one device and dtype, with their table."""

    def __init__(self, tensors: list[Tensor], table: Table) -> None:
        self._tensors, self._table, self._plan = tensors, table, table.plan
        self._device, self._dtype = tensors[0].device, tensors[0].dtype
        self.overlaps, self.has_rows = table.overlaps, table.plan.has_rows

    def power(self, order: float) -> Tensor:
        if not self._plan.programs:
            return torch.zeros(1, dtype=torch.float64, device=self._device)
        partials = self._empty(self._plan.programs)
        self._launch("read", partials, None, ORDERS[order])
        return partials.amax(0, keepdim=True) if order == math.inf else partials.sum(0, keepdim=True)

    def square_and_excess(self, bound: float) -> tuple[Tensor, Tensor]:
        partials = self._empty(2, self._plan.programs)
        self._launch("read", partials, _rounded(bound, self._dtype), 2)
        sums = partials.sum(1)
        return sums[:1], sums[1].bool()

    def read_units(self, powers: Tensor, order: float) -> None:
        """Write the powers of these tensors' units into a vector on their device."""
        plan = self._plan
        partials = self._empty(plan.partials) if plan.folds else powers
        self._launch("read_units", powers, partials, plan.has_rows, ORDERS[order])
        if plan.folds:
            arguments = plan.entries, plan.fold_owners, powers, partials, order == math.inf
            self._run("fold", plan.folds, arguments, kernels().FOLD_WARPS)

    def scale_(self, factor: Tensor, exact: bool = False) -> None:
        self._write("scale", self._here(factor), self._rounds(exact))

    def scale_units_(self, factors: Tensor, exact: bool = False) -> None:
        self._write("scale_units", self._here(factors), self._plan.has_rows, self._rounds(exact))

    def clamp_(self, bound: float, only_if: Tensor | None) -> None:
        self._write("clamp", _rounded(bound, self._dtype), None if only_if is None else self._here(only_if))

    def _rounds(self, exact: bool) -> bool:
        """On CUDA, torch rounds a factor to a 16-bit tensor's dtype. On the CPU it does not."""
        return exact and self._dtype != torch.float32 and self._device != CPU

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float64, device=self._device)

    def _here(self, tensor: Tensor) -> Tensor:
        if type(tensor) is not Tensor:  # A collective's pending result, say, which has no address.
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device).copy_(tensor)
        return tensor.to(self._device).contiguous()

    def _write(self, name: str, *arguments: Any) -> None:
        self._launch(name, *arguments)
        torch.autograd.graph.increment_version(self._tensors)

    def _launch(self, name: str, *arguments: Any) -> None:
        plan, module = self._plan, kernels()
        if plan.programs:
            everything = self._table.addresses, plan.entries, plan.owners, *arguments, module.TYPES[self._dtype]
            self._run(name, plan.programs, everything, module.WARPS)

    def _run(self, name: str, programs: int, arguments: tuple[Any, ...], warps: int) -> None:
        with torch.cuda.device(-1 if self._device == CPU else self._device.index):  # -1 switches nothing.
            getattr(kernels(), name)[(programs,)](*arguments, num_warps=warps)


@functools.lru_cache(maxsize=64)
def _rounded(bound: float, dtype: torch.dtype) -> float:
    return float(torch.tensor(bound, dtype=dtype, device=CPU))
