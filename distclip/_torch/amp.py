"""This file reads and writes the private state of gradient scalers, and of the optimizers that work with them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.distributed import ProcessGroup
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.optim import SGD, Adagrad, Adam, Optimizer

from distclip._torch.modes import lasting_tensors


def loss_scale(scaler: GradScaler) -> Tensor:
    """The scale, created here on a rank that has never called `scale()`."""
    if scaler._scale is None:
        with lasting_tensors():
            scaler._lazy_init_scale_growth_tracker(torch.device(scaler._device))
    return cast(Tensor, scaler._scale)


def takes_float16(scaler: GradScaler) -> bool:
    return isinstance(scaler, ShardedGradScaler)


def has_scaled_a_loss(scaler: GradScaler) -> bool:
    """Ask before the first call of `loss_scale`, which creates the scale that this looks for."""
    return scaler._scale is not None


def own_group(scaler: GradScaler) -> list[ProcessGroup | None]:
    """The group in which the scaler's own `unscale_` agrees on an overflow, if it has one. `None` is all ranks."""
    return [scaler.process_group] if isinstance(scaler, ShardedGradScaler) else []


class OptimizerStatus(NamedTuple):
    """What a scaler has noted of an optimizer that was unscaled since the last update."""

    stepped: bool
    overflows: Sequence[Tensor]
    is_ours: bool
    token: object  # a new object for each unscaling


def statuses(scaler: GradScaler) -> dict[Hashable, OptimizerStatus]:
    """The status of each optimizer that is unscaled or stepped, by the optimizer's id."""
    return {
        key: OptimizerStatus(
            stepped=state["stage"] is OptState.STEPPED,
            overflows=list(state["found_inf_per_device"].values()),
            is_ours="distclip" in state,
            token=state["found_inf_per_device"],
        )
        for key, state in scaler._per_optimizer_states.items()
        if state["stage"] is not OptState.READY
    }


def set_status(scaler: GradScaler, key: Hashable, overflow: Tensor, *, stepped: bool, for_step: bool = False) -> None:
    """Note the optimizer as unscaled. With `for_step`, the scaler's `step` is the next to read the flag."""
    with lasting_tensors():  # Each gets a copy, because `update` adds the flags up in place.
        flag = overflow.to(loss_scale(scaler).device, torch.float32, copy=True)
    # A sharded scaler adds ours to its own vectors of one element, but a fused optimizer takes only a scalar.
    flags = {flag.device: flag.view(1) if isinstance(scaler, ShardedGradScaler) and not for_step else flag}
    stage = OptState.STEPPED if stepped else OptState.UNSCALED
    scaler._per_optimizer_states[cast(int, key)] = {"stage": stage, "found_inf_per_device": flags, "distclip": True}


def clear_status(scaler: GradScaler, key: Hashable) -> None:
    scaler._per_optimizer_states.pop(cast(int, key), None)


def takes_overflow_flag(optimizer: Optimizer, even_a_subclass: bool) -> bool:
    """Whether the optimizer's kernel skips a step by itself when `optimizer.found_inf` is set.

    A wrapper may show the attributes of the optimizer inside it, but the flag would never get there. A subclass's own
    `step` may write more than the kernel does.
    """
    is_its_step = even_a_subclass or type(optimizer).step.__module__.startswith("torch.")
    takes_it = (
        isinstance(optimizer, (Adam, SGD, Adagrad))
        and is_its_step
        and vars(optimizer).get("_step_supports_amp_scaling", False)
    )
    return takes_it and all(group.get("fused") for group in optimizer.param_groups)


def tell_schedulers_of_a_step(optimizer: Optimizer) -> None:
    """Without this, a scheduler warns after a skipped first step that it was called before the optimizer."""
    if hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        cast(Any, optimizer)._opt_called = True


def has_step_hooks(optimizer: Optimizer) -> bool:
    """A wrapper that never ran `Optimizer.__init__` has none, or shows those of the optimizer inside it."""
    return "_optimizer_step_pre_hooks" in vars(optimizer) and "_optimizer_step_post_hooks" in vars(optimizer)


def scaler_classes(base: type[GradScaler] = GradScaler) -> list[type[GradScaler]]:
    """`GradScaler`, and all its subclasses that exist by now."""
    below = [kind for subclass in base.__subclasses__() for kind in scaler_classes(subclass)]
    return [*dict.fromkeys([base, *below])]
