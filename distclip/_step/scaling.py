"""Undo a GradScaler's loss scale on local tensors, and give the scaler the verdict that all ranks share.

`GradScaler.unscale_` cannot serve: it judges each rank's gradients alone, so scales drift apart, and it raises or
hangs on mixed tensors and on ranks without gradients.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from distclip._base import amp, dtensor
from distclip._kernels import Batch
from distclip._layout.gradients import stored_gradients


def active(scaler: GradScaler | None) -> GradScaler | None:
    if scaler is not None and not isinstance(scaler, GradScaler):
        raise TypeError(f"scaler must be a torch.amp.GradScaler or None, not {type(scaler).__name__}.")
    return scaler if scaler is not None and scaler.is_enabled() else None


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def unscale_(scaler: GradScaler, optimizers: Sequence[Optimizer], measured: list[Tensor], owner: object) -> None:
    """Unscale the optimizers' gradients and the `measured` ones, except those that are unscaled already."""
    records = amp.scaler_records(scaler)
    if any(id(optimizer) in records and records[id(optimizer)].stepped for optimizer in optimizers):
        raise RuntimeError("An optimizer has stepped since the last scaler.update(); step it once for each update.")
    due = {id(param): param for optimizer in optimizers for param in parameters_of(optimizer)}
    # A parameter of no optimizer here is still scaled, unless an earlier call or another optimizer may have had it.
    strangers = {key for key in records if isinstance(key, int)} - set(map(id, optimizers))
    if _key(owner) not in records and not strangers:
        due |= {id(param): param for param in measured}
    for optimizer in optimizers:
        for param in parameters_of(optimizer) if id(optimizer) in records else ():
            due.pop(id(param), None)
    Batch(stored_gradients(list(due.values()))).scale_(amp.loss_scale(scaler).reciprocal())


def unmeasured(optimizers: Sequence[Optimizer], measured: list[Tensor]) -> list[Tensor]:
    seen = set(map(id, measured))
    return [param for optimizer in optimizers for param in parameters_of(optimizer) if id(param) not in seen]


def local_fault(
    scaler: GradScaler | None, optimizers: Sequence[Optimizer], measured: list[Tensor], device: torch.device
) -> Tensor:
    """A value that is not finite if this rank knows of an overflow that the norm of `measured` would not show."""
    fault = Batch(stored_gradients(unmeasured(optimizers, measured))).power(math.inf, device)
    records = {} if scaler is None else amp.scaler_records(scaler)
    for optimizer in optimizers:
        for overflow in records[id(optimizer)].overflows if id(optimizer) in records else ():
            fault = fault.masked_fill(dtensor.local(overflow).to(device) > 0, math.inf)
    return fault


def record(scaler: GradScaler, optimizers: Sequence[Optimizer], finite: Tensor, owner: object, stepped: bool) -> None:
    # The owner's own record lets a stage that has no optimizer update its scale like the others.
    for key in (_key(owner), *map(id, optimizers)):
        amp.record_in_scaler(scaler, key, ~finite, stepped)


def forget(scaler: GradScaler, optimizers: Sequence[Optimizer], owner: object) -> None:
    """Drop the records of gradients that a later backward pass has replaced."""
    for key in (_key(owner), *map(id, optimizers)):
        amp.forget_in_scaler(scaler, key)


def _key(owner: object) -> Hashable:
    return "distclip", id(owner)
