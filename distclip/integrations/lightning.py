"""Clipping in the Lightning `Trainer`."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from distclip import Rule
from distclip._report import tensors_of
from distclip._step.models import clipped_part
from distclip._step.step import expect_closure
from distclip._step.wrappers import held, refuse_engine
from distclip.integrations._common import LateClipper, needs

with needs("lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.utilities.model_helpers import is_overridden

__all__ = ["ClipCallback"]


class ClipCallback(Callback):
    """Clip by `rule` before each optimizer step. `options` are `Clipper`'s.

    Like Lightning's own clipping, it takes each optimizer's parameters by themselves; each has its own rule state,
    which is saved and resumed with checkpoints. It logs `grad_norm`, the norm before clipping, and the report as
    `clip/<field>`. The names of further optimizers end in `_1`, `_2` and so on.
    """

    _has_clipped = False

    def __init__(self, rule: Rule, **options: Any) -> None:
        self._options = options
        self._clippers = [LateClipper(rule, **options)]
        self._ran_backward = False

    @property
    def rule(self) -> Rule:
        return self._clippers[0].rule

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        refuse_engine(trainer.strategy)
        if trainer.gradient_clip_val:
            raise ValueError("gradient_clip_val beside ClipCallback would clip twice; remove gradient_clip_val.")
        if is_overridden("configure_gradient_clipping", pl_module):
            raise ValueError("configure_gradient_clipping beside ClipCallback may clip twice; remove that method.")
        if self._has_clipped and not trainer.global_step:  # Another run, and not the same one going on.
            self._clippers, self._has_clipped = [LateClipper(self.rule, **self._options)], False

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._ran_backward = False
        # Without a scaler, Lightning calls `on_before_optimizer_step` from the closure, inside `optimizer.step()`.
        for optimizer in trainer.optimizers:
            expect_closure(held(optimizer))

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self._ran_backward = True

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        if scaler is not None and pl_module.automatic_optimization and not self._ran_backward:
            return  # training_step returned None, so Lightning will neither step nor update the scaler.
        index = trainer.optimizers.index(optimizer)
        while len(self._clippers) <= index:
            self._clippers.append(LateClipper(self.rule, **self._options))
        model = pl_module if trainer.strategy.model is None else trainer.strategy.model
        self._clippers[index].aim_at(model, clipped_part(model, optimizer))
        report, self._has_clipped = self._clippers[index].clip(optimizer, scaler), True
        values = {f"clip/{name}": value for name, value in tensors_of(report).items()}
        values["grad_norm"] = report.total_norm
        suffix = f"_{index}" if index else ""
        pl_module.log_dict({name + suffix: value.float() for name, value in values.items()})

    def state_dict(self) -> dict[str, Any]:
        return {"clippers": [clipper.state_dict() for clipper in self._clippers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not state_dict.get("clippers"):
            raise ValueError("This is not a ClipCallback's state; pass what its state_dict() returned.")
        clippers = [LateClipper(self.rule, **self._options) for _ in state_dict["clippers"]]
        for clipper, saved in zip(clippers, state_dict["clippers"], strict=True):
            clipper.load_state_dict(saved)
        self._clippers, self._has_clipped = clippers, False
