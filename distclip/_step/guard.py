"""The wrapper around an optimizer's `step`, which obeys a skip and notices a step that is out of place.

A skip rests neither on step hooks, which some optimizers never fire, nor on hiding gradients, which some read from
parameters that they do not list. The step is not called, or a fused kernel is told to do nothing.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from distclip._kernels import capturing, has_values
from distclip._step.fused import KernelFlag, skips_by_itself
from distclip._step.seeking import introduce
from distclip._step.snapshots import GradientId, gradient_id
from distclip._step.wrapping import StandIn, wrap_method
from distclip._torch import amp
from distclip._torch.hooks import never_compiled
from distclip._util.members import Members

_TAG = "_distclip_tag"
_TAGS = itertools.count()
TOO_LATE = (
    "This step must be skipped, but the clipping call came from inside it, too late to stop it. "
    "Clip before optimizer.step(), not in a step hook. To clip in a closure, call "
    "clipper.clip(optimizer) once before training, or use an integration."
)


class Skip(Protocol):
    """What a clipping call leaves for the next step. `skipping.py` tells how long it lasts."""

    flag: Tensor | None
    has_ended: bool
    given: Members[Optimizer]

    def end_if_freed(self) -> None: ...


class StepListener(Protocol):
    def stepped(self, optimizer: Optimizer) -> None: ...


class Guard:
    """What is known of one optimizer's steps.

    Attributes:
        pending: One skip for each clipping call since its last step.
        listeners: The skips and the scalers that must hear of its steps.
        last_skip: The flag that its latest step had.
        steps: How many steps it has taken or skipped.
        depth: How many of our wrappers are running around its step.
        is_in_closure: Whether its closure is running, after which a wrapper will look at the flag.
        is_lifted: Whether an outer wrapper obeys the flag, so that the inner ones need not.
        used_by_a_clipper: One of the gradients of its latest step, if `Clipper.step` took that.
        used_without_a_call: One of the gradients of its latest step, if no clipping call came before that.
    """

    def __init__(self) -> None:
        self.pending: list[Skip] = []
        self.listeners: Members[StepListener] = Members()
        self.last_skip: Tensor | None = None
        self.steps = 0
        self.depth = 0
        self.is_in_closure = False
        self.is_lifted = False
        self.has_hooks = False
        self.used_by_a_clipper: _Used | None = None
        self.used_without_a_call: _Used | None = None

    def expect(self, skip: Skip) -> None:
        """A clipping call stands before the next step."""
        self.pending = [each for each in self.pending if not each.has_ended] + [skip]
        self.used_by_a_clipper = None


_GUARDS: weakref.WeakKeyDictionary[Optimizer, Guard] = weakref.WeakKeyDictionary()


@never_compiled
def guard_of(optimizer: Optimizer) -> Guard:
    return _GUARDS.get(optimizer) or _GUARDS.setdefault(optimizer, Guard())


def install_guard(optimizer: Optimizer) -> None:
    """Wrap the optimizer's `step`. Its hooks catch a step that has come around the wrapper."""
    wrap_method(optimizer, "step", _guarded_step)
    guard = guard_of(optimizer)
    if not guard.has_hooks and amp.has_step_hooks(optimizer):
        guard.has_hooks = True
        optimizer.register_step_pre_hook(_before_an_unguarded_step)
        optimizer.register_step_post_hook(_after_an_unguarded_step)


def skips_of(optimizer: Optimizer) -> list[Skip]:
    """Those that stand before the next step, also from calls that were not given this optimizer."""
    introduce(optimizer)  # torch's global hook runs inside our wrapper, which is too late to stop the step.
    return [skip for skip in guard_of(optimizer).pending if not skip.has_ended]


@never_compiled
def pending_skip(optimizer: Optimizer) -> Tensor | None:
    """Whether the next step is to be skipped. `None` is no."""
    guard = guard_of(optimizer)
    if guard.is_lifted:
        return None
    flags = [skip.flag for skip in skips_of(optimizer) if skip.flag is not None]
    if not flags:
        return None
    guard.last_skip = functools.reduce(lambda some, flag: some | flag.to(some.device), flags)
    return guard.last_skip


@contextmanager
def stepping(optimizer: Optimizer, by_a_clipper: bool = False) -> Iterator[None]:
    """Around a step that may be skipped. After an exception the skip stays, for the retry."""
    guard = guard_of(optimizer)
    guard.depth += 1
    try:
        yield
    finally:
        guard.depth -= 1
    if not guard.depth:
        _end_step(optimizer, by_a_clipper)


@contextmanager
def lifted_skip(optimizer: Optimizer) -> Iterator[Tensor | None]:
    """Hand the flag to a caller that obeys it by itself."""
    guard = guard_of(optimizer)
    flag = pending_skip(optimizer)
    was_lifted = guard.is_lifted
    guard.is_lifted = True
    try:
        yield flag
    finally:
        guard.is_lifted = was_lifted


@never_compiled
def _end_step(optimizer: Optimizer, by_a_clipper: bool) -> None:
    guard = guard_of(optimizer)
    had_a_call = any(not skip.has_ended for skip in guard.pending)
    guard.used_by_a_clipper = _Used.of(optimizer) if by_a_clipper else None
    guard.used_without_a_call = None if had_a_call else _Used.of(optimizer)
    guard.steps += 1
    guard.pending = []
    for listener in guard.listeners:
        listener.stepped(optimizer)


# Steps and calls that are out of place


