"""The one hook of the functions. Through it, `distclip run`, dropping and checking mode hear of a clipping call."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from distclip._layout.parameters import LocalParameters
from distclip._torch.hooks import never_compiled
from distclip._util.members import Members

_OFF = ("0", "", "false", "no", "off")


@dataclass(eq=False)
class ClippingCall:
    """A call of a function or a clipper that may change gradients.

    Attributes:
        function: Its public name.
        parameters: Those whose gradients it clips.
        limit: It is inf if the call only measures, and `None` if a rule decides.
        order: The order of the norm, or `None` if the caller has taken the norm.
        limits: What the limit is on: the `"norm"`, each `"value"`, the `"ratio"` to the weights, or as a `"rule"` says.
        caller: The `Clipper`, if it is one's.
        scaler: The one whose scale it has taken out of the gradients.
        norm: What it clips by. It may be unknown until the call has ended.
        report: A `Clipper`'s `ClipReport`, once the call has ended.
        is_in_backward: Whether it runs the backward pass itself, and steps the optimizers bucket by bucket.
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
    is_in_backward: bool = False


class Observer:
    """Override what you need to hear of, and join `OBSERVERS`. Compiled calls tell nothing."""

    def norm_taken(self, order: float) -> None:
        """A function has measured a norm, perhaps for a later call to clip by."""

    def clipping(self, call: ClippingCall) -> None:
        """The call has unscaled the gradients, and is about to measure them, or to run the pass that makes them."""

    def bucket_filled(self, params: list[Tensor]) -> None:
        """In a call that `is_in_backward`, these have their final gradients, if any, and nothing has clipped them."""

    def clipped(self, call: ClippingCall) -> None:
        """The call has written the gradients. One that `is_in_backward` has also stepped and freed them."""


OBSERVERS: Members[Observer] = Members()


def tell(event: Callable[..., None], argument: object) -> None:
    """Call this method of `Observer` on each observer."""
    if not torch.compiler.is_compiling() and OBSERVERS:
        _tell(event.__name__, argument)


@never_compiled
def _tell(name: str, argument: object) -> None:
    for observer in OBSERVERS:
        getattr(observer, name)(argument)


def checking_mode() -> Any:
    """The module of the checks if `DISTCLIP_CHECK` is on, or else `None`. It is imported only then."""
    if torch.compiler.is_compiling() or os.environ.get("DISTCLIP_CHECK", "0").strip().lower() in _OFF:
        return None
    return importlib.import_module("distclip._diagnose.checking")
