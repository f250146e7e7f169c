"""The norm of what this rank's backward passes compute, taken before any wrapper reduces it.

A hook on each *leaf*, the tensor that autograd makes a gradient for, adds up the squares. Wrapping a model replaces its
leaves, and FSDP2 makes its own only in a forward pass. So a *scout*, a forward hook, looks for new ones.
Nothing here refers to a module or a parameter, and the hooks go when their `OwnNorm` does.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.hooks import RemovableHandle

from distclip._kernels import Batch, wide
from distclip._layout.arguments import Source
from distclip._layout.collect import Collection
from distclip._layout.gradients import dense_values, local_tensor
from distclip._torch import hooks
from distclip._torch.kernels import without_autocast
from distclip._torch.modes import lasting_tensors

_SMALL = 2**16  # elements. Up to here, a wide copy costs less than choosing kernels.
_Stretches: TypeAlias = tuple[tuple[int, int], ...] | None  # the parts of a leaf that count. None: all of it


class _Leaf(NamedTuple):
    tensor: Tensor
    holders: list[Tensor]  # the parameters that get its gradient in the end
    stretches: _Stretches = None

    def has_gradient(self) -> bool:
        return any(holder.grad is not None for holder in self.holders)


class _Hook(NamedTuple):
    handle: RemovableHandle
    made_for: object = None


class OwnNorm:
    def __init__(self) -> None:
        self._squares: dict[torch.device, Tensor] = {}  # Autograd has a thread for each device.
        self._hooks: dict[int, _Hook] = {}  # by the id of a leaf, or of a module with a scout
        self._wanted: set[int] | None = None  # the parameters' ids, where scouts see others too
        self._late: set[int] = set()  # leaves that had a gradient before their hook, which has not run since
        weakref.finalize(self, _remove, self._hooks)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # A copy of a parameter has no hooks.

    @hooks.never_compiled
    def attach(self, models: Sequence[nn.Module], sources: list[Source], collection: Collection) -> None:
        """Watch the `collection` of these sources, and nothing else. Bare ones lie within the `models`."""
        roots = [source for source in sources if isinstance(source, nn.Module)]
        are_modules = len(roots) == len(sources)
        self._wanted = None if are_modules else collection.ids
        leaves = [*_leaves(collection, None)]
        self._watch(leaves)
        self._late &= {id(leaf.tensor) for leaf in leaves if id(leaf.tensor) in self._late and leaf.has_gradient()}
        scouted = {id(module): module for root in (roots if are_modules else models) for module in _entrances(root)}
        for key, module in scouted.items():
            if key not in self._hooks or self._hooks[key].handle.id not in hooks.forward_hooks(module):
                self._replace(key, _Hook(module.register_forward_hook(_Scout(self))))
        for key in self._hooks.keys() - scouted.keys() - {id(leaf.tensor) for leaf in leaves}:
            self._hooks.pop(key).handle.remove()

    @hooks.never_compiled
    def take_(self, unscaling: Tensor | None, device: torch.device) -> Tensor | None:
        """The norm since the last call, or None if a hook came too late for a gradient. `attach` comes first."""
        total = torch.zeros(1, dtype=torch.float64, device=device)
        for squares in self._squares.values():
            total += squares.to(device)
            squares.zero_()
        has_missed = bool(self._late)
        self._late.clear()
        norm = total[0].sqrt()
        return None if has_missed else norm if unscaling is None else norm * unscaling.to(device).view(())

    @hooks.never_compiled
    def look_into(self, module: nn.Module) -> None:
        self._watch([*_leaves(Collection([module]), self._wanted)])

    def _is_watched(self, leaf: _Leaf) -> bool:
        hook = self._hooks.get(id(leaf.tensor))
        made_for = hooks.body_of(leaf.tensor), leaf.stretches
        return hook is not None and hook.made_for == made_for and hooks.has_hook(leaf.tensor, hook.handle)

    def _watch(self, leaves: list[_Leaf]) -> None:
        for leaf in leaves:
            if not self._is_watched(leaf):
                key = id(leaf.tensor)
                add = functools.partial(_add, self._squares, self._late, key, leaf.stretches)
                self._replace(
                    key, _Hook(hooks.add_hook(leaf.tensor, add), (hooks.body_of(leaf.tensor), leaf.stretches))
                )
                if leaf.has_gradient():
                    self._late.add(key)

    def _replace(self, key: int, hook: _Hook) -> None:
        if key in self._hooks:
            self._hooks[key].handle.remove()
        self._hooks[key] = hook


class _Scout:
    """In a copy of the model it has no owner, and removes itself."""

    def __init__(self, owner: OwnNorm | None = None) -> None:
        self._owner = None if owner is None else weakref.ref(owner)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def __call__(self, module: nn.Module, inputs: object, output: object) -> None:
        # FSDP2's own hooks break a graph here anyway, and only it makes leaves that nothing else would find in time.
        if torch.compiler.is_compiling() and not isinstance(module, FSDPModule):
            return
        if self._owner is None:
            registered = hooks.forward_hooks(module)
            for key in [key for key, hook in registered.items() if hook is self]:
                del registered[key]
        elif torch.is_grad_enabled() and (owner := self._owner()) is not None:
            owner.look_into(module)


def _entrances(root: nn.Module) -> Iterator[nn.Module]:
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


def _leaves(collection: Collection, wanted: set[int] | None) -> Iterator[_Leaf]:
    params = {id(p): p for p in collection.params if p.requires_grad and (wanted is None or id(p) in wanted)}
    for flat in collection.flats:
        # A frozen original gets a gradient too, as a part of the flat parameter's.
        chosen = [params.pop(id(holder), None) is not None for holder in flat.holders]
        if any(chosen) and flat.flat.requires_grad:
            yield _Leaf(flat.flat, flat.holders, None if all(chosen) else hooks.fsdp1_stretches(flat.flat, chosen))
    for sharded, whole in hooks.fsdp2_leaves(collection.fsdp2_groups):
        if params.pop(id(sharded), None) is not None and whole is not None and whole.requires_grad:
            yield _Leaf(whole, [sharded])
    yield from (_Leaf(p, [p]) for p in params.values() if not isinstance(p, nn.UninitializedParameter))


def _add(
    squares: dict[torch.device, Tensor], late: set[int], key: int, stretches: _Stretches, grad: Tensor | None
) -> None:
    late.discard(key)
    if grad is None:
        return
    with torch.no_grad(), without_autocast():
        values = dense_values(local_tensor(grad.coalesce() if grad.is_sparse else grad))
        device = wide(values.device)
        if device not in squares:
            with lasting_tensors():
                squares[device] = torch.zeros(1, dtype=torch.float64, device=device)
        if stretches is None and values.numel() <= _SMALL and values.device == device and not values.is_complex():
            norm = torch.linalg.vector_norm(values, dtype=torch.float64)
            squares[device].addcmul_(norm, norm)
            return
        parts = [values] if stretches is None else [values[start:end] for start, end in stretches]
        # Triton's launches are planned for lists that come back, and these tensors are new in every pass.
        squares[device].add_(Batch(parts, None if values.is_cpu else True).power(2.0, device))


def _remove(registered: dict[int, _Hook]) -> None:
    for hook in registered.values():
        hook.handle.remove()
