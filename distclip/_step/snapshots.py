"""Tell a gradient from a later one in the same place, without keeping it alive."""

from __future__ import annotations

import functools
import math
import weakref
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from distclip._kernels import Units, float64_device
from distclip._layout import dtensor
from distclip._torch.hooks import memory_of, stored_values
from distclip._torch.modes import lasting_tensors


class GradientId(NamedTuple):
    """Which memory a gradient had at some time, and how often it had been written."""

    memory: weakref.ref[object]  # not the tensor, since FSDP1 makes new views in each forward pass
    version: int

    def is_same(self, grad: Tensor | None) -> bool:
        """Whether it is still that gradient, though it may have been changed in place."""
        return grad is not None and self.memory() is memory_of(dtensor.local(grad))

    def is_unchanged(self, grad: Tensor | None) -> bool:
        return grad is not None and self.is_same(grad) and self.version == dtensor.version(grad)


def gradient_id(grad: Tensor) -> GradientId:
    return GradientId(weakref.ref(memory_of(dtensor.local(grad))), dtensor.version(grad))


def are_equal(one: GradientId | None, other: GradientId | None) -> bool:
    """`==` on weak references would compare the objects that they refer to."""
    if one is None or other is None:
        return one is other
    return one.memory is other.memory and one.version == other.version


def gradients_of(params: list[Tensor]) -> list[Tensor | None]:
    with dtensor.quick_attributes():
        return [param.grad for param in params]


def with_gradients(params: list[Tensor]) -> list[Tensor]:
    with dtensor.quick_attributes():
        return [param for param in params if param.grad is not None]


def gradient_ids(grads: list[Any]) -> list[GradientId | None]:
    """It runs several times in a step, so plain dense gradients take no Python call each."""
    present = [grad for grad in grads if grad is not None]
    if set(map(type, present)) == {Tensor}:
        with suppress(RuntimeError, NotImplementedError):  # One is sparse, or was made under inference_mode.
            memories = map(weakref.ref, map(Tensor.untyped_storage, present))
            ids = map(_new_id, zip(memories, map(_VERSION, present), strict=True))
            return [*ids] if len(present) == len(grads) else [None if grad is None else next(ids) for grad in grads]
    return [None if grad is None else gradient_id(grad) for grad in grads]


def peaks(params: list[Tensor]) -> Tensor:
    """The largest absolute element of each one's local gradient, which must exist."""
    grads = gradients_of(params)
    parts: list[Tensor | None] = [stored_values(dtensor.local(grad)).detach() for grad in grads if grad is not None]
    assert parts[0] is not None
    with lasting_tensors():
        return Units(parts).sums_of_powers(math.inf, float64_device(parts[0].device))


def any_nonzero(params: list[Tensor]) -> bool:
    """This waits for the device, unless there are no gradients."""
    present = with_gradients(params)
    return bool(present) and bool((peaks(present) != 0).any())


_VERSION = attrgetter("_version")
_new_id = functools.partial(tuple.__new__, GradientId)
