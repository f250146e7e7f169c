"""Some of a table's parameters as a table of their own, for a call that takes the model piece by piece."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from distclip._layout.rows import Key
from distclip._layout.sharding import Sharding
from distclip._layout.sources import Source
from distclip._layout.table import ParameterTable


class TableParts:
    """What all parts of one table share, so that each costs only as much as it is large."""

    def __init__(self, table: ParameterTable) -> None:
        self.table = table
        self.device = table.result_device()
        self.dtypes = table.dtypes()
        others = [*table.buckets.items()][1:]  # Most models have one sharding, and need no look at each tensor.
        self._shardings = {id(param): number for number, (_, params) in enumerate(others, 1) for param in params}
        self._selected: dict[int, set[Key]] = {}

    def part(self, params: list[Tensor], stepped_only: list[Tensor]) -> TablePart:
        members = [params]
        if self._shardings:
            members = [[] for _ in self.table.buckets]
            for param in params:
                members[self._shardings.get(id(param), 0)].append(param)
        buckets = {sharding: some for sharding, some in zip(self.table.buckets, members, strict=True) if some}
        return TablePart(self, params, buckets, stepped_only)

    def select(self, label: str, entries: Sequence[Source | str]) -> set[Key]:
        if id(entries) not in self._selected:
            self._selected[id(entries)] = self.table.select(label, entries)
        return self._selected[id(entries)]


class TablePart(ParameterTable):
    """Its messages reach all ranks that the whole table's do, so they agree on a NaN in any part."""

    def __init__(
        self, parts: TableParts, params: list[Tensor], buckets: dict[Sharding, list[Tensor]], stepped_only: list[Tensor]
    ) -> None:
        whole = parts.table
        vars(self).update(vars(whole))
        self._parts = parts
        self.params = params
        self.buckets = buckets
        self.stepped_only = stepped_only
        self.stepped_only_shardings = [*whole.buckets, *whole.stepped_only_shardings]
        self._ids = None
        self._rows = None
        self._row_keys = None
        self._arrange_rows(whole._unitwise)

    def select(self, label: str, entries: Sequence[Source | str]) -> set[Key]:
        """It may also name rows of other parts."""
        return self._parts.select(label, entries)

    def dtypes(self) -> set[torch.dtype]:
        return self._parts.dtypes

    def result_device(self) -> torch.device:
        return self._parts.device
