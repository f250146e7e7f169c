"""This file reaches autograd's entry point, graph and hooks, and keeps the compiler away from them."""

from __future__ import annotations

import functools
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, _compile

_Function = TypeVar("_Function", bound=Callable[..., Any])
IN_BACKWARD_MARK = "_in_backward_optimizers"


def never_compiled(function: _Function) -> _Function:
    """`torch.compiler.disable`, which imports the compiler only at the first call."""
    return cast(_Function, _compile._disable_dynamo(function))


def skip_frame(function: Callable[..., Any], and_all_below: bool = False) -> None:
    """Have a compiled caller run this function's code as it is. Unlike `never_compiled`, it costs a call nothing."""
    frames = cast(Any, torch._C._dynamo.eval_frame)
    below = frames._FrameAction.SKIP if and_all_below else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, below))
    vars(function)["_torchdynamo_disable"] = True


def around_backward(around: Callable[[Callable[[], Any], Sequence[object], bool], Any]) -> Callable[[], None]:
    """Send each `backward()` and `autograd.grad` through `around(run, outputs, accumulates)`. Returns the undoing."""
    autograd = cast(Any, torch.autograd)
    original = autograd._engine_run_backward
    is_on = True

    def run_backward(outputs: Sequence[object], *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, outputs, *args, **kwargs)
        if not is_on or torch._guards.TracingContext.try_get() is not None or is_transformed():
            return run()
        return around(run, outputs, kwargs.get("accumulate_grad", False))

    def undo() -> None:
        nonlocal is_on
        is_on = False  # Other code may have wrapped our wrapper, which then stays.
        if autograd._engine_run_backward is run_backward:
            autograd._engine_run_backward = original

    skip_frame(run_backward)
    autograd._engine_run_backward = run_backward
    return undo


def after_the_pass(callback: Callable[[], None]) -> Callable[[], object]:
    """From a hook: call this once the running pass has ended, and the wrappers have finished their reductions.

    Returns:
        A function that gives `None` once the pass is over, also if it has raised.
    """
    if not is_in_backward() or has_compiled_autograd():
        return lambda: None
    engine = torch.autograd.Variable._execution_engine

    def go_last() -> None:
        engine.queue_callback(callback)

    engine.queue_callback(go_last)
    return weakref.ref(go_last)


def has_compiled_autograd() -> bool:
    """Whether the compiler runs backward passes. It traces their hooks, and has no engine callbacks."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and (module.compiled_autograd_enabled or module.in_compiled_autograd_region)


def first_nodes(outputs: Sequence[object]) -> list[Any]:
    """The nodes at which a pass from these tensors, or gradient edges, begins."""
    nodes = [output.grad_fn if isinstance(output, Tensor) else getattr(output, "node", None) for output in outputs]
    return [node for node in nodes if node is not None]


def nodes_behind(outputs: Sequence[object]) -> list[Any]:
    """All nodes of the graph that has computed these tensors."""
    nodes = first_nodes(outputs)
    seen = set(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes


def in_running_order(nodes: list[Any]) -> list[Any]:
    """The engine runs the newest node first. Those that accumulate are left out: each runs as soon as it can."""
    return sorted([node for node in nodes if leaf_of(node) is None], key=lambda node: -node._sequence_nr())


def leaf_of(node: Any) -> Tensor | None:
    """The tensor whose gradient this node accumulates, if it is such a node."""
    return node.variable if type(node) is cast(Any, torch._C)._functions.AccumulateGrad else None


def may_run_a_pass(node: Any) -> bool:
    """Whether it is written in Python. Reentrant checkpointing is, and its graph does not show the leaves inside."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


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


def after_accumulation(params: list[Tensor], hook: Callable[[Tensor], None]) -> Callable[[], None]:
    """Add a post-accumulate hook to each, which also works after `Module.to` has swapped it. Returns the undoing."""
    key = object()
    hook_dicts: list[Any] = []
    with cast(Any, torch._C).DisableTorchFunctionSubclass():
        for param in params:
            existing = param._post_accumulate_grad_hooks
            hook_dicts.append(OrderedDict() if existing is None else existing)
            hook_dicts[-1][key] = hook
            param._post_accumulate_grad_hooks = hook_dicts[-1]

    def undo() -> None:
        for hooked in hook_dicts:
            del hooked[key]

    return undo


def is_accumulating_into(param: Tensor) -> bool:
    """From a post-accumulate hook: whether autograd itself has called it, and not a wrapper."""
    return leaf_of(cast(Any, torch._C)._current_autograd_node()) is param


def after_own_pre_hooks(optimizer: Any, hook: Callable[..., Any]) -> bool:
    """Make this the last of an optimizer's own step pre-hooks, if it has any. They run after the global ones."""
    hooks = optimizer._optimizer_step_pre_hooks
    if hooks:
        hooks["distclip"] = hook
        hooks.move_to_end("distclip")
    return bool(hooks)


def has_post_accumulate_hook(param: Tensor) -> bool:
    return bool(param._post_accumulate_grad_hooks)


def has_optimizer_in_backward(param: Tensor) -> bool:
    """Whether `torch.distributed.optim._apply_optimizer_in_backward` has given it one."""
    return bool(getattr(param, IN_BACKWARD_MARK, None))


def is_transformed() -> bool:
    """Whether the caller runs under a transform of `torch.func`."""
    return torch._C._are_functorch_transforms_active()


def is_batched(grad: Tensor) -> bool:
    """Whether this is one of a batch of gradients, or of those that a transform of `torch.func` makes."""
    return torch._C._functorch.is_legacy_batchedtensor(grad) or torch._C._are_functorch_transforms_active()


def is_in_backward() -> bool:
    return graph_task() != -1


graph_task: Callable[[], int] = torch._C._current_graph_task_id  # Numbers the engine's run that a hook serves.


def stored_values(tensor: Tensor) -> Tensor:
    """A view of the elements that a tensor stores. A sparse one need not be coalesced."""
    return tensor if tensor.layout == torch.strided else tensor._values() if tensor.is_sparse else tensor.values()


def may_share_memory(tensor: Tensor) -> bool:
    """With any other tensor. The storage's own Python object counts as a user, and a sparse tensor shows none."""
    if type(tensor) is not Tensor or not torch._C._has_storage(tensor):
        return True
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2


def memory_of(tensor: Tensor) -> object:
    """An object that all views of the tensor's memory share."""
    return tensor.untyped_storage() if torch._C._has_storage(tensor) else tensor
