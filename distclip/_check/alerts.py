"""Warnings for a call that may be harmless, and may not."""

from __future__ import annotations

import torch
from torch import Tensor

from distclip._engine.protocol import Needs
from distclip._layout import dtensor
from distclip._layout.parameters import LocalParameters
from distclip._layout.sources import Spent, warn_if_spent
from distclip._layout.table import ParameterTable
from distclip._util.warnings import warn

_MEGATRONS = ("main_grad", "decoupled_grad")  # They are what its optimizers step on, even beside a `.grad`.


def about_lists(table: ParameterTable, needs: Needs | None = None) -> None:
    # A stage or an expert rank may well have no parameters.
    if not table.lacks_others_tensors or isinstance(table.sources, Spent):
        warn_if_spent("parameters", table.sources)
    if needs is not None:
        for partition in needs.partitions:
            for name, entries in partition.items():
                warn_if_spent(name, entries)
        for entries in needs.excludes:
            warn_if_spent("exclude", entries)
    if table.topology is not None:
        warn_if_spent("duplicates", table.topology._duplicates)
        for split in table.topology._splits:
            warn_if_spent("Split", split._sources)


def about_gradients(table: LocalParameters, clips: bool) -> None:
    """Those that the call could see, but not reach."""
    if torch.compiler.is_compiling():
        return
    for name in sorted(name for name in table.marks if "grad" in name and not name.startswith("_")):
        if any(_keeps_gradient_in(param, name) for param in table.params):
            warn(
                f"Some parameters keep their gradients in `{name}`, as under Megatron-LM or Transformer Engine's fused "
                "accumulation, and distclip clips only `.grad`. Point `.grad` at them, or let that framework clip."
            )
    for message in filter(None, table.ask_adapters(lambda adapter: adapter.unreduced(table.params, clips))):
        warn(message)


def _keeps_gradient_in(param: Tensor, name: str) -> bool:
    kept, grad = vars(param).get(name), param.grad
    if not isinstance(kept, Tensor) or kept is grad:
        return False
    if name not in _MEGATRONS:  # Beside a `.grad`, any other may well be a copy, such as the last step's.
        return grad is None and param.requires_grad and kept.numel() == param.numel()
    if grad is None or torch.strided != grad.layout or torch.strided != kept.layout:
        return True
    return dtensor.local(kept).data_ptr() != dtensor.local(grad).data_ptr()
