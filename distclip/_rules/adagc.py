"""`AdaGC` clips each tensor to a moving average of its own norms."""

from __future__ import annotations

import math
from typing import ClassVar

import torch

from distclip._engine.protocol import Action, Decision, Needs, State, Stats
from distclip._rules import settings
from distclip._rules.norm import factor_to, informative
from distclip._rules.rule import BuiltIn, zeros


class AdaGC(BuiltIn):
    """Clip each tensor to `ratio` times a moving average of its own clipped norms (Wang et al., 2025).

    The paper is https://arxiv.org/abs/2502.11034. After the warm-up, for each tensor:

        factor = min(1, ratio * average / norm)
        average = decay * average + (1 - decay) * factor * norm

    A tensor that has no average yet takes the warm-up's factor and starts one. The averages are kept under the
    parameters' names, so the rule needs modules.

    Args:
        ratio: How far a tensor's norm may rise above its average: 1 or more.
        decay: The average's decay.
        max_norm: The limit on the global norm during the warm-up. `None` lifts it.
        warmup_steps: For this many steps the rule is `Norm(max_norm)`, and a tensor's average is its least norm so far.

    Example:
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> clipper = distclip.Clipper(model, distclip.AdaGC(ratio=1.04, warmup_steps=1))
        >>> for norm in [0.5, 9.0]:
        ...     model.weight.grad = torch.tensor([[norm]])
        ...     report = clipper.clip()
        >>> model.weight.grad
        tensor([[0.5200]])
    """

    _checks: ClassVar = {
        "ratio": settings.such_that(
            lambda ratio: 1 <= ratio < math.inf, "finite and 1 or more, or the limits shrink to zero"
        ),
        "decay": settings.such_that(lambda decay: 0 <= decay <= 1, "from 0 to 1"),
        "max_norm": settings.or_none(settings.above_zero),
        "warmup_steps": settings.count,
    }

    def __init__(
        self, ratio: float = 1.04, decay: float = 0.99, *, max_norm: float | None = 1.0, warmup_steps: int = 100
    ) -> None:
        self.ratio = ratio
        self.decay = decay
        self.max_norm = max_norm
        self.warmup_steps = warmup_steps

    def initial_state(self) -> State:
        return {"count": zeros()}

    def initial_tensor_state(self) -> dict[str, float]:
        return {"average": 0.0}  # Zero means that the tensor has had no gradient yet.

    def _needs(self) -> Needs:
        return Needs(
            action=Action.SCALES_TENSORS, acts_on_total=self.max_norm is not None, norms=True, same_on_replicas=True
        )

    def decide(self, stats: Stats, state: State) -> tuple[Decision, State]:
        norms = stats.norms
        count = state["count"]
        average = state["average"]
        adapts = (count >= self.warmup_steps) & (average > 0)
        limits = self.ratio * average
        max_norm = torch.full_like(stats.total_norm, self.max_norm or math.inf)
        warmup_factor = factor_to(max_norm, stats.total_norm)
        is_left_alone = (norms == 0) | (adapts & (norms <= limits))
        factors = torch.where(adapts, limits / norms, warmup_factor).masked_fill(is_left_alone, 1)

        clipped = norms * factors
        least = torch.where(average > 0, average.minimum(clipped), clipped)
        moving = self.decay * average + (1 - self.decay) * clipped
        learned = torch.where(adapts, moving, least)
        # A tensor without a gradient keeps its average.
        learned = learned.where(norms > 0, average)
        return Decision(factors), {"count": count + informative(stats.total_norm), "average": learned}
