"""A `Batch` reads and writes a list of tensors as if they were one."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm

from distclip._kernels import choice
from distclip._kernels.devices import float64_device
from distclip._kernels.interface import BackEnd
from distclip._kernels.memory import overlapping
from distclip._util.formulas import norm_of_norms


class Batch:
    """Strided local tensors of any devices and dtypes. It lasts for one call, and looks at them once.

    `device` is where a result goes, and always has float64.
    """

    def __init__(self, tensors: list[Tensor], foreach: bool | None = None) -> None:
        self._tensors = tensors
        self._foreach = foreach
        self._chosen: list[BackEnd] | None = None

    def __len__(self) -> int:
        return len(self._tensors)

    def part(self, tensors: list[Tensor]) -> Batch:
        """A batch of some of these tensors, or of views of them."""
        part = Batch(tensors, self._foreach)
        only = self.only_back_end() if tensors else None
        if only is not None:
            part._chosen = [type(only)(tensors, self._foreach, only.ordinary)]
        return part

    def only_back_end(self) -> BackEnd | None:
        """The back end that handles all the tensors, if one does. Reusing it spares a sort by device and dtype."""
        back_ends = self._back_ends()
        return back_ends[0] if len(back_ends) == 1 else None

    def sum_of_powers(self, order: float, device: torch.device) -> Tensor:
        """The precise sum of powers of all elements, as a float64 vector of one element."""
        return _total([back_end.sum_of_powers(order) for back_end in self._back_ends()], order, device)

    def excess(self, bound: float, device: torch.device) -> Tensor:
        """Whether clamping to ±`bound`, as each dtype rounds it, would change an element. A NaN may hide one."""
        return _any([back_end.excess(bound) for back_end in self._back_ends()], device)

    def square_and_excess(self, bound: float, device: torch.device) -> tuple[Tensor, Tensor]:
        """The sum of squares and `excess`, in one read where the back end can."""
        pairs = [back_end.square_and_excess(bound) for back_end in self._back_ends()]
        return _total([pair[0] for pair in pairs], 2.0, device), _any([pair[1] for pair in pairs], device)

    def scale_(self, factor: Tensor) -> None:
        """Multiply by a 0-dim factor."""
        for back_end in self._back_ends():
            back_end.scale_(factor)

    def clamp_(self, bound: float, only_if: Tensor | None = None) -> None:
        """Clamp to ±`bound`, if the 0-dim condition `only_if` holds."""
        if only_if is not None and not choice.on_host(only_if):
            for back_end in self._back_ends():
                back_end.clamp_(bound, only_if)
        elif only_if is None or only_if:
            for back_end in self._back_ends():
                self._clamp_(back_end, bound)

    def has_fused_writes(self) -> bool:
        """Whether one launch covers many tensors, even if each has a factor of its own."""
        return all(back_end.has_fused_writes() for back_end in self._back_ends())

    def overlaps(self) -> bool:
        """Whether `overlapping` would name a tensor. It costs little beside a read, which looks at the same facts."""
        back_ends = self._back_ends()
        if len(back_ends) == 1:
            return back_ends[0].overlaps()
        return bool(overlapping([piece for back_end in back_ends for piece in back_end.pieces()]))

    def _clamp_(self, back_end: BackEnd, bound: float) -> None:
        back_end.clamp_(bound, None)

    def _back_ends(self) -> list[BackEnd]:
        if self._chosen is None:
            self._chosen = [back_end for back_end, _ in choice.back_ends(self._tensors, self._foreach)]
        return self._chosen


def wide_norm_of_norms(tensors: list[Tensor], order: float) -> Tensor:
    """torch's formula in float64, for orders of zero and below, which have no partial sums."""
    norms = []
    for tensor in tensors:
        dtype = torch.promote_types(tensor.dtype, torch.float64)
        norms.append(vector_norm(tensor.to(float64_device(tensor.device)), order, dtype=dtype))
    return norm_of_norms(torch.stack([norm.to(norms[0].device) for norm in norms]), order)


def _total(parts: list[Tensor], order: float, device: torch.device) -> Tensor:
    if not parts:
        return torch.zeros(1, dtype=torch.float64, device=device)
    total = parts[0].to(device)
    for part in parts[1:]:
        total = torch.maximum(total, part.to(device)) if order == math.inf else total + part.to(device)
    return total


def _any(flags: list[Tensor], device: torch.device) -> Tensor:
    if not flags:
        return torch.zeros((), dtype=torch.bool, device=device)
    found = flags[0].to(device)
    for flag in flags[1:]:
        found = found | flag.to(device)
    return found
