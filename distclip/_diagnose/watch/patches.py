"""These patches tell the watcher what a script's loss scalers and optimizers do.

Only `run` puts these on, and they stay until the process ends. They pass every argument and result on as it is.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import threading
from collections.abc import Callable
from typing import Any, cast

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from distclip._diagnose.watch.watcher import Watcher
from distclip._step.wrapping import StandIn
from distclip._torch import amp
from distclip._torch.hooks import after_own_pre_hooks, never_compiled
from distclip._torch.modes import compile_time_constant, wants_one_graph


def watch_optimizers(watcher: Watcher) -> None:
    @never_compiled
    def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        is_positional = len(args) > 1 and _takes_a_closure(type(optimizer).step)
        closure = args[1] if is_positional else kwargs.get("closure")
        if not callable(closure):
            watcher.stepping(optimizer)
            return None

        evaluations = itertools.count()

        def run_and_look(*given: Any, **named: Any) -> Any:
            if next(evaluations):  # As in L-BFGS, the optimizer has used the gradients of the last evaluation.
                watcher.stepped(optimizer)
            loss = closure(*given, **named)
            watcher.stepping(optimizer)
            return loss

        if is_positional:
            return (args[0], StandIn(closure, run_and_look), *args[2:]), kwargs
        return args, kwargs | {"closure": StandIn(closure, run_and_look)}

    @never_compiled
    def after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        watcher.stepped(optimizer)

    @compile_time_constant
    def must_stay_out() -> bool:
        """Our hooks break the graph, which the script may have forbidden."""
        is_forbidden = wants_one_graph()
        if is_forbidden:
            watcher.step_compiled()
        return is_forbidden

    def unless_in_one_graph(hook: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *given: None if torch.compiler.is_compiling() and must_stay_out() else hook(*given)

    @never_compiled
    def before_own_hooks(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """The optimizer receives the gradients as the script's hooks have left them."""
        if after_own_pre_hooks(optimizer, unless_in_one_graph(before_step)):
            return None
        return before_step(optimizer, args, kwargs)

    register_optimizer_step_pre_hook(unless_in_one_graph(before_own_hooks))
    register_optimizer_step_post_hook(unless_in_one_graph(after_step))


@functools.cache
def _takes_a_closure(step: Callable[..., Any]) -> bool:
    return [*inspect.signature(step).parameters][1:2] == ["closure"]


def watch_scalers(watcher: Watcher) -> None:
    def wrap(kind: type[GradScaler]) -> None:
        for name in ("scale", "unscale_", "step"):
            method = vars(kind).get(name)
            if inspect.isfunction(method):
                setattr(kind, name, _watched(watcher, method, name))

    def wrap_new_subclass(kind: type[GradScaler], /, **options: Any) -> None:
        super(GradScaler, kind).__init_subclass__(**options)
        wrap(kind)

    for kind in amp.scaler_classes():
        wrap(kind)
    cast(Any, GradScaler).__init_subclass__ = classmethod(wrap_new_subclass)


class _Running(threading.local):
    """The scalers' methods that this thread is in. A subclass's calls its base's, which is wrapped too."""

    def __init__(self) -> None:
        self.names: set[str] = set()


_running = _Running()


def _watched(watcher: Watcher, method: Callable[..., Any], name: str) -> Callable[..., Any]:
    @never_compiled
    def call(scaler: GradScaler, /, *args: Any, **kwargs: Any) -> Any:
        optimizer: Any = args[0] if args else kwargs.get("optimizer")
        if name in _running.names or not scaler.is_enabled():
            return method(scaler, *args, **kwargs)
        _running.names.add(name)
        try:
            if name != "scale":
                watcher.unscaling(scaler, optimizer)
            result = method(scaler, *args, **kwargs)
        finally:
            _running.names.discard(name)
        if name == "scale":
            watcher.loss_scaled(scaler, result)
        elif name == "unscale_":
            watcher.unscaled(optimizer)
        else:
            watcher.scaler_stepped(optimizer)
        return result

    return wrapper_of(method, call)


def wrapper_of(original: Callable[..., Any], watched: Callable[..., Any]) -> Callable[..., Any]:
    """It calls `watched`, and looks like the `original`. While the compiler traces it, it adds nothing to the graph."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        return watched(*args, **kwargs)

    # The compiler keeps its graphs by the code object, which the wrappers must not share.
    wrapper.__code__ = wrapper.__code__.replace(co_name=original.__name__)
    functools.update_wrapper(wrapper, original)
    vars(wrapper)["__signature__"] = inspect.signature(original)  # `getfullargspec` does not follow `__wrapped__`.
    return wrapper
