"""Running sums over a `Clipper`'s calls. They change in place on the device, so that a graph's replay adds to them."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from distclip._rules.state import is_on, refuse_capture
from distclip._torch.modes import lasting_tensors


class Tally:
    def __init__(self) -> None:
        # The sums, the largest norm and a constant 1. The compiler may drop a write to a 0-dim float64 on the CPU.
        self._tensors: list[Tensor] = []

    def move_(self, device: torch.device) -> None:
        if self._tensors and is_on(self._tensors[0], device):
            return
        refuse_capture()
        with lasting_tensors():
            kept = self._tensors or [
                torch.full(shape, value, dtype=torch.float64, device=device)
                for shape, value in (((5,), 0), ((1,), 0), ((), 1))
            ]
            self._tensors = [tensor.to(device) for tensor in kept]

    def add_(self, norm: Tensor, finite: Tensor, clipped: Tensor, skipped: Tensor) -> None:
        sums, largest, one = self._tensors
        counted = norm.nan_to_num(0.0, 0.0, 0.0)
        sums.add_(torch.stack([one, counted, finite, clipped, skipped]))
        largest.clamp_min_(counted)

    def take_(self) -> dict[str, float]:
        """Read the sums, and start again."""
        steps = total = finite = clipped = skipped = most = 0.0
        if self._tensors:
            sums, largest, _ = self._tensors
            steps, total, finite, clipped, skipped, most = torch.cat([sums, largest]).tolist()
            sums.zero_()
            largest.zero_()
        return {
            "steps": int(steps),
            "mean_norm": total / finite if finite else math.nan,
            "largest_norm": most if finite else math.nan,
            "clipped_fraction": clipped / steps if steps else 0.0,
            "skipped": int(skipped),
        }
