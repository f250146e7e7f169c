"""The parameters whose gradients are followed through each pass: those of the clippers and the optimizers that live."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import suppress

from torch import Tensor, nn
from torch.optim import Optimizer

from distclip._layout.parameters import LocalParameters
from distclip._layout.sources import Source
from distclip._loop.optimizers import parameters_of


class WatchedSources:
    """What one `Clipper` clips.

    Attributes:
        within: The whole models, where an integration gives it a part of them.
        traced_skip: The `skipped` of its latest call, if that was compiled and so could not tell the optimizers.
    """

    def __init__(self, sources: list[Source], within: Sequence[nn.Module]) -> None:
        self.sources = sources
        self.within = within
        self.traced_skip: Tensor | None = None
        CLIPPED.add(self)

    def parameters(self) -> LocalParameters:
        return LocalParameters(self.sources, within=self.within)


CLIPPED: weakref.WeakSet[WatchedSources] = weakref.WeakSet()
OPTIMIZERS: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # those that have stepped, or met a scaler or a clipper


def of_clippers() -> list[LocalParameters]:
    found = []
    for watched in [*CLIPPED]:
        with suppress(Exception):  # A pass of another model must not fail for it. The clipper's own call will raise.
            found.append(watched.parameters())
    return found


def all_parameters(clipped: list[LocalParameters]) -> dict[int, Tensor]:
    """By id."""
    params: dict[int, Tensor] = {}
    for some in [*[each.params for each in clipped], *map(parameters_of, [*OPTIMIZERS])]:
        params.update(zip(map(id, some), some, strict=True))
    return params
