"""A `Recorder` picks the norms that this rank writes to a `Clipper`'s record, and tells when a new file begins.

`writer.py` does the writing, and `record.py` puts the ranks' files together when they are read.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from distclip._history import format
from distclip._history.format import Column
from distclip._history.writer import RecordFile, this_job
from distclip._kernels import HostCopy, capturing
from distclip._layout.adapters import unwrapped
from distclip._layout.rows import Row
from distclip._layout.sharding import Axis, Sharding
from distclip._layout.table import ParameterTable

_MOST_REWINDS = 1000  # Without a limit, a loop could make a file for each step.
_SELDOM = 10  # A loop that repeats a number within fewer steps gives several calls one number, and has not rewound.


class HeldTensor(NamedTuple):
    """What this rank holds of one of the model's tensors, and who holds the rest."""

    row: Row
    name: str
    sharding: Sharding
    copies: tuple[Axis, ...]  # They include the group of a wrapper that replicates plain tensors.

    @property
    def groups(self) -> tuple[Axis, ...]:
        return *(cut.axis for cut in self.sharding.cuts), *self.copies


def shards_of(table: ParameterTable) -> list[HeldTensor]:
    """List what this rank holds, in the model's order."""
    replicas = table.replica_groups()
    names = table.labels()
    found = {}
    for sharding, params in table.buckets.items():
        for row in table.rows_of(params):
            copies = sharding.copies
            if id(row.param) in replicas:
                copies = (*copies, replicas[id(row.param)])
            found[row.key] = HeldTensor(row, names[row.key], sharding, copies)
    return [found[key] for key in names]


def class_name(model: nn.Module) -> str:
    return type(unwrapped(model)).__name__


def group_numbers(axes: Iterable[Axis]) -> dict[frozenset[int], int]:
    """A rank outside a mesh has groups without members, which are left out."""
    members = dict.fromkeys(axis.members for axis in axes if axis.members)
    return {ranks: number for number, ranks in enumerate(members)}


def columns_note(columns: Sequence[Column], groups: Iterable[frozenset[int]], held: Sequence[Column]) -> bytes:
    """The signature tells which ranks have `held` the same parameters, though some may write none of them."""
    signature = hashlib.sha256(repr([column[:2] for column in held]).encode()).hexdigest()[:12]
    return format.note(columns=columns, groups=[sorted(group) for group in groups], signature=signature)


class Recorder:
    """Nothing is written before the first step, since the integrations make clippers that never take one.

    Attributes:
        next_step: A copy of the ring's, kept on the host. Assigning an earlier one begins a new record.
    """

    def __init__(self, folder: Path, rule: str, by_rank: bool) -> None:
        self.folder = folder
        self.next_step = 0
        self._header = {"kind": "clipper", "rule": rule, "by_rank": by_rank}
        self._file: RecordFile | None = None
        self._last_step = -1
        self._rewinds = 0
        self._since_repeat = 0
        self._note = self._written_note = b""
        self._indices: list[int] = []  # This rank writes these columns of the ring.

    def prepare(self, table: ParameterTable, names: list[str], has_changed: bool) -> None:
        if capturing():
            raise RuntimeError(
                "A CUDA graph's replay runs no Python, so its steps would be missing from the record. "
                "Clip outside the graph, or pass `history` in place of `record`."
            )
        if self._note and not has_changed:
            return
        shards = shards_of(table)
        stage = 0 if table.pipeline is None else table.pipeline.position
        held = []
        for each in shards:
            expert = [axis.position for axis in each.sharding.private]
            held.append(Column(each.name, shard_index=(stage, *expert)))
        # The norms are whole, so the first of the ranks that share a tensor writes for all.
        firsts = [not any(axis.position for axis in each.groups) for each in shards]
        columns = [column for column, is_first in zip(held, firsts, strict=True) if is_first]
        groups = group_numbers(axis for each in shards for axis in each.groups)
        indices = {name: index for index, name in enumerate(names)}
        self._indices = [indices[column.name] for column in columns]
        models = [class_name(model) for model in table.modules or table.within]
        self._note = columns_note(columns, groups, held) + format.note(models=models)

    def append(self, call: Tensor, norms: Tensor) -> None:
        is_repeat = self.next_step == self._last_step
        is_rewound = self.next_step < self._last_step or (is_repeat and self._since_repeat >= _SELDOM)
        is_rewound &= self._rewinds < _MOST_REWINDS
        self._since_repeat = 0 if is_repeat else self._since_repeat + 1
        if self._file is None or self._file.pid != os.getpid() or is_rewound:
            self._file = RecordFile(self.folder, this_job(), **self._header)
            self._written_note = b""
            self._rewinds += is_rewound
        self._last_step = self.next_step
        self.next_step += 1
        note = b"" if self._note == self._written_note else self._note
        indices = self._indices
        self._written_note = self._note
        try:
            copy = HostCopy([call, norms])
        except RuntimeError as error:  # The meta device has no values to copy.
            self._file.fail(error)
            return

        def encode() -> bytes:
            fields, values = copy.lists()
            # `map` keeps this loop over all tensors out of Python, whose lock the training thread is waiting for.
            return note + format.row(fields, map(values.__getitem__, indices))

        self._file.append(encode, [copy])
