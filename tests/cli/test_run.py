"""`distclip run` on scripts of many kinds, and what `report` finds in each."""

import contextlib
import gc
import io
import json
import os
import re
import runpy
import sys
import warnings
from pathlib import Path

import pytest
import torch

import distclip
from distclip._cli import patches
from distclip._cli.main import main
from distclip._cli.timeline import Timeline
from distclip._cli.watcher import Watcher
from distclip._history.writer import writer
from marks import gloo_pipelines
from ranks import command, finish, free_port, run, start, torchrun

SCRIPTS = str(Path(__file__).with_name("training_scripts.py"))
FRAMEWORKS = (
    pytest.mark.long,
    pytest.mark.preload("distclip.integrations.transformers", "distclip.integrations.lightning"),
)
pytestmark = pytest.mark.preload("distclip._cli.run")


def printed_by(function, *args, **kwargs):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        result = function(*args, **kwargs)
    return result, output.getvalue()


def output_of(words):
    sys.argv = [SCRIPTS, *words.split()]
    if "compiled" in words:
        torch.compiler.reset()
    return printed_by(runpy.run_path, SCRIPTS, run_name="__main__")[1]


def _plain_and_watched(scripts, folder):
    """Each script must end with the same weights. Returns the warnings that watching it gave."""
    os.environ.update(ACCELERATE_USE_CPU="true", CUDA_VISIBLE_DEVICES="", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ["OMP_NUM_THREADS"] = "1"
    plain, said = [*map(output_of, scripts)], {}
    patches.install(watcher := Watcher(folder, by_rank=True))
    for words, weights in zip(scripts, plain, strict=True):
        gc.collect()
        watcher.folder = folder / words
        watcher.compiled.clear()
        watcher.restart()
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "distclip")
            assert output_of(words) == weights != "", words
            watcher.finish()
        said[words] = [str(each.message) for each in caught if "distclip" in str(each.message)]
    writer().flush()  # These ranks leave without Python's handlers.
    return said


def report(folder):
    status, text = printed_by(main, ["report", str(folder), "--json"])
    found = json.loads(text)
    assert status == bool(found["findings"]) == printed_by(main, ["report", str(folder)])[0]
    return found


def watch(world, scripts, folder):
    for said in run(world, _plain_and_watched, [*scripts], folder, seconds=400):
        assert {words: messages for words, messages in said.items() if messages} == {}
    return {words: report(folder / words) for words in scripts}


def kinds(found):
    """With a question mark behind the undecided."""
    return " ".join([*(one["kind"] for one in found["findings"]), *(f"{one['kind']}?" for one in found["undecided"])])


def each(script, variants, expected=""):
    return {f"{script} {words}".strip(): expected for words in variants.split(", ")}


