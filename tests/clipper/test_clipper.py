"""What a Clipper reports, and what it does with a non-finite norm."""

import math
import warnings

import pytest
import torch
from torch import nn

from distclip import AGC, Clipper, Norm, Value
from rule_oracles import RULES, Probe, assert_same_state


def test_reports_hold_what_the_rule_has():
    scale, sound = pytest.approx(0.5), {"finite": True, "skipped": False}
    assert Probe(Norm(1))(2).as_dict() == dict(sound, total_norm=2, clipped=True, scale=scale, threshold=1)
    assert Probe(Norm(1, "inf"))(2).as_dict() == dict(sound, total_norm=1, clipped=False, scale=1, threshold=1)
    for rule in (Value(0.5), AGC(0.5)):
        assert Probe(rule)(2).as_dict() == dict(sound, total_norm=2, clipped=True)
        assert Probe(rule)(0.9).as_dict()["clipped"] is False
    for rule in (Norm(None), Norm(math.inf)):
        probe = Probe(rule)
        assert probe(1e9).as_dict()["scale"] == 1 and probe.param.grad.norm() == 1e9


def test_finite_float16_gradients_never_cost_a_step(device):
    param = nn.Parameter(torch.ones(10_000, dtype=torch.float16, device=device))
    param.grad = torch.full_like(param, 60_000)
    assert Clipper(param, Norm(0.1)).clip().finite
    assert param.grad[0].item() == pytest.approx(1e-3, rel=2e-3)


@pytest.mark.parametrize("name", RULES)
def test_a_nonfinite_norm_changes_nothing_but_the_count(name, device):
    probe = Probe(RULES[name](), device)
    probe(3.0)
    before = probe.clipper.state_dict()
    probe.param.grad = torch.tensor([9, math.inf, -9, 1], dtype=torch.float64, device=device)
    report = probe.clipper.clip()
    assert not report.finite and not report.clipped and probe.clipper.skipped_steps == 1
    assert probe.param.grad.tolist() == [9, math.inf, -9, 1]
    assert_same_state(
        probe.clipper.state_dict(), before | dict.fromkeys(["skipped", "skipped_in_a_row"], torch.tensor(1))
    )
    with pytest.raises(RuntimeError, match="non-finite"):
        Probe(RULES[name](), device, on_nonfinite="raise")(math.nan)


def test_many_skips_in_a_row_get_one_warning(device):
    probe = Probe(Norm(1), device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for norm in ([math.nan] * 15 + [1.0]) * 3:
            probe(norm).as_dict()
        assert not caught
        for _ in range(100):
            probe(math.nan).as_dict()
    assert ["steps in a row" in str(warning.message) for warning in caught] == [True]
    assert probe.clipper.skipped_steps == 145


def test_a_number_means_what_its_text_does_and_a_flag_is_no_rule():
    assert repr(Clipper([], 1).rule) == repr(Clipper([], 1.0).rule) == repr(Clipper([], "1.0").rule)
    with pytest.raises(TypeError, match=r"such as Norm\(1.0\)"):
        Clipper([], True)


def test_the_warning_comes_at_the_twentieth_skip_in_a_row_across_a_resume():
    first, second = Probe(Norm(1)), Probe(Norm(1))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(19):
            first(math.nan)
    second.clipper.load_state_dict(first.clipper.state_dict())
    for probe in (first, second):
        with pytest.warns(RuntimeWarning, match="20 steps in a row"):
            probe(math.nan)


def test_a_first_call_without_gradients_gets_one_warning():
    clipper = Clipper(nn.Linear(2, 2), Norm(1))
    with pytest.warns(UserWarning, match="gradient") as caught:
        assert [clipper.clip().total_norm.item() for _ in range(3)] == [0, 0, 0]
    assert len(caught) == 1


def test_the_scale_is_exactly_one_at_the_threshold_and_has_torchs_epsilon_above_it():
    assert Probe(Norm(1e-6))(3e-6).scale.item() == pytest.approx(0.25)
    report = Probe(Norm(2))(2)
    assert report.scale == 1 and not report.clipped


@pytest.mark.parametrize("name", RULES)
def test_reports_and_counts_are_the_callers_to_keep(name, device):
    probe = Probe(RULES[name](), device)
    first, skipped = probe(3.0), probe.clipper.skipped_steps
    values = first.as_dict()
    assert [type(values[field]) for field in ("total_norm", "finite", "clipped")] == [float, bool, bool]
    assert all(getattr(first, field).shape == () for field in values)
    probe(math.nan), probe(0.01)
    assert first.as_dict() == values and skipped == 0


@pytest.mark.parametrize("name", RULES)
def test_every_rule_reports_a_precise_l2_norm(name, device):
    param = nn.Parameter(torch.ones(3001, dtype=torch.bfloat16, device=device))
    param.grad = torch.ones_like(param)
    norm = Clipper(param, RULES[name]()).clip().total_norm
    assert norm.dtype == torch.float32 and norm.item() == pytest.approx(3001**0.5, rel=1e-6)
