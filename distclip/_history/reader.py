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
from distclip._history.format import CALL_FIELDS, ROW_FIELDS, CallSite, Column, RecordError
from distclip._util.wording import printable

_FIXED = format.WIDE.size + 4 * (len(ROW_FIELDS) - 2)  # the bytes that all rows begin with
_PATTERN = struct.Struct(f"<{format.WIDE.size + 4 * (ROW_FIELDS.index('pattern') - 2)}xf")
_CHUNK = 2**22  # bytes of norms that are read at once


class Pattern(NamedTuple):
    """The steps of a file in which a watched script made the same calls."""

    sites: list[CallSite]
    rows: Tensor
    values: Tensor  # by row, by call, and by each of `CALL_FIELDS`


class RankFile:
    """Making one reads up to the first row, which is enough to sort files into records. `load` reads the rest.

    A job may still be writing, so all reads stop at the size that the file had at first.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.kind = path, ""  # Without a kind, the file ends before its header does.
        self.first_row: tuple[float, ...] = ()  # its step and its norm
        self.signature, self.groups = "", list[tuple[int, ...]]()
        self.remarks: list[dict[str, Any]] = []
        self.column_lists: list[list[Column]] = []  # A model may change.
        with self._opened() as file:
            self._size = file.seek(0, 2)
            file.seek(0)
            for kind, _, payload in format.frames(file, self._size):
                if kind == format.ROW:
                    self.first_row = format.WIDE.unpack_from(payload)
                    break
                if kind == format.NOTE:
                    self._take_first(json.loads(payload))

    def _take_first(self, note: dict[str, Any]) -> None:
        if not self.kind:
            self.kind, self.start, self.id, self.rule = (str(note[key]) for key in ("kind", "start", "id", "rule"))
            self.rank, self.world, self.time = int(note["rank"]), int(note["world"]), float(note["time"])
            self.by_rank = bool(note["by_rank"])
        elif "columns" in note:
            self.signature, self.groups = str(note["signature"]), [tuple(map(int, ranks)) for ranks in note["groups"]]
        elif "remark" in note:
            self.remarks.append({key: note[key] for key in ("remark", "where", "names")})

    def load(self) -> None:
        """Read all but the parameters' norms, which are left to `norms`."""
        self.column_lists, self.fingerprints, self.fingerprint_step = [], array("f"), -1
        fixed, offsets, lists = bytearray(), array("q"), array("q")
        sites: dict[int, list[CallSite]] = {0: []}
        calls: dict[int, tuple[array[int], bytearray]] = {}
        retracted: list[int] = []
        with self._opened() as file:
            for kind, offset, payload in format.frames(file, self._size):
                if kind == format.ROW:
                    pattern = int(_PATTERN.unpack_from(payload)[0])
                    norms_at = _FIXED + 4 * len(CALL_FIELDS) * len(sites[pattern])
                    if len(payload) != norms_at + 4 * len(self.column_lists[-1]):
                        raise format.damaged(offset)
                    if pattern:
                        rows, values = calls.get(pattern) or calls.setdefault(pattern, (array("q"), bytearray()))
                        rows.append(len(offsets))
                        values += payload[_FIXED:norms_at]
                    fixed += payload[:_FIXED]
                    offsets.append(offset + norms_at)
                    lists.append(len(self.column_lists) - 1)
                elif kind == format.FINGERPRINTS:
                    (self.fingerprint_step,), self.fingerprints = struct.unpack_from("<q", payload), array("f")
                    self.fingerprints.frombytes(payload[8:])
                elif "columns" in (note := json.loads(payload)):
                    self.column_lists.append([Column(str(name), *map(tuple, rest)) for name, *rest in note["columns"]])
                elif "pattern" in note:
                    sites[note["pattern"]] = [CallSite(*site) for site in note["calls"]]
                elif "retract" in note:
                    retracted.append(len(offsets) - 1)
        kept = _latest(_tensor(fixed, torch.float64).view(-1, _FIXED // 8)[:, 0], retracted)
        self._fixed = _tensor(fixed, torch.float32).view(-1, _FIXED // 4)[kept]
        self._offsets, self._lists = _tensor(offsets, torch.int64)[kept], _tensor(lists, torch.int64)[kept]
        renumbered = torch.full((len(offsets),), -1).index_copy_(0, kept, torch.arange(len(kept)))
        self.patterns: list[Pattern] = []
        for pattern, (rows, values) in calls.items():
            places = renumbered[_tensor(rows, torch.int64)]
            table = _tensor(values, torch.float32).view(len(places), -1, len(CALL_FIELDS))
            if (places >= 0).any():
                self.patterns.append(Pattern(sites[pattern], places[places >= 0], table[places >= 0]))

    def __len__(self) -> int:
        return len(self._fixed)

    @property
    def columns(self) -> list[Column]:
        """The last ones. A watched script's never change."""
        return self.column_lists[-1]

    def field(self, name: str) -> Tensor:
        """One of `ROW_FIELDS` in every step, as float64."""
        place = ROW_FIELDS.index(name)
        return self._fixed.view(torch.float64)[:, place].clone() if place < 2 else self._fixed[:, place + 2].double()

    def norms(self, version: int = 0, rows: Tensor | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Some rows at a time, with their norms, for those that have this one of the `column_lists`."""
        if not (width := 4 * len(self.column_lists[version])):
            return
        rows = (self._lists == version).nonzero().flatten() if rows is None else rows
        with self._opened() as file:
            for some in rows.split(max(_CHUNK // width, 1)) if len(rows) else ():
                view = memoryview(data := bytearray(width * len(some)))
                for place, offset in enumerate(self._offsets[some].tolist()):
                    file.seek(offset)
                    file.readinto(view[place * width : (place + 1) * width])  # type: ignore[attr-defined]
                yield some, _tensor(data, torch.float32).view(len(some), -1)

    def fingerprint(self, column: int) -> tuple[array[float], array[float]] | None:
        """Those of a column's weights and of its gradient."""
        size = format.FINGERPRINT_LENGTH
        both = self.fingerprints[2 * size * column : 2 * size * (column + 1)]
        return (both[:size], both[size:]) if len(both) == 2 * size and both[0] >= 0 else None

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
