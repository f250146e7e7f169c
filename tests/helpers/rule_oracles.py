"""The rules in NumPy, series of norms, and a clipper to feed them to."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from distclip import AGC, AutoClip, Clipper, Norm, Value, ZClip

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


def zclip_oracle(norms, alpha=0.97, z_threshold=2.5, max_norm=1.0, warmup_steps=25, eps=1e-6, patience=25):
    warmup, outliers, cap = [], [], math.inf if max_norm is None else max_norm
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
            outliers = [*outliers, norm] if z > z_threshold else []
            if len(outliers) == patience:
                mean, variance, outliers = np.mean(outliers), np.var(outliers), []


def spiky(steps=400):
    rng = np.random.default_rng(0)
    return (rng.lognormal(-0.7, 0.2, steps) * np.where(rng.random(steps) < 0.05, 30, 1)).tolist()


# What the clippers in tests/fixtures had seen when they were saved.
FIXTURE_NORMS = [1.0, 1.2, 0.9, math.nan, 1.1, 0.8, 1.0, 9.0, 1.05, math.inf]
SERIES = {
    "spikes": spiky(),
    "constant": [0.5] * 200 + [0.75] * 100,
    "rise": [*spiky(60), *[5 * norm for norm in spiky(15)], 0.0, math.nan, *[5 * norm for norm in spiky(150)]],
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


def assert_same_state(found, expected):
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[k], v) if torch.is_tensor(v) else found[k] == v for k, v in expected.items())


def resumed_thresholds(name, norms):
    """The thresholds of `RULES[name]` for `norms`, after FIXTURE_NORMS."""
    series = FIXTURE_NORMS + norms
    oracles = {
        "norm": [1.0] * len(series),
        "autoclip": autoclip_oracle(series, 25, 16),
        "zclip": zclip_oracle(series, warmup_steps=5, max_norm=None),
    }
    return list(oracles[name])[len(FIXTURE_NORMS) :]
