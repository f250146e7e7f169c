"""Clipping of norms that are outliers."""

from __future__ import annotations

import math
from typing import ClassVar

import torch

from distclip._phases.protocol import Decision, Stats
from distclip._rules import settings
from distclip._rules.norm import clip_to, informative
from distclip._rules.rule import BuiltIn, State, zeros


class ZClip(BuiltIn):
    """Pull back a norm whose z-score, against moving averages of earlier norms, is too high (Kumar et al., 2025).

    With `z = (norm - mean) / (std + eps)` above `z_threshold`, the norm is clipped to
    `mean + z_threshold**2 * std / z`. The averages learn from that clipped value.

    Args:
        alpha: The averages' decay.
        z_threshold: The z-score above which a norm is an outlier.
        max_norm: A cap at all times, and the only limit during the warm-up. `None` lifts it.
        warmup_steps: How many norms give the first mean and variance.
        eps: Keeps the z-score finite where the norms do not vary.
    """

    _since_format_1 = True
    _checks: ClassVar = {
        "alpha": settings.such_that(lambda alpha: 0 < alpha < 1, "between 0 and 1"),
        "z_threshold": settings.such_that(lambda z: z > 0, "above 0"),
        "max_norm": settings.or_none(settings.above_zero),
        "warmup_steps": settings.count,
        "eps": settings.such_that(lambda eps: 0 <= eps < math.inf, "finite and 0 or more"),
    }

    def __init__(
        self,
        alpha: float = 0.97,
        z_threshold: float = 2.5,
        *,
        max_norm: float | None = 1.0,
        warmup_steps: int = 25,
        eps: float = 1e-6,
    ) -> None:
        self.alpha = alpha
        self.z_threshold = z_threshold
        self.max_norm = max_norm
        self.warmup_steps = warmup_steps
        self.eps = eps

    def initial_state(self) -> State:
        return {name: zeros() for name in ("count", "mean", "variance")}

    def decide(self, stats: Stats, state: State) -> tuple[Decision, State]:
        norm, count, mean, variance = stats.total_norm, state["count"], state["mean"], state["variance"]
        warm, counts = count >= self.warmup_steps, informative(norm)
        std = variance.sqrt()
        z = (norm - mean) / (std + self.eps)
        target = torch.where(warm & (z > self.z_threshold), mean + self.z_threshold**2 * std / z, norm)
        # Warm-up is Welford's update, which ends at the mean and population variance of its norms.
        weight = (1 / (count + 1)).masked_fill(warm, 1 - self.alpha)
        new_mean = mean + weight * (target - mean)
        spread = (target - torch.where(warm, new_mean, mean)) * (target - new_mean)
        updated = {"count": count + 1, "mean": new_mean, "variance": variance + weight * (spread - variance)}
        threshold = target.where(warm & counts, math.inf).clamp(max=self.max_norm or math.inf)
        return clip_to(threshold, norm), {name: value.where(counts, state[name]) for name, value in updated.items()}
