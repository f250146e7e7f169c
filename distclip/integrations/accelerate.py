"""Clipping in an accelerate training loop, with DDP, FSDP1 or FSDP2."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

import distclip
from distclip import ClipReport, Rule
from distclip._history.history import History
from distclip._layout.parameters import LocalParameters
from distclip._layout.sources import Parameters, Source, lasting_sources
from distclip._reduce.unplanned import on_any_process_of
from distclip._rules.rule import refuse_misplaced_setting
from distclip._step.guard import refuse_call_after_the_step
from distclip._step.loop import Loop
from distclip._step.optimizers import Optimizers, held, parameters_of
from distclip._step.skipping import PendingSkip
from distclip._step.step import Step
from distclip._step.watchdog import refuse_hooks_that_step
from distclip._util import arguments
from distclip._util.warnings import warns_last
from distclip.integrations import _accelerator
from distclip.integrations._adoption import register_for_checkpointing
from distclip.integrations._common import new_clipper, refuse_hidden_tensor_parallelism
from distclip.integrations._models import (
    checked_table,
    overflow_here,
    refuse_optimizers_in_backward,
    with_wrappers,
)
from distclip.integrations._releases import needs

with needs("accelerate"):
    from accelerate import Accelerator

__all__ = ["AcceleratorClipper", "clip_grad_norm_"]


@warns_last
@torch.no_grad()
def clip_grad_norm_(
    accelerator: Accelerator, parameters: Parameters, max_norm: float, norm_type: float | str = 2.0
) -> Tensor:
    """Replace `accelerator.clip_grad_norm_`: unscale the optimizers of these parameters once, then clip.

    Like accelerate's call, it skips a step on NaN gradients only with a scaler. `AcceleratorClipper` always does.

    Args:
        accelerator: The one that prepared the model and its optimizers.
        parameters: A tensor, a module, or an iterable of them.
        max_norm: The largest norm to let through. An infinite one only measures.
        norm_type: The norm's order, such as 2 or `inf`.

    Returns:
        The norm before clipping. In the middle of accumulation nothing is measured or changed, and it is zero.
    """
    _accelerator.refuse_unsupported(accelerator)
    sources = with_wrappers(_accelerator.prepared_models(accelerator), parameters)
    limit = arguments.limit("max_norm", max_norm)
    refuse_optimizers_in_backward(_accelerator.prepared_optimizers(accelerator))
    refuse_hidden_tensor_parallelism(_accelerator.prepared_models(accelerator), None)
    if not accelerator.sync_gradients:
        return torch.zeros((), device=accelerator.device)
    if accelerator.scaler is None or not accelerator.scaler.is_enabled():
        local = LocalParameters(sources)
        refuse_hooks_that_step(local)
        if limit != math.inf and not torch.compiler.is_compiling():
            _come_before_the_step(accelerator, local)
        return _clip(sources, limit, norm_type)

    table = checked_table(sources, norm_type)
    refuse_hooks_that_step(table)
    scaler = _accelerator.shared_scaler(accelerator)
    with Step(_optimizers_of(accelerator, table.params), scaler, _loop_of(accelerator)) as step:
        fault = step.unscale_(table, accelerator.device, has_a_limit=limit != math.inf)
        norm = _clip(sources, limit, norm_type)
        overflow, is_agreed = overflow_here(step, table.params, norm, fault)
        if not is_agreed:
            overflow = on_any_process_of(accelerator, overflow)
        step.guard(table, overflow, ~overflow)
    return norm


def _come_before_the_step(accelerator: Accelerator, local: LocalParameters) -> None:
    """Refuse a call after the step. Without a scaler nothing is skipped, so the optimizers only hear of the call."""
    optimizers = [held(optimizer).inner for optimizer in _optimizers_of(accelerator, local.params)]
    call = PendingSkip(_loop_of(accelerator), None, optimizers, others=set())
    for optimizer in optimizers:
        refuse_call_after_the_step(optimizer)
    for optimizer in optimizers:
        call.tell(optimizer)
    call.end_with_the_gradients(local)


class _AcceleratorLoop(Loop):
    """The function has no `Clipper`, so the accelerator stands for one. Its models may be freed and replaced."""

    def __init__(self, accelerator: Accelerator) -> None:
        super().__init__()
        self._accelerator = weakref.ref(accelerator)

    def parameters(self) -> LocalParameters:
        return LocalParameters([*_accelerator.prepared_models(self._accelerator())])


_LOOPS: weakref.WeakKeyDictionary[Accelerator, Loop] = weakref.WeakKeyDictionary()


def _loop_of(accelerator: Accelerator) -> Loop:
    if accelerator not in _LOOPS:
        _LOOPS[accelerator] = _AcceleratorLoop(accelerator)
    return _LOOPS[accelerator]


def _clip(sources: list[Source], limit: float, norm_type: float | str) -> Tensor:
    if limit == math.inf:
        return distclip.total_grad_norm(sources, norm_type)
    return distclip.clip_grad_norm_(sources, limit, norm_type)


def _optimizers_of(accelerator: Accelerator, params: list[Tensor]) -> list[Optimizer]:
    ours = set(map(id, params))
    prepared = _accelerator.prepared_optimizers(accelerator)
    return [optimizer for optimizer in prepared if not ours.isdisjoint(map(id, parameters_of(optimizer)))]


class AcceleratorClipper:
    """A `Clipper` that follows accelerate's accumulation, loss scaling and checkpoints.

    Make it after `accelerator.prepare` and before `accelerator.load_state`. A skipped step sets
    `accelerator.optimizer_step_was_skipped`, so prepared schedulers wait.

    Args:
        accelerator: The one that prepared the model and its optimizers.
        parameters: A tensor, a module, or an iterable of them. They share one norm; for several, use `Groups`.
        optimizers: One or several. They are stepped or skipped together.
        rule: A built-in rule such as `Norm(1.0)`, its text, or a `Rule` of your own.
        options: `Clipper`'s: `topology`, `on_nonfinite`, `history`, `by_rank`, `record` and `drop_outliers`.

    Attributes:
        clipper: The `Clipper` inside, for its `metrics()`, `describe()` and `skipped_steps`.

    Example:
        clipper = AcceleratorClipper(accelerator, model, optimizer, distclip.ZClip())
        with accelerator.accumulate(model):
            accelerator.backward(loss)
            clipper.step()
            optimizer.zero_grad()
    """

    def __init__(
        self,
        accelerator: Accelerator,
        parameters: Parameters,
        optimizers: Optimizers,
        rule: Rule | str | float,
        **options: Any,
    ) -> None:
        _accelerator.refuse_unsupported(accelerator)
        self._accelerator = accelerator
        self._optimizers = _accelerator.as_prepared(accelerator, optimizers)
        self._prepared = [each for each in self._optimizers if each in _accelerator.prepared_optimizers(accelerator)]
        models = _accelerator.prepared_models(accelerator)
        sources = with_wrappers(_accelerator.prepared_models(accelerator), parameters)
        self.clipper = new_clipper(rule, options)
        self.clipper._set_parameters(models, lasting_sources("parameters", sources))
        refuse_hidden_tensor_parallelism(models, self.clipper._topology)
        refuse_optimizers_in_backward(self._optimizers, self.clipper._sources)
        register_for_checkpointing(accelerator, self)

    def __setattr__(self, name: str, value: Any) -> None:
        refuse_misplaced_setting(self, name, self.rule if "clipper" in vars(self) else None)
        super().__setattr__(name, value)

    @property
    def rule(self) -> Rule:
        """The rule. A schedule may assign its settings."""
        return self.clipper.rule

    @property
    def history(self) -> History | None:
        """The last steps, if a `history` was asked for. They count from 0; after resuming, assign its `next_step`."""
        return self.clipper.history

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
        _accelerator.refuse_freed(accelerator, self._prepared)
        return method(_accelerator.as_prepared(accelerator, self._optimizers), _accelerator.shared_scaler(accelerator))

    def state_dict(self) -> dict[str, Any]:
        """The rule's state. `accelerator.save_state` calls this."""
        return self.clipper.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any], strict: bool = False) -> None:
        """Continue from a saved state. `accelerator.load_state` calls this. Another rule's state gives a warning."""
        self.clipper.load_state_dict(state_dict, strict)
