"""`SkipSpikes`, `Chain`, `Groups` and a user's rule against NumPy, and what they send."""

import io
import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.amp import GradScaler

import distclip
from distclip import AGC, AdaGC, AutoClip, Chain, Clipper, Groups, Norm, SkipSpikes, Value, ZClip
from layouts import LAYOUTS
from messages import collectives
from models import batch, everyones_batch, loss, mlp, weights, wrapped
from optimizers import ONES, weight, zero_layer
from own_rules import Damp, Reference, SkipLarge
from ranks import on_ranks
from rule_oracles import Probe, spiky

MEMBERS = {"head": ["4.weight", "4.bias"], "stem": ["0.weight", "0.bias"]}
RULES = {
    "SkipSpikes": lambda model: SkipSpikes(),
    "short window": lambda model: SkipSpikes(2.0, window=9),
    "above": lambda model: SkipSpikes(None, above=30),
    "both": lambda model: SkipSpikes(3.0, window=4, above=9),
    "AdaGC": lambda model: Chain(SkipSpikes(window=20), AdaGC()),
    "AdaGC's settings": lambda model: Chain(SkipSpikes(window=20), AdaGC(1.5, 0.7, max_norm=4.0, warmup_steps=7)),
    "own": lambda model: Damp(),
    "Chain": lambda model: Chain(SkipSpikes(window=20), Damp(), Norm(1.0)),
    "after writes": lambda model: Chain(
        Norm(9), Value(0.4), SkipSpikes(1.0, window=8), AGC(0.6, unitwise=True), Norm(2)
    ),
    "Groups": lambda model: Groups(
        {"stem": (model[0], Chain(SkipSpikes(window=20), Damp())), "head": (model[4].parameters(), Value(0.2))}, Norm(2)
    ),
    "two Groups": lambda model: Chain(
        SkipLarge(40), Groups({"stem": (model[0], Norm(1))}), Groups({"head": (model[4], Damp())}, AGC(0.9)), Norm(3)
    ),
}


@pytest.mark.filterwarnings("ignore:20 steps in a row")  # The lasting rise may be skipped for that long.
@pytest.mark.parametrize("name", RULES)
def test_a_rule_follows_numpy_through_spikes_zeros_nan_and_a_resume(name, device):
    model = mlp().double().to(device)
    clipper, reference = Clipper(model, RULES[name](model)), Reference(RULES[name](model), MEMBERS)
    values = {key: param.detach().cpu().numpy() for key, param in model.named_parameters()}
    sizes = [*spiky(90), 0.0, math.nan, 0.0, *spiky(40), 5000.0, *[4 * size for size in spiky(70)], math.inf, 1.0]
    rng, skips = np.random.default_rng(0), 0
    for step, size in enumerate(sizes):
        if step == 110:
            torch.save(clipper.state_dict(), saved := io.BytesIO())
            clipper = Clipper(model, RULES[name](model))
            clipper.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
        grads = {key: size * rng.standard_normal(value.shape) for key, value in values.items()}
        for key, param in model.named_parameters():
            param.grad = torch.tensor(grads[key], device=device)
        report, expected = clipper.clip(), reference(values, grads)
        found = {key: param.grad.cpu().numpy() for key, param in model.named_parameters()}
        assert report.skipped == (expected is None) and report.finite == math.isfinite(size)
        skips += expected is None
        if expected is not None or name != "after writes":
            torch.testing.assert_close(found, expected or grads, rtol=1e-9, atol=0, equal_nan=True)
        assert report.clipped == (expected is not None and any((expected[key] != grads[key]).any() for key in grads))
        if isinstance(clipper.rule, SkipSpikes) and report.finite:
            assert report.threshold.item() == pytest.approx(reference.threshold, rel=1e-9)
    assert clipper.skipped_steps == skips > (1 if name == "own" else 2)


def test_norms_that_never_vary_leave_six_percent_of_room():
    for norm, is_spike in [(1.059, False), (1.061, True)]:
        probe = Probe(SkipSpikes(window=4))
        assert [bool(probe(each).skipped) for each in (1, 1, norm)] == [False, False, is_spike]


def test_a_rules_skips_count_toward_the_warning():
    probe = Probe(SkipSpikes(above=1), on_nonfinite="raise")
    with pytest.warns(RuntimeWarning, match="20 steps in a row"):
        for _ in range(20):
            probe(2.0)


