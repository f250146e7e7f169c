"""`verified` means that every optimizer received what a right call left, and `--allow` accepts what is meant."""

import json
import shutil
import subprocess
import sys

import pytest
from test_run import FRAMEWORKS, each, kinds, printed_by, report, text_of, watch

from distclip._cli.main import main
from ranks import FIXTURES, ROOT

pytestmark = pytest.mark.preload("distclip._cli.run")

ONE_PROCESS = {
    **each("receiving", "edit 0.91, edit 1.09, grad_scale 1, extra counted 0.04, extra logs, logs scaler"),
    **each("receiving", "edit 0.89, edit 1.11, grad_scale 4", "edited?"),
    **each("receiving nested", ", masters, further"),
    "receiving extra counted 0.06": "extra_gradients?",
    **each("receiving extra second", ", logs", "left_out?"),
    "receiving second": "no_gradient",
    "receiving edit 0": "no_gradient",
    "receiving scaler second_pass": "still_scaled",
    "receiving opacus": "unseen?",
    "receiving forgotten": "extra_gradients?",
    **each("inside_the_step", "hooks first_clips, hooks first_clips last_zeroes, subclass first_clips last_zeroes"),
    **each("inside_the_step", "hooks last_clips, subclass last_clips", "no_effect"),
    "inside_the_step hooks before_clips first_triples": "edited?",
    "inside_the_step subclass first_passes beside": "left_out?",
    "two_optimizers between": "no_effect",
    "inside_the_step before_clips before_zeroes beside": "no_gradient",
    **each("", "one_line, receiving shared, reevaluating"),
    **each("", "one_line part, receiving shared then_edits, reevaluating spares_first", "left_out?"),
    "introspecting": "",
    "threaded in_turn": "",
    "threaded": "unseen?",
}
TWO_RANKS = {
    **each("receiving ddp", "zero, own_zero"),
    **each("receiving", "ddp own_limit, ddp own_limit huge, fsdp2 own_limit, ddp ours own_rule", "unsynchronised"),
    **each("receiving", "averaging, averaging ours split", "unsynchronised"),
    "receiving ours split": "",
    "receiving fsdp2 one_skips": "unsynchronised",
    "receiving fsdp2 adapter ours": "unsynchronised",
    **each("receiving", "ddp one_zeroes, fsdp2 one_zeroes, ddp one_clips_more", "unsynchronised"),
    **each("", "receiving ddp one_skips last, loop by_hand lapses", "unsynchronised?"),
    "receiving fsdp2 lopsided": "",
    "receiving averaging edit 2": "unsynchronised edited?",
    **each("loop logs", "ddp accumulate, by_hand"),
    "joining ddp": "",
}


def status_with(folder, *allowed):
    return printed_by(main, ["report", str(folder), *(f"--allow={kind}" for kind in allowed)])[0]


@pytest.mark.parametrize(("world", "expected"), [(1, ONE_PROCESS), (2, TWO_RANKS)], ids=["one process", "two ranks"])
def test_each_effect_gets_its_kind_and_its_flag_accepts_it(world, expected, tmp_path):
    reports = watch(world, expected, tmp_path)
    wrong = [words for words, found in reports.items() if kinds(found) != expected[words]]
    assert not wrong, "\n".join(f"{words}: {text_of(tmp_path / words)}" for words in wrong)
    for words, found in reports.items():
        kind = expected[words].rstrip("?")
        if kind not in ("", "no_effect", "unsynchronised edited") and words != "threaded":
            (problem,) = found["findings"] + found["undecided"]
            assert problem["text"].endswith(f"--allow {kind}"), words
            assert status_with(tmp_path / words, kind, "nonfinite") == 0 != status_with(tmp_path / words, "nonfinite")
        if "nested" in words or words.endswith("zero"):
            assert found["records"][0]["largest_received"] == pytest.approx(0.5, rel=1e-3), words
    if world == 1:
        assert "several threads" in text_of(tmp_path / "threaded") and status_with(tmp_path / "threaded", "unseen") == 3
    else:
        text = text_of(tmp_path / "receiving fsdp2 adapter ours")
        assert "Nothing averages the gradients of 3.weight and 3.bias" in text and "Topology" not in text
        assert status_with(tmp_path / "receiving averaging edit 2", "unsynchronised") == 3


def test_an_allowed_kind_is_still_printed_and_some_things_cannot_be_allowed(tmp_path):
    watch(1, ["loop part", "loop never", "misplaced spent", "after_the_call own_code"], tmp_path)
    status, text = printed_by(main, ["report", str(tmp_path / "loop part"), "--allow", "left_out", "--json"])
    found = json.loads(text)
    assert (status, found["verdict"], found["allowed"], kinds(found)) == (0, "findings", ["left_out"], "left_out")
    assert "left_out (allowed): " in printed_by(main, ["report", str(tmp_path / "loop part"), "--allow=left_out"])[1]
    everything = ["left_out", "no_effect", "unseen", "wrong_norm"]
    for words in ("loop never", "misplaced spent"):
        assert status_with(tmp_path / words, *everything) == 3 and "--allow" not in text_of(tmp_path / words)
    assert status_with(tmp_path / "after_the_call own_code", "unseen") == 0
    path = max((tmp_path / "loop part").rglob("*.distclip"), key=lambda path: path.stat().st_size)
    path.write_bytes(path.read_bytes()[:-200])
    assert status_with(tmp_path / "loop part", *everything) == 3


def test_a_missing_rank_cannot_be_allowed(tmp_path):
    shutil.copytree(FIXTURES / "0.4.0" / "records" / "none", tmp_path / "copy")
    assert status_with(tmp_path) == 0
    next(tmp_path.rglob("rank1-*")).unlink()
    assert status_with(tmp_path, "wrong_norm", "unseen") == 3


def test_an_unknown_kind_gets_the_list(capsys):
    assert main(["report", "--allow", "left-out"]) == 2
    assert "one of bad_limit, edited, extra_gradients, left_out," in capsys.readouterr().err


def test_an_earlier_launchs_figures_are_only_in_the_json(tmp_path):
    shutil.copytree(FIXTURES / "records" / "run", tmp_path / "earlier")
    watch(1, ["loop"], tmp_path)
    assert text_of(tmp_path).count("Steps 0 to") == 1 and "Step 20" not in text_of(tmp_path)
    assert [record["last_step"] for record in report(tmp_path)["records"]] == [39, 5]


@pytest.mark.slow
def test_a_closed_pipe_ends_the_report_quietly_with_its_status():
    words = [sys.executable, "-m", "distclip", "report", FIXTURES / "records" / "run"]
    process = subprocess.Popen(words, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    process.stdout.close()
    assert (process.stderr.read(), process.wait(60)) == (b"", 1)


@pytest.mark.long
def test_a_step_in_one_graph_compiles_and_is_not_verified(tmp_path):
    (found,) = watch(1, ["receiving one_graph compiled"], tmp_path).values()
    assert kinds(found) == "unseen?" and "inside torch.compile" in found["undecided"][0]["text"]


@FRAMEWORKS[0]
@FRAMEWORKS[1]
def test_the_cures_fit_the_frameworks(tmp_path):
    import accelerate

    lightning, bare = watch(1, ["with_lightning scaler too_soon", "with_accelerate bare"], tmp_path).values()
    text = lightning["findings"][1]["text"]
    assert (
        kinds(lightning) == "mid_accumulation still_scaled"
        and "on_before_optimizer_step" in text
        and "unscale_" not in text
    )
    assert "no_effect" in kinds(bare) or (accelerate.__version__ != "1.16.0" and kinds(bare) == "left_out")
