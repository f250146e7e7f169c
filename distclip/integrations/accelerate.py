"""Clipping in an accelerate training loop, with DDP, FSDP1 or FSDP2."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

import distclip
from distclip import Clipper, ClipReport
from distclip._base import arguments
from distclip._base.arguments import Parameters
from distclip._layout.layout import Layout
from distclip._rules import Rule
from distclip._step import scaling, stepping
from distclip.integrations import _accelerator
from distclip.integrations._common import clip_before_step, needs

with needs("accelerate"):
    from accelerate import Accelerator

__all__ = ["AcceleratorClipper", "clip_grad_norm_"]


@torch.no_grad()
def clip_grad_norm_(
    accelerator: Accelerator, parameters: Parameters, max_norm: float, norm_type: float | str = 2.0
) -> Tensor:
    """Replace `accelerator.clip_grad_norm_`: unscale the optimizers of these parameters once, then clip.

    Returns:
        The norm before clipping. In the middle of accumulation nothing is measured or changed, and it is zero.
    """
    _accelerator.refuse_own_clippers(accelerator)
    arguments.limit("max_norm", max_norm)
    sources = _accelerator.with_fsdp1_models(accelerator, parameters)
    if not accelerator.sync_gradients:
        return torch.zeros((), device=accelerator.device)
    if scaling.active(accelerator.scaler) is None:
        return distclip.clip_grad_norm_(sources, max_norm, norm_type)

    layout = Layout(sources)
    layout.order(norm_type)
    ours = set(map(id, layout.params))
    optimizers = [
        optimizer
        for optimizer in _accelerator.prepared_optimizers(accelerator)
        if any(id(param) in ours for param in scaling.parameters_of(optimizer))
    ]
    scaler = _accelerator.scaler_of(accelerator, optimizers, accelerator)
    assert scaler is not None
    scaling.unscale_(scaler, optimizers, layout.params, accelerator)
    norm = distclip.clip_grad_norm_(sources, max_norm, norm_type)
    fault = scaling.local_fault(scaler, optimizers, layout.params, accelerator.device)[0]
    overflow = ~(fault + norm.to(fault.device)).isfinite()
    if scaling.unmeasured(optimizers, layout.params):  # The norm's message did not speak for those.
        overflow = accelerator.reduce(overflow.float(), "sum") > 0
    scaling.record(scaler, optimizers, ~overflow, accelerator, stepped=False)
    stepping.guard_next_step(optimizers, ~overflow, scaled=True)
    return norm


class AcceleratorClipper:
    """A `Clipper` that follows accelerate's accumulation, loss scaling and checkpoints.

    It takes one norm over all its `parameters`; use two for separate norms. Make it after `accelerator.prepare` and
    before `accelerator.load_state`. `options` are `Clipper`'s.

    Attributes:
        clipper: The `Clipper` inside, for its `rule`, `describe()` and `skipped_steps`.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        parameters: Parameters,
        optimizers: Optimizer | Sequence[Optimizer],
        rule: Rule,
        **options: Any,
    ) -> None:
        _accelerator.refuse_own_clippers(accelerator)
        self._accelerator, self._optimizers = accelerator, _accelerator.unwrapped(optimizers)
        self.clipper = Clipper(_accelerator.with_fsdp1_models(accelerator, parameters), rule, **options)
        accelerator.register_for_checkpointing(self)

    @property
    def rule(self) -> Rule:
        return self.clipper.rule

    def clip(self) -> ClipReport | None:
        """Unscale and clip, before your own `optimizer.step()`. `None` in the middle of accumulation."""
        if not self._accelerator.sync_gradients:
            return None
        report = clip_before_step(self.clipper, self._optimizers, self._scaler())
        _accelerator.report_skip(self._accelerator, self._optimizers, report.finite)
        return report

    def step(self) -> ClipReport | None:
        """Replace the clipping call and `optimizer.step()`. `None` in the middle of accumulation."""
        if not self._accelerator.sync_gradients:
            return None
        report = self.clipper.step(self._optimizers, self._scaler())
        _accelerator.report_skip(self._accelerator, self._optimizers, report.finite)
        return report

    def _scaler(self) -> GradScaler | None:
        return _accelerator.scaler_of(self._accelerator, self._optimizers, self.clipper)

    def state_dict(self) -> dict[str, Any]:
        return self.clipper.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.clipper.load_state_dict(state_dict)
