"""`Metrics` sums over a `Clipper`'s calls. The sums change in place on the device, so a graph's replay adds to them."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from distclip._kernels import is_on, refuse_capture
from distclip._torch.modes import lasting_tensors


class Metrics:
    def __init__(self, values: Tensor | None = None) -> None:
        with lasting_tensors():
            self._set(torch.zeros(6, dtype=torch.float64, device="cpu") if values is None else values.clone())

    def _set(self, values: Tensor) -> None:
        # Each is a vector, since the compiler may drop a write to a 0-dim float64 on the CPU.
        self._sums = values[:5].clone()
        self._largest = values[5:].clone()
        self._one = values.new_ones(())

    @property
    def values(self) -> Tensor:
        """The numbers that `take_` unpacks."""
        return torch.cat([self._sums, self._largest])

    def move_(self, device: torch.device) -> None:
        if not is_on(self._sums, device):
            refuse_capture()
            with lasting_tensors():
                self._set(self.values.to(device))

    def add_(self, norm: Tensor, finite: Tensor, clipped: Tensor, skipped: Tensor) -> None:
        counted = norm.nan_to_num(0.0, 0.0, 0.0)
        self._sums.add_(torch.stack([self._one, counted, finite, clipped, skipped]))
        self._largest.clamp_min_(counted)

    def take_(self) -> dict[str, float]:
        """Read the sums, and start again."""
        steps, total, finite, clipped, skipped, largest = self.values.tolist()
        self._sums.zero_()
        self._largest.zero_()
        return {
            "steps": int(steps),
            "mean_norm": total / finite if finite else math.nan,
            "largest_norm": largest if finite else math.nan,
            "clipped_fraction": clipped / steps if steps else 0.0,
            "skipped": int(skipped),
        }
