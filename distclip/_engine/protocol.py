"""These types pass between a rule and the engine. A rule states its `Needs`, gets `Stats`, and returns a `Decision`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from distclip._layout.sources import Selection

VECTORS = ("norms", "weight_norms")  # A rule must ask for these vectors of `Stats`.

State: TypeAlias = dict[str, Tensor]
# A partition has the parameters of each named group. Those that it does not list form one more group, the last.
Partition: TypeAlias = dict[str, Selection]


class Group(NamedTuple):
    """One group of a partition, at its `position` there."""

    partition: Partition
    position: int
    name: str


Scope: TypeAlias = Group | None  # A rule is given the parameters of this group, or all of them if it is None.


class Action(IntEnum):
    """The most that a rule may do to the gradients."""

    SCALES_ALL = 0
    SCALES_TENSORS = 1
    SCALES_UNITS = 2
    CLAMPS = 3
    ANYTHING = 4  # A user's rule is taken to do this.


class Needs(NamedTuple):
    """What a rule may do, and what one read must give it. It never depends on the gradients.

    Attributes:
        total: Whether the total norm is measured.
        acts_on_total: Whether the rule's answer follows the norm of a whole model or group.
        units: Whether the norms of each unit are measured, of gradients and of weights.
        same_on_replicas: Whether users see the norms, so that replicas must agree on their bits.
        clamps: The scopes in which elements may be clamped.
        by_tensor: Whether each tensor's local sum is kept, even if none is sent.
    """

    order: float = 2.0
    action: Action = Action.SCALES_ALL
    total: bool = True
    acts_on_total: bool = False
    norms: bool = False
    weight_norms: bool = False
    units: bool = False
    same_on_replicas: bool = False
    partitions: tuple[Partition, ...] = ()
    excludes: tuple[Selection, ...] = ()
    clamps: tuple[Scope, ...] = ()
    by_tensor: bool = False
    # Only a rule that acts alone has a `bound` or `unit_factors`. Whether it clips can then travel with the norm.
    bound: float | None = None
    unit_factors: Callable[[Tensor, Tensor], Tensor] | None = None

    @property
    def for_users_rule(self) -> bool:
        """A user's rule also gets frozen weights' norms, and the sizes of tensors that are cut by hand."""
        return self.action == Action.ANYTHING

    @property
    def vectors(self) -> tuple[str, ...]:
        """The vectors of `Stats` that may be read, beside `numels`."""
        return tuple([name for name in VECTORS if getattr(self, name)])

    def joined(self, other: Needs) -> Needs:
        return Needs(
            order=self.order,
            action=max(self.action, other.action),
            total=self.total or other.total,
            acts_on_total=self.acts_on_total or other.acts_on_total,
            norms=self.norms or other.norms,
            weight_norms=self.weight_norms or other.weight_norms,
            units=self.units or other.units,
            same_on_replicas=self.same_on_replicas or other.same_on_replicas,
            partitions=self.partitions + other.partitions,
            excludes=self.excludes + other.excludes,
            clamps=self.clamps + other.clamps,
        )


class Stats:
    """What a rule decides by: float64 tensors on the parameters' device, for the whole model however it is split.

    The vectors have an entry for each parameter, in the order of `named_grad_norms`. On a pipeline stage or an expert
    rank they cover that rank's parameters. Build one yourself to test a rule.

    Attributes:
        total_norm: The L2 norm of all gradients, 0-dim.

    Example:
        >>> stats = distclip.Stats(total_norm=torch.tensor(4.0))
        >>> decision, _ = distclip.Norm(1.0).decide(stats, {})
        >>> decision.scale
        tensor(0.2500)
    """

    def __init__(
        self,
        total_norm: Tensor,
        numels: Tensor | None = None,
        norms: Tensor | None = None,
        weight_norms: Tensor | None = None,
    ) -> None:
        self.total_norm = total_norm
        given = {"numels": numels, "norms": norms, "weight_norms": weight_norms}
        self._vectors = {name: vector for name, vector in given.items() if vector is not None}

    @property
    def numels(self) -> Tensor:
        """Each parameter's number of elements."""
        return self._vector("numels")

    @property
    def norms(self) -> Tensor:
        """The L2 norm of each gradient, zero for a missing one. The rule's `needs` must name it."""
        return self._vector("norms")

    @property
    def weight_norms(self) -> Tensor:
        """The L2 norm of each parameter. The rule's `needs` must name it."""
        return self._vector("weight_norms")

    def _vector(self, name: str) -> Tensor:
        if name not in self._vectors:
            raise AttributeError(f"These Stats were built without {name}; pass it.")
        return self._vectors[name]

    def _units(self) -> tuple[Tensor, Tensor]:
        """The norms of all units of the call, of gradients and of weights."""
        raise TypeError("Only a Clipper measures rows; give it the unit-wise AGC itself, or a Chain that holds it.")


@dataclass(frozen=True)
class Decision:
    """What a rule does in one step. It is dropped if the norm is not finite.

    Attributes:
        scale: The factor for all gradients, 0-dim, or a vector like `stats.numels` with one for each. `None` is 1.
        skip: A 0-dim bool. If true on any rank, no rank steps.
        threshold: The norm above which the rule acts, 0-dim. It is only reported.

    Example:
        >>> norm = torch.tensor(4.0)
        >>> distclip.Decision(scale=1 / norm, skip=norm > 100)
        Decision(scale=tensor(0.2500), skip=tensor(False), threshold=None)
    """

    scale: Tensor | None = None
    skip: Tensor | None = None
    threshold: Tensor | None = None


@dataclass(frozen=True)
class Effect(Decision):
    """What a decision does to the gradients: multiply them by `scale`, or clamp them to `bound`.

    A rule returns one, or a `Decision` that becomes one. Once it is taken, a vector `scale` covers every row
    of the table, with 1 outside the rule's scope.

    Attributes:
        by_unit: Whether `scale` has a factor for each entry of `Stats._units`.
        is_one: Whether the host knows that `scale` is 1, so that no kernel need run.
        scope: The parameters that a 0-dim factor or a clamp applies to.
        only_if: It is false where a clamp is known to change nothing.
    """

    by_unit: bool = False
    exclude: Selection = field(default_factory=list)
    bound: float | None = None
    is_one: bool = False
    scope: Scope = None
    only_if: Tensor | None = None

    @staticmethod
    def of(decision: Decision) -> Effect:
        return decision if isinstance(decision, Effect) else Effect(decision.scale, decision.skip, decision.threshold)

    @property
    def writes(self) -> bool:
        return self.bound is not None or (self.scale is not None and not self.is_one)


def newest(norms: Tensor, length: int) -> Tensor:
    """Cut or pad a window of norms, oldest first. No norm of zero enters a window, so zero marks an empty entry."""
    return norms if len(norms) == length else torch.nn.functional.pad(norms, (length - len(norms), 0))
