"""What each release from 0.2.0 on has saved or pickled still loads, and goes on as if it had never stopped.

The files stand for users' checkpoints: never write them again. helpers/fixtures.py has the runs that made them.
"""

import math
import pickle
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp

from distclip import Clipper
from fixtures import LATER_SIZES, RULES, SAVED_SIZES, SINCE_0_3, STATEFUL, backward, dropping_run, train
from models import mlp, wrapped
from oracle import norm_of, whole
from own_rules import Reference
from ranks import FIXTURES, command, run

MEMBERS = {"head": ["4.weight", "4.bias"], "first": ["0.weight", "0.bias"]}


@pytest.fixture(params=["0.2.0", "0.3.0", "0.4.0", "0.5.0"])
def release(request):
    return FIXTURES / request.param


def unpickled(release, name):
    return pickle.loads((release / f"{name}.pickle").read_bytes())


def oracle_run(name):
    """For each step before and after the save, the gradients and what the rule makes of them."""
    model = mlp()
    reference = Reference(STATEFUL[name](model), MEMBERS)
    values = {key: param.detach().double().numpy() for key, param in model.named_parameters()}
    for step, size in enumerate(SAVED_SIZES + LATER_SIZES):
        backward(model, step, size)
        grads = {key: param.grad.double().numpy() for key, param in model.named_parameters()}
        yield grads, reference(values, grads)


def assert_goes_on(name, model, clipper):
    steps = list(oracle_run(name))
    assert clipper.skipped_steps == sum(clipped is None for _, clipped in steps[: len(SAVED_SIZES)])
    for step, size in enumerate(LATER_SIZES):
        grads, clipped = steps[len(SAVED_SIZES) + step]
        backward(model, step, size)
        assert bool(clipper.clip().skipped) == (clipped is None)
        for key, param in model.named_parameters():
            expected = torch.from_numpy((clipped or grads)[key]).float()
            torch.testing.assert_close(whole(param.grad), expected, rtol=1e-4, atol=1e-5 * size)


@pytest.mark.parametrize("name", STATEFUL)
def test_state_dicts_load(release, name):
    model = mlp()
    clipper = Clipper(model, STATEFUL[name](model))
    clipper.load_state_dict(torch.load(release / "states.pt", weights_only=True)[name])
    assert_goes_on(name, model, clipper)


def _load_checkpoint(release):
    for name, make in STATEFUL.items():
        model = wrapped("fsdp2")
        clipper = Clipper(model, make(model))
        dcp.load({name: clipper}, checkpoint_id=release / "checkpoint")
        assert_goes_on(name, model, clipper)


def test_a_distributed_checkpoint_loads_on_two_ranks(release):
    run(2, _load_checkpoint, release)


@pytest.mark.parametrize("name", STATEFUL)
@pytest.mark.parametrize("again", [False, True])
def test_a_pickled_clipper_goes_on_with_its_history_and_hooks(release, name, again):
    model, clipper = unpickled(release, f"clipper_{name}")
    if again:
        model, clipper = pickle.loads(pickle.dumps((model, clipper)))
    assert_goes_on(name, model, clipper)
    norms = [norm_of(map(torch.from_numpy, grads.values())) for grads, _ in oracle_run(name)]
    for step in (6, 11):  # One is from before the save.
        assert math.hypot(*clipper.history.norms(step).values()) == pytest.approx(norms[step], rel=1e-5)
        assert clipper.history.by_rank(step) == pytest.approx([norms[step]], rel=1e-5)
    assert clipper.metrics()["steps"] == len(norms)


@pytest.mark.parametrize("release", ["0.3.0", "0.4.0", "0.5.0"], indirect=True)
@pytest.mark.parametrize("name", SINCE_0_3)
@pytest.mark.parametrize("pickled", [False, True])
def test_state_for_each_tensor_and_for_dropping_goes_on(release, name, pickled):
    if pickled:
        model, clipper = unpickled(release, "dropping_clippers")[name]
    else:
        model = mlp()
        clipper = Clipper(model, SINCE_0_3[name], drop_outliers=True)
        clipper.load_state_dict(torch.load(release / "dropping_states.pt", weights_only=True)[name])
    twin, unbroken = dropping_run(SINCE_0_3[name], SAVED_SIZES)
    for size in [2.0] + [1.0] * 19:  # The usual norm is not saved, so dropping takes 20 passes to start again.
        train(model, clipper, [size]), train(twin, unbroken, [size])
        torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    assert train(model, clipper, [80.0]).total_norm == 0


def test_a_pickled_history_answers(release):
    history, grads = unpickled(release, "history"), list(oracle_run("own"))[6][0]
    assert (history.next_step, history.worst_step) == (8, 3)
    assert history.norms(6) == pytest.approx({key: norm_of([torch.from_numpy(g)]) for key, g in grads.items()}, 1e-5)
    assert history.explain(6, by_rank=True).startswith("Step 6: norm") and "Clipped most" in history.explain(6)


def test_a_model_that_was_pickled_with_hooks_trains(release):
    model, twin = unpickled(release, "watched_model"), mlp()
    backward(model, 0, 1.0), backward(twin, 0, 1.0)
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    assert not model._forward_hooks


@pytest.mark.parametrize("name", RULES)
def test_pickled_rules_clip_like_new_ones(release, name):
    (model, rules), twin = unpickled(release, "rules"), mlp()
    pairs = (model, rules[name]), (twin, RULES[name](twin))
    found, expected = (train(each, Clipper(each, rule), SAVED_SIZES[:-1]) for each, rule in pairs)
    assert found.as_dict() == expected.as_dict() and (found.clipped or found.skipped)
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


def test_pickled_reports_and_results_keep_their_values(release):
    for name, report in unpickled(release, "reports").items():
        model = mlp()
        expected = train(model, Clipper(model, STATEFUL[name](model)), SAVED_SIZES)
        assert report.as_dict() == pytest.approx(expected.as_dict(), rel=1e-5)
    audit, decision, stats = unpickled(release, "others")
    assert audit.ok and "true norm" in str(audit) and decision.scale == 0.5 and stats.total_norm == 2


def test_a_pickled_clipper_on_a_set_clips(release):
    model, clipper = unpickled(release, "clipper_on_a_set")
    assert train(model, clipper, [100.0]).clipped


@pytest.mark.long
def test_pickles_load_before_distclip_is_imported(release):
    program = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).worst_step)"
    assert command(sys.executable, "-c", program, release / "history.pickle").split()[-1] == "3"


def _pickled_callback(release):
    import lightning
    from lightning.pytorch.demos.boring_classes import BoringModel

    callback, task = unpickled(release, "clip_callback"), BoringModel()
    before = [param.detach().clone() for param in task.parameters()]
    trainer = lightning.Trainer(accelerator="cpu", barebones=True, max_steps=1, callbacks=[callback])
    trainer.fit(task, torch.utils.data.DataLoader(torch.ones(1, 32)))
    moves = [param.detach() - old for param, old in zip(task.parameters(), before, strict=True)]
    assert norm_of(moves) == pytest.approx(0.1 * 0.25, rel=1e-4)  # Its optimizer is SGD at a rate of 0.1.
    assert callback.history.by_rank(0)[0] > 0.25


@pytest.mark.slow
@pytest.mark.preload("distclip.integrations.lightning")
def test_a_pickled_lightning_callback_clips(release):
    run(1, _pickled_callback, release)
