"""A history as its readers see it, whether it comes from the ring or from the disk."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

ABSENT = -1.0  # No norm is negative.


class Call(NamedTuple):
    """What is kept of a call, beside its vectors."""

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


FIELDS = {name: place for place, name in enumerate(Call._fields)}


class Snapshot(NamedTuple):
    """Calls, oldest first. The matrices may be large and on a device, so only what is asked for is copied."""

    calls: Tensor  # on the host, with a column for each field of a `Call`
    names: list[str]
    rows: Tensor  # each call's row in the matrices
    matrix: Tensor  # the norms, with a column for each name. ABSENT where the model had no such parameter
    factors: Tensor | None = None
    forgotten: int = 0  # how many calls came before these

    def call(self, place: int) -> Call:
        step, norm, order, clipped, skipped, scale, threshold, own, dropped, scaled = self.calls[place].tolist()
        return Call(
            int(step), norm, order, bool(clipped), bool(skipped), scale, threshold, own, int(dropped), bool(scaled)
        )

    def field(self, name: str) -> Tensor:
        return self.calls[:, FIELDS[name]]

    def norms(self, place: int) -> list[float]:
        return self.matrix[int(self.rows[place])].tolist()

    def series(self, columns: list[int]) -> Tensor:
        """The norms of these columns in every call."""
        return self.matrix[self.rows.to(self.matrix.device)[:, None], columns].cpu().double()

    def only(self, place: int) -> Snapshot:
        return self._replace(calls=self.calls[place][None], rows=self.rows[place][None])


def merged(snapshot: Snapshot, depth: int | None) -> Iterator[tuple[str, Tensor]]:
    """Each name with its norm in every call, if names that share their first `depth` parts count as one tensor."""
    members: dict[str, list[int]] = {}
    for column, name in enumerate(snapshot.names):
        members.setdefault(".".join(name.split(".")[:depth]), []).append(column)
    orders = snapshot.field("order")
    for name, columns in members.items():
        largest = torch.full_like(orders, ABSENT)
        powers = torch.zeros_like(orders)
        for start in range(0, len(columns), 32):
            part = snapshot.series(columns[start : start + 32])
            largest = torch.maximum(largest, part.amax(1))
            if len(columns) > 1:
                powers += part.clamp_min_(0).pow_(orders[:, None]).sum(1)
        is_largest = (orders == math.inf) | (largest == ABSENT) | (len(columns) == 1)
        yield name, largest.where(is_largest, powers.pow(1 / orders))


def usable(norms: Tensor) -> Tensor:
    """NaN for all but the finite norms. Zeros go too, or a parameter that is seldom used would have no ratio."""
    return norms.where((norms > 0) & (norms < math.inf), math.nan)


def medians(norms: Tensor) -> Tensor:
    """The median of each column's usable norms."""
    return usable(norms).nanmedian(0).values
