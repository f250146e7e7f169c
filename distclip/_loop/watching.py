"""The sources of the loop's events: wrappers on autograd's entry and the scalers' methods, and the optimizers' hooks.

The first `Clipper`, or `distclip run`, puts them on. They pass every argument and result on as it is.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from distclip._loop import events, scalers, skipping
from distclip._loop.events import Listener, Pass
from distclip._torch import hooks
from distclip._torch.hooks import never_compiled

_SCALER_METHODS = ("scale", "get_scale", "unscale_", "step", "update")


@functools.cache
def watch_the_loop() -> None:
    hooks.around_backward(_backward)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    _wrap_scalers(GradScaler)
    cast(Any, GradScaler).__init_subclass__ = classmethod(_wrap_new_scaler)
    events.listen(skipping.SKIPS)


# Backward passes


def _backward(run: Callable[[], Any], outputs: Sequence[object], accumulates: bool) -> Any:
    if hooks.is_in_backward():
        return _inner_backward(run, accumulates)
    backward = _begin_pass(outputs, accumulates)
    failed = True
    try:
        result = run()
        failed = False
        return result
    finally:
        _end_pass(backward, failed)


def _inner_backward(run: Callable[[], Any], accumulates: bool) -> Any:
    """Reentrant checkpointing runs a pass inside the user's."""
    outer = events.current_pass()
    if outer is None:
        return run()
    before = outer.accumulates
    outer.accumulates = accumulates
    try:
        return run()
    finally:
        outer.accumulates = before


hooks.skip_frame(_backward)
hooks.skip_frame(_inner_backward)


@never_compiled
def _begin_pass(outputs: Sequence[object], accumulates: bool) -> Pass:
    backward = Pass(accumulates, scalers.loss_scale_of(outputs))
    events.tell(Listener.pass_began, backward)
    events.running_passes[threading.get_ident()] = backward
    return backward


@never_compiled
def _end_pass(backward: Pass, failed: bool) -> None:
    events.running_passes.pop(threading.get_ident(), None)
    events.tell(Listener.pass_ended, backward, failed)


# Optimizers. A compiled step has graph breaks in any case, and these hooks must run there too.


@never_compiled
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    skipping.SKIPS.meet(optimizer)
    is_positional = len(args) > 1 and _takes_a_closure(type(optimizer).step)
    closure = args[1] if is_positional else kwargs.get("closure")
    if not callable(closure):
        events.tell(Listener.stepping, optimizer)
        return None

    def watched_closure(*given: Any, **named: Any) -> Any:
        loss = closure(*given, **named)
        events.tell(Listener.stepping, optimizer)
        return loss

    if is_positional:
        return (args[0], watched_closure, *args[2:]), kwargs
    return args, kwargs | {"closure": watched_closure}


@never_compiled
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    events.tell(Listener.stepped, optimizer)


@functools.cache
def _takes_a_closure(step: Callable[..., Any]) -> bool:
    return [*inspect.signature(step).parameters][1:2] == ["closure"]


# Scalers


def _wrap_scalers(kind: type[GradScaler]) -> None:
    for name in _SCALER_METHODS:
        method = vars(kind).get(name)
        if inspect.isfunction(method) and not hasattr(method, "_is_watched"):
            setattr(kind, name, _watched(method, name))
    for subclass in kind.__subclasses__():
        _wrap_scalers(subclass)


def _wrap_new_scaler(kind: type[GradScaler], /, **options: Any) -> None:
    super(GradScaler, kind).__init_subclass__(**options)
    _wrap_scalers(kind)


def _watched(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    def wrapper(scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            scalers.note_tracing(name)
            return method(scaler, *args, **kwargs)
        if not scaler.is_enabled():
            return method(scaler, *args, **kwargs)
        return scalers.call(scaler, name, method, args, kwargs)

    # The compiler keeps its graphs by the code object, which the wrappers must not share.
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    functools.update_wrapper(wrapper, method)
    vars(wrapper)["_is_watched"] = True
    return wrapper
