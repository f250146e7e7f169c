"""`distclip run` on scripts of many kinds, and what `report` finds in each."""

import contextlib
import gc
import importlib.util
import io
import json
import math
import os
import re
import resource
import runpy
import signal
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

import distclip
from distclip._cli.main import main
from distclip._diagnose.watch import processes
from distclip._diagnose.watch.journal import Settings
from distclip._history.writer import writer
from marks import gloo_pipelines
from ranks import ROOT, command, finish, free_port, run, start, torchrun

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
    for words, weights in zip(scripts, plain, strict=True):
        gc.collect()
        watcher = processes.watch(Settings(str(folder / words), by_rank=True, launch=words, script=SCRIPTS))
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "distclip")
            assert output_of(words) == weights != "", words
            watcher.finish(is_the_launcher=True)
        said[words] = [str(each.message) for each in caught if "distclip" in str(each.message)]
    return said


def report(folder):
    status, text = printed_by(main, ["report", str(folder), "--json"])
    found = json.loads(text)
    expected = ("findings", 1) if found["findings"] else ("not_verified", 3) if found["undecided"] else ("verified", 0)
    assert (found["verdict"], status) == expected and status == printed_by(main, ["report", str(folder)])[0]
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
    **each("loop", "each, halves, value, largest_by_hand, bfloat16, copied, huge"),
    **each("loop", "part inf, never", "unseen?"),
    "loop one_percent": "wrong_norm",
    "loop part": "left_out",
    **each("misplaced", "spent, late, late huge, early, early to_zero", "no_effect"),
    **each("misplaced", "cleared, cleared to_zero, zeros", "no_gradient"),
    **each("misplaced", "spent inf, late inf", "unseen?"),
    **each("misplaced", "discarded, idle_step"),
    **each("accumulating", "0, 1, 1 2, 0 1 2", "mid_accumulation"),
    **each("accumulating", "2, 2 other_pass, 2 logs"),
    "accumulating 0 inf": "unseen?",
    **each("scaled", "overflow, overflow fused, multiplied, multiplied fused, divided, plain_step by_hand"),
    "scaled zeros": "no_gradient",
    **each("scaled", "never overflow, too_soon inf", "unseen?"),
    **each("scaled plain_step", "too_soon inf, multiplied", "still_scaled"),
    "scaled too_soon plain_step": "still_scaled still_scaled",
    **each("scaled too_soon", "overflow, fused, value", "still_scaled"),
    "scaled small_scale": "still_scaled?",
    **each("head_only", "zeroed, ", "extra_gradients?"),
    "head_only auxiliary": "extra_gradients? left_out?",
    "two_optimizers one_pass slow": "left_out?",
    **each("two_optimizers", "in_turn, interleaved"),
    **each("unusual", "closure, inside, master, warm_up, no_autograd, some"),
    "sparse": "left_out?",
    **each("ours", "agc, value, clipper chain scaler"),
    "ours clipper part": "left_out",
    **each("ours scaler", "function", "still_scaled"),
    **each("zeroing", "nowhere, by_epoch, nowhere masters", "not_zeroed"),
    **each("zeroing", "in_place, through_data, through_data masters"),
    "zeroing forgotten_once": "not_zeroed?",
    **each("limited", "0, -1, 0 value", "bad_limit"),
    "limited nan": "bad_limit nonfinite",
    **each("spoiled", "steps, steps value_nan", "nonfinite"),
    **each("spoiled", "skips, scaler, scaler fused, clipper"),
    **each("after_the_call", "restored, copied_first, copied_first joined, main_grad, assigned", "no_effect"),
    **each("after_the_call", "noise, cloned, copied_last, copied_last joined, logs, clipper_logs"),
    **each("after_the_call", "other, overwritten", "edited?"),
    **each("after_the_call", "every_other, if_large", "left_out?"),
    **each("after_the_call", "own_code, no_optimizer", "unseen?"),
}
TWO_RANKS = {
    **each("loop", "ddp, by_hand, tp"),
    "loop ddp alone huge": "left_out?",
    "loop fsdp1 alone": "wrong_norm left_out?",
    **each("loop", "ddp alone inf, ddp no_sync never, ddp no_sync inf, fsdp1 inf", "unseen?"),
    **each("loop", "ddp no_sync, ddp no_sync_once, replicate no_sync, averaged_last", "unsynchronised"),
    "accumulating fsdp2 0": "no_effect",
    "loop ddp uneven": "unsynchronised?",
    **each("loop", "ddp alone, by_hand alone", "unsynchronised? left_out?"),
    **each("loop", "ddp summed_copies, fsdp1 orig, fsdp1 value_first, fsdp2 local_norm", "wrong_norm"),
    **each("loop fsdp1", "own_method orig, own_method value_first"),
    **each("loop fsdp2", "l1, largest, max_over_shards, sum_over_shards, halves, value_first, bfloat16"),
    **each("", "partial, ours forgotten", "wrong_norm?"),
    "loop": "unsynchronised?",
    "scaled fsdp1 own_method too_soon": "still_scaled",
    **each("", "stages tied, ours fsdp1, ours fsdp2 halves, ours stages"),
    "ours ddp needless": "wrong_norm",
    **each("zeroing nowhere", "ddp, fsdp2, fsdp1 own_method, fsdp1 own_method orig", "not_zeroed"),
    **each("zeroing in_place", "ddp, fsdp2, fsdp1 own_method, fsdp1 own_method orig"),
}
FOUR_RANKS = {"loop fsdp1 hybrid own_method": "", "stages": "wrong_norm?"}
LIGHTNING = each("with_lightning", "clip, scaler, ours scaler") | {"with_lightning never": "unseen?"}
ACCELERATE = each("with_accelerate", "value, scaler") | {
    "with_accelerate spent": "no_effect",
    "with_accelerate always": "mid_accumulation",
}


