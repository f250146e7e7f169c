"""Gradient scalers, the optimizers that work with them, and autograd's count of its passes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.optim import SGD, Adagrad, Adam, Optimizer

from distclip._torch.modes import lasting_tensors

_probes = 0


def loss_scale(scaler: GradScaler) -> Tensor:
    """The scale, created here on a rank that has never called `scale()`."""
    if scaler._scale is None:
        with lasting_tensors():
            scaler._lazy_init_scale_growth_tracker(torch.device(scaler._device))
    return cast(Tensor, scaler._scale)


def takes_float16(scaler: GradScaler) -> bool:
    return isinstance(scaler, ShardedGradScaler)


def overflow_as_shared(scaler: GradScaler, overflow: Tensor) -> Tensor:
    """Send what a sharded scaler's own `unscale_` would. Ranks that hold none of the gradients are in that call."""
    if not isinstance(scaler, ShardedGradScaler):
        return overflow
    flag = overflow.to(torch.float32).view(1)
    torch.distributed.all_reduce(flag, group=scaler.process_group)
    return flag[0] > 0


class Record(NamedTuple):
    stepped: bool
    overflows: Sequence[Tensor]
    is_ours: bool


def records(scaler: GradScaler) -> dict[Hashable, Record]:
    """What has been unscaled since the scaler's last update, by the id of the optimizer."""
    return {
        key: Record(
            state["stage"] is OptState.STEPPED, list(state["found_inf_per_device"].values()), "distclip" in state
        )
        for key, state in scaler._per_optimizer_states.items()
        if state["stage"] is not OptState.READY
    }


def period(scaler: GradScaler) -> object:
    """An object that each update replaces."""
    return scaler._per_optimizer_states


def record(scaler: GradScaler, key: Hashable, overflow: Tensor, stepped: bool) -> None:
    # A copy for each record, in the shape of the scaler's own, because `update` adds them up in place.
    with lasting_tensors():
        flag = overflow.to(loss_scale(scaler).device, torch.float32, copy=True)
    flags = {flag.device: flag.view(1) if isinstance(scaler, ShardedGradScaler) else flag}
    stage = OptState.STEPPED if stepped else OptState.UNSCALED
    scaler._per_optimizer_states[cast(int, key)] = {"stage": stage, "found_inf_per_device": flags, "distclip": True}


def forget(scaler: GradScaler, key: Hashable) -> None:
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
    """Or a scheduler would take a skipped first step for its being called too early."""
    if hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        cast(Any, optimizer)._opt_called = True


def backward_passes() -> int:
    """How many backward passes this process has begun. Autograd numbers them, but tells only from inside one."""
    global _probes
    numbers: list[int] = []
    with torch.inference_mode(False), torch.enable_grad():
        probe = torch.zeros((), device="cpu", requires_grad=True)
        probe.register_hook(lambda _: numbers.append(torch._C._current_graph_task_id()))
        probe.backward(probe.detach())
    _probes += 1
    return numbers[0] - _probes
