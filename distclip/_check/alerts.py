"""Warnings for a call that may be harmless, and may not. They are raised after its last collective, since a user may
have made them errors."""

from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Iterable
from pathlib import Path

import torch

from distclip._engine.survey import Survey
from distclip._kernels import deferred_warnings
from distclip._layout import dtensor, fsdp2
from distclip._layout.arguments import Empty, Source, Spent
from distclip._layout.collect import MAIN_GRAD, Collection
from distclip._layout.layout import Layout

_NOT_THE_USERS = (f"{Path(__file__).parents[1]}{os.sep}", f"{Path(torch.__file__).with_name('utils')}{os.sep}")


def warn(messages: Iterable[str], category: type[Warning] = UserWarning) -> None:
    """Warn at the caller's line, where Python's default filter shows each message once."""
    for message in messages:
        frame, level = inspect.currentframe(), 1
        while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            frame, level = frame.f_back, level + 1
        warnings.warn(message, category, stacklevel=level)


def about_layout(layout: Layout, others: Iterable[tuple[str, list[Source]]] = ()) -> list[str]:
    """`others` are further lists of parameters that the call was given, with their names."""
    if torch.compiler.is_compiling():
        return []
    # A stage or an expert rank may well have no parameters.
    may_be_empty = layout.is_scattered and not isinstance(layout.sources, Spent)
    lists = [*others] if may_be_empty else [("parameters", layout.sources), *others]
    if layout.topology is not None:
        lists += [("duplicates", layout.topology._duplicates)]
        lists += [("Split", split._sources) for split in layout.topology._splits]
    return [*about_spent(lists), *about_collection(layout.collection)]


def about_survey(survey: Survey) -> list[str]:
    groups = [named for partition in survey.needs.partitions for named in partition.items()]
    return about_layout(survey.layout, groups + [("exclude", sources) for sources in survey.needs.excludes])


def about_spent(lists: Iterable[tuple[str, list[Source]]]) -> list[str]:
    return [
        f"`{name}` is an empty generator or a spent iterator, so no parameter was taken from it. "
        "An iterator can be read only once; pass the model, or a list."
        for name, sources in lists
        if isinstance(sources, Empty)
    ]


def about_collection(collection: Collection) -> list[str]:
    if torch.compiler.is_compiling():
        return []
    found = deferred_warnings()
    if MAIN_GRAD in collection.marks and any(map(_has_another_gradient, collection.params)):
        found.append(
            "Some parameters keep their gradients in `main_grad`, as under Megatron-LM or Transformer Engine's fused "
            "accumulation, and distclip reads only `.grad`. Point `.grad` at them first, or let that framework clip."
        )
    if fsdp2.awaits_reduction(collection.fsdp2_groups):
        found.append(
            "FSDP2 holds gradients that await their reduction, and they were neither measured nor clipped. Clip after "
            "a backward pass with set_requires_gradient_sync(True) and set_requires_all_reduce(True)."
        )
    return found


def about_limit(name: str, is_zero: bool) -> list[str]:
    message = f"{name} is 0, which erases every gradient. To turn clipping off, pass inf or leave the call out."
    return [message] if is_zero and not torch.compiler.is_compiling() else []


def _has_another_gradient(param: torch.Tensor) -> bool:
    kept = getattr(param, MAIN_GRAD, None)
    if not isinstance(kept, torch.Tensor) or kept is param.grad:
        return False
    if param.grad is None or torch.strided != param.grad.layout or torch.strided != kept.layout:
        return True
    return dtensor.local(kept).data_ptr() != dtensor.local(param.grad).data_ptr()
