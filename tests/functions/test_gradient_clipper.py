"""`GradientClipper`."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from distclip import GradientClipper
from layouts import LAYOUTS
from models import backpropagated, batch, loss, mlp
from ranks import run


def grads(model):
    return [param.grad for param in model.parameters()]


@pytest.mark.parametrize("form", [lambda m: m, lambda m: m.parameters(), lambda m: dict(m.named_parameters())])
def test_gradient_clipper_clips_by_whichever_limit_is_set(form):
    clipper = GradientClipper(max_gradient_norm=0.3)
    for limits, reference in [((0.3, 0), nn.utils.clip_grad_norm_), ((0, 0.1), nn.utils.clip_grad_value_), ((), None)]:
        model, twin = backpropagated(), backpropagated()
        clipper.set_max_gradients(*limits)
        assert clipper.max_gradient == sum(limits)
        clipper(form(model))
        clipper.clip(form(mlp()))  # no gradients
        if reference:
            reference(twin.parameters(), sum(limits))
        torch.testing.assert_close(grads(model), grads(twin), rtol=0, atol=0)


@pytest.mark.parametrize("limits", [(None, 0), (0, None), (-1, 0), (0, math.nan), (1, 1)])
def test_gradient_clipper_refuses_bad_limits_and_keeps_the_old(limits):
    clipper = GradientClipper(0.5)
    with pytest.raises(ValueError, match="max_gradient"):
        clipper.set_max_gradients(*limits)
    assert clipper.max_gradient == 0.5


def test_gradient_clipper_stands_down_for_a_scaler_that_clips():
    scaler, model = SimpleNamespace(max_gradient_norm=None), backpropagated()
    by_norm, by_value = GradientClipper(0.3, scaler=scaler), GradientClipper(0, 0.1, scaler=scaler)
    scaler.max_gradient_norm = 1.0
    by_norm(model)
    for call in (by_value.check_amp, lambda: by_value(model), lambda: GradientClipper(0, 0.1, scaler=scaler)):
        with pytest.raises(ValueError, match="clip twice"):
            call()
    torch.testing.assert_close(grads(model), grads(backpropagated()), rtol=0, atol=0)


def _gradient_clipper_on_layouts():
    for build in LAYOUTS.values():
        model = build()
        model.assert_norm(GradientClipper(0.3, topology=model.topology())(model.params))
        GradientClipper(0, 0.01, topology=model.topology())(model.params)
        model.assert_gradients(lambda weight: (weight.grad.double() * 0.3 / model.norm()).clamp(-0.01, 0.01))


def test_gradient_clipper_works_on_every_layout(backend):
    run(4, _gradient_clipper_on_layouts, backend=backend)


def test_gradient_clipper_is_off_by_default_and_returns_only_a_norm_that_it_clipped_by():
    model = backpropagated()
    assert GradientClipper()(model) is None and GradientClipper().max_gradient == 0
    torch.testing.assert_close(grads(model), grads(backpropagated()), rtol=0, atol=0)
    torch.testing.assert_close(GradientClipper(1e9)(model), nn.utils.get_total_norm(grads(model)))
    assert GradientClipper(max_gradient_value=0.1)(model) is None


def test_gradient_clipper_never_unscales():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=64)
    scaler.scale(loss(model, batch(0, 0))).backward()
    expected = 64 * nn.utils.get_total_norm(grads(backpropagated()))
    torch.testing.assert_close(GradientClipper(0.3, scaler=scaler)(model), expected)
