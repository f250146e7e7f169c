"""Each setting of each rule, and each default, changes the result."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard

import distclip
from distclip import AGC, AutoClip, Clipper, Norm, Topology, Value, ZClip
from models import backpropagated, mesh
from oracle import agc, distribute, norm_of, whole
from ranks import on_ranks
from rule_oracles import Probe, autoclip_oracle, spiky, zclip_oracle

AGC_CALLS = {
    "rule": lambda params, *args, **options: Clipper(params, AGC(*args, **options)).clip(),
    "function": distclip.clip_grad_agc_,
}


def assert_agc_settings(call, place):
    """Rows of very different sizes tell units from tensors, and weights below each floor tell the floors apart."""
    rows = torch.tensor([[100.0], [1], [0.01], [1e-4]])
    values, grads = [torch.randn(4, 3) * size for size in (1, 1e-2, 0, 1)], [torch.randn(4, 3) * rows for _ in range(4)]
    for args, options, unitwise, pmin, kept in [
        ((), {}, False, 1e-3, ()),
        ((0.5,), {}, False, 0.5, ()),
        ((), {"unitwise": True}, True, 1e-3, ()),
        ((), {"unitwise": True, "pmin": 0.5}, True, 0.5, ()),
        ((), {}, False, 1e-3, (0, 3)),
        ((), {"unitwise": True}, True, 1e-3, (0, 3)),
    ]:
        params = [nn.Parameter(place(value)) for value in values]
        for param, grad in zip(params, grads, strict=True):
            param.grad = place(grad)
        exclude = {"exclude": [params[0], nn.ParameterList(params[3:])]} if kept else {}
        call(params, 0.1, *args, **options, **exclude)
        expected = [grads[i] if i in kept else agc(values[i], grads[i], 0.1, unitwise, pmin).float() for i in range(4)]
        torch.testing.assert_close([whole(param.grad).cpu() for param in params], expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("call", AGC_CALLS)
def test_agc_is_tensorwise_by_default_and_honours_pmin_and_exclude(call, device):
    assert_agc_settings(AGC_CALLS[call], lambda tensor: tensor.to(device, copy=True))


@on_ranks(2)
def test_sharded_agc_honours_the_same_settings(backend):
    for call in AGC_CALLS.values():
        for dim in (0, 1):
            assert_agc_settings(call, lambda tensor: distribute(tensor, mesh(dp=2), [Shard(dim)]))


def test_what_agc_excludes_counts_in_the_norm_but_not_as_clipped():
    model = backpropagated()
    expected = norm_of(param.grad for param in model.parameters())
    report = Clipper(model, AGC(1e-6, exclude=model)).clip()
    assert report.total_norm.item() == pytest.approx(expected) and not report.clipped


@pytest.mark.parametrize("unitwise", [False, True])
def test_the_agc_rule_leaves_a_zero_gradient_under_a_zero_limit_alone(unitwise, device):
    param = nn.Parameter(torch.zeros(2, 3, device=device))
    param.grad = torch.zeros_like(param)
    assert not Clipper(param, AGC(0.1, 0, unitwise=unitwise)).clip().clipped
    assert torch.equal(param.grad, torch.zeros_like(param))


@pytest.mark.parametrize("order", [0.5, 1, 3, "inf"])
def test_norm_clips_by_its_order(order, device):
    model = backpropagated().to(device)
    grads = [param.grad for param in model.parameters()]
    norm = norm_of(grads, float(order))
    expected = [grad * (0.3 / norm) for grad in grads]
    assert Clipper(model, Norm(0.3, order)).clip().total_norm.item() == pytest.approx(norm, rel=1e-5)
    torch.testing.assert_close(grads, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "clip",
    [
        lambda params: Clipper(params, Value(1e5)).clip(),
        lambda params: distclip.clip_grad_value_(params, 1e5, topology=Topology()),
    ],
    ids=["rule", "function"],
)
def test_a_value_limit_may_be_too_large_for_float16(clip, device):
    params = [nn.Parameter(torch.ones(3, dtype=dtype, device=device)) for dtype in (torch.float16, torch.float32)]
    params[0].grad, params[1].grad = params[0].new_tensor([65504, -65504, 1]), params[1].new_tensor([2e5, -2e5, 9e4])
    clip(params)
    assert [param.grad.tolist() for param in params] == [[65504, -65504, 1], [1e5, -1e5, 9e4]]


def thresholds(probe, norms):
    return [probe(norm).threshold.item() for norm in norms]


def test_autoclip_takes_the_tenth_percentile_by_default():
    assert thresholds(Probe(AutoClip()), spiky(30)) == pytest.approx(list(autoclip_oracle(spiky(30), 10, 30)))


def test_autoclip_remembers_ten_thousand_norms_by_default():
    probe, state = Probe(AutoClip(0)), Probe(AutoClip(window=10_001)).clipper.state_dict()
    probe.clipper.load_state_dict(state | {"history": torch.arange(1, 10_002, dtype=torch.float64)})
    assert thresholds(probe, [1e6, 1e6]) == [3, 4]


@pytest.mark.parametrize(("settings", "size"), [({}, 1e-5), ({"eps": 0}, 1e-5), ({"eps": 0.1}, 1)])
def test_zclips_eps_counts_where_the_norms_vary_little(settings, size):
    norms = [norm * size for norm in spiky(100)]
    expected = list(zclip_oracle(norms, max_norm=None, **settings))
    assert thresholds(Probe(ZClip(max_norm=None, **settings)), norms) == pytest.approx(expected, rel=1e-9, abs=0)


@pytest.mark.parametrize(
    ("rule", "first", "later"),
    [
        (Norm, dict(max_norm=1), dict(max_norm=0.2, norm_type=1)),
        (Value, dict(clip_value=1), dict(clip_value=0.2)),
        (AGC, dict(clip=1), dict(clip=0.01, pmin=5)),
        (AutoClip, {}, dict(percentile=60, window=4)),
        (ZClip, {}, dict(alpha=0.5, z_threshold=1, max_norm=0.7, warmup_steps=3, eps=0.01)),
    ],
)
def test_assigned_settings_act_like_given_ones(rule, first, later):
    assigned, given = Probe(rule(**first)), Probe(rule(**later))
    assigned(0.0)  # A call that teaches the rule nothing, and fills whatever a clipper keeps.
    for name, value in later.items():
        setattr(assigned.clipper.rule, name, value)
    for norm in spiky(30):
        assert assigned(norm).as_dict() == given(norm).as_dict()
        assert torch.equal(assigned.param.grad, given.param.grad)


def test_agcs_units_and_exclusions_may_be_assigned_between_calls():
    model, twin = backpropagated(), backpropagated()
    clipper = Clipper(model, AGC(1e9))
    clipper.clip()
    clipper.rule.clip, clipper.rule.unitwise, clipper.rule.exclude = 0.01, True, [model[0]]
    clipper.clip()
    expected = [
        p.grad if i < 2 else agc(p.detach(), p.grad, 0.01, True).float() for i, p in enumerate(twin.parameters())
    ]
    torch.testing.assert_close([param.grad for param in model.parameters()], expected)


def test_clippers_that_share_a_rule_do_not_share_its_state():
    rule = AutoClip(100)
    assert thresholds(Probe(rule), [9.0]) == [9] and thresholds(Probe(rule), [1.0]) == [1]
