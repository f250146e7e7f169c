"""Tell the user of each dropped pass, without making the step wait for the device."""

from __future__ import annotations

import logging
from collections import deque
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from distclip._kernels import HostCopy, HostQueue, capturing, has_values
from distclip._util.warnings import warn

MANY_DROPS = 20
_LONGEST_WAIT = 10_000  # passes. A clipper that is never called must not collect them without end.
_logger = logging.getLogger("distclip")


class _Outcome(NamedTuple):
    number: int  # of the pass, on this rank
    module: int
    is_dropped: Tensor
    sizes: Tensor  # the pass's norm, and its limit


class DropLog:
    def __init__(self) -> None:
        self._passes = 0
        self._waiting: deque[_Outcome] = deque(maxlen=_LONGEST_WAIT)
        self._in_flight: HostQueue[list[_Outcome]] = HostQueue()
        self._in_a_row: dict[int, int] = {}  # by module
        self._last_logged = 0

    def add(self, by_module: dict[int, tuple[Tensor, Tensor]]) -> None:
        """Note one pass: for each module, whether it was dropped, and its norm and limit."""
        self._passes += 1
        for module, (is_dropped, sizes) in by_module.items():
            if has_values(sizes):
                self._waiting.append(_Outcome(self._passes, module, is_dropped, sizes))

    def send(self, wait: bool = False) -> None:
        """Start to copy the latest passes to the host, and log those that have arrived."""
        if capturing():
            return
        if outcomes := [*self._waiting]:
            self._waiting.clear()
            device = outcomes[0].sizes.device
            flags = torch.stack([each.is_dropped.to(device) for each in outcomes])
            sizes = torch.stack([each.sizes.to(device) for each in outcomes])
            self._in_flight.put(outcomes, HostCopy([flags, sizes]))
        for outcomes, (copy,) in self._in_flight.take(wait):
            for outcome, is_dropped, (norm, limit) in zip(outcomes, *copy.lists(), strict=True):
                self._in_a_row[outcome.module] = self._in_a_row.get(outcome.module, 0) + 1 if is_dropped else 0
                if is_dropped:
                    self._tell(outcome, norm, limit)

    def _tell(self, outcome: _Outcome, norm: float, limit: float) -> None:
        rank = dist.get_rank() if dist.is_initialized() else 0
        if outcome.number != self._last_logged:  # One line, however many modules have dropped the pass.
            self._last_logged = outcome.number
            message = "Rank %d dropped its backward pass number %d: the gradient norm was %.3g, and the limit %.3g."
            _logger.warning(message, rank, outcome.number, norm, limit)
        if self._in_a_row[outcome.module] == MANY_DROPS:
            warn(
                f"Rank {rank} has dropped {MANY_DROPS} backward passes in a row, so its data is not being learned. "
                "Look for NaN in that rank's data and weights. If you scale the loss, give the scaler to the Clipper, "
                "which otherwise takes an overflow or a larger scale for an outlier. If the passes differ in size on "
                "purpose, raise the ratio in drop_outliers."
            )
