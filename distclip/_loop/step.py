"""What a clipping call does to its optimizers and its scaler."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Hashable
from itertools import chain
from types import TracebackType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from distclip._kernels import Batch
from distclip._layout import dtensor
from distclip._layout.walk import unique
from distclip._loop.events import LossScale
from distclip._loop.gradient_states import Unscaling
from distclip._loop.optimizers import (
    Held,
    Optimizers,
    active,
    all_held,
    held,
    intercept,
    parameters_of,
    refuse_required_closure,
)
from distclip._loop.scalers import holding_updates, overflow_found_by_the_user, refuse_forgotten_scaler, state_of
from distclip._loop.skipping import SKIPS, guard_of, install_guard, lifted_skip, pending_skip, step_unless
from distclip._loop.snapshots import GradientId, gradient_id
from distclip._loop.watched import WatchedSources
from distclip._torch import amp
from distclip._torch.hooks import never_compiled


class _InterruptedStep(NamedTuple):
    """A step whose gradients were clipped before an exception. A retry must not clip them, or step, a second time."""

    result: Any
    optimizers: list[int]
    stepped: set[int]
    gradients: list[tuple[Tensor, GradientId]]  # each beside its parameter


_INTERRUPTED: weakref.WeakKeyDictionary[Any, _InterruptedStep] = weakref.WeakKeyDictionary()


class Step:
    """A context for one call. Inside it come `unscale_`, the clipping, and then `step_or_skip` or `guard`.

    Making one checks its arguments and changes nothing.

    Args:
        optimizers: As the user holds them.
        scaler: The one that the user gave. A framework's optimizers bring their own.
        owner: The object that is called for each step, such as a `Clipper`.
        will_step: Whether `step_or_skip` follows, and not `guard`.
    """

    def __init__(
        self,
        optimizers: Optimizers,
        scaler: GradScaler | None,
        owner: object,
        *,
        will_step: bool = False,
    ) -> None:
        self.held = all_held(optimizers)
        self._owner = owner
        self._inners = [one.inner for one in self.held]
        self.params = [param for inner in self._inners for param in parameters_of(inner)]
        self._measured: list[Tensor] = []
        self._seen: list[Tensor] = []  # the parameters whose gradients the scaler's state has seen in this call
        self._unscaling: Unscaling | None = None
        self._stepped: set[int] = set()
        if will_step:
            for inner in self._inners:
                refuse_required_closure(inner)
        scalers = {id(each): each for one in self.held for each in one.scalers()}
        if (given := active(scaler)) is not None:
            scalers[id(given)] = given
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
            self._remember(self.scaler)

    @never_compiled
    def _remember(self, scaler: GradScaler) -> None:
        """Before any other code calls the scaler, which must not take this call's writes for new gradients."""
        state_of(scaler).gradients.remember(self._seen)

    @property
    def is_accumulating(self) -> bool:
        return any(one.is_accumulating() for one in self.held)

    @property
    def loss_scale(self) -> LossScale | None:
        return None if self.scaler is None else state_of(self.scaler).gradients.scale

    def unscale_(
        self, measured: list[Tensor], device: torch.device, has_pipeline: bool = False, batch: Batch | None = None
    ) -> Tensor | None:
        """Unscale the `measured` parameters' gradients and the optimizers'.

        Args:
            batch: Of the measured gradients, if the caller has one in which none shares memory.

        Returns:
            A value for the norm's message, which is not finite if the user's own `unscale_` met an overflow. Or `None`.
        """
        self._measured = measured
        if self.scaler is None and not self.held and torch.compiler.is_compiling():
            return None
        return self._unscale_(device, has_pipeline, batch)

    @never_compiled
    def _unscale_(self, device: torch.device, has_pipeline: bool, batch: Batch | None) -> Tensor | None:
        _INTERRUPTED.pop(self._owner, None)
        optimizers = _with_wrappers(self.held)
        if self.scaler is None:
            refuse_forgotten_scaler(self._measured, optimizers)
        else:
            params = self._measured if _are_same(self._measured, self.params) else unique(self._measured + self.params)
            whole = batch if len(params) == len(self._measured) else None
            state = state_of(self.scaler)
            scaled = self._checked_scales(self.scaler, params, has_pipeline)
            state.is_in_use = True
            self._seen = params
            self._unscaling = state.unscale_for_a_call_(params, scaled, whole)
        SKIPS.begin_call(self._owner, self._measured, self._inners)
        return None if self.scaler is None else overflow_found_by_the_user(self.scaler, optimizers, device)

    def _checked_scales(
        self, scaler: GradScaler, params: list[Tensor], has_pipeline: bool
    ) -> dict[LossScale, list[Tensor]]:
        state = state_of(scaler)
        statuses = amp.statuses(scaler)
        optimizers = _with_wrappers(self.held)
        if any(id(each) in statuses and statuses[id(each)].stepped for each in optimizers):
            raise RuntimeError("An optimizer has stepped since the last scaler.update(); step it once for each update.")
        knows_all_optimizers = state.catch_up(optimizers)
        scaled = state.gradients.by_scale(params, self._inners)
        every = [*chain.from_iterable(scaled.values())]
        if not knows_all_optimizers and set(map(id, every)) - set(map(id, self.params)):
            raise RuntimeError(
                "The scaler has unscaled an optimizer that distclip has not met, so these gradients may or may not be "
                "scaled. Pass that optimizer to this call too, or make the Clipper before the first scaler.unscale_."
            )
        # Only the last stage of a pipeline has a loss.
        if every and not has_pipeline and not amp.has_scaled_a_loss(scaler):
            raise RuntimeError(
                "This scaler has never scaled a loss, so unscaling would shrink the step by its scale. "
                "Call scaler.scale(loss).backward(), or leave the scaler out."
            )
        if torch.float16 in dtensor.dtypes(every) and not amp.takes_float16(scaler):
            raise ValueError(
                "These weights are float16, so small gradients would vanish as they are unscaled, and Adam would turn "
                "the weights into NaN. Keep the trained weights in float32 and use autocast, or train in bfloat16 "
                "without a scaler."
            )
        return scaled

    def guard(self, skipped: Tensor, finite: Tensor) -> None:
        """See to it that the next step on these gradients does nothing if `skipped`."""
        if isinstance(self._owner, WatchedSources) and not self.held and torch.compiler.is_compiling():
            self._owner.traced_skip = skipped
        else:
            self._guard(skipped)
        self._tell_the_scaler(finite, stepped=False)
        self._leave_to_others(self.held)

    @never_compiled
    def _guard(self, skipped: Tensor) -> None:
        try:
            self._add_skip(skipped, self._inners)
        finally:
            for one in self.held:
                expect_closure(one)
        for one in self.held:
            one.report(pending_skip(one.inner))

    @never_compiled
    def _add_skip(self, skipped: Tensor, optimizers: list[Optimizer]) -> None:
        SKIPS.add(self._owner, skipped, self._measured, optimizers)

    def step_or_skip(self, skipped: Tensor, finite: Tensor, result: Any, measured: list[Tensor]) -> None:
        """Step or skip each optimizer, and update the scaler. `result` is what `resumed` gives after an exception."""
        self._measured = measured
        try:
            self._tell_the_scaler(finite, stepped=False)
            self._add_skip(skipped, [one.inner for one in self.held if id(one.inner) not in self._stepped])
            with holding_updates(self.scaler, then_update=True):
                for one in self.held:
                    if id(one.inner) not in self._stepped:
                        self._step(one)
                        self._stepped.add(id(one.inner))
                self._tell_the_scaler(finite, stepped=True)
        except BaseException:
            self._tell_the_scaler(finite, stepped=False)  # To the scaler, the step is still to come.
            params = measured + self.params
            gradients = [(param, gradient_id(param.grad)) for param in params if param.grad is not None]
            _INTERRUPTED[self._owner] = _InterruptedStep(result, [*map(id, self._inners)], self._stepped, gradients)
            raise

    def resumed(self) -> Any:
        """The result of the interrupted step, if this call retries it on the same gradients. Else `None`."""
        earlier = None if torch.compiler.is_compiling() else _INTERRUPTED.pop(self._owner, None)
        if earlier is None or earlier.optimizers != [*map(id, self._inners)]:
            return None
        if not all(known.is_unchanged(param.grad) for param, known in earlier.gradients):
            return None
        self._stepped = earlier.stepped
        return earlier.result

    def _step(self, one: Held) -> None:
        if one.wrappers:  # The framework's own step must run even for a skip, so the guard inside it does the skipping.
            expect_closure(one)
            self._leave_to_others([one])
            if self.scaler is not None:
                self._remember(self.scaler)
            one.outer.step()
            return
        with lifted_skip(one.inner) as skip:
            step_unless(one.inner, skip, one.inner.step)

    def _tell_the_scaler(self, finite: Tensor, stepped: bool) -> None:
        if self.scaler is None:
            return
        state = state_of(self.scaler)
        overflow = ~finite
        # The owner's own entry lets a stage that has no optimizer update its scale like the others.
        keys: list[Hashable] = [("distclip", id(self._owner)), *map(id, self._inners)]
        for key in keys:
            amp.set_status(self.scaler, key, overflow, stepped=stepped)
        if self._unscaling is not None:
            self._unscaling.overflow = overflow
        if not stepped:
            return
        if not self._inners:
            state.gradients.stepped(self._measured, self._owner)
        for inner in self._inners:
            state.gradients.stepped(parameters_of(inner), inner)
            state.clipped_optimizers.discard(inner)

    def _leave_to_others(self, optimizers: list[Held]) -> None:
        """The user or a framework will call the scaler for these optimizers."""
        if self.scaler is not None:
            state_of(self.scaler).clipped_optimizers.update(one.inner for one in optimizers)
            state_of(self.scaler).expected.update(one.inner for one in optimizers if one.scalers())


