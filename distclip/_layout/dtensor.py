"""This file reads DTensors: their placements, their local parts and their gradients."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter, is_
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor.placement_types import _StridedShard

from distclip._layout.sharding import PLAIN, Cut, Sharding, mesh_facts
from distclip._torch.modes import compile_time_constant

HIDDEN_SPEC = "_st_info"
_ORDINARY = frozenset([Tensor, nn.Parameter, type(None)])
_SPEC = attrgetter("_spec")
_LOCAL = attrgetter("_local_tensor")


def shard_of(placement: Placement) -> tuple[int, int] | None:
    """The dimension that a placement cuts and the number of stripes it cuts it in, if it is a known shard."""
    if isinstance(placement, _StridedShard):
        return placement.dim, int(placement.split_factor)
    return (placement.dim, 1) if type(placement) is Shard else None


@compile_time_constant
def sharding_of(mesh: DeviceMesh, placements: tuple[Placement, ...]) -> Sharding:
    facts = mesh_facts(mesh)
    if placements not in facts.shardings:
        cuts = []
        copies = []
        for axis, placement in zip(facts.axes, placements, strict=True):
            shard = shard_of(placement)
            if shard is None and not isinstance(placement, Replicate):
                raise unknown_placement("parameter", placement)
            if axis.size > 1 and shard:
                cuts.append(Cut(axis, *shard))
            elif axis.size > 1:
                copies.append(axis)
        facts.shardings[placements] = Sharding(tuple(cuts), tuple(copies), home=facts.home)
    return facts.shardings[placements]


def unknown_placement(holder: str, placement: Placement) -> ValueError:
    return ValueError(
        f"distclip cannot clip a {holder} with the placement {type(placement).__name__} ({placement!r}); "
        "redistribute it to Shard or Replicate."
    )


def local(tensor: Tensor) -> Tensor:
    """The part of a tensor that this rank holds, sharing its memory."""
    if not isinstance(tensor, DTensor):
        return tensor
    part = tensor._local_tensor
    return part.wait() if type(part) is AsyncCollectiveTensor else part


def version(tensor: Tensor) -> int:
    """A count of the writes to a tensor. A DTensor and its local part each count their own."""
    if tensor.is_inference():
        return 0
    return tensor._version + local(tensor)._version if isinstance(tensor, DTensor) else tensor._version


def ready_gradients(params: list[Tensor]) -> list[Tensor | None] | None:
    """Each parameter's local gradient, if all are dense and placed like their parameters, as they nearly always are.

    On small tensors this is much of a call's cost, so it calls no Python function for each tensor.
    """
    if torch.compiler.is_compiling():
        return None
    kinds = set(map(type, params))
    if not kinds <= _ORDINARY | {DTensor}:
        return None
    with quick_attributes():
        grads: list[Any] = [param.grad for param in params]
        # FSDP2 gives a gradient its parameter's own spec, which spares the comparison.
        are_dtensors = kinds == {DTensor} and set(map(type, grads)) == {DTensor}
        if are_dtensors and all(map(is_, map(_SPEC, params), map(_SPEC, grads))):
            grads = list(map(_LOCAL, grads))
        elif DTensor in kinds:
            for index, (param, grad) in enumerate(zip(cast(list[Any], params), grads, strict=True)):
                if type(param) is not DTensor or grad is None:
                    continue
                if type(grad) is not DTensor:
                    return None
                ours = grad._spec
                theirs = param._spec
                if ours is not theirs and (ours.mesh is not theirs.mesh or ours.placements != theirs.placements):
                    return None
                grads[index] = grad._local_tensor
    if not _ORDINARY.issuperset(map(type, grads)):
        return None
    is_dense = kinds == {DTensor} or {grad.layout for grad in grads if grad is not None} <= {torch.strided}
    return grads if is_dense else None


def dtypes(tensors: list[Tensor]) -> set[torch.dtype]:
    with quick_attributes():
        return {tensor.dtype for tensor in tensors}


def quick_attributes() -> AbstractContextManager[Any]:
    """A DTensor has no `__torch_function__`, and looking for one triples the cost of reading an attribute."""
    return nullcontext() if torch.compiler.is_compiling() else cast(Any, torch._C.DisableTorchFunctionSubclass())


def kinds_of_placement(tensors: list[Tensor]) -> list[int]:
    """A key for each tensor. Equal keys mean the same mesh and placements, and torch lets many tensors share a spec."""
    if torch.compiler.is_compiling():
        return list(range(len(tensors)))
    try:
        return list(map(id, map(_SPEC, tensors)))
    except AttributeError:
        return [id(tensor._spec) if isinstance(tensor, DTensor) else 0 for tensor in tensors]


def gradient_is_in_place(param: Tensor) -> bool:
    """Whether the gradient, if there is one, has its parameter's mesh and placements."""
    grad = param.grad
    if not isinstance(grad, DTensor):
        return grad is None or not isinstance(param, DTensor)
    return isinstance(param, DTensor) and grad.placements == param.placements and grad.device_mesh == param.device_mesh


def is_elsewhere(tensor: Tensor) -> bool:
    """Whether this is a DTensor on a mesh that leaves this rank out."""
    return isinstance(tensor, DTensor) and tensor.device_mesh.get_coordinate() is None


def hidden_spec(param: Tensor) -> DTensorSpec | None:
    """The spec of the DTensor that a wrapper has turned into this plain parameter, if there was one."""
    return getattr(param, HIDDEN_SPEC, None)


def shown_sharding(param: Tensor) -> Sharding:
    """How a tensor is split, by its own placements."""
    if isinstance(param, DTensor):
        return sharding_of(param.device_mesh, param.placements)
    spec = hidden_spec(param)
    return PLAIN if spec is None else sharding_of(spec.mesh, spec.placements)


def ranks_of_partial_norm(norm: DTensor) -> tuple[int, ...] | None:
    """torch returns a norm of DTensors in parts. These are the ranks that hold them, or None if it is no such norm."""
    from torch.distributed.tensor._ops._math_ops import _NormPartial  # Only `distclip run` depends on this name.

    mesh = norm.device_mesh
    coordinate = mesh.get_coordinate()
    partial = [each for each in norm.placements if isinstance(each, Partial)]
    if coordinate is None or not all(isinstance(each, _NormPartial) or each.reduce_op == "max" for each in partial):
        return None
    index = [slice(None) if each.is_partial() else at for each, at in zip(norm.placements, coordinate, strict=True)]
    return tuple(sorted(mesh.mesh[tuple(index)].flatten().tolist())) if partial else ()
