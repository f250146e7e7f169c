"""Autograd's entry and its hooks, and keeping the compiler away from them."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, _compile

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_compiled(function: _Function) -> _Function:
    """`torch.compiler.disable`, which imports the compiler only at the first call."""
    return cast(_Function, _compile._disable_dynamo(function))


def skip_frame(function: Callable[..., Any], and_all_below: bool = False) -> None:
    """Have a compiled caller run this function's code as it is. Unlike `never_compiled`, it costs a call nothing."""
    frames = cast(Any, torch._C._dynamo.eval_frame)
    below = frames._FrameAction.SKIP if and_all_below else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, below))
    vars(function)["_torchdynamo_disable"] = True


def around_backward(around: Callable[[Callable[[], Any], Sequence[object], bool], Any]) -> None:
    """Send each `backward()` and `autograd.grad` through `around(run, outputs, accumulates)`."""
    original = cast(Any, torch.autograd)._engine_run_backward

    def run_backward(outputs: Sequence[object], *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, outputs, *args, **kwargs)
        if torch._guards.TracingContext.try_get() is not None or is_transformed():
            return run()
        return around(run, outputs, kwargs.get("accumulate_grad", False))

    skip_frame(run_backward)
    cast(Any, torch.autograd)._engine_run_backward = run_backward


def hook_dicts(tensors: list[Tensor]) -> list[dict[Any, Any] | None]:
    return [tensor._backward_hooks for tensor in tensors]


def bodies(tensors: list[Tensor]) -> list[int]:
    """What `Module.to` may swap under a parameter. Its hooks then stay listed, and no longer run."""
    return [tensor._cdata for tensor in tensors]


def working_hooks(tensor: Tensor) -> dict[Any, Any]:
    """A leaf's hooks, bound to the body that it has now."""
    existing = tensor._backward_hooks
    tensor._backward_hooks = OrderedDict() if existing is None else existing
    return cast(dict[Any, Any], tensor._backward_hooks)


def has_post_accumulate_hook(param: Tensor) -> bool:
    return bool(param._post_accumulate_grad_hooks)


def has_optimizer_in_backward(param: Tensor) -> bool:
    """Whether `torch.distributed.optim._apply_optimizer_in_backward` has given it one."""
    return bool(getattr(param, "_in_backward_optimizers", None))


def is_transformed() -> bool:
    """Whether the caller runs under a transform of `torch.func`."""
    return torch._C._are_functorch_transforms_active()


def is_batched(grad: Tensor) -> bool:
    """Whether this is one of a batch of gradients, or of those that a transform of `torch.func` makes."""
    return torch._C._functorch.is_legacy_batchedtensor(grad) or torch._C._are_functorch_transforms_active()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def stored_values(tensor: Tensor) -> Tensor:
    """A view of the elements that a tensor stores. A sparse one need not be coalesced."""
    return tensor if tensor.layout == torch.strided else tensor._values() if tensor.is_sparse else tensor.values()


def memory_of(tensor: Tensor) -> object:
    """An object that all views of the tensor's memory share."""
    return tensor.untyped_storage() if torch._C._has_storage(tensor) else tensor
