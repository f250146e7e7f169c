"""Gradient scalers, and the optimizers that work with them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer


def loss_scale(scaler: GradScaler) -> Tensor:
    """The scale, created here on a rank that has never called `scale()`."""
    if scaler._scale is None:
        scaler._lazy_init_scale_growth_tracker(torch.device(scaler._device))
    return cast(Tensor, scaler._scale)


class ScalerRecord(NamedTuple):
    stepped: bool
    overflows: Sequence[Tensor]


def scaler_records(scaler: GradScaler) -> dict[Hashable, ScalerRecord]:
    """What the scaler has unscaled since its last update, by the id of the optimizer."""
    return {
        key: ScalerRecord(state["stage"] is OptState.STEPPED, list(state["found_inf_per_device"].values()))
        for key, state in scaler._per_optimizer_states.items()
        if state["stage"] is not OptState.READY
    }


def record_in_scaler(scaler: GradScaler, key: Hashable, overflow: Tensor, stepped: bool) -> None:
    # A copy for each record, because `update` adds them up in place.
    flag = overflow.to(loss_scale(scaler).device, torch.float32, copy=True)
    stage = OptState.STEPPED if stepped else OptState.UNSCALED
    scaler._per_optimizer_states[cast(int, key)] = {"stage": stage, "found_inf_per_device": {flag.device: flag}}


def restore_gradient(param: Tensor, grad: Tensor | None) -> None:
    """Put a gradient back. FSDP1 may keep one in a narrower dtype, which plain assignment refuses."""
    if grad is None or grad.dtype == param.dtype:
        param.grad = grad
    else:
        param.grad = torch.empty_like(param)
        param.grad.data = grad


def forget_in_scaler(scaler: GradScaler, key: Hashable) -> None:
    scaler._per_optimizer_states.pop(cast(int, key), None)


def scaler_always_steps(optimizer: Optimizer) -> bool:
    """Whether `scaler.step` calls the optimizer even after an overflow."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def takes_overflow_flag(optimizer: Optimizer) -> bool:
    """Whether the optimizer's kernel skips a step by itself when `optimizer.found_inf` is set."""
    return scaler_always_steps(optimizer) and all(group.get("fused") for group in optimizer.param_groups)
