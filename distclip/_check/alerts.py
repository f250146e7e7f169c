"""Warnings for a call that may be harmless, and may not.

They are raised after the call's last collective, since a user may have made them errors.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from distclip._engine.protocol import Needs
from distclip._kernels import deferred_warnings
from distclip._layout import ddp, dtensor
from distclip._layout.arguments import Empty, Spent, warn
from distclip._layout.table import ParameterTable

__all__ = ["about_gradients", "about_limit", "about_no_sync", "about_spent", "about_table", "warn"]

_MEGATRONS = ("main_grad", "decoupled_grad")  # They are what its optimizers step on, even beside a `.grad`.


def about_table(table: ParameterTable, needs: Needs | None = None) -> list[str]:
    if torch.compiler.is_compiling():
        return []
    # A stage or an expert rank may well have no parameters.
    may_be_empty = table.lacks_others_tensors and not isinstance(table.sources, Spent)
    lists: list[tuple[str, Sequence[object]]] = [] if may_be_empty else [("parameters", table.sources)]
    if needs is not None:
        lists += [named for partition in needs.partitions for named in partition.items()]
        lists += [("exclude", entries) for entries in needs.excludes]
    if table.topology is not None:
        lists += [("duplicates", table.topology._duplicates)]
        lists += [("Split", split._sources) for split in table.topology._splits]
    return [*about_spent(lists), *table.warnings, *about_gradients(table)]


def about_spent(lists: Iterable[tuple[str, Sequence[object]]]) -> list[str]:
    return [
        f"`{name}` is an empty generator or a spent iterator, so no parameter was taken from it. "
        "An iterator can be read only once; pass the model, or a list."
        for name, sources in lists
        if isinstance(sources, Empty)
    ]


def about_gradients(table: ParameterTable) -> list[str]:
    """Those that the call could see, but not reach."""
    if torch.compiler.is_compiling():
        return []
    found = deferred_warnings()
    for name in sorted(name for name in table.marks if "grad" in name and not name.startswith("_")):
        if any(_keeps_gradient_in(param, name) for param in table.params):
            found.append(
                f"Some parameters keep their gradients in `{name}`, as under Megatron-LM or Transformer Engine's fused "
                "accumulation, and distclip clips only `.grad`. Point `.grad` at them, or let that framework clip."
            )
    if table.fsdp2.await_reduction():
        found.append(
            "FSDP2 holds gradients that await their reduction, and they were neither measured nor clipped. Clip after "
            "a backward pass with set_requires_gradient_sync(True) and set_requires_all_reduce(True)."
        )
    return found


def about_no_sync(table: ParameterTable) -> list[str]:
    """For a call that clips. Measuring a rank's own gradients under `no_sync` is a sound thing to want."""
    if torch.compiler.is_compiling() or not ddp.is_in_no_sync([*table.submodules, *table.within], table.params):
        return []
    return [
        "This clipping call stands inside DDP's no_sync(), where each rank has only its own gradients, so ranks clip, "
        "and may skip, apart. Clip after a forward and backward pass outside no_sync()."
    ]


def about_limit(name: str, is_zero: bool) -> list[str]:
    message = f"{name} is 0, which erases every gradient. To turn clipping off, pass inf or leave the call out."
    return [message] if is_zero and not torch.compiler.is_compiling() else []


def _keeps_gradient_in(param: Tensor, name: str) -> bool:
    kept, grad = vars(param).get(name), param.grad
    if not isinstance(kept, Tensor) or kept is grad:
        return False
    if name not in _MEGATRONS:  # Beside a `.grad`, any other may well be a copy, such as the last step's.
        return grad is None and param.requires_grad and kept.numel() == param.numel()
    if grad is None or torch.strided != grad.layout or torch.strided != kept.layout:
        return True
    return dtensor.local(kept).data_ptr() != dtensor.local(grad).data_ptr()
