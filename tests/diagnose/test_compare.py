"""`distclip compare`, on real runs with planted mistakes, on records with chosen norms, and on bad input."""

import gc
import json
import math
import os
import re
import shutil
import sys
from collections import OrderedDict

import parity_scripts
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from distclip import Clipper, Norm, read_records
from distclip._cli.main import main
from distclip._diagnose.compare.patterns import folded
from distclip._diagnose.watch import processes
from distclip._diagnose.watch.journal import Settings
from distclip._history import format
from distclip._history.reader import RankFile
from distclip._history.writer import writer
from marks import gloo_pipelines
from ranks import FIXTURES, ROOT, command, mesh, run, torchrun

pytestmark = pytest.mark.preload("distclip._cli.run")
NORMS = {"body.weight": 3.0, "body.bias": 0.7, "head.weight": 1.9, "head.bias": 0.2, "norm.weight": 1.1}
HEAD = ["head.weight", "head.bias"]


@pytest.fixture
def compare(capsys, tmp_path, monkeypatch):
    """Gives the JSON, with the text's words beside it. Folders are named within the test's own."""
    monkeypatch.chdir(tmp_path)

    def compare(reference="a", other="b", *options):
        words = ["compare", str(reference), str(other), *map(str, options)]
        status = main(words)
        text, errors = capsys.readouterr()
        if status == 2:
            assert not text and errors.count("\n") == 1
            return errors
        assert main([*words, "--json"]) == status and max(map(len, text.splitlines())) <= 100
        found = json.loads(capsys.readouterr().out)
        assert found["verdict"] == ["same", "differs"][status] and text.startswith(found["verdict"])
        return found | {"text": " ".join(text.split())}

    return compare


def factors(found):
    """Each factor, to three digits, with its parameters."""
    return {each["factor"] and float(f"{each['factor']:.3g}"): each["parameters"] for each in found["differences"]}


# Real runs


def _watch(scripts, folder):
    if dist.get_world_size() == 1:
        dist.destroy_process_group()
    for script in scripts:
        name, *words = script.split()
        gc.collect()
        torch.manual_seed(0)
        settings = Settings(str(folder / script), by_rank=False, launch=script, script=name)
        watcher = processes.watch(settings)
        getattr(parity_scripts, name)(words, folder / f"{script} own")
        watcher.finish(is_the_launcher=True)


def watched(tmp_path_factory, one, two):
    """The folders of these scripts in one process, and of those on two ranks. A Clipper's own record ends in `own`."""
    folders = tmp_path_factory.mktemp("one"), tmp_path_factory.mktemp("two")
    run(1, _watch, one, folders[0])
    run(2, _watch, two, folders[1])
    return folders


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    twins = ["twins", "twins swapped", "twins together", "twins together swapped"]
    one = ["experts", "tensor_parallel", "by_hand", *twins, *(f"{each} doubled" for each in twins)]
    two = ["experts", "experts cured", "tensor_parallel clipper", "tensor_parallel summed clipper"]
    two += ["tensor_parallel sequence", "tensor_parallel sequence clipper", "by_hand", "by_hand unreduced"]
    return watched(tmp_path_factory, one, two)


@pytest.fixture(scope="module")
def pipelines(tmp_path_factory):
    variants = ["", " renumbered", " renumbered tripled", " tied", " tied renumbered", " tied unsummed"]
    return watched(tmp_path_factory, ["pipeline", "pipeline tied"], [f"pipeline clipper{each}" for each in variants])


def test_experts_that_are_not_averaged_are_named_and_their_sound_twin_is_the_same(runs, compare):
    one, two = runs
    found = compare(one / "experts", two / "experts")
    names = [f"layers.{n}.experts.{e}.{kind}" for n in range(3) for e in range(4) for kind in ("weight", "bias")]
    assert (found["first_step"], factors(found)) == (0, {2: names})
    assert found["text"].startswith(
        "differs: from step 0, the gradients of layers.*.experts.* (24 parameters) are 2 times the reference's. "
        "The other 14 agree. 2 is the ratio of the runs' ranks, 2 to 1. Usually a sum stands in place of a mean"
    )
    assert "0.5 is the ratio of the runs' ranks, 1 to 2." in compare(two / "experts", one / "experts")["text"]
    sound = compare(one / "experts", two / "experts cured")
    assert (sound["first_step"], sound["differences"], sound["steps"]) == (None, [], [*range(10)])


