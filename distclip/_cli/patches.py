"""The wrappers through which `run` sees a script. Each passes on its arguments and its result as they are.

While the compiler traces one it adds nothing to the graph, since a break could fail a script or change its bits.
"""

from __future__ import annotations

import functools
import inspect
import math
import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import distclip
from distclip._cli.watcher import Request, Watcher
from distclip._layout.adapters import ADAPTERS
from distclip._layout.sources import Spent, as_sources, has_ended
from distclip._loop.watching import watch_the_loop
from distclip._torch import watching
from distclip._torch.hooks import never_compiled
from distclip._torch.modes import compile_time_constant

_Function = Callable[..., Any]
_LIBRARIES = tuple(f"{package.__path__[0]}{os.sep}" for package in (torch, distclip))
_INSTALLED = (*{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}, "<")
_TRACED: set[str] = set()


class _ThreadState(threading.local):
    is_in_a_call = False  # One clipping function calls another.


_state = _ThreadState()


def install(watcher: Watcher) -> None:
    watch_the_loop()
    watcher.compiled = _TRACED
    _find_modules_and_optimizers(watcher)
    watching.around_backward_passes(watcher.before_pass, watcher.after_pass)
    _watch_optimizers(watcher)
    _watch_scalers(watcher)
    wrappers: dict[int, _Function] = {}
    for measure in (torch.nn.utils.get_total_norm, distclip.get_total_norm, distclip.total_grad_norm):
        wrappers[id(measure)] = _wrap(cast(_Function, measure), functools.partial(_note_order, watcher))
    for package in (torch.nn.utils, distclip):
        for name in ("clip_grad_norm_", "clip_grads_with_norm_", "clip_grad_value_", "clip_grad_agc_"):
            if (function := getattr(package, name, None)) is not None:
                label = f"{package.__name__}.{name}"
                wrappers[id(function)] = _wrap(function, functools.partial(_clip, watcher, label), "call")
    for module in [*sys.modules.values()]:  # Whatever is imported later finds the wrappers.
        for name, value in [*getattr(module, "__dict__", {}).items()]:
            if id(value) in wrappers:
                setattr(module, name, wrappers[id(value)])
    for kind in [kind for adapter in ADAPTERS if adapter.has_clipping_method for kind in adapter.wrappers]:
        _replace(kind, "clip_grad_norm_", functools.partial(_clip, watcher, f"{kind.__name__}.clip_grad_norm_"), "call")
    _replace(distclip.Clipper, "_clip", functools.partial(_clipper, watcher), "call")
    for name in ("clip", "__call__"):
        _replace(distclip.GradientClipper, name, functools.partial(_gradient_clipper, watcher), "call")


def _wrap(original: _Function, around: _Function, kind: str = "") -> _Function:
    """`around` gets the original and then the arguments."""
    watched = never_compiled(around)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            _note_traced(kind)
            return original(*args, **kwargs)
        return watched(original, *args, **kwargs)

    # The compiler keeps its graphs by the code object, which the wrappers must not share.
    wrapper.__code__ = wrapper.__code__.replace(co_name=original.__name__)
    return functools.wraps(original)(wrapper)


def _replace(owner: type, name: str, around: _Function, kind: str = "") -> None:
    if name in vars(owner):
        setattr(owner, name, _wrap(vars(owner)[name], around, kind))


@compile_time_constant
def _note_traced(kind: str) -> None:
    if kind:
        _TRACED.add(kind)


def _find_modules_and_optimizers(watcher: Watcher) -> None:
    def register(module: nn.Module, name: str, value: object) -> None:
        if not torch.compiler.is_compiling():
            watcher.catalog.add_module(module)

    def after(add: Callable[[Any], None], original: _Function, made: object, /, *args: Any, **kwargs: Any) -> None:
        original(made, *args, **kwargs)
        add(made)

    nn.modules.module.register_module_parameter_registration_hook(register)
    nn.modules.module.register_module_module_registration_hook(register)
    _replace(nn.Module, "__setstate__", functools.partial(after, watcher.catalog.add_module))
    for name in ("__init__", "__setstate__"):
        _replace(Optimizer, name, functools.partial(after, watcher.catalog.add_optimizer))


