"""A store may outlive an attempt, and nodes may disagree on the count of restarts."""

import os

import pytest
import torch.distributed as dist

from distclip._history.writer import this_job
from distclip._layout.sharding import group_axis
from distclip._reduce import store
from ranks import run


def error_file(folder, count=0):
    """Make an attempt's log folder anew, as torchrun does."""
    attempt = folder / f"attempt_{count}"
    if attempt.exists():
        attempt.rmdir()
    attempt.mkdir(parents=True)
    return str(attempt / "0" / "error.json")


def _attempt(path, order, value, variables):
    """The ranks in `order` come to the store one after another, and the others never do."""
    rank = dist.get_rank()
    os.environ.update(variables[rank])
    surviving = dist.FileStore(str(path))
    store.default_store = lambda: surviving
    found = None
    for turn in order:
        if turn == rank:
            board = store.Noticeboard("settings", group_axis(dist.group.WORLD))
            found = this_job().job, board.first("key", f"{value} of rank {rank}")
        dist.barrier()
    return found


@pytest.mark.parametrize(("before", "under_torchrun"), [([0, 1], False), ([0, 1], True), ([0], True)])
def test_ranks_agree_after_a_restart_and_meet_nothing_of_the_former_attempt(tmp_path, before, under_torchrun):
    def attempt(order, value, counts):
        variables = [{"TORCHELASTIC_RESTART_COUNT": str(count)} for count in counts]
        if under_torchrun:
            for node, count in enumerate(counts):
                variables[node]["TORCHELASTIC_ERROR_FILE"] = error_file(tmp_path / f"node{node}", count)
        return run(2, _attempt, tmp_path / "store", order, value, variables)

    former, _ = attempt(before, "old", (0, 0))[0]
    first, second = attempt([1, 0], "new", (1, 0))
    assert first == second
    assert first[0] != former and first[1] == "new of rank 1"


def test_a_node_that_counts_no_restart_starts_a_new_launch(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", error_file(tmp_path))
    os.utime(tmp_path, (0, 0))
    former = this_job().job
    (tmp_path / "attempt_0" / "0").mkdir()
    assert this_job().job == former
    (tmp_path / "attempt_0" / "0").rmdir()
    error_file(tmp_path)
    assert this_job().job != former
