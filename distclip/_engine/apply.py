"""The one place where effects become writes: at the end of a step, or before a later rule measures again."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from distclip._engine.gradients import Gradients
from distclip._engine.protocol import Effect, Group
from distclip._engine.scopes import Scopes
from distclip._torch.modes import memoised


def apply_(scopes: Scopes, grads: Gradients, effects: list[Effect], allowed: Tensor | None = None) -> None:
    """Write, if the 0-dim `allowed` holds. Factors multiply, so all of them take one pass. Clamps follow."""
    factor = product(scopes, effects)
    by_unit = [effect.scale for effect in effects if effect.by_unit and effect.scale is not None]
    if by_unit:
        by_unit += [] if factor is None else [scopes.for_each_unit(factor) if factor.ndim else factor]
        factor = functools.reduce(torch.mul, by_unit)
    if factor is not None:
        factor = factor if allowed is None else factor.where(allowed, 1)
        if not factor.ndim:
            grads.all().scale_(factor)
        elif (
            any(effect.scale is not None and effect.scale.ndim for effect in effects) or grads.all().has_fused_writes()
        ):
            grads.units(bool(by_unit)).scale_(factor)
        else:  # torch's multi-tensor kernel takes one factor, and would otherwise be launched for each tensor.
            for rows in _rows_by_groups(scopes, effects):
                grads.of_rows(rows).scale_(factor[rows[0]])
    for effect in effects:
        if effect.bound is not None:
            batch = grads.all() if effect.scope is None else grads.of_rows(scopes.members(effect.scope))
            conditions = [flag for flag in (allowed, effect.only_if) if flag is not None]
            batch.clamp_(effect.bound, functools.reduce(torch.logical_and, conditions) if conditions else None)


def product(scopes: Scopes, effects: list[Effect]) -> Tensor | None:
    """What the effects multiply by, apart from those on units: one factor, or one for each row."""
    by_group: dict[int, tuple[Group, dict[int, Tensor]]] = {}
    factors = []
    for effect in effects:
        factor = effect.scale
        scope = effect.scope
        if factor is None or effect.by_unit:
            continue
        if scope is None or factor.ndim:
            factors.append(factor)
        else:
            _, of_groups = by_group.setdefault(id(scope.partition), (scope, {}))
            of_groups[scope.position] = of_groups[scope.position] * factor if scope.position in of_groups else factor
    for scope, of_groups in by_group.values():
        one = torch.ones_like(of_groups[scope.position])
        by_position = torch.stack([of_groups.get(position, one) for position in range(len(scope.partition) + 1)])
        factors.append(by_position.index_select(0, scopes.indices(scopes.group_of_rows(scope.partition))))
    return functools.reduce(torch.mul, factors) if factors else None


def _rows_by_groups(scopes: Scopes, effects: list[Effect]) -> tuple[tuple[int, ...], ...]:
    """The sets of rows that lie in the same groups, and so have one factor."""
    partitions = {id(effect.scope.partition): effect.scope.partition for effect in effects if effect.scope is not None}
    return _rows_alike(tuple([scopes.group_of_rows(partition) for partition in partitions.values()]))


@memoised
def _rows_alike(positions_in_each: tuple[tuple[int, ...], ...]) -> tuple[tuple[int, ...], ...]:
    alike: dict[tuple[int, ...], list[int]] = {}
    for row, positions in enumerate(zip(*positions_in_each, strict=True)):
        alike.setdefault(positions, []).append(row)
    return tuple(map(tuple, alike.values()))
