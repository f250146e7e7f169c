"""A `History` answers questions about earlier steps.

A `Clipper`'s history keeps its last calls in a `Ring` on the device, and may write them to disk through a `Recorder`.
A history from `read_records` holds `LoadedCalls` in place of the ring.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from distclip._history import explanation
from distclip._history.recorder import Recorder
from distclip._history.ring import Ring
from distclip._history.snapshot import ABSENT, Snapshot, merged
from distclip._history.spikes import RankStep, Spike, spikes_in
from distclip._layout.table import ParameterTable
from distclip._pickles import reads_old_pickles
from distclip._reduce.exchange import this_rank
from distclip._reduce.unplanned import from_each_rank
from distclip._torch.hooks import never_compiled
from distclip._util.arguments import checked_folder, flag, whole_number
from distclip._util.wording import rank_list

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LONGEST = 1_000_000
LENGTH_BESIDE_A_RECORD = 1_000
_LAST_STEP = 2**53  # The ring counts in float64.


class Observation(NamedTuple):
    """What a `Clipper` tells its history after a call. The tensors are on the device.

    Attributes:
        scale: The factor that all gradients got, or `None` if there was no one factor.
        norms: A norm for each row of the parameter table.
        factors: A factor for each row, or `None` if all got the same.
        own: This rank's norm before the reduction.
        dropped: How many of this rank's backward passes were dropped since the last call.
        is_scaled: Whether a scaler was at work.
    """

    order: float
    norm: Tensor
    clipped: Tensor
    skipped: Tensor
    scale: Tensor | None
    threshold: Tensor | None
    norms: Tensor
    factors: Tensor | None
    own: Tensor | None = None
    dropped: Tensor | None = None
    is_scaled: bool = False


class RankSeries(NamedTuple):
    """One rank's part of a record. The tensors have an entry for each of its steps."""

    rank: int
    peers: str  # It is equal for ranks that hold the same parameters.
    indices: Tensor  # They say where each step is among the record's steps.
    own: Tensor
    dropped: Tensor


class LoadedCalls(NamedTuple):
    """What a `History` keeps of a record on disk: all ranks' steps, and no file."""

    calls: Snapshot
    ranks: list[RankSeries]
    missing: list[int]  # These ranks have no file.
    world: int
    is_of_run: bool

    def ranks_at(self, index: int) -> list[RankStep]:
        """Return what each rank computed in a step, for the ranks whose files have it."""
        found = []
        for series in self.ranks:
            for row in (series.indices == index).nonzero().flatten().tolist():
                steps = self.calls.field("step")[series.indices]
                found.append(RankStep.at(series.rank, row, steps, series.own, int(series.dropped[row]), series.peers))
        return found

    def about_missing(self, present: list[RankStep]) -> list[str]:
        expected = {*self.missing, *(series.rank for series in self.ranks)}
        lacking = expected - {one.rank for one in present}
        return [f"This step is missing for {rank_list(lacking)}, so a part may be left out."] if lacking else []


