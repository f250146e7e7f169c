"""What the integrations share. The frameworks step the optimizer themselves, so they get `Clipper.step` in halves."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from distclip import Clipper, ClipReport, _stepping
from distclip._rules import Rule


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
        self._target = nn.ModuleList()
        super().__init__(self._target, rule, **options)

    def aim_at(self, module: nn.Module) -> None:
        del self._target[:]
        self._target.append(module)


def clip_before_step(
    clipper: Clipper, optimizers: list[Optimizer], scaler: GradScaler | None, in_closure: bool = False
) -> ClipReport:
    """Unscale and clip now, and see to it that the framework's coming step is skipped on all ranks or on none."""
    report = clipper._unscale_and_clip(optimizers, scaler)
    for optimizer in optimizers:
        _stepping.guard_next_step(optimizer, report.finite, in_closure)
    return clipper._checked(report)
