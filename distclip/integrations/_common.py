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


def refuse_state_that_one_rank_cannot_save(clipper: Clipper) -> None:
    topology = clipper._topology
    if topology is not None and (topology._pipeline or topology._private) and clipper.rule.initial_tensor_state():
        raise ValueError(
            f"{clipper.rule} keeps state for each tensor, which differs between stages and experts, and this framework "
            "saves only one rank's. Use a plain Clipper, and save it with torch.distributed.checkpoint."
        )


class LateClipper(Clipper):
    """A `Clipper` that is made, and may load its state, before the framework has built and wrapped the model."""

    def __init__(self, rule: Rule, **options: Any) -> None:
        super().__init__([], rule, **options)
        refuse_state_that_one_rank_cannot_save(self)

    def aim_at(self, model: nn.Module, part: list[Source] | None = None) -> None:
        """Clip `model`, or only `part` of it. A rule or a topology speaks of the whole model either way."""
        self._models, self._sources = [model], [model] if part is None else part
