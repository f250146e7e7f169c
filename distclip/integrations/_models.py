"""What the integrations need to know of a framework's model, its optimizers and its gradients."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from distclip._layout.adapters import ADAPTERS
from distclip._layout.parameters import LocalParameters
from distclip._layout.reach import refuse_unreachable
from distclip._layout.sources import Parameters, Source, as_sources
from distclip._layout.table import ParameterTable
from distclip._step.optimizers import held, parameters_of
from distclip._step.scaler import largest
from distclip._step.step import Step
from distclip._step.watchdog import refuse_optimizer_in_backward, refuse_optimizer_with_hooks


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
    """An optimizer's parameters, in the model's order if they are all of it.

    A sharded model stands for its own, since wrappers know things that tensors do not.
    """
    params = parameters_of(optimizer)
    whole = LocalParameters([model])
    ours = set(map(id, params))
    others = [param for param in whole.params if id(param) not in ours]
    if whole.joins_parameters and any(param.requires_grad or param.grad is not None for param in others):
        raise ValueError(
            "ClipCallback cannot clip one optimizer's share of an FSDP1 model; use one optimizer, or FSDP2."
        )
    if others and not whole.joins_parameters:
        return [*params]
    outside = [param for param in params if id(param) not in whole.ids]
    return [*whole.params, *outside] if whole.is_plain else [model, *outside]


def lists_parameters_of(sources: list[Source], optimizer: Optimizer) -> bool:
    """Whether `sources` are the optimizer's parameters, in any order, and nothing else."""
    params = parameters_of(optimizer)
    if len(sources) != len(params):
        return False
    # They are usually in the same order, and the sets would cost a short step over 1%.
    return all(map(operator.is_, sources, params)) or set(map(id, sources)) == set(map(id, params))


def checked_table(sources: list[Source], norm_type: float | str) -> ParameterTable:
    """Check the arguments of a norm call before its gradients are unscaled."""
    table = ParameterTable(sources)
    table.order(norm_type)
    refuse_unreachable(table, clips=True)
    return table


def overflow_here(
    step: Step, measured: list[Tensor], norm: Tensor, users_overflow: Tensor | None
) -> tuple[Tensor, bool]:
    """Whether this rank knows of an overflow, and whether the norm's message has spoken for all the optimizers hold."""
    seen = set(map(id, measured))
    others = [param for param in step.params if id(param) not in seen]
    values = [norm, largest(others, norm.device), *([] if users_overflow is None else [users_overflow[0]])]
    return ~torch.stack([(value < math.inf).to(norm.device) for value in values]).all(), not others


def refuse_optimizers_in_backward(optimizers: Iterable[Optimizer], sources: Iterable[Source] = ()) -> None:
    """Those that can be told before they have changed any weight."""
    for optimizer in optimizers:
        refuse_optimizer_with_hooks(held(optimizer).inner)
    refuse_optimizer_in_backward(LocalParameters([*sources]).params)
