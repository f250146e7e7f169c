"""What a clipping call does to its optimizers and its scaler: unscale before it, and step or skip after it."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from types import TracebackType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from distclip._kernels import Batch
from distclip._layout import dtensor
from distclip._layout.table import ParameterTable
from distclip._layout.walk import unique
from distclip._step.frameworks import expect_closure, holding_updates
from distclip._step.guard import pending_skip, refuse_call_after_the_step, stepping
from distclip._step.loop import Loop
from distclip._step.noticing import UNCALLED
from distclip._step.optimizers import (
    Held,
    Optimizers,
    active,
    all_held,
    parameters_of,
    refuse_required_closure,
    with_wrappers,
)
from distclip._step.scale_states import Unscaling
from distclip._step.scaler import GivenScaler, given_scaler, known_scalers, overflow_found_by_the_user
from distclip._step.skipping import PendingSkip
from distclip._step.snapshots import GradientId, gradient_id, with_gradients
from distclip._step.watchdog import refuse_optimizer_with_hooks
from distclip._torch import amp
from distclip._torch.hooks import never_compiled

_requires_grad = operator.attrgetter("requires_grad")


class _InterruptedStep(NamedTuple):
    """A step whose gradients were clipped before an exception. A retry must not clip them, or step, a second time."""

    result: Any
    optimizers: list[int]
    stepped: set[int]
    gradients: list[tuple[Tensor, GradientId]]  # Each stands beside its parameter.


class Step:
    """A context for one call. Inside it come `unscale_`, the clipping, and then `step_or_skip` or `guard`.

    Making one checks its arguments and changes nothing.

    Args:
        optimizers: As the user holds them.
        scaler: The one that the user gave. A framework's optimizers bring their own.
        loop: What lasts from call to call.
        will_step: Whether `step_or_skip` follows, and not `guard`.
    """

    def __init__(
        self, optimizers: Optimizers, scaler: GradScaler | None, loop: Loop, *, will_step: bool = False
    ) -> None:
        self.held = all_held(optimizers)
        self.optimizers = [one.inner for one in self.held]
        self.params = [param for optimizer in self.optimizers for param in parameters_of(optimizer)]
        self._loop = loop
        self._will_step = will_step
        self._unremembered: list[Tensor] = []  # We have written their gradients since the scaler's last look.
        self._unscaling: Unscaling | None = None
        self._stepped: set[int] = set()
        if will_step:
            for optimizer in self.optimizers:
                refuse_required_closure(optimizer)
                refuse_optimizer_with_hooks(optimizer)
        scalers = {id(each): each for one in self.held for each in one.scalers()}
        scaler = active(scaler)
        if scaler is not None:
            scalers[id(scaler)] = scaler
        if len(scalers) > 1:
            raise ValueError(
                "These optimizers step through another scaler than the one given, or than each other. "
                "A framework's optimizer brings its own, so leave `scaler` out; make one call for each scaler."
            )
        self.scaler = next(iter(scalers.values()), None)

    def __enter__(self) -> Step:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: TracebackType | None) -> None:
        if self.scaler is not None:
            self._remember()

    @never_compiled
    def _remember(self) -> None:
        """This comes before any other code calls the scaler, which must not take our writes for the script's."""
        if self.scaler is not None and self._unremembered:
            given_scaler(self.scaler).states.remember(self._unremembered)
            self._unremembered = []

    @property
    def is_accumulating(self) -> bool:
        return any(one.is_accumulating() for one in self.held)

    @property
    def is_traced(self) -> bool:
        """Whether the whole call goes into a compiled graph, where it can tell no optimizer or scaler anything."""
        return torch.compiler.is_compiling() and self.scaler is None and not self.held

    # Before the clipping

    def unscale_(
        self, table: ParameterTable, device: torch.device, has_a_limit: bool, batch: Batch | None = None
    ) -> Tensor | None:
        """Unscale the table's gradients and the optimizers'.

        Args:
            has_a_limit: Whether the call does more than measure.
            batch: The table's gradients, if the caller has a batch of them in which none shares memory.

        Returns:
            A value for the norm's message, which is not finite if the user's own `unscale_` met an overflow. Or `None`.
        """
        return None if self.is_traced else self._unscale_(table, device, has_a_limit, batch)

    @never_compiled
    def _unscale_(
        self, table: ParameterTable, device: torch.device, has_a_limit: bool, batch: Batch | None
    ) -> Tensor | None:
        loop = self._loop
        if has_a_limit or self._will_step:
            for optimizer in self.optimizers or [*loop.optimizers]:
                refuse_call_after_the_step(optimizer)
        if self.scaler is None:
            self._refuse_forgotten_scaler(table.params)
            loop.scaler = None
        else:
            self._unscale_with_(given_scaler(self.scaler), table, batch)
        loop.begin_call(self.optimizers)
        if loop in UNCALLED and with_gradients(table.params):
            UNCALLED.discard(loop)
        if self.scaler is None:
            return None
        return overflow_found_by_the_user(self.scaler, with_wrappers(self.held), device)

    def _refuse_forgotten_scaler(self, params: list[Tensor]) -> None:
        for given in known_scalers(self._loop, self.optimizers):
            if not given.catch_up(with_wrappers(self.held)):
                continue
            if given.states.as_their_pass_left_them(params):
                raise RuntimeError(
                    "These gradients still have the loss scale, so clipping them would shrink the step by that factor. "
                    "Pass the scaler, as in clipper.step(optimizer, scaler), or call scaler.unscale_(optimizer) first."
                )

    def _unscale_with_(self, given: GivenScaler, table: ParameterTable, batch: Batch | None) -> None:
        params = table.params if _are_same(table.params, self.params) else unique(table.params + self.params)
        optimizers = with_wrappers(self.held)
        statuses = amp.statuses(given.scaler)
        if any(id(each) in statuses and statuses[id(each)].stepped for each in optimizers):
            raise RuntimeError("An optimizer has stepped since the last scaler.update(); step it once for each update.")
        knows_all_optimizers = given.catch_up(optimizers)
        given.doubt_newcomers(params)
        given.serve(self._loop)
        scaled = given.scaled_among(params)
        given.states.refuse_stale_gradients(params, self.params, given.name_of)
        if not knows_all_optimizers and set(map(id, scaled)) - set(map(id, self.params)):
            raise RuntimeError(
                "The scaler has unscaled an optimizer that distclip has not met, so these gradients may or may not be "
                "scaled. Pass that optimizer to this call too, or make the Clipper before the first backward pass."
            )
        _refuse_unfit_scaler(given.scaler, scaled, has_pipeline=table.pipeline is not None)

        given.is_passed = True
        self._loop.scaler = given.states
        self._loop.iteration = given.states.iteration
        for optimizer in self.optimizers:
            given.note_clipped(optimizer)
        self._unremembered = params
        whole = batch if len(params) == len(table.params) else None
        self._unscaling = given.unscale_for_a_call_(params, scaled, whole)

    # After the clipping

    def guard(self, table: ParameterTable, skipped: Tensor, finite: Tensor) -> None:
        """See to it that the next step on these gradients does nothing if `skipped`."""
        if self.is_traced:
            self._loop.prepare_tracing()
            if self._loop.is_traced:  # Reading it makes the compiler prepare each clipper.
                self._loop.traced_skip = skipped
        else:
            self._guard(table, skipped, finite)

    @never_compiled
    def _guard(self, table: ParameterTable, skipped: Tensor, finite: Tensor) -> None:
        try:
            self._add_skip(table, skipped, self.held).end_with_the_gradients(table)
        finally:
            for one in self.held:
                expect_closure(one)
        for one in self.held:
            one.report(pending_skip(one.inner))
        self._tell_the_scaler(finite, stepped=False)
        self._expect_the_frameworks(self.held)

    @never_compiled
    def _add_skip(self, table: ParameterTable, skipped: Tensor, optimizers: list[Held]) -> PendingSkip:
        others = set() if _are_same(table.params, self.params) else _trained(table)
        if others and self.params:
            others = others.difference(map(id, self.params))
        self._loop.is_covered = not others
        return self._loop.add_skip(skipped, [one.inner for one in optimizers], others)

    def step_or_skip(self, table: ParameterTable, skipped: Tensor, finite: Tensor, result: Any) -> None:
        """Step or skip each optimizer, and update the scaler. `result` is what `resumed` gives after an exception."""
        remaining = [one for one in self.held if id(one.inner) not in self._stepped]
        try:
            self._tell_the_scaler(finite, stepped=False)
            skip = self._add_skip(table, skipped, remaining)
            if not self._loop.is_covered:
                skip.end_with_the_gradients(table)
            with holding_updates(self.scaler, then_update=True):
                for one in remaining:
                    self._step(one)
                    self._stepped.add(id(one.inner))
                self._tell_the_scaler(finite, stepped=True)
                self._end_unscaling(table)
            # Leaving that block has called `scaler.update()`, unless a framework has more optimizers to step.
        except BaseException:
            self._tell_the_scaler(finite, stepped=False)  # To the scaler, the step is still to come.
            if self._loop.pending is not None:
                self._loop.pending.end_with_the_gradients(table)
            params = table.params + self.params
            gradients = [(param, gradient_id(param.grad)) for param in params if param.grad is not None]
            self._loop.interrupted = _InterruptedStep(result, [*map(id, self.optimizers)], self._stepped, gradients)
            raise

    @never_compiled
    def _end_unscaling(self, table: ParameterTable) -> None:
        if self.scaler is not None and not self.optimizers:
            given_scaler(self.scaler).states.used(table.params)
        if self._loop.is_covered:  # All are used now, and a used gradient may change in any way.
            self._unremembered = []

    def resumed(self) -> Any:
        """The result of the interrupted step, if this call retries it on the same gradients. Else `None`."""
        earlier = None if torch.compiler.is_compiling() else self._loop.interrupted
        if earlier is None or earlier.optimizers != [*map(id, self.optimizers)]:
            return None
        if not all(known.is_unchanged(param.grad) for param, known in earlier.gradients):
            return None
        self._loop.interrupted = None
        self._stepped = earlier.stepped
        return earlier.result

    def _step(self, one: Held) -> None:
        with stepping(one.inner, by_a_clipper=True):
            if one.wrappers:
                expect_closure(one)
                self._expect_the_frameworks([one])
                self._remember()
            one.outer.step()  # It is called even for a skip, which the wrapper in `guard.py` carries out.

    @never_compiled
    def _tell_the_scaler(self, finite: Tensor, stepped: bool) -> None:
        """Note the overflow that all ranks agree on, for the next `update`. A rule's skip does not lower the scale."""
        if self.scaler is None:
            return
        overflow = ~finite
        # The loop's own entry lets a stage that has no optimizer update its scale like the others.
        keys: list[Hashable] = [*map(id, self.optimizers)] or [("distclip", id(self._loop))]
        for key in keys:
            amp.set_status(self.scaler, key, overflow, stepped=stepped)
        if self._unscaling is not None:
            self._unscaling.overflow = overflow

    def _expect_the_frameworks(self, optimizers: list[Held]) -> None:
        """A framework will call the scaler for its optimizers, and update it after each."""
        for one in optimizers:
            if self.scaler is not None and one.scalers():
                given_scaler(self.scaler).expected.add(one.inner)


def _refuse_unfit_scaler(scaler: GradScaler, scaled: list[Tensor], has_pipeline: bool) -> None:
    # Only the last stage of a pipeline has a loss.
    if scaled and not has_pipeline and not amp.has_scaled_a_loss(scaler):
        raise RuntimeError(
            "This scaler has never scaled a loss, so unscaling would shrink the step by its scale. "
            "Call scaler.scale(loss).backward(), or leave the scaler out."
        )
    if torch.float16 in dtensor.dtypes(scaled) and not amp.takes_float16(scaler):
        raise ValueError(
            "These weights are float16, so small gradients would vanish as they are unscaled, and Adam would turn "
            "the weights into NaN. Keep the trained weights in float32 and use autocast, or train in bfloat16 "
            "without a scaler."
        )


def _trained(table: ParameterTable) -> set[int]:
    """The ids of the parameters that have a gradient, or may get one."""
    with dtensor.quick_attributes():
        if all(map(_requires_grad, table.params)):
            return table.ids
        return {id(param) for param in table.params if param.requires_grad or param.grad is not None}


def _are_same(some: list[Tensor], others: list[Tensor]) -> bool:
    return len(some) == len(others) and all(map(operator.is_, some, others))
