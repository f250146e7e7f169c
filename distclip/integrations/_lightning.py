"""Lightning's two packages, each a separate copy of the same classes, and its private names."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from distclip.integrations._releases import needs

__all__ = ["Callback", "log", "logged_step", "logs_this_batch", "package_of"]


def _installed() -> list[ModuleType]:
    found = []
    errors = []
    for name in ("lightning.pytorch", "pytorch_lightning"):
        try:
            found.append(importlib.import_module(name))
        except ImportError as error:  # One that is absent, or too old to import, is not the one in use.
            errors.append(error)
    if not found:
        # Say what a package that is there lacks, before saying that the other is absent.
        raise min(errors, key=lambda error: "lightning" in (error.name or ""))
    return found


with needs("lightning"):
    _PACKAGES = _installed()

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = type("Callback", tuple(package.Callback for package in _PACKAGES), {})  # A Trainer takes only its own.


def package_of(trainer: Any) -> ModuleType:
    return next(package for package in _PACKAGES if isinstance(trainer, package.Trainer))


def logged_step(trainer: Any) -> int:
    """The number that the loggers give this batch. `global_step` differs: it counts each optimizer's steps."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def logs_this_batch(trainer: Any) -> bool:
    """Whether the loggers get a row when the batch ends."""
    is_accumulating = trainer.lightning_module.automatic_optimization and trainer.fit_loop._should_accumulate()
    is_due = trainer._logger_connector.should_update_logs or trainer.fast_dev_run
    return bool(trainer.loggers and is_due and not is_accumulating)


def log(pl_module: Any, values: dict[str, Tensor]) -> None:
    """As `log_dict`, for 0-dim values of one step. It reads nothing from the device.

    `log_dict` checks and registers each name anew, which takes longer than clipping a small model. So a name that
    Lightning has registered only gets its new value, in the entry that `callback_metrics` and the loggers both read.
    """
    trainer = pl_module.trainer
    results = trainer._results
    hook = pl_module._current_fx_name
    # In an epoch's first batch, a hook's first `log` clears its entries. That must not come after our values.
    will_clear = trainer._logger_connector.should_reset_tensors(hook)
    if will_clear or any(f"{hook}.{name}" not in results for name in values):
        pl_module.log_dict(values, batch_size=1)
        return
    for name, value in values.items():
        results.update_metrics(f"{hook}.{name}", value, batch_size=1)
