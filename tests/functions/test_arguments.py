"""Each argument of each function, and each default, changes the result."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Shard

import distclip
import ranks
from models import backpropagated, mesh
from oracle import Model, local, norm_of
from ranks import on_ranks


def sharded():
    model = Model()
    for dim in (0, 1):
        model.hold(model.weight(5, 3), mesh(dp=2), [Shard(dim)])
    return model


@pytest.mark.parametrize("given", [(), (0.5,), (1,), (3,), ("inf",)], ids=str)
def test_named_norms_take_any_order_and_are_zero_without_a_gradient(given, device):
    model, order = backpropagated().to(device), float(*given or [2])
    model[0].bias.grad = None
    expected = {name: 0 if p.grad is None else norm_of([p.grad], order) for name, p in model.named_parameters()}
    found = {name: norm.item() for name, norm in distclip.named_grad_norms(model, *given).items()}
    assert found == pytest.approx(expected, rel=1e-5)


@on_ranks(2)
def test_sharded_calls_take_any_order(backend):
    for order in (0.5, 1, 3):
        model = sharded()
        named = distclip.named_grad_norms(nn.ParameterList(model.params), order)
        expected = [norm_of([weight.grad], order) for weight in model.weights]
        assert [norm.item() for norm in named.values()] == pytest.approx(expected, rel=1e-5)
        model.assert_norm(distclip.total_grad_norm(model.params, order), order)
        model.assert_norm(distclip.get_total_norm([param.grad for param in model.params], order), order)
        model.assert_norm(distclip.Clipper(model.params, distclip.Norm(0.1, order)).clip().total_norm, order)
        model.assert_gradients(lambda weight: weight.grad.double() * 0.1 / model.norm(order))


def assert_raises_only_on_request(params, **options):
    for call, args in [(distclip.get_total_norm, [[p.grad for p in params]]), (distclip.clip_grad_norm_, [params, 1])]:
        with pytest.raises(RuntimeError, match="non-finite"):
            call(*args, error_if_nonfinite=True, **options)
        assert not call(*args, **options).isfinite()


@pytest.mark.parametrize("precise", [False, True])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_nonfinite_norm_raises_only_on_request(poison, precise, device):
    model = backpropagated().to(device)
    assert distclip.get_total_norm(model[0].bias.grad, error_if_nonfinite=True, precise=precise).isfinite()
    model[0].bias.grad[0] = poison
    assert_raises_only_on_request(list(model.parameters()), precise=precise)


@on_ranks(2)
def test_a_nonfinite_shard_raises_on_every_rank_only_on_request(backend):
    model = sharded()
    local(model.params[0].grad).detach().mul_(math.inf if dist.get_rank() else 1)
    assert_raises_only_on_request(model.params)


@on_ranks(2)
def test_a_norm_that_is_a_partial_dtensor_is_completed_before_scaling(backend):
    model = sharded()
    torchs = torch.linalg.vector_norm(model.params[0].grad)
    assert torchs.placements[0].is_partial()
    distclip.clip_grads_with_norm_(model.params, 0.1, torchs)
    factor = 0.1 / norm_of([model.weights[0].grad])
    model.assert_gradients(lambda weight: weight.grad.double() * factor)

    addend = torch.tensor(1.0 + 2 * dist.get_rank(), device=ranks.device())
    distclip.clip_grads_with_norm_(model.params, 1, DTensor.from_local(addend, mesh(dp=2), [Partial()]))
    model.assert_gradients(lambda weight: weight.grad.double() * factor / 4)


@on_ranks(2)
def test_sharded_scaling_has_torchs_epsilon_and_never_enlarges(backend):
    model = sharded()
    distclip.clip_grads_with_norm_(model.params, 9, torch.tensor(3.0))
    distclip.clip_grads_with_norm_(model.params, 1e-6, torch.tensor(3e-6))
    model.assert_gradients(lambda weight: weight.grad.double() / 4)


@pytest.mark.parametrize(
    "call",
    [
        lambda param, **options: distclip.clip_grad_norm_(param, 1e9, **options),
        distclip.total_grad_norm,
        lambda param, **options: distclip.get_total_norm(param.grad, **options),
    ],
    ids=["clip_grad_norm_", "total_grad_norm", "get_total_norm"],
)
def test_a_norm_is_l2_and_torchs_by_default_and_wide_on_request(call, device):
    param = nn.Parameter(torch.ones(3001, dtype=torch.bfloat16, device=device))
    param.grad = torch.ones_like(param)
    torch.testing.assert_close(call(param), nn.utils.get_total_norm(param.grad), rtol=0, atol=0)
    assert call(param, precise=True).item() == pytest.approx(3001**0.5, rel=1e-6)
    assert distclip.named_grad_norms(nn.ParameterList([param]))["0"].item() == pytest.approx(3001**0.5, rel=1e-6)


def test_the_two_halves_refuse_foreach_where_torch_does():
    param = nn.Parameter(torch.ones(2, device="meta"))
    param.grad = torch.ones_like(param)
    for api in (nn.utils, distclip):
        norm = api.get_total_norm([param.grad], foreach=False)
        with pytest.raises(RuntimeError, match="foreach=True"):
            api.get_total_norm([param.grad], foreach=True)
        with pytest.raises(RuntimeError, match="foreach=True"):
            api.clip_grads_with_norm_(param, 1, norm, foreach=True)


def test_a_topology_turns_torchs_quirks_off():
    param = nn.Parameter(torch.ones(4))
    with pytest.raises(RuntimeError):
        distclip.clip_grad_value_(param, 1)
    distclip.clip_grad_value_(param, 1, topology=distclip.Topology())
    param.grad = torch.ones(4)
    assert distclip.total_grad_norm([param] * 4) == 4
    assert distclip.total_grad_norm([param] * 4, topology=distclip.Topology()) == 2


def test_coo_gradients_are_coalesced_in_place():
    table = nn.Embedding(3, 1, sparse=True)
    table(torch.tensor([1, 1, 1])).sum().backward()
    assert distclip.clip_grad_norm_(table, 9) == 3
    assert table.weight.grad.is_coalesced() and table.weight.grad.values().tolist() == [[3]]
