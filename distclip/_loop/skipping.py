"""Take or skip an optimizer's step, by a flag that may be on the device.

A skip rests neither on step hooks, which some optimizers never fire, nor on hiding gradients, which some read from
parameters that they do not list. The step is not called, or a fused kernel is told to do nothing.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from distclip._kernels import capturing, has_values, on_host
from distclip._layout import dtensor
from distclip._loop import watched
from distclip._loop.events import Listener, Pass
from distclip._loop.optimizers import intercept, parameters_of
from distclip._loop.snapshots import GradientId, gradient_id, peaks
from distclip._torch import amp
from distclip._torch.hooks import never_compiled


@dataclass(eq=False)
class _Skip:
    owner: weakref.ref[Any]
    flag: Tensor
    ids: set[int]  # of the parameters that no optimizer has skipped yet
    optimizers: weakref.WeakSet[Optimizer]  # those that have yet to skip
    witness: GradientId | None  # one of the gradients

    def has_lost_its_gradients(self) -> bool:
        return self.witness is not None and self.witness.memory() is None


class Skips(Listener):
    """The skips that clipping calls have reported, until each optimizer of those gradients has come to its step.

    A flag on a device is one of them in every step, since the host does not know whether it is true.
    """

    def __init__(self) -> None:
        self._pending: list[_Skip] = []

    def begin_call(self, owner: object, params: list[Tensor], optimizers: Sequence[Optimizer]) -> None:
        """A clipping call ends its owner's earlier skip, and another's if the gradients are new."""
        for optimizer in optimizers:
            self.meet(optimizer)
        for skip in [*self._pending]:
            overlaps = not skip.ids.isdisjoint(map(id, params)) or any(each in skip.optimizers for each in optimizers)
            if overlaps and (skip.owner() is owner or skip.has_lost_its_gradients()):
                self._pending.remove(skip)

    def add(self, owner: object, flag: Tensor, params: list[Tensor], given: Sequence[Optimizer]) -> None:
        """If `flag`, skip the next step of the `given` optimizers, and of any other that holds one of the `params`."""
        others = [each for each in watched.OPTIMIZERS if each not in given]
        ids = set(map(id, params)) if others else set()
        others = [each for each in others if not ids.isdisjoint(map(id, parameters_of(each)))]
        for optimizer in others:
            install_guard(optimizer)
        if on_host(flag) and not flag:
            return
        optimizers = [*given, *others]
        if any(map(is_past_stopping, optimizers)):
            if flag:
                raise RuntimeError(
                    "This step must be skipped, but the clipping call came from inside it, too late to stop it. "
                    "Clip before optimizer.step(), not in a step hook. To clip in a closure, call "
                    "clipper.clip(optimizer) once before training, or use an integration."
                )
            return
        params = [*params, *chain.from_iterable(map(parameters_of, given))]
        witness = next((gradient_id(param.grad) for param in params if param.grad is not None), None)
        ids = {id(param) for param in params if param.requires_grad or param.grad is not None}
        self._pending.append(_Skip(weakref.ref(owner), flag, ids, weakref.WeakSet(optimizers), witness))

    def meet(self, optimizer: Optimizer) -> None:
        if optimizer in watched.OPTIMIZERS:
            return
        watched.OPTIMIZERS.add(optimizer)
        for skip in self._pending:
            # Once its model has been freed, its ids may be another's.
            is_stale = skip.owner() is None and (skip.witness is None or skip.has_lost_its_gradients())
            if not is_stale and not skip.ids.isdisjoint(map(id, parameters_of(optimizer))):
                skip.optimizers.add(optimizer)

    def flag_of(self, optimizer: Optimizer) -> Tensor | None:
        self._take_traced_skips()
        flags = [skip.flag for skip in self._pending if optimizer in skip.optimizers]
        return functools.reduce(lambda some, flag: some | flag.to(some.device), flags) if flags else None

    def end_for(self, optimizer: Optimizer) -> None:
        for skip in [*self._pending]:
            if optimizer in skip.optimizers:
                skip.optimizers.remove(optimizer)
                skip.ids.difference_update(map(id, parameters_of(optimizer)))
                if not skip.optimizers and not skip.ids:
                    self._pending.remove(skip)

    def pass_began(self, backward: Pass) -> None:
        """A skip ends with its gradients, also if they were zeroed in place."""
        self._take_traced_skips()
        if not self._pending:
            return
        by_id = watched.all_parameters(watched.of_clippers())
        for skip in [*self._pending]:
            left = [param for key, param in by_id.items() if key in skip.ids and param.grad is not None]
            if left:
                skip.flag = skip.flag & (peaks(left) != 0).any().to(skip.flag.device)
            if not left or (on_host(skip.flag) and not skip.flag):
                self._pending.remove(skip)

    def stepping(self, optimizer: Optimizer) -> None:
        """A hook cannot cancel a step, so one that has come around the guard can only be refused."""
        if guard_of(optimizer).depth or (skip := self.flag_of(optimizer)) is None:
            return
        install_guard(optimizer)
        if has_values(skip) and skip:
            raise RuntimeError(
                "A Clipper has reported that this step is skipped, but cannot stop this call of optimizer.step. "
                "Pass the optimizer, as in clipper.clip(optimizer), and look up optimizer.step anew for each step."
            )
        self.end_for(optimizer)

    def _take_traced_skips(self) -> None:
        for sources in [each for each in watched.CLIPPED if each.traced_skip is not None]:
            flag = cast(Tensor, sources.traced_skip)
            sources.traced_skip = None
            params = sources.parameters().params
            self.begin_call(sources, params, [])
            self._pending.append(_Skip(weakref.ref(sources), flag, set(map(id, params)), weakref.WeakSet(), None))
            for optimizer in [*watched.OPTIMIZERS]:
                if not self._pending[-1].ids.isdisjoint(map(id, parameters_of(optimizer))):
                    self._pending[-1].optimizers.add(optimizer)
                    install_guard(optimizer)


SKIPS = Skips()


@dataclass
class Guard:
    """The state of the wrapper around one optimizer's `step`."""

    last_skip: Tensor | None = None  # the flag that its latest step had
    is_in_closure: bool = False  # of a step that will look at the flag when the closure returns
    depth: int = 0  # of the running calls that obey the flag
    is_lifted: bool = False  # One of them has taken the flag for itself.


