"""A `Schedule` lists the stages in which rules are asked. It depends on no gradient, so all ranks have the same.

Rules that scale write nothing until the end: the norms that later rules see are brought up to date by arithmetic. So
any number of them share one read, one message and one write.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from enum import IntEnum
from typing import NamedTuple, TypeAlias

from distclip._engine.protocol import Action, Effect, Needs, Partition, Scope, State, Stats

# One message carries the norms of at most this many combinations of groups, unless one `Groups` alone has more.
MOST_BINS = 4096


class Refresh(IntEnum):
    """How a stage learns the norms that the earlier ones have left."""

    RESCALE = 0  # Multiply them by the factors.
    ADD_UP = 1  # Add up the whole tensors' norms again, which takes a message only between stages or experts.
    MEASURE = 2  # Send the first message again, with new local sums.


class Reach(IntEnum):
    """The ranks that must hear of a rule's skip, and of whether it clips."""

    NONE = 0  # All have worked out the same.
    STAGES = 1  # Other pipeline stages and expert ranks must hear.
    SHARDS = 2  # So must the ranks that hold other shards.
    REPLICAS = 3  # So must replicas, since a user's rule may skip for a reason that only one rank knows.


_CONSEQUENCES = {
    Action.SCALES_ALL: (Refresh.RESCALE, Reach.NONE),
    Action.SCALES_TENSORS: (Refresh.ADD_UP, Reach.STAGES),
    Action.SCALES_UNITS: (Refresh.MEASURE, Reach.SHARDS),
    Action.CLAMPS: (Refresh.MEASURE, Reach.SHARDS),
    Action.ANYTHING: (Refresh.MEASURE, Reach.REPLICAS),
}


class ScheduledRule(NamedTuple):
    """A rule that combines no others, in its place."""

    name: str
    decide: Callable[[Stats, State], tuple[Effect, State]]
    needs: Needs
    prefix: str = ""  # Its keys in the state begin with this.
    scope: Scope = None

    @property
    def refresh(self) -> Refresh:
        """What a later rule on the same parameters needs."""
        return _CONSEQUENCES[self.needs.action][0]

    @property
    def reach(self) -> Reach:
        return _CONSEQUENCES[self.needs.action][1]


Stages: TypeAlias = list[list[ScheduledRule]]


class Agreement(NamedTuple):
    """Flags that travel in one round of messages."""

    rules: tuple[int, ...] = ()  # These are indices in `Schedule.rules`.
    reach: Reach = Reach.NONE


class Stage(NamedTuple):
    """One rule for all parameters, or rules for disjoint groups, which decide from the same measurement.

    Attributes:
        rules: The indices of its rules in `Schedule.rules`.
        due: The earlier rules whose effects it must see.
        agreement: The flags that travel in the messages of its `refresh`.
        partitions: The partitions by which the total is divided from here on.
    """

    rules: range
    due: tuple[int, ...]
    refresh: Refresh
    agreement: Agreement
    partitions: tuple[Partition, ...]


class Schedule(NamedTuple):
    """`needs` are those of the first measurement, and `agreement` is what is still open after the last stage."""

    needs: Needs
    rules: list[ScheduledRule]
    stages: list[Stage]
    agreement: Agreement

    @property
    def first_partitions(self) -> tuple[Partition, ...]:
        return self.stages[0].partitions if self.stages else ()


def schedule(stages: Stages, needs: Needs) -> Schedule:
    """Plan how each stage learns its norms, and in which messages the ranks agree on each rule's flags."""
    rules = [rule for stage in stages for rule in stage]
    planned: list[Stage] = []
    unseen: list[int] = []  # The norms do not show these rules' effects yet.
    unagreed: list[int] = []  # Ranks may still differ on these rules' flags.
    for stage, partitions in zip(stages, _partitions_by_stage(stages), strict=True):
        due = _reaching_into(stage, unseen, rules)
        refresh = max([Refresh.RESCALE, *[rules[position].refresh for position in due]])
        if planned and partitions is not planned[-1].partitions:
            refresh = max(refresh, Refresh.ADD_UP)
        agreement = Agreement()
        if refresh == Refresh.MEASURE:
            due = unseen
            agreement = _agreement(unagreed, rules, at_least=Reach.SHARDS)
            needs = needs._replace(by_tensor=needs.by_tensor or agreement.reach == Reach.REPLICAS)
        elif refresh == Refresh.ADD_UP:
            riders = [position for position in unagreed if rules[position].reach == Reach.STAGES]
            agreement = Agreement(tuple(riders), Reach.STAGES)
            needs = needs._replace(norms=True)
        first = planned[-1].rules.stop if planned else 0
        positions = range(first, first + len(stage))
        planned.append(Stage(positions, tuple(due), refresh, agreement, partitions))
        unseen = [*_without(unseen, due), *positions]
        unagreed = [
            *_without(unagreed, agreement.rules),
            *[position for position in positions if rules[position].reach != Reach.NONE],
        ]
    # Whether a lone clamp clips has travelled with the norm.
    return Schedule(needs, rules, planned, _agreement(unagreed if needs.bound is None else [], rules))


def _reaching_into(stage: list[ScheduledRule], earlier: list[int], rules: list[ScheduledRule]) -> list[int]:
    """Return those of the `earlier` rules whose parameters may overlap the stage's."""
    # A stage is one rule for all parameters, or rules for some groups of one `Groups`.
    here = stage[0].scope
    positions = {rule.scope.position for rule in stage if rule.scope is not None}

    def reaches(scope: Scope) -> bool:
        if here is None or scope is None:
            return True
        return scope.partition is not here.partition or scope.position in positions

    return [position for position in earlier if reaches(rules[position].scope)]


def _agreement(positions: list[int], rules: list[ScheduledRule], at_least: Reach = Reach.NONE) -> Agreement:
    return Agreement(tuple(positions), max([at_least, *[rules[position].reach for position in positions]]))


def _without(positions: list[int], gone: Collection[int]) -> list[int]:
    left_out = set(gone)
    return [position for position in positions if position not in left_out]


def _partitions_by_stage(stages: Stages) -> list[tuple[Partition, ...]]:
    """Stages share one division of the total for as long as the combinations of their groups stay few."""
    shared: list[tuple[Partition, ...]] = [()]
    positions = []
    for stage in stages:
        scope = stage[0].scope
        if scope is not None and not any(scope.partition is known for known in shared[-1]):
            partitions = (*shared[-1], scope.partition)
            if shared[-1] and math.prod([len(each) + 1 for each in partitions]) > MOST_BINS:
                shared.append((scope.partition,))
            else:
                shared[-1] = partitions
        positions.append(len(shared) - 1)
    return [shared[position] for position in positions]
