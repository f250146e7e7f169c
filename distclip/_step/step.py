"""The one owner of a step: what a clipping call does to its optimizers and its scaler."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from distclip._step.interception import intercept
from distclip._step.scaling import holding, overflow_found_by_the_user, stand_watch, watch_of
from distclip._step.skipping import guard_of, is_past_stopping, stand_guard, step_unless
from distclip._step.unscaling import Mark
from distclip._step.wrappers import Held, Optimizers, active, all_held, held, parameters_of
from distclip._torch import amp


class _Interrupted(NamedTuple):
    """A step whose gradients were clipped before an exception. A retry must not clip them, or step, a second time."""

    result: Any
    optimizers: list[int]
    stepped: set[int]
    passes: int
    params: list[Tensor]
    marks: list[Mark | None]


_INTERRUPTED: weakref.WeakKeyDictionary[Any, _Interrupted] = weakref.WeakKeyDictionary()


class Step:
    """A context for one call. Inside it come `unscale_`, the clipping, and then `take` or `guard`.

    Making one checks its arguments and changes nothing. `owner` is the object that is called for each step.
    """

    def __init__(self, optimizers: Optimizers, scaler: GradScaler | None, owner: object) -> None:
        self.held, self._owner = all_held(optimizers), owner
        self._inners = [one.inner for one in self.held]
        self.params = [param for inner in self._inners for param in parameters_of(inner)]
        self.warnings: list[str] = []
        self._stepped: set[int] = set()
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
            watch_of(self.scaler).ledger.seal()
            if kind is not None:  # The user may go on with the scaler's own calls.
                stand_watch(self.scaler)

    @property
    def is_accumulating(self) -> bool:
        return any(one.is_accumulating() for one in self.held)

    def unscale_(self, measured: list[Tensor], device: torch.device) -> Tensor | None:
        """Unscale the `measured` parameters' gradients and the optimizers'. Returns a fault for `measure`, if any."""
        if not torch.compiler.is_compiling():
            _INTERRUPTED.pop(self._owner, None)
        for inner in self._inners:
            guard_of(inner).skip = None
        if self.scaler is None:
            return None
        records, everyone = amp.records(self.scaler), [*self._inners, *(w for one in self.held for w in one.wrappers)]
        if any(id(each) in records and records[id(each)].stepped for each in everyone):
            raise RuntimeError("An optimizer has stepped since the last scaler.update(); step it once for each update.")
        met_float16 = watch_of(self.scaler).ledger.unscale_(self.scaler, self._inners, measured, self._owner)
        if met_float16 and not amp.takes_float16(self.scaler):
            self.warnings.append(
                "These weights are float16, so small gradients vanish as they are unscaled, and Adam turns the weights "
                "into NaN. Keep the trained weights in float32 and use autocast, or train in bfloat16 without a scaler."
            )
        return overflow_found_by_the_user(self.scaler, everyone, device)

    def unscaling(self) -> Tensor | None:
        """After `unscale_`, the factor that undoes the loss scale, whoever has applied it."""
        return None if self.scaler is None else watch_of(self.scaler).ledger.last_factor()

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
            guard_of(one.inner).skip = None if is_too_late else skipped
            one.report(skipped)
        self._record(finite, stepped=False)
        self._hand_over(self.held, finite)

    def take(self, skipped: Tensor, finite: Tensor, result: Any, measured: list[Tensor]) -> None:
        """Step or skip each optimizer, and update the scaler. `result` is what `resumed` gives after an exception."""
        try:
            self._record(finite, stepped=False)
            with holding(self.scaler, then_update=True):
                for one in self.held:
                    if id(one.inner) not in self._stepped:
                        self._step(one, skipped, finite)
                        self._stepped.add(id(one.inner))
                self._record(finite, stepped=True)
        except BaseException:
            self._record(finite, stepped=False)  # To the scaler, the step is still to come.
            params, identities = measured + self.params, list(map(id, self._inners))
            marks = [None if param.grad is None else Mark.on(param.grad) for param in params]
            passes = amp.backward_passes()
            _INTERRUPTED[self._owner] = _Interrupted(result, identities, self._stepped, passes, params, marks)
            raise

    def resumed(self) -> Any:
        """The result of the interrupted step, if this call retries it on the same gradients. Else `None`."""
        earlier = None if torch.compiler.is_compiling() else _INTERRUPTED.pop(self._owner, None)
        if earlier is None or (earlier.optimizers, earlier.passes) != (
            list(map(id, self._inners)),
            amp.backward_passes(),
        ):
            return None
        grads = [param.grad for param in earlier.params]
        if not all(
            grad is None if mark is None else grad is not None and mark.is_intact(grad)
            for mark, grad in zip(earlier.marks, grads, strict=True)
        ):
            return None
        self._stepped = earlier.stepped
        return earlier.result

    def _step(self, one: Held, skipped: Tensor, finite: Tensor) -> None:
        if not one.wrappers:
            step_unless(one.inner, skipped, one.inner.step)
            return
        expect_closure(one)
        guard_of(one.inner).skip = skipped
        self._hand_over([one], finite)
        one.outer.step()

    def _record(self, finite: Tensor, stepped: bool) -> None:
        if self.scaler is not None:
            watch_of(self.scaler).record(self.scaler, self._inners, self._owner, ~finite, stepped)

    def _hand_over(self, optimizers: list[Held], finite: Tensor) -> None:
        """Others will call the scaler for these optimizers."""
        if self.scaler is not None:
            stand_watch(self.scaler)
            watch_of(self.scaler).remember([one.inner for one in optimizers], ~finite)
            watch_of(self.scaler).expected.update(one.inner for one in optimizers if one.scalers())


def expect_closure(one: Held) -> None:
    """Stand guard before a step begins, so that a clipping call from inside its closure can still skip it."""
    stand_guard(one.inner)
    if one.wrappers:
        intercept(one.outer, "step", _wrapped_step)


def share_scaler(scaler: GradScaler, optimizers: Optimizers) -> None:
    """Update once for all of a framework's optimizers, clipped or not, and back off even if a step is dropped."""
    watch = watch_of(scaler)
    stand_watch(scaler)
    watch.backs_off = True
    for one in all_held(optimizers):
        intercept(one.outer, "step", _wrapped_step)
        watch.expected.add(one.inner)


def _wrapped_step(wrapper: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    one = held(wrapper)
    if one.is_accumulating():
        return step(*args, **kwargs)
    guard, scalers = guard_of(one.inner), one.scalers()
    guard.spent = None
    with holding(scalers[0] if scalers else None):
        result = step(*args, **kwargs)
    if guard.spent is not None or not scalers:  # With a scaler and no verdict, accelerate knows by itself.
        one.report(guard.spent)
    return result
