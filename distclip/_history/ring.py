"""The last calls of a `Clipper`, on the device. A write reads nothing on the host, so a graph can replay it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distclip._engine.survey import Survey
from distclip._history.names import outline, unique_names
from distclip._kernels import vector
from distclip._rules.state import is_on, refuse_capture
from distclip._torch.hooks import never_compiled
from distclip._torch.modes import lasting_tensors

ABSENT = -1.0  # No norm is negative.


class Call(NamedTuple):
    """What is kept of a call, beside its vectors."""

    step: int
    order: float
    norm: float
    clipped: bool
    skipped: bool
    scale: float  # NaN: there was no one factor
    threshold: float  # NaN: there was none
    own: float  # this rank's norm before the reduction, or ABSENT


class Snapshot(NamedTuple):
    """A ring on the host, oldest call first. The matrices have a row for each call and a column for each name."""

    calls: list[Call]
    names: list[str]
    norms: Tensor  # ABSENT where the model had no such parameter
    factors: Tensor | None


class Ring:
    """`ready_` comes before a call's first collective, since it may allocate, and `write_` after its decision."""

    def __init__(self, length: int) -> None:
        self.length = length
        with lasting_tensors():
            self._tensors = {
                "row": torch.zeros(1, dtype=torch.int64, device="cpu"),
                "step": torch.zeros((), dtype=torch.float64, device="cpu"),
                "calls": torch.full((length, len(Call._fields)), ABSENT, dtype=torch.float64, device="cpu"),
                "norms": torch.zeros(length, 0, dtype=torch.float64, device="cpu"),
            }
        self._names: list[str] = []
        self._left_at: dict[str, int] = {}  # for names that the model no longer has: the count of calls until then
        self._count = 0
        self._seen: object = None  # what `_entries` was worked out for
        self._entries: tuple[int, ...] = ()  # the entry of each column. One past the last: it has none

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_seen": None}  # It holds ids.

    @property
    def next_step(self) -> int:
        return int(self._tensors["step"])

    @next_step.setter
    def next_step(self, step: int) -> None:
        self._tensors["step"].fill_(step)

    @never_compiled
    def ready_(self, survey: Survey, roots: list[torch.nn.Module]) -> None:
        """Follow the parameters: to their device, and to their names."""
        if not is_on(self._tensors["row"], survey.device):
            refuse_capture()
            with lasting_tensors():
                self._tensors = {key: tensor.to(survey.device) for key, tensor in self._tensors.items()}
        keys = survey.entries.keys()
        if (seen := (keys, outline(roots))) != self._seen:
            entry_of = {key: entry for entry, key in enumerate(keys)}
            self._rename_({name: entry_of[key] for key, name in unique_names(survey.layout).items()})
            self._seen = seen

    def _rename_(self, entries: dict[str, int]) -> None:
        """A parameter that has left keeps its column until its last call has left the ring."""
        self._left_at = {name: self._left_at.get(name, self._count) for name in self._names if name not in entries}
        if not entries.keys() <= set(self._names):
            refuse_capture()
            self._left_at = {name: at for name, at in self._left_at.items() if self._count - at < self.length}
            old, self._names = {name: place for place, name in enumerate(self._names)}, [*entries, *self._left_at]
            places = tuple([old.get(name, len(old)) for name in self._names])
            with lasting_tensors():
                for key in self._tensors.keys() & {"norms", "factors"}:
                    self._tensors[key] = _columns(self._tensors[key], places)
        self._entries = tuple([entries.get(name, len(entries)) for name in self._names])

    @never_compiled
    def write_(self, fields: list[Tensor | float], norms: Tensor, factors: Tensor | None) -> None:
        """`fields` are a `Call`'s but for the step. The vectors have a value for each entry."""
        tensors, row = self._tensors, self._tensors["row"]
        if factors is not None and "factors" not in tensors:
            refuse_capture()
            with lasting_tensors():
                tensors["factors"] = torch.ones_like(tensors["norms"])
        values = [x if isinstance(x, Tensor) else vector((x,), torch.float64, row.device)[0] for x in fields]
        tensors["calls"].index_copy_(0, row, torch.stack([tensors["step"], *values])[None])
        tensors["norms"].index_copy_(0, row, _columns(norms[None], self._entries))
        if factors is not None:
            tensors["factors"].index_copy_(0, row, _columns(factors[None], self._entries))
        elif "factors" in tensors:
            tensors["factors"].index_fill_(0, row, 1)
        row.add_(1).remainder_(self.length)
        tensors["step"].add_(1)
        self._count += 1

    def snapshot(self) -> Snapshot:
        """Where a step's number was used twice, as after a rollback, the later call stands for it."""
        host = {key: tensor.cpu() for key, tensor in self._tensors.items()}
        table, start, rows = host["calls"].tolist(), int(host["row"]), dict[float, int]()
        for row in [*range(start, self.length), *range(start)]:
            if (step := table[row][0]) != ABSENT:
                rows.pop(step, None)
                rows[step] = row
        calls = [
            Call(int(step), order, norm, bool(clipped), bool(skipped), *rest)
            for step, order, norm, clipped, skipped, *rest in map(table.__getitem__, rows.values())
        ]
        chosen = torch.tensor([*rows.values()], dtype=torch.int64, device="cpu")
        factors = host["factors"][chosen] if "factors" in host else None
        return Snapshot(calls, self._names, host["norms"][chosen], factors)


def _columns(matrix: Tensor, places: tuple[int, ...]) -> Tensor:
    padded = torch.nn.functional.pad(matrix, (0, 1), value=ABSENT)
    return padded.index_select(1, vector(places, torch.int64, matrix.device))


def merged(snapshot: Snapshot, depth: int | None) -> tuple[list[str], Tensor]:
    """The names and norms that result if names which share their first `depth` parts count as one tensor."""
    if depth is None:
        return snapshot.names, snapshot.norms
    members: dict[str, list[int]] = {}
    for column, name in enumerate(snapshot.names):
        members.setdefault(".".join(name.split(".")[:depth]), []).append(column)
    norms = snapshot.norms.new_empty(len(snapshot.calls), len(members))
    orders = norms.new_tensor([call.order for call in snapshot.calls])
    for place, columns in enumerate(members.values()):
        part = snapshot.norms[:, columns]
        powers = part.clamp_min(0).pow(orders[:, None]).sum(1).pow(1 / orders)
        largest = part.amax(1)
        norms[:, place] = largest.where((orders == math.inf) | (largest == ABSENT), powers)
    return [*members], norms


def medians(norms: Tensor) -> Tensor:
    """Of each column's finite norms. Zeros are left out, or a parameter that is seldom used would have no ratio."""
    return norms.where((norms > 0) & (norms < math.inf), math.nan).nanmedian(0).values
