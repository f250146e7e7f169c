"""These functions read a watched script's local gradients. None sends a message or writes a gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from distclip._diagnose.watch.catalog import WatchedTensor
from distclip._kernels import HostCopy, Units, float64_device
from distclip._layout import dtensor
from distclip._layout.fingerprints import (
    Fingerprint,
    Fingerprints,
    fingerprint,
    if_sliceable,
    is_frozen,
    weight_fingerprint,
)
from distclip._layout.local_tensors import dense_values
from distclip._layout.rows import Row
from distclip._util.formulas import norm_of_norms

_SAMPLE = 256  # So many weights go into a checksum.

Rows = dict[WatchedTensor, Row]


@dataclass(eq=False)
class Look:
    """The norms that some tensors' local gradients had at one moment."""

    tensors: list[WatchedTensor]
    order: float
    on_device: Tensor
    norms: HostCopy
    scaled: frozenset[WatchedTensor] = field(default_factory=frozenset)  # These still had the loss scale.
    is_unscaled: bool = False  # A Clipper has unscaled them, whatever the scaler does later.


def look_at(rows: Rows, order: float) -> Look:
    with dtensor.quick_attributes():
        grads = [_local_gradient(row) for row in rows.values()]
    device = next((grad.device for grad in grads if grad is not None), torch.device("cpu"))
    powers = Units(grads).sums_of_powers(order, float64_device(device))
    norms = powers if order == math.inf else powers.pow(1 / order)
    return Look([*rows], order, norms, HostCopy([norms]))


def joined(parts: Sequence[Look]) -> Look:
    """One look from several. Of a tensor that is in more than one, the last norm counts."""
    first = parts[0]
    norms = torch.cat([look.on_device.to(first.on_device.device) for look in parts])
    return Look([tensor for look in parts for tensor in look.tensors], first.order, norms, HostCopy([norms]))


def local_norm(rows: Rows, order: float) -> float:
    """This waits for the device."""
    return float(norm_of_norms(look_at(rows, order).on_device, order))


def has_main_grad(params: Sequence[Tensor]) -> bool:
    """Whether gradients lie where Megatron-LM keeps them. This waits for the device."""
    grads = [getattr(param, "main_grad", None) for param in params]
    return any(isinstance(grad, Tensor) and bool(grad.any()) for grad in grads)


def _local_gradient(row: Row) -> Tensor | None:
    grad = row.param.grad
    if grad is None:
        return None
    if grad.layout != torch.strided:  # A copy, since coalescing in place could change the optimizer's rounding.
        return dense_values(grad.coalesce() if grad.is_sparse else grad)
    return row.part_of(dtensor.local(grad))


def lack_fingerprints(rows: Rows) -> bool:
    return any(tensor.fingerprints is None and not is_frozen(row.param) for tensor, row in rows.items())


def take_fingerprints(rows: Rows, look: Look) -> bool:
    """Returns whether they were taken, which needs finite gradients that are not zero. This waits for the device."""
    if not 0 < float(look.on_device.sum()) < math.inf:
        return False
    for tensor, row in rows.items():
        if not is_frozen(row.param):
            grad = fingerprint(row.grad, row, tensor.cuts) or Fingerprint()
            tensor.fingerprints = Fingerprints(weight_fingerprint(row, tensor.cuts), grad)
    return True


def progress_mark(rows: Rows, passes: int) -> HostCopy | None:
    """A checksum of a few weights and the count of passes. Replicas have the same one if they are at the same step."""
    replicated = [tensor for tensor in reversed(rows) if tensor.copies]
    for tensor in sorted(replicated, key=lambda tensor: -len(tensor.copies)):
        row = rows[tensor]
        if not row.param.requires_grad or not row.value.numel():
            continue
        if row.value.is_complex() or row.value.layout != torch.strided:
            return None
        checksum = if_sliceable(row.value, _checksum)
        if checksum is not None:
            return HostCopy([(checksum + passes) % 2**24])
    return None


def _checksum(weights: Tensor) -> Tensor:
    return weights.reshape(-1)[:_SAMPLE].float().view(torch.int32).sum()


def rounding_of(grads: Sequence[Tensor], norm: Tensor | None) -> float:
    """How far torch's norm of these gradients may be off, as a share of it."""
    dtypes = {grad.dtype for grad in grads} | ({norm.dtype} if norm is not None and norm.is_floating_point() else set())
    # On the CPU, float32 squares go into a few running sums, whose error grows with the tensor.
    drift = min(max([grad.numel() for grad in grads], default=0) * 2.0**-28, 0.03)
    return max(1e-4, drift, *[3 * torch.finfo(dtype).eps for dtype in dtypes])


def scalar_copy(value: Tensor) -> HostCopy:
    """The script may go on to change the value in place."""
    local = dtensor.local(value).detach()
    return HostCopy([local.to(float64_device(local.device)).to(torch.float64, copy=True).reshape(())])
