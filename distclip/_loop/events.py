"""What a training loop does, told to whoever listens. `watching` finds it out.

No event is told while the compiler traces the code that it comes from.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from distclip._kernels import float64_device
from distclip._layout.parameters import LocalParameters
from distclip._torch import amp
from distclip._torch.hooks import never_compiled


class LossScale:
    """A scaler's scale between two of its updates."""

    def __init__(self, scaler: GradScaler) -> None:
        self._scaler = weakref.ref(scaler)
        self._final: Tensor | None = None

    @property
    def has_ended(self) -> bool:
        return self._final is not None

    def end(self, value: Tensor) -> None:
        self._final = value

    def value(self) -> Tensor:
        if self._final is not None:
            return self._final
        scaler = self._scaler()
        return torch.ones(()) if scaler is None else amp.loss_scale(scaler)

    def inverse(self) -> Tensor:
        """It has the bits of the scaler's own."""
        scale = self.value()
        return (
            scale.double().reciprocal().float() if float64_device(scale.device) == scale.device else scale.reciprocal()
        )

    def belongs_to(self, scaler: GradScaler | None) -> bool:
        return self._scaler() is scaler


@dataclass(eq=False)
class Pass:
    """One call of `backward()` or `autograd.grad`, with the passes that run inside it.

    Attributes:
        accumulates: Whether its gradients go into `.grad`.
        loss_scale: That of the scaled loss that it starts from. `None` proves nothing: `scale()` may have been
            compiled, or a scaled gradient handed on.
    """

    accumulates: bool
    loss_scale: LossScale | None


@dataclass(eq=False)
class ClippingCall:
    """A call of a function or a clipper that may change gradients. Only distclip's own are told to all listeners.

    Attributes:
        function: Its public name.
        parameters: Those whose gradients it clips.
        limit: inf if it only measures. `None`: its rule is yet to decide.
        order: Of the norm. `None`: the caller has taken it.
        limits: What the limit is on: the `"norm"`, each `"value"`, the `"ratio"` to the weights, or as a `"rule"` says.
        caller: The `Clipper`, if it is one's.
        scaler: The one whose scale it has taken out of the gradients.
        norm: What it clips by. It may be unknown until the call has ended.
        report: A `Clipper`'s `ClipReport`, once the call has ended.
    """

    function: str
    parameters: LocalParameters
    limit: float | None = None
    order: float | None = 2.0
    limits: str = "norm"
    caller: object = None
    scaler: GradScaler | None = None
    norm: Tensor | None = None
    report: Any = None


class Listener:
    """Override the events that you need, and call `listen`. For a pass's gradients, see `leaves`."""

    def loss_scaled(self, scaler: GradScaler) -> None:
        pass

    def pass_began(self, backward: Pass) -> None:
        pass

    def pass_ended(self, backward: Pass, failed: bool) -> None:
        pass

    def unscaling(self, scaler: GradScaler, optimizer: Optimizer) -> None:
        """The scaler's `unscale_` is about to run, for the script or for its own `step`."""

    def unscaled(self, scaler: GradScaler, optimizer: Optimizer) -> None:
        pass

    def norm_taken(self, order: float) -> None:
        """By one of distclip's functions, perhaps for a later call to clip by."""

    def clipping(self, call: ClippingCall) -> None:
        """The call has unscaled the gradients, and is about to measure them."""

    def clipped(self, call: ClippingCall) -> None:
        pass

    def stepping(self, optimizer: Optimizer) -> None:
        """The optimizer is about to use its gradients. A closure has run by now, and may run again."""

    def stepped(self, optimizer: Optimizer) -> None:
        pass

    def scaler_stepping(self, scaler: GradScaler, optimizer: Optimizer) -> None:
        """The scaler's `step` is about to run. After an overflow it does not call the optimizer."""

    def scaler_stepped(self, scaler: GradScaler, optimizer: Optimizer) -> None:
        pass

    def scaler_updated(self, scaler: GradScaler) -> None:
        pass


_listeners: dict[int, weakref.ref[Listener]] = {}
running_passes: dict[int, Pass] = {}  # by the thread that has started each


def listen(listener: Listener) -> None:
    """It hears the events for as long as it lives."""
    key = id(listener)
    _listeners[key] = weakref.ref(listener, lambda _: _listeners.pop(key, None))


def listeners() -> list[Listener]:
    return [listener for reference in [*_listeners.values()] if (listener := reference()) is not None]


def tell(event: Callable[..., None], *arguments: object) -> None:
    """`event` is a method of `Listener`."""
    if not torch.compiler.is_compiling() and _listeners:
        _tell(event.__name__, arguments)


@never_compiled
def _tell(name: str, arguments: tuple[object, ...]) -> None:
    for listener in listeners():
        getattr(listener, name)(*arguments)


def current_pass() -> Pass | None:
    """From a hook. On an accelerator it runs in a thread of autograd's, which serves the latest pass."""
    return running_passes.get(threading.get_ident()) or next(reversed([*running_passes.values()]), None)
