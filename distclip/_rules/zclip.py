"""`ZClip` clips the global norm when it is an outlier among the earlier norms."""

from __future__ import annotations

import math
from typing import ClassVar

import torch
from torch import Tensor

from distclip._engine.protocol import Decision, State, Stats
from distclip._pickles import reads_old_pickles
from distclip._rules import settings
from distclip._rules.norm import clip_to, informative
from distclip._rules.rule import BuiltIn, zeros

_MOMENTS = ("count", "mean", "variance")
# These are the moments of the raw norms that have been outliers in a row.
_STREAK = ("outliers", "outlier_mean", "outlier_variance")


@reads_old_pickles
class ZClip(BuiltIn):
    """Pull back a norm whose z-score, against moving averages of earlier norms, is too high (Kumar et al., 2025).

    The paper is https://arxiv.org/abs/2504.02507. The warm-up ends with the mean and the population variance of its
    norms. From then on:

        z = (norm - mean) / (std + eps)
        allowed = mean + z_threshold**2 * std / z   if z > z_threshold, else norm
        clip to min(allowed, max_norm)
        mean = alpha * mean + (1 - alpha) * allowed
        variance = alpha * variance + (1 - alpha) * (allowed - mean)**2

    A norm that is zero or not finite is not learned from. An ordinary step reports its own norm as the threshold.

    Args:
        alpha: The averages' decay.
        z_threshold: The z-score above which a norm is an outlier.
        max_norm: A cap at all times, and the only limit during the warm-up. `None` lifts it.
        warmup_steps: How many norms give the first mean and variance.
        eps: Keeps the z-score finite where the norms do not vary.
        patience: After this many outliers in a row, the averages become those norms' own mean and variance. `None` is
            the paper's rule, which after a lasting rise clips every step for good.

    Example:
        >>> weight = torch.zeros(1, requires_grad=True)
        >>> clipper = distclip.Clipper(weight, distclip.ZClip(max_norm=None, warmup_steps=2))
        >>> for norm in [1.0, 3.0, 12.0]:
        ...     weight.grad = torch.tensor([norm])
        ...     report = clipper.clip()
        >>> weight.grad  # The mean is 2, std is 1 and z is 10.
        tensor([2.6250])
    """

    _since_format_1 = True
    _added_in_format_2 = _STREAK
    _checks: ClassVar = {
        "alpha": settings.such_that(lambda alpha: 0 < alpha < 1, "between 0 and 1"),
        "z_threshold": settings.such_that(lambda z: z > 0, "above 0"),
        "max_norm": settings.or_none(settings.above_zero),
        "warmup_steps": settings.count,
        "eps": settings.such_that(lambda eps: 0 <= eps < math.inf, "finite and 0 or more"),
        "patience": settings.or_none(settings.count),
    }

    def __init__(
        self,
        alpha: float = 0.97,
        z_threshold: float = 2.5,
        *,
        max_norm: float | None = 1.0,
        warmup_steps: int = 25,
        eps: float = 1e-6,
        patience: int | None = 25,
    ) -> None:
        self.alpha = alpha
        self.z_threshold = z_threshold
        self.max_norm = max_norm
        self.warmup_steps = warmup_steps
        self.eps = eps
        self.patience = patience

    def initial_state(self) -> State:
        return {name: zeros() for name in (*_MOMENTS, *_STREAK)}

    def _limits_nothing(self) -> bool:
        return self.z_threshold == math.inf and self.max_norm in (None, math.inf)

    def decide(self, stats: Stats, state: State) -> tuple[Decision, State]:
        norm = stats.total_norm
        count = state["count"]
        mean = state["mean"]
        variance = state["variance"]
        warm = count >= self.warmup_steps
        counts = informative(norm)
        std = variance.sqrt()
        z = (norm - mean) / (std + self.eps)
        is_outlier = warm & (z > self.z_threshold)
        target = torch.where(is_outlier, mean + self.z_threshold * self.z_threshold * std / z, norm)
        # Warm-up is Welford's update, which ends at the mean and population variance of its norms.
        weight = (1 / (count + 1)).masked_fill(warm, 1 - self.alpha)
        new_mean = mean + weight * (target - mean)
        spread = (target - torch.where(warm, new_mean, mean)) * (target - new_mean)
        moments = torch.stack([new_mean, variance + weight * (spread - variance)])

        # The state is updated as one vector, since on an accelerator each operation costs a launch.
        before = torch.stack([state[name] for name in (*_MOMENTS, *_STREAK)])
        streak = _with_one_more(before[3:], norm).where(is_outlier, 0)
        has_risen = streak[0] >= (self.patience or math.inf)
        after = torch.cat([before[:1] + 1, streak[1:].where(has_risen, moments), streak.masked_fill(has_risen, 0)])
        threshold = target.where(warm & counts, math.inf).clamp(max=self.max_norm or math.inf)
        learned = dict(zip((*_MOMENTS, *_STREAK), after.where(counts, before), strict=True))
        return clip_to(threshold, norm), learned


def _with_one_more(moments: Tensor, norm: Tensor) -> Tensor:
    """Welford's update of a count, a mean and a population variance."""
    count, mean, variance = moments
    count = count + 1
    distance = norm - mean
    mean = mean + distance / count
    return torch.stack([count, mean, variance + (distance * (norm - mean) - variance) / count])
