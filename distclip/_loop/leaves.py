"""One hook on each leaf, shared by all who want its gradients, and there only while one does.

A *leaf* is a tensor that autograd makes a gradient for: the parameter itself, FSDP1's flat parameter, or FSDP2's
unsharded one. Its hook gets that gradient before it is accumulated, and so before any wrapper reduces it. torch neither
saves nor copies a tensor's hooks.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol, cast

from torch import Tensor
from torch.utils.hooks import unserializable_hook

from distclip._layout.adapters.adapter import Leaf, Spans
from distclip._loop.events import Pass, current_pass
from distclip._torch import hooks

_KEY = "distclip"  # among a leaf's hooks


class LeafListener(Protocol):
    def leaf_reached(self, key: int, spans: Spans | None, grad: Tensor, backward: Pass | None) -> Tensor | None:
        """`key` is the leaf's id. Return a gradient to use instead, or `None`."""


class LeafHooks:
    """One listener's share of the hooks. It keeps neither the leaves nor the listener alive."""

    def __init__(self, listener: LeafListener) -> None:
        self._listener = weakref.ref(listener)
        self._hook_dicts: dict[int, dict[Any, Any]] = {}  # of the leaves, by their ids
        self._bodies: dict[int, int] = {}
        weakref.finalize(self, _leave, id(self), self._hook_dicts, self._hook_dicts.keys())

    def are_on(self, tensors: list[Tensor]) -> bool:
        """Whether these, in this order, are the leaves that have working hooks."""
        is_as_many = len(tensors) == len(self._hook_dicts)
        return (
            is_as_many
            and all(map(operator.is_, hooks.hook_dicts(tensors), self._hook_dicts.values()))
            and hooks.bodies(tensors) == [*self._bodies.values()]
        )

    def put_on(self, leaves: list[Leaf]) -> list[Leaf]:
        """Hook these leaves and no others. Returns those that had no working hook, whose passes have been missed."""
        tensors = [leaf.tensor for leaf in leaves]
        bodies = dict(zip(map(id, tensors), hooks.bodies(tensors), strict=True))
        hook_dicts = dict(zip(map(id, tensors), hooks.hook_dicts(tensors), strict=True))
        gone = [key for key, old in self._hook_dicts.items() if hook_dicts.get(key) is not old]
        _leave(id(self), self._hook_dicts, gone)
        new = []
        for leaf in leaves:
            key = id(leaf.tensor)
            if key not in self._hook_dicts or self._bodies[key] != bodies[key]:
                hook_dicts[key] = hooks.working_hooks(leaf.tensor)
                new.append(leaf)
            hooked = cast(dict[Any, Any], hook_dicts[key])
            if _KEY not in hooked:
                hooked[_KEY] = _new_hook(key)
            hooked[_KEY].listeners[id(self)] = self._listener, leaf.spans
        self._hook_dicts.clear()
        self._hook_dicts.update(cast(dict[int, dict[Any, Any]], hook_dicts))
        self._bodies = bodies
        return new


def _new_hook(key: int) -> Callable[[Tensor | None], Tensor | None]:
    listeners: dict[int, tuple[weakref.ref[LeafListener], Spans | None]] = {}

    def hook(grad: Tensor | None) -> Tensor | None:
        backward = current_pass()
        may_be_batched = backward is None or not backward.accumulates
        if grad is None or (may_be_batched and hooks.is_batched(grad)):
            return None
        result = None
        for reference, spans in [*listeners.values()]:
            listener = reference()
            if listener is not None and (changed := listener.leaf_reached(key, spans, grad, backward)) is not None:
                result = changed
        return result

    hooks.skip_frame(hook, and_all_below=True)
    vars(hook)["listeners"] = listeners
    return cast(Callable[[Tensor | None], Tensor | None], unserializable_hook(hook))


def _leave(listener: int, hook_dicts: dict[int, dict[Any, Any]], keys: Iterable[int]) -> None:
    for key in [*keys]:
        hooked = hook_dicts.pop(key)
        if _KEY in hooked:
            hooked[_KEY].listeners.pop(listener, None)
            if not hooked[_KEY].listeners:
                del hooked[_KEY]
