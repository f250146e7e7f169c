"""What distclip needs from inside an `Accelerator`. Every private accelerate name is in this file."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from distclip._base import amp, arguments, fsdp1
from distclip._base.arguments import Parameters, Source
from distclip._kernels import on_host
from distclip._layout.collect import Collection
from distclip._step import scaling, stepping


def refuse_own_clippers(accelerator: Any) -> None:
    name = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}.get(accelerator.distributed_type)
    if name is not None:
        raise ValueError(
            f"{name} keeps gradients out of .grad and clips them itself, so distclip cannot; "
            f"set gradient_clipping in the {name} configuration instead."
        )


def with_fsdp1_models(accelerator: Any, parameters: Parameters) -> list[Source]:
    """Add each prepared FSDP1 model whose trainable parameters are all there: only the wrapper knows its shards."""
    sources = arguments.sources("parameters", parameters)
    shards = {id(source) for source in sources if isinstance(source, Tensor) and fsdp1.is_shard(source)}
    if not shards:
        return sources
    given, models = set(map(id, sources)), list[nn.Module]()
    for model in accelerator._models:
        params = Collection([model]).params
        if any(id(p) in shards for p in params) and all(id(p) in given or not p.requires_grad for p in params):
            models.append(model)
    return [*models, *sources]


def unwrapped(optimizers: Optimizer | Sequence[Optimizer]) -> list[Optimizer]:
    """The optimizers inside accelerate's wrappers, which are the ones that the scaler knows."""
    from accelerate.optimizer import AcceleratedOptimizer

    inner = []
    for optimizer in stepping.optimizer_list(optimizers):
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        inner.append(optimizer)
    return stepping.optimizer_list(inner)


def prepared_optimizers(accelerator: Any) -> list[Optimizer]:
    return unwrapped(accelerator._optimizers)


def report_skip(accelerator: Any, optimizers: list[Optimizer], finite: Tensor) -> None:
    """Let `optimizer_step_was_skipped`, and with it the schedulers, know. On a device, only who asks waits."""
    for wrapper in accelerator._optimizers:
        if unwrapped(wrapper)[0] in optimizers:
            wrapper._is_overflow = not finite if on_host(finite) else ~finite


def scaler_of(accelerator: Any, optimizers: list[Optimizer], owner: object) -> GradScaler | None:
    """The scaler, ready for `owner` to unscale the gradients of these optimizers."""
    scaler = scaling.active(accelerator.scaler)
    if scaler is not None:
        watch = getattr(vars(scaler).get("update"), "__self__", None)
        if not isinstance(watch, _ScalerWatch):
            watch = _ScalerWatch(scaler, prepared_optimizers(accelerator))
        if watch.outdated & set(map(id, optimizers)):
            scaling.forget(scaler, optimizers, owner)
            watch.outdated -= set(map(id, optimizers))
    return scaler


class _ScalerWatch:
    """Stands in for a scaler's `update` and `scale`, from a clipping call until that step's update.

    accelerate updates after each optimizer's step. With several optimizers, that makes the scaler forget that the next
    one's gradients are unscaled already, and may change the scale under those that are not. And if the user skips the
    step, there is no update, so the next gradients would pass for unscaled.
    """

    def __init__(self, scaler: GradScaler, optimizers: list[Optimizer]) -> None:
        self._scaler, self._optimizers, self._owed = scaler, optimizers, False
        self._update, self._scale = scaler.update, scaler.scale
        self._shadowed = {name: value for name, value in vars(scaler).items() if name in ("update", "scale")}
        self.outdated: set[Hashable] = set()  # what was unscaled before the latest backward pass
        vars(scaler).update(update=self.update, scale=self.scale)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        self._owed, records = True, amp.scaler_records(self._scaler)
        if new_scale is not None or all(id(each) in records and records[id(each)].stepped for each in self._optimizers):
            self._finish(new_scale)

    def scale(self, outputs: Any) -> Any:
        records = amp.scaler_records(self._scaler)
        if self._owed or any(flag for record in records.values() for flag in record.overflows):
            self._finish()
        self.outdated = set(records)
        return self._scale(outputs)

    def _finish(self, new_scale: float | Tensor | None = None) -> None:
        attributes = vars(self._scaler)
        del attributes["update"], attributes["scale"]
        attributes.update(self._shadowed)
        self._update(new_scale)
