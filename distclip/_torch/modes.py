"""These helpers control how code runs under the compiler, dispatch modes, inference mode and autocast."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils import _python_dispatch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def compile_time_constant(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that importing the compiler takes."""
    cast(Any, function)._dynamo_marked_constant = True
    return function


def real_tensors() -> AbstractContextManager[Any]:
    """Suspend fake-tensor and other dispatch modes, so that a mesh's ranks can be read."""
    return _python_dispatch._disable_current_modes()


@contextmanager
def lasting_tensors() -> Iterator[None]:
    """Make tensors that outlive the call. One made under `inference_mode` could not be written outside it."""
    with nullcontext() if torch.compiler.is_compiling() else torch.inference_mode(False), torch.no_grad():
        yield


def mode_of(tensor: Tensor) -> AbstractContextManager[Any]:
    """Leave `inference_mode` for an ordinary sparse tensor, whose values cannot even be read in it."""
    return nullcontext() if tensor.is_inference() else lasting_tensors()


def without_cpu_autocast() -> AbstractContextManager[Any]:
    """CPU autocast refuses to join tensors of the other 16-bit type. An accelerator's stays: it sets torch's bits."""
    is_on = not torch.compiler.is_compiling() and torch.is_autocast_enabled("cpu")
    return torch.autocast("cpu", enabled=False) if is_on else nullcontext()


def memoised(function: _Function) -> _Function:
    """Keep the latest results of a pure function of plain values. The compiler takes them as constants."""
    cached = functools.lru_cache(maxsize=32)(function)

    def call(*arguments: Hashable) -> Any:
        return cached(*arguments)

    return cast(_Function, compile_time_constant(call))


def wants_one_graph() -> bool:
    """While the compiler traces: whether a graph break would be an error."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return bool(tracer.one_graph or getattr(tracer, "error_on_graph_break", False))
