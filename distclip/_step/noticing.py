"""Notice a scaler that a clipper is never given, so that forgetting to pass it can be an error.

From a clipper's making to its first call, the scaler classes' `scale` has a wrapper. It reads no gradient: it looks
whether the loss depends on that clipper's parameters, and leaves any other scaler alone.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from distclip._step.loop import Loop
from distclip._step.scaler import given_scaler, losses_in
from distclip._torch import amp, hooks
from distclip._torch.hooks import never_compiled
from distclip._util.members import Members


def _wrap_the_classes() -> Callable[[], None]:
    originals = {kind: vars(kind)["scale"] for kind in amp.scaler_classes() if "scale" in vars(kind)}
    wrappers = {kind: _noticing(original) for kind, original in originals.items()}
    for kind, wrapper in wrappers.items():
        setattr(kind, "scale", wrapper)  # noqa: B010

    def unwrap() -> None:
        for kind, wrapper in wrappers.items():
            if vars(kind).get("scale") is wrapper:
                setattr(kind, "scale", originals[kind])  # noqa: B010

    return unwrap


UNCALLED: Members[Loop] = Members(_wrap_the_classes)


def _noticing(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def scale(scaler: GradScaler, /, *args: Any, **kwargs: Any) -> Any:
        scaled = original(scaler, *args, **kwargs)
        if not torch.compiler.is_compiling() and scaler.is_enabled():
            _notice(scaler, scaled)
        return scaled

    return scale


@never_compiled
def _notice(scaler: GradScaler, scaled: Any) -> None:
    loops = [loop for loop in UNCALLED if loop.sources and all(each.scaler is not scaler for each in loop.scalers)]
    losses = losses_in(scaled)
    if not loops or not losses:
        return
    nodes = hooks.nodes_behind(losses)
    reached = {id(leaf) for leaf in map(hooks.leaf_of, nodes) if leaf is not None}
    may_hide_leaves = any(map(hooks.may_run_a_pass, nodes))
    for loop in loops:
        is_reached = any(id(leaf.tensor) in reached for leaf in loop.parameters_if_readable().leaves())
        if is_reached or (may_hide_leaves and loop.thread == threading.get_ident()):
            given = given_scaler(scaler)
            given.serve(loop)
            given.hook_losses(scaled)