class _Used(NamedTuple):
    """One gradient of a step. It stands for all, since zeroing or a new pass changes it with the others."""

    gradient: GradientId
    tag: int  # FSDP1 makes new tensors on the same memory, whose counts of writes start anew. They lack our tag.

    @staticmethod
    def of(optimizer: Optimizer) -> _Used | None:
        grad = _first_gradient(optimizer)
        if grad is None:
            return None
        tag = vars(grad).setdefault(_TAG, next(_TAGS))
        return _Used(gradient_id(grad), tag)

    def is_still_in(self, optimizer: Optimizer) -> bool:
        grad = _first_gradient(optimizer)
        return self.gradient.is_unchanged(grad) and vars(grad).get(_TAG) == self.tag


def _first_gradient(optimizer: Optimizer) -> Tensor | None:
    grads = (param.grad for group in optimizer.param_groups for param in group["params"])
    return next((grad for grad in grads if grad is not None), None)


@never_compiled
def refuse_second_step(optimizer: Optimizer) -> None:
    """The scaler cannot catch a step that follows `Clipper.step`, whose update has wiped the scaler's notes."""
    used = guard_of(optimizer).used_by_a_clipper
    if used is not None and used.is_still_in(optimizer):
        raise RuntimeError(
            "Clipper.step has already stepped this optimizer on these gradients, or skipped them. Remove the "
            "script's own optimizer.step() or scaler.step(optimizer), or call clipper.clip in place of clipper.step."
        )


def refuse_call_after_the_step(optimizer: Optimizer) -> None:
    used = guard_of(optimizer).used_without_a_call
    if used is not None and used.is_still_in(optimizer):
        raise RuntimeError(
            "The optimizer has already stepped on these gradients, unclipped, so this call would have no effect. "
            "Clip between backward() and step(), or let Clipper.step take the only step. "
            "To log the norm after the step, call clip with Norm(None)."
        )


@never_compiled
def _before_an_unguarded_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """A hook cannot cancel a step, so it can only refuse one."""
    if guard_of(optimizer).depth:
        return
    if _must_skip(optimizer):
        raise RuntimeError(
            "A Clipper has reported that this step is skipped, but cannot stop this call of optimizer.step. "
            "Pass the optimizer, as in clipper.clip(optimizer), and look up optimizer.step anew for each step."
        )
    has_closure = any(callable(argument) for argument in [*args[1:], kwargs.get("closure")])
    if not has_closure:  # A closure would make new gradients.
        refuse_second_step(optimizer)


@never_compiled
def _after_an_unguarded_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if guard_of(optimizer).depth:
        return
    was_skipped = _must_skip(optimizer)
    _end_step(optimizer, by_a_clipper=False)
    if was_skipped:
        raise RuntimeError(TOO_LATE)


def _must_skip(optimizer: Optimizer) -> bool:
    skip = pending_skip(optimizer)
    return skip is not None and has_values(skip) and bool(skip)


# Taking or skipping the step


def _guarded_step(optimizer: Optimizer, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with stepping(optimizer), KernelFlag(optimizer) as flag:
        closure = kwargs.get("closure")
        if callable(closure):
            return _with_closure(optimizer, flag, closure, lambda ours: step(*args, **kwargs | {"closure": ours}))
        if args and callable(args[0]):
            return _with_closure(optimizer, flag, args[0], lambda ours: step(ours, *args[1:], **kwargs))
        refuse_second_step(optimizer)
        if _stops_on_the_host(optimizer, pending_skip(optimizer), flag):
            return None
        return step(*args, **kwargs)


def step_unless(optimizer: Optimizer, skip: Tensor) -> None:
    with KernelFlag(optimizer) as flag:
        if not _stops_on_the_host(optimizer, skip, flag):
            optimizer.step()


def _stops_on_the_host(optimizer: Optimizer, skip: Tensor | None, flag: KernelFlag) -> bool:
    """Whether the caller must leave the step out. A fused kernel gets the flag instead."""
    if skip is None:
        return False
    if skips_by_itself(optimizer, skip):
        flag.set(skip)
        return False
    if capturing():
        raise RuntimeError(
            "Only a fused optimizer can skip a step inside a CUDA graph, and only once it has its state. "
            "Pass fused=True, and take one step before the capture."
        )
    if not skip:  # This waits for the device.
        return False
    amp.tell_schedulers_of_a_step(optimizer)
    return True


class _Skipped(BaseException):
    """It leaves a step from inside its closure. It is no `Exception`, which the optimizer might catch."""


def _with_closure(
    optimizer: Optimizer, flag: KernelFlag, closure: Callable[..., Any], step: Callable[[Any], Any]
) -> Any:
    """The closure may clip, so the flag that counts is the one after it."""
    guard = guard_of(optimizer)
    early_losses: list[Any] = []  # The optimizer's first call of the closure gets the loss of ours.

    def run_and_check(*args: Any, **kwargs: Any) -> Any:
        was_in_closure = guard.is_in_closure
        guard.is_in_closure = True
        try:
            loss = early_losses.pop() if early_losses else closure(*args, **kwargs)
        finally:
            guard.is_in_closure = was_in_closure
        refuse_second_step(optimizer)
        if _stops_on_the_host(optimizer, pending_skip(optimizer), flag):
            raise _Skipped(loss)
        return loss

    try:
        # Not every optimizer calls its closure before it writes.
        if _stops_on_the_host(optimizer, pending_skip(optimizer), flag):
            with torch.enable_grad():
                early_losses.append(run_and_check())
        return step(StandIn(closure, run_and_check))
    except _Skipped as skipped:
        return skipped.args[0]
