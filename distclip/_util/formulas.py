"""These are the formulas on norms that the functions, the rules and the records share."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def norm_of_norms(norms: Tensor, order: float | Tensor) -> Tensor:
    """The float64 norm of a whole, from its parts' norms along the last dimension. Each row may have its own order."""
    norms = norms.double()
    if not norms.shape[-1]:
        return norms.sum(-1)
    if not isinstance(order, Tensor):
        total: Tensor = torch.linalg.vector_norm(norms, order, dim=-1)
        return total
    first, *others = order.unique().tolist() or [2.0]
    total = norm_of_norms(norms, first)
    for one_order in others:
        total = norm_of_norms(norms, one_order).where(order == one_order, total)
    return total


def clip_factor(limit: float | Tensor, norm: Tensor) -> Tensor:
    """Return torch's factor for a norm that is above its limit."""
    return limit / (norm + 1e-6)


def agc_factors(norms: Tensor, weight_norms: Tensor, clip: float, pmin: float) -> Tensor:
    """What adaptive gradient clipping multiplies each gradient by."""
    # A NaN weight, or an infinite `clip` on zero weights, sets no limit. It must not spread to a sound gradient.
    limits = (weight_norms.clamp(min=pmin) * clip).nan_to_num(math.inf, math.inf)
    # In a tensor's own dtype, this rounds as the usual foreach expression does.
    return (norms / limits).reciprocal().masked_fill(norms <= limits, 1)