@pytest.mark.parametrize(
    ("world", "expected"),
    [
        pytest.param(1, ONE_PROCESS, id="one process"),
        pytest.param(2, TWO_RANKS, id="two ranks"),
        pytest.param(4, FOUR_RANKS, id="four ranks", marks=pytest.mark.long),
        pytest.param(2, {"pipeline": "", "pipeline apart": "wrong_norm"}, id="pipeline", marks=gloo_pipelines),
        pytest.param(4, {"pipeline fsdp2": ""}, id="sharded pipeline", marks=[gloo_pipelines, pytest.mark.long]),
        pytest.param(1, {"loop compiled_model": "", "compiled": "unseen?"}, id="compiled", marks=pytest.mark.long),
        pytest.param(
            2, each("", "with_accelerate, with_trainer, with_trainer ours"), id="accelerate", marks=FRAMEWORKS
        ),
        pytest.param(1, LIGHTNING, id="lightning", marks=FRAMEWORKS),
        pytest.param(1, ACCELERATE, id="accelerate's own calls", marks=FRAMEWORKS),
    ],
)
def test_scripts_get_their_findings_and_no_others(world, expected, tmp_path):
    reports = watch(world, expected, tmp_path)
    wrong = [words for words, found in reports.items() if kinds(found) != expected[words]]
    assert not wrong, "\n".join(f"{words}: {text_of(tmp_path / words)}" for words in wrong)
    for words, found in reports.items():
        spans = [(record["first_step"], record["last_step"], record["ranks"]) for record in found["records"]]
        count = 2 if "in_turn" in words or "auxiliary" in words else 1
        assert spans == [(0, 5, [*range(world)])] * count, words
        if words in ("loop never", "loop value", "ours agc", "loop fsdp2 l1", "loop fsdp1 inf"):
            assert found["records"][0]["clipped_fraction"] == (not words.endswith(("never", "inf"))), words
        if words in ("loop ddp", "loop tp", "loop by_hand", "ours fsdp1", "stages", "scaled multiplied fused"):
            jobs = world // 2 if words == "stages" else 1  # Each pair of stages clips alone.
            assert found["records"][0]["largest_received"] == pytest.approx(0.5 * jobs**0.5, rel=1e-4), words


def text_of(folder):
    return " ".join(printed_by(main, ["report", str(folder)])[1].split())


def test_the_text_gives_the_evidence_and_the_cure_that_fits(tmp_path):
    expected = {
        "loop": r"^verified: .*clip_grad_norm_ at training_scripts.py:\d+ limits the norm to 0.5, and clipped 6 of 6 "
        r"steps. The largest norm that an optimizer received was 0.5\.",
        "loop value spike": r"limits each value to 0.05, (?!.*would clip)",
        "loop spike": r"would clip 10%\. Most of the norm is in head: a median of .*, beside .* in body\.",
        "misplaced early": "comes before the backward pass",
        "misplaced late": "comes after the optimizer has stepped",
        "after_the_call main_grad": "the gradients are in main_grad",
        "after_the_call assigned": "puts them into .grad only afterwards",
        "after_the_call other": r"over 10% off what the call at \S+ left, in 6 of 6 steps.* got 1.99 .*--allow edited",
        "after_the_call no_optimizer": "written by hand cannot be seen.*Optimizer subclass.*--allow unseen",
        "misplaced cleared": "the script zeroed them",
        "misplaced zeros": "no backward pass made a gradient",
        "adversarial": r"of ModuleList[ #\d]*\.1 \(4.*ModuleList[ #\d]*\.0",
        "spoiled steps": r"first in step 3, in body.weight.* on rank 0\.",
        "spoiled scaler endless": "22 steps in a row were skipped, from step 3, in body.weight",
        "spoiled skips endless": "22 steps in a row were skipped",
        "two_passes": "^verified",
    }
    watch(1, expected, tmp_path)
    for words, pattern in expected.items():
        assert re.search(pattern, text_of(tmp_path / words)), words


