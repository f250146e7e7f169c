"""What one `Clipper` knows of the training loop around it: its parameters, its optimizers and its scalers."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from distclip._layout.parameters import LocalParameters
from distclip._layout.sources import Source
from distclip._step.guard import guard_of, skips_of
from distclip._step.optimizers import parameters_of
from distclip._step.scale_states import ScaleStates
from distclip._step.seeking import SEEKERS
from distclip._step.skipping import PendingSkip
from distclip._torch import amp
from distclip._torch.modes import compile_time_constant
from distclip._util.members import Members


class Loop:
    """It keeps no optimizer and no scaler alive.

    Attributes:
        sources: What the clipper clips.
        within: The whole models, where an integration gives it a part of them.
        thread: The one that made the clipper, or that called it last.
        optimizers: Those that it was given, and those that it has seen step on its parameters.
        scalers: The states under each scaler that it was given or has noticed.
        scaler: The states under the scaler that its latest call was given.
        iteration: How often that scaler had been updated by that call.
        is_covered: Whether the optimizers of its latest call hold all its trained parameters.
        pending: Its latest call's skip.
        traced_skip: The `skipped` of its latest call, if that was compiled and so could not tell the optimizers.
        is_traced: Whether any of its calls has been compiled.
        interrupted: Its latest step, if an exception has stopped that.
    """

    def __init__(self) -> None:
        self.sources: list[Source] = []
        self.within: Sequence[nn.Module] = ()
        self.thread = threading.get_ident()
        self.optimizers: Members[Optimizer] = Members()
        self.scalers: Members[ScaleStates] = Members()
        self.scaler: ScaleStates | None = None
        self.iteration = 0
        self.is_covered = False
        self.pending: PendingSkip | None = None
        self.traced_skip: Tensor | None = None
        self.is_traced = False
        self.interrupted: Any = None
        self._traced_ids: set[int] = set()
        self._steps_at_the_call: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()

    def parameters(self) -> LocalParameters:
        return LocalParameters(self.sources, within=self.within)

    def parameters_if_readable(self) -> LocalParameters:
        """For code outside a call, which must not fail for this model. The clipper's next call will raise."""
        with suppress(Exception):
            return self.parameters()
        return LocalParameters([])

    def scale_of_pass(self) -> Tensor | None:
        """From a hook: the loss scale, if the running pass starts from a scaled loss."""
        for states in self.scalers:
            if states.is_in_a_pass:
                return amp.loss_scale(states.scaler)
        return None

    def presumed_scale(self) -> Tensor | None:
        """A pass that starts from no scaled loss counts as scaled if the scaler is passed, as in torch."""
        if self.scaler is None or self.scaler.scaler is None:
            return None
        return amp.loss_scale(self.scaler.scaler)

    def expect_a_step(self, optimizer: Optimizer) -> None:
        """The optimizer's next step belongs to the latest call."""
        self.optimizers.add(optimizer)
        self._steps_at_the_call[optimizer] = guard_of(optimizer).steps

    def has_missed_a_step(self) -> bool:
        """Whether an optimizer of the latest call has since stepped without one."""
        at_the_call = [*self._steps_at_the_call.items()]  # The hook that asks may run in another thread.
        return any(guard_of(optimizer).steps > steps + 1 for optimizer, steps in at_the_call)

    def begin_call(self, given: Sequence[Optimizer]) -> None:
        """A call ends its own clipper's earlier skip, and another clipper's if the gradients are new."""
        self.thread = threading.get_ident()
        self.interrupted = None
        self.traced_skip = None
        self._steps_at_the_call.clear()
        if self.pending is not None:
            self.pending.end()
        for optimizer in given:
            for skip in skips_of(optimizer):
                skip.end_if_freed()

    def add_skip(self, flag: Tensor, given: Sequence[Optimizer], others: set[int]) -> PendingSkip:
        """If `flag`, skip the next step of the `given` optimizers, and of any that holds one of the `others`."""
        skip = PendingSkip(self, flag, given, others)
        known = [each for each in self.optimizers if each not in given and skip.concerns(map(id, parameters_of(each)))]
        skip.refuse_steps_under_way([*given, *known])
        for optimizer in [*given, *known]:
            skip.tell(optimizer)
        if others:
            SEEKERS.add(skip)
        self.pending = skip
        return skip

    # A compiled call can only leave its flag here. It is passed on when an optimizer comes to its step.

    @compile_time_constant
    def prepare_tracing(self) -> None:
        self.is_traced = True
        self._traced_ids = self.parameters_if_readable().ids
        SEEKERS.add(self)

    def concerns(self, ids: Iterable[int]) -> bool:
        return not self._traced_ids.isdisjoint(ids)

    def meet(self, optimizer: Optimizer) -> None:
        flag = self.traced_skip
        if flag is not None:
            self.begin_call([])
            self.pending = PendingSkip(self, flag, [], self._traced_ids)
            SEEKERS.add(self.pending)
            self.pending.tell(optimizer)
