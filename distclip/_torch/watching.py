"""What `distclip run` replaces or reads in torch, to see a script's passes, clipping calls and scalers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, _compile
from torch.amp.grad_scaler import GradScaler, OptState
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor._ops._math_ops import _NormPartial


def around_backward_passes(before: Callable[[], None], after: Callable[[], None]) -> None:
    """Have these called around each `backward()` and `autograd.grad`, but not around a pass inside another."""
    original = cast(Any, torch.autograd)._engine_run_backward

    @functools.wraps(original)
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        if torch._C._current_graph_task_id() != -1 or torch._guards.TracingContext.try_get() is not None:
            return original(*args, **kwargs)
        before()
        result = original(*args, **kwargs)
        after()
        return result

    # The compiler must skip this frame, as it does torch's own, and still see those inside it.
    cast(Any, torch.autograd)._engine_run_backward = _compile._disable_dynamo(run_backward, recursive=False)


def current_scale(scaler: GradScaler) -> Tensor | None:
    return scaler._scale if scaler.is_enabled() else None


def has_unscaled(scaler: GradScaler, optimizer: object) -> bool:
    """Since the scaler's last update."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"] is not OptState.READY


def ranks_of_partial_norm(norm: DTensor) -> tuple[int, ...] | None:
    """The ranks whose local values are the norms of this norm's parts. None: they are something else."""
    mesh, coordinate = norm.device_mesh, norm.device_mesh.get_coordinate()
    partial = [each for each in norm.placements if isinstance(each, Partial)]
    if coordinate is None or not all(isinstance(each, _NormPartial) or each.reduce_op == "max" for each in partial):
        return None
    index = tuple(
        slice(None) if each.is_partial() else at for each, at in zip(norm.placements, coordinate, strict=True)
    )
    return tuple(sorted(mesh.mesh[index].flatten().tolist())) if partial else ()
