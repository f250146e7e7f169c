"""Clipper's rules against NumPy oracles, and its state."""

import io
import math
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import Shard

from distclip import AGC, AutoClip, Clipper, Norm, Value, ZClip
from oracle import distribute
from ranks import mesh, run

FIXTURES = Path(__file__).parent / "fixtures"
RULES = {
    "norm": lambda: Norm(1.0),
    "value": lambda: Value(0.1),
    "agc": lambda: AGC(0.1),
    "autoclip": lambda: AutoClip(25, window=16),
    "zclip": lambda: ZClip(warmup_steps=5, max_norm=None),
}


def autoclip_oracle(norms, percentile, window):
    history = []
    for norm in norms:
        if 0 < norm < math.inf:
            history.append(norm)
        yield np.percentile(history[-window:], percentile) if history else math.inf


def zclip_oracle(norms, alpha=0.97, z_threshold=2.5, max_norm=1.0, warmup_steps=25, eps=1e-6):
    warmup, cap = [], math.inf if max_norm is None else max_norm
    for norm in norms:
        if not 0 < norm < math.inf:
            yield cap
        elif len(warmup) < warmup_steps:
            warmup.append(norm)
            mean, variance = np.mean(warmup), np.var(warmup)
            yield cap
        else:
            z = (norm - mean) / (np.sqrt(variance) + eps)
            target = mean + z_threshold**2 * np.sqrt(variance) / z if z > z_threshold else norm
            yield min(target, cap)
            mean = alpha * mean + (1 - alpha) * target
            variance = alpha * variance + (1 - alpha) * (target - mean) ** 2


def spiky(steps=400):
    rng = np.random.default_rng(0)
    return (rng.lognormal(-0.7, 0.2, steps) * np.where(rng.random(steps) < 0.05, 30, 1)).tolist()


SERIES = {
    "spikes": spiky(),
    "constant": [0.5] * 200 + [0.75] * 100,
    "zeros": [0.0] * 40 + spiky(60) + [0.0] * 150 + spiky(60),
    "non-finite": [math.nan, *spiky(10), math.inf, *spiky(100), math.nan, *spiky(100)],
}


class Probe:
    """A clipper on one parameter whose gradient has the norm that we ask for."""

    def __init__(self, rule, device="cpu", **options):
        self.param = nn.Parameter(torch.ones(4, dtype=torch.float64, device=device))
        self.clipper = Clipper(self.param, rule, **options)

    def __call__(self, norm):
        self.param.grad = torch.full_like(self.param, norm / 2)
        return self.clipper.clip()


def assert_follows(rule, norms, thresholds, device="cpu"):
    probe = Probe(rule, device)
    for norm, threshold in zip(norms, thresholds, strict=True):
        report = probe(norm)
        assert report.threshold.item() == pytest.approx(threshold, rel=1e-9)
        assert report.finite == math.isfinite(norm)
        if math.isfinite(norm):
            assert probe.param.grad.norm().item() == pytest.approx(min(norm, threshold), rel=1e-5)
            assert report.clipped == (norm > threshold * (1 + 1e-12)) == (report.scale < 1)


@pytest.mark.parametrize("series", SERIES)
@pytest.mark.parametrize(("percentile", "window"), [(10, 10_000), (50, 30), (100, 7), (0, 1)])
def test_autoclip_follows_its_oracle(series, percentile, window, device):
    norms = SERIES[series]
    assert_follows(AutoClip(percentile, window=window), norms, autoclip_oracle(norms, percentile, window), device)


@pytest.mark.parametrize("series", SERIES)
@pytest.mark.parametrize("settings", [{}, {"max_norm": None}, {"alpha": 0.8, "z_threshold": 1.5, "warmup_steps": 3}])
def test_zclip_follows_its_oracle(series, settings, device):
    assert_follows(ZClip(**settings), SERIES[series], zclip_oracle(SERIES[series], **settings), device)


@pytest.mark.parametrize("name", ["autoclip", "zclip"])
def test_after_zero_norms_training_goes_on_as_before(name):
    steady, interrupted = Probe(RULES[name]()), Probe(RULES[name]())
    for step, norm in enumerate(spiky(40)):
        for _ in range(30 if step in (0, 3, 20) else 0):
            assert not interrupted(0.0).clipped
        assert interrupted(norm).as_dict() == steady(norm).as_dict()


def test_reports_hold_what_the_rule_has():
    scale = pytest.approx(0.5)
    assert Probe(Norm(1))(2).as_dict() == dict(total_norm=2, finite=True, clipped=True, scale=scale, threshold=1)
    assert Probe(Norm(1, "inf"))(2).as_dict() == dict(total_norm=1, finite=True, clipped=False, scale=1, threshold=1)
    for rule in (Value(0.5), AGC(0.5)):
        assert Probe(rule)(2).as_dict() == {"total_norm": 2, "finite": True, "clipped": True}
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
        lambda: ZClip(z_threshold=0),
        lambda: ZClip(max_norm=0),
        lambda: ZClip(warmup_steps=0),
        lambda: Clipper([], Norm(1), on_nonfinite="ignore"),
    ],
)
def test_bad_settings_are_refused(build):
    with pytest.raises(ValueError, match=r"must be|pass"):
        build()


