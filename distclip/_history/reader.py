"""One rank's file of a record."""

from __future__ import annotations

import json
import struct
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from distclip._history import format
from distclip._history.format import CALL_FIELDS, ROW_FIELDS, CallSite, Column, OptimizerSummary, RecordError, RunFields
from distclip._layout.fingerprints import Fingerprints
from distclip._util.wording import printable

_FIXED = format.WIDE.size + 4 * (len(ROW_FIELDS) - 2)  # the bytes that all rows begin with
_PATTERN = struct.Struct(f"<{format.WIDE.size + 4 * (ROW_FIELDS.index('pattern') - 2)}xf")
_NEW_IN_2 = format.floats(RunFields()[2:])  # the fields that a row of format 1 lacks
_LARGEST_WORLD = 2**20
_LAST_TIME = 2**35  # seconds, which is in the year 3058
_LAST_STEP = 2**54
_CHUNK = 2**22  # bytes of norms that are read at once


class Pattern(NamedTuple):
    """The steps of a file in which a watched script made the same calls."""

    sites: list[CallSite]
    rows: Tensor
    values: Tensor  # by row, by call, and by each of `CALL_FIELDS`


class Remark(NamedTuple):
    """Something that a rank of a watched script could tell by itself."""

    name: str
    where: str
    details: list[str]


