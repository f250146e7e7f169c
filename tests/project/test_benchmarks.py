"""The benchmarks run and report. No test here looks at a time."""

import json
import re
import sys

import pytest
import torch
import torch.distributed as dist

import distclip
import scale
from ranks import command, run

pytestmark = pytest.mark.slow


def test_the_speed_benchmark_writes_its_table_json_and_plot(tmp_path):
    flags = ["--models", "many", "--layouts", "plain", "--rounds", 2, "--output", tmp_path]
    command(sys.executable, "benchmarks/speed.py", *flags)
    (rows,) = json.loads((tmp_path / "speed.json").read_text())["quartiles_ms"].values()
    assert {"distclip", "Clipper", "torch", "torch, foreach", "floor"} <= rows["many, clipped"].keys()
    assert re.search(r"\| many, AGC \| \*\*[\d.]+x", (tmp_path / "speed.md").read_text("utf-8"))
    assert (tmp_path / "speed.png").exists()


def _peaks():
    import memory
    from shapes import build

    peaks = []
    for dtype in (torch.float32, torch.bfloat16):
        # A float32 copy of this rank's half would be 36 MiB, too large for malloc to serve from freed memory.
        # The many matrices would show a heap that fragments.
        model = build([[(2304, 8192), (768,)], [(768, 768)] * 40], "FSDP2", dtype, torch.device("cpu"))
        calls = [distclip.Clipper(model, rule).clip for rule in memory.RULES]
        peaks += [memory.measure(model, call, torch.device("cpu"), 1)[0] for call in calls]
    return max(peaks), memory.measure(model, lambda: model[0].p0.grad.float(), torch.device("cpu"), 1)[0]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_no_rule_copies_the_gradients():
    for ours, of_a_copy in run(2, _peaks):
        assert ours < 16 < of_a_copy


def _simulated(layout, world):
    dist.destroy_process_group()
    return scale.simulate(layout, world, layers=4, rounds=1)["distclip"][:2]


@pytest.mark.parametrize(("layout", "collectives"), list(zip(scale.LAYOUTS, [1, 1, 3], strict=True)))
def test_collectives_do_not_grow_with_the_ranks(layout, collectives):
    for world in (64, 4096):
        ((count, size),) = run(1, _simulated, layout, world)
        assert count == collectives and size <= 256
