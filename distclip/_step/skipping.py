"""Take or skip an optimizer's step, by a verdict that may be on the device.

A skip rests neither on step hooks, which some optimizers never fire, nor on hiding gradients, which some read from
parameters that they do not list. The step is not called, or a fused kernel is told to do nothing.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from distclip._kernels import on_host
from distclip._layout import dtensor
from distclip._step.interception import intercept
from distclip._torch import amp


@dataclass
class Guard:
    """The verdict on one optimizer's next step, where someone else makes that call."""

    skip: Tensor | None = None
    spent: Tensor | None = None  # the verdict that its latest step had
    is_in_closure: bool = False  # of a step that will heed the verdict when the closure returns

    def end(self) -> None:
        if self.skip is not None:
            self.spent, self.skip = self.skip, None


class _Skipped(BaseException):
    """Leaves a step from inside its closure. It is no `Exception`, which the optimizer might catch."""


_STEPPING = ("step", "wrapper")  # The second is torch's function around it, which calls the hooks.
_GUARDS: weakref.WeakKeyDictionary[Optimizer, Guard] = weakref.WeakKeyDictionary()


def guard_of(optimizer: Optimizer) -> Guard:
    return _GUARDS.setdefault(optimizer, Guard())


def stand_guard(optimizer: Optimizer) -> None:
    """Have the optimizer's `step` obey its guard."""
    intercept(optimizer, "step", _guarded_step)


def is_past_stopping(optimizer: Optimizer) -> bool:
    """Whether the caller is inside this optimizer's step or its hooks, where no guard will look at a verdict."""
    frame = None if guard_of(optimizer).is_in_closure else inspect.currentframe()
    while frame is not None and not (frame.f_code.co_name in _STEPPING and frame.f_locals.get("self") is optimizer):
        frame = frame.f_back
    return frame is not None


def step_unless(optimizer: Optimizer, skip: Tensor | None, step: Callable[[], Any]) -> Any:
    with _flagging(optimizer) as must_stop:
        return None if must_stop(skip) else step()


def skips_by_itself(optimizer: Optimizer, skip: Tensor) -> bool:
    """Whether to hand the verdict to a fused kernel, which spares the host a wait."""
    has_no_value = skip.is_meta or type(skip) is not Tensor  # Then the host cannot decide.
    if on_host(skip) or not amp.takes_overflow_flag(optimizer, even_a_subclass=has_no_value):
        return False
    # A skipped first step would leave state behind that was never filled: fused SGD's momentum is uninitialised.
    return all(
        param.grad is None or optimizer.state.get(param)
        for group in optimizer.param_groups
        if not (isinstance(optimizer, torch.optim.SGD) and group["momentum"] == 0)
        for param in group["params"]
    )


@contextmanager
def _flagging(optimizer: Optimizer) -> Iterator[Callable[[Tensor | None], bool]]:
    """Gives a function that passes a verdict to the fused kernel, or else tells whether the host must stop the step."""
    flagged, theirs = False, vars(optimizer).get("found_inf")  # from a scaler, or from a guard around this one

    def must_stop(skip: Tensor | None) -> bool:
        nonlocal flagged
        if skip is not None and skips_by_itself(optimizer, skip):
            either = skip if theirs is None else skip | (dtensor.local(theirs).to(skip.device) > 0).any()
            vars(optimizer)["found_inf"], flagged = either.float(), True
        elif skip is not None and skip:
            amp.tell_schedulers_of_a_step(optimizer)
            return True
        return False

    try:
        yield must_stop
    finally:
        if flagged and theirs is None:
            del vars(optimizer)["found_inf"]
        elif flagged:
            vars(optimizer)["found_inf"] = theirs


def _guarded_step(optimizer: Optimizer, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    guard = guard_of(optimizer)
    if callable(closure := kwargs.get("closure")):
        result = _with_closure(optimizer, guard, closure, lambda given: step(*args, **kwargs | {"closure": given}))
    elif args and callable(args[0]):
        result = _with_closure(optimizer, guard, args[0], lambda given: step(given, *args[1:], **kwargs))
    else:
        result = step_unless(optimizer, guard.skip, lambda: step(*args, **kwargs))
    guard.end()  # After an exception the verdict stays, for the retry.
    return result


def _with_closure(optimizer: Optimizer, guard: Guard, closure: Callable[..., Any], step: Callable[[Any], Any]) -> Any:
    """The closure may clip, so the verdict that counts is the one after it."""
    losses: list[Any] = []
    with _flagging(optimizer) as must_stop:

        def watched(*args: Any, **kwargs: Any) -> Any:
            was_in_closure, guard.is_in_closure = guard.is_in_closure, True
            try:
                loss = losses.pop() if losses else closure(*args, **kwargs)
            finally:
                guard.is_in_closure = was_in_closure
            if must_stop(guard.skip):
                raise _Skipped(loss)
            return loss

        try:
            if must_stop(guard.skip):  # Not every optimizer calls its closure before it writes.
                with torch.enable_grad():
                    losses.append(watched())
            return step(watched)
        except _Skipped as skipped:
            return skipped.args[0]
