"""Warnings for a run that looks alive and is not."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from distclip._check import alerts
from distclip._history.names import about_nonfinite
from distclip._kernels import capturing
from distclip._layout.layout import Layout

# A GradScaler that starts at 2**16 halves its way down to 1 in 16 skipped steps, so fewer would be a false alarm.
MANY_SKIPS = 20


class Watchdog:
    """Remembers what a `Clipper` has warned of, so that it says each thing once."""

    _said: frozenset[str] = frozenset()
    _optimizers_settled = False

    def __init__(self) -> None:
        self._gradients_settled = False
        self._skips_reported = False
        self._in_flight: tuple[Tensor, torch.Event] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_in_flight": None}  # An event cannot be pickled.

    def see(self, layout: Layout, in_a_row: Tensor, messages: list[str]) -> None:
        """Look at a call that has sent its last message. `messages` are the warnings that others have for it."""
        if torch.compiler.is_compiling():
            return
        unexplained = self._about_gradients(layout)
        messages = messages or unexplained
        if new := [message for message in [*messages, *self._about_optimizers(layout)] if message not in self._said]:
            self._said |= set(new)
            alerts.warn(new)
        self._see_skips(layout, in_a_row)

    def _about_gradients(self, layout: Layout) -> list[str]:
        if self._gradients_settled:
            return []
        self._gradients_settled = True
        if any(param.grad is not None for param in layout.params):
            return []
        # A stage without parameters, a rank with empty shards and an expert without tokens may well have no gradient.
        shared = [param for sharding, params in layout.buckets.items() if not sharding.private for param in params]
        expects = layout.is_plain or any(
            piece.param.requires_grad and piece.value.numel() for piece in layout.pieces(shared)
        )
        if not expects:
            return []
        return [
            "None of this Clipper's parameters has ever had a gradient. Clip after the backward pass, and pass "
            "the model itself: fully_shard replaces the parameters that were taken from it earlier."
        ]

    def _about_optimizers(self, layout: Layout) -> list[str]:
        # Only at the first step: an optimizer with master weights may leave its own copies of the gradients behind.
        if self._optimizers_settled or not layout.watched:
            return []
        self._optimizers_settled = True
        if layout.holds_a_stepped_parameter or (layout.is_scattered and not layout.params):
            return []
        if all(param.grad is None for param in layout.watched):
            return []
        return [
            "The optimizers step on gradients of which this Clipper holds none, so the step is not clipped. "
            "With master weights, give the Clipper the masters, and clip after their gradients are copied."
        ]

    def _see_skips(self, layout: Layout, in_a_row: Tensor) -> None:
        count = self._earlier_count(in_a_row)
        if count is None:
            return
        is_news, self._skips_reported = count >= MANY_SKIPS and not self._skips_reported, count >= MANY_SKIPS
        if is_news:
            message = (
                f"{count} steps in a row were skipped, so the model is not learning. Where the norm is not finite, "
                "look for NaN in the data and the weights, or lower the learning rate; else raise the threshold. "
                + about_nonfinite(layout)
            )
            alerts.warn([message], RuntimeWarning)

    def _earlier_count(self, in_a_row: Tensor) -> int | None:
        """Copy the count to the host in the background, and return an earlier step's once it has arrived."""
        if type(in_a_row) is not Tensor or in_a_row.is_meta or capturing():
            return None
        if in_a_row.is_cpu:
            return int(in_a_row)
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
