"""Take or skip an optimizer's step, by a verdict that may be on the device."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from distclip._base import amp
from distclip._kernels import on_host
from distclip._step.scaling import parameters_of


def optimizer_list(optimizers: Optimizer | Sequence[Optimizer]) -> list[Optimizer]:
    # Containers of optimizers may be Optimizers themselves, and then step as one.
    listed = [optimizers] if hasattr(optimizers, "step") or not hasattr(optimizers, "__iter__") else list(optimizers)
    for optimizer in listed:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizers must be an Optimizer or a sequence of them, not {type(optimizer).__name__}.")
    return list({id(optimizer): optimizer for optimizer in listed if isinstance(optimizer, Optimizer)}.values())


def step_if(optimizer: Optimizer, finite: Tensor) -> None:
    if not _skips_by_itself(optimizer, finite):
        if finite:
            optimizer.step()
        return
    vars(optimizer)["found_inf"] = (~finite).float()
    try:
        optimizer.step()
    finally:
        del vars(optimizer)["found_inf"]


def _skips_by_itself(optimizer: Optimizer, finite: Tensor) -> bool:
    """Whether to hand the verdict to a fused kernel, which spares the host a wait."""
    if on_host(finite) or not amp.takes_overflow_flag(optimizer):
        return False
    # A skipped first step would leave state behind that was never filled: fused SGD's momentum is uninitialised.
    return all(
        param.grad is None or optimizer.state.get(param)
        for group in optimizer.param_groups
        if not (isinstance(optimizer, torch.optim.SGD) and group["momentum"] == 0)
        for param in group["params"]
    )


class StepGuard:
    """Turns an optimizer's next step into nothing, where a framework makes that call.

    An optimizer passes over parameters without gradients, so the gradients are taken away for the length of the call.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.verdict: Tensor | None = None
        self._hidden: list[tuple[Tensor, Tensor | None]] = []
        self._flagged = False
        optimizer.register_step_pre_hook(self.engage)
        optimizer.register_step_post_hook(self._release)

    def engage(self, optimizer: Optimizer, *_: Any) -> None:
        finite, self.verdict = self.verdict, None
        if finite is None:
            return
        if _skips_by_itself(optimizer, finite):
            self._flagged = "found_inf" not in vars(optimizer)  # A scaler sets and removes its own.
            vars(optimizer).setdefault("found_inf", (~finite).float())
        elif not finite:
            self._hidden = [(param, param.grad) for param in parameters_of(optimizer)]
            for param, _grad in self._hidden:
                param.grad = None

    def _release(self, optimizer: Optimizer, *_: Any) -> None:
        for param, grad in self._hidden:
            amp.restore_gradient(param, grad)
        if self._flagged:
            del vars(optimizer)["found_inf"]
        self._hidden, self._flagged = [], False


_GUARDS: weakref.WeakKeyDictionary[Optimizer, StepGuard] = weakref.WeakKeyDictionary()


def guard_next_step(optimizers: list[Optimizer], finite: Tensor, scaled: bool, has_begun: bool = False) -> None:
    """Skip each optimizer's next step unless `finite`. `has_begun`: we are inside that step's closure."""
    for optimizer in optimizers:
        if scaled and not amp.scaler_always_steps(optimizer):
            continue  # The scaler will not call it, and the verdict would be left for a later step.
        if optimizer not in _GUARDS:
            _GUARDS[optimizer] = StepGuard(optimizer)
        _GUARDS[optimizer].verdict = finite
        if has_begun:
            _GUARDS[optimizer].engage(optimizer)
