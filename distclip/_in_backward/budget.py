"""`Norm` before the whole norm is known: forecast the rest of the pass, and spend the limit like a budget.

    s = this bucket's squared norm          P = that of all buckets so far, with this one
    U = their usual share of the whole      B = what is left of max_norm²
    factor = min(1, √(B / (s + P · (1 - U) / U)))          B ← B - factor² · s

The forecast is never below s, so no bucket takes more than is left. No value is read on the host.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from distclip._engine.protocol import Effect, State, Stats
from distclip._kernels import vector
from distclip._torch.modes import lasting_tensors

RATE = 0.1  # of the shares' moving average
FLOOR = 0.01  # of a tensor's share by size. LoRA, and all behind a head of zeros, start with no gradient.


class UsualShares:
    """Each row's usual share of the squared norm. They only shape the forecast, so stale ones cannot break the limit.

    Args:
        numels: Each whole tensor's number of elements, or zero if it is frozen.
    """

    def __init__(self, numels: tuple[int, ...], device: torch.device) -> None:
        self.numels = numels
        self.device = device
        with lasting_tensors():
            self._average = vector(numels, torch.float64, device) / max(sum(numels), 1)
            self._floor = FLOOR * self._average
            self._steps = self._average.new_zeros(())

    def usual(self) -> Tensor:
        return torch.maximum(self._average, self._floor)

    def learn_(self, norms: Tensor) -> None:
        """Take the plain mean of the first steps, and then a moving average. A zero or non-finite step is left out."""
        squares = norms.square()
        total = squares.sum()
        is_informative = (total > 0) & (total < math.inf)
        self._steps.add_(is_informative)
        rate = self._steps.reciprocal().clamp(min=RATE)
        torch.where(is_informative, self._average.lerp(squares / total, rate), self._average, out=self._average)


class Budget:
    """The limit of one step. `enter_` announces each bucket, and `decide` then stands in for the rule's."""

    def __init__(self, max_norm: float, shares: UsualShares) -> None:
        self._usual = shares.usual()
        self._threshold = self._usual.new_full((), max_norm)
        self._left = self._threshold.square()
        self._squares_so_far = self._usual.new_zeros(())
        self._share_so_far = self._usual.new_zeros(())
        self._is_last = False

    def enter_(self, rows: Tensor, is_last: bool) -> None:
        self._share_so_far = self._share_so_far + self._usual.index_select(0, rows).sum()
        self._is_last = is_last

    def decide(self, stats: Stats, state: State) -> tuple[Effect, State]:
        square = stats.total_norm.square()
        self._squares_so_far = self._squares_so_far + square
        forecast = square
        if not self._is_last:
            forecast = square + self._squares_so_far * (self._share_so_far.reciprocal() - 1).clamp(min=0)
        squared_factor = (self._left / forecast).clamp(max=1).where(square > 0, 1)
        self._left = (self._left - squared_factor * square).clamp(min=0)
        return Effect(squared_factor.sqrt(), threshold=self._threshold), state
