"""The one way in which distclip watches backward passes: a hook on each leaf.

A *leaf* is a tensor that autograd makes a gradient for: the parameter itself, FSDP1's flat parameter, or FSDP2's
unsharded one. Its hook gets that gradient before it is accumulated, and so before any wrapper reduces it.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.hooks import RemovableHandle

from distclip._layout.adapters.adapter import Leaf
from distclip._layout.parameters import LocalParameters
from distclip._layout.sources import Source
from distclip._torch import hooks

Stretches: TypeAlias = tuple[tuple[int, int], ...] | None  # the parts of a leaf that count. None: all of it


def find_leaves(sources: list[Source], wanted: set[int] | None = None) -> list[Leaf]:
    """The leaves of these modules and parameters, or of those parameters among them whose ids are `wanted`."""
    return LocalParameters(sources).leaves(wanted)


class HookedLeaf(NamedTuple):
    """A leaf as its hook knows it. A reference to the leaf itself would be a cycle, which delays freeing a model."""

    key: int  # the leaf's id
    other_holders: list[Tensor]  # empty, if the leaf holds its own gradient
    stretches: Stretches

    def holders(self) -> list[Tensor]:
        """The parameters that get the gradient. Only a running hook can ask."""
        leaf = None if self.other_holders else hooks.current_leaf()
        return self.other_holders if leaf is None else [leaf]


# It gets the leaf, the new gradient, and whether that goes into `.grad`. It may return a gradient to use instead.
Listener: TypeAlias = Callable[[HookedLeaf, Tensor, bool], Tensor | None]


class _Registration(NamedTuple):
    handle: RemovableHandle
    made_for: object = None


class LeafHooks:
    """Calls `listener`, a bound method, for each gradient of the leaves that it is given.

    It keeps neither them nor the listener alive, and the hooks are removed when it is freed.
    """

    def __init__(self, listener: Listener) -> None:
        self._listener = weakref.WeakMethod(listener)
        self._on_leaves: dict[int, _Registration] = {}  # by the id of the leaf
        self._on_modules: dict[int, _Registration] = {}
        weakref.finalize(self, _remove_all, self._on_leaves, self._on_modules)

    def add(self, leaves: Iterable[Leaf]) -> list[Leaf]:
        """Hook these leaves. Returns those that had no working hook, for which passes may have been missed."""
        added = []
        for leaf in leaves:
            key, holders = id(leaf.tensor), [holder for holder in leaf.holders if holder is not leaf.tensor]
            made_for = hooks.body_of(leaf.tensor), leaf.spans, [*map(id, holders)]
            old = self._on_leaves.get(key)
            if old is None or old.made_for != made_for or not hooks.has_hook(leaf.tensor, old.handle):
                hook = functools.partial(_on_gradient, self._listener, HookedLeaf(key, holders, leaf.spans))
                _remove(self._on_leaves, [key])
                self._on_leaves[key] = _Registration(hooks.add_hook(leaf.tensor, hook), made_for)
                added.append(leaf)
        return added

    def keep_only(self, leaves: Iterable[Leaf]) -> None:
        _remove(self._on_leaves, self._on_leaves.keys() - {id(leaf.tensor) for leaf in leaves})

    def after_each_forward(
        self, called: Iterable[nn.Module], callback: Callable[[nn.Module, list[Leaf]], None]
    ) -> None:
        """Give `callback`, a bound method, the leaves of each of these modules whenever it has been called.

        Wrapping a model replaces its leaves, and FSDP2 makes its own only in the first forward pass.
        """
        modules = {id(module): module for module in called}
        _remove(self._on_modules, self._on_modules.keys() - modules.keys())
        for key, module in modules.items():
            if key not in self._on_modules or self._on_modules[key].handle.id not in hooks.forward_hooks(module):
                _remove(self._on_modules, [key])
                self._on_modules[key] = _Registration(module.register_forward_hook(_ForwardHook(callback)))


@hooks.never_compiled
def _on_gradient(listener: weakref.WeakMethod[Listener], leaf: HookedLeaf, grad: Tensor | None) -> Tensor | None:
    call = listener()
    if call is None or grad is None or hooks.is_transformed(grad):
        return None
    return call(leaf, grad, hooks.will_accumulate())


class _ForwardHook:
    """In a copy of the model it has no callback, and removes itself."""

    def __init__(self, callback: Callable[[nn.Module, list[Leaf]], None] | None = None) -> None:
        self._callback = None if callback is None else weakref.WeakMethod(callback)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def __call__(self, module: nn.Module, inputs: object, output: object) -> None:
        # FSDP2's own hooks break a graph here anyway, and only it makes leaves that nothing else would find in time.
        if not torch.compiler.is_compiling() or isinstance(module, FSDPModule):
            self._look_into(module)

    @hooks.never_compiled
    def _look_into(self, module: nn.Module) -> None:
        if self._callback is None:
            registered = hooks.forward_hooks(module)
            for key in [key for key, hook in registered.items() if hook is self]:
                del registered[key]
        elif torch.is_grad_enabled() and not hooks.is_transformed() and (callback := self._callback()) is not None:
            # Under `functional_call`, the module holds the caller's tensors in place of its parameters.
            callback(module, [leaf for leaf in find_leaves([module]) if isinstance(leaf.tensor, nn.Parameter)])


def outermost_modules(root: nn.Module) -> Iterator[nn.Module]:
    """The modules that a program is likely to call: the root or a container's members, and FSDP2's outermost."""
    queue, seen = [(root, True)], {id(root)}
    for module, is_outermost in queue:
        is_container = type(module).forward is nn.Module.forward and "forward" not in vars(module)
        is_sharded = isinstance(module, FSDPModule)
        if not is_container and (is_outermost or is_sharded):
            yield module
        if is_container or not is_sharded:
            children = [child for child in module.children() if id(child) not in seen]
            seen.update(map(id, children))
            queue += [(child, is_outermost and is_container) for child in children]


def _remove(registered: dict[int, _Registration], keys: Iterable[int]) -> None:
    for key in keys:
        if key in registered:
            registered.pop(key).handle.remove()


def _remove_all(*tables: dict[int, _Registration]) -> None:
    for registered in tables:
        _remove(registered, [*registered])
