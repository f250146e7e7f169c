"""The example and the benchmark of `drop_outliers` run, at a small size. No test here looks at a time."""

import contextlib
import io
import logging
import re
from argparse import Namespace
from unittest import mock

import pytest
import torch

from ranks import on_ranks

pytestmark = pytest.mark.slow


@on_ranks(2)
def test_the_example_drops_what_the_other_ways_skip(tmp_path):
    import drop_outliers

    logging.disable(logging.NOTSET)  # It keeps score by the log.

    drop_outliers.BAD_SHARE, drop_outliers.WINDOWS = 0.1, 1
    drop_outliers.RULES = dict([*drop_outliers.RULES.items()][2:])
    args = Namespace(steps=9, seeds=1, faults=["nan"], plot=tmp_path / "run.png")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        drop_outliers.main(args, torch.device("cpu"))
    if torch.distributed.get_rank() == 0:
        rows = re.findall(r"dropped (\d+) of \d+ bad passes and 0 sound ones; skipped (\d+)", output.getvalue())
        skipping, dropping, knowing = ([*map(int, row)] for row in rows)
        assert dropping[0] > skipping[0] == 0 and skipping[1] > dropping[1] >= knowing[1] == 0
        assert args.plot.read_bytes().startswith(b"\x89PNG")


@on_ranks(1)
def test_the_benchmark_gives_a_ratio_to_a_run_without_the_option():
    import dropping

    args = Namespace(layouts=["FSDP2"], width=16, depth=1, vocabulary=32, tokens=8, rounds=2)
    patch = mock.patch.multiple(dropping, join=lambda: torch.device("cpu"), leave=lambda: None)
    with patch, contextlib.redirect_stdout(io.StringIO()) as output:
        dropping.main(args)
    assert re.search(r"\| off \| .+ \| 1\.000 \|.*\n\| drop_outliers=True \| .+ \| \d\.\d+ \|", output.getvalue())
