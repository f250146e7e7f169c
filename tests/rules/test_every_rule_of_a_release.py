"""Every rule's state, pickled hooks and records with each finding, as a release has left them in tests/fixtures."""

import io
import json
import math
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import distclip
from distclip import Clipper
from distclip._cli.main import main
from fixtures import (
    EVERY_RULE,
    FINDINGS,
    FINDINGS_SINCE_0_4,
    LATER_SIZES,
    SAVED_SIZES,
    VERDICTS_SINCE_0_5,
    scaled_run,
    scaled_steps,
    train,
)
from models import mlp
from ranks import FIXTURES, run


@pytest.fixture(params=["0.3.0", "0.4.0", "0.5.0"])
def release(request):
    return FIXTURES / request.param


def unpickled(path, again=False):
    item = pickle.loads(path.read_bytes())
    return pickle.loads(pickle.dumps(item)) if again else item


def assert_goes_on_like_an_unbroken_run(name, model, clipper):
    twin = mlp()
    unbroken = Clipper(twin, EVERY_RULE[name](twin))
    train(twin, unbroken, SAVED_SIZES)
    for size in LATER_SIZES:
        found, expected = train(model, clipper, [size]), train(twin, unbroken, [size])
        assert found.as_dict() == pytest.approx(expected.as_dict(), rel=1e-5)
        torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    assert clipper.skipped_steps == unbroken.skipped_steps > 0


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", EVERY_RULE)
@pytest.mark.parametrize("form", ["state_dict", "checkpoint", "pickle", "pickled again"])
def test_every_rule_goes_on(release, name, form):
    folder, model = release / "every_rule", mlp()
    clipper = Clipper(model, EVERY_RULE[name](model))
    if form == "state_dict":
        clipper.load_state_dict(torch.load(folder / "states.pt", weights_only=True)[name])
    elif form == "checkpoint":
        dcp.load({name: clipper}, checkpoint_id=folder / "checkpoint")
    else:
        model, clipper = unpickled(folder / "clippers.pickle", again=form != "pickle")[name]
        assert clipper.history.next_step == clipper.metrics()["steps"] == len(SAVED_SIZES)
    assert_goes_on_like_an_unbroken_run(name, model, clipper)


@pytest.mark.parametrize("again", [False, True])
def test_a_model_that_holds_its_clipper_goes_on_under_its_scaler(release, again):
    runs = unpickled(release / "every_rule" / "whole_run.pickle", again), scaled_run()
    for model, optimizer, scaler in runs:
        scaled_steps(model, optimizer, scaler, [*LATER_SIZES, math.nan])
    (model, _, scaler), (twin, _, twins_scaler) = runs
    torch.testing.assert_close([*model.parameters()], [*twin.parameters()])
    assert scaler.get_scale() == twins_scaler.get_scale() == 2**14
    assert model.clipper.history.by_rank(10) == pytest.approx(twin.clipper.history.by_rank(10), rel=1e-5)
    assert "dropped" in model.clipper.metrics()


def _clip_on_a_pickled_topology(release):
    for again in (False, True):
        params, clipper = unpickled(release / "every_rule" / f"topology_rank{dist.get_rank()}.pickle", again)
        for param in params:
            param.grad = torch.ones(4)
        assert clipper.clip().total_norm == 4


def test_a_pickled_topology_counts_both_ranks(release):
    run(2, _clip_on_a_pickled_topology, release)


def test_a_pickled_clipper_keeps_its_folder(release):
    pickled = pickle.dumps(unpickled(release / "every_rule" / "recording_clipper.pickle"))
    assert b"tmp" in pickled and b"records" in pickled


@pytest.mark.slow
def test_a_callback_that_was_pickled_after_a_fit_keeps_its_state_and_history(release):
    callback = unpickled(release / "every_rule" / "fitted_callback.pickle", again=True)
    window = callback.state_dict()["clippers"][0]["history"][-3:].tolist()
    assert [math.hypot(*callback.history.norms(step).values()) for step in range(3)] == pytest.approx(window)
    assert min(window) > 0


RECORDS = [(release, kind) for release in ("0.3.0", "0.4.0", "0.5.0") for kind in [*FINDINGS, "clipper"]]
RECORDS += [(release, kind) for release in ("0.4.0", "0.5.0") for kind in FINDINGS_SINCE_0_4]


@pytest.mark.parametrize(("release", "kind"), RECORDS, indirect=["release"])
def test_records_keep_their_norms_spikes_and_findings(release, kind, capsys):
    expected = json.loads((release / "records" / f"{kind}.json").read_text())
    main(["report", str(release / "records" / kind), "--json"])
    found = json.loads(capsys.readouterr().out)
    assert [finding["kind"] for finding in found["findings"]] == ([] if kind in ("none", "clipper") else [kind])
    for record, old in zip(found["records"], expected["records"], strict=True):
        assert record["percentiles"] == pytest.approx(old.pop("percentiles"))
        for spike, old_spike in zip(record["spikes"], old.pop("spikes"), strict=True):
            assert spike == old_spike | {key: pytest.approx(old_spike[key]) for key in ("norm", "ratio")}
        assert {key: record[key] for key in old} == old


@pytest.mark.parametrize("name", VERDICTS_SINCE_0_5)
def test_records_keep_their_verdicts(name, capsys):
    main(["report", str(FIXTURES / "0.5.0" / "records" / name), "--json"])
    found = json.loads(capsys.readouterr().out)
    kinds = [each["kind"] for each in found["findings"]] + [f"{each['kind']}?" for each in found["undecided"]]
    assert " ".join(kinds) == VERDICTS_SINCE_0_5[name][2]


@pytest.mark.parametrize("again", [False, True])
@pytest.mark.parametrize("name", ["clipper", "none"])
def test_a_pickled_history_of_a_record_answers_like_the_record(release, name, again):
    history = unpickled(release / "records" / "histories.pickle", again)[name]
    (record,) = distclip.read_records(release / "records" / name)
    (spike,) = history.spikes(1)
    assert spike == pytest.approx(record.spikes()[0])
    assert history.by_rank(spike.step) == record.by_rank(spike.step)
    assert history.explain(by_rank=True) == record.explain(by_rank=True)
    assert history.next_step == record.next_step


class NamesSeen(pickle.Unpickler):
    def __init__(self, item):
        super().__init__(io.BytesIO(pickle.dumps(item)))
        self.names = set()

    def find_class(self, module, name):
        if module.startswith("distclip"):
            self.names.add(f"{module}.{name}")
        return super().find_class(module, name)


@pytest.mark.slow
def test_todays_pickles_name_only_public_classes():
    names = set()
    for path in FIXTURES.rglob("*.pickle"):
        seen = NamesSeen(unpickled(path))
        seen.load()
        names |= seen.names
    classes = [getattr(distclip, name) for name in distclip.__all__]
    public = {f"{each.__module__}.{each.__name__}" for each in classes} | {
        "distclip.integrations.lightning.ClipCallback"
    }
    assert "distclip._clipper.Clipper" in names
    assert names - public == {"distclip._pickles._OldForwardHook"}  # An old model keeps it until its next pass.