@pytest.mark.parametrize("kind", ["clipper", "clipper own"])
def test_a_needless_sum_under_tensor_parallelism_is_named_and_its_sound_twin_is_the_same(runs, kind, compare):
    one, two = runs
    found = compare(one / "tensor_parallel", two / f"tensor_parallel summed {kind}")
    assert (found["first_step"], factors(found)) == (0, {2: ["norm.weight", "norm.bias"]})
    assert compare(one / "tensor_parallel", two / f"tensor_parallel {kind}")["verdict"] == "same"


def test_partial_gradients_are_the_same_in_a_clippers_record_and_are_left_out_under_run(runs, compare):
    one, two = runs
    assert compare(one / "tensor_parallel", two / "tensor_parallel sequence clipper own")["verdict"] == "same"
    found = compare(one / "tensor_parallel", two / "tensor_parallel sequence")
    assert (found["verdict"], found["not_compared"]) == ("same", ["norm.weight", "norm.bias"])
    assert "Not compared: norm" in found["text"]


def test_slices_that_a_script_cuts_are_added_up_and_copies_that_differ_are_not(runs, compare):
    one, two = runs
    assert compare(one / "by_hand", two / "by_hand")["verdict"] == "same"
    (difference,) = compare(one / "by_hand", two / "by_hand unreduced")["differences"]
    assert difference["parameters"] == ["gain"]


@pytest.mark.parametrize("reference", ["twins", "twins together"])
@pytest.mark.parametrize("other", ["twins swapped", "twins together swapped"])
def test_models_with_equal_names_are_matched_in_any_order_and_any_records(runs, reference, other, compare):
    one, _ = runs
    assert compare(one / reference, one / other)["verdict"] == "same"
    found = compare(one / reference, one / f"{other} doubled")
    model = ""
    if "together" in reference:  # The record numbers them, and the doubled one has the larger norm.
        norms = read_records(one / f"{reference} doubled")[0].norms(0)
        model = max(["0.", "1."], key=lambda number: norms[f"{number}head.bias"])
    assert factors(found) == {2: [model + name for name in ("body.weight", "body.bias", *HEAD)]}
    assert "The other 4 agree." in found["text"] and ("all 4 parameters of model 2" in found["text"]) == (not model)


def _cut_by_hand(folder):
    """Three of the four weights are cut over the ranks."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    watcher = processes.watch(Settings(str(folder), by_rank=False, launch=folder.name, script="cut"))
    model = model_of(["up.weight", "gate.weight", "down.weight", "norm.weight"])
    for name in ("up", "gate", "down"):
        getattr(model, name).weight = nn.Parameter(torch.arange(4.0).chunk(ranks)[rank].clone())
    sum(param.square().sum() for param in model.parameters()).backward()
    model.forward = lambda: None
    model()
    nn.utils.clip_grad_norm_(model.parameters(), 1e9)
    torch.optim.SGD(model.parameters(), 0).step()
    watcher.finish(is_the_launcher=True)


def test_only_the_tensors_that_are_cut_are_called_slices(compare, tmp_path):
    run(1, _cut_by_hand, tmp_path / "a")
    run(2, _cut_by_hand, tmp_path / "b")
    found = compare()
    assert found["verdict"] == "same" and "has up.weight, gate.weight and down.weight on more ranks" in found["text"]


def _replicated(folder, layout):
    """The second replica alone may triple its gradient of the head's weight in step 1. The weights never change."""
    for factor in (1, 3):
        torch.manual_seed(0)
        name = f"{layout} {factor}"
        watcher = processes.watch(Settings(str(folder / name), by_rank=False, launch=name, script=name))
        model = nn.Sequential(OrderedDict(body=nn.Linear(8, 8), head=nn.Linear(8, 2)))
        wrapped = nn.parallel.DistributedDataParallel(model) if layout == "ddp" else model
        if layout == "hsdp":
            fully_shard(model, mesh=mesh(replicate=2, shard=2))
        optimizer = torch.optim.SGD(model.parameters(), 0)
        for step in range(3):
            optimizer.zero_grad()
            wrapped(parity_scripts.batch(step)).square().mean().backward()
            if step == 1 and dist.get_rank() >= dist.get_world_size() / 2:
                model.head.weight.grad *= factor
            nn.utils.clip_grad_norm_(model.parameters(), 1e9)
            optimizer.step()
        watcher.finish(is_the_launcher=True)
        del model, wrapped, optimizer
        gc.collect()


