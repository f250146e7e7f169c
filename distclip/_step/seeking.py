"""Find the optimizers that a clipping call was not given. torch's global hook is on only while a call seeks some."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from distclip._step.optimizers import parameters_of
from distclip._torch.hooks import never_compiled
from distclip._torch.modes import compile_time_constant
from distclip._util.members import Members


class Seeker(Protocol):
    def concerns(self, ids: Iterable[int]) -> bool:
        """Whether it seeks the optimizer that holds the parameters with these ids."""

    def meet(self, optimizer: Optimizer) -> None:
        """Such an optimizer is about to step."""


SEEKERS: Members[Seeker] = Members(lambda: register_optimizer_step_pre_hook(_before_any_step).remove)


@never_compiled
def introduce(optimizer: Optimizer) -> None:
    """Show the optimizer to those who seek it."""
    if SEEKERS:
        ids = set(map(id, parameters_of(optimizer)))
        for seeker in SEEKERS:
            if seeker.concerns(ids):
                seeker.meet(optimizer)


def _before_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    # Another model's compiled step must keep its graph whole.
    if not torch.compiler.is_compiling() or _is_sought(tuple([id(param) for param in parameters_of(optimizer)])):
        introduce(optimizer)


@compile_time_constant
def _is_sought(ids: tuple[int, ...]) -> bool:
    return any(seeker.concerns(ids) for seeker in SEEKERS)
