"""What a clipping call does to its optimizers and its scaler. Start here to read this folder."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from types import TracebackType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from distclip._layout import dtensor
from distclip._layout.sources import Source
from distclip._passes.hooks import find_leaves
from distclip._passes.snapshots import GradientSnapshot
from distclip._step.scaler import holding_updates, overflow_found_by_the_user, state_of
from distclip._step.skipping import guard_of, install_guard, is_past_stopping, step_unless
from distclip._step.wrappers import (
    Held,
    Optimizers,
    active,
    all_held,
    held,
    intercept,
    parameters_of,
    refuse_required_closure,
)
from distclip._torch import amp
from distclip._torch.hooks import never_compiled
from distclip._util.warnings import warn


class _InterruptedStep(NamedTuple):
    """A step whose gradients were clipped before an exception. A retry must not clip them, or step, a second time."""

    result: Any
    optimizers: list[int]
    stepped: set[int]
    gradients: GradientSnapshot


_INTERRUPTED: weakref.WeakKeyDictionary[Any, _InterruptedStep] = weakref.WeakKeyDictionary()


class Step:
    """A context for one call. Inside it come `unscale_`, the clipping, and then `take` or `guard`.

    Making one checks its arguments and changes nothing.

    Args:
        optimizers: As the user holds them.
        scaler: The one that the user gave. A framework's optimizers bring their own.
        owner: The object that is called for each step, such as a `Clipper`.
        sources: What it clips, and the models around that. FSDP1's leaves can be found only from its modules.
        will_step: Whether `take` follows, and not `guard`.
    """

    def __init__(
        self,
        optimizers: Optimizers,
        scaler: GradScaler | None,
        owner: object,
        sources: Sequence[Source] = (),
        *,
        will_step: bool = False,
    ) -> None:
        self.held, self._owner, self._sources = all_held(optimizers), owner, [*sources]
        self._inners = [one.inner for one in self.held]
        self.params = [param for inner in self._inners for param in parameters_of(inner)]
        self._measured: list[Tensor] = []
        self._has_unscaled = False  # and the ranks' finding on those gradients is still to come
        self._stepped: set[int] = set()
        for inner in self._inners if will_step else ():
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
            state_of(self.scaler, _with_wrappers(self.held)).gradients.finish()

    @property
    def is_accumulating(self) -> bool:
        return any(one.is_accumulating() for one in self.held)

    def unscale_(self, measured: list[Tensor], device: torch.device) -> Tensor | None:
        """Unscale the `measured` parameters' gradients and the optimizers'.

        Returns:
            A value for the norm's message, which is not finite if the user's own `unscale_` met an overflow. Or `None`.
        """
        self._measured = measured
        if not torch.compiler.is_compiling():
            _INTERRUPTED.pop(self._owner, None)
        users_overflow = None if self.scaler is None else self._unscale(self.scaler, device)
        for inner in self._inners:
            guard_of(inner).begin_call(self._owner)
        return users_overflow

    @never_compiled
    def _unscale(self, scaler: GradScaler, device: torch.device) -> Tensor | None:
        statuses, optimizers = amp.statuses(scaler), _with_wrappers(self.held)
        if any(id(each) in statuses and statuses[id(each)].stepped for each in optimizers):
            raise RuntimeError("An optimizer has stepped since the last scaler.update(); step it once for each update.")
        unscaled = state_of(scaler, optimizers).gradients.unscale_(scaler, self._inners, self._measured, self._sources)
        self._has_unscaled = True
        if torch.float16 in dtensor.dtypes(unscaled) and not amp.takes_float16(scaler):
            warn(
                "These weights are float16, so small gradients vanish as they are unscaled, and Adam turns the weights "
                "into NaN. Keep the trained weights in float32 and use autocast, or train in bfloat16 without a scaler."
            )
        return overflow_found_by_the_user(scaler, optimizers, device)

    def unscaling(self) -> Tensor | None:
        """After `unscale_`, the factor that undoes the loss scale, whoever has applied it."""
        return None if self.scaler is None else state_of(self.scaler).gradients.last_factor(self.scaler)

    def guard(self, skipped: Tensor, finite: Tensor) -> None:
        """See to it that the caller's next step of each optimizer does nothing if `skipped`."""
        for one in self.held:
            is_too_late = is_past_stopping(one.inner)
            expect_closure(one)
            if is_too_late and skipped:
                raise RuntimeError(
                    "This step must be skipped, but the clipping call came from inside it, too late to stop it. "
                    "Clip before optimizer.step(), not in a step hook. To clip in a closure, call "
                    "clipper.clip(optimizer) once before training, or use an integration."
                )
            guard = guard_of(one.inner)
            if not is_too_late:
                guard.add(self._owner, skipped, self._measured or self.params, self._sources)
            one.report(guard.skip())
        self._tell_the_scaler(finite, stepped=False)
        self._leave_to_others(self.held)

    def step_or_skip(self, skipped: Tensor, finite: Tensor, result: Any, measured: list[Tensor]) -> None:
        """Step or skip each optimizer, and update the scaler. `result` is what `resumed` gives after an exception."""
        self._measured = measured
        try:
            self._tell_the_scaler(finite, stepped=False)
            with holding_updates(self.scaler, then_update=True):
                for one in self.held:
                    if id(one.inner) not in self._stepped:
                        self._step(one, skipped)
                        self._stepped.add(id(one.inner))
                self._tell_the_scaler(finite, stepped=True)
        except BaseException:
            self._tell_the_scaler(finite, stepped=False)  # To the scaler, the step is still to come.
            params = measured + self.params
            gradients = GradientSnapshot(params, find_leaves([*self._sources, *params], set(map(id, params))))
            _INTERRUPTED[self._owner] = _InterruptedStep(result, [*map(id, self._inners)], self._stepped, gradients)
            raise

    def resumed(self) -> Any:
        """The result of the interrupted step, if this call retries it on the same gradients. Else `None`."""
        earlier = None if torch.compiler.is_compiling() else _INTERRUPTED.pop(self._owner, None)
        if earlier is None or earlier.optimizers != [*map(id, self._inners)] or not earlier.gradients.is_unchanged():
            return None
        self._stepped = earlier.stepped
        return earlier.result

    def _step(self, one: Held, skipped: Tensor) -> None:
        guard = guard_of(one.inner)
        if one.wrappers:  # The framework's own step must run even for a skip, so the guard inside it does the skipping.
            expect_closure(one)
            guard.add(self._owner, skipped, self._measured or self.params, self._sources)
            self._leave_to_others([one])
            one.outer.step()
            return
        with guard.lifted() as earlier:
            step_unless(one.inner, skipped if earlier is None else skipped | earlier.to(skipped.device), one.inner.step)

    def _tell_the_scaler(self, finite: Tensor, stepped: bool) -> None:
        if self.scaler is None:
            return
        state, overflow = state_of(self.scaler), ~finite
        # The owner's own entry lets a stage that has no optimizer update its scale like the others.
        keys: list[Hashable] = [("distclip", id(self._owner)), *map(id, self._inners)]
        for key in keys:
            amp.set_status(self.scaler, key, overflow, stepped=stepped)
        if self._has_unscaled:
            state.gradients.note_overflow(overflow)
            self._has_unscaled = False
        if stepped and not self._inners:
            state.gradients.note_step(self._owner, self._measured)
        for inner in self._inners if stepped else ():
            state.note_step(inner)

    def _leave_to_others(self, optimizers: list[Held]) -> None:
        """The user or a framework will call the scaler for these optimizers."""
        if self.scaler is not None:
            state_of(self.scaler).clipped.update(one.inner for one in optimizers)
            state_of(self.scaler).expected.update(one.inner for one in optimizers if one.scalers())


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
    state = state_of(scaler, _with_wrappers(everyone))
    state.backs_off = True
    for one in everyone:
        intercept(one.outer, "step", _framework_step)
        state.expected.add(one.inner)


def _framework_step(wrapper: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    one = held(wrapper)
    if one.is_accumulating():
        return step(*args, **kwargs)
    guard, scalers = guard_of(one.inner), one.scalers()
    guard.last_skip = None
    with holding_updates(scalers[0] if scalers else None):
        result = step(*args, **kwargs)
    if guard.last_skip is not None or not scalers:  # With a scaler and no clipping call, accelerate knows by itself.
        one.report(guard.last_skip)
    return result
