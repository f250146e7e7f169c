"""`AutoClip` clips the global norm to a percentile of recent norms."""

from __future__ import annotations

import math
from typing import ClassVar

import torch

from distclip._engine.protocol import Decision, State, Stats, newest
from distclip._rules import settings
from distclip._rules.norm import clip_to, pushed
from distclip._rules.rule import BuiltIn, empty_window


class AutoClip(BuiltIn):
    """Clip to a percentile of recent norms, this step's included (Seetharaman et al., 2020).

    The paper, https://arxiv.org/abs/2007.14469, keeps all norms, where this rule keeps a window of them:

        threshold = percentile(the last `window` norms)
        scale by threshold / (norm + 1e-6)   if norm > threshold

    Args:
        percentile: From 0 to 100. It is interpolated linearly.
        window: How many norms to keep.

    Example:
        >>> weight = torch.zeros(1, requires_grad=True)
        >>> clipper = distclip.Clipper(weight, distclip.AutoClip(percentile=50))
        >>> for norm in [1.0, 2.0, 9.0]:
        ...     weight.grad = torch.tensor([norm])
        ...     report = clipper.clip()
        >>> report.threshold
        tensor(2.)
    """

    _since_format_1 = True
    _checks: ClassVar = {
        "percentile": settings.such_that(lambda q: 0 <= q <= 100, "from 0 to 100"),
        "window": settings.window(least=1),
    }

    def __init__(self, percentile: float = 10.0, *, window: int = 10_000) -> None:
        self.percentile = percentile
        self.window = window

    def initial_state(self) -> State:
        return {"history": empty_window(self.window)}

    def _limits_nothing(self) -> bool:
        return self.percentile == 100

    def decide(self, stats: Stats, state: State) -> tuple[Decision, State]:
        history = pushed(newest(state["history"], self.window), stats.total_norm)
        # The percentile is interpolated by hand, because `quantile` may read a value on the host.
        count = (history > 0).sum(dtype=torch.float64)
        position = (count - 1).clamp(min=0) * (self.percentile / 100)
        # Empty entries are zeros, so they sort first, and the position is counted from the end of them.
        around = torch.stack([position.floor(), position.ceil()]) + self.window - count.clamp(min=1)
        below, above = history.sort().values.index_select(0, around.long())
        threshold = below.lerp(above, position.frac()).masked_fill(count == 0, math.inf)
        return clip_to(threshold, stats.total_norm), {"history": history}
