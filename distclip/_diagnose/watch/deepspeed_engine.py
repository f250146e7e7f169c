"""This watches a DeepSpeed engine, which keeps gradients out of `.grad` and clips inside its own step.

So the record gets the engine's own norm, and the norm of the partitions that its optimizer receives, which must
agree with it. Where the two cannot be compared, the record gets a remark and no step.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from distclip._diagnose.watch.catalog import WatchedTensor
from distclip._diagnose.watch.looks import Look, scalar_copy
from distclip._diagnose.watch.observations import SeenCall, WatchedStep
from distclip._history.format import DEEPSPEED, CallSite, Fate, Mark
from distclip._history.writer import this_job
from distclip._kernels import HostCopy, Units, float64_device
from distclip._step.optimizers import parameters_of

MODULE = "deepspeed.runtime.engine"
_ROUNDING = 1e-4
# One for each engine that has stepped. Making an engine fires none of torch's hooks.
_TENSORS: weakref.WeakKeyDictionary[Any, WatchedTensor] = weakref.WeakKeyDictionary()

_Remark = Callable[[str, str, Iterable[str]], None]  # It takes a remark's name, its line and its details.


def is_in_use() -> bool:
    return bool(_TENSORS)


def holds(params: list[Tensor]) -> bool:
    held = {id(param) for engine in [*_TENSORS] for param in engine.parameters()}
    return bool(held) and not held.isdisjoint(map(id, params))


def note_discarded_call(
    remark: _Remark, where: str, accelerator: Any, /, parameters: object, max_norm: float, norm_type: float = 2.0
) -> None:
    """accelerate's `clip_grad_norm_` only returns the engine's last norm, so the engine must do what it asks for."""
    wrapped = accelerator.deepspeed_engine_wrapped
    asked = float(max_norm)
    if wrapped is None or asked == math.inf:
        return
    limit = _limit_in_use(wrapped.engine)
    if limit == math.inf:
        remark("deepspeed", where, [])
    elif not math.isclose(asked, limit, rel_tol=_ROUNDING):
        remark("deepspeed_other_limit", where, [f"{asked:g}", f"{limit:g}"])
    elif float(norm_type) != 2:
        remark("deepspeed_other_order", where, [f"{float(norm_type):g}"])


class EngineStep:
    """One step of an engine. Its torch optimizer gets this rank's partitions, one after another."""

    def __init__(self, engine: Any, where: str, remark: _Remark) -> None:
        self._engine = engine
        self._where = where
        self._remark = remark
        self._obstacle = _obstacle(engine)
        self._received: list[Tensor] = []

    def receive(self, optimizer: Optimizer) -> None:
        if self._obstacle is not None:
            return
        grads = [param.grad for param in parameters_of(optimizer) if param.grad is not None]
        if grads:
            self._received.append(Units([*grads]).sums_of_powers(2.0, float64_device(grads[0].device)).sqrt())

    def seen(self) -> WatchedStep:
        """Once the engine has stepped. A step that cannot be checked is empty, and makes no row."""
        engine = self._engine
        tensor = _TENSORS.setdefault(engine, WatchedTensor("DeepSpeed's gradients", shape=()))
        limit = _limit_in_use(engine)
        configured = _as_limit(engine.gradient_clipping())
        if limit != configured:
            self._remark("deepspeed_overwritten", "", [f"{configured:g}", f"{limit:g}"])
        norm = None if self._obstacle else self._norm()
        if self._obstacle and limit == math.inf:
            self._remark("deepspeed_no_limit", self._where, [])
            return WatchedStep()
        if norm is None:
            self._remark(self._obstacle or "deepspeed_no_norm", self._where, [])
            return WatchedStep()

        before = _look(tensor, norm)
        step = WatchedStep(job=this_job(), before={tensor: before}, used={tensor}, marks=Mark.PARTITIONED)
        step.partitions = [HostCopy([norms]) for norms in self._received]
        if engine.fp16_enabled():
            step.loss_scale = scalar_copy(torch.ones((), device="cpu"))  # The engine's norm is without it.
        fate = Fate.RECEIVED if self._received else Fate.UNUSED
        site = CallSite(DEEPSPEED, self._where, columns=(), order=2.0, rounding=_ROUNDING, fate=fate)
        left = _look(tensor, norm.clamp(max=limit))
        step.calls = [SeenCall(site, [tensor], limit, before, before, left, norm=scalar_copy(norm))]
        return step

    def _norm(self) -> Tensor | None:
        has_overflowed = getattr(self._engine.optimizer, "overflow", False)
        norm = math.inf if has_overflowed else self._engine.get_global_grad_norm()
        if norm is None:
            return None
        value = norm.detach() if isinstance(norm, Tensor) else torch.tensor(float(norm), device="cpu")
        return value.to(float64_device(value.device), torch.float64, copy=True).reshape(1)


def _obstacle(engine: Any) -> str | None:
    """The remark on what keeps this engine's clipping from being checked."""
    if engine.pipeline_parallelism:
        return "deepspeed_pipeline"
    if engine.mpu is not None:
        return "deepspeed_mpu"
    if "muon" in type(engine.basic_optimizer).__name__.lower():  # DeepSpeed goes by the name too.
        return "deepspeed_muon"
    if not engine.zero_optimization():
        return "deepspeed_stage_0"
    # accelerate writes both sections into every configuration, with the device "none".
    offloads = engine.zero_offload_optimizer(), engine.zero_offload_param()
    if any(offload is not None and offload.device != "none" for offload in offloads):
        return "deepspeed_offload"
    return None


def _limit_in_use(engine: Any) -> float:
    """DeepSpeed's optimizers keep a limit of their own, which a checkpoint overwrites."""
    return _as_limit(getattr(engine.optimizer, "clip_grad", engine.gradient_clipping()))


def _as_limit(setting: float) -> float:
    return float(setting) if setting > 0 else math.inf


def _look(tensor: WatchedTensor, norm: Tensor) -> Look:
    return Look([tensor], 2.0, norm, HostCopy([norm]))
