"""Take or skip an optimizer's step, by a flag that may be on the device.

A skip rests neither on step hooks, which some optimizers never fire, nor on hiding gradients, which some read from
parameters that they do not list. The step is not called, or a fused kernel is told to do nothing.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from distclip._kernels import on_host
from distclip._layout import dtensor
from distclip._layout.sources import Source
from distclip._passes.hooks import find_leaves
from distclip._passes.snapshots import GradientSnapshot
from distclip._step.wrappers import intercept, parameters_of
from distclip._torch import amp
from distclip._torch.hooks import never_compiled


class _Skip(NamedTuple):
    owner: weakref.ref[Any]
    flag: Tensor
    gradients: GradientSnapshot | None  # None, if the flag is known to be false


class Guard:
    """Whether one optimizer's next step is to be skipped, where someone other than distclip makes that call."""

    def __init__(self) -> None:
        self._skips: list[_Skip] = []
        self.last_skip: Tensor | None = None  # the flag that its latest step had
        self.is_in_closure = False  # of a step that will look at the flag when the closure returns

    def begin_call(self, owner: object) -> None:
        """A clipping call ends its owner's earlier skip, and others' if the gradients are new."""
        self._skips = [
            skip
            for skip in self._skips
            if skip.owner() is not owner and skip.gradients is not None and not skip.gradients.is_outdated()
        ]

    @never_compiled
    def add(self, owner: object, flag: Tensor, params: list[Tensor], sources: list[Source]) -> None:
        """Skip the next step if `flag`, which `owner` has found for the gradients of `params`."""
        gradients = None
        if not on_host(flag):  # Every step may be a skip then, so it must cost no hook, and one gradient has to do.
            gradients = GradientSnapshot(islice((param for param in params if param.grad is not None), 1))
        elif flag:
            gradients = GradientSnapshot(params, find_leaves([*sources, *params], set(map(id, params))))
        self._skips.append(_Skip(weakref.ref(owner), flag, gradients))

    def skip(self) -> Tensor | None:
        flags = [skip.flag for skip in self._skips]
        return functools.reduce(lambda some, flag: some | flag.to(some.device), flags) if flags else None

    def end(self) -> None:
        if self._skips:
            self.last_skip, self._skips = self.skip(), []

    @contextmanager
    def lifted(self) -> Iterator[Tensor | None]:
        """Hand the flag to a caller that obeys it by itself. The skip ends, unless an exception calls for a retry."""
        flag, skips, self._skips = self.skip(), self._skips, []
        try:
            yield flag
        except BaseException:
            self._skips = skips
            raise
        self.last_skip = flag


class _Skipped(BaseException):
    """Leaves a step from inside its closure. It is no `Exception`, which the optimizer might catch."""


_STEPPING = ("step", "wrapper")  # The second is torch's function around it, which calls the hooks.
_GUARDS: weakref.WeakKeyDictionary[Optimizer, Guard] = weakref.WeakKeyDictionary()


def guard_of(optimizer: Optimizer) -> Guard:
    return _GUARDS.get(optimizer) or _GUARDS.setdefault(optimizer, Guard())


def install_guard(optimizer: Optimizer) -> None:
    """Have the optimizer's `step` obey its guard."""
    intercept(optimizer, "step", _guarded_step)


def is_past_stopping(optimizer: Optimizer) -> bool:
    """Whether the caller is inside this optimizer's step or its hooks, where no guard will look at a skip."""
    frame = None if guard_of(optimizer).is_in_closure else inspect.currentframe()
    while frame is not None and not (frame.f_code.co_name in _STEPPING and frame.f_locals.get("self") is optimizer):
        frame = frame.f_back
    return frame is not None


def step_unless(optimizer: Optimizer, skip: Tensor | None, step: Callable[[], Any]) -> Any:
    with _flagging(optimizer) as must_stop:
        return None if must_stop(skip) else step()


def skips_by_itself(optimizer: Optimizer, skip: Tensor) -> bool:
    """Whether to hand the flag to a fused kernel, which spares the host a wait."""
    has_no_value = skip.is_meta or type(skip) is not Tensor  # Then the host cannot decide.
    if on_host(skip) or not amp.takes_overflow_flag(optimizer, even_a_subclass=has_no_value):
        return False
    if _would_be_stale(skip, optimizer):
        return False
    # A skipped first step would leave state behind that was never filled: fused SGD's momentum is uninitialised.
    return all(
        param.grad is None or optimizer.state.get(param)
        for group in optimizer.param_groups
        if not (isinstance(optimizer, torch.optim.SGD) and group["momentum"] == 0)
        for param in group["params"]
    )


def _would_be_stale(flag: Tensor, optimizer: Optimizer) -> bool:
    """Fused kernels copy the flag to each parameter's device without waiting, so on the CPU they may read it early."""
    return not flag.is_cpu and any(param.is_cpu for param in parameters_of(optimizer))


@contextmanager
def _flagging(optimizer: Optimizer) -> Iterator[Callable[[Tensor | None], bool]]:
    """Gives a function that passes a skip to the fused kernel, or else tells whether the host must stop the step."""
    flagged, theirs = False, vars(optimizer).get("found_inf")  # from a scaler, or from a guard around this one
    if theirs is not None and _would_be_stale(theirs, optimizer):
        theirs = vars(optimizer)["found_inf"] = dtensor.local(theirs).cpu()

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
        result = step_unless(optimizer, guard.skip(), lambda: step(*args, **kwargs))
    guard.end()  # After an exception the skip stays, for the retry.
    return result


def _with_closure(optimizer: Optimizer, guard: Guard, closure: Callable[..., Any], step: Callable[[Any], Any]) -> Any:
    """The closure may clip, so the flag that counts is the one after it."""
    losses: list[Any] = []
    with _flagging(optimizer) as must_stop:

        def watched(*args: Any, **kwargs: Any) -> Any:
            was_in_closure, guard.is_in_closure = guard.is_in_closure, True
            try:
                loss = losses.pop() if losses else closure(*args, **kwargs)
            finally:
                guard.is_in_closure = was_in_closure
            if must_stop(guard.skip()):
                raise _Skipped(loss)
            return loss

        try:
            if must_stop(guard.skip()):  # Not every optimizer calls its closure before it writes.
                with torch.enable_grad():
                    losses.append(watched())
            return step(watched)
        except _Skipped as skipped:
            return skipped.args[0]
