"""Tensors that are read and written as one."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor
from torch.linalg import vector_norm

from distclip._kernels import choice
from distclip._kernels.cpu import Cpu
from distclip._kernels.devices import wide
from distclip._kernels.foreach import Foreach
from distclip._kernels.memory import overlapping


class Batch:
    """Strided local tensors of any devices and dtypes. It lasts for one call, and looks at them once.

    With `exact`, writes have the bits, warnings and errors of `torch.nn.utils`. `device` is always a `wide` one.
    """

    def __init__(self, tensors: list[Tensor], foreach: bool | None = None, *, exact: bool = False) -> None:
        self._tensors, self._foreach, self._exact = tensors, foreach, exact
        self._found: list[Foreach] | None = None

    def power(self, order: float, device: torch.device) -> Tensor:
        """The precise power of all elements, as a float64 vector of one element."""
        return _total([group.power(order) for group in self._groups()], order, device)

    def excess(self, bound: float, device: torch.device) -> Tensor:
        """Whether clamping to ±`bound`, as each dtype rounds it, would change an element. A NaN may hide one."""
        return _any([group.excess(bound) for group in self._groups()], device)

    def square_and_excess(self, bound: float, device: torch.device) -> tuple[Tensor, Tensor]:
        """The L2 power and `excess`, in one read where the back end can."""
        pairs = [group.square_and_excess(bound) for group in self._groups()]
        return _total([pair[0] for pair in pairs], 2.0, device), _any([pair[1] for pair in pairs], device)

    def scale_(self, factor: Tensor) -> None:
        for group in self._groups():
            if self._exact:
                group.exact_scale_(factor)
            else:
                group.scale_(factor)

    def clamp_(self, bound: float, only_if: Tensor | None = None) -> None:
        """Clamp to ±`bound`, if the 0-dim condition `only_if` holds."""
        if only_if is not None and choice.on_host(only_if):
            if not only_if:
                return
            only_if = None
        elif self._exact and not self._tensors:
            try:  # Whether this is an error is torch's to say.
                torch.nn.utils.clip_grad_value_([], bound, self._foreach)
            except RuntimeError as error:
                raise RuntimeError("No parameter has a gradient to clamp; clip after the backward pass.") from error
        for group in self._groups():
            if self._exact and only_if is None:
                group.exact_clamp_(bound)
            else:
                group.clamp_(bound, only_if)

    def overlaps(self) -> bool:
        """Whether `overlapping` would name a tensor. It costs little beside a read, which looks at the same facts."""
        groups = self._groups()
        if len(groups) == 1:
            return groups[0].overlaps()
        return bool(overlapping([piece for group in groups for piece in group.pieces()]))

    def norm(self, order: float) -> Tensor:
        """What `torch.nn.utils.get_total_norm` gives, except that the inf norm takes empty tensors."""
        tensors = self._tensors
        if order == math.inf and not all(tensor.numel() for tensor in tensors):
            filled = [tensor if tensor.numel() else tensor.new_zeros(1) for tensor in tensors]
            return Batch(filled, self._foreach, exact=True).norm(order)
        if not tensors or torch.compiler.is_compiling():
            return torch.nn.utils.get_total_norm(tensors, order, False, self._foreach)
        groups = self._groups()
        if order == math.inf and all(isinstance(group, Cpu) and group.dtype.is_floating_point for group in groups):
            largest = self.power(order, tensors[0].device)[0]
            if not largest.isnan():  # NaN comes in many bit patterns, and torch's is the one to return.
                return largest.to(functools.reduce(torch.promote_types, [group.dtype for group in groups]))
        if not all(group.ordinary for group in groups):
            return torch.nn.utils.get_total_norm(tensors, order, False, self._foreach)
        norms = [group.exact_norms(order).to(tensors[0].device) for group in groups]
        total: Tensor = vector_norm(norms[0] if len(norms) == 1 else torch.cat(norms), order)
        return total

    def norm_pairs(self, values: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """For each device and dtype, torch's L2 norms of the tensors and of the `values` that go with them."""
        found = choice.groups(self._tensors, self._foreach, with_indices=True)
        self._found = [group for group, _ in found]
        return [
            (group.exact_norms(2.0), group.exact_norms_of([values[index] for index in indices], 2.0))
            for group, indices in found
        ]

    def scale_each_(self, factors: list[Tensor]) -> None:
        """Multiply each tensor by its own factor, with torch's bits. There is a vector for each of `norm_pairs`."""
        for group, vector in zip(self._groups(), factors, strict=True):
            group.exact_scale_each_(vector)

    def _groups(self) -> list[Foreach]:
        if self._found is None:
            self._found = [group for group, _ in choice.groups(self._tensors, self._foreach)]
        return self._found


def wide_norm_of_norms(tensors: list[Tensor], order: float) -> Tensor:
    """torch's formula in float64, for orders of zero and below, which have no partial sums."""
    norms = [
        vector_norm(tensor.to(wide(tensor.device)), order, dtype=torch.promote_types(tensor.dtype, torch.float64))
        for tensor in tensors
    ]
    total: Tensor = vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]), order)
    return total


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