@pytest.mark.parametrize(("layout", "ranks"), [("ddp", 2), ("hsdp", 4)])
def test_a_replica_that_is_wrong_is_found_though_the_first_is_right(layout, ranks, compare, tmp_path):
    run(1, _replicated, tmp_path, "plain")
    run(ranks, _replicated, tmp_path, layout)
    assert "replicas" not in (found := compare("plain 1", f"{layout} 1"))["text"] and found["verdict"] == "same"
    found = compare("plain 1", f"{layout} 3")
    assert (found["first_step"], factors(found)) == (1, {3: ["head.weight"]})
    assert "In the other run, the replicas of head.weight disagree" in found["text"]
    assert factors(compare(f"{layout} 3", "plain 1")) == {0.333: ["head.weight"]}


@gloo_pipelines
@pytest.mark.parametrize("kind", ["", " own"])
def test_a_pipeline_is_the_same_as_one_process(pipelines, kind, compare):
    one, two = pipelines

    def against(reference, words):
        return compare(one / reference, two / f"pipeline clipper{words}{kind}")

    assert "8 parameters agree" in against("pipeline", "")["text"]
    assert "the reference's layers.2.0.weight is" in (found := against("pipeline", " renumbered"))[
        "text"
    ] and not factors(found)
    assert factors(against("pipeline", " renumbered tripled")) == {3: ["layers.3.0.bias"]}
    assert "tied weights" in (found := against("pipeline tied", " tied"))["text"] and not factors(found)
    assert not factors(against("pipeline tied", " tied renumbered"))
    assert factors(against("pipeline tied", " tied unsummed")) == {None: ["layers.0.0.weight", "layers.3.0.weight"]}


@gloo_pipelines
@pytest.mark.parametrize("kind", ["", " own"])
def test_a_stage_that_is_cut_short_ends_the_comparison_and_a_lost_one_is_bad_input(pipelines, kind, compare, tmp_path):
    one, two = pipelines
    shutil.copytree(two / f"pipeline clipper{kind}", tmp_path / "b")
    (path,) = tmp_path.rglob("rank1-*")
    with open(path, "rb") as file:
        rows = [at for frame, at, _ in format.frames(file, path.stat().st_size) if frame == format.ROW]
    os.truncate(path, rows[-1])
    found = compare(one / "pipeline", "b")
    assert (found["verdict"], found["steps"]) == ("same", [0, 1, 2])
    os.truncate(path, rows[0])
    assert "a file of rank 1 is lost or has no step" in compare(one / "pipeline", "b")
    path.unlink()
    assert "has no file of rank 1" in compare(one / "pipeline", "b")


