"""One hook on each leaf, shared by all who want its gradients, and there only while one does.

A *leaf* is a tensor that autograd makes a gradient for: the parameter itself, FSDP1's flat parameter, or FSDP2's
unsharded one. Its hook gets that gradient before it is accumulated, and so before any wrapper reduces it. torch neither
saves nor copies a tensor's hooks.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar, cast

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import unserializable_hook

from distclip._layout.adapters.adapter import Leaf, Spans
from distclip._layout.parameters import LocalParameters
from distclip._microbatches.passes import Pass, current_pass
from distclip._torch import hooks, modules

_KEY = "distclip"  # among a leaf's hooks
_Norm = TypeVar("_Norm")


class LeafMap:
    """Which parameters and which of a clipper's modules each leaf stands for. It holds only their ids.

    Attributes:
        holders: For each leaf, the parameters that get its gradient in the end.
        module_of: The module of each leaf, and `module_of_parameter` that of each parameter.
        get_reduced_gradients: Whether the graph reduces the gradients before they reach the leaves, as SimpleFSDP's
            does. No hook can then see this rank's own.
    """

    def __init__(self, local: LocalParameters, leaves: list[Leaf]) -> None:
        roots = roots_of(local)
        self.module_of_parameter: dict[int, int] = {}
        for root in reversed(roots):  # A tied weight goes with the first module that has it.
            ids = local.ids if len(roots) == 1 else local.ids & LocalParameters([root]).ids
            self.module_of_parameter |= dict.fromkeys(ids, id(root))
        self.holders = {id(leaf.tensor): [*map(id, leaf.holders)] for leaf in leaves}
        self.module_of = {}
        for leaf, holders in self.holders.items():
            known = [self.module_of_parameter[key] for key in holders if key in self.module_of_parameter]
            self.module_of[leaf] = known[0] if known else id(roots[0])
        self._has_one_module = len(roots) == 1

        self._shards = {id(leaf.tensor) for leaf in leaves if isinstance(leaf.tensor, DTensor)} & local.ids
        self.get_reduced_gradients = bool(self._shards) and not self._shards.isdisjoint(_behind_properties(roots))

    def look_for_reductions(self, outputs: Sequence[object]) -> None:
        """Search the graph of the first pass for a parameter that is gathered before its use."""
        shards = self._shards
        self._shards = set()
        for node in hooks.nodes_behind(outputs) if shards else ():
            if node.name() == "RedistributeBackward" and id(hooks.leaf_of(node.next_functions[0][0])) in shards:
                self.get_reduced_gradients = True

    def by_module(self, keys: list[int], norms: list[_Norm]) -> list[tuple[list[int], list[_Norm]]]:
        """Sort the leaves of a pass, and their norms, by their modules."""
        if self._has_one_module:
            return [(keys, norms)] if keys else []
        found: dict[int | None, tuple[list[int], list[_Norm]]] = {}
        for key, norm in zip(keys, norms, strict=True):
            some_keys, some_norms = found.setdefault(self.module_of.get(key), ([], []))
            some_keys.append(key)
            some_norms.append(norm)
        return [*found.values()]


def roots_of(local: LocalParameters) -> Sequence[nn.Module]:
    """The clipper's modules, or the models around its bare parameters."""
    return local.modules if len(local.modules) == len(local.sources) else local.within


def _behind_properties(roots: Sequence[nn.Module]) -> Iterator[int]:
    """SimpleFSDP gathers each parameter in a property of that name. Compiled, its graph does not show that."""
    inside = modules.below(roots)
    for module, params in zip(inside, modules.parameter_dicts(inside), strict=True):
        for name, param in params.items():
            if isinstance(getattr(type(module), name, None), property):
                yield id(param)


class LeafListener(Protocol):
    def leaf_reached(self, key: int, spans: Spans | None, grad: Tensor, backward: Pass) -> Tensor | None:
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
        if grad is None or backward is None or (not backward.accumulates and hooks.is_batched(grad)):
            return None
        result = None
        for reference, spans in [*listeners.values()]:
            listener = reference()
            changed = None if listener is None else listener.leaf_reached(key, spans, grad, backward)
            if changed is not None:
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
