"""A history as its readers see it, whether it comes from the ring or from the disk."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distclip._util.formulas import norm_of_norms

ABSENT = -1.0  # No norm is negative.
_COLUMNS_AT_ONCE = 32  # so that a long history is not copied whole


class StepRow(NamedTuple):
    """What the ring and the file keep of a step, beside its norms for each parameter."""

    step: int
    norm: float
    order: float
    clipped: bool
    skipped: bool
    scale: float  # NaN: there was no one factor
    threshold: float  # NaN: there was none
    own: float  # this rank's norm before the reduction, or ABSENT
    dropped: int  # how many of this rank's backward passes were dropped
    scaled: bool  # whether a loss scaler was at work


FIELDS = {name: index for index, name in enumerate(StepRow._fields)}


class Snapshot(NamedTuple):
    """Calls, oldest first. The matrices may be large and on a device, so only what is asked for is copied."""

    calls: Tensor  # on the host, with a column for each field of a `StepRow`
    names: list[str]
    rows: Tensor  # each call's row in the matrices
    matrix: Tensor  # the norms, with a column for each name. ABSENT where the model had no such parameter
    factors: Tensor | None = None
    forgotten: int = 0  # how many calls came before these

    def call(self, index: int) -> StepRow:
        step, norm, order, clipped, skipped, scale, threshold, own, dropped, scaled = self.calls[index].tolist()
        return StepRow(
            int(step), norm, order, bool(clipped), bool(skipped), scale, threshold, own, int(dropped), bool(scaled)
        )

    def field(self, name: str) -> Tensor:
        return self.calls[:, FIELDS[name]]

    def norms(self, index: int) -> list[float]:
        return self.matrix[int(self.rows[index])].tolist()

    def series(self, columns: list[int]) -> Tensor:
        """The norms of these columns in every call."""
        return self.matrix[self.rows.to(self.matrix.device)[:, None], columns].cpu().double()

    def as_tensors(self) -> dict[str, Any]:
        """A copy in plain types, for a pickle."""
        rows = self.rows.to(self.matrix.device)
        return {
            "calls": {name: self.field(name).clone() for name in FIELDS},
            "names": self.names,
            "norms": self.matrix[rows].cpu(),
            "factors": None if self.factors is None else self.factors[rows].cpu(),
            "forgotten": self.forgotten,
        }

    @staticmethod
    def from_tensors(state: dict[str, Any]) -> Snapshot:
        calls = torch.stack([state["calls"][name] for name in FIELDS], 1)
        rows = torch.arange(len(calls), device="cpu")
        return Snapshot(calls, state["names"], rows, state["norms"], state["factors"], state["forgotten"])

    def only(self, index: int) -> Snapshot:
        return self._replace(calls=self.calls[index][None], rows=self.rows[index][None])


def merged(snapshot: Snapshot, depth: int | None) -> Iterator[tuple[str, Tensor]]:
    """Each name with its norm in every call, if names that share their first `depth` parts count as one tensor."""
    members: dict[str, list[int]] = {}
    for column, name in enumerate(snapshot.names):
        members.setdefault(".".join(name.split(".")[:depth]), []).append(column)
    orders = snapshot.field("order")
    for name, columns in members.items():
        norms = snapshot.series(columns[:1])[:, 0]
        for start in range(1, len(columns), _COLUMNS_AT_ONCE):
            parts = torch.column_stack([norms, snapshot.series(columns[start : start + _COLUMNS_AT_ONCE])])
            norms = norm_of_norms(parts.clamp_min(0), orders).masked_fill((parts == ABSENT).all(1), ABSENT)
        yield name, norms


def usable(norms: Tensor) -> Tensor:
    """NaN for all but the finite norms. Zeros go too, or a parameter that is seldom used would have no ratio."""
    return norms.where((norms > 0) & (norms < math.inf), math.nan)


def medians(norms: Tensor) -> Tensor:
    """The median of each column's usable norms."""
    return usable(norms).nanmedian(0).values
