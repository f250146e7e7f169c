"""The check on first use: Triton needs a C compiler and a cache folder, and may not know the device."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from distclip._kernels.devices import CPU
from distclip._kernels.triton.addresses import table_of
from distclip._kernels.triton.launcher import Launcher
from distclip._kernels.triton.tiling import BLOCK, CHUNK
from distclip._torch.kernels import without_autocast

_SHAPES = [(1, CHUNK + 8), (3, 16), (2, 200), (2, BLOCK // 4), (3, 5)]  # Every tile, a fold, and an odd length.


def run(device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless the kernels agree with torch. The numbers are small integers, so they must do so exactly."""
    with without_autocast():
        expected = [(torch.arange(math.prod(shape), device=CPU) % 13 - 7).view(shape).double() for shape in _SHAPES]
        tensors = [matrix.to(dtype).to(device) for matrix in expected]
        rows = tuple(shape[0] for shape in _SHAPES)
        whole = _launcher(tensors)
        by_row = _launcher(tensors, rows, tuple(sum(rows[:index]) for index in range(len(rows))))

        squares = torch.cat([matrix.square().sum(1) for matrix in expected])
        _require("sums", whole.power(2.0), squares.sum(0, keepdim=True))
        found = torch.zeros(len(squares), dtype=torch.float64, device=device)
        by_row.read_units(found, 2.0)
        _require("sums of rows", found, squares)

        factors = 2.0 ** -(torch.arange(len(squares), dtype=torch.float64, device=CPU) % 3)
        by_row.scale_units_(factors)
        whole.scale_(factors[1])
        whole.clamp_(1.5, None)
        for tensor, matrix, own in zip(tensors, expected, factors.split(list(rows)), strict=True):
            _require("gradients", tensor, (matrix * own.unsqueeze(1) * factors[1]).clamp(-1.5, 1.5))


def _launcher(
    tensors: list[Tensor], forms: tuple[int, ...] | None = None, firsts: tuple[int, ...] | None = None
) -> Launcher:
    if (table := table_of(tensors, forms, firsts)) is None:
        raise RuntimeError("its tensors have no addresses")
    return Launcher(tensors, table)


def _require(what: str, found: Tensor, expected: Tensor) -> None:
    if not torch.equal(found.cpu().double(), expected):
        raise RuntimeError(f"its kernels gave wrong {what}")
