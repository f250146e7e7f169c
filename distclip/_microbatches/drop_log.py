"""Tell the user of each dropped pass, without making the step wait for the device."""

from __future__ import annotations

import logging
import os
from typing import NamedTuple

from torch import Tensor

from distclip._kernels import HostCopy, HostQueue, capturing, has_values
from distclip._reduce.exchange import this_rank
from distclip._util.warnings import warn

MANY_DROPS = 20
_logger = logging.getLogger("distclip")


class JudgedPass(NamedTuple):
    """One module's part of a pass."""

    number: int
    module: int
    is_dropped: Tensor
    sizes: Tensor  # Its norm and its limit.


class DropLog:
    def __init__(self) -> None:
        self._in_flight: HostQueue[tuple[int, int]] = HostQueue()  # with the number of the pass, and its module
        self._in_a_row: dict[int, int] = {}  # by module
        self._has_many_in_a_row = False
        self._last_logged = 0
        self._pid = os.getpid()

    def add(self, passes: list[JudgedPass]) -> None:
        for number, module, is_dropped, sizes in sorted(passes, key=lambda each: each.number):
            if has_values(sizes):
                self._in_flight.put((number, module), HostCopy([is_dropped, sizes]))
        self.send()

    def send(self, patience: float = 0.0) -> None:
        """Log the drops that reach the host within so many seconds."""
        if os.getpid() != self._pid or capturing():
            return
        for (number, module), (copy,) in self._in_flight.take(patience):
            is_dropped, (norm, limit) = copy.lists()
            self._in_a_row[module] = self._in_a_row.get(module, 0) + 1 if is_dropped else 0
            self._has_many_in_a_row |= self._in_a_row[module] == MANY_DROPS
            if is_dropped and number != self._last_logged:  # One line, however many modules have dropped the pass.
                self._last_logged = number
                message = "Rank %d dropped its backward pass number %d: the gradient norm was %.3g, and the limit %.3g."
                _logger.warning(message, this_rank(), number, norm, limit)

    def warn_of_many_drops(self) -> None:
        if self._has_many_in_a_row:
            self._has_many_in_a_row = False
            warn(
                f"Rank {this_rank()} has dropped {MANY_DROPS} backward passes in a row, so its data is not being "
                "learned. Look for NaN in that rank's data and weights. If the passes differ in size on purpose, "
                "raise the ratio in drop_outliers."
            )
