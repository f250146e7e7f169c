"""Clipping in the Lightning `Trainer`, of either package: `lightning` or `pytorch_lightning`."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from distclip import Clipper, Rule
from distclip._history.history import History
from distclip._report import tensors_of
from distclip._rules import saved
from distclip._rules.rule import refuse_misplaced_setting
from distclip._step.frameworks import expect_closure
from distclip._step.optimizers import held, refuse_engine
from distclip.integrations import _lightning
from distclip.integrations._common import (
    metrics_to_log,
    new_clipper,
    number_next_step,
    refuse_hidden_tensor_parallelism,
    restart_,
    with_history_for,
)
from distclip.integrations._models import (
    clipped_part,
    lists_parameters_of,
    refuse_optimizers_in_backward,
)
from distclip.integrations._releases import require_supported

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

__all__ = ["ClipCallback"]


class ClipCallback(_lightning.Callback):
    """Clip by `rule` before each optimizer step, and skip steps whose gradients are not finite.

    Like Lightning's own clipping, it takes each optimizer's parameters by themselves. Each has its own rule state,
    which is saved and resumed with checkpoints. It logs `grad_norm`, the norm before clipping. Under `clip/<name>` it
    logs that step's report, and `Clipper.metrics()` for all steps since the loggers' last row. The names of further
    optimizers end in `_1`, `_2` and so on.

    Args:
        rule: A built-in rule such as `Norm(1.0)`, its text, or a `Rule` of your own. It replaces `gradient_clip_val`.
        log_depth: Also log `clip/norm/<layer>`, where a layer is the first `log_depth` dotted parts of a name.
        options: `Clipper`'s: `topology`, `on_nonfinite`, `history`, `by_rank`, `record` and `drop_outliers`.

    Example:
        callback = ClipCallback(distclip.ZClip(), history=1000)
        lightning.Trainer(callbacks=[callback]).fit(task, loader)
        print(callback.history.explain())
    """

    _has_clipped = False
    _log_depth: int | None = None

    def __init__(self, rule: Rule | str | float, *, log_depth: int | None = None, **options: Any) -> None:
        self._log_depth, self._options = with_history_for(log_depth, options)
        self._clippers = [new_clipper(rule, self._options)]
        self._ran_backward = False

    def __setattr__(self, name: str, value: Any) -> None:
        refuse_misplaced_setting(self, name, self.rule if "_clippers" in vars(self) else None)
        super().__setattr__(name, value)

    @property
    def rule(self) -> Rule:
        """The rule, which all optimizers share. A schedule may assign its settings."""
        return self._clippers[0].rule

    @property
    def history(self) -> History | None:
        """The first optimizer's last steps, if a `history` was asked for. They are numbered as in the logs."""
        return self._clippers[0].history

    @property
    def clippers(self) -> list[Clipper]:
        """Each optimizer's `Clipper`, for its `history`, `skipped_steps` and `describe()`. Until `fit`, the first's."""
        return [*self._clippers]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Refuse a run that cannot be clipped or would be clipped twice, and start a new run afresh."""
        if stage != "fit":
            return
        package = _lightning.package_of(trainer)
        require_supported(package.__name__.partition(".")[0])
        refuse_engine(trainer.strategy)
        if trainer.gradient_clip_val:
            raise ValueError("gradient_clip_val beside ClipCallback would clip twice; remove gradient_clip_val.")
        if package.utilities.model_helpers.is_overridden("configure_gradient_clipping", pl_module):
            raise ValueError("configure_gradient_clipping beside ClipCallback may clip twice; remove that method.")
        if self._has_clipped and not trainer.global_step:  # Another run, and not the same one going on.
            del self._clippers[1:]
            restart_(self._clippers[0], self._options)
            self._has_clipped = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Find each optimizer's parameters in the wrapped model."""
        model = _wrapped(trainer)
        refuse_optimizers_in_backward(trainer.optimizers, [model])
        refuse_hidden_tensor_parallelism([model], self._clippers[0]._topology)
        for index, optimizer in enumerate(trainer.optimizers):
            _find_parameters(self._clipper(index), trainer, optimizer)
            number_next_step(self._clipper(index), _lightning.logged_step(trainer))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        """Get ready to skip from inside `optimizer.step()`, whose closure is where Lightning clips without a scaler."""
        self._ran_backward = False
        for optimizer in trainer.optimizers:
            expect_closure(held(optimizer))

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        """Note that this batch has a loss."""
        self._ran_backward = True

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        """Unscale, clip, and log the report."""
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        if scaler is not None and pl_module.automatic_optimization and not self._ran_backward:
            return  # training_step returned None, so Lightning will neither step nor update the scaler.
        index = trainer.optimizers.index(optimizer)
        clipper = self._clipper(index)
        if not lists_parameters_of(clipper._sources, optimizer):  # Fine-tuning adds parameters as it goes.
            _find_parameters(clipper, trainer, optimizer)
        number_next_step(clipper, _lightning.logged_step(trainer))
        report = clipper.clip(optimizer, scaler)
        self._has_clipped = True
        values = {f"clip/{name}": value.float() for name, value in tensors_of(report).items() if name != "skipped"}
        _log(pl_module, index, values | {"grad_norm": report.total_norm.float()})

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Log `metrics()` only when the loggers get a row, since taking them starts their sums anew."""
        if _lightning.logs_this_batch(trainer):
            for index, clipper in enumerate(self._clippers):
                metrics = metrics_to_log(clipper, self._log_depth)
                values = torch.tensor([*metrics.values()], dtype=torch.float32, device=pl_module.device)
                _log(pl_module, index, dict(zip(metrics, values, strict=True)))

    def state_dict(self) -> dict[str, Any]:
        """Each optimizer's rule state, for Lightning's checkpoints."""
        return {"clippers": [clipper.state_dict() for clipper in self._clippers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from what `state_dict()` returned. Another rule's state gives a warning and a fresh rule."""
        states = state_dict.get("clippers")
        if not states:
            raise ValueError("This is not a ClipCallback's state; pass what its state_dict() returned.")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for state in states:  # A damaged one must raise before any clipper has changed.
                saved.load(self.rule, state, strict=False)
        del self._clippers[len(states) :]
        for index, state in enumerate(states):
            self._clipper(index).load_state_dict(state, strict=False)
        self._has_clipped = False

    def _clipper(self, index: int) -> Clipper:
        while len(self._clippers) <= index:
            self._clippers.append(new_clipper(self.rule, self._options))
        return self._clippers[index]


def _find_parameters(clipper: Clipper, trainer: Trainer, optimizer: Optimizer) -> None:
    model = _wrapped(trainer)
    clipper._set_parameters([model], clipped_part(model, optimizer))


def _wrapped(trainer: Trainer) -> nn.Module:
    return trainer.lightning_module if trainer.strategy.model is None else trainer.strategy.model


def _log(pl_module: LightningModule, index: int, values: dict[str, Tensor]) -> None:
    suffix = f"_{index}" if index else ""
    _lightning.log(pl_module, {name + suffix: value for name, value in values.items()})