def _watch_optimizers(watcher: Watcher) -> None:
    def before(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return _note_traced("step")
        is_positional = len(args) > 1 and _takes_a_closure(type(optimizer).step)
        closure = args[1] if is_positional else kwargs.get("closure")
        if not callable(closure):
            return watcher.before_update(optimizer)

        def watched_closure(*given: Any, **named: Any) -> Any:
            loss = closure(*given, **named)
            watcher.before_update(optimizer)
            return loss

        if is_positional:
            return (args[0], watched_closure, *args[2:]), kwargs
        return args, kwargs | {"closure": watched_closure}

    def after(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            watcher.after_update(optimizer)

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)


@functools.cache
def _takes_a_closure(step: _Function) -> bool:
    return [*inspect.signature(step).parameters][1:2] == ["closure"]


def _watch_scalers(watcher: Watcher) -> None:
    def scale(original: _Function, scaler: GradScaler, /, *args: Any, **kwargs: Any) -> Any:
        watcher.loss_is_scaled(scaler)
        return original(scaler, *args, **kwargs)

    def unscale(original: _Function, scaler: GradScaler, /, optimizer: Optimizer) -> None:
        watcher.before_unscaling(scaler, optimizer)
        original(scaler, optimizer)
        watcher.after_unscaling(optimizer)

    def step(original: _Function, scaler: GradScaler, /, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not scaler.is_enabled():
            return original(scaler, optimizer, *args, **kwargs)
        watcher.before_unscaling(scaler, optimizer)
        watcher.before_update(optimizer)  # After an overflow the optimizer is not called, and the step still counts.
        result = original(scaler, optimizer, *args, **kwargs)
        watcher.after_update(optimizer, is_sure=False)
        return result

    for kind in (GradScaler, ShardedGradScaler):
        for name, around in (("scale", scale), ("unscale_", unscale), ("step", step)):
            _replace(kind, name, around)


def _note_order(watcher: Watcher, original: _Function, /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if not _state.is_in_a_call:
        watcher.last_order = float(args[1] if len(args) > 1 else kwargs.get("norm_type", 2.0))
    return result


_signature = functools.lru_cache(16)(inspect.signature)


def _clip(watcher: Watcher, function: str, original: _Function, /, *args: Any, **kwargs: Any) -> Any:
    if _state.is_in_a_call:
        return original(*args, **kwargs)
    try:
        bound = _signature(original).bind(*args, **kwargs)
        (first, given), (_, second), *_ = bound.arguments.items()
        limit, order = float(second), float(bound.arguments.get("norm_type", 2.0))
    except (TypeError, ValueError, RuntimeError):
        given = None
    if not isinstance(given, (Iterable, nn.Module)):  # The function has its own words for that.
        return original(*args, **kwargs)

    sources, bound.arguments[first] = _read_once(function, given)
    norm, is_by_norm = bound.arguments.get("total_norm"), "max_norm" in bound.arguments
    request = Request(function, _where(), sources, limit if is_by_norm or limit == math.inf else math.nan, order)
    seen = watcher.before_call(request if norm is None else request._replace(order=watcher.last_order, norm=norm))
    result = _inside_a_call(original, *bound.args, **bound.kwargs)
    if seen is not None:
        watcher.after_call(*seen, result if norm is None else norm)
    return result


def _read_once(function: str, given: Any) -> tuple[list[Any], Any]:
    """The entries of a call's first argument, and what to pass in its place."""
    if isinstance(given, (Tensor, nn.Module)):
        return [given], given
    if not isinstance(given, Iterator):
        return given if isinstance(given, list) else [*given], given
    if function.startswith("distclip"):
        may_be_empty = function.endswith("with_norm_") and dist.is_initialized()
        return (sources := as_sources("parameters", given, may_be_empty=may_be_empty)), sources
    was_spent, entries = has_ended(given), [*given]
    return entries or (Spent() if was_spent else []), entries or given  # torch warns of an empty generator.


def _inside_a_call(original: _Function, /, *args: Any, **kwargs: Any) -> Any:
    _state.is_in_a_call = True
    try:
        return original(*args, **kwargs)
    finally:
        _state.is_in_a_call = False


def _clipper(watcher: Watcher, original: _Function, clipper: Any, step: Any, /) -> Any:
    """A `Clipper` unscales by itself, so the look comes right after that."""
    unscale, seen = step.unscale_, []

    def unscale_and_look(*args: Any, **kwargs: Any) -> Any:
        fault, order = unscale(*args, **kwargs), float(getattr(clipper.rule, "norm_type", 2.0))
        only_measures = type(clipper.rule) is distclip.Norm and clipper.rule.max_norm == math.inf
        limit = math.inf if only_measures else math.nan
        request = Request("distclip.Clipper", _where(), clipper._sources, limit, order, None, step.scaler is not None)
        seen.append(watcher.before_call(request))
        return fault

    step.unscale_ = unscale_and_look
    try:
        result = _inside_a_call(original, clipper, step)
    finally:
        del step.unscale_
    if seen and seen[0] is not None:
        report = result[0]
        watcher.after_call(*seen[0], report.total_norm, (report.threshold, report.clipped, report.skipped))
    return result


def _gradient_clipper(watcher: Watcher, original: _Function, clipper: Any, /, params: Any) -> Any:
    """By norm, it calls a function that is watched already."""
    if not clipper._by_value:
        return original(clipper, params)

    def clip(parameters: Any, clip_value: float) -> Any:
        return original(clipper, parameters)

    given = params.values() if isinstance(params, Mapping) else params
    return _clip(watcher, "distclip.GradientClipper", clip, given, clipper.max_gradient)


def _where() -> str:
    """The script's line that has led to this call. If all is installed, the line that has made it."""
    found, frame = None, inspect.currentframe()
    while frame is not None:
        if not (file := frame.f_code.co_filename).startswith(_LIBRARIES):
            place = f"{os.path.basename(file)}:{frame.f_lineno}"
            if not file.startswith(_INSTALLED):
                return place
            found = found or place
        frame = frame.f_back
    return found or ""