@pytest.mark.parametrize("kernels", ["auto", "foreach"])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("call", ["step", "clip"])
def test_a_spike_skips_the_optimizer_and_is_no_overflow(call, fused, kernels, monkeypatch):
    monkeypatch.setenv("DISTCLIP_KERNELS", kernels)
    (layer, optimizer), scaler = zero_layer(momentum=0.5, fused=fused), GradScaler("cpu", 8.0, growth_interval=4)
    clipper = Clipper(layer, Chain(SkipSpikes(above=5), Norm(1)))
    for size in (100, 1, 100, 1):
        optimizer.zero_grad()
        scaler.scale(layer(size * ONES).sum()).backward()
        assert getattr(clipper, call)(optimizer, scaler).skipped == (size == 100)
        if call == "clip":
            scaler.step(optimizer), scaler.update()
    assert (weight(layer), scaler.get_scale(), clipper.skipped_steps) == (-1.25, 16, 2)


def test_reports_of_combinations():
    report = Probe(Chain(SkipSpikes(above=9), Norm(2), Norm(1)))(4).as_dict()
    assert report == pytest.approx(dict(total_norm=4, finite=1, clipped=1, scale=0.25, threshold=1, skipped=0), 1e-5)
    report = Probe(Chain(Norm(2), Value(9)))(4)
    assert report.scale is None and report.threshold == 2 and report.groups is None

    (a, _), (b, _), (c, _) = zero_layer(), zero_layer(), zero_layer()
    sum(size * layer(ONES).sum() for size, layer in zip((1, 2, 2), (a, b, c), strict=True)).backward()
    rule = Groups({"critic": (b, Norm(1)), "actor": (a, Norm(9)), "absent": ([], ZClip())}, rest=Norm(None))
    rule.rules["critic"].max_norm = 2
    report = Clipper([a, b, c], rule).clip()
    assert list(report.groups) == ["critic", "actor", "absent", "rest"] and report.scale is report.threshold is None
    found = report.as_dict()
    assert [found[f"{name}/total_norm"] for name in report.groups] == [4, 2, 0, 4] and found["total_norm"] == 6
    assert [found[f"{name}/clipped"] for name in report.groups] == [True, False, False, False]
    assert found["critic/scale"] == pytest.approx(0.5) and found["clipped"]

    c.weight.grad[0, 0] = math.nan
    report = Clipper([a, b, c], Groups({"actor": (a, Norm(1))})).clip()
    assert not report.finite and report.groups["actor"].finite and report.groups["actor"].skipped
    assert a.weight.grad.norm() == 2


