"""Apply: the one place where decisions become writes to the local gradients."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from distclip._engine.gradients import Gradients
from distclip._engine.survey import Scope, Survey


class Write(NamedTuple):
    """A multiplication, or a clamp. A clamp follows all multiplications in its scope."""

    scope: Scope
    factor: Tensor | None = None  # 0-dim for the whole scope, else one for each entry of the call, or each row
    rows: bool = False
    bound: float | None = None
    only_if: Tensor | None = None  # false where a clamp is known to change nothing


def apply_(survey: Survey, grads: Gradients, writes: list[Write], allowed: Tensor | None = None) -> None:
    """Carry out the writes, if the 0-dim `allowed` holds. Factors multiply, so all of them take one pass."""
    factor = product(survey, writes)
    by_row = [write.factor for write in writes if write.rows and write.factor is not None]
    if by_row:
        by_row += [] if factor is None else [survey.per_row(factor) if factor.ndim else factor]
        factor = functools.reduce(torch.mul, by_row)
    if factor is not None:
        factor = factor if allowed is None else factor.where(allowed, 1)
        (grads.units(survey.entries, bool(by_row)) if factor.ndim else grads.all()).scale_(factor)
    for scope, _, _, bound, only_if in writes:
        if bound is not None:
            batch = grads.all() if scope is None else grads.some(survey.entries, survey.members(scope))
            batch.clamp_(bound, allowed if only_if is None else only_if if allowed is None else only_if & allowed)


def product(survey: Survey, writes: list[Write]) -> Tensor | None:
    """What the writes multiply by, rows apart: one factor, or one for each entry."""
    by_group: dict[int, dict[int, Tensor]] = {}
    factors = []
    for scope, factor, rows, _, _ in writes:
        if factor is None or rows:
            continue
        if scope is None or factor.ndim:
            factors.append(factor)
        else:
            own = by_group.setdefault(scope.partition, {})
            own[scope.place] = own[scope.place] * factor if scope.place in own else factor
    for partition, own in by_group.items():
        one = torch.ones((), dtype=torch.float64, device=survey.device)
        table = torch.stack([own.get(place, one) for place in range(survey.radices[partition])])
        factors.append(table.index_select(0, survey.indices(survey.labels[partition])))
    return functools.reduce(torch.mul, factors) if factors else None
