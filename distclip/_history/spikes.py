"""Steps and ranks whose norm is far above what is usual at that point of the run."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distclip._history.snapshot import ABSENT, Snapshot, usable

_REACH = 25  # steps to either side
WARMUP_STEPS = 10  # The first steps of a run are large as a rule.
_SPIKE = 2.0  # times the median
_ABOVE_PEERS = 3.0  # times the norm of the median rank
_LEAST_MARGIN = 1.3  # times a rank's own median, however steady it is
_DEVIATIONS = 8  # median absolute deviations of the logarithm, about 5 standard ones
_FEWEST = 5  # norms, for a rank's own median
_CHUNK = 16_384  # steps whose windows are held at once


class Spike(NamedTuple):
    """A step whose gradient norm is at least twice the median of the steps around it.

    Attributes:
        step: Its number.
        norm: The gradient norm, before clipping.
        ratio: That norm over the median of the finite, nonzero norms up to 25 steps away.
    """

    step: int
    norm: float
    ratio: float


def spikes_in(snapshot: Snapshot, count: int) -> list[Spike]:
    if not len(snapshot.calls):
        return []
    steps, order = snapshot.field("step").sort()
    norms = snapshot.field("norm")[order]
    windows = [
        torch.nn.functional.pad(values, (_REACH, _REACH), value=math.nan).unfold(0, 2 * _REACH + 1, 1).split(_CHUNK)
        for values in (steps, usable(norms))
    ]
    usual = []
    for numbers, values in zip(*windows, strict=True):
        near = values.where((numbers - numbers[:, _REACH, None]).abs() <= _REACH, math.nan)
        usual.append((near.nanmedian(1).values - near.neg().nanmedian(1).values) / 2)  # torch gives the lower middle.
    ratios = usable(norms) / torch.cat(usual)
    found = ((ratios >= _SPIKE) & (order + snapshot.forgotten >= WARMUP_STEPS)).nonzero().flatten()
    found = found[ratios[found].argsort(descending=True, stable=True)[:count]]
    return [Spike(int(steps[index]), float(norms[index]), float(ratios[index])) for index in found.tolist()]


class RankNorm(NamedTuple):
    """What one rank computed in a step, before any reduction."""

    rank: int
    norm: float  # or ABSENT
    ratio: float  # to its own median around that step. NaN: there are too few steps
    margin: float  # the ratio that its own noise does not explain
    dropped: int  # backward passes
    peers: str = ""  # equal for ranks that hold the same parameters, as far as that is known

    @classmethod
    def at(cls, rank: int, index: int, steps: Tensor, own: Tensor, dropped: int, peers: str = "") -> RankNorm:
        """From a rank's step numbers and own norms, and the index of the step among them."""
        near = usable(own[(steps - steps[index]).abs() <= _REACH]).tolist()
        logs = [math.log(value) for value in near if not math.isnan(value)]
        norm = float(own[index])
        if len(logs) < _FEWEST:
            return cls(rank, norm, math.nan, math.nan, dropped, peers)
        middle = statistics.median(logs)
        noise = min(_DEVIATIONS * statistics.median(abs(log - middle) for log in logs), math.log(_SPIKE))
        return cls(rank, norm, norm / math.exp(middle), max(math.exp(noise), _LEAST_MARGIN), dropped, peers)


def above_peers(ranks: Sequence[RankNorm]) -> set[int]:
    """The ranks whose norm is not finite, or far above that of the median rank with the same parameters."""
    finite: dict[str, list[float]] = {}
    for one in ranks:
        if 0 <= one.norm < math.inf:
            finite.setdefault(one.peers, []).append(one.norm)
    usual = {peers: statistics.median_low(norms) for peers, norms in finite.items()}
    return {one.rank for one in ranks if not one.norm <= _ABOVE_PEERS * usual.get(one.peers, 0.0)}


def standing_out(ranks: Sequence[RankNorm]) -> list[RankNorm]:
    """Largest first. A rise that all ranks share points at none of them."""
    known = [one for one in ranks if one.norm != ABSENT]
    shared = max(1.0, statistics.median_low([one.ratio for one in known if math.isfinite(one.ratio)] or [1.0]))
    high = above_peers(known)
    return by_norm([one for one in known if one.rank in high or one.ratio >= one.margin * shared])


def by_norm(ranks: Sequence[RankNorm]) -> list[RankNorm]:
    return sorted(ranks, key=lambda one: -min(math.inf, one.norm))
