"""A record, put together from its ranks' files."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distclip._history.format import CALL_FIELDS, Fate, Mark
from distclip._history.history import History, LoadedCalls, RankSeries
from distclip._history.reader import RankFile
from distclip._history.shards import ModelTensors, optimizers_are_disjoint, tensors_in
from distclip._history.snapshot import ABSENT, FIELDS, Snapshot
from distclip._pickles import old_names_of
from distclip._util.formulas import norm_of_norms
from distclip._util.wording import distinct_names, printable

_CHUNK = 2**20  # norms that are widened at once


class Owner(NamedTuple):
    """The first rank that holds one of a record's tensors, and what it knows of it."""

    rank: int
    name: str
    shape: tuple[int, ...] | None  # None: a Clipper's record does not say


class Record:
    """The files are loaded, of different ranks, and in the ranks' order. `absent` ranks have no file in the launch."""

    def __init__(self, files: Sequence[RankFile], absent: set[int]) -> None:
        self.files = files
        partners = set[int]().union(*{group for file in files for group in file.groups})
        self.missing = sorted((absent | partners) - {file.rank for file in files})

        steps = max(files, key=len).field("step")
        for file in files:
            own = file.field("step")
            steps = torch.cat([steps, own[~torch.isin(own, steps)]])
        ordered, order = steps.sort()
        self.indices = [order[torch.searchsorted(ordered, file.field("step"))] for file in files]  # of each file's rows
        calls = steps.new_zeros(len(steps), len(FIELDS))
        for file, indices in reversed([*zip(files, self.indices, strict=True)]):
            calls[indices] = torch.stack([file.field(name) for name in FIELDS], 1)
        self.snapshot = Snapshot(calls, [], torch.arange(len(steps)), torch.empty(0))
        self.owners: list[Owner] = []  # for each of the snapshot's names
        self.tensors: ModelTensors | None = None  # for a watched script
        self.received = torch.full_like(steps, math.nan)  # the norm that its optimizers got in each step
        self._sums: dict[object, Tensor] = {}
        if files[0].kind == "run":
            self._add_up_shards()
            self._add_up_calls()
        else:
            self._collect_whole_norms()
        ranks = [
            RankSeries(file.rank, file.signature, indices, file.field("own"), file.field("dropped"))
            for file, indices in zip(files, self.indices, strict=True)
        ]
        recording = LoadedCalls(self.snapshot, ranks, self.missing, files[0].world, is_of_run=files[0].kind == "run")
        self.ranks_at = recording.ranks_at
        self.history = History(recording, printable(files[0].rule), files[0].by_rank)

    def _collect_whole_norms(self) -> None:
        owners: dict[object, Owner] = {}
        for file in self.files:
            for column in (column for columns in file.column_lists for column in columns):
                owners.setdefault((column.name, column.shard_index), Owner(file.rank, column.name, None))
        numbers = {key: number for number, key in enumerate(owners)}
        matrix = self._new_matrix([*owners.values()])
        for file, indices in zip(self.files, self.indices, strict=True):
            for version, columns in enumerate(file.column_lists):
                targets = torch.tensor(
                    [numbers[column.name, column.shard_index] for column in columns], dtype=torch.int64
                )
                for rows, norms in file.norms(version):
                    matrix[indices[rows, None], targets] = norms

    def _add_up_shards(self) -> None:
        self.tensors = tensors = tensors_in(self.files)
        owners: dict[int, Owner] = {}
        for file, numbers in zip(self.files, tensors.tensor_of, strict=True):
            for column, number in zip(file.columns, numbers, strict=True):
                if number not in owners:
                    owners[number] = Owner(file.rank, column.name, column.shape)
        matrix = self._new_matrix([*owners.values()])
        orders = self.snapshot.field("order")
        is_partitioned = optimizers_are_disjoint(self.files, tensors)
        for index, (file, indices) in enumerate(zip(self.files, self.indices, strict=True)):
            counted = torch.tensor(tensors.is_counted[index], dtype=torch.bool)
            targets = torch.tensor(tensors.tensor_of[index], dtype=torch.int64)[counted]
            share = file.marked(Mark.PARTITIONED).double()  # of what this rank's optimizers got, that counts here
            is_all_counted = bool(counted.all())
            if len(targets):
                for rows, norms in file.norms():
                    cells = indices[rows, None], targets
                    total = norms if is_all_counted else norms[:, counted]
                    if index > 0:  # Earlier files may hold other shards.
                        parts = torch.stack([matrix[cells].clamp_min_(0), total], -1)
                        total = norm_of_norms(parts, orders[cells[0]]).float()
                    matrix[cells] = total
                    share[rows] = 1.0 if is_all_counted else _share(norms, counted, orders[indices[rows]])
            self._add_received(file, indices, torch.ones_like(share) if is_partitioned else share)
        self.snapshot.field("norm").copy_(self.norm_of(range(len(owners))))

    def _add_received(self, file: RankFile, indices: Tensor, share: Tensor) -> None:
        rows = file.marked(Mark.STEPPED) & (share > 0)
        steps = indices[rows]
        so_far = self.received[steps].nan_to_num(0.0, math.inf)
        part = (file.field("received") * share)[rows].nan_to_num(math.inf, math.inf)
        self.received[steps] = norm_of_norms(torch.stack([so_far, part], -1), self.snapshot.field("order")[steps])

    def _add_up_calls(self) -> None:
        """Each rank has judged its own calls, except where their norm was still in parts."""
        clipped, scale, threshold, norm = map(self.snapshot.field, ("clipped", "scale", "threshold", "norm"))
        for file, indices in zip(self.files, self.indices, strict=True):
            clipped[indices] = torch.maximum(clipped[indices], file.field("clipped"))
            scale[indices] = scale[indices].where((scale[indices] - file.field("scale")).abs() < 1e-3, math.nan)
        for file, indices in zip(self.files, self.indices, strict=True):
            for sites, rows, values in file.patterns:
                for call, site in enumerate(sites):
                    if site.partial and site.fate != Fate.LATE:
                        used = self.call_sum(site.partial, call, "norm", site.order)[indices[rows]]
                        used = used.where(~used.isnan(), norm[indices[rows]])
                        clips = indices[rows][used > values[:, call, CALL_FIELDS.index("limit")]]
                        clipped[clips] = 1
                        scale[clips] = threshold[clips] / norm[clips]

    def _new_matrix(self, owners: list[Owner]) -> Tensor:
        matrix = torch.full((len(self.snapshot.calls), len(owners)), ABSENT, dtype=torch.float32)
        # Stages and experts often have the same names.
        names = distinct_names([each.name for each in owners], lambda at: f"{owners[at].name} (rank {owners[at].rank})")
        self.owners = owners
        self.snapshot = self.snapshot._replace(names=names, matrix=matrix)
        return matrix

    def norm_of(self, tensors: Sequence[int]) -> Tensor:
        """The norm of these tensors together, in every step."""
        chosen = torch.tensor(tensors, dtype=torch.int64)
        size = max(_CHUNK // max(len(tensors), 1), 1)
        chunks = zip(self.snapshot.matrix.split(size), self.snapshot.field("order").split(size), strict=True)
        return torch.cat([norm_of_norms(rows.index_select(1, chosen).clamp_min_(0), orders) for rows, orders in chunks])

    def call_sum(self, ranks: Sequence[int], call: int, field: str, order: float) -> Tensor:
        """A norm from the parts that these ranks give for their call of this number. NaN where a part is missing."""
        key = tuple(ranks), call, field, order
        if key not in self._sums:
            total, count = torch.zeros(2, len(self.snapshot.calls), dtype=torch.float64)
            wanted = set(ranks)
            for file, indices in zip(self.files, self.indices, strict=True):
                if file.rank not in wanted:
                    continue
                for sites, rows, values in file.patterns:
                    if call < len(sites):
                        part = values[:, call, CALL_FIELDS.index(field)].double()
                        at = indices[rows]
                        total[at] = norm_of_norms(torch.stack([total[at], part], -1), order)
                        count[at] += 1
            self._sums[key] = total.where(count == len(wanted), math.nan)
        return self._sums[key]


def _share(norms: Tensor, counted: Tensor, orders: Tensor) -> Tensor:
    """For each row, the norm of the counted columns over that of all. Clipping by a total norm keeps that share."""
    return (norm_of_norms(norms[:, counted], orders) / norm_of_norms(norms, orders)).nan_to_num(1.0)


__getattr__ = old_names_of(__name__)