def test_state_keeps_to_its_group_whatever_the_order_of_the_dict():
    (a, _), (b, _) = zero_layer(), zero_layer()
    (a(ONES).sum() + 3 * b(ONES).sum()).backward()
    groups = {"a": (a, AutoClip(100)), "b": (b, AutoClip(100))}
    saving, loading = Clipper([a, b], Groups(groups)), Clipper([a, b], Groups(dict(reversed(groups.items()))))
    saving.clip()
    loading.load_state_dict(saving.state_dict())
    a.weight.grad.fill_(1e-3), b.weight.grad.fill_(1e-3)
    assert {name: report.threshold for name, report in loading.clip().groups.items()} == {"a": 2, "b": 6}

    before = loading.state_dict()
    for other in (Groups({"a": groups["a"], "c": groups["b"]}), Groups(groups, Norm(1)), Chain(AutoClip()), AutoClip()):
        with pytest.raises(ValueError, match="was saved with"):
            loading.load_state_dict(Clipper([a, b], other).state_dict())
    torch.testing.assert_close(loading.state_dict()["state"], before["state"])


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda m: SkipSpikes(window=3), ValueError, "4 or more"),
        (lambda m: SkipSpikes(-1), ValueError, "0 or more"),
        (lambda m: SkipSpikes(above=0), ValueError, "above"),
        (lambda m: Chain(), ValueError, "needs a rule"),
        (lambda m: Chain([Norm(1)]), TypeError, "Each argument of Chain"),
        (lambda m: Chain(SkipSpikes(), Norm(1, "inf")), ValueError, "share one L2 norm"),
        (lambda m: Groups({"a": (m, Norm(1, 1))}), ValueError, "share one L2 norm"),
        (lambda m: Groups({"a": (m, Chain(Groups({}, rest=Norm(1))))}), ValueError, "inside Groups"),
        (lambda m: Groups({}, rest=Groups({}, rest=Norm(1))), ValueError, "inside Groups"),
        (lambda m: Groups({}), ValueError, "would clip nothing"),
        (lambda m: Groups({"a": ("[" * 1001, Norm(1))}), ValueError, "the limit is 1,000"),
        (lambda m: distclip.AdaGC(0.99), ValueError, "1 or more"),
        (lambda m: Groups({"a": Norm(1)}), TypeError, "must be a pair"),
        (lambda m: Groups({"a": (Norm(1), m)}), TypeError, "The rule of the group 'a'"),
        (lambda m: Groups({0: (m, Norm(1))}), TypeError, "must be a string"),
        (lambda m: Groups([(m, Norm(1))]), TypeError, "must be a dict"),
        (lambda m: Groups({"rest": (m, Norm(1))}, Norm(1)), ValueError, "rename that group"),
        (lambda m: Chain(Groups({}, Norm(1)), Groups({}, Norm(1))), ValueError, "a name of its own"),
        (
            lambda m: Groups({"a": (m, Norm(1)), "b": (m[2].bias, Norm(1))}),
            ValueError,
            "2.bias is in the groups 'a' and 'b'",
        ),
        (lambda m: Groups({"a": (nn.Linear(1, 1), Norm(1))}), ValueError, "group 'a' holds Linear"),
    ],
)
def test_a_bad_combination_is_refused_before_any_change(build, error, message):
    model = mlp()
    loss(model, batch(0, 0)).backward()
    before = [param.grad.clone() for param in model.parameters()]
    with pytest.raises(error, match=message):
        Clipper(model, build(model)).clip()
    torch.testing.assert_close([param.grad for param in model.parameters()], before, rtol=0, atol=0)


@pytest.mark.long
@on_ranks(4)
def test_combinations_send_the_norms_messages(backend):
    for name, build in LAYOUTS.items():
        model = build()
        mine = model.params[:1] if dist.get_rank() < 2 or not model.pipeline else []  # A stage may lack a group.
        halves = Groups({"first": (mine if "experts" not in name else [], ZClip())}, rest=Chain(SkipSpikes(), Norm(1)))
        across_stages = "pipeline" in name or "experts" in name
        for rule, more in [
            (Chain(SkipSpikes(), Norm(1), AutoClip()), 0),
            (Chain(halves, Norm(0.5)), 0),
            (Damp(), build.norm_messages),
            (Chain(Damp(), Norm(0.1)), build.norm_messages),
            (Chain(AdaGC(), AGC(0.1), Norm(0.1)), 2 * across_stages),
            (Groups({"none": ([], AGC(0.1))}, AGC(0.1)), across_stages),
            (Chain(Value(0.1), Norm(0.1)), build.norm_messages),
        ]:
            clipper = Clipper(model.named(), rule, topology=model.topology())
            count = len(collectives(clipper.clip))
            assert count == build.norm_messages + more == clipper.describe().count("all-reduce over"), (name, rule)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1", "fsdp1_orig_params", "fsdp2"])
@on_ranks(2)
def test_training_under_a_wrapper_follows_numpy(wrapper, backend):
    for name in ("own", "after writes", "two Groups"):
        model, twin = wrapped(wrapper), mlp()
        inner = model.module if wrapper == "ddp" else model
        clipper, reference = Clipper(model, RULES[name](inner)), Reference(RULES[name](twin), MEMBERS)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for step in range(3):
            model.zero_grad(), twin.zero_grad()
            loss(model, batch(step, dist.get_rank())).backward()
            clipper.step(optimizer)
            (twin(everyones_batch(step)) - everyones_batch(step).sum(-1, keepdim=True)).square().mean().backward()
            named = dict(twin.named_parameters())
            values, grads = (
                {k: get(p).double().numpy() for k, p in named.items()} for get in (torch.detach, lambda p: p.grad)
            )
            for key, grad in reference(values, grads).items():
                named[key].data -= 0.05 * torch.tensor(grad).float()
        torch.testing.assert_close(weights(model), weights(twin), rtol=1e-4, atol=1e-5)
