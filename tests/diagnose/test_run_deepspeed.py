"""What `distclip run` says of real DeepSpeed engines. launch/deepspeed.sh installs it."""

import contextlib
import importlib.util
import io
import json
import os
import warnings

import deepspeed_script as script
import pytest
import torch
from torch import nn

from distclip import read_records
from distclip._cli.main import main
from distclip._diagnose.watch import processes
from distclip._diagnose.watch.journal import Settings
from ranks import run

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="launch/deepspeed.sh runs it"),
]

SOUND = ["1", "2", "3", "2 saved_alike", "2 saved_without cured", "2 asks_alike", "2 logs"]
RESUMED = {"2 saved_without": "0.25 and inf", "2 saved_larger": "0.25 and 0.5"}
DISCARDED = {
    "2 asks_less": "are 0.1 and 0.25",
    "2 asks_l1": "norm_type of 1",
    "2 saved_larger asks_alike": "are 0.25 and 0.5",
    "2 saved_without asks_alike": "clips nothing",
}
# DeepSpeed keeps an mpu, and so a pipeline's too, for all later engines of the process.
UNCHECKED = {
    "0": "Without ZeRO",
    "2 no_norm": "compute no norm",
    "2 offload": "With offload",
    "2 muon": "With Muon",
    "2 mpu": "has an mpu",
    "0 pipeline": "runs a pipeline",
    "1 pipeline": "runs a pipeline",
}


def _train_watched(cases, folder):
    os.environ.update(DS_ACCELERATOR="cpu", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    for case in cases:
        stage, *words = case.split()
        watcher = processes.watch(Settings(str(folder / case), by_rank=True, launch=case, script=script.__file__))
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")  # These are DeepSpeed's. A failure of the watcher is in the report too.
            with torch.compiler.set_stance("force_eager"):  # Muon's kernels would be compiled.
                script.train(int(stage), words, str(folder / f"checkpoint of {case}"))
            watcher.finish(is_the_launcher=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    run(2, _train_watched, [*SOUND, *RESUMED, *DISCARDED, "2 unclipping", *UNCHECKED], folder, seconds=400)
    return folder


def report(folder):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main(["report", str(folder), "--json"])
    return status, json.loads(output.getvalue())


def first_norm():
    model = nn.Sequential(*script.layers())
    inputs, targets = map(torch.cat, zip(script.batch(0, 0), script.batch(0, 1), strict=True))
    nn.functional.mse_loss(model(inputs), targets).backward()
    return torch.cat([param.grad.flatten() for param in model.parameters()]).norm().item()


def only_doubt(folder):
    status, found = report(folder)
    assert (status, [doubt["kind"] for doubt in found["undecided"]]) == (3, ["unseen"]), found
    return found["undecided"][0]["text"], found


@pytest.mark.parametrize("case", SOUND)
def test_plain_zero_is_verified_with_the_true_norm(folder, case):
    status, found = report(folder / case)
    assert (status, found["verdict"]) == (0, "verified"), found
    assert found["records"][0]["largest_received"] == pytest.approx(script.LIMIT, rel=1e-4)
    (history,) = read_records(folder / case)
    assert [*history.norms(0).values()] == pytest.approx([first_norm()], rel=1e-4)


@pytest.mark.parametrize("case", UNCHECKED)
def test_other_engines_get_a_reason_and_no_figure(folder, case):
    text, found = only_doubt(folder / case)
    assert UNCHECKED[case] in text
    assert found["records"] == [] and found["evidence"] == []


@pytest.mark.parametrize("case", RESUMED)
def test_the_limit_from_a_checkpoint_is_the_one_that_counts(folder, case):
    text, found = only_doubt(folder / case)
    assert RESUMED[case] in text
    (record,) = found["records"]
    if "without" in case:
        assert record["clipped_fraction"] == 0 and record["largest_received"] > 0.999 * first_norm()
    else:
        assert record["clipped_fraction"] == 1 and record["largest_received"] == pytest.approx(0.5, rel=1e-4)


@pytest.mark.parametrize("case", DISCARDED)
def test_what_accelerate_discards_is_a_finding(folder, case):
    status, found = report(folder / case)
    assert (status, [finding["kind"] for finding in found["findings"]]) == (1, ["no_effect"]), found
    assert DISCARDED[case] in found["findings"][0]["text"] and "deepspeed_script.py:" in found["findings"][0]["text"]


def test_an_engine_whose_optimizers_get_another_norm_is_not_taken_at_its_word(folder):
    text, _ = only_doubt(folder / "2 unclipping")
    assert f"In step 0 the ranks' optimizers together got a norm of {first_norm():.3g}," in text
