"""The limit on a backward pass's norm, from the passes before it.

    limit = W · U, with W = max(ratio, exp(4 · √V))
    after a pass of norm N:   if it was kept, V ← 0.98 · V + 0.02 · min(|ln(N / U)|, ln W)²
                              U ← 0.95 · U + 0.05 · min(N, ratio · U)

The first 20 finite, nonzero passes are only measured. U starts as their median, and √V as 1.5 times their median
|ln(N / U)|. So steady passes keep the limit of ratio · U, uneven ones widen it, and no single pass decides it.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from distclip._kernels import on_host
from distclip._torch.modes import lasting_tensors

WARMUP_PASSES = 20
_DEVIATIONS = 4
_DEVIATION_PER_MEDIAN = 1.5  # as for a normal distribution
_WEIGHT_IN_NORM = 0.05
_WEIGHT_IN_VARIANCE = 0.02
_LARGEST = torch.finfo(torch.float64).max


class UsualNorm:
    """U and V stay on the device. They change in place, so that a CUDA graph's replay advances them."""

    def __init__(self, ratio: float, device: torch.device) -> None:
        self.device = device
        self._ratio = ratio
        with lasting_tensors():
            self._state = torch.ones(4 + WARMUP_PASSES + 1, dtype=torch.float64, device=device)
            self._norm, self._variance, self._passes, self.limit = self._state[:4].unbind()
            self._first_norms = self._state[4:]  # Later ones go to the last entry, which is not used.
            self._variance.zero_()
            self._passes.zero_()
            self.limit.fill_(math.inf)
            self._kept = self._state.clone()

    def keep_(self) -> None:
        """The passes so far have reached a clipping call."""
        self._kept.copy_(self._state)

    def unlearn_(self, condition: Tensor) -> None:
        """Forget the passes since `keep_`, if the condition holds."""
        self._state.copy_(self._kept.where(condition, self._state))

    def learn_(self, norm: Tensor, was_dropped: Tensor) -> None:
        counts = (norm > 0) & (norm < math.inf)
        passes = self._passes
        is_warm = passes >= WARMUP_PASSES
        if on_host(is_warm) and is_warm:
            usual, variance = self._moved(norm, was_dropped)
        else:
            index = passes.clamp(max=WARMUP_PASSES).long().view(1)
            self._first_norms.index_copy_(0, index, norm.where(counts, 1).view(1))
            pairs = zip(self._moved(norm, was_dropped), self._started(), strict=True)
            usual, variance = (moved.where(is_warm, started) for moved, started in pairs)
        self._norm.copy_(usual.where(counts, self._norm))
        self._variance.copy_(variance.where(counts, self._variance))
        self._passes.add_(counts)
        # An infinite ratio must still leave a limit that a norm which is not finite exceeds.
        limit = (self._width() * self._norm).clamp_(max=_LARGEST)
        self.limit.copy_(limit.masked_fill_(passes < WARMUP_PASSES, math.inf))

    def _width(self) -> Tensor:
        return (_DEVIATIONS * self._variance.sqrt()).exp().clamp(min=self._ratio)

    def _started(self) -> tuple[Tensor, Tensor]:
        norms = self._first_norms[:WARMUP_PASSES]
        usual = _median(norms)
        return usual, (_DEVIATION_PER_MEDIAN * _median((norms / usual).log().abs())).square()

    def _moved(self, norm: Tensor, was_dropped: Tensor) -> tuple[Tensor, Tensor]:
        distance = torch.minimum((norm / self._norm).log().abs(), self._width().log())
        variance = self._variance.lerp(distance.square(), _WEIGHT_IN_VARIANCE)
        usual = self._norm.lerp(torch.minimum(norm, self._ratio * self._norm), _WEIGHT_IN_NORM)
        return usual, self._variance.where(was_dropped, variance)


def _median(values: Tensor) -> Tensor:
    """Of an even count."""
    middle = len(values) // 2
    return values.sort().values[middle - 1 : middle + 1].mean()
