"""A record, put together from its ranks' files."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from distclip._history import explanation
from distclip._history.format import CALL_FIELDS
from distclip._history.history import History, place_of
from distclip._history.names import printable
from distclip._history.reader import RankFile
from distclip._history.shards import Tensors, distinct_names, tensors_in
from distclip._history.snapshot import ABSENT, FIELDS, Snapshot
from distclip._history.spikes import RankNorm

_CHUNK = 2**20  # norms that are widened at once


class StoredHistory(History):
    """The files are loaded, of different ranks, and in the ranks' order. `absent` ranks have no file in the start."""

    def __init__(self, files: Sequence[RankFile], absent: set[int]) -> None:
        self.files, self._rule, self._keeps_own_norm = files, printable(files[0].rule), files[0].by_rank
        partners = set[int]().union(*{group for file in files for group in file.groups})
        self.missing = sorted((absent | partners) - {file.rank for file in files})

        steps = max(files, key=len).field("step")
        for file in files:
            steps = torch.cat([steps, (own := file.field("step"))[~torch.isin(own, steps)]])
        ordered, order = steps.sort()
        self.places = [order[torch.searchsorted(ordered, file.field("step"))] for file in files]  # of each file's rows
        calls = steps.new_zeros(len(steps), len(FIELDS))
        for file, places in reversed([*zip(files, self.places, strict=True)]):
            calls[places] = torch.stack([file.field(name) for name in FIELDS], 1)
        self.snapshot = Snapshot(calls, [], torch.arange(len(steps)), torch.empty(0))
        self.tensors: Tensors | None = None  # for a watched script
        self._sums: dict[object, Tensor] = {}
        if files[0].kind == "run":
            self._add_up_shards()
            self._add_up_calls()
        else:
            self._collect_whole_norms()

    @property
    def next_step(self) -> int:
        """The number after that of the last step."""
        return self.snapshot.call(-1).step + 1

    @next_step.setter
    def next_step(self, step: int) -> None:
        raise AttributeError("A history from read_records takes no more steps; assign next_step on a Clipper's.")

    def _collect_whole_norms(self) -> None:
        owners: dict[object, tuple[str, int]] = {}
        for file in self.files:
            for column in (column for columns in file.column_lists for column in columns):
                owners.setdefault((column.name, column.place), (column.name, file.rank))
        numbers, matrix = {key: number for number, key in enumerate(owners)}, self._new_matrix([*owners.values()])
        for file, places in zip(self.files, self.places, strict=True):
            for version, columns in enumerate(file.column_lists):
                targets = torch.tensor([numbers[column.name, column.place] for column in columns], dtype=torch.int64)
                for rows, norms in file.norms(version):
                    matrix[places[rows, None], targets] = norms

    def _add_up_shards(self) -> None:
        self.tensors = tensors = tensors_in(self.files)
        owners: dict[int, tuple[str, int]] = {}
        for file, numbers in zip(self.files, tensors.tensor_of, strict=True):
            for column, number in zip(file.columns, numbers, strict=True):
                owners.setdefault(number, (column.name, file.rank))
        matrix, orders = self._new_matrix([*owners.values()]), self.snapshot.field("order")
        for index, (file, places) in enumerate(zip(self.files, self.places, strict=True)):
            counted = torch.tensor(tensors.is_counted[index], dtype=torch.bool)
            targets = torch.tensor(tensors.tensor_of[index], dtype=torch.int64)[counted]
            for rows, norms in file.norms() if len(targets) else ():
                cells = places[rows, None], targets
                matrix[cells] = _joined(matrix[cells].clamp_min_(0), norms[:, counted], orders[cells[0]])
        self.snapshot.field("norm").copy_(self.norm_of(range(len(owners))))

    def _add_up_calls(self) -> None:
        """Each rank has judged its own calls, except where their norm was still in parts."""
        clipped, scale, threshold, norm = map(self.snapshot.field, ("clipped", "scale", "threshold", "norm"))
        for file, places in zip(self.files, self.places, strict=True):
            clipped[places] = torch.maximum(clipped[places], file.field("clipped"))
            scale[places] = scale[places].where((scale[places] - file.field("scale")).abs() < 1e-3, math.nan)
        for file, places in zip(self.files, self.places, strict=True):
            for sites, rows, values in file.patterns:
                for call, site in enumerate(sites):
                    if site.partial:
                        used = self.call_sum(site.partial, call, "norm", site.order)[places[rows]]
                        used = used.where(~used.isnan(), norm[places[rows]])
                        clips = places[rows][used > values[:, call, CALL_FIELDS.index("limit")]]
                        clipped[clips], scale[clips] = 1, threshold[clips] / norm[clips]

    def _new_matrix(self, owners: list[tuple[str, int]]) -> Tensor:
        matrix = torch.full((len(self.snapshot.calls), len(owners)), ABSENT, dtype=torch.float32)
        self.snapshot = self.snapshot._replace(names=distinct_names(owners), matrix=matrix)
        return matrix

    def norm_of(self, tensors: Sequence[int]) -> Tensor:
        """The norm of these tensors together, in every step."""
        matrix, orders = self.snapshot.matrix, self.snapshot.field("order")
        if not tensors:
            return torch.zeros_like(orders)
        chosen, size, parts = torch.tensor(tensors), max(_CHUNK // len(tensors), 1), []
        for rows, powers in zip(matrix.split(size), orders.split(size), strict=True):
            norms = rows.index_select(1, chosen).clamp_min_(0).double()
            part = torch.empty_like(powers)
            for order in powers.unique().tolist():
                part = torch.linalg.vector_norm(norms, order, 1).where(powers == order, part)
            parts.append(part)
        return torch.cat(parts)

    def call_sum(self, ranks: Sequence[int], call: int, field: str, order: float) -> Tensor:
        """A norm from the parts that these ranks give for their call of this number. NaN where a part is missing."""
        key = tuple(ranks), call, field, order
        if key not in self._sums:
            total, count = torch.zeros(2, len(self.snapshot.calls), dtype=torch.float64)
            wanted = set(ranks)
            for file, places in zip(self.files, self.places, strict=True):
                for sites, rows, values in file.patterns if file.rank in wanted else ():
                    if call < len(sites):
                        part, at = values[:, call, CALL_FIELDS.index(field)].double(), places[rows]
                        total[at] = _joined(total[at], part, total.new_tensor(order))
                        count[at] += 1
            self._sums[key] = total.where(count == len(wanted), math.nan)
        return self._sums[key]

    def ranks_at(self, place: int) -> list[RankNorm]:
        """Those whose files have the step."""
        found = []
        for file, places in zip(self.files, self.places, strict=True):
            for row in (places == place).nonzero().flatten().tolist():
                series, dropped = (file.field("step"), file.field("own")), int(file.field("dropped")[row])
                found.append(RankNorm.at(file.rank, row, *series, dropped, file.signature))
        return found

    def _snapshot(self, step: int | None = None) -> Snapshot:
        return self.snapshot

    def _known_ranks(self, snapshot: Snapshot, place: int) -> list[RankNorm]:
        return self.ranks_at(place)

    def _own_norms(
        self, snapshot: Snapshot, step: int | None, group: dist.ProcessGroup | None
    ) -> tuple[int, list[RankNorm]]:
        if not self._keeps_own_norm:
            cure = "leave out --no-by-rank" if self.tensors else "make the Clipper with by_rank=True"
            raise ValueError(f"Ranks' own norms were not kept; {cure}.")
        place = place_of(snapshot, step)
        return snapshot.call(place).step, self.ranks_at(place)

    def _members(self, ranks: list[RankNorm], group: dist.ProcessGroup | None) -> list[int]:
        return list(range(self.files[0].world)) if group is None else dist.get_process_group_ranks(group)

    def _remarks(self, snapshot: Snapshot, place: int, ranks: list[RankNorm]) -> list[str]:
        lines = explanation.about_drops(ranks)
        if lacking := {*self.missing, *(file.rank for file in self.files)} - {one.rank for one in ranks}:
            lines.append(f"This step is missing for {explanation.rank_list(lacking)}, so a part may be left out.")
        return lines


def _joined(one: Tensor, other: Tensor, orders: Tensor) -> Tensor:
    """The norm of two parts, from theirs."""
    if (orders == 2).all():
        return torch.hypot(one, other)
    powers = (one.double().pow(orders) + other.double().pow(orders)).pow(1 / orders).to(one.dtype)
    return torch.maximum(one, other).where(orders == math.inf, powers)