ONE_PROCESS = {
    **each("loop", "each, halves, value, largest_by_hand, bfloat16, copied, part inf, never, diverging"),
    "loop one_percent": "wrong_norm",
    "loop part": "left_out",
    **each("misplaced", "spent, late, early, cleared, cleared to_zero", "no_effect"),
    **each("misplaced", "spent inf, late inf, late huge, zeros, discarded, idle_step"),
    **each("accumulating", "0, 1", "no_effect?"),
    **each("accumulating", "0 inf, 2 other_pass, 1 2"),
    **each("scaled", "overflow, never overflow, multiplied, divided, too_soon inf, zeros"),
    **each("scaled too_soon", "overflow, fused, value", "still_scaled"),
    **each("", "scaled small_scale, scaled too_soon plain_step", "still_scaled?"),
    **each("scaled plain_step", "by_hand, too_soon inf"),
    **each("head_only", "zeroed, auxiliary"),
    "head_only": "wrong_norm?",
    **each("two_optimizers", "one_pass slow, in_turn, interleaved"),
    **each("unusual", "closure, inside, master, warm_up, no_autograd, some"),
    "sparse": "",
    **each("ours", "agc, value, clipper chain scaler"),
    "ours clipper part": "left_out",
    **each("ours scaler", "function", "still_scaled"),
}
TWO_RANKS = {
    **each("loop", "ddp alone inf, ddp alone huge, ddp no_sync never, ddp no_sync inf, by_hand, tp"),
    **each("loop", "ddp no_sync, ddp no_sync_once, replicate no_sync", "unsynchronised"),
    "accumulating fsdp2 0": "no_effect?",
    **each("loop", "ddp uneven, ddp alone, by_hand alone", "unsynchronised?"),
    **each("loop", "ddp summed_copies, fsdp1 orig, fsdp1 value_first, fsdp1 alone, fsdp2 local_norm", "wrong_norm"),
    **each("loop fsdp1", "own_method orig, own_method value_first, inf"),
    **each("loop fsdp2", "l1, largest, max_over_shards, sum_over_shards, halves, value_first, bfloat16"),
    **each("", "loop, partial, ours forgotten", "wrong_norm?"),
    "scaled fsdp1 own_method too_soon": "still_scaled",
    **each("", "stages tied, ours fsdp1, ours fsdp2 halves, ours stages"),
    "ours ddp needless": "wrong_norm",
}
FOUR_RANKS = {"loop fsdp1 hybrid own_method": "", "stages": "wrong_norm?"}


@pytest.mark.parametrize(
    ("world", "expected"),
    [
        pytest.param(1, ONE_PROCESS, id="one process"),
        pytest.param(2, TWO_RANKS, id="two ranks"),
        pytest.param(4, FOUR_RANKS, id="four ranks", marks=pytest.mark.long),
        pytest.param(2, {"pipeline": "", "pipeline apart": "wrong_norm?"}, id="pipeline", marks=gloo_pipelines),
        pytest.param(4, {"pipeline fsdp2": ""}, id="sharded pipeline", marks=[gloo_pipelines, pytest.mark.long]),
        pytest.param(1, {"loop compiled_model": "", "compiled": "wrong_norm?"}, id="compiled", marks=pytest.mark.long),
        pytest.param(
            2, each("", "with_accelerate, with_trainer, with_trainer ours"), id="accelerate", marks=FRAMEWORKS
        ),
        pytest.param(1, each("with_lightning", "clip, never, scaler, ours scaler"), id="lightning", marks=FRAMEWORKS),
    ],
)
def test_scripts_get_their_findings_and_no_others(world, expected, tmp_path):
    reports = watch(world, expected, tmp_path)
    assert {words: (kinds(found), found) for words, found in reports.items() if kinds(found) != expected[words]} == {}
    for words, found in reports.items():
        spans = [(record["first_step"], record["last_step"], record["ranks"]) for record in found["records"]]
        last = 11 if words == "accumulating 1 2" else 5  # A pass between two calls starts a new step.
        count = 2 if "in_turn" in words or "interleaved" in words else 1
        assert spans == [(0, last, [*range(world)])] * count, words
        if words in ("loop never", "loop value", "ours agc", "loop fsdp2 l1", "loop fsdp1 inf"):
            assert found["records"][0]["clipped_fraction"] == (not words.endswith(("never", "inf"))), words
        text = printed_by(main, ["report", str(tmp_path / words)])[1]
        assert ("no clipping call was seen" in text) == (
            "never" in words or words == "compiled"
        ) or "misplaced" in words


def test_clipping_another_network_than_the_one_that_steps_is_not_passed(tmp_path):
    expected = each("adversarial", ", frozen, critic_only") | each(
        "adversarial wrong_network", ", frozen", "no_effect?"
    )
    expected |= {"head_only wrong_network": "no_effect?", "two_optimizers one_pass": ""}
    reports = watch(1, expected, tmp_path)
    assert {words: kinds(found) for words, found in reports.items()} == expected
    (history,) = distclip.read_records(tmp_path / "head_only wrong_network")
    assert history.norms(0) == pytest.approx(reference_norms([0]), rel=1e-5)  # The head, which steps, is there too.
    line = re.search(r"training_scripts.py:(\d+)", reports["adversarial wrong_network"]["undecided"][0]["text"])[1]
    assert "wrong_network" in Path(SCRIPTS).read_text().splitlines()[int(line) - 1]