_GUARDS: weakref.WeakKeyDictionary[Optimizer, Guard] = weakref.WeakKeyDictionary()


def guard_of(optimizer: Optimizer) -> Guard:
    return _GUARDS.get(optimizer) or _GUARDS.setdefault(optimizer, Guard())


def install_guard(optimizer: Optimizer) -> None:
    """Have the optimizer's `step` obey its skips."""
    intercept(optimizer, "step", _guarded_step)


@never_compiled
def pending_skip(optimizer: Optimizer) -> Tensor | None:
    return None if guard_of(optimizer).is_lifted else SKIPS.flag_of(optimizer)


@never_compiled
def _end_skip(optimizer: Optimizer) -> None:
    if (flag := pending_skip(optimizer)) is not None:
        guard_of(optimizer).last_skip = flag
        SKIPS.end_for(optimizer)


@contextmanager
def lifted_skip(optimizer: Optimizer) -> Iterator[Tensor | None]:
    """Hand the flag to a caller that obeys it by itself. The skip ends, unless an exception calls for a retry."""
    guard = guard_of(optimizer)
    flag = pending_skip(optimizer)
    was_lifted = guard.is_lifted
    guard.is_lifted = True
    guard.depth += 1
    try:
        yield flag
    finally:
        guard.is_lifted = was_lifted
        guard.depth -= 1
    _end_skip(optimizer)


@contextmanager
def obeying_skips(optimizer: Optimizer) -> Iterator[None]:
    """Around a call that may or may not call the optimizer's `step`. The skip ends in both cases."""
    if pending_skip(optimizer) is not None:
        install_guard(optimizer)
    yield
    _end_skip(optimizer)


class _Skipped(BaseException):
    """Leaves a step from inside its closure. It is no `Exception`, which the optimizer might catch."""


_STEPPING = ("step", "wrapper")  # The second is torch's function around it, which calls the hooks.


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
    flagged = False
    theirs = vars(optimizer).get("found_inf")  # from a scaler, or from a guard around this one
    if theirs is not None and _would_be_stale(theirs, optimizer):
        theirs = vars(optimizer)["found_inf"] = dtensor.local(theirs).cpu()

    def must_stop(skip: Tensor | None) -> bool:
        nonlocal flagged
        if skip is not None and skips_by_itself(optimizer, skip):
            either = skip if theirs is None else skip | (dtensor.local(theirs).to(skip.device) > 0).any()
            vars(optimizer)["found_inf"] = either.float()
            flagged = True
        elif skip is not None and capturing():
            raise RuntimeError(
                "Only a fused optimizer can skip a step inside a CUDA graph, and only once it has its state. "
                "Pass fused=True, and take one step before the capture."
            )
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
    guard.depth += 1
    try:
        if callable(closure := kwargs.get("closure")):
            result = _with_closure(optimizer, closure, lambda given: step(*args, **kwargs | {"closure": given}))
        elif args and callable(args[0]):
            result = _with_closure(optimizer, args[0], lambda given: step(given, *args[1:], **kwargs))
        else:
            result = step_unless(optimizer, pending_skip(optimizer), lambda: step(*args, **kwargs))
    finally:
        guard.depth -= 1
    _end_skip(optimizer)  # After an exception the skip stays, for the retry.
    return result


def _with_closure(optimizer: Optimizer, closure: Callable[..., Any], step: Callable[[Any], Any]) -> Any:
    """The closure may clip, so the flag that counts is the one after it."""
    guard = guard_of(optimizer)
    losses: list[Any] = []
    with _flagging(optimizer) as must_stop:

        def watched(*args: Any, **kwargs: Any) -> Any:
            was_in_closure = guard.is_in_closure
            guard.is_in_closure = True
            try:
                loss = losses.pop() if losses else closure(*args, **kwargs)
            finally:
                guard.is_in_closure = was_in_closure
            if must_stop(pending_skip(optimizer)):
                raise _Skipped(loss)
            return loss

        try:
            if must_stop(pending_skip(optimizer)):  # Not every optimizer calls its closure before it writes.
                with torch.enable_grad():
                    losses.append(watched())
            return step(watched)
        except _Skipped as skipped:
            return skipped.args[0]
