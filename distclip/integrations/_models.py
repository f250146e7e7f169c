"""What the integrations need to know of a framework's model, its optimizers and its gradients."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from distclip._layout.adapters import ADAPTERS
from distclip._layout.parameters import LocalParameters
from distclip._layout.reach import refuse_unreachable
from distclip._layout.sources import Parameters, Source, as_sources
from distclip._layout.table import ParameterTable
from distclip._loop.optimizers import held, parameters_of
from distclip._loop.scalers import largest
from distclip._loop.step import Step
from distclip._torch import hooks

_STEP_IN_BACKWARD = {"LayerWiseDummyOptimizer": "A layer-wise optimizer", "Lomo": "LOMO", "AdaLomo": "AdaLOMO"}


def with_wrappers(models: Iterable[nn.Module], parameters: Parameters) -> list[Source]:
    """Add each wrapped model whose trainable parameters are all there: only the wrapper knows its shards."""
    sources = as_sources("parameters", parameters)
    shards = {id(source) for source in sources if any(kind.mark in vars(source) for kind in ADAPTERS)}
    given = set(map(id, sources))
    wrappers = []
    if shards:
        for model in models:
            params = LocalParameters([model]).params
            if any(id(p) in shards for p in params) and all(id(p) in given or not p.requires_grad for p in params):
                wrappers.append(model)
    return [*wrappers, *sources] if wrappers else sources


def clipped_part(model: nn.Module, optimizer: Optimizer) -> list[Source]:
    """An optimizer's parameters, behind the model if they are all of it: wrappers know things that tensors do not."""
    params = parameters_of(optimizer)
    whole = LocalParameters([model])
    ours = set(map(id, params))
    if ours == whole.ids:
        return [model]  # Beside its parameters, the model would only be read twice in each step.
    others = [param for param in whole.params if id(param) not in ours]
    if whole.joins_parameters and any(param.requires_grad or param.grad is not None for param in others):
        raise ValueError(
            "ClipCallback cannot clip one optimizer's share of an FSDP1 model; use one optimizer, or FSDP2."
        )
    return [model, *params] if whole.joins_parameters or not others else [*params]


def checked_parameters(sources: list[Source], norm_type: float | str) -> list[Tensor]:
    """Check the arguments of a norm call before its gradients are unscaled."""
    table = ParameterTable(sources)
    table.order(norm_type)
    refuse_unreachable(table, clips=True)
    return table.params


def overflow_here(
    step: Step, measured: list[Tensor], norm: Tensor, users_overflow: Tensor | None
) -> tuple[Tensor, bool]:
    """Whether this rank knows of an overflow, and whether the norm's message has spoken for all the optimizers hold."""
    seen = set(map(id, measured))
    others = [param for param in step.params if id(param) not in seen]
    values = [norm, largest(others, norm.device), *([] if users_overflow is None else [users_overflow[0]])]
    return ~torch.stack([(value < math.inf).to(norm.device) for value in values]).all(), not others


def refuse_step_in_backward(name: str) -> NoReturn:
    """Such an optimizer would run unclipped, under a logged norm of 0."""
    raise ValueError(
        f"{name} steps during the backward pass, so no gradient is left for distclip to clip. "
        "Use an optimizer that steps afterwards, or train without distclip."
    )


def refuse_optimizers_in_backward(optimizers: Iterable[Optimizer], sources: Iterable[Source] = ()) -> None:
    """Those that can be told before they have changed any weight."""
    for optimizer in optimizers:
        for kind in type(held(optimizer).inner).__mro__:
            if kind.__name__ in _STEP_IN_BACKWARD:
                refuse_step_in_backward(_STEP_IN_BACKWARD[kind.__name__])
    if any(map(hooks.has_optimizer_in_backward, _trainable(sources))):
        refuse_step_in_backward("An optimizer from _apply_optimizer_in_backward")


def refuse_hooks_that_step(sources: Iterable[Source]) -> None:
    """After a backward pass: every parameter has a hook, and none a gradient. A sound step leaves at the first."""
    param = None
    for param in _trainable(sources):
        if param.grad is not None or not (
            hooks.has_post_accumulate_hook(param) or hooks.has_optimizer_in_backward(param)
        ):
            return
    if param is not None:
        refuse_step_in_backward("It seems that a hook on each parameter")


def _trainable(sources: Iterable[Source]) -> Iterator[Tensor]:
    for source in sources:
        yield from (p for p in (source.parameters() if isinstance(source, nn.Module) else [source]) if p.requires_grad)
