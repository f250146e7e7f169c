"""Refuse optimizers that step during the backward pass: they would run unclipped, under a logged norm of 0."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NoReturn

from torch import Tensor, nn
from torch.optim import Optimizer

from distclip._layout.arguments import Source
from distclip._step.wrappers import held
from distclip._torch import hooks

_KNOWN = {"LayerWiseDummyOptimizer": "A layer-wise optimizer", "Lomo": "LOMO", "AdaLomo": "AdaLOMO"}


def refuse(name: str) -> NoReturn:
    raise ValueError(
        f"{name} steps during the backward pass, so no gradient is left for distclip to clip. "
        "Use an optimizer that steps afterwards, or train without distclip."
    )


def refuse_known(optimizers: Iterable[Optimizer], sources: Iterable[Source] = ()) -> None:
    """Those that can be told before they have changed any weight."""
    for optimizer in optimizers:
        for kind in type(held(optimizer).inner).__mro__:
            if kind.__name__ in _KNOWN:
                refuse(_KNOWN[kind.__name__])
    if any(map(hooks.has_optimizer_in_backward, _trainable(sources))):
        refuse("An optimizer from _apply_optimizer_in_backward")


def refuse_others(sources: Iterable[Source]) -> None:
    """After a backward pass: every parameter has a hook, and none a gradient. A sound step leaves at the first."""
    param = None
    for param in _trainable(sources):
        if param.grad is not None or not (
            hooks.has_post_accumulate_hook(param) or hooks.has_optimizer_in_backward(param)
        ):
            return
    if param is not None:
        refuse("It seems that a hook on each parameter")


def _trainable(sources: Iterable[Source]) -> Iterator[Tensor]:
    for source in sources:
        yield from (p for p in (source.parameters() if isinstance(source, nn.Module) else [source]) if p.requires_grad)
