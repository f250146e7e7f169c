"""What passes between a rule and the phases around it: its needs, the `Stats` that it gets, and its `Decision`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from torch import Tensor

from distclip._layout.arguments import Source

Partition: TypeAlias = dict[str, list[Source]]  # named groups. What none of them lists is one more group, the last


class Needs(NamedTuple):
    """What one read must give. It never depends on the gradients."""

    order: float = 2.0
    total: bool = True
    norms: bool = False
    weight_norms: bool = False
    rows: bool = False  # the norms of each row, of gradients and of weights
    shown: bool = False  # users see the norms, so replicas must agree on their bits
    complete: bool = False  # the norms of frozen weights too, and the sizes of tensors that are cut by hand
    partitions: tuple[Partition, ...] = ()
    excludes: tuple[list[Source], ...] = ()
    clamps: tuple[tuple[Partition, int] | None, ...] = ()  # the groups whose elements may be clamped. None: all
    # For a rule that acts alone, so that whether it clips can travel with the norm:
    bound: float | None = None
    row_factors: Callable[[Tensor, Tensor], Tensor] | None = None

    def joined(self, other: Needs) -> Needs:
        return Needs(
            self.order,
            self.total or other.total,
            self.norms or other.norms,
            self.weight_norms or other.weight_norms,
            self.rows or other.rows,
            self.shown or other.shown,
            self.complete or other.complete,
            self.partitions + other.partitions,
            self.excludes + other.excludes,
            self.clamps + other.clamps,
        )


class Stats:
    """What a rule decides by: float64 tensors on the parameters' device, for the whole model however it is split.

    The vectors have an entry for each parameter, in the order of `named_grad_norms`. On a pipeline stage or an expert
    rank they cover that rank's parameters. Build one yourself to test a rule.

    Attributes:
        total_norm: The L2 norm of all gradients, 0-dim.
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

    def _rows(self) -> tuple[Tensor, Tensor]:
        """The norms of all rows of the call, of gradients and of weights."""
        raise TypeError("Only a Clipper measures rows; give it the unit-wise AGC itself, or a Chain that holds it.")


@dataclass(frozen=True)
class Decision:
    """What a rule does in one step. It is dropped if the norm is not finite.

    Attributes:
        scale: The factor for all gradients, 0-dim, or a vector like `stats.numels` with one for each. `None` is 1.
        skip: A 0-dim bool. If true on any rank, no rank steps.
        threshold: The norm above which the rule acts, 0-dim. It is only reported.
    """

    scale: Tensor | None = None
    skip: Tensor | None = None
    threshold: Tensor | None = None


@dataclass(frozen=True)
class Unchanged(Decision):
    """The host knows that `scale` is 1, so no kernel runs."""


@dataclass(frozen=True)
class UnitScale(Decision):
    """`scale` has a factor for each tensor or, with `rows`, for each entry of `Stats._rows`."""

    rows: bool = False
    exclude: list[Source] = field(default_factory=list)


@dataclass(frozen=True)
class Clamp(Decision):
    bound: float = 0.0
