"""`SkipSpikes` skips the steps whose norm is finite, but far too large."""

from __future__ import annotations

import math
from typing import ClassVar

import torch

from distclip._engine.protocol import Decision, State, Stats, newest
from distclip._rules import settings
from distclip._rules.norm import pushed
from distclip._rules.rule import BuiltIn, empty_window
from distclip._util.warnings import warn


def _checked_sigmas(name: str, value: object) -> float:
    sigmas: float = settings.such_that(lambda sigmas: sigmas >= 0, "0 or more")(name, value)
    if sigmas < 1:
        warn(f"SkipSpikes with sigmas={sigmas:g} skips a large share of sound steps. To turn it off, pass None.")
    return sigmas


class SkipSpikes(BuiltIn):
    """Skip a step whose norm is above `mean + sigmas * max(std, mean / 100)` of earlier norms. It scales nothing.

    A spike enters the window as the threshold that it broke. So one huge spike cannot hide the next, and the
    threshold follows a lasting rise after some skips.

    Args:
        sigmas: How many sample standard deviations make a spike. With `None`, only `above` counts.
        window: How many norms to keep, 4 or more. `sigmas` counts once it is half full.
        above: A fixed threshold, from the first step on. It never adapts, so it can skip for good.

    Example:
        >>> weight = torch.zeros(1, requires_grad=True)
        >>> clipper = distclip.Clipper(weight, distclip.SkipSpikes(window=4))
        >>> for norm in [1.0, 1.1, 50.0]:
        ...     weight.grad = torch.tensor([norm])
        ...     report = clipper.clip()
        >>> report.skipped
        tensor(True)
    """

    _checks: ClassVar = {
        "sigmas": settings.or_none(_checked_sigmas),
        "window": settings.window(least=4),
        "above": settings.or_none(settings.above_zero),
    }

    def __init__(self, sigmas: float | None = 6.0, *, window: int = 128, above: float | None = None) -> None:
        self.sigmas = sigmas
        self.window = window
        self.above = above

    def initial_state(self) -> State:
        return {"history": empty_window(self.window)}

    def _limits_nothing(self) -> bool:
        return True

    def decide(self, stats: Stats, state: State) -> tuple[Decision, State]:
        norm = stats.total_norm
        history = newest(state["history"], self.window)
        cap = self.above or math.inf
        if self.sigmas is None:
            threshold = torch.full_like(norm, cap)
        else:
            is_held = history > 0
            count = is_held.sum()
            mean = history.sum() / count
            std = ((history - mean).where(is_held, 0).square().sum() / (count - 1)).sqrt()
            adaptive = mean + self.sigmas * torch.maximum(std, mean / 100)
            threshold = adaptive.where(count >= self.window // 2, math.inf).clamp(max=cap)
        history = pushed(history, norm.minimum(threshold))
        return Decision(skip=norm > threshold, threshold=threshold), {"history": history}
