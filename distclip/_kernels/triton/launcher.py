"""A `Launcher` prepares the arguments and the output of each Triton kernel, and launches it."""

from __future__ import annotations

import functools
import importlib
import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from distclip._kernels.devices import CPU
from distclip._kernels.triton.addresses import AddressTable

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
ORDERS = {1.0: 1, 2.0: 2, math.inf: 0}


@functools.cache
def kernels() -> ModuleType:
    return importlib.import_module("distclip._kernels.triton.kernels")


class Launcher:
    """Tensors of one device and dtype, with their table."""

    def __init__(self, tensors: list[Tensor], table: AddressTable) -> None:
        self.tensors = tensors
        self._table = table
        self._tiling = table.tiling
        self.device = tensors[0].device
        self._dtype = tensors[0].dtype
        self.overlaps = table.overlaps
        self.has_rows = table.tiling.has_rows

    def sum_of_powers(self, order: float) -> Tensor:
        if not self._tiling.programs:
            return torch.zeros(1, dtype=torch.float64, device=self.device)
        partials = self._empty(self._tiling.programs)
        self._launch("read", partials, None, ORDERS[order])
        return partials.amax(0, keepdim=True) if order == math.inf else partials.sum(0, keepdim=True)

    def square_and_excess(self, bound: float) -> tuple[Tensor, Tensor]:
        partials = self._empty(2, self._tiling.programs)
        self._launch("read", partials, _rounded(bound, self._dtype), 2)
        sums = partials.sum(1)
        return sums[:1], sums[1].bool()

    def read_units(self, powers: Tensor, order: float) -> None:
        """Write the powers of these tensors' units into a vector on their device."""
        tiling = self._tiling
        partials = self._empty(tiling.partials) if tiling.folds else powers
        self._launch("read_units", powers, partials, tiling.has_rows, ORDERS[order])
        if tiling.folds:
            arguments = tiling.segments, tiling.fold_owners, powers, partials, order == math.inf
            self._run("fold", tiling.folds, arguments, kernels().FOLD_WARPS)

    def scale_(self, factor: Tensor) -> None:
        self._write("scale", self._here(factor))

    def scale_units_(self, factors: Tensor) -> None:
        rows = self._tiling.has_rows
        # The kernel for rows is slow to compile, so it has one variant: for the float64 factors that rules give.
        self._write("scale_units", self._here(factors).double() if rows else self._here(factors), rows)

    def clamp_(self, bound: float, only_if: Tensor | None) -> None:
        self._write("clamp", _rounded(bound, self._dtype), None if only_if is None else self._here(only_if))

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float64, device=self.device)

    def _here(self, tensor: Tensor) -> Tensor:
        if type(tensor) is not Tensor:  # A collective's pending result, say, which has no address.
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device).copy_(tensor)
        return tensor.to(self.device).contiguous()

    def _write(self, name: str, *arguments: Any) -> None:
        self._launch(name, *arguments)
        torch.autograd.graph.increment_version(self.tensors)

    def _launch(self, name: str, *arguments: Any) -> None:
        tiling = self._tiling
        module = kernels()
        if tiling.programs:
            everything = self._table.addresses, tiling.segments, tiling.owners, *arguments, module.TYPES[self._dtype]
            self._run(name, tiling.programs, everything, module.WARPS)

    def _run(self, name: str, programs: int, arguments: tuple[Any, ...], warps: int) -> None:
        with torch.cuda.device(-1 if self.device == CPU else self.device.index):  # -1 switches nothing.
            getattr(kernels(), name)[(programs,)](*arguments, num_warps=warps)


@functools.lru_cache(maxsize=64)
def _rounded(bound: float, dtype: torch.dtype) -> float:
    return float(torch.tensor(bound, dtype=dtype, device=CPU))
