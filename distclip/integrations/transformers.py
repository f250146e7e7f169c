"""Clipping in the transformers `Trainer`."""

from __future__ import annotations

import functools
import pickle
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from distclip import ClipReport, Rule
from distclip.integrations import _accelerator
from distclip.integrations._common import LateClipper, needs

with needs("transformers"):
    from transformers import Trainer, TrainingArguments

__all__ = ["attach"]

_STATE_FILE = "distclip_state.pt"


def attach(trainer: Trainer, rule: Rule, **options: Any) -> None:
    """Make `trainer` clip by `rule` in place of its own clipping. `options` are `Clipper`'s.

    `grad_norm` in the logs is the norm before clipping, and the report is logged as `clip/<field>`. The rule's state
    is saved in each checkpoint and resumed from it.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"attach takes a transformers.Trainer, not {type(trainer).__name__}.")
    _accelerator.refuse_other_engines(trainer.accelerator)
    hooks = _Hooks(trainer, functools.partial(LateClipper, rule, **options))
    if isinstance(getattr(vars(trainer).get("_get_grad_norm"), "__self__", None), _Hooks):
        raise ValueError(
            "A rule is attached to this Trainer already; attach one, and assign its settings to change it."
        )
    limit = trainer.args.max_grad_norm
    if limit not in (0, TrainingArguments.max_grad_norm, getattr(rule, "max_norm", 0)):
        raise ValueError(f"max_grad_norm={limit} conflicts with {rule}, which replaces it; set max_grad_norm=0.")
    # The public route, a callback, comes after a norm pass of the Trainer's own, and that norm is the one it logs.
    for name in _Hooks.REPLACED:
        setattr(trainer, name, getattr(hooks, name))


class _Hooks:
    """Stand-ins for methods of one `Trainer`. Every private transformers name is in this class."""

    REPLACED = (
        "_clip_grad_norm",
        "_get_grad_norm",
        "_save_optimizer_and_scheduler",
        "_load_optimizer_and_scheduler",
        "log",
        "_inner_training_loop",
    )

    def __init__(self, trainer: Trainer, new_clipper: Callable[[], LateClipper]) -> None:
        if missing := [name for name in self.REPLACED if not hasattr(trainer, name)]:
            raise RuntimeError(f"This release's Trainer has no {missing[0]} to hook into; install transformers 5.27.")
        self.trainer: Any = trainer
        self.new_clipper, self.clipper = new_clipper, new_clipper()
        self.report: ClipReport | None = None
        self.original = {name: getattr(trainer, name) for name in self.REPLACED}

    def _clip_grad_norm(self, model: nn.Module) -> None:
        """Turned off. The Trainer calls `_get_grad_norm` next, whatever its `max_grad_norm` is."""

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Tensor:
        accelerator = self.trainer.accelerator
        optimizers = _accelerator.as_prepared(accelerator, self.trainer.optimizer)
        self.clipper.aim_at(model)
        self.report = self.clipper.clip(optimizers, _accelerator.shared_scaler(accelerator))
        return self.report.total_norm

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        """Each run starts the rule afresh, before a checkpoint is loaded."""
        self.clipper, self.report = self.new_clipper(), None
        return self.original["_inner_training_loop"](batch_size, *args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self.report is not None and "grad_norm" in logs:
            logs |= {f"clip/{name}": float(value) for name, value in self.report.as_dict().items()}
        self.original["log"](logs, *args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self.original["_save_optimizer_and_scheduler"](output_dir)
        if self.trainer.args.should_save:
            torch.save(self.clipper.state_dict(), Path(output_dir, _STATE_FILE))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self._load(Path(checkpoint, _STATE_FILE))
        self.original["_load_optimizer_and_scheduler"](checkpoint)

    def _load(self, path: Path) -> None:
        if not path.exists():
            warnings.warn(f"{path.parent} holds no distclip state, so the rule starts afresh.", stacklevel=2)
            return
        try:
            saved = torch.load(path, weights_only=True)
        except (EOFError, OSError, RuntimeError, pickle.UnpicklingError) as error:
            raise ValueError(f"{path} is truncated or damaged; delete it to start the rule afresh.") from error
        self.clipper.load_state_dict(saved)
