"""The benchmarks run and report. No test here looks at a time."""

import json
import math
import re
import sys
import time

import pytest
import torch
import torch.distributed as dist

import distclip
import scale
import targets
from contenders import COMPILED, Case, contenders
from ranks import command, run
from shapes import JOBS, build
from tables import table
from turns import time_case

pytestmark = pytest.mark.long


def test_the_speed_benchmark_writes_its_table_json_and_plot(tmp_path):
    flags = ["--models", "many", "--layouts", "plain", "--rounds", 2, "--output", tmp_path]
    command(sys.executable, "benchmarks/speed.py", *flags)
    (rows,) = json.loads((tmp_path / "speed.json").read_text())["quartiles_ms"].values()
    assert {"distclip", "Clipper", "torch", "torch, foreach", "floor"} <= rows["many, clipped"].keys()
    assert re.search(r"\| many, AGC \| \*\*[\d.]+x", (tmp_path / "speed.md").read_text("utf-8"))
    assert (tmp_path / "speed.png").exists()


def test_a_dry_run_of_the_gpu_benchmark_records_its_setting_and_lists_the_targets(tmp_path):
    flags = ["--models", "gpt2", "llama8b-bf16/8", "--shrink", 200, "--rounds", 2, "--output", tmp_path]
    output = command(sys.executable, "benchmarks/gpu.py", *flags, DISTCLIP_KERNELS="foreach")
    record = json.loads((tmp_path / "gpu.json").read_text())
    assert record["torch"] == torch.__version__ and record["hardware"] in output and "triton" in record
    assert [entry["tensors"] for entry in record["models"].values()] == [148, 291]
    for entry in record["models"].values():
        assert entry["kernels"] == "foreach (DISTCLIP_KERNELS=foreach)" and len(entry["quartiles_ms"]) == 5
        assert all({"distclip", "Clipper", "torch", "floor"} <= row.keys() for row in entry["quartiles_ms"].values())
    assert "16 of 54 targets timed: only an H100" in (tmp_path / "gpu.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("name", "tensors", "gigabytes"),
    [
        ("gpt2", 148, 0.5),
        ("llama1b-bf16", 147, 3.0),
        ("lora", 448, 0.2),
        ("llama8b/8", 291, 4.0),
        ("llama8b-bf16/8", 291, 2.0),
        ("llama70b/512", 723, 0.6),
        ("moe/64", 4634, 0.5),
    ],
)
def test_the_models_have_the_sizes_that_the_targets_were_set_for(name, tensors, gigabytes):
    blocks, dtype, ranks = JOBS[name]
    sizes = [math.prod(shape) for block in blocks for shape in block]
    assert (len(sizes), round(sum(sizes) * dtype.itemsize / ranks / 1e9, 1)) == (tensors, gigabytes)


def test_a_target_is_met_only_at_or_above_its_ratio():
    row = {"torch": [0, 3.0, 9], "distclip": [0, 2.0, 9], "Clipper": [0, 4.0, 9], COMPILED: [0, 1.0, 9]}
    page = targets.compare({"gpt2": {"value": row}}, judged=True)
    assert "| distclip | 1.50 | 1.5 | met | 0.50 |" in page and "| Clipper | 0.75 | 0.9 | missed | 0.25 |" in page
    assert "2 of 54 targets timed: 1 met, 1 missed" in page


def _with_stand_ins():
    model, case = build([[(8, 8), (8,)]], "plain", torch.float32, torch.device("cpu")), Case("tiny", "clipped")
    calls, params = contenders(case, model, "plain"), list(model.parameters())
    with pytest.raises(AssertionError, match="idle did not clip"):
        time_case(case, calls | {"idle": lambda: None}, params, 2)
    broken = time_case(case, calls | {COMPILED: lambda: 1 / 0}, params, 2)
    endless = time_case(case, calls | {COMPILED: lambda: time.sleep(60)}, params, 2, compile_seconds=1)
    return table("tiny", {"broken": broken, "endless": endless})


def test_a_contender_that_fails_to_compile_or_to_clip_gets_no_time():
    (page,) = run(1, _with_stand_ins)
    assert page.count("| failed |") == 2
    assert "did not compile: ZeroDivisionError" in page and "did not compile in 1 s" in page


@pytest.mark.skipif(sys.platform != "linux", reason="Triton exists for Linux only")
def test_the_host_benchmark_counts_the_launches_that_it_drops():
    output = command(sys.executable, "benchmarks/host.py", "--models", "llama8b/8", "--rounds", 1)
    assert len(re.findall(r"\| 291 \| .+? (?:\| [\d.]+ \| [1-9] ){2}\|", output)) == 4


def test_the_overheads_are_ratios_to_a_baseline_in_the_same_run():
    flags = ["--model", "many", "--layouts", "plain", "--rounds", 2, "--steps", 8]
    output = command(sys.executable, "benchmarks/overheads.py", *flags)
    ratios = re.findall(r"\| ([^|]+) \| [\d.]+ ± [\d.]+ \| ([\d.]+) \|", output)
    rules = ["Norm", "Chain(SkipSpikes(), Norm)", "Groups, two norms", "history=1000"]
    assert [name for name, _ in ratios] == [*rules, *rules, "history=1000", "by_rank=True"]
    assert [ratio for _, ratio in ratios[::4]] == ["1.00"] * 3 and "Growth over 8 steps" in output


def test_each_integration_gets_a_ratio_to_its_frameworks_own_clipping():
    output = command(sys.executable, "benchmarks/frameworks.py", "--rounds", 1, "--steps", 5)
    names = re.findall(r"\| \w+: `(\w+)` \| \d+\.\d\d \|", output)
    assert names == ["clip_grad_norm_", "AcceleratorClipper", "attach", "ClipCallback"]


def test_stepping_in_the_backward_pass_is_compared_with_torch_and_with_two_passes():
    flags = ["--layouts", "plain", "--models", "many", "--optimizers", "SGD", "--rounds", 2]
    output = command(sys.executable, "benchmarks/in_backward.py", *flags)
    assert re.findall(r"\| SGD \| (.+?) \|", output) == ["torch", "`backward_and_step`", "two passes"]


def _peaks():
    import memory

    peaks = []
    for dtype in (torch.float32, torch.bfloat16):
        # A float32 copy of this rank's half would be 36 MiB, too large for malloc to serve from freed memory.
        # The many matrices would show a heap that fragments.
        model = build([[(2304, 8192), (768,)], [(768, 768)] * 40], "FSDP2", dtype, torch.device("cpu"))
        calls = [distclip.Clipper(model, rule).clip for rule in memory.rules(model).values()]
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
