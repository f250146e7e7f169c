"""What distclip needs from inside an `Accelerator`. Its other private names are in `_step/optimizers.py`."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from distclip._step.frameworks import expect_closure, share_scaler
from distclip._step.optimizers import Optimizers, active, all_held, refuse_engine
from distclip.integrations._releases import require_supported


def refuse_unsupported(accelerator: Any) -> None:
    require_supported("accelerate")
    refuse_engine(accelerator.distributed_type)


def prepared_models(accelerator: Any) -> list[nn.Module]:
    return list(accelerator._models)


def prepared_optimizers(accelerator: Any) -> list[Optimizer]:
    return list(accelerator._optimizers)


def as_prepared(accelerator: Any, optimizers: Optimizers) -> list[Optimizer]:
    """The wrappers that `prepare` made, also for an optimizer that was given without its own, all under guard."""
    wrappers = {id(one.inner): one for one in all_held(accelerator._optimizers)}
    found = [one if one.wrappers else wrappers.get(id(one.inner), one) for one in all_held(optimizers)]
    for one in found:
        expect_closure(one)
    return [one.outer for one in found]


def refuse_freed(accelerator: Any, prepared: list[Optimizer]) -> None:
    """The accelerator has let go of a clipper's optimizers, and trains others."""
    if prepared and accelerator._optimizers and not any(each in accelerator._optimizers for each in prepared):
        raise ValueError(
            "This AcceleratorClipper's optimizers were freed from the accelerator, which now has others. "
            "A new model, such as the next fold's, needs a new AcceleratorClipper."
        )


def shared_scaler(accelerator: Any) -> GradScaler | None:
    """The scaler, which will now wait for all prepared optimizers before its next update."""
    scaler = active(accelerator.scaler)
    if scaler is not None:
        share_scaler(scaler, accelerator._optimizers)
    return scaler
