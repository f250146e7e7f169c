"""What a `Clipper` did in one step."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class ClipReport:
    """0-dim tensors on the parameters' device, equal on all ranks that the call joins.

    Attributes:
        total_norm: The global norm before clipping, after unscaling.
        finite: Whether that norm is finite. If not, nothing was clipped, and `step` skipped the optimizers.
        clipped: Whether the rule changed any gradient of the model.
        scale: The factor that all gradients got. `None` for `Value` and `AGC`.
        threshold: The norm above which this step clips. `None` for `Value` and `AGC`.
    """

    total_norm: Tensor
    finite: Tensor
    clipped: Tensor
    scale: Tensor | None = None
    threshold: Tensor | None = None

    def as_dict(self) -> dict[str, float | bool]:
        """The fields that the rule has, as Python numbers. This waits for the device, once."""
        fields = {name: value for name, value in vars(self).items() if value is not None}
        numbers = torch.stack([value.double() for value in fields.values()]).tolist()
        return {
            name: bool(number) if value.dtype == torch.bool else number
            for (name, value), number in zip(fields.items(), numbers, strict=True)
        }
