"""Hooks, and the tensors at which autograd hands a gradient to a wrapper."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, TypeVar, cast

from torch import Tensor, _compile, nn
from torch.utils.hooks import RemovableHandle

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_compiled(function: _Function) -> _Function:
    """`torch.compiler.disable`, which imports the compiler only at the first call."""
    return cast(_Function, _compile._disable_dynamo(function))


def body_of(tensor: Tensor) -> int:
    """What `Module.to` may swap under a parameter. Its hooks then stay listed, and no longer run."""
    return tensor._cdata


def has_hook(tensor: Tensor, handle: RemovableHandle) -> bool:
    return handle.id in (tensor._backward_hooks or ())


def add_hook(tensor: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    handle: RemovableHandle = tensor.register_hook(hook)
    tensor._backward_hooks = tensor._backward_hooks  # This binds them to a body that was swapped in.
    return handle


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def fsdp2_leaves(groups: list[Any]) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Each sharded parameter, with the whole one that FSDP2 makes in the first forward pass and then keeps."""
    for group in groups:
        for param in group.fsdp_params:
            yield param.sharded_param, getattr(param, "_unsharded_param", None)


def fsdp1_stretches(flat: Any, chosen: list[bool]) -> tuple[tuple[int, int], ...]:
    """The start and end of the chosen originals in a whole flat parameter."""
    sizes = flat._numels_with_padding
    spans = zip(accumulate(sizes), sizes, flat._is_padding_mask, strict=True)
    originals = [(end - size, end) for end, size, is_padding in spans if not is_padding]
    return tuple([span for span, wanted in zip(originals, chosen, strict=True) if wanted])
