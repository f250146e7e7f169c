"""DeepSpeed keeps gradients out of `.grad`, and clips inside its engine's step. So its own norm and limit count."""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from distclip._diagnose.watch.catalog import WatchedTensor
from distclip._diagnose.watch.looks import Look, scalar_copy
from distclip._diagnose.watch.step import SeenCall, WatchedStep
from distclip._history.format import DEEPSPEED, CallSite, Fate, Mark
from distclip._history.writer import this_job
from distclip._kernels import HostCopy, Units, float64_device
from distclip._step.optimizers import parameters_of

MODULE = "deepspeed.runtime.engine"
_ROUNDING = 1e-4
# One for each engine that has stepped. Making an engine fires none of torch's hooks.
_TENSORS: weakref.WeakKeyDictionary[Any, WatchedTensor] = weakref.WeakKeyDictionary()


def is_in_use() -> bool:
    return bool(_TENSORS)


def holds(params: list[Tensor]) -> bool:
    held = {id(param) for engine in [*_TENSORS] for param in engine.parameters()}
    return bool(held) and not held.isdisjoint(map(id, params))


class EngineStep:
    """One step of an engine. Its torch optimizer gets this rank's partitions, one after another."""

    def __init__(self, engine: Any, where: str) -> None:
        self._engine = engine
        self._where = where
        self._received: list[Tensor] = []

    def receive(self, optimizer: Optimizer) -> None:
        grads = [param.grad for param in parameters_of(optimizer) if param.grad is not None]
        if grads:
            self._received.append(Units([*grads]).sums_of_powers(2.0, float64_device(grads[0].device)).sqrt())

    def seen(self) -> WatchedStep:
        """Once the engine has stepped."""
        engine = self._engine
        tensor = _TENSORS.setdefault(engine, WatchedTensor("DeepSpeed's gradients", shape=()))
        norm = self._norm()
        limit = float(engine.gradient_clipping())
        before = _look(tensor, norm)
        step = WatchedStep(job=this_job(), before={tensor: before})
        step.partitions = [HostCopy([norms]) for norms in self._received]
        step.marks = Mark.PARTITIONED if engine.zero_optimization() else Mark.NONE
        if engine.fp16_enabled():
            step.loss_scale = scalar_copy(torch.ones((), device="cpu"))  # The engine's norm is without it.
        limit = limit if limit > 0 else math.inf
        fate = Fate.RECEIVED if self._received else Fate.UNUSED
        site = CallSite(DEEPSPEED, self._where, columns=(), order=2.0, rounding=_ROUNDING, fate=fate)
        left = _look(tensor, norm.clamp(max=limit))
        step.calls = [SeenCall(site, [tensor], limit, before, before, left, norm=scalar_copy(norm))]
        return step

    def _norm(self) -> Tensor:
        norm = self._engine.get_global_grad_norm()
        if getattr(self._engine.optimizer, "overflow", False):
            norm = math.inf
        elif norm is None and self._received and not self._engine.zero_optimization():  # It has not clipped.
            norm = torch.cat(self._received).norm()
        elif norm is None:
            raise RuntimeError("DeepSpeed is set to compute no gradient norm; set gradient_clipping.")
        value = norm.detach() if isinstance(norm, Tensor) else torch.tensor(float(norm), device="cpu")
        return value.to(float64_device(value.device), torch.float64, copy=True).reshape(1)


def _look(tensor: WatchedTensor, norm: Tensor) -> Look:
    return Look([tensor], 2.0, norm, HostCopy([norm]))
