"""This file finds the steps and the ranks whose norm is far above what is usual at that point of the run."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distclip._history.snapshot import ABSENT, Snapshot, usable

_REACH = 25  # A step is compared with this many steps to either side.
WARMUP_STEPS = 10  # The first steps of a run are large as a rule.
_SPIKE = 2.0  # A spike is at least this many times the median.
_ABOVE_PEERS = 3.0  # A rank stands out at more than this many times the norm of the median rank.
_LEAST_MARGIN = 1.3  # However steady a rank is, it must rise to this many times its own median to stand out.
_DEVIATIONS = 8  # This many median absolute deviations of the logarithm, about 5 standard ones, count as noise.
_FEWEST = 5  # A rank's own median needs this many norms.
_CHUNK = 16_384  # The windows of this many steps are held at once.


class Spike(NamedTuple):
    """A step whose gradient norm is at least twice the median of the steps around it.

    Attributes:
        step: Its number.
        norm: The gradient norm, before clipping.
        ratio: That norm over the median of the finite, nonzero norms up to 25 steps away.

    Example:
        >>> weight = torch.zeros(1, requires_grad=True)
        >>> clipper = distclip.Clipper(weight, distclip.Norm(1.0), history=100)
        >>> for norm in [0.5] * 20 + [4.0]:
        ...     weight.grad = torch.tensor([norm])
        ...     report = clipper.clip()
        >>> clipper.history.spikes()
        [Spike(step=20, norm=4.0, ratio=8.0)]
    """

    step: int
    norm: float
    ratio: float


def spikes_in(snapshot: Snapshot, count: int) -> list[Spike]:
    if not len(snapshot.calls):
        return []
    steps, order = snapshot.field("step").sort()
    norms = snapshot.field("norm")[order]
    usual = []
    for numbers, values in zip(_windows(steps), _windows(usable(norms)), strict=True):
        # Step numbers may jump, so a neighbour in the list need not be near.
        is_near = (numbers - numbers[:, _REACH, None]).abs() <= _REACH
        near = values.where(is_near, math.nan)
        # Of an even count, torch gives the lower middle. That of the negated values is the upper one.
        lower = near.nanmedian(1).values
        upper = -near.neg().nanmedian(1).values
        usual.append((lower + upper) / 2)
    ratios = usable(norms) / torch.cat(usual)
    is_past_warmup = order + snapshot.forgotten >= WARMUP_STEPS
    found = ((ratios >= _SPIKE) & is_past_warmup).nonzero().flatten()
    found = found[ratios[found].argsort(descending=True, stable=True)[:count]]
    return [Spike(int(steps[index]), float(norms[index]), float(ratios[index])) for index in found.tolist()]


def _windows(values: Tensor) -> Sequence[Tensor]:
    """Return, in chunks, a row for each value that has it in the middle of its neighbours. NaN pads the ends."""
    padded = torch.nn.functional.pad(values, (_REACH, _REACH), value=math.nan)
    chunks: Sequence[Tensor] = padded.unfold(0, 2 * _REACH + 1, 1).split(_CHUNK)
    return chunks


class RankStep(NamedTuple):
    """What one rank computed in a step, before any reduction.

    Attributes:
        norm: The norm of its own gradients, or `ABSENT`.
        ratio: That norm over the rank's own median around the step. It is NaN if there are too few steps.
        margin: The least ratio that the rank's own noise does not explain.
        dropped: How many backward passes it dropped.
        peers: A text that is equal for ranks that hold the same parameters, as far as that is known.
    """

    rank: int
    norm: float
    ratio: float
    margin: float
    dropped: int
    peers: str = ""

    @classmethod
    def at(cls, rank: int, index: int, steps: Tensor, own: Tensor, dropped: int, peers: str = "") -> RankStep:
        """Build one from a rank's step numbers and own norms, and the index of the step among them."""
        near = usable(own[(steps - steps[index]).abs() <= _REACH]).tolist()
        logs = [math.log(value) for value in near if not math.isnan(value)]
        norm = float(own[index])
        if len(logs) < _FEWEST:
            return cls(rank, norm, math.nan, math.nan, dropped, peers)
        middle = statistics.median(logs)
        deviation = statistics.median(abs(log - middle) for log in logs)
        noise = min(_DEVIATIONS * deviation, math.log(_SPIKE))
        margin = max(math.exp(noise), _LEAST_MARGIN)
        return cls(rank, norm, norm / math.exp(middle), margin, dropped, peers)


def above_peers(ranks: Sequence[RankStep]) -> set[int]:
    """Return the ranks whose norm is not finite, or far above that of the median rank with the same parameters."""
    finite: dict[str, list[float]] = {}
    for one in ranks:
        if 0 <= one.norm < math.inf:
            finite.setdefault(one.peers, []).append(one.norm)
    usual = {peers: statistics.median_low(norms) for peers, norms in finite.items()}
    return {one.rank for one in ranks if not one.norm <= _ABOVE_PEERS * usual.get(one.peers, 0.0)}


def standing_out(ranks: Sequence[RankStep]) -> list[RankStep]:
    """Return the ranks that are far above their peers or their own median, largest first.

    A rise that all ranks share points at none of them.
    """
    known = [one for one in ranks if one.norm != ABSENT]
    ratios = [one.ratio for one in known if math.isfinite(one.ratio)]
    shared = max(1.0, statistics.median_low(ratios)) if ratios else 1.0
    high = above_peers(known)
    return by_norm([one for one in known if one.rank in high or one.ratio >= one.margin * shared])


def by_norm(ranks: Sequence[RankStep]) -> list[RankStep]:
    """Sort the ranks, largest norm first. `min` turns NaN into inf."""
    return sorted(ranks, key=lambda one: -min(math.inf, one.norm))