@pytest.mark.parametrize(("later", "expected"), [((7, 3), ["piling_up"]), ((7, 1), []), ((8, 3), [])])
def test_a_new_gradient_is_no_pile_even_at_the_old_ones_address(later, expected):
    remarks = []
    timeline = Timeline(lambda remark, where: remarks.append(remark))
    for version in ((7, 1), later):
        timeline.note_call("train.py:1", {1, 2}, {1}, {2: version})
        timeline.note_update({1}, set(), is_sure=True)
        timeline.close_step(by_a_pass=True)
    assert remarks == expected


def test_of_many_records_the_text_shows_the_longest_and_the_json_all(tmp_path):
    (found,) = watch(1, ["inner_optimizers"], tmp_path).values()
    text = printed_by(main, ["report", str(tmp_path)])[1]
    assert not kinds(found) and len(found["records"]) == 13
    assert text.count("Steps 0 to ") == 10 and "Steps 0 to 5 " in text and "3 more records" in text


def test_an_empty_stage_gets_no_finding_and_a_refused_layout_one_warning(tmp_path):
    scripts = ["stages empty", "loop fsdp1 orig own_method refused"]
    messages = [said[scripts[1]] for said in run(2, _plain_and_watched, scripts, tmp_path)]
    assert [len(some) for some in messages] == [1, 1] and "not reduced and sharded" in messages[0][0]
    assert [kinds(report(tmp_path / words)) for words in scripts] == ["", "wrong_norm?"]


@pytest.mark.long
def test_a_step_that_is_all_compiled_is_recorded_after_its_pass(tmp_path):
    (found,) = watch(1, ["compiled all"], tmp_path).values()
    assert kinds(found) == "wrong_norm?" and [(r["first_step"], r["last_step"]) for r in found["records"]] == [(1, 5)]


def reference_norms(drawers):
    """Each parameter's norm in the first step, from one plain model and the batches of these ranks."""
    sys.argv, argv = [SCRIPTS, "none"], sys.argv
    try:
        model = runpy.run_path(SCRIPTS)["network"]()
    finally:
        sys.argv = argv
    inputs = torch.cat([torch.randn(64, 8, generator=torch.Generator().manual_seed(10 * rank)) for rank in drawers])
    (model(inputs) - 1).square().mean().backward()
    return {name: float(param.grad.norm()) for name, param in model.named_parameters()}


@pytest.mark.parametrize(
    ("world", "scripts"),
    [
        (1, "scaled never fused"),
        (2, "loop ddp, loop by_hand, scaled fsdp1 own_method, ours fsdp2 clipper scaler"),
        pytest.param(4, "loop hsdp, loop tp", marks=pytest.mark.long),
    ],
)
def test_the_files_give_one_processs_norms_and_the_planted_spike(world, scripts, tmp_path):
    for words, found in watch(world, [f"{words} spike" for words in scripts.split(", ")], tmp_path).items():
        (history,), (record,) = distclip.read_records(tmp_path / words), found["records"]
        expected = reference_norms(range(2 if "tp" in words else world))
        assert not kinds(found) and history.norms(0) == pytest.approx(expected, rel=1e-5), words
        (spike,) = record["spikes"]
        assert (spike["step"], spike["parameters"][0]) == (20, "head.bias"), words
        assert spike["ranks"] == ([2, 3] if "tp" in words else [world - 1] * (world > 1)), words
        assert 0.1 < min(history.by_rank(0)) <= max(history.by_rank(0)) < 5, words
        if world > 1:  # A replica stands in for a missing rank.
            next((tmp_path / words).rglob("rank0-*")).unlink()
            (rest,) = (found := report(tmp_path / words))["records"]
            assert kinds(found) == "wrong_norm?" and rest["missing_ranks"] == [0] and 0 not in rest["ranks"], words
            assert (rest["percentiles"] == record["percentiles"]) == (words.split()[1] in ("ddp", "by_hand", "hsdp"))


