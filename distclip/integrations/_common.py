"""What the integrations share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from distclip import Clipper, Rule
from distclip._step.models import Source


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
        """Clip `model`, or only `part` of it. A rule or a topology speaks of the whole model either way."""
        self._model, self._sources = model, [model] if part is None else part
