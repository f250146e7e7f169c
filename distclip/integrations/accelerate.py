"""Clipping in an accelerate training loop, with DDP, FSDP1 or FSDP2."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

import distclip
from distclip import Clipper, ClipReport, Rule
from distclip._step.models import Parameters, Source, checked_limit, checked_parameters, overflow_here
from distclip._step.step import Step
from distclip._step.wrappers import Optimizers, parameters_of
from distclip.integrations import _accelerator
from distclip.integrations._common import needs, refuse_state_that_one_rank_cannot_save

with needs("accelerate"):
    from accelerate import Accelerator

__all__ = ["AcceleratorClipper", "clip_grad_norm_"]


@torch.no_grad()
def clip_grad_norm_(
    accelerator: Accelerator, parameters: Parameters, max_norm: float, norm_type: float | str = 2.0
) -> Tensor:
    """Replace `accelerator.clip_grad_norm_`: unscale the optimizers of these parameters once, then clip.

    An infinite `max_norm` only measures.

    Returns:
        The norm before clipping. In the middle of accumulation nothing is measured or changed, and it is zero.
    """
    _accelerator.refuse_other_engines(accelerator)
    sources, limit = _accelerator.with_fsdp1_models(accelerator, parameters), checked_limit(max_norm)
    if not accelerator.sync_gradients:
        return torch.zeros((), device=accelerator.device)
    if accelerator.scaler is None or not accelerator.scaler.is_enabled():
        return _clip(sources, limit, norm_type)

    params = checked_parameters(sources, norm_type)
    with Step(_optimizers_of(accelerator, params), _accelerator.shared_scaler(accelerator), accelerator) as step:
        fault = step.unscale_(params, accelerator.device)
        norm = _clip(sources, limit, norm_type)
        overflow, is_agreed = overflow_here(step, params, norm, fault)
        if not is_agreed:  # Bare FSDP1 shards show no group, so the accelerator's carries the news.
            overflow = accelerator.reduce(overflow.to(accelerator.device, torch.float32), "sum") > 0
        step.guard(overflow, ~overflow)
    for message in step.warnings:
        warnings.warn(message, stacklevel=3)
    return norm


def _clip(sources: list[Source], limit: float, norm_type: float | str) -> Tensor:
    if limit == math.inf:
        return distclip.total_grad_norm(sources, norm_type)
    return distclip.clip_grad_norm_(sources, limit, norm_type)


def _optimizers_of(accelerator: Accelerator, params: list[Tensor]) -> list[Optimizer]:
    ours, prepared = set(map(id, params)), _accelerator.prepared_optimizers(accelerator)
    return [optimizer for optimizer in prepared if not ours.isdisjoint(map(id, parameters_of(optimizer)))]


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
        optimizers: Optimizers,
        rule: Rule,
        **options: Any,
    ) -> None:
        _accelerator.refuse_other_engines(accelerator)
        self._accelerator, self._optimizers = accelerator, _accelerator.as_prepared(accelerator, optimizers)
        self.clipper = Clipper(_accelerator.with_fsdp1_models(accelerator, parameters), rule, **options)
        self.clipper._models = _accelerator.prepared_models(accelerator)
        refuse_state_that_one_rank_cannot_save(self.clipper)
        accelerator.register_for_checkpointing(self)

    @property
    def rule(self) -> Rule:
        return self.clipper.rule

    def clip(self) -> ClipReport | None:
        """Unscale and clip, before `optimizer.step()` or in its closure. `None` in the middle of accumulation."""
        return self._call(self.clipper.clip)

    def step(self) -> ClipReport | None:
        """Replace the clipping call and `optimizer.step()`. `None` in the middle of accumulation."""
        return self._call(self.clipper.step)

    def _call(self, method: Callable[[Optimizers, GradScaler | None], ClipReport]) -> ClipReport | None:
        accelerator = self._accelerator
        if not accelerator.sync_gradients:
            return None
        return method(_accelerator.as_prepared(accelerator, self._optimizers), _accelerator.shared_scaler(accelerator))

    def state_dict(self) -> dict[str, Any]:
        return self.clipper.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.clipper.load_state_dict(state_dict)
