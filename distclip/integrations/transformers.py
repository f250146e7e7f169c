"""Clipping in the transformers `Trainer`."""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer

from distclip import AdaGC, Clipper, ClipReport, Rule
from distclip._rules.rule import leaves, limits_nothing
from distclip._rules.text import as_rule
from distclip._step.optimizers import parameters_of
from distclip._step.seeking import SEEKERS
from distclip._step.snapshots import any_nonzero
from distclip._step.watchdog import refuse_step_in_backward
from distclip._util.warnings import warn
from distclip.integrations import _accelerator
from distclip.integrations._common import (
    metrics_to_log,
    new_clipper,
    number_next_step,
    refuse_hidden_tensor_parallelism,
    restart_,
    with_history_for,
)
from distclip.integrations._models import refuse_optimizers_in_backward
from distclip.integrations._releases import needs, release_of, require_supported, requirement

with needs("transformers"):
    from transformers import Trainer, TrainerCallback, TrainingArguments

__all__ = ["attach"]

_STATE_FILE = "distclip_state.pt"


def attach(trainer: Trainer, rule: Rule | str | float, *, log_depth: int | None = None, **options: Any) -> Clipper:
    """Make `trainer` clip by `rule` in place of its own clipping, and skip steps whose gradients are not finite.

    Each log line has `grad_norm`, the latest norm before clipping. Under `clip/<name>` it has that step's report, and
    `Clipper.metrics()` for all steps since the line before. The rule's state is saved in each checkpoint and resumed
    from it. Each `train()` starts afresh, unless it resumes.

    Args:
        trainer: Its `max_grad_norm` must be 0, the default (which is then ignored), or a `max_norm` in the rule.
        rule: A built-in rule such as `Norm(1.0)`, its text, or a `Rule` of your own.
        log_depth: Also log `clip/norm/<layer>`, where a layer is the first `log_depth` dotted parts of a name.
        options: `Clipper`'s: `topology`, `on_nonfinite`, `history`, `by_rank`, `record` and `drop_outliers`.

    Returns:
        The `Clipper` that the trainer calls, for its `history`, `rule`, `skipped_steps` and `describe()`. It serves
        every `train()`, and its history numbers the steps as the logs do.

    Example:
        clipper = attach(trainer, distclip.ZClip(), history=1000)
        trainer.train()
        print(clipper.history.explain())
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"attach takes a transformers.Trainer, not {type(trainer).__name__}.")
    require_supported("transformers")
    _accelerator.refuse_unsupported(trainer.accelerator)
    rule = as_rule(rule)
    kind = _HooksInTheLoop if release_of("transformers") < (5, 3) else _HooksOnTheNorm
    hooks = kind(trainer, rule, *with_history_for(log_depth, options))
    if isinstance(getattr(vars(trainer).get("_inner_training_loop"), "__self__", None), _Hooks):
        raise ValueError(
            "A rule is attached to this Trainer already; attach one, and assign its settings to change it."
        )
    limit = trainer.args.max_grad_norm or 0
    # A group's limit does not cover the other parameters, and AdaGC's ends with its warm-up.
    overall = [leaf for _, leaf, group in leaves(rule) if group is None and not isinstance(leaf, AdaGC)]
    lasting_limits = [getattr(leaf, "max_norm", 0) for leaf in overall]
    if limit not in (0, TrainingArguments.max_grad_norm, *lasting_limits):
        raise ValueError(f"max_grad_norm={limit} conflicts with {rule}, which replaces it; set max_grad_norm=0.")
    hooks.refuse_what_cannot_be_clipped()
    if limit and limits_nothing(rule):
        warn(
            f"{rule} limits nothing, and it replaces the Trainer's clipping to max_grad_norm={limit}. To keep "
            f"that, attach Chain({type(rule).__name__}(...), Norm({limit})); to clip nothing, set max_grad_norm=0."
        )
    for name in hooks.original:
        setattr(trainer, name, getattr(hooks, name))
    return hooks.clipper


class _Hooks(TrainerCallback):
    """Stand-ins for methods of one `Trainer`. Every private transformers name is in this class and its subclasses.

    During a run it is also the first callback, so that the user's see clipped gradients, as with the Trainer's own.
    """

    REPLACED: tuple[str, ...] = (
        "train",
        "_inner_training_loop",
        "_save_optimizer_and_scheduler",
        "_load_optimizer_and_scheduler",
        "log",
    )

    def __init__(self, trainer: Trainer, rule: Rule, log_depth: int | None, options: dict[str, Any]) -> None:
        if missing := [name for name in self.REPLACED if not hasattr(trainer, name)]:
            raise RuntimeError(
                f"This release's Trainer has no {missing[0]} to hook into. distclip is made for "
                f"{requirement('transformers')} and was run up to 5.27; install that, or a newer distclip."
            )
        self.trainer: Any = trainer
        self.options = options
        self.clipper = new_clipper(rule, options)
        self.log_depth = log_depth
        self.report: ClipReport | None = None
        self._first_step: _FirstStep | None = None
        self.original = {name: getattr(trainer, name) for name in self.REPLACED}

    def refuse_what_cannot_be_clipped(self) -> None:
        trainer = self.trainer
        name = getattr(trainer.args.optim, "value", trainer.args.optim)
        if trainer.optimizer is None and name.endswith(("layerwise", "lomo")):
            refuse_step_in_backward(f"optim={name!r}")
        refuse_optimizers_in_backward([] if trainer.optimizer is None else [trainer.optimizer], [trainer.model])
        refuse_hidden_tensor_parallelism([trainer.model], self.clipper._topology)

    def train(self, /, *args: Any, **kwargs: Any) -> Any:
        """A subclass with a loop of its own calls no other stand-in, and only its optimizer's step shows that."""
        self._first_step = _FirstStep(self.trainer)
        try:
            return self.original["train"](*args, **kwargs)
        finally:
            self._first_step = None

    def clip(self) -> Tensor:
        self._first_step = None
        accelerator = self.trainer.accelerator
        optimizers = _accelerator.as_prepared(accelerator, self.trainer.optimizer)
        # The Trainer counts a step before it logs it.
        number_next_step(self.clipper, self.trainer.state.global_step + 1)
        self.report = self.clipper.clip(optimizers, _accelerator.shared_scaler(accelerator))
        return self.report.total_norm

    def pass_weight(self) -> float:
        """An epoch's last step may accumulate fewer passes, and the Trainer then weighs each more."""
        usual: int = self.trainer.args.gradient_accumulation_steps
        return usual / (getattr(self.trainer, "current_gradient_accumulation_steps", None) or usual)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.refuse_what_cannot_be_clipped()  # The model and the optimizer may have been made only now.
        self.clipper._set_parameters([self.trainer.model_wrapped], [self.trainer.model_wrapped])
        if self.clipper._outliers is not None:
            self.clipper._outliers.pass_weight = self.pass_weight
        number_next_step(self.clipper, self.trainer.state.global_step + 1)

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        """Each run starts the rule afresh, before a checkpoint is loaded."""
        restart_(self.clipper, self.options)
        self.report = None
        self.trainer.callback_handler.callbacks.insert(0, self)
        try:
            return self.original["_inner_training_loop"](batch_size, *args, **kwargs)
        finally:
            self.trainer.pop_callback(self)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self.report is not None and "grad_norm" in logs:
            logs |= {f"clip/{name}": float(value) for name, value in self.report.as_dict().items()}
            logs |= metrics_to_log(self.clipper, self.log_depth)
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
            warn(f"{path.parent} holds no distclip state, so the rule starts afresh.")
            return
        try:
            saved = torch.load(path, weights_only=True)
        except (EOFError, OSError, RuntimeError, pickle.UnpicklingError) as error:
            raise ValueError(f"{path} is truncated or damaged; delete it to start the rule afresh.") from error
        self.clipper.load_state_dict(saved, strict=False)