@reads_old_pickles
class History:
    """Each parameter's norm, after unscaling and before clipping, in a `Clipper`'s last calls or in a record.

    A `step` is a call's number, or counts back from the last call if negative. The methods wait for the device. Unless
    they ask for ranks' own norms they are local, so one rank may call them alone.

    Example:
        >>> model = torch.nn.Linear(2, 1)
        >>> clipper = distclip.Clipper(model, distclip.Norm(1.0), history=100)
        >>> model(torch.tensor([3.0, 4.0])).backward()
        >>> report = clipper.clip()
        >>> clipper.history.norms()
        {'weight': 5.0, 'bias': 1.0}
    """

    def __init__(
        self, calls: Ring | LoadedCalls, rule: str, by_rank: bool, record: str | os.PathLike[str] | None = None
    ) -> None:
        self._calls = calls
        self._rule = rule
        self._by_rank = by_rank
        self._recorder = None if record is None else Recorder(checked_folder("record", record), rule, by_rank)

    def __getstate__(self) -> dict[str, Any]:
        record = None if self._recorder is None else str(self._recorder.folder)
        state = {"rule": self._rule, "by_rank": self._by_rank, "record": record, **self._snapshot().as_tensors()}
        if isinstance(self._calls, Ring):
            return state | {"length": self._calls.length, "next_step": self.next_step}
        ranks = [series._asdict() for series in self._calls.ranks]
        return state | {"recording": self._calls._asdict() | {"calls": None, "ranks": ranks}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        calls: Ring | LoadedCalls
        snapshot = Snapshot.from_tensors(state)
        loaded = state.get("recording")
        if loaded:
            ranks = [RankSeries(**series) for series in loaded["ranks"]]
            fields = loaded | {"calls": snapshot, "ranks": ranks}
            calls = LoadedCalls(**fields)
        else:
            calls = Ring(state["length"])
            calls.restore_(snapshot, state["next_step"])
        History.__init__(self, calls, state["rule"], state["by_rank"], state["record"])
        if self._recorder is not None:
            self._recorder.next_step = state["next_step"]

    @property
    def _ring(self) -> Ring:
        if not isinstance(self._calls, Ring):
            raise AttributeError("A history from read_records takes no more steps; assign next_step on a Clipper's.")
        return self._calls

    @property
    def next_step(self) -> int:
        """The number that the next call gets. It starts at 0, and a resumed run may assign it, which costs no wait."""
        if isinstance(self._calls, Ring):
            return self._calls.next_step
        return self._snapshot().call(-1).step + 1

    @next_step.setter
    def next_step(self, step: int) -> None:
        self._ring.next_step = whole_number("next_step", step, 0, _LAST_STEP)
        if self._recorder is not None:
            self._recorder.next_step = int(step)

    @property
    def worst_step(self) -> int:
        """The latest step whose norm was not finite, else the one with the largest norm."""
        snapshot = self._snapshot()
        return snapshot.call(index_of(snapshot, None)).step

    def spikes(self, count: int = 5) -> list[Spike]:
        """Up to `count` finite steps whose norm is at least twice the median around them, by that ratio.

        The first 10 steps of a run are left out.
        """
        return spikes_in(self._snapshot(), whole_number("count", count, 0))

    def norms(self, step: int = -1, *, depth: int | None = None) -> dict[str, float]:
        """Each parameter's norm by its name. `depth` merges the names that share their first `depth` dotted parts."""
        snapshot = self._snapshot(_checked_step(step))
        depth = _checked_depth(depth)
        index = index_of(snapshot, step)
        found = dict(zip(snapshot.names, snapshot.norms(index), strict=True))
        if depth is not None:
            found = {name: float(norms) for name, norms in merged(snapshot.only(index), depth)}
        return {name: norm for name, norm in found.items() if norm != ABSENT}

    def by_rank(self, step: int | None = None, *, group: dist.ProcessGroup | None = None) -> list[float]:
        """The L2 norm of what each rank computed before any reduction, by default in the worst step.

        All ranks of `group` (default: all ranks) must call it. The list is in the order of their ranks in it.
        A history from `read_records` sends nothing, and has NaN for a rank whose file lacks the step.
        """
        number, ranks = self._own_norms(self._snapshot(), step, group)
        late = [one.rank for one in ranks if one.norm == ABSENT]
        if late:
            raise ValueError(f"In step {number:,}, {explanation.unwatched(late[0])}")
        norms = {one.rank: one.norm for one in ranks}
        members: Iterable[int] = norms
        if isinstance(self._calls, LoadedCalls):
            members = range(self._calls.world) if group is None else dist.get_process_group_ranks(group)
        return [norms.get(rank, math.nan) for rank in members]

    def explain(self, step: int | None = None, *, by_rank: bool = False) -> str:
        """A few lines on a step, by default the worst: what the rule did, and which parameters hold the norm.

        With `by_rank` it also names the ranks that stand out, and all ranks must call it.
        """
        snapshot = self._snapshot()
        ranks: list[RankStep] = []
        if flag("by_rank", by_rank):
            _, ranks = self._own_norms(snapshot, step, None)
        index = index_of(snapshot, step)
        lines = explanation.about_step(snapshot, index, self._rule)
        if ranks:
            lines.append(explanation.about_ranks(ranks))
        else:
            ranks = self._known_ranks(snapshot, index)
        lines += explanation.about_drops(ranks)
        if isinstance(self._calls, LoadedCalls):
            lines += self._calls.about_missing(ranks)
        return "\n".join(lines)

    def plot(self, depth: int | None = None) -> Figure:
        """The norm and the threshold, above a heat map of layers by steps. `None` picks a `depth` that can be read."""
        snapshot = self._snapshot()
        worst = index_of(snapshot, None)
        depth = _checked_depth(depth)
        try:
            from distclip._history.picture import draw
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"history.plot needs {error.name}. Run `pip install matplotlib`, or use history.explain().",
                name=error.name,
            ) from error
        return draw(snapshot, worst, depth, self._rule)

    @never_compiled
    def _prepare(self, table: ParameterTable) -> None:
        """Get ready for a call. This comes before its first collective, since it may raise."""
        has_changed = self._ring.ready_(table)
        if self._recorder is not None:
            self._recorder.prepare(table, self._ring.names, has_changed)

    @never_compiled
    def _record(self, seen: Observation) -> None:
        scale = math.nan if seen.scale is None else seen.scale
        threshold = math.nan if seen.threshold is None else seen.threshold
        own = ABSENT if seen.own is None else seen.own
        dropped = 0.0 if seen.dropped is None else seen.dropped
        fields: list[Tensor | float] = [seen.norm, seen.order, seen.clipped, seen.skipped, scale, threshold]
        written = self._ring.write_([*fields, own, dropped, float(seen.is_scaled)], seen.norms, seen.factors)
        if self._recorder is not None:
            self._recorder.append(*written)

    def _snapshot(self, step: int | None = None) -> Snapshot:
        """With a `step`, the other calls may be left out."""
        return self._calls.snapshot(step) if isinstance(self._calls, Ring) else self._calls.calls

    def _known_ranks(self, snapshot: Snapshot, index: int) -> list[RankStep]:
        """Return what is known of the ranks without a message."""
        if isinstance(self._calls, LoadedCalls):
            return self._calls.ranks_at(index)
        steps = snapshot.field("step")
        own = snapshot.field("own")
        return [RankStep.at(this_rank(), index, steps, own, snapshot.call(index).dropped)]

    def _own_norms(
        self, snapshot: Snapshot, step: int | None, group: dist.ProcessGroup | None
    ) -> tuple[int, list[RankStep]]:
        """Return the step's number, and what each rank computed in it. A `Clipper`'s history asks the other ranks."""
        if not self._by_rank:
            is_of_run = isinstance(self._calls, LoadedCalls) and self._calls.is_of_run
            cure = "leave out --no-by-rank" if is_of_run else "make the Clipper with by_rank=True"
            raise ValueError(f"Ranks' own norms were not kept; {cure}.")
        if isinstance(self._calls, LoadedCalls):
            index = index_of(snapshot, step)
            return snapshot.call(index).step, self._calls.ranks_at(index)
        try:
            index = index_of(snapshot, step)
        except MissingStep:  # Other ranks may have that step, and would wait for this one.
            from_each_rank([ABSENT] * 5, group, self._calls.device)
            raise
        number = snapshot.call(index).step
        (ours,) = self._known_ranks(snapshot, index)
        answers = from_each_rank([number, ours.norm, ours.ratio, ours.margin, ours.dropped], group, self._calls.device)
        for rank, (asked, *_) in enumerate(answers):
            if asked != number:
                theirs = "has no such step" if asked == ABSENT else f"asks for step {asked:,.0f}"
                raise ValueError(
                    f"This rank asks for step {number:,}, but rank {rank} {theirs}. Pass the same step, and assign "
                    "the same next_step, on all ranks."
                )
        ranks = [
            RankStep(rank, norm, ratio, margin, int(dropped))
            for rank, (_, norm, ratio, margin, dropped) in enumerate(answers)
        ]
        return number, ranks


def _checked_depth(depth: int | None) -> int | None:
    return None if depth is None else whole_number("depth", depth, 1)


def _checked_step(step: int | None) -> int | None:
    return None if step is None else whole_number("step", step, -_LAST_STEP, _LAST_STEP)


def index_of(snapshot: Snapshot, step: int | None) -> int:
    """Find a step among a snapshot's calls. `None` is the worst step."""
    steps = snapshot.field("step")
    step = _checked_step(step)
    if not len(steps):
        raise MissingStep("The history is empty; ask after the Clipper's first step() or clip().")
    if step is None:
        norms = snapshot.field("norm").nan_to_num(math.inf, math.inf)
        return int((norms == norms.max()).nonzero()[-1])
    if -len(steps) <= step < 0:
        return len(steps) + step
    found = (steps == step).nonzero()
    if not len(found):
        first = int(steps.min())
        last = int(steps.max())
        cure = "Ask sooner, or keep a longer history." if step < last else "Ask for one of those."
        raise MissingStep(
            f"Step {step:,} is not in the history, which holds {len(steps):,} from {first:,} to {last:,}. {cure}"
        )
    return int(found)


class MissingStep(IndexError, ValueError):
    """A step is both an index and a value, and callers may think of either."""
