"""`Clipper.history`: questions about the last calls."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import torch.distributed as dist
from torch import Tensor

from distclip._history import explanation
from distclip._history.ring import ABSENT, Ring, Snapshot, merged
from distclip._layout.arguments import flag, whole_number
from distclip._reduce.by_rank import from_each_rank

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LONGEST = 1_000_000
_LAST_STEP = 2**53  # The ring counts in float64.


class Observation(NamedTuple):
    """What a `Clipper` tells its history after a call. The tensors are on the device."""

    order: float
    norm: Tensor
    clipped: Tensor
    skipped: Tensor
    scale: Tensor | None  # None: there was no one factor
    threshold: Tensor | None
    norms: Tensor  # one for each row of the parameter table
    factors: Tensor | None  # likewise, unless all rows got one factor
    own: Tensor | None = None  # this rank's norm before the reduction
    dropped: Tensor | None = None  # how many of this rank's passes were dropped since the last call
    is_scaled: bool = False  # whether a scaler was at work


class History:
    """Each parameter's norm, after unscaling and before clipping, in a `Clipper`'s last calls.

    A `step` is a call's number, or counts back from the last call if negative. The methods wait for the device. Unless
    they ask for ranks' own norms they are local, so one rank may call them alone.
    """

    def __init__(self, length: int, rule: str, keeps_own_norm: bool) -> None:
        self._ring, self._rule, self._keeps_own_norm = Ring(length), rule, keeps_own_norm

    @property
    def next_step(self) -> int:
        """The number that the next call gets. It starts at 0, and a resumed run may assign it, which costs no wait."""
        return self._ring.next_step

    @next_step.setter
    def next_step(self, step: int) -> None:
        self._ring.next_step = whole_number("next_step", step, 0, _LAST_STEP)

    @property
    def worst_step(self) -> int:
        """The latest step whose norm was not finite, else the one with the largest norm."""
        snapshot = self._ring.snapshot()
        return snapshot.calls[_row(snapshot, None)].step

    def norms(self, step: int = -1, *, depth: int | None = None) -> dict[str, float]:
        """Each parameter's norm by its name. `depth` merges the names that share their first `depth` dotted parts."""
        snapshot = self._ring.snapshot()
        row, (names, norms) = _row(snapshot, step), merged(snapshot, _checked_depth(depth))
        return {name: norm for name, norm in zip(names, norms[row].tolist(), strict=True) if norm != ABSENT}

    def by_rank(self, step: int | None = None, *, group: dist.ProcessGroup | None = None) -> list[float]:
        """The L2 norm of what each rank computed before any reduction, by default in the worst step.

        All ranks of `group` (default: all ranks) must call it. The list is in the order of their ranks in it.
        """
        number, norms = self._own_norms(self._ring.snapshot(), step, group)
        if ABSENT in norms:
            raise ValueError(f"In step {number:,}, {explanation.unwatched(norms)}")
        return norms

    def explain(self, step: int | None = None, *, by_rank: bool = False) -> str:
        """A few lines on a step, by default the worst: what the rule did, and which parameters hold the norm.

        With `by_rank` it also names the ranks that stand out, and all ranks must call it.
        """
        snapshot = self._ring.snapshot()
        ranks = [explanation.about_ranks(self._own_norms(snapshot, step, None)[1])] if flag("by_rank", by_rank) else []
        return "\n".join([*explanation.about_step(snapshot, _row(snapshot, step), self._rule), *ranks])

    def plot(self, depth: int | None = None) -> Figure:
        """The norm and the threshold, above a heat map of layers by steps. `None` picks a `depth` that can be read."""
        snapshot = self._ring.snapshot()
        worst, depth = _row(snapshot, None), _checked_depth(depth)
        try:
            from distclip._history.picture import draw
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"history.plot needs {error.name}. Run `pip install matplotlib`, or use history.explain().",
                name=error.name,
            ) from error
        return draw(snapshot, worst, depth, self._rule)

    def _record(self, seen: Observation) -> None:
        scale, threshold = (math.nan if value is None else value for value in (seen.scale, seen.threshold))
        fields: list[Tensor | float] = [seen.order, seen.norm, seen.clipped, seen.skipped, scale, threshold]
        self._ring.write_([*fields, ABSENT if seen.own is None else seen.own], seen.norms, seen.factors)

    def _own_norms(
        self, snapshot: Snapshot, step: int | None, group: dist.ProcessGroup | None
    ) -> tuple[int, list[float]]:
        if not self._keeps_own_norm:
            raise ValueError("Ranks' own norms were not kept; make the Clipper with by_rank=True.")
        try:
            call = snapshot.calls[_row(snapshot, step)]
        except MissingStep:  # Other ranks may have that step, and would wait for this one.
            from_each_rank([ABSENT, ABSENT], group)
            raise
        steps, norms = zip(*from_each_rank([call.step, call.own], group), strict=True)
        if others := [rank for rank, number in enumerate(steps) if number != call.step]:
            theirs = "has no such step" if steps[others[0]] == ABSENT else f"asks for step {steps[others[0]]:,.0f}"
            raise ValueError(
                f"This rank asks for step {call.step:,}, but rank {others[0]} {theirs}. Pass the same step, and assign "
                "the same next_step, on all ranks."
            )
        return call.step, list(norms)


def _checked_depth(depth: int | None) -> int | None:
    return None if depth is None else whole_number("depth", depth, 1)


def _row(snapshot: Snapshot, step: int | None) -> int:
    calls = snapshot.calls
    step = None if step is None else whole_number("step", step)
    if not calls:
        raise MissingStep("The history is empty; ask after the Clipper's first step() or clip().")
    if step is None:
        return max(range(len(calls)), key=lambda row: (min(math.inf, calls[row].norm), row))
    steps = [call.step for call in calls]
    if -len(steps) <= step < 0:
        return len(steps) + step
    if step not in steps:
        cure = "Ask sooner, or keep a longer history." if step < max(steps) else "Ask for one of those."
        raise MissingStep(
            f"Step {step:,} is not in the history, which holds {len(steps):,} from {min(steps):,} to {max(steps):,}. "
            + cure
        )
    return steps.index(step)


class MissingStep(IndexError, ValueError):
    """A step is both an index and a value, and callers may think of either."""
