"""The rules against NumPy oracles."""

import math

import pytest
import torch
import torch.distributed.checkpoint as dcp

from distclip import AGC, AutoClip, Clipper, Norm, Value, ZClip
from rule_oracles import RULES, SERIES, Probe, assert_follows, autoclip_oracle, spiky, zclip_oracle


@pytest.mark.parametrize("series", SERIES)
@pytest.mark.parametrize(("percentile", "window"), [(10, 10_000), (50, 30), (100, 7), (0, 1)])
def test_autoclip_follows_its_oracle(series, percentile, window, device):
    norms = SERIES[series]
    assert_follows(AutoClip(percentile, window=window), norms, autoclip_oracle(norms, percentile, window), device)


@pytest.mark.parametrize("series", SERIES)
@pytest.mark.parametrize(
    "settings",
    [{}, {"max_norm": None}, {"alpha": 0.8, "z_threshold": 1.5, "warmup_steps": 3, "patience": 4}, {"patience": None}],
)
def test_zclip_follows_its_oracle(series, settings, device):
    assert_follows(ZClip(**settings), SERIES[series], zclip_oracle(SERIES[series], **settings), device)


@pytest.mark.parametrize("name", ["autoclip", "zclip"])
def test_after_zero_norms_training_goes_on_as_before(name):
    steady, interrupted = Probe(RULES[name]()), Probe(RULES[name]())
    for step, norm in enumerate(spiky(40)):
        for _ in range(30 if step in (0, 3, 20) else 0):
            assert not interrupted(0.0).clipped
        assert interrupted(norm).as_dict() == steady(norm).as_dict()


def test_a_schedule_may_assign_limits():
    probe = Probe(Norm(1))
    probe.clipper.rule.max_norm = 0.25
    for name, value, error in [
        ("max_norm", 0, ValueError),
        ("max_norm", -1, ValueError),
        ("maxnorm", 1, AttributeError),
    ]:
        with pytest.raises(error, match=name):
            setattr(probe.clipper.rule, name, value)
    probe.clipper.load_state_dict(Probe(Norm(9)).clipper.state_dict())
    assert probe(2).threshold == 0.25


@pytest.mark.parametrize(
    "build",
    [
        *[lambda rule=rule, limit=limit: rule(limit) for rule in (Norm, Value, AGC) for limit in (0, -1, math.nan)],
        lambda: Norm(1, 0),
        lambda: AGC(1, -1),
        lambda: AutoClip(101),
        lambda: AutoClip(window=0),
        lambda: AutoClip(window=2.5),
        lambda: ZClip(alpha=1),
        lambda: ZClip(patience=0),
        lambda: ZClip(z_threshold=0),
        lambda: ZClip(max_norm=0),
        lambda: ZClip(warmup_steps=0),
        lambda: Clipper([], Norm(1), on_nonfinite="ignore"),
    ],
)
def test_bad_settings_are_refused(build):
    with pytest.raises(ValueError, match=r"must be|pass"):
        build()


@pytest.mark.parametrize(("patience", "recovers"), [({}, True), ({"patience": None}, False)])
def test_zclip_recovers_from_a_lasting_rise(patience, recovers):
    probe, noise = Probe(ZClip(max_norm=None, **patience)), torch.randn(500).mul(0.1).add(1).tolist()
    clipped = [bool(probe((1 if step < 100 else 3) * norm).clipped) for step, norm in enumerate(noise)]
    assert sum(clipped[-200:]) < 20 if recovers else all(clipped[-200:])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_run_of_outliers_goes_on_through_a_distributed_checkpoint(tmp_path):
    norms = SERIES["rise"]
    saving, loading = Probe(ZClip(max_norm=None)), Probe(ZClip(max_norm=None))
    for norm in norms[:70]:
        saving(norm)
    dcp.save({"clipper": saving.clipper}, checkpoint_id=tmp_path)
    dcp.load({"clipper": loading.clipper}, checkpoint_id=tmp_path)
    expected = list(zclip_oracle(norms, max_norm=None))[70:]
    assert [loading(norm).threshold.item() for norm in norms[70:]] == pytest.approx(expected, rel=1e-9)
