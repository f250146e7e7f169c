"""Bring gradients into their parameters' form, and hand out the plain tensors that kernels work on."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from distclip import _compat
from distclip._kernels.views import joined_neighbours
from distclip._layout.groups import Sharding, unknown_placement
from distclip._layout.layout import Layout


class Gradients(NamedTuple):
    """The local gradients that exist on this rank.

    A sparse one appears as its values, and sharded ones that lie side by side in memory may appear as one.
    """

    counted: dict[Sharding, list[Tensor]]
    duplicates: list[Tensor]

    def all(self) -> list[Tensor]:
        return [grad for grads in (*self.counted.values(), self.duplicates) for grad in grads]


def settle(layout: Layout) -> Gradients:
    """Redistribute each gradient that is placed unlike its parameter, and coalesce the sparse ones."""
    counted, duplicates = layout.buckets, []
    if layout.duplicates:
        duplicates = [param for param in layout.params if id(param) in layout.duplicates]
        counted = {key: [p for p in params if id(p) not in layout.duplicates] for key, params in counted.items()}
    lists = [*counted.values(), duplicates]
    ready = [_compat.ready_gradients(params) for params in lists]
    if any(grads is None for grads in ready):
        _put_in_place(misplaced_parameters(layout.params))
    settled = [local_gradients(params) if grads is None else grads for params, grads in zip(lists, ready, strict=True)]
    if not layout.is_plain:  # torch's bits depend on where each tensor ends.
        settled = [joined_neighbours(grads) for grads in settled]
    return Gradients(dict(zip(counted, settled[:-1], strict=True)), settled[-1])


def _put_in_place(misplaced: list[Tensor]) -> None:
    for param in misplaced:
        _check_gradient(param)
    for param in misplaced:
        assert isinstance(param.grad, DTensor)
        if isinstance(param, DTensor):
            param.grad = redistribute(param.grad, list(param.placements))
        else:
            param.grad = redistribute(param.grad, [Replicate()] * param.grad.device_mesh.ndim).to_local()


def misplaced_parameters(params: list[Tensor]) -> list[Tensor]:
    return [param for param in params if not _compat.gradient_is_in_place(param)]


def existing_gradients(params: list[Tensor]) -> list[Tensor]:
    return [grad for grad in [param.grad for param in params] if grad is not None]


def local_gradients(params: list[Tensor]) -> list[Tensor]:
    ready = _compat.ready_gradients(params)
    return local_values(existing_gradients(params)) if ready is None else ready


def local_values(tensors: list[Tensor]) -> list[Tensor]:
    """The dense local tensor behind each tensor, sharing its memory. Sparse tensors are coalesced in place."""
    if _compat.all_ordinary(tensors) and _compat.all_dense(tensors):
        return tensors
    return [_sparse_values(tensor) if _compat.is_sparse(tensor) else _compat.local(tensor) for tensor in tensors]


def _sparse_values(tensor: Tensor) -> Tensor:
    if tensor.is_sparse and not tensor.is_coalesced():
        tensor.copy_(tensor.coalesce())
    return tensor.values()


def without_partials(tensors: list[Tensor]) -> list[Tensor]:
    """Sum up bare tensors that are `Partial`, into copies."""
    for tensor in tensors:
        _check_placements(tensor)
    return [
        redistribute(tensor, [Replicate() if placement.is_partial() else placement for placement in tensor.placements])
        if isinstance(tensor, DTensor) and any(placement.is_partial() for placement in tensor.placements)
        else tensor
        for tensor in tensors
    ]


def redistribute(tensor: DTensor, placements: list[Placement]) -> DTensor:
    mesh = tensor.device_mesh
    for dim, placement in enumerate(tensor.placements):
        if placement == Partial("avg"):  # Gloo has no average in older releases.
            summed = [*tensor.placements[:dim], Partial(), *tensor.placements[dim + 1 :]]
            addend = _compat.local(tensor) / mesh.size(dim)
            tensor = DTensor.from_local(addend, mesh, summed, shape=tensor.shape, stride=tensor.stride())
    return tensor.redistribute(mesh, placements)


def _check_gradient(param: Tensor) -> None:
    grad = param.grad
    if not isinstance(grad, DTensor) or (isinstance(param, DTensor) and grad.device_mesh != param.device_mesh):
        raise ValueError(
            f"The gradient of a DTensor parameter of shape {tuple(param.shape)} is not on that parameter's mesh; "
            "make it a DTensor on the same mesh."
        )
    _check_placements(grad)


def _check_placements(tensor: Tensor) -> None:
    for placement in tensor.placements if isinstance(tensor, DTensor) else ():
        if not isinstance(placement, (Replicate, Partial)) and _compat.shard_of(placement) is None:
            raise unknown_placement("gradient", placement)
