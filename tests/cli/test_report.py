"""`distclip report`, on stored records and on bad input."""

import json
import math
import shutil

import pytest
import torch
from torch import nn

from distclip import Clipper, Norm
from distclip._cli.main import main
from distclip._history import format
from ranks import FIXTURES

WATCHED = FIXTURES / "records" / "run"  # `loop fsdp1 spike` of training_scripts.py on 2 ranks. Never write it again.


def report(capsys, *words):
    status = main(["report", *map(str, words)])
    return status, "".join(capsys.readouterr())


def record(folder, norms, name="weight", scaler=None):
    model = nn.Module()
    model.register_parameter(name, param := nn.Parameter(torch.ones(1)))
    clipper, optimizer = Clipper(model, Norm(89.5), record=folder), torch.optim.SGD([param])
    for norm in norms:
        model.zero_grad()
        (scaler.scale(param * norm) if scaler else param * norm).backward()
        clipper.step(optimizer, scaler)
    return clipper


def test_the_verdict_comes_first_and_all_fits_a_screen(capsys):
    status, text = report(capsys, WATCHED)
    words = " ".join(text.split())
    assert (
        status == 1
        and text.startswith("1 finding in the script.\n\nwrong_norm: ")
        and "model.clip_grad_norm_(max_norm)" in words
    )
    assert "Step 20: norm" in text and "in head.bias, head.weight and body.bias, from rank 1." in words
    assert len(text.splitlines()) < 24 and max(map(len, text.splitlines())) <= 100


def test_the_numbers_of_a_record(tmp_path, capsys):
    record(tmp_path, [*range(101), math.nan])
    record(tmp_path, [1, math.inf, 1, math.inf], scaler=torch.amp.GradScaler("cpu"))
    status, text = report(capsys, tmp_path, "--json")
    found = json.loads(text)
    assert (status, found["verdict"], found["findings"], found["undecided"]) == (0, None, [], [])
    assert found["records"][0] == {
        "first_step": 0,
        "last_step": 101,
        "ranks": [0],
        "percentiles": pytest.approx({"50": 50, "90": 90, "99": 99}),
        "clipped_fraction": pytest.approx(11 / 102),
        "largest_received": None,
        "spikes": [],
        "nonfinite": [{"step": 101, "parameters": ["weight"], "ranks": [], "scaled": False}],
    }
    assert [(each["step"], each["scaled"]) for each in found["records"][1]["nonfinite"]] == [(1, True), (3, True)]
    text = report(capsys, tmp_path)[1]
    assert "A limit of 90 would clip 10%, and 99 would clip 1%." in text and "Step 101, in weight." in text
    assert "2 steps overflowed, which may be routine. The last step is among them." in text


@pytest.mark.parametrize(("steps", "limits"), [(9, 0), (10, 1), (99, 1), (100, 2)])
def test_a_limit_is_suggested_only_for_a_share_of_at_least_one_step(steps, limits, tmp_path, capsys):
    record(tmp_path, range(steps))
    assert report(capsys, tmp_path)[1].count("would clip") == limits


def test_a_limit_of_zero_is_never_suggested(tmp_path, capsys):
    record(tmp_path, [0] * 20)
    assert "would clip" not in report(capsys, tmp_path)[1]


def test_findings_and_steps_are_those_of_the_latest_launch(tmp_path, capsys):
    shutil.copytree(WATCHED, tmp_path / "old")
    shutil.copytree(WATCHED, tmp_path / "a copy")
    status, text = report(capsys, tmp_path, "--step", 20)
    assert status == 1 and "Before the reduction, rank 1 computed" in text and text.count("Steps 0 to 39") == 1
    record(tmp_path, [1, 3])
    status, text = report(capsys, tmp_path, "--step", 1)
    assert status == 0 and "Step 1: norm 3" in text and "from an earlier launch" in text
    assert "The folder also holds 1 earlier launch. --json lists all." in text
    assert report(capsys, tmp_path, "--step", 20) == (
        2,
        "distclip report: The latest launch has no step 20; it has 0 to 1.\n",
    )


def test_dropped_passes_are_shown_with_their_rank(tmp_path, capsys):
    model = nn.Linear(1, 1)
    clipper = Clipper(model, Norm(1), record=tmp_path, drop_outliers=True)
    for factors in ([1.0] * 20, [1.0, 1000.0]):
        model.zero_grad()
        for factor in factors:
            (factor * model(torch.ones(1))).sum().backward()
        clipper.clip()
    assert "Dropped 1 backward pass, in step 1 (rank 0)." in report(capsys, tmp_path)[1]
    assert json.loads(report(capsys, tmp_path, "--json")[1])["records"][0]["dropped"] == [
        {"step": 1, "rank": 0, "passes": 1}
    ]


@pytest.mark.filterwarnings("ignore:Glyph")
def test_names_stay_text(tmp_path, capsys):
    name = "\x1b[2J\x9b\u202e\n$\\oops{$"
    record(tmp_path, [1] * 20 + [9, math.nan], name)
    status, text = report(capsys, tmp_path, "--step", 20, "--plot", tmp_path / "norms.png")
    assert status == 0 and text.replace("\n", "").isprintable() and text.count(r"\x1b[2J\x9b\u202e\n$") == 3
    assert (tmp_path / "norms.png").read_bytes().startswith(b"\x89PNG")
    text = report(capsys, tmp_path, "--json")[1]
    assert text.isascii() and json.loads(text)["records"][0]["spikes"][0]["parameters"] == [name]


def test_a_record_of_the_first_format_is_never_verified(capsys):
    status, text = report(capsys, FIXTURES / "0.3.0" / "records" / "none")
    assert status == 3 and "An earlier release made this record" in text


@pytest.mark.parametrize(
    "absurd", [{"world": 10**10}, {"rank": -1}, {"time": 1e18}, {"time": math.nan}, {"step": 1e300}, {"step": math.nan}]
)
def test_an_absurd_number_gets_status_2_and_the_files_name(absurd, tmp_path, capsys):
    header = dict(kind="clipper", job="a", id="a", rule="Norm", rank=0, world=1, time=0, by_rank=False)
    notes = format.note(**header | absurd) + format.note(columns=[["weight"]], groups=[], signature="a")
    row = format.row([absurd.get("step", 0), 1, 2, 0, 0, 1, 1, 1, 0, 0], [1])
    (tmp_path / "odd.distclip").write_bytes(format.PREAMBLE + notes + row)
    status, text = report(capsys, tmp_path)
    assert status == 2 and "odd.distclip has a" in text


def test_bad_input_gets_one_line_and_status_2(tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    (tmp_path / "other\x1b.distclip").write_text("Something else entirely.")
    for words, cause in [
        (["report", tmp_path / "nowhere"], "There is no folder"),
        (["report", tmp_path / "empty"], "There is no record"),
        (["report", tmp_path], r"other\x1b.distclip is not a distclip record"),
        (["report", WATCHED, "--plot", tmp_path / "nowhere" / "a.png"], "No such file"),
        (["run"], "Name the script"),
        (["run", "nowhere.py"], "There is no file nowhere.py"),
        (["run", "-m", "nowhere"], "There is no module nowhere"),
        (["run", "--record", __file__, __file__], "is a file"),
    ]:
        status, (out, err) = main([*map(str, words)]), capsys.readouterr()
        assert (status, out, err.count("\n")) == (2, "", 1) and cause in err
