"""Every function and rule, served by Triton: in its interpreter over Gloo, or on a GPU over NCCL."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import distclip
import random_layouts
from back_ends import interpreted, launches, needs_triton, work
from distclip import AGC, AutoClip, Chain, Clipper, Groups, Norm, SkipSpikes, Value, ZClip
from models import fsdp1, mesh, weights
from oracle import agc, norm_of
from ranks import device, on_ranks

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize(
        "backend", [pytest.param("gloo", marks=interpreted), pytest.param("nccl", marks=needs_triton)]
    ),
]
on_two_ranks = on_ranks(2, DISTCLIP_KERNELS="triton")


def by_norm(order):
    return lambda values, grads: [grad * 0.3 / (norm_of(grads, order) + 1e-6) for grad in grads]


def by_value(values, grads):
    return [grad.clamp(-0.2, 0.2) for grad in grads]


def by_ratio(unitwise):
    return lambda values, grads: [agc(value, grad, 0.4, unitwise) for value, grad in zip(values, grads, strict=True)]


def unchanged(values, grads):
    return grads


def clipped_by(rule):
    return lambda model: Clipper(model, rule).clip()


def in_two_halves(model):
    distclip.clip_grads_with_norm_(model, 0.3, distclip.total_grad_norm(model))


CALLS = [  # the call, what one process would get, and the kernels that must serve
    (lambda model: distclip.clip_grad_norm_(model, 0.3), by_norm(2), {"scale"}),
    (lambda model: distclip.clip_grad_norm_(model, 0.3, "inf", precise=True), by_norm(math.inf), {"read", "scale"}),
    (in_two_halves, by_norm(2), {"scale"}),
    (lambda model: distclip.clip_grad_value_(model, 0.2), by_value, {"clamp"}),
    (lambda model: distclip.clip_grad_agc_(model, 0.4), by_ratio(False), {"scale_units"}),
    (lambda model: distclip.clip_grad_agc_(model, 0.4, unitwise=True), by_ratio(True), {"read_units", "scale_units"}),
    (distclip.named_grad_norms, unchanged, {"read_units"}),
    (clipped_by(Norm(0.3, 1)), by_norm(1), {"read", "scale"}),
    (clipped_by(Value(0.2)), by_value, {"read", "clamp"}),
    (clipped_by(AGC(0.4)), by_ratio(False), {"read_units", "scale_units"}),
    (clipped_by(AGC(0.4, unitwise=True)), by_ratio(True), {"read_units", "scale_units"}),
    (clipped_by(Chain(SkipSpikes(), Norm(0.6), Norm(0.3))), by_norm(2), {"read", "scale"}),
    (clipped_by(Groups({}, rest=Norm(0.3))), by_norm(2), {"read_units", "scale_units"}),
    (clipped_by(AutoClip()), unchanged, {"read", "scale"}),
    (clipped_by(ZClip(max_norm=0.3)), by_norm(2), {"read", "scale"}),
]
WRAPPERS = {
    "unsharded": lambda model: model,
    "fsdp2": lambda model: fully_shard(model, mesh=mesh(dp=dist.get_world_size())),
    "fsdp1": lambda model: fsdp1(model, nested=False),
}


class Cubes(nn.Module):
    """The gradient of each weight is its square. Shards are uneven, and FSDP1's end inside a row."""

    def __init__(self, copies=1):
        super().__init__()
        torch.manual_seed(0)
        self.weights = nn.ParameterList(torch.randn(shape) for shape in [(5, 7), (3,)] * copies)

    def forward(self, total):
        return total + sum(weight.pow(3).sum() for weight in self.weights) / 3


def backpropagated(wrapper, copies=1):
    model = WRAPPERS[wrapper](Cubes(copies).to(device()))
    model(torch.zeros((), device=device())).backward()
    return model


@pytest.mark.parametrize("wrapper", WRAPPERS)
@on_two_ranks
def test_each_call_gives_what_one_process_would(wrapper, backend):
    values = [weight.detach().double() for weight in Cubes().weights]
    for call, expected_of, kernels in CALLS:
        model = backpropagated(wrapper)
        with launches() as counts:
            call(model)
        assert kernels <= set(counts)
        torch.optim.SGD(model.parameters(), lr=1).step()
        found = [value - weight for value, weight in zip(values, weights(model), strict=True)]
        torch.testing.assert_close(found, expected_of(values, [value**2 for value in values]), rtol=1e-5, atol=1e-6)
    assert "triton (" in Clipper(model, Norm(1.0)).describe()


@pytest.mark.long
@pytest.mark.parametrize("wrapper", WRAPPERS)
@on_two_ranks
def test_the_work_of_a_call_does_not_grow_with_the_number_of_tensors(wrapper, backend):
    distclip.total_grad_norm(backpropagated(wrapper), precise=True)  # the check on first use
    # The unsharded functions' norms stay torch's, which makes a tensor for each, and each name has its own norm.
    exempt = {0, 2, 4, 6} if wrapper == "unsharded" else {6}
    for index in set(range(len(CALLS))) - exempt:
        call, counts = CALLS[index][0], []
        for copies in (1, 3):
            model = backpropagated(wrapper, copies)
            with launches(run=False):
                call(model)  # It fills the caches, which the other size may have found full.
            with work(run=False) as counted:
                call(model)
            counts.append(counted)
        assert counts[0] == counts[1], (index, counts[0] - counts[1], counts[1] - counts[0])
        assert set(counts[0]) & {"scale", "scale_units", "clamp"}, index


@pytest.mark.long
@on_two_ranks
def test_random_layouts_agree_with_the_oracle(backend):
    with launches() as counts:
        random_layouts.check_seeds(range(200, 203 if backend == "gloo" else 240))
    assert {"read", "read_units", "scale", "scale_units", "clamp"} <= set(counts)