@pytest.mark.long
def test_the_readme_shows_what_its_example_prints(tmp_path):
    example = ROOT / "examples" / "wrong_experts.py"
    command(sys.executable, "-m", "distclip", "run", "--record", "one", example, cwd=tmp_path)
    torchrun(2, "-m", "distclip", "run", "--record", "two", example, cwd=tmp_path)
    output = command(sys.executable, "-m", "distclip", "compare", "one", "two", cwd=tmp_path, status=1)
    assert output.startswith(re.search(r"```text\n(differs.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1])


# Records with chosen norms


def model_of(names):
    model = nn.Module()
    for name in names:
        *path, last = name.split(".")
        holder = model
        for part in path:
            if part not in holder._modules:
                holder.add_module(part, nn.Module())
            holder = holder._modules[part]
        holder.register_parameter(last, nn.Parameter(torch.ones(1)))
    return model


def clip(clipper, model, step, norms, scaler=None):
    """The norms vary with the step, so that a comparison of the wrong steps shows."""
    clipper.history.next_step = step
    model.zero_grad()
    loss = sum(param * norms[name] * (1 + step) for name, param in model.named_parameters() if name in norms)
    (scaler.scale(loss) if scaler else loss).backward()
    clipper.step(torch.optim.SGD(model.parameters(), 0), scaler)


def record(folder, norms=NORMS, steps=range(12), at=None, order=2, is_scaled=False, is_bare=False):
    """`at` has other norms for some steps."""
    model = model_of(norms)
    clipper = Clipper([*model.parameters()] if is_bare else model, Norm(1e9, order), record=folder)
    scaler = torch.amp.GradScaler("cpu") if is_scaled else None
    for step in steps:
        clip(clipper, model, step, norms | (at or {}).get(step, {}), scaler)
    writer().flush()


def times(*factors):
    return {name: norm * factor for (name, norm), factor in zip(NORMS.items(), factors, strict=True)}


@pytest.fixture(autouse=True)
def _own_launch():
    writer().own_job = None


@pytest.mark.parametrize(
    ("given", "expected", "words"),
    [
        ((1.015, 1, 0.99, 1, 1), {}, "5 parameters agree within 1.5% in steps 0 to 9"),
        ((4, 4, 4, 4, 4), {4: [*NORMS]}, "all 5 parameters are 4 times the reference's. 4 is a whole number"),
        ((1, 1, 0.25, 0.25, 1), {0.25: HEAD}, "The other 3 agree. 0.25 is 1/4. Usually something is divided"),
        ((1, 1, 1.37, 1.37, 1), {1.37: HEAD}, "Check what each run divides its loss by"),
        ((1, 1, 0, 0, 1), {0: HEAD}, "head.weight and head.bias are zero or missing in the other run"),
        (
            (3, 1, 2, 2, 5),
            {2: HEAD, 3: ["body.weight"], 5: ["norm.weight"]},
            "is a whole number. 5 is a whole number. Usually",
        ),
        ((3, 7, 2, 2, 5), {None: [*NORMS]}, "a median of 3 times the reference's, from 2 in head"),
        ((1.1, 1.2, 1.3, 1.4, 1), {None: [*NORMS][:4]}, "same global batches, with dropout off"),
        ((1, 1, math.nan, math.inf, 1), {None: HEAD}, "are not finite in the other run alone"),
    ],
)
def test_at_most_three_tight_factors_are_given(given, expected, words, compare):
    record("a")
    record("b", times(*given))
    found = compare()
    assert factors(found) == expected and words in found["text"]


def test_the_first_step_that_differs_counts_within_the_steps_and_the_tolerance(compare):
    record("a")
    record("b", at={4: times(1, 1, 1.1, 1.1, 1), 6: times(9, 9, 9, 9, 9)})
    found = compare()
    assert (found["first_step"], factors(found)) == (4, {1.1: HEAD}) and "The earlier steps agree" in found["text"]
    assert compare("a", "b", "--steps", 4)["verdict"] == "same"
    assert compare("a", "b", "--tolerance", 0.2)["first_step"] == 6


def test_noise_is_passed_over_only_if_it_is_noise_in_both(compare):
    record("a", NORMS | {"key.bias": 1e-7})
    record("b", NORMS | {"key.bias": 1e-5})
    record("c", NORMS | {"key.bias": 1e-2})
    assert "1 more is zero or rounding noise" in compare()["text"] and factors(compare("a", "c")) == {1e5: ["key.bias"]}


def test_a_name_that_one_run_lacks_is_a_difference_unless_it_has_no_gradient(compare):
    record("a", NORMS | {"extra": 1.1, "frozen": 0})
    record("b")
    record("c", NORMS | {"frozen": 0})
    found = compare()
    assert factors(found) == {0: ["extra"]} and found["unmatched"] == {"reference": ["extra", "frozen"], "other": []}
    assert (
        factors(compare("b", "a")) == {None: ["extra"]} and "Only the reference has extra and frozen." in found["text"]
    )
    assert compare("b", "c")["verdict"] == "same"


def test_steps_are_matched_by_number_and_only_those_are_read(compare, monkeypatch):
    record("a", steps=range(40))
    record("b", steps=range(20, 60))
    read = []
    norms = RankFile.norms
    monkeypatch.setattr(RankFile, "norms", lambda file, *args: read.append(len(file)) or norms(file, *args))
    found = compare()
    assert (found["verdict"], found["steps"]) == ("same", [*range(20, 30)]) and max(read) <= 11
    record("c", steps=range(50, 52))
    assert "no step in common: a has steps 0 to 39, and c has steps 50 to 51" in compare("a", "c")


@pytest.mark.parametrize("steps", [[0, 1, 2, 3, 3, 4, 5], [0, 1, 2, 3, 2, 3, 4, 5]], ids=["repeat", "rollback"])
def test_of_a_step_that_is_taken_again_the_later_counts(steps, compare):
    record("a")
    model = model_of(NORMS)
    clipper = Clipper(model, Norm(1e9), record="b")
    for index, step in enumerate(steps):
        clip(clipper, model, step, times(*[50] * 5) if index == 3 else NORMS)
    found = compare()
    assert (found["verdict"], found["steps"]) == ("same", [*range(6)])


def test_an_overflow_is_passed_over_only_if_both_runs_have_it(compare):
    overflow = {"head.bias": math.inf}
    record("a", at={0: overflow, 1: overflow}, is_scaled=True)
    record("b", at={0: overflow, 1: {"body.bias": math.inf, "head.bias": 7}}, is_scaled=True)
    record("c", at={0: overflow}, is_scaled=True)
    record("d", steps=[0], at={0: overflow}, is_scaled=True)
    found = compare()
    assert (found["verdict"], found["steps"]) == ("same", [*range(2, 12)]) and "over steps 0 to 1" in found["text"]
    found = compare("c", "a")
    assert (found["first_step"], factors(found)) == (1, {None: ["head.bias"]}) and "of the other run" in found["text"]
    assert "nothing to compare" in compare("a", "d")


def test_an_overflow_in_one_model_hides_nothing_in_another(compare):
    for folder, factor in [("a", 1), ("b", 2)]:
        record(folder, at={1: {"head.bias": math.inf}}, is_scaled=True)
        record(folder, {"critic.weight": 1}, at={1: {"critic.weight": factor}}, is_scaled=True)
    found = compare()
    assert (found["first_step"], factors(found)) == (1, {2: ["critic.weight"]})


def test_a_nan_in_both_runs_hides_no_other_difference(compare):
    record("a", times(math.nan, 1, 1, 1, 1))
    record("b", times(math.nan, 1, 2, 2, 1))
    assert factors(compare()) == {2: HEAD}


def test_each_model_has_its_own_steps_and_its_own_noise(compare):
    for folder, factor in [("a", 1), ("b", 2)]:
        record(folder)
        record(folder, {"critic.weight": 1e-7 * factor}, steps=range(100, 103))
        record(folder, {"late.weight": 1}, steps=range(200 * factor, 200 * factor + 2))
    found = compare()
    assert (found["first_step"], factors(found)) == (100, {2: ["critic.weight"]})
    assert "no finite step in common for late.weight" in found["text"]


def test_a_model_that_was_not_compared_is_part_of_the_answer(compare):
    for folder, step in [("a", 100), ("b", 200)]:
        record(folder)
        record(folder, {"late.weight": 1}, steps=[step])
    found = compare()
    assert found["not_compared"] == ["late.weight"]
    assert "in steps 0 to 9. The runs have no finite step in common for late.weight" in found["text"]


def test_a_difference_after_steps_that_agree_is_first_put_down_to_the_weights(compare):
    record("a")
    record("b", at={4: times(1, 1, 1.03, 1.03, 1)})
    assert "The other 3 agree. The earlier steps agree" in compare()["text"]


def test_a_second_model_with_the_same_names_in_one_run_alone_is_unmatched(compare):
    record("a")
    record("b", times(5, 2, 7, 3, 4))
    record("b")
    found = compare()
    assert found["unmatched"]["other"] == [*NORMS] and "The other 5 agree" in found["text"]


def test_a_model_that_one_run_lacks_is_a_difference_whatever_its_steps(compare):
    record("a")
    record("a", {"critic.weight": 1}, steps=[100, 101])
    record("b")
    assert (factors(found := compare()), found["first_step"]) == ({0: ["critic.weight"]}, 100)


def test_the_text_keeps_a_factor_beside_a_gradient_that_has_no_ratio(compare):
    record("a")
    record("b", times(1, 1, 2, 2, 1) | {"extra": 1})
    assert factors(found := compare()) == {None: [*HEAD, "extra"]} and "dropout" not in found["text"]
    assert "are 2 times the reference's. The gradients of extra are zero or missing in the reference." in found["text"]


def test_bare_parameters_are_matched_by_position_and_never_with_names(compare):
    record("a", is_bare=True)
    record("b", times(1, 1, 2, 2, 1), is_bare=True)
    record("c")
    assert factors(found := compare()) == {2: ["2", "3"]} and "parameter 2 and parameter 3" in found["text"]
    assert "give a Clipper the module" in compare("a", "c")


def test_a_factor_is_not_taken_for_another_order_of_numbered_layers(compare):
    record("a", {"0.weight": 1, "1.weight": 2, "2.weight": 4})
    record("b", {"0.weight": 2, "1.weight": 4, "2.weight": 8})
    assert factors(compare()) == {2: ["0.weight", "1.weight", "2.weight"]}


def test_the_numbered_layers_of_one_model_never_change_places(compare):
    record("a", {"0.weight": 1, "1.weight": 2})
    record("b", {"0.weight": 2, "1.weight": 1})
    assert factors(compare()) == {2: ["0.weight"], 0.5: ["1.weight"]}


def test_layers_that_differ_by_chance_keep_their_names(compare):
    for folder in "ab":
        noisy = {step: {f"{n}.weight": 1 + float(torch.rand(())) for n in range(12)} for step in range(3)}
        record(folder, noisy[0], steps=range(3), at=noisy)
    assert "The runs number" not in compare()["text"]


@pytest.mark.parametrize(
    ("factor", "words"),
    [(0.5, "0.5 is the inverse of the ratio"), (2**0.5, "1.41 is the root of the ratio"), (65536, "a loss scale")],
)
def test_a_factor_is_related_to_the_ranks(factor, words, compare):
    (history,) = read_records(FIXTURES / "records/run")
    record("a", {name: norm / factor for name, norm in history.norms(0).items()}, steps=[0])
    assert words in compare("a", FIXTURES / "records/run")["text"]


def test_only_the_latest_launch_counts(compare):
    record("a")
    record("b", times(*[2] * 5))
    writer().own_job = None
    record("b")
    assert compare()["verdict"] == "same"


def test_names_are_printed_as_text(compare):
    name = "red\x1b[31m\nline"
    record("a", NORMS | {name: 1})
    record("b", NORMS | {name: 2})
    record("c", {name + "\x07": 1})
    assert factors(found := compare()) == {2: [name]} and r"red\x1b[31m\nline are 2" in found["text"]
    assert r"red\x1b[31m\nline\x07" in compare("a", "c")


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        (r"experts", ["layers.*.experts.*"]),
        (r"layers\.1\.", ["layers.1.*"]),
        (r"bias", ["*.bias"]),
        (r"experts\.1\.|head.bias", ["layers.*.experts.1.*", "head.bias"]),
        (r"layers\.[01]\.experts", ["layers.0.experts.*", "layers.1.experts.*"]),
        (r"layers", ["layers.*"]),
        (r"", ["layers.*", "head.*"]),
    ],
)
def test_a_pattern_covers_no_name_that_agrees(chosen, expected):
    modules = [f"layers.{n}.{part}" for n in range(3) for part in ("gate", "experts.0", "experts.1")]
    names = [f"{module}.{kind}" for module in (*modules, "head") for kind in ("weight", "bias")]
    wanted = [name for name in names if re.search(chosen, name)]
    assert [*folded(wanted, set(names) - set(wanted))] == expected


