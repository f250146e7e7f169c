"""Where names leave a choice of partners, the norms make it. Two runs need not record their models in one order."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from distclip._diagnose.compare.runs import Gradient
from distclip._util.graphs import grouped

_MOST_CHOICES = 256  # Where more pairs are possible, the order decides.
_STEPS = 3  # Only the first count, since runs with different gradients drift apart.
_AGREEING = 0.01  # the logarithm of a ratio that counts as agreement
_ROUNDING = 1e-6
_TIGHT = math.log(1e-3)  # a scatter so low that a few ratios do not reach it by chance
_CLEARLY_TIGHTER = 1.0  # Many ratios do, so the scatter must also be lower by this.

_Choice = tuple[int, int]  # an index among `ours`, and one among `theirs`


class Pair(NamedTuple):
    reference: Gradient
    other: Gradient


class Candidates(NamedTuple):
    """Gradients of the reference and of the other run, each of which could be any of the other side's."""

    ours: list[Gradient]
    theirs: list[Gradient]


def paired(groups: list[Candidates]) -> list[Pair]:
    """As many pairs as each group's shorter side has gradients. All of a model's names go to the same partner."""
    pairs = []
    for alike in grouped(groups, _holders):
        for one, two in _choices(alike):
            pairs += [Pair(group.ours[one], group.theirs[two]) for group in alike]
    return pairs


def _holders(group: Candidates) -> Hashable:
    """The records, ranks and numbered modules that the candidates lie in."""
    return tuple(
        tuple((each.source, each.rank, *filter(str.isdecimal, each.name.split(".")[:1])) for each in side)
        for side in group
    )


def _choices(groups: list[Candidates]) -> list[_Choice]:
    """The given order stands, unless another one makes all norms agree, or makes their ratios clearly more alike."""
    our_count, their_count = map(len, groups[0])
    in_order = [(index, index) for index in range(min(our_count, their_count))]
    if not 1 < our_count * their_count <= _MOST_CHOICES:
        return in_order
    if all(_distance(_log_ratios(groups, choice)) <= _AGREEING for choice in in_order):
        return in_order
    possible = itertools.product(range(our_count), range(their_count))
    ratios = {choice: _log_ratios(groups, choice) for choice in possible}

    nearest = _greedy_pairs(ratios, _distance)
    if all(_distance(ratios[choice]) <= _AGREEING for choice in nearest):
        return nearest
    tightest = _greedy_pairs(ratios, _scatter)
    given = statistics.fmean(_scatter(ratios[choice]) for choice in in_order)
    best = statistics.fmean(_scatter(ratios[choice]) for choice in tightest)
    is_impossible = given == math.inf and best < math.inf
    return tightest if is_impossible or best < min(given - _CLEARLY_TIGHTER, _TIGHT) else in_order


def _log_ratios(groups: list[Candidates], choice: _Choice) -> Tensor | None:
    """Of the norms that are finite and more than noise. None: the two cannot be partners."""
    pairs = [Pair(group.ours[choice[0]], group.theirs[choice[1]]) for group in groups]
    for one, two in pairs:
        if None not in (one.shape, two.shape) and one.shape != two.shape:
            return None
    ours = torch.stack([pair.reference.norms for pair in pairs], 1)
    theirs = torch.stack([pair.other.norms for pair in pairs], 1)
    ratios = (theirs.double() / ours).log()
    is_usable = ratios.isfinite() & (ours > pairs[0].reference.source.noise[:, None])
    steps = is_usable.any(1).nonzero().flatten()[:_STEPS]
    return ratios[steps][is_usable[steps]]


def _distance(ratios: Tensor | None) -> float:
    return math.inf if ratios is None or not len(ratios) else float(ratios.abs().max())


def _scatter(ratios: Tensor | None) -> float:
    """The mean logarithm of the gaps between the sorted ratios. It is low where they fall on a few factors."""
    if ratios is None:
        return math.inf
    if len(ratios) < 2:
        return 0.0
    return float((ratios.sort().values.diff() + _ROUNDING).log().mean())


def _greedy_pairs(ratios: dict[_Choice, Tensor | None], cost: Callable[[Tensor | None], float]) -> list[_Choice]:
    """Each gradient gets one partner, and the pairs with the lowest cost are made first."""
    partners: dict[int, int] = {}
    for one, two in sorted(ratios, key=lambda choice: cost(ratios[choice])):
        if one not in partners and two not in partners.values():
            partners[one] = two
    return sorted(partners.items())
