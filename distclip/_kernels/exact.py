"""An `ExactBatch` gives the bits, warnings and errors of `torch.nn.utils`, for models that are not sharded.

The norms are torch's own. A write goes to a quicker kernel wherever that is known to give the same bits.
"""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor
from torch.linalg import vector_norm

from distclip._kernels import choice, cpu, foreach
from distclip._kernels.batch import Batch
from distclip._kernels.interface import BackEnd
from distclip._kernels.memory import all_ordinary
from distclip._torch.operations import without_autocast


class ExactBatch(Batch):
    """A `Batch` whose writes have torch's bits, and that also gives torch's norms."""

    def norm(self, order: float, dtype: torch.dtype | None = None) -> Tensor:
        """What `torch.nn.utils.get_total_norm` gives, except that the inf norm takes empty tensors."""
        tensors = self._tensors
        if order == math.inf and not all(tensor.numel() for tensor in tensors):
            filled = [tensor if tensor.numel() else tensor.new_zeros(1) for tensor in tensors]
            return ExactBatch(filled, self._foreach).norm(order, dtype)
        if dtype is not None:  # torch takes it from 2.16 on.
            return self._norm_in(dtype, order)
        if not tensors or torch.compiler.is_compiling():
            return torch.nn.utils.get_total_norm(tensors, order, False, self._foreach)
        back_ends = self._back_ends()
        if order == math.inf and all(each.on_host and each.dtype.is_floating_point for each in back_ends):
            largest = self.sum_of_powers(order, tensors[0].device)[0]
            if not largest.isnan():  # NaN comes in many bit patterns, and torch's is the one to return.
                return largest.to(functools.reduce(torch.promote_types, [each.dtype for each in back_ends]))
        if not all(each.ordinary for each in back_ends):
            return torch.nn.utils.get_total_norm(tensors, order, False, self._foreach)
        norms = [_norms(each.tensors, order, each.foreach).to(tensors[0].device) for each in back_ends]
        total: Tensor = vector_norm(norms[0] if len(norms) == 1 else torch.cat(norms), order)
        return total

    def _norm_in(self, dtype: torch.dtype, order: float) -> Tensor:
        if not self._tensors:
            return torch.tensor(0.0, dtype=dtype)
        device = self._tensors[0].device
        norms = [_norms(each.tensors, order, each.foreach, dtype).to(device) for each in self._back_ends()]
        total: Tensor = vector_norm(torch.cat(norms), order, dtype=dtype)
        return total

    def norm_pairs(self, values: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """For each device and dtype, torch's L2 norms of the tensors and of the `values` that go with them."""
        chosen = choice.back_ends(self._tensors, self._foreach, with_indices=True)
        self._chosen = [back_end for back_end, _ in chosen]
        pairs = []
        for back_end, indices in chosen:
            own = [values[index] for index in indices]
            norms = _norms(back_end.tensors, 2.0, back_end.foreach)
            pairs.append((norms, _norms(own, 2.0, back_end.foreach and all_ordinary(own))))
        return pairs

    def scale_(self, factor: Tensor) -> None:
        for back_end in self._back_ends():
            # A complex inf times 1 gains a NaN, so only real tensors may skip the pass.
            if back_end.on_host and not back_end.dtype.is_complex and factor.ndim == 0:
                _scale_on_host_(back_end, factor)
            elif factor.ndim == 0 and _multiplies_like_torch(back_end, factor):
                back_end.scale_(_rounded_like_torch(factor, back_end))
            else:
                foreach.multiply_(back_end.tensors, factor.to(back_end.device), back_end.foreach)

    def scale_each_(self, factors: list[Tensor]) -> None:
        """Multiply each tensor by its own factor. There is a vector of them for each of `norm_pairs`."""
        for back_end, vector in zip(self._back_ends(), factors, strict=True):
            if back_end.on_host and not back_end.dtype.is_complex:
                cpu.multiply_unless_one_(back_end.tensors, vector, back_end.foreach)
            elif vector.shape == (len(back_end.tensors),) and _multiplies_like_torch(back_end, vector):
                for kernels in back_end.by_units(None, None):
                    kernels.scale_(_rounded_like_torch(vector, back_end))
            else:
                foreach.multiply_each_(back_end.tensors, list(vector.unbind()), back_end.foreach)

    def clamp_(self, bound: float, only_if: Tensor | None = None) -> None:
        if only_if is None and not self._tensors:
            try:  # Whether this is an error is torch's to say.
                torch.nn.utils.clip_grad_value_([], bound, self._foreach)
            except RuntimeError as error:
                raise RuntimeError("No parameter has a gradient to clamp; clip after the backward pass.") from error
        super().clamp_(bound, only_if)

    def _clamp_(self, back_end: BackEnd, bound: float) -> None:
        if back_end.on_host:
            cpu.clamp_by_size_(back_end.tensors, bound, back_end.foreach)
            return
        limits = torch.finfo(back_end.dtype) if back_end.has_fused_writes() else None
        # The signs of zeros under a bound of zero, and errors for one out of range, are torch's to say.
        if limits is not None and limits.tiny <= bound <= limits.max:
            back_end.clamp_(bound, None)
        else:
            foreach.clamp_(back_end.tensors, bound, back_end.foreach)


def _norms(tensors: list[Tensor], order: float, use_foreach: bool, dtype: torch.dtype | None = None) -> Tensor:
    if use_foreach:
        norms = list(torch._foreach_norm(tensors, order, dtype=dtype))
    else:
        norms = [vector_norm(tensor, order, dtype=dtype) for tensor in tensors]
    with without_autocast():
        return torch.stack(norms)


def _scale_on_host_(back_end: BackEnd, factor: Tensor) -> None:
    value = factor.item()
    if value == 1:
        return
    # For other dtypes, or a NaN factor, the kernel for small tensors may give NaNs of other bits than torch's.
    if back_end.dtype == factor.dtype == torch.float32 and not math.isnan(value):
        cpu.multiply_by_size_(back_end.tensors, factor.cpu(), back_end.foreach)
    else:
        cpu.multiply_(back_end.tensors, factor.cpu(), back_end.foreach)


def _multiplies_like_torch(back_end: BackEnd, factors: Tensor) -> bool:
    if not (factors.dtype.is_floating_point and back_end.has_fused_writes()):
        return False
    # torch multiplies two 0-dim tensors in the wider of their dtypes, unlike any others.
    return factors.dtype == back_end.dtype or all(map(Tensor.dim, back_end.tensors))


def _rounded_like_torch(factors: Tensor, back_end: BackEnd) -> Tensor:
    """On an accelerator, torch rounds a factor to a 16-bit tensor's dtype. On the CPU it does not."""
    return factors.to(back_end.dtype) if back_end.dtype.itemsize == 2 and _is_accelerator(back_end.device) else factors


def _is_accelerator(device: torch.device) -> bool:
    return device.type != "cpu"
