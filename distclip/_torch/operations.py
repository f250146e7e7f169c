"""This file wraps torch's private operations, apart from `torch._foreach_*`, and the contexts that they run in."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils import _foreach_utils

_MODES = torch._C._TorchDispatchModeKey


def by_device_and_dtype(tensors: list[Tensor], with_indices: bool = False) -> list[tuple[list[Tensor], list[int]]]:
    """Group tensors in the order that torch's clipper does. The lists of positions are filled only on request."""
    if not tensors:
        return []
    lists = cast(Any, [tensors])
    groups: Any = (
        _foreach_utils._group_tensors_by_device_and_dtype(lists, with_indices)
        if torch.compiler.is_compiling()
        else torch._C._group_tensors_by_device_and_dtype(lists, with_indices)
    )
    return [(members[0], indices) for members, indices in groups.values()]


def has_foreach(device: torch.device) -> bool:
    return _foreach_utils._device_has_foreach_support(device)


def tracing() -> bool:
    """Whether operations are recorded or faked instead of run, so that nothing may be cached or reached by address."""
    if torch.compiler.is_compiling():
        return True
    return torch._C._len_torch_dispatch_stack() > 0 and any(
        torch._C._get_dispatch_mode(key) is not None for key in (_MODES.FAKE, _MODES.PROXY, _MODES.FUNCTIONAL)
    )


def without_autocast() -> AbstractContextManager[Any]:
    """`torch.autocast(enabled=False)` for every device at once, at a tenth of its cost."""
    return nullcontext() if torch.compiler.is_compiling() else cast(Any, torch._C._DisableAutocast())


def unscale_(tensors: list[Tensor], factor: Tensor) -> None:
    """GradScaler's kernel: it multiplies by a float32 factor, which it does not round to the tensors' dtype."""
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, torch.zeros_like(factor), factor)
    torch.autograd.graph.increment_version(tensors)  # Unlike other writes, this kernel does not count itself.


def concatenate(tensors: list[Tensor]) -> Tensor:
    """Join tensors of any shapes into one vector without a Python call for each. It may be a view."""
    return cast(Tensor, torch._utils._flatten_dense_tensors(tensors))


def view_bases(tensors: list[Tensor]) -> list[Tensor | None]:
    return [tensor._base for tensor in tensors]


def phase(name: str) -> AbstractContextManager[Any]:
    """Show as `distclip::<name>` in a trace. With no profiler running, no range is opened."""
    if torch.compiler.is_compiling() or not torch._C._autograd._profiler_enabled():
        return nullcontext()
    return torch.profiler.record_function(f"distclip::{name}")
