"""Every way to clip, each beside what it should do to whole tensors."""

import math

import torch
from torch import nn

import distclip
from oracle import agc, local, norm_of

LIMIT = 0.05


def _scaled(order):
    def expected(values, grads):
        return [grad.double() * min(1, LIMIT / (norm_of(grads, order) + 1e-6)) for grad in grads]

    return expected


def _clamped(values, grads):
    return [grad.double().clamp(-LIMIT, LIMIT) for grad in grads]


def _adapted(unitwise):
    return lambda values, grads: [agc(value, grad, LIMIT, unitwise) for value, grad in zip(values, grads, strict=True)]


def _function(function, *args, **fixed):
    return lambda given, **options: function(given, LIMIT, *args, **fixed, **options)


def _clipper(make):
    return lambda given, **options: distclip.Clipper(given, make(), **options).clip()


def _two_halves(given, **options):
    distclip.clip_grads_with_norm_(given, LIMIT, distclip.total_grad_norm(given, **options))


def _model_zoo(**limits):
    return lambda given, **options: distclip.GradientClipper(**limits, **options)(given)


CALLS = {
    "l2": (_function(distclip.clip_grad_norm_), _scaled(2)),
    "precise l3": (_function(distclip.clip_grad_norm_, 3, precise=True), _scaled(3)),
    "inf": (_function(distclip.clip_grad_norm_, math.inf), _scaled(math.inf)),
    "two halves": (_two_halves, _scaled(2)),
    "value": (_function(distclip.clip_grad_value_), _clamped),
    "agc": (_function(distclip.clip_grad_agc_), _adapted(False)),
    "unit agc": (_function(distclip.clip_grad_agc_, unitwise=True), _adapted(True)),
    "GradientClipper by norm": (_model_zoo(max_gradient_norm=LIMIT), _scaled(2)),
    "GradientClipper by value": (_model_zoo(max_gradient_value=LIMIT), _clamped),
    "Norm": (_clipper(lambda: distclip.Norm(LIMIT)), _scaled(2)),
    "inf Norm": (_clipper(lambda: distclip.Norm(LIMIT, math.inf)), _scaled(math.inf)),
    "Value": (_clipper(lambda: distclip.Value(LIMIT)), _clamped),
    "AGC": (_clipper(lambda: distclip.AGC(LIMIT)), _adapted(False)),
    "unit AGC": (_clipper(lambda: distclip.AGC(LIMIT, unitwise=True)), _adapted(True)),
    "ZClip": (_clipper(lambda: distclip.ZClip(max_norm=LIMIT)), _scaled(2)),
    "AutoClip": (_clipper(distclip.AutoClip), lambda values, grads: [grad.double() for grad in grads]),
}
BY_A_CLIPPER = [name for name in CALLS if name.split()[-1][0].isupper()]


def holder(grad, value=None):
    param = nn.Parameter(torch.ones_like(grad) if value is None else value)
    param.grad = grad
    return param


def copies(tensors):
    return [local(tensor).detach().clone() for tensor in tensors]


def assert_clips(name, given, params, twins=None, *, read=local, rtol=1e-4, **options):
    """After the call, `params` have what their `twins` should have. Those are whole, and by default they themselves."""
    call, expected_of = CALLS[name]
    twins = params if twins is None else twins
    expected = expected_of(copies(twins), copies([twin.grad for twin in twins]))
    result = call(given, **options)
    found = [read(param.grad).double() for param in params]
    torch.testing.assert_close(found, expected, rtol=rtol, atol=1e-6, msg=lambda text: f"{name}: {text}")
    return result