def test_one_bad_microbatch_in_eight_names_its_rank(tmp_path):
    watch(2, ["loop ddp accumulate spike"], tmp_path)
    (history,) = distclip.read_records(tmp_path)
    low, high = history.by_rank(20)
    assert high < 3 * low and "rank 1 computed" in (text := history.explain(20, by_rank=True)) and "None" not in text
    assert history.explain(21, by_rank=True).endswith("None stands out.")


def _messages_under(words):
    with torch.profiler.profile() as profile:
        assert printed_by(main, words)[0] == 0
    writer().flush()
    return [event.name for event in profile.events() if event.name.startswith(("gloo", "c10d"))]


def test_watching_sends_nothing_and_ranks_own_norms_can_be_left_out(tmp_path):
    assert run(2, _messages_under, ["run", "--no-by-rank", "--record", str(tmp_path), SCRIPTS, "loop"]) == [[], []]
    with pytest.raises(ValueError, match="--no-by-rank"):
        distclip.read_records(tmp_path)[0].by_rank()


PROBE = """
import atexit, pickle, sys, neighbour
class Thing: pass
atexit.register(lambda: print(len(pickle.dumps(Thing())) > 0))
print(__name__, sys.argv[1:], sys.argv[0], __file__, sys.path[0], __spec__ and __spec__.name)
{}
"""


@pytest.mark.long
@pytest.mark.parametrize(("target", "end", "status"), [(["sub/job.py"], "1 / 0", 1), (["-m", "job"], "sys.exit(7)", 7)])
def test_the_script_sees_what_python_would_give_it(target, end, status, tmp_path):
    (tmp_path / "sub").mkdir()
    folder = tmp_path / "sub" if len(target) == 1 else tmp_path
    (folder / "job.py").write_text(PROBE.format(end))
    (folder / "neighbour.py").touch()
    words, options = [*target, "--record", "x", "--", "-m", "-h", "a b"], dict(cwd=tmp_path, status=status)
    plain, watched = (command(sys.executable, *first, *words, **options) for first in ([], ["-m", "distclip", "run"]))
    assert {line for line in plain.splitlines() if not line.startswith(" ")} <= set(watched.splitlines())
    assert kinds(report(tmp_path / "distclip-record")) == "no_effect?"


@pytest.mark.long
def test_workers_and_forks_add_nothing_to_the_record(tmp_path):
    command(sys.executable, "-m", "distclip", "run", "--record", tmp_path, SCRIPTS, "workers")
    found = report(tmp_path)
    assert not kinds(found) and [record["last_step"] for record in found["records"]] == [5]
    assert len([*tmp_path.rglob("*.distclip")]) == 1


@pytest.mark.long
def test_a_killed_job_and_its_resumption_on_other_ranks_are_read_from_the_files(tmp_path):
    words = ["-m", "distclip", "run", "--record", tmp_path, SCRIPTS, "loop", "fsdp2"]
    job = start("torchrun", f"--master-port={free_port()}", "--nproc-per-node=2", *words, "spike", "killed")
    assert "SIGKILL" in finish(job, status=1)
    torchrun(3, *words)
    killed, resumed = report(tmp_path)["records"]
    assert (killed["last_step"], killed["ranks"], resumed["last_step"], resumed["ranks"]) == (30, [0, 1], 5, [0, 1, 2])
    assert [(each["step"], each["parameters"][0], each["ranks"]) for each in killed["spikes"]] == [
        (20, "head.bias", [1])
    ]
