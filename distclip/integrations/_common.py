"""What the integrations share. The frameworks step the optimizer themselves, so they get `Clipper.step` in halves."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from distclip import Clipper, ClipReport
from distclip._base.arguments import Source
from distclip._rules import Rule
from distclip._step import stepping


@contextmanager
def needs(framework: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"distclip.integrations.{framework} needs {error.name}. Install it with `pip install {framework}`, "
            f"or `pip install '.[{framework}]'` in a checkout of distclip.",
            name=error.name,
        ) from error


class LateClipper(Clipper):
    """A `Clipper` that is made, and may load its state, before the framework has built and wrapped the model."""

    def __init__(self, rule: Rule, **options: Any) -> None:
        super().__init__([], rule, **options)

    def aim_at(self, model: nn.Module, part: list[Source] | None = None) -> None:
        """Clip `model`, or only `part` of it."""
        self._model, self._sources = model, [model] if part is None else part


def clip_before_step(
    clipper: Clipper, optimizers: list[Optimizer], scaler: GradScaler | None, in_closure: bool = False
) -> ClipReport:
    """Unscale and clip now, and see to it that the framework's coming step is skipped on all ranks or on none."""
    report = clipper._unscale_and_clip(optimizers, scaler)
    stepping.guard_next_step(optimizers, report.finite, scaler is not None, in_closure)
    return clipper._checked(report)
