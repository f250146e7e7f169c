"""Tell gradients from later ones in the same place, without keeping them alive."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from distclip._layout import dtensor
from distclip._layout.adapters.adapter import Leaf
from distclip._passes.hooks import HookedLeaf, LeafHooks
from distclip._torch.hooks import memory_of


class GradientId(NamedTuple):
    """Which tensor a gradient was at some time, and how often it had been written."""

    tensor: weakref.ref[Tensor]
    memory: weakref.ref[object]  # FSDP1 makes new views of a gradient's memory in each forward pass.
    version: int

    @classmethod
    def of(cls, grad: Tensor) -> GradientId:
        local = dtensor.local(grad)
        return cls(weakref.ref(local), weakref.ref(memory_of(local)), dtensor.version(grad))

    def is_same(self, grad: Tensor | None) -> bool:
        """Whether it is still that gradient, though it may have been changed in place."""
        if grad is None:
            return False
        local = dtensor.local(grad)
        return self.tensor() is local or self.memory() is memory_of(local)

    def is_unchanged(self, grad: Tensor | None) -> bool:
        return grad is not None and self.is_same(grad) and self.version == dtensor.version(grad)


class GradientSnapshot:
    """Some parameters' gradients as they are now. With their `leaves`, it also notices a backward pass."""

    def __init__(self, params: Iterable[Tensor], leaves: Iterable[Leaf] = ()) -> None:
        self._ids = [(param, GradientId.of(param.grad)) for param in params if param.grad is not None]
        self._has_seen_a_pass = False
        self._hooks = LeafHooks(self._on_gradient) if leaves else None
        if self._hooks is not None:
            self._hooks.add(leaves)

    def is_outdated(self) -> bool:
        """Whether there are new gradients by now. Changing them in place does not make them new."""
        is_gone = bool(self._ids) and not any(known.is_same(param.grad) for param, known in self._ids)
        return self._has_seen_a_pass or is_gone

    def is_unchanged(self) -> bool:
        return not self._has_seen_a_pass and all(known.is_unchanged(param.grad) for param, known in self._ids)

    def _on_gradient(self, leaf: HookedLeaf, grad: Tensor, accumulates: bool) -> None:
        self._has_seen_a_pass |= accumulates
