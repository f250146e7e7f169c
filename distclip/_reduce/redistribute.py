"""Bring gradients and bare tensors that are placed unlike their parameters into a form that can be measured."""

from __future__ import annotations

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from distclip._layout import dtensor
from distclip._layout.sources import unordered
from distclip._torch.modes import lasting_tensors


def put_in_place_(misplaced: list[Tensor]) -> None:
    """Redistribute the gradients of these parameters, in `.grad`."""
    for param in misplaced:
        check_gradient(param)
    with lasting_tensors():
        for param in misplaced:
            assert isinstance(param.grad, DTensor)
            if isinstance(param, DTensor):
                param.grad = _redistribute(param.grad, list(param.placements))
            else:
                param.grad = _redistribute(param.grad, [Replicate()] * param.grad.device_mesh.ndim).to_local()


def without_partials(tensors: list[Tensor], in_order: bool) -> list[Tensor]:
    """Sum up bare tensors that are `Partial`, into copies."""
    for tensor in tensors:
        _check_placements(tensor)
    if not in_order and sum(map(_is_partial, tensors)) > 1:
        raise unordered("tensors", "its Partial tensors must be summed in one order")
    return [_summed(tensor) if isinstance(tensor, DTensor) and _is_partial(tensor) else tensor for tensor in tensors]


def _summed(tensor: DTensor) -> DTensor:
    return _redistribute(tensor, [Replicate() if each.is_partial() else each for each in tensor.placements])


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _is_partial(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and any(placement.is_partial() for placement in tensor.placements)


def _redistribute(tensor: DTensor, placements: list[Placement]) -> DTensor:
    mesh = tensor.device_mesh
    for dim, placement in enumerate(tensor.placements):
        if placement == Partial("avg"):  # Gloo has no average in older releases.
            summed = [*tensor.placements[:dim], Partial(), *tensor.placements[dim + 1 :]]
            addend = dtensor.local(tensor) / mesh.size(dim)
            tensor = DTensor.from_local(addend, mesh, summed, shape=tensor.shape, stride=tensor.stride())
    return tensor.redistribute(mesh, placements)


def check_gradient(param: Tensor) -> None:
    grad = param.grad
    if not isinstance(grad, DTensor) or (isinstance(param, DTensor) and grad.device_mesh != param.device_mesh):
        raise ValueError(
            f"The gradient of a DTensor parameter of shape {tuple(param.shape)} is not on that parameter's mesh; "
            "make it a DTensor on the same mesh."
        )
    _check_placements(grad)


def _check_placements(tensor: Tensor) -> None:
    if isinstance(tensor, DTensor):
        for placement in tensor.placements:
            if not isinstance(placement, (Replicate, Partial)) and dtensor.shard_of(placement) is None:
                raise dtensor.unknown_placement("gradient", placement)
