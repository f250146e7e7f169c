"""What release 0.1.0 saved or pickled still loads, and goes on with the right values.

The files stand for users' checkpoints: never write them again.
"""

import math
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard

from distclip import AGC, Clipper, ClipReport, GradientClipper, Norm, Value
from models import backpropagated
from oracle import agc, distribute, norm_of
from ranks import FIXTURES, mesh, run
from rule_oracles import RULES, Probe, assert_follows, autoclip_oracle, resumed_thresholds, spiky, zclip_oracle

RELEASE = FIXTURES / "0.1.0"


def unpickled(name):
    return pickle.loads((RELEASE / f"{name}.pickle").read_bytes())


def assert_goes_on(name, param, clipper, spread=lambda grad: grad):
    assert clipper.skipped_steps == 2
    norms, reports = [*spiky(20), 40.0, *spiky(10)], []
    for norm in norms:
        param.grad = spread(torch.full((4,), norm / 2, dtype=torch.float64))
        reports.append(clipper.clip().as_dict())
    assert [report["total_norm"] for report in reports] == pytest.approx(norms, rel=1e-9)
    if name not in ("value", "agc"):
        assert [report["threshold"] for report in reports] == pytest.approx(resumed_thresholds(name, norms), rel=1e-9)


@pytest.mark.parametrize("name", RULES)
def test_state_files_of_format_1_load(name):
    probe = Probe(RULES[name]())
    probe.clipper.load_state_dict(torch.load(FIXTURES / f"format1_{name}.pt", weights_only=True))
    assert_goes_on(name, probe.param, probe.clipper)


def _load_checkpoint():
    on = mesh(dp=2)
    for name, rule in RULES.items():
        param = torch.nn.Parameter(distribute(torch.ones(4, dtype=torch.float64), on, [Shard(0)]))
        clipper = Clipper(param, rule())
        dcp.load({name: clipper}, checkpoint_id=RELEASE / "checkpoint")
        assert_goes_on(name, param, clipper, lambda grad: distribute(grad, on, [Shard(0)]))


def test_a_distributed_checkpoint_loads_for_every_rule():
    run(2, _load_checkpoint)


@pytest.mark.parametrize("name", ["autoclip", "zclip"])
def test_a_pickled_clipper_goes_on_and_can_be_saved_again(name):
    assert_goes_on(name, *unpickled(f"clipper_{name}"))
    assert_goes_on(name, *pickle.loads(pickle.dumps(unpickled(f"clipper_{name}"))))
    probe = Probe(RULES[name]())
    probe.clipper.load_state_dict(unpickled(f"clipper_{name}")[1].state_dict())
    assert_goes_on(name, probe.param, probe.clipper)


def test_a_pickled_clipper_steps():
    param, clipper = unpickled("clipper_zclip")
    optimizer, scaler = torch.optim.SGD([param], 1), torch.amp.GradScaler("cpu", init_scale=8)
    for norm in (math.inf, 40.0):
        param.grad = scaler.scale(torch.full_like(param, norm / 2))
        clipper.step(optimizer, scaler)
    assert (1 - param).norm().item() == pytest.approx(resumed_thresholds("zclip", [40.0])[0], rel=1e-6)
    assert clipper.skipped_steps == 3 and "ZClip" in clipper.describe()


def test_a_pickled_clipper_keeps_its_exclusions_topology_and_on_nonfinite():
    """Saved with exclude=[model[2], model[1].bias] and duplicates=[model[1].weight], after one skipped step."""
    model, clipper = unpickled("clipper_agc")
    params = list(model.parameters())
    grads = [torch.randn_like(param) for param in params]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad.clone()
    assert clipper.clip().total_norm.item() == pytest.approx(norm_of(grads[:2] + grads[3:]), rel=1e-6)
    clipped = [agc(params[i].detach(), grads[i], 0.1, True, pmin=0.5).float() for i in range(3)]
    torch.testing.assert_close([param.grad for param in params], clipped + grads[3:])
    params[0].grad[0, 0] = math.nan
    with pytest.raises(RuntimeError, match="non-finite"):
        clipper.clip()
    assert clipper.skipped_steps == 2


def test_pickled_adaptive_rules_keep_their_settings():
    rules, norms = unpickled("rules"), spiky(100)
    assert_follows(rules["autoclip"], norms, autoclip_oracle(norms, 25, 16))
    assert_follows(rules["zclip"], norms, zclip_oracle(norms, 0.9, 2.0, max_norm=5.0, warmup_steps=5, eps=0.01))
    assert all(repr(rule).startswith(type(rule).__name__) for rule in rules.values())
    with pytest.raises(ValueError, match="alpha"):
        rules["zclip"].alpha = 2


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("norm", Norm, lambda param, grads: param.grad * 0.7 / norm_of(grads, 3)),
        ("value", Value, lambda param, grads: param.grad.clamp(-0.2, 0.2)),
        ("agc", AGC, lambda param, grads: agc(param.detach(), param.grad, 0.1, True, pmin=0.5).float()),
    ],
)
def test_pickled_fixed_rules_keep_their_settings(name, kind, expected):
    rule, model = unpickled("rules")[name], backpropagated()
    assert type(rule) is kind
    wanted = [expected(param, [p.grad for p in model.parameters()]) for param in model.parameters()]
    assert Clipper(model, rule).clip().clipped
    torch.testing.assert_close([param.grad for param in model.parameters()], wanted)


def test_pickled_reports_keep_their_values():
    reports, common = unpickled("reports"), {"total_norm": 2, "finite": True, "clipped": True, "skipped": False}
    assert all(type(report) is ClipReport and "total_norm" in repr(report) for report in reports.values())
    assert reports["norm"].as_dict() == common | {"scale": pytest.approx(0.5), "threshold": 1}
    assert reports["value"].as_dict() == common and reports["value"].scale is None


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("norm", lambda grad, norm: grad * 0.3 / norm),
        ("value", lambda grad, norm: grad.clamp(-0.1, 0.1)),
        ("scaler", lambda grad, norm: grad.clone()),
    ],
)
def test_pickled_gradient_clippers_clip_as_they_did(name, expected):
    clipper, model = unpickled("gradient_clippers")[name], backpropagated()
    assert type(clipper) is GradientClipper
    grads = [param.grad for param in model.parameters()]
    wanted = [expected(grad, norm_of(grads)) for grad in grads]
    clipper(model)
    torch.testing.assert_close(grads, wanted)


def _pickled_callback():
    import lightning
    from lightning.pytorch.demos.boring_classes import BoringModel

    norms, clipped = [*spiky(10), 40.0, *spiky(10)], []

    class Task(BoringModel):
        def on_after_backward(self):
            self.layer.weight.grad.zero_()
            self.layer.bias.grad.copy_(torch.tensor([norms[self.global_step], 0]))

        def on_train_batch_end(self, *_):
            clipped.append(self.layer.bias.grad.norm().item())

    callback = unpickled("clip_callback")
    trainer = lightning.Trainer(accelerator="cpu", barebones=True, max_steps=len(norms), callbacks=[callback])
    trainer.fit(Task(), torch.utils.data.DataLoader(torch.ones(len(norms), 32)))
    expected = list(map(min, norms, resumed_thresholds("zclip", norms)))
    assert clipped == pytest.approx(expected, rel=1e-5) and expected != norms
    assert callback.state_dict()["clippers"][0]["skipped"] == 2


@pytest.mark.slow
def test_a_pickled_lightning_callback_goes_on():
    run(1, _pickled_callback)
