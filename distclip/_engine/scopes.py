"""`Scopes` knows which rows of the table each rule covers: those of its group, less those that it excludes.

`Bins` divides the total norm among the groups, so that one message carries all of their norms.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from distclip._engine.protocol import Group, Needs, Partition, Scope
from distclip._kernels import vector
from distclip._layout.rows import Key
from distclip._layout.sources import Selection
from distclip._layout.table import ParameterTable


class Scopes:
    """The constructor checks the rule's parameters against the table, so it comes before the first collective."""

    def __init__(self, table: ParameterTable, needs: Needs, device: torch.device) -> None:
        self._table = table
        self._device = device
        self._excluded = {id(entries): table.select("exclude", entries) for entries in needs.excludes}
        self._positions = {id(partition): self._find_groups(partition) for partition in needs.partitions}
        self._model_order: tuple[int, ...] | None = None
        self._members: dict[int, list[tuple[int, ...]]] = {}
        for scope in needs.clamps:
            require_real(table, None if scope is None else self.members(scope))

    def _find_groups(self, partition: Partition) -> tuple[int, ...]:
        positions: dict[Key, int] = {}
        for position, (name, entries) in enumerate(partition.items()):
            keys = self._table.select(f"The group {name!r}", entries)
            for key in keys & positions.keys():
                what = self._table.names().get(key, "A parameter")
                raise ValueError(f"{what} is in the groups {[*partition][positions[key]]!r} and {name!r}; pick one.")
            positions |= dict.fromkeys(keys, position)
        rest = len(partition)
        return tuple([positions.get(key, rest) for key in self._table.row_keys])

    def group_of_rows(self, partition: Partition) -> tuple[int, ...]:
        """The position of each row's group."""
        return self._positions[id(partition)]

    def members(self, scope: Scope) -> tuple[int, ...]:
        """The rows in a scope, in the model's order."""
        if self._model_order is None:
            self._model_order = tuple(self._table.model_order())
        if scope is None:
            return self._model_order
        if id(scope.partition) not in self._members:
            positions = self.group_of_rows(scope.partition)
            groups: list[list[int]] = [[] for _ in range(len(scope.partition) + 1)]
            for row in self._model_order:
                groups[positions[row]].append(row)
            self._members[id(scope.partition)] = [tuple(rows) for rows in groups]
        return self._members[id(scope.partition)][scope.position]

    def pick(self, values: Tensor, scope: Scope) -> Tensor:
        """Take a scope's entries from a value for each row, as a new vector in the order that a rule sees."""
        return values.index_select(0, self.indices(self.members(scope)))

    def spread(self, factors: Tensor, scope: Scope) -> Tensor:
        """Undo `pick`, and give 1 to the rows outside the scope."""
        return factors.new_ones(self._table.row_count).index_copy_(0, self.indices(self.members(scope)), factors)

    def for_each_unit(self, values: Tensor) -> Tensor:
        """Repeat each row's value for each of its units."""
        counts = self._table.unit_counts
        return values.repeat_interleave(self.indices(counts), output_size=sum(counts)) if counts else values

    def excluded(self) -> set[Key]:
        return set().union(*self._excluded.values())

    def confine(self, factors: Tensor, by_unit: bool, scope: Scope, exclude: Selection) -> Tensor:
        """Set to 1 the factors of the rows, or of their units, that are excluded or lie outside the scope."""
        if scope is None and not exclude:
            return factors
        table = self._table
        mask = torch.zeros(self._table.row_count, dtype=torch.bool, device=self._device)
        if exclude:
            keys = self._excluded.get(id(exclude))
            if keys is None:
                keys = table.select("exclude", exclude)
            mask = vector(tuple([key in keys for key in table.row_keys]), torch.bool, self._device)
        if scope is not None:
            outside = torch.ones_like(mask).index_fill_(0, self.indices(self.members(scope)), False)
            mask = mask | outside
        return factors.masked_fill(self.for_each_unit(mask) if by_unit else mask, 1)

    def indices(self, numbers: Sequence[int]) -> Tensor:
        return vector(tuple(numbers), torch.int64, self._device)


class Bins:
    """The total is a vector with a bin for each combination of groups, and a last one for an overflow in no group.

    A group's norm is then a sum of bins, and stays one after a rule has scaled another group that overlaps it. Without
    groups there is one bin.
    """

    def __init__(self, partitions: tuple[Partition, ...] = ()) -> None:
        self.partitions = partitions
        self._sizes = [len(partition) + 1 for partition in partitions]
        self.count = math.prod(self._sizes) + 1 if partitions else 1

    def of_rows(self, scopes: Scopes, rows: int) -> tuple[int, ...]:
        if len(self.partitions) == 1:
            return scopes.group_of_rows(self.partitions[0])
        bins = [0] * rows
        for size, partition in zip(self._sizes, self.partitions, strict=True):
            positions = scopes.group_of_rows(partition)
            bins = [before * size + position for before, position in zip(bins, positions, strict=True)]
        return tuple(bins)

    def of_group(self, total: Tensor, group: Group) -> Tensor:
        """A view of the group's bins."""
        index = next(index for index, partition in enumerate(self.partitions) if partition is group.partition)
        earlier_combinations = math.prod(self._sizes[:index])
        return total[:-1].view(earlier_combinations, self._sizes[index], -1).select(1, group.position)


def require_real(table: ParameterTable, rows: Sequence[int] | None = None) -> None:
    """Refuse to clamp complex gradients, in these rows or in any."""
    if any(dtype.is_complex for dtype in table.dtypes()):
        params = table.params if rows is None else [table.rows[row].param for row in rows]
        if any(param.is_complex() and param.requires_grad for param in params):
            raise RuntimeError("Complex gradients have no order to clamp by; clip their norm instead.")