class RankFile:
    """Making one reads up to the first row, which is enough to sort files into records. `load` reads the rest.

    A job may still be writing, so all reads stop at the size that the file had at first.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.kind = ""  # Without a kind, the file ends before its header does.
        self.first_row: tuple[float, ...] = ()  # its step and its norm
        self.signature = ""
        self.groups: list[tuple[int, ...]] = []
        self.remarks: list[Remark] = []
        self.column_lists: list[list[Column]] = []  # A model may change.
        with self._opened() as file:
            self._size = file.seek(0, 2)
            self.version = format.read_version(file) or format.VERSION
            self.files_of_process = format.read_end(file, self._size)  # None: the file has no end
            for kind, _, payload in format.frames(file, self._size):
                if kind == format.ROW:
                    self.first_row = format.WIDE.unpack_from(payload)
                    break
                if kind == format.NOTE:
                    self._take_first(json.loads(payload))

    def _take_first(self, note: dict[str, Any]) -> None:
        if not self.kind:
            self._take_header(note)
        elif "columns" in note:
            self.signature = str(note["signature"])
            self.groups = [tuple(map(int, ranks)) for ranks in note["groups"]]
        elif "remark" in note:
            self.remarks.append(Remark(str(note["remark"]), str(note["where"]), [*map(str, note["names"])]))

    def _take_header(self, note: dict[str, Any]) -> None:
        self.kind = str(note["kind"])
        self.job = str(note["start" if self.version == 1 else "job"])
        self.launch = str(note.get("launch", self.job))
        self.script = str(note.get("script", ""))
        self.process = str(note.get("process", ""))
        self.id = str(note["id"])
        self.rule = str(note["rule"])
        self.rank = int(note["rank"])
        self.world = int(note["world"])
        self.time = float(note["time"])
        self.by_rank = bool(note["by_rank"])
        if not 0 <= self.rank < self.world <= _LARGEST_WORLD:
            raise RecordError("has a rank or a world size that cannot be right; move it away")
        if not 0 <= self.time <= _LAST_TIME:
            raise RecordError("has a time that cannot be right; move it away")

    def load(self) -> None:
        """Read all but the parameters' norms, which are left to `norms`."""
        self.column_lists = []
        self.fingerprint_step = -1
        self._fingerprints = array("f")
        self.models: list[str] = []
        self.receipts: set[OptimizerSummary] = set()
        self.checksums: dict[int, dict[int, int]] = {}  # of the weights, by column and by step
        lacking = _NEW_IN_2 if self.version == 1 else b""
        calls_at = _FIXED - len(lacking)
        fixed = bytearray()
        offsets = array("q")  # of each row's norms
        lists = array("q")  # each row's index in `column_lists`
        sites: dict[int, list[CallSite]] = {0: []}
        calls: dict[int, tuple[array[int], bytearray]] = {}  # the rows and the values of each pattern
        retracted: list[int] = []
        with self._opened() as file:
            for kind, offset, payload in format.frames(file, self._size):
                if kind == format.ROW:
                    pattern = int(_PATTERN.unpack_from(payload)[0])
                    norms_at = calls_at + 4 * len(CALL_FIELDS) * len(sites[pattern])
                    if len(payload) != norms_at + 4 * len(self.column_lists[-1]):
                        raise format.damaged(offset)
                    if pattern:
                        rows, values = calls.get(pattern) or calls.setdefault(pattern, (array("q"), bytearray()))
                        rows.append(len(offsets))
                        values += payload[calls_at:norms_at]
                    fixed += payload[:calls_at] + lacking
                    offsets.append(offset + norms_at)
                    lists.append(len(self.column_lists) - 1)
                elif kind == format.FINGERPRINTS:
                    (self.fingerprint_step,) = struct.unpack_from("<q", payload)
                    self._fingerprints = array("f", payload[8:])
                elif kind != format.NOTE:
                    continue
                elif "columns" in (note := json.loads(payload)):
                    self.column_lists.append([Column(str(name), *map(tuple, rest)) for name, *rest in note["columns"]])
                elif "pattern" in note:
                    sites[note["pattern"]] = [CallSite(*site) for site in note["calls"]]
                elif "models" in note:
                    self.models = [*map(str, note["models"])]
                elif "receipts" in note:
                    names, size, what, model = note["receipts"]
                    self.receipts.add(OptimizerSummary(tuple(map(str, names)), int(size), str(what), str(model)))
                elif "checksums" in note:
                    for column, checksum in note["checksums"]:
                        self.checksums.setdefault(int(column), {})[int(note["step"])] = int(checksum)
                elif "retract" in note and offsets:
                    last_step = format.WIDE.unpack_from(fixed, len(fixed) - _FIXED)[0]
                    if self.version == 1 or note["retract"] == last_step:  # A failed write may have lost that row.
                        retracted.append(len(offsets) - 1)
            steps = _tensor(fixed, torch.float64).view(-1, _FIXED // 8)[:, 0]
            if not ((steps >= 0) & (steps <= _LAST_STEP) & (steps == steps.floor())).all():
                raise RecordError("has a step number that cannot be right; move it away")
        self._fixed = _tensor(fixed, torch.float32).view(-1, _FIXED // 4)
        self._offsets = _tensor(offsets, torch.int64)
        self._lists = _tensor(lists, torch.int64)
        self.patterns: list[Pattern] = []
        for pattern, (rows, values) in calls.items():
            table = _tensor(values, torch.float32).view(len(rows), -1, len(CALL_FIELDS))
            self.patterns.append(Pattern(sites[pattern], _tensor(rows, torch.int64), table))
        self._keep_rows(_latest(steps, retracted))

    def keep_steps(self, steps: Tensor) -> None:
        """Forget all others, so that their norms are never read."""
        self._keep_rows(torch.isin(self.field("step"), steps).nonzero().flatten())

    def _keep_rows(self, kept: Tensor) -> None:
        renumbered = torch.full((len(self),), -1).index_copy_(0, kept, torch.arange(len(kept)))
        self._fixed = self._fixed[kept]
        self._offsets = self._offsets[kept]
        self._lists = self._lists[kept]
        patterns = []
        for sites, rows, values in self.patterns:
            indices = renumbered[rows]
            is_kept = indices >= 0
            if is_kept.any():
                patterns.append(Pattern(sites, indices[is_kept], values[is_kept]))
        self.patterns = patterns

    def __len__(self) -> int:
        return len(self._fixed)

    @property
    def columns(self) -> list[Column]:
        """The last ones. A watched script's never change."""
        return self.column_lists[-1]

    def field(self, name: str) -> Tensor:
        """One of `ROW_FIELDS` in every step, as float64."""
        index = ROW_FIELDS.index(name)
        return self._fixed.view(torch.float64)[:, index].clone() if index < 2 else self._fixed[:, index + 2].double()

    def marked(self, marks: int) -> Tensor:
        """Whether each step has one of these `Mark`s."""
        return self._fixed[:, ROW_FIELDS.index("marks") + 2].long() & int(marks) != 0

    def norms(self, version: int = 0, rows: Tensor | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Some rows at a time, with their norms, for those that have this one of the `column_lists`."""
        width = 4 * len(self.column_lists[version])
        if not width:
            return
        rows = (self._lists == version).nonzero().flatten() if rows is None else rows
        if not len(rows):
            return
        with self._opened() as file:
            for some in rows.split(max(_CHUNK // width, 1)):
                data = bytearray(width * len(some))
                view = memoryview(data)
                for index, offset in enumerate(self._offsets[some].tolist()):
                    file.seek(offset)
                    file.readinto(view[index * width : (index + 1) * width])  # type: ignore[attr-defined]
                yield some, _tensor(data, torch.float32).view(len(some), -1)

    def fingerprints(self, column: int) -> Fingerprints | None:
        size = format.FINGERPRINT_LENGTH
        both = self._fingerprints[2 * size * column : 2 * size * (column + 1)]
        if len(both) < 2 * size or not both[0] >= 0:
            return None
        return Fingerprints(format.read_fingerprint(both[:size]), format.read_fingerprint(both[size:]))

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        name = printable(str(self.path))
        try:
            with open(self.path, "rb") as file:
                yield file
        except RecordError as error:
            raise RecordError(f"{name} {error}.") from None
        except OSError as error:
            raise RecordError(f"{name} cannot be read: {error.strerror}.") from error
        except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError, struct.error) as error:
            raise RecordError(f"{name} does not follow the format of a record; move it away.") from error


def _tensor(data: bytearray | array[int], dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(data, dtype=dtype) if len(data) else torch.zeros(0, dtype=dtype)


def _latest(steps: Tensor, retracted: list[int]) -> Tensor:
    """The rows that stand for their steps: the last with each number, unless it was taken back."""
    ordered, order = steps.sort(stable=True)
    rows = order[ordered.diff(append=ordered[-1:] + 1) != 0].sort().values
    return rows[~torch.isin(rows, torch.tensor(retracted, dtype=torch.int64))]