class _FirstStep:
    """It lives from the beginning of `train()` until the first clipping call."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Any = trainer
        SEEKERS.add(self)

    def _ids(self) -> set[int]:
        models = self._trainer.model, self._trainer.model_wrapped
        return {id(param) for model in models for param in model.parameters()}

    def concerns(self, ids: Iterable[int]) -> bool:
        return not self._ids().isdisjoint(ids)

    def meet(self, optimizer: Optimizer) -> None:
        trainer = self._trainer
        ours = self._ids()
        # Loading a distributed checkpoint takes a step on zeros.
        if any_nonzero([param for param in parameters_of(optimizer) if id(param) in ours]):
            raise RuntimeError(
                f"An optimizer steps on this {type(trainer).__name__}'s model without the clipping that attach has set "
                "up, as in a subclass with a training loop of its own. Use an AcceleratorClipper in that loop."
            )


class _HooksOnTheNorm(_Hooks):
    """From 5.3 on, a callback would come after a norm pass of the Trainer's own, and that norm is the one it logs."""

    REPLACED = (*_Hooks.REPLACED, "_clip_grad_norm", "_get_grad_norm")

    def _clip_grad_norm(self, model: nn.Module) -> None:
        """Turned off. The Trainer calls `_get_grad_norm` next, whatever its `max_grad_norm` is."""

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Tensor:
        return self.clip()


class _HooksInTheLoop(_Hooks):
    """Before 5.3, the Trainer clips in the body of its loop. Under `max_grad_norm=0` it takes no norm and logs none."""

    REPLACED = (*_Hooks.REPLACED, "_maybe_log_save_evaluate")

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        settings = self.trainer.args
        limit = settings.max_grad_norm
        settings.max_grad_norm = 0.0
        try:
            return super()._inner_training_loop(batch_size, *args, **kwargs)
        finally:
            settings.max_grad_norm = limit

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.clip()

    def _maybe_log_save_evaluate(self, tr_loss: Tensor, grad_norm: Any, *args: Any, **kwargs: Any) -> None:
        norm = grad_norm if self.report is None else self.report.total_norm
        self.original["_maybe_log_save_evaluate"](tr_loss, norm, *args, **kwargs)
