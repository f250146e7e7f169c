"""The traces on a parameter of an optimizer that steps during the backward pass."""

from __future__ import annotations

from torch import Tensor


def has_an_optimizer(param: Tensor) -> bool:
    """Whether `torch.distributed.optim._apply_optimizer_in_backward` has given it one."""
    return bool(getattr(param, "_in_backward_optimizers", None))


def has_a_hook(param: Tensor) -> bool:
    """Whether something is called when its gradient is complete."""
    return bool(param._post_accumulate_grad_hooks)
