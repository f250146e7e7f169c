"""Warnings for a run that looks alive and is not."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from distclip import _compat
from distclip._kernels.dispatch import on_host
from distclip._layout.layout import Layout

# A GradScaler that starts at 2**16 halves its way down to 1 in 16 skipped steps, so fewer would be a false alarm.
MANY_SKIPS = 20


class Watchdog:
    def __init__(self) -> None:
        self._gradients_settled = False
        self._skips_reported = False
        self._in_flight: tuple[Tensor, torch.Event] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_in_flight": None}  # An event cannot be pickled.

    def see_gradients(self, layout: Layout) -> None:
        if self._gradients_settled:
            return
        self._gradients_settled = True
        # A stage without parameters, or a rank with empty shards, has every right to have no gradient.
        expects = layout.is_plain or any(p.requires_grad and _compat.local(p).numel() for p in layout.params)
        if expects and all(param.grad is None for param in layout.params):
            warnings.warn(
                "None of this Clipper's parameters has ever had a gradient. Clip after the backward pass, and pass "
                "the model itself: fully_shard replaces the parameters that were taken from it earlier.",
                stacklevel=2,
            )

    def see_skips(self, in_a_row: Tensor) -> None:
        if torch.compiler.is_compiling():
            return
        count = int(in_a_row) if on_host(in_a_row) else self._earlier_count(in_a_row)
        if count is None:
            return
        if count >= MANY_SKIPS and not self._skips_reported:
            warnings.warn(
                f"The gradient norm was not finite in {count} steps in a row, and all were skipped: the model is not "
                "learning. Look for NaN in the data and the weights, or lower the learning rate.",
                RuntimeWarning,
                stacklevel=2,
            )
        self._skips_reported = count >= MANY_SKIPS

    def _earlier_count(self, in_a_row: Tensor) -> int | None:
        """Copy the count to the host in the background, and return an earlier step's once it has arrived."""
        if type(in_a_row) is not Tensor or in_a_row.is_meta:
            return None
        count = None
        if self._in_flight is not None:
            copy, arrived = self._in_flight
            if not arrived.query():
                return None
            count = int(copy)
        copy, arrived = in_a_row.to("cpu", non_blocking=True), torch.Event(in_a_row.device)
        arrived.record(torch.accelerator.current_stream(in_a_row.device))
        self._in_flight = copy, arrived
        return count
