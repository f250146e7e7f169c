"""This file writes the rules' effects to the gradients, at the end of a step or before a later rule measures again."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from distclip._engine.local_gradients import LocalGradients
from distclip._engine.protocol import Effect, Group
from distclip._engine.scopes import Scopes
from distclip._torch.modes import memoised


def apply_(scopes: Scopes, grads: LocalGradients, effects: list[Effect], allowed: Tensor | None = None) -> None:
    """Write the effects, if the 0-dim `allowed` holds. The factors are multiplied into one pass, and clamps follow."""
    _scale_(scopes, grads, effects, allowed)
    for effect in effects:
        if effect.bound is not None:
            batch = grads.all() if effect.scope is None else grads.of_rows(scopes.members(effect.scope))
            conditions = [flag for flag in (allowed, effect.only_if) if flag is not None]
            only_if = functools.reduce(torch.logical_and, conditions) if conditions else None
            batch.clamp_(effect.bound, only_if)


def _scale_(scopes: Scopes, grads: LocalGradients, effects: list[Effect], allowed: Tensor | None) -> None:
    factor = product(scopes, effects)
    unit_factors = [effect.scale for effect in effects if effect.by_unit and effect.scale is not None]
    if unit_factors:
        if factor is not None:
            unit_factors.append(scopes.for_each_unit(factor) if factor.ndim else factor)
        factor = functools.reduce(torch.mul, unit_factors)
    if factor is None:
        return
    if allowed is not None:
        factor = factor.where(allowed, 1)
    if not factor.ndim:
        grads.all().scale_(factor)
        return
    differs_within_groups = any(effect.scale is not None and effect.scale.ndim for effect in effects)
    if differs_within_groups or grads.all().has_fused_writes():
        grads.units(unitwise=bool(unit_factors)).scale_(factor)
        return
    # torch's multi-tensor kernel takes one factor, so this launches it for each group and not for each tensor.
    for rows in _rows_by_groups(scopes, effects):
        grads.of_rows(rows).scale_(factor[rows[0]])


def product(scopes: Scopes, effects: list[Effect]) -> Tensor | None:
    """Multiply the effects' factors, apart from those on units. The result is one factor, or one for each row."""
    # For each partition's id, this holds one of its groups, and the factor of each group by its position.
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
            earlier = of_groups.get(scope.position)
            of_groups[scope.position] = factor if earlier is None else earlier * factor
    for scope, of_groups in by_group.values():
        one = torch.ones_like(of_groups[scope.position])
        by_position = torch.stack([of_groups.get(position, one) for position in range(len(scope.partition) + 1)])
        position_of_row = scopes.indices(scopes.group_of_rows(scope.partition))
        factors.append(by_position.index_select(0, position_of_row))
    return functools.reduce(torch.mul, factors) if factors else None


def _rows_by_groups(scopes: Scopes, effects: list[Effect]) -> tuple[tuple[int, ...], ...]:
    """Return the sets of rows that lie in the same groups, and so have one factor."""
    partitions = {id(effect.scope.partition): effect.scope.partition for effect in effects if effect.scope is not None}
    return _rows_alike(tuple([scopes.group_of_rows(partition) for partition in partitions.values()]))


@memoised
def _rows_alike(positions_in_each: tuple[tuple[int, ...], ...]) -> tuple[tuple[int, ...], ...]:
    alike: dict[tuple[int, ...], list[int]] = {}
    for row, positions in enumerate(zip(*positions_in_each, strict=True)):
        alike.setdefault(positions, []).append(row)
    return tuple(map(tuple, alike.values()))