def test_a_number_is_not_a_rule():
    with pytest.raises(TypeError, match=r"such as Norm\(1.0\)"):
        Clipper([], 1.0)


def assert_same_state(found, expected):
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[k], v) if torch.is_tensor(v) else found[k] == v for k, v in expected.items())


FIXTURE_NORMS = [1.0, 1.2, 0.9, math.nan, 1.1, 0.8, 1.0, 9.0, 1.05, math.inf]


@pytest.mark.parametrize("name", RULES)
def test_state_files_of_format_1_load(name):
    """The files were saved after FIXTURE_NORMS. They stand for users' checkpoints: never write them again."""
    probe = Probe(RULES[name]())
    probe.clipper.load_state_dict(torch.load(FIXTURES / f"format1_{name}.pt", weights_only=True))
    assert probe.clipper.skipped_steps == 2
    norms = FIXTURE_NORMS + spiky(20)
    oracles = {"autoclip": autoclip_oracle(norms, 25, 16), "zclip": zclip_oracle(norms, warmup_steps=5, max_norm=None)}
    if name in oracles:
        expected = list(oracles[name])[len(FIXTURE_NORMS) :]
        assert [probe(norm).threshold.item() for norm in spiky(20)] == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("name", ["autoclip", "zclip"])
def test_unusable_state_is_refused_and_changes_nothing(name):
    probe, other = Probe(RULES[name]()), Probe(RULES[name]())
    probe(1.0), other(2.0)
    before, good = probe.clipper.state_dict(), other.clipper.state_dict()
    last = "history" if name == "autoclip" else "variance"
    cases = [
        (good | {"format": 2}, "upgrade distclip"),
        (Probe(Norm(1)).clipper.state_dict(), "saved with Norm"),
        (nn.Linear(1, 1).state_dict(), "not a Clipper's state"),
        (None, "not a Clipper's state"),
        (good | {last: good[last].flatten()[1:]}, "truncated"),
        (good | {last: good[last] * math.nan}, "damaged"),
        (good | {"extra": 1}, "damaged"),
        *[({k: v for k, v in good.items() if k != key}, "truncated") for key in good if key != "format"],
    ]
    for state, message in cases:
        with pytest.raises(ValueError, match=message):
            probe.clipper.load_state_dict(state)
        assert_same_state(probe.clipper.state_dict(), before)


def test_saved_state_is_a_bounded_copy():
    probe, sizes = Probe(AutoClip(window=8)), set()
    first = probe.clipper.state_dict()
    for norm in spiky(30):
        probe(norm)
        torch.save(probe.clipper.state_dict(), buffer := io.BytesIO())
        sizes.add(buffer.tell())
    assert len(sizes) == 1 and not first["history"].any()


@pytest.mark.parametrize("window", [4, 50])
def test_a_changed_window_keeps_the_newest_norms(window):
    old, new, norms = Probe(AutoClip(50, window=16)), Probe(AutoClip(50, window=window)), spiky(40)
    for norm in norms[:10]:
        old(norm)
    new.clipper.load_state_dict(old.clipper.state_dict())
    expected = list(autoclip_oracle(norms, 50, window))[10:]
    assert [new(norm).threshold.item() for norm in norms[10:]] == pytest.approx(expected)


def _resumable_run(folder, steps, save, load):
    on, results = mesh(dp=dist.get_world_size()), {}
    for name in RULES:
        param = nn.Parameter(distribute(torch.ones(9), on, [Shard(0)]))
        clipper = Clipper(param, RULES[name]())
        if load == "torch":
            clipper.load_state_dict(torch.load(folder / f"{name}.pt", weights_only=True))
        elif load == "dcp":
            dcp.load({"clipper": clipper}, checkpoint_id=folder / name)
        results[name] = []
        for norm in steps:
            param.grad = distribute(torch.full((9,), norm / 3), on, [Shard(0)])
            report = clipper.clip()
            results[name] += [float(report.clipped), float(report.threshold or 0), int(clipper.skipped_steps)]
        if save:
            dcp.save({"clipper": clipper}, checkpoint_id=folder / name)
            if dist.get_rank() == 3:
                torch.save(clipper.state_dict(), folder / f"{name}.pt")
    return results


def test_state_saved_on_four_ranks_resumes_on_two(tmp_path, backend):
    start, rest = FIXTURE_NORMS, spiky(30)
    unbroken = run(4, _resumable_run, tmp_path, start + rest, False, None, backend=backend)[0]
    run(4, _resumable_run, tmp_path, start, True, None, backend=backend)
    for load in ("torch", "dcp"):
        for resumed in run(2, _resumable_run, tmp_path, rest, False, load, backend=backend):
            for name in RULES:
                assert resumed[name] == pytest.approx(unbroken[name][3 * len(start) :], rel=1e-5)
