"""The norm that torch's functions return for DTensors, which each rank still holds a part of."""

from __future__ import annotations

from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor._ops._math_ops import _NormPartial


def ranks_of_partial_norm(norm: DTensor) -> tuple[int, ...] | None:
    """The ranks whose local values are the norms of this norm's parts. None: they are something else."""
    mesh = norm.device_mesh
    coordinate = norm.device_mesh.get_coordinate()
    partial = [each for each in norm.placements if isinstance(each, Partial)]
    if coordinate is None or not all(isinstance(each, _NormPartial) or each.reduce_op == "max" for each in partial):
        return None
    index = tuple(
        slice(None) if each.is_partial() else at for each, at in zip(norm.placements, coordinate, strict=True)
    )
    return tuple(sorted(mesh.mesh[index].flatten().tolist())) if partial else ()
