"""These wrappers find a script's modules and optimizers, and tell the watcher of other libraries' clipping calls.

Each passes on its arguments and its result as they are. While the compiler traces one it adds nothing to the graph,
since a break could fail a script or change its bits.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from distclip._diagnose.watch import deepspeed_engine, patches
from distclip._diagnose.watch.watcher import Watcher
from distclip._engine.calls import OBSERVERS, ClippingCall
from distclip._layout.adapters import ADAPTERS
from distclip._layout.parameters import LocalParameters
from distclip._layout.sources import Spent, has_ended
from distclip._microbatches.passes import LISTENERS, Pass
from distclip._torch.hooks import never_compiled

_Function = Callable[..., Any]
_signature = functools.lru_cache(16)(inspect.signature)


class _ThreadState(threading.local):
    is_in_a_call = False  # One clipping function calls another.
    after_unscaling: Callable[[], None] | None = None


_state = _ThreadState()


def install(watcher: Watcher) -> None:
    patches.watch_optimizers(watcher)
    patches.watch_scalers(watcher)
    OBSERVERS.add(watcher)
    LISTENERS.add(watcher)
    _FRAMEWORKS.watcher = watcher
    LISTENERS.add(_FRAMEWORKS)
    _find_modules_and_optimizers(watcher)
    utils = torch.nn.utils
    wrappers = {id(utils.get_total_norm): _wrap(utils.get_total_norm, functools.partial(_note_order, watcher))}
    for name in ("clip_grad_norm_", "clip_grads_with_norm_", "clip_grad_value_"):
        function = getattr(utils, name)
        wrappers[id(function)] = _wrap(function, functools.partial(_clip, watcher, f"torch.nn.utils.{name}"))
    for module in [*sys.modules.values()]:  # Whatever is imported later finds the wrappers.
        for name, value in [*getattr(module, "__dict__", {}).items()]:
            if id(value) in wrappers:
                setattr(module, name, wrappers[id(value)])
    for kind in [kind for adapter in ADAPTERS if adapter.has_clipping_method for kind in adapter.wrappers]:
        _replace(kind, "clip_grad_norm_", functools.partial(_clip, watcher, f"{kind.__name__}.clip_grad_norm_"))


class _Frameworks:
    """Wraps the methods of accelerate and DeepSpeed once the script has imported them, which it does before a pass."""

    watcher: Watcher

    def __init__(self) -> None:
        self._wrapped: set[type] = set()

    def pass_began(self, backward: Pass) -> None:
        accelerator = self._new("accelerate.accelerator", "Accelerator")
        if accelerator is not None:
            _replace(accelerator, "unscale_gradients", _unscale_in_accelerate)
            for name in ("clip_grad_norm_", "clip_grad_value_"):
                _replace(accelerator, name, functools.partial(_clip_in_accelerate, self.watcher))
        engine = self._new(deepspeed_engine.MODULE, "DeepSpeedEngine")
        if engine is not None:
            _replace(engine, "_take_model_step", functools.partial(_step_in_deepspeed, self.watcher))

    def pass_ended(self, backward: Pass, failed: bool) -> None:
        pass

    def _new(self, module: str, name: str) -> type | None:
        kind: type | None = getattr(sys.modules.get(module), name, None)
        if kind is None or kind in self._wrapped:
            return None
        self._wrapped.add(kind)
        return kind


_FRAMEWORKS = _Frameworks()


def _wrap(original: _Function, around: _Function) -> _Function:
    """`around` gets the original and then the arguments."""
    return patches.wrapper_of(original, functools.partial(never_compiled(around), original))


def _replace(owner: type, name: str, around: _Function) -> None:
    if name in vars(owner):
        setattr(owner, name, _wrap(vars(owner)[name], around))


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


def _note_order(watcher: Watcher, original: _Function, /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if not _state.is_in_a_call:
        watcher.norm_taken(float(args[1] if len(args) > 1 else kwargs.get("norm_type", 2.0)))
    return result


def _clip(watcher: Watcher, function: str, original: _Function, /, *args: Any, **kwargs: Any) -> Any:
    read = _read_call(function, original, args, kwargs)
    if read is None:
        return original(*args, **kwargs)
    call, run = read
    watcher.clipping(call)
    return _finish(watcher, call, run)


def _clip_in_accelerate(watcher: Watcher, original: _Function, accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It unscales first, so the look comes after that. Under DeepSpeed it only returns the engine's last norm."""
    if accelerator.distributed_type == "DEEPSPEED":
        norm = original(accelerator, *args, **kwargs)
        watcher.call_discarded(accelerator, *args, **kwargs)
        return norm
    read = _read_call(f"accelerator.{original.__name__}", original, (accelerator, *args), kwargs, skip=1)
    if read is None:
        return original(accelerator, *args, **kwargs)
    call, run = read
    _state.after_unscaling = lambda: watcher.clipping(call)
    try:
        return _finish(watcher, call, run)
    finally:
        _state.after_unscaling = None


def _unscale_in_accelerate(original: _Function, /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    look, _state.after_unscaling = _state.after_unscaling, None
    if look is not None:
        look()
    return result


def _step_in_deepspeed(watcher: Watcher, original: _Function, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    watcher.engine_stepping(engine)
    failed = True
    try:
        result = original(engine, *args, **kwargs)
        failed = False
        return result
    finally:
        watcher.engine_stepped(failed)


def _finish(watcher: Watcher, call: ClippingCall, run: Callable[[], Any]) -> Any:
    _state.is_in_a_call = True
    try:
        result = run()
    finally:
        _state.is_in_a_call = False
    if call.norm is None:
        call.norm = result
    watcher.clipped(call)
    return result


def _read_call(
    function: str, original: _Function, args: tuple[Any, ...], kwargs: dict[str, Any], skip: int = 0
) -> tuple[ClippingCall, Callable[[], Any]] | None:
    """The call, and what runs it. None for one inside another, and for arguments that the function will refuse."""
    if _state.is_in_a_call:
        return None
    try:
        bound = _signature(original).bind(*args, **kwargs)
        (name, given), (limit_name, limit), *_ = [*bound.arguments.items()][skip:]
        limit = float(limit)
        order = float(bound.arguments.get("norm_type", 2.0))
    except (TypeError, ValueError, RuntimeError):
        return None
    if not isinstance(given, (Iterable, nn.Module)):
        return None
    sources, bound.arguments[name] = _read_once(given)
    parameters = LocalParameters([])
    with contextlib.suppress(Exception):  # The function has its own words for bad entries.
        parameters = LocalParameters(sources)
    norm = bound.arguments.get("total_norm")
    call = ClippingCall(
        function,
        parameters,
        limit,
        order=order if norm is None else None,
        limits="norm" if limit_name == "max_norm" else "value",
        norm=norm,
    )
    return call, lambda: original(*bound.args, **bound.kwargs)


def _read_once(given: Any) -> tuple[list[Any], Any]:
    """The entries of a call's first argument, and what to pass in its place."""
    if isinstance(given, (Tensor, nn.Module)):
        return [given], given
    if not isinstance(given, Iterator):
        return [*given], given
    was_spent = has_ended(given)
    entries = [*given]
    if entries:
        return entries, entries
    return Spent() if was_spent else [], given  # torch warns of an empty generator.
