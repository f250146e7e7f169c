"""These functions find the plain local tensor behind each gradient, which is what the kernels work on."""

from __future__ import annotations

import torch
from torch import Tensor

from distclip._kernels import overlapping
from distclip._layout import dtensor
from distclip._torch.modes import lasting_tensors, mode_of


def misplaced_parameters(params: list[Tensor]) -> list[Tensor]:
    return [param for param in params if not dtensor.gradient_is_in_place(param)]


def local_tensor(tensor: Tensor) -> Tensor:
    """The part that this rank holds, sharing its memory. A sparse tensor is coalesced in place."""
    if tensor.is_sparse and not tensor.is_coalesced():
        with mode_of(tensor):
            tensor.copy_(tensor.coalesce())
    return dtensor.local(tensor)


def dense_values(tensor: Tensor) -> Tensor:
    """The elements that a local tensor stores."""
    if tensor.layout == torch.strided:
        return tensor
    with mode_of(tensor):
        return tensor.values()


def each_gradient(params: list[Tensor]) -> list[Tensor | None]:
    """Each parameter's local gradient, however it is placed."""
    return [None if param.grad is None else local_tensor(param.grad) for param in params]


def stored_gradients(params: list[Tensor]) -> list[Tensor]:
    """The stored elements of the local gradients that exist."""
    ready = dtensor.ready_gradients(params)
    if ready is not None:
        return [grad for grad in ready if grad is not None]
    return [dense_values(grad) for grad in each_gradient(params) if grad is not None]


def unshare_(params: list[Tensor], stored: list[Tensor]) -> bool:
    """Give gradients that share memory their own, or a write to one would reach the other. Tell whether any did.

    Autograd hands the same memory to two parameters whose views were added.
    """
    shared = overlapping(stored)
    if shared:
        owners = [param for param in params if param.grad is not None]
        with lasting_tensors():
            for index in shared:
                grad = owners[index].grad
                assert grad is not None
                owners[index].grad = grad.clone()
    return bool(shared)
