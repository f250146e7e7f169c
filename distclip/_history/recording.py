"""What a `History` keeps of a record on disk: all ranks' steps, and no file."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from distclip._history.snapshot import Snapshot
from distclip._history.spikes import RankNorm
from distclip._util.wording import rank_list


class RankSeries(NamedTuple):
    """One rank's part of a record. The tensors have an entry for each of its steps."""

    rank: int
    peers: str  # equal for ranks that hold the same parameters
    indices: Tensor  # among the record's steps
    own: Tensor
    dropped: Tensor


class Recording(NamedTuple):
    calls: Snapshot
    ranks: list[RankSeries]
    missing: list[int]  # the ranks that have no file
    world: int
    is_of_run: bool

    def ranks_at(self, index: int) -> list[RankNorm]:
        """Those whose files have the step."""
        found = []
        for series in self.ranks:
            for row in (series.indices == index).nonzero().flatten().tolist():
                steps = self.calls.field("step")[series.indices]
                found.append(RankNorm.at(series.rank, row, steps, series.own, int(series.dropped[row]), series.peers))
        return found

    def about_missing(self, present: list[RankNorm]) -> list[str]:
        lacking = {*self.missing, *(series.rank for series in self.ranks)} - {one.rank for one in present}
        return [f"This step is missing for {rank_list(lacking)}, so a part may be left out."] if lacking else []
