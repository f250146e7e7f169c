"""What distclip needs from inside an `Accelerator`. Every private accelerate name is in this file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from distclip import _arguments, _compat, _scaling, _stepping
from distclip._arguments import Parameters, Source
from distclip._kernels.dispatch import on_host
from distclip._layout.collect import Collection


def refuse_own_clippers(accelerator: Any) -> None:
    name = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}.get(accelerator.distributed_type)
    if name is not None:
        raise ValueError(
            f"{name} keeps gradients out of .grad and clips them itself, so distclip cannot; "
            f"set gradient_clipping in the {name} configuration instead."
        )


def with_fsdp1_models(accelerator: Any, parameters: Parameters) -> list[Source]:
    """Add each prepared FSDP1 model whose trainable parameters are all there: only the wrapper knows its shards."""
    sources = _arguments.sources("parameters", parameters)
    shards = {id(source) for source in sources if isinstance(source, Tensor) and _compat.is_fsdp1_shard(source)}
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
    for optimizer in _stepping.optimizer_list(optimizers):
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        inner.append(optimizer)
    return _stepping.optimizer_list(inner)


def prepared_optimizers(accelerator: Any) -> list[Optimizer]:
    return unwrapped(accelerator._optimizers)


def report_skip(accelerator: Any, optimizers: list[Optimizer], finite: Tensor) -> None:
    """Let `optimizer_step_was_skipped`, and with it the schedulers, know. On a device, only who asks waits."""
    for wrapper in accelerator._optimizers:
        if unwrapped(wrapper)[0] in optimizers:
            wrapper._is_overflow = not finite if on_host(finite) else ~finite


def scaler_of(accelerator: Any) -> GradScaler | None:
    scaler = _scaling.active(accelerator.scaler)
    if scaler is not None and len(accelerator._optimizers) > 1 and "update" not in vars(scaler):
        _hold_update(scaler, prepared_optimizers(accelerator))
    return scaler


def _hold_update(scaler: GradScaler, optimizers: list[Optimizer]) -> None:
    """Put off the scaler's update until all optimizers have stepped, or the next loss is scaled.

    accelerate updates after each optimizer's step. That makes the scaler forget that the next optimizer's gradients
    are unscaled already, and may change the scale under those that are not.
    """
    patched, owed = vars(scaler), False

    def release() -> None:
        del patched["update"], patched["scale"]
        if owed:
            scaler.update()

    def update(new_scale: float | Tensor | None = None) -> None:
        nonlocal owed
        owed = new_scale is None
        records = _compat.scaler_records(scaler)
        if not owed or all(id(each) in records and records[id(each)].stepped for each in optimizers):
            release()
        if not owed:
            scaler.update(new_scale)

    def scale(outputs: Any) -> Any:
        release()
        return scaler.scale(outputs)

    patched.update(update=update, scale=scale)
