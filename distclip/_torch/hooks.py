"""Hooks, what autograd tells from inside one, and the tensors at which it hands a gradient to a wrapper."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, _compile, nn
from torch.autograd import Variable
from torch.utils.hooks import RemovableHandle, unserializable_hook

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_compiled(function: _Function) -> _Function:
    """`torch.compiler.disable`, which imports the compiler only at the first call."""
    return cast(_Function, _compile._disable_dynamo(function))


def body_of(tensor: Tensor) -> int:
    """What `Module.to` may swap under a parameter. Its hooks then stay listed, and no longer run."""
    return tensor._cdata


def has_hook(tensor: Tensor, handle: RemovableHandle) -> bool:
    return handle.id in (tensor._backward_hooks or ())


def add_hook(tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    handle: RemovableHandle = tensor.register_hook(unserializable_hook(hook))
    tensor._backward_hooks = tensor._backward_hooks  # This binds them to a body that was swapped in.
    return handle


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def has_post_accumulate_hook(param: Tensor) -> bool:
    return bool(param._post_accumulate_grad_hooks)


def has_optimizer_in_backward(param: Tensor) -> bool:
    """Whether `torch.distributed.optim._apply_optimizer_in_backward` has given it one."""
    return bool(getattr(param, "_in_backward_optimizers", None))


def is_transformed(grad: Tensor | None = None) -> bool:
    """Whether the caller runs under a transform of `torch.func`, or has one of a batch of gradients."""
    return torch._C._are_functorch_transforms_active() or (
        grad is not None and torch._C._functorch.is_legacy_batchedtensor(grad)
    )


def current_leaf() -> Tensor | None:
    """From a leaf's hook, that leaf."""
    return getattr(torch._C._current_autograd_node(), "variable", None)


def will_accumulate() -> bool:
    """From a leaf's hook, whether the gradient goes into `.grad`. Under `torch.autograd.grad` it does not."""
    node = torch._C._current_autograd_node()
    try:
        return node is None or bool(cast(Any, torch._C)._will_engine_execute_node(node))
    except RuntimeError:  # This is how autograd answers for a leaf whose gradient it returns.
        return False


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the user's whole `backward()` ends. After an exception, autograd just drops the callback."""

    def after_this_pass() -> None:
        # Reentrant checkpointing runs a pass inside a node of the user's pass, and that node is still current here.
        outer = torch._C._current_autograd_node()
        if outer is None:
            callback()
            return

        def after_the_node(*_: object) -> None:
            handle.remove()
            after_backward(callback)

        handle = outer.register_hook(after_the_node)

    Variable._execution_engine.queue_callback(after_this_pass)


def accumulated_gradient(param: Tensor) -> Tensor | None:
    """What a running pass will add to. FSDP1 has moved that out of a flat parameter's `.grad`."""
    return cast(Tensor | None, getattr(param, "_saved_grad_shard", param.grad))


def stored_values(tensor: Tensor) -> Tensor:
    """A view of the elements that a tensor stores. A sparse one need not be coalesced."""
    return tensor if tensor.layout == torch.strided else tensor._values() if tensor.is_sparse else tensor.values()


def memory_of(tensor: Tensor) -> object:
    """An object that all views of the tensor's memory share."""
    return tensor.untyped_storage() if torch._C._has_storage(tensor) else tensor