def _are_same(some: list[Tensor], others: list[Tensor]) -> bool:
    return len(some) == len(others) and all(map(operator.is_, some, others))


def _with_wrappers(optimizers: list[Held]) -> list[Any]:
    return [each for one in optimizers for each in (one.inner, *one.wrappers)]


def expect_closure(one: Held) -> None:
    """Install the guard before a step begins, so that a clipping call from inside its closure can still skip it."""
    install_guard(one.inner)
    if one.wrappers:
        intercept(one.outer, "step", _framework_step)


def share_scaler(scaler: GradScaler, optimizers: Optimizers) -> None:
    """Update once for all of a framework's optimizers, clipped or not, and back off even if a step is dropped."""
    everyone = all_held(optimizers)
    state = state_of(scaler)
    state.catch_up(_with_wrappers(everyone))
    state.backs_off = True
    for one in everyone:
        intercept(one.outer, "step", _framework_step)
        state.expected.add(one.inner)


def _framework_step(wrapper: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    one = held(wrapper)
    if one.is_accumulating():
        return step(*args, **kwargs)
    guard = guard_of(one.inner)
    scalers = one.scalers()
    guard.last_skip = None
    with holding_updates(scalers[0] if scalers else None):
        result = step(*args, **kwargs)
    if guard.last_skip is not None or not scalers:  # With a scaler and no clipping call, accelerate knows by itself.
        one.report(guard.last_skip)
    return result
