"""What the passes of one kind have added up to since the last clipping call.

Only passes whose gradients reach that call count. So what they have taught is taken back if the script zeroes them
first, as it does with a generator's pass through its critic.
"""

from __future__ import annotations

from collections import deque

import torch
from torch import Tensor

from distclip._kernels import capturing
from distclip._microbatches.drop_log import JudgedPass
from distclip._microbatches.usual_norm import UsualNorm
from distclip._step.snapshots import GradientId

UNSCALED, OF_UNKNOWN_SCALE, DROPPED = range(3)
_MOST_TO_LOG = 10_000  # passes, in a loop that neither clips nor zeroes


class Tally:
    """A *kind* is the passes through one module that reach the same leaf first.

    Attributes:
        usual: Their usual norm, once dropping has judged one.
        reached: The ids of the leaves that they have reached.
        witness: The id of one of their parameters, with its gradient as the latest pass left it.
        judged: The passes that have yet to be logged.
        is_captured: Whether a CUDA graph holds such a pass. Its replays add to the sums, and run no Python.
    """

    def __init__(self) -> None:
        self.usual: UsualNorm | None = None
        self.reached: set[int] = set()
        self.witness: tuple[int, GradientId] | None = None
        self.judged: deque[JudgedPass] = deque(maxlen=_MOST_TO_LOG)
        self.is_captured = False
        self._sums: dict[torch.device, Tensor] = {}

    def add_(self, index: int, value: Tensor) -> None:
        """Add to the squared norm without a loss scale, to that of unknown scale, or to the count of drops."""
        self.is_captured |= capturing()
        if value.device not in self._sums:
            self._sums[value.device] = torch.zeros(3, dtype=torch.float64, device=value.device)
        self._sums[value.device][index].add_(value)

    def take_(self, device: torch.device) -> list[Tensor]:
        """The passes have reached a call. Returns parts that add up to the three sums."""
        parts = [sums.to(device, copy=True) for sums in self._sums.values()]
        self._start_anew_()
        return parts

    def discard_(self) -> None:
        if self.usual is not None:
            self.usual.unlearn_(torch.ones((), dtype=torch.bool, device=self.usual.device))
        self._start_anew_()

    def discard_if_(self, is_zeroed: Tensor) -> None:
        """The same, by a flag that the host does not read."""
        if self.usual is not None:
            self.usual.unlearn_(is_zeroed.to(self.usual.device))
        for sums in self._sums.values():
            sums.masked_fill_(is_zeroed.to(sums.device), 0)
        for judged in self.judged:
            judged.is_dropped.logical_and_(~is_zeroed.to(judged.is_dropped.device))

    def _start_anew_(self) -> None:
        for sums in self._sums.values():
            sums.zero_()
        if self.usual is not None:
            self.usual.keep_()
        self.reached = set()
        self.witness = None
        self.judged.clear()