# Stored records and bad input


@pytest.mark.parametrize("folder", ["records/run", "records/clipper", "0.3.0/records/none", "0.4.0/records/clipper"])
def test_a_stored_record_is_compared_with_todays(folder, compare):
    (history,) = read_records(FIXTURES / folder)
    last = history.next_step - 1
    norms = {name: norm / (1 + last) for name, norm in history.norms(last).items()}
    name = max(norms, key=norms.get)
    record("a", norms, steps=[last])
    record("b", norms | {name: 2 * norms[name]}, steps=[last])
    assert compare(FIXTURES / folder, "a")["steps"] == [last]
    assert not factors(compare(FIXTURES / folder, "a")) and factors(compare(FIXTURES / folder, "b")) == {2: [name]}


def test_bad_folders_are_named(compare, tmp_path):
    record("a", steps=range(40))
    record("largest", order=math.inf)
    for name in ("empty", "foreign"):
        (tmp_path / name).mkdir()
    (tmp_path / "foreign" / "x.distclip").write_text("Not a record, though it has the suffix.")
    shutil.copytree("a", "copy")
    record("damaged", steps=range(40))
    (path,) = (tmp_path / "damaged").rglob("*.distclip")
    data = bytearray(path.read_bytes())
    data[-500] ^= 1  # This is far behind the steps that are compared.
    path.write_bytes(data)
    for folder, cause in {
        "nowhere": "There is no folder nowhere",
        "": "name is empty",
        "empty": "There is no record in empty",
        "foreign": "x.distclip is not a distclip record",
        "damaged": "is damaged at byte",
        "a": "is also the latest",
        "copy": "is also the latest",
        "largest": "the same norm_type",
    }.items():
        assert cause in compare("a", folder) and cause in compare(folder, "a")


@pytest.mark.parametrize("option", ["--steps=0", "--steps=-1", "--tolerance=-1", "--tolerance=nan", "--tolerance=inf"])
def test_a_bad_option_is_named(option, compare):
    assert f"{option.partition('=')[0]} is" in compare("a", "b", option)