def test_under_unknown_code_the_norms_are_those_from_before_it(tmp_path):
    known, unknown = watch(1, ["after_the_call spike", "after_the_call own_code spike"], tmp_path).values()
    assert unknown["verdict"] == "not_verified" and [each["step"] for each in unknown["records"][0]["spikes"]] == [20]
    for key in ("percentiles", "largest_received", "clipped_fraction"):
        assert unknown["records"][0][key] == pytest.approx(known["records"][0][key], rel=1e-4)


def test_a_record_without_its_end_is_not_verified(tmp_path):
    watch(1, ["two_optimizers in_turn"], tmp_path)
    first, second = tmp_path.rglob("*.distclip")
    data = first.read_bytes()
    first.write_bytes(data[:-200])
    assert kinds(report(tmp_path)) == "unseen?"
    first.write_bytes(data)
    second.unlink()
    assert kinds(report(tmp_path)) == "unseen?"


def _with_a_disk_that_fails_once(folder):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    watcher = processes.watch(Settings(str(folder), by_rank=True, launch="a", script="train.py"))
    with pytest.warns(RuntimeWarning, match="cannot write"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        output_of("limited 0")
        writer().flush()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    output_of("loop")
    watcher.finish()


def test_a_full_disk_loses_no_finding_and_proves_nothing(tmp_path):
    run(1, _with_a_disk_that_fails_once, tmp_path)
    assert kinds(report(tmp_path)) == "bad_limit"
    next(path for path in tmp_path.rglob("*.distclip") if b"bad_limit" in path.read_bytes()).unlink()
    assert "is not whole" in text_of(tmp_path)


def _while_capturing(folder):
    watcher = processes.watch(Settings(str(folder), by_rank=False, launch="a", script="train.py"))
    output_of("loop")
    with mock.patch("distclip._diagnose.watch.watcher.capturing", return_value=True):
        output_of("loop")
    watcher.finish()


def test_nothing_is_looked_at_while_a_graph_is_captured(tmp_path):
    run(1, _while_capturing, tmp_path)
    assert [record["last_step"] for record in report(tmp_path)["records"]] == [5] and "inside a CUDA graph" in text_of(
        tmp_path
    )


def _objects_after_each_of_two_runs(folder):
    processes.watch(Settings(str(folder), by_rank=True, launch="a", script="train.py"))
    counts = []
    for _ in range(2):
        output_of("copying spike")
        writer().flush()
        gc.collect()
        counts.append(len(gc.get_objects()))
    return counts


def test_a_script_that_copies_its_model_in_every_step_leaks_nothing(tmp_path):
    ((first, second),) = run(1, _objects_after_each_of_two_runs, tmp_path)
    assert second - first < 200 and [record["last_step"] for record in report(tmp_path)["records"]] == [79]


def test_clipping_another_network_than_the_one_that_steps_is_not_passed(tmp_path):
    expected = each("adversarial", ", frozen")
    expected |= each("adversarial", "critic_only, wrong_network, wrong_network frozen", "left_out?")
    expected |= {"head_only wrong_network": "left_out?", "two_optimizers one_pass": "left_out?"}
    reports = watch(1, expected, tmp_path)
    assert {words: kinds(found) for words, found in reports.items()} == expected
    (history,) = distclip.read_records(tmp_path / "head_only wrong_network")
    assert history.norms(0) == pytest.approx(reference_norms([0]), rel=1e-5)  # The head, which steps, is there too.
    assert (
        "'s 0.body.weight, 0.body.bias and 2 more stepped"
        in reports["adversarial wrong_network"]["undecided"][0]["text"]
    )


def test_of_many_records_the_text_shows_the_longest_and_the_json_all(tmp_path):
    (found,) = watch(1, ["inner_optimizers"], tmp_path).values()
    text = printed_by(main, ["report", str(tmp_path)])[1]
    assert kinds(found) == "left_out?" and len(found["records"]) == 13
    assert text.count("Steps 0 to ") == 10 and "Steps 0 to 5 " in text and "3 more records" in text


def test_an_empty_stage_gets_no_finding_and_a_refused_layout_one_warning(tmp_path):
    scripts = ["stages empty", "loop fsdp1 orig own_method refused"]
    messages = [said[scripts[1]] for said in run(2, _plain_and_watched, scripts, tmp_path)]
    assert [len(some) for some in messages] == [1, 1] and "not reduced and sharded" in messages[0][0]
    assert [kinds(report(tmp_path / words)) for words in scripts] == ["", "unseen?"]


@pytest.mark.long
def test_a_step_that_is_all_compiled_is_recorded_after_its_pass(tmp_path):
    (found,) = watch(1, ["compiled all"], tmp_path).values()
    assert kinds(found) == "unseen?" and [(r["first_step"], r["last_step"]) for r in found["records"]] == [(0, 5)]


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
        (1, "scaled multiplied fused"),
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
    assert kinds(report(tmp_path / "distclip-record")) == "unseen?"


@pytest.mark.long
def test_workers_and_forks_add_nothing_to_the_record(tmp_path):
    command(sys.executable, "-m", "distclip", "run", "--record", tmp_path, SCRIPTS, "workers")
    found = report(tmp_path)
    assert not kinds(found) and [record["last_step"] for record in found["records"]] == [5]
    assert len([*tmp_path.rglob("*.distclip")]) == 1


@pytest.mark.long
@pytest.mark.parametrize(("words", "expected"), [("spawn", ""), ("fork", ""), ("spawn 0", "bad_limit")])
def test_ranks_that_the_script_launches_form_one_launch(words, expected, tmp_path):
    output = command(sys.executable, "-m", "distclip", "run", SCRIPTS, "launcher", *words.split(), cwd=tmp_path)
    found = report(tmp_path)
    assert output.endswith(": distclip report\n") and kinds(found) == expected
    assert [record["ranks"] for record in found["records"]] == [[0, 1], [0]]  # The last is after the group has gone.
    status = 1 if expected else 0
    assert "earlier" not in command(sys.executable, "-m", "distclip", "report", cwd=tmp_path, status=status)


@pytest.mark.long
def test_lightning_under_plain_python_is_watched_on_all_ranks(tmp_path):
    command(sys.executable, "-m", "distclip", "run", "--record", tmp_path, SCRIPTS, "with_lightning", "two")
    found = report(tmp_path)
    assert found["verdict"] == "verified" and [record["ranks"] for record in found["records"]] == [[0, 1]]


@pytest.mark.long
@pytest.mark.parametrize("imports", ["sys", "sys, torch", "sys, distclip"])
def test_a_child_that_never_trains_leaves_no_file_and_runs_the_users_sitecustomize(imports, tmp_path):
    child = f"import {imports}, sitecustomize; print(sitecustomize.whose, 'torch' in sys.modules)"
    (tmp_path / "sitecustomize.py").write_text("whose = 'mine'")
    (tmp_path / "job.py").write_text(f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])")
    path = os.pathsep.join([str(tmp_path), str(ROOT)])
    output = command(sys.executable, "-m", "distclip", "run", "job.py", cwd=tmp_path, PYTHONPATH=path)
    assert output.splitlines()[:-1] == [f"mine {imports != 'sys'}"]
    assert len([*tmp_path.rglob("*.distclip")]) == 1 and report(tmp_path)["script"] == "job.py"


@pytest.mark.long
@pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="DeepSpeed is not installed")
def test_deepspeed_is_measured_by_its_own_norm_and_limit(tmp_path):
    expected = each("with_deepspeed spike", "1, 2, 3")
    expected |= {"with_deepspeed spike 2 never": "unseen?", "with_deepspeed spike 2 never by_hand": "no_effect"}
    expected |= {"with_deepspeed spike 2 accelerate": "", "with_deepspeed spike 2 never accelerate": "no_effect"}
    reports = watch(2, expected, tmp_path)
    assert {words: kinds(found) for words, found in reports.items()} == expected
    for words, found in reports.items():
        (record,) = found["records"]
        (history,) = distclip.read_records(tmp_path / words)
        assert [*history.norms(0).values()] == pytest.approx([math.hypot(*reference_norms([0, 1]).values())], rel=1e-4)
        assert [spike["step"] for spike in record["spikes"]] == [20] and "DeepSpeed" in text_of(tmp_path / words)
        assert (record["largest_received"] == pytest.approx(0.5, rel=1e-3)) == ("never" not in words)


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
