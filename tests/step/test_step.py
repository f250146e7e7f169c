"""`Clipper.step`, with and without a real GradScaler."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.amp import GradScaler
from torch.distributed.tensor import DTensor

import distclip
from distclip import Clipper, Norm
from layouts import LAYOUTS
from models import backpropagated, batch, everyones_batch, loss, mlp, overflow, weights, wrapped
from oracle import local
from ranks import device, on_ranks, run
from steps import assert_skips_leave_no_trace, expected_weights, two_optimizers


def same_optimizer_twice(model, fused):
    """FSDP1's flat parameters cannot be dealt out like the originals, so both halves get the same rule."""
    params = list(model.parameters())
    return [torch.optim.SGD(half, 0.05, momentum=0.9, fused=fused) for half in (params[:2], params[2:])]


def _overflowing_shard(wrapper):
    build = same_optimizer_twice if "fsdp1" in wrapper else two_optimizers
    expected = expected_weights([everyones_batch(step) for step in (1, 2, 4)], build)
    for culprit, fused, scaled in itertools.product(range(2), [False, True], [True, False]):
        model = wrapped(wrapper)
        optimizers, clipper = build(model, fused), Clipper(model, Norm(0.3))
        scaler = GradScaler(device().type, init_scale=1024, growth_interval=2, enabled=scaled)
        for step, scale in enumerate([512, 512, 1024, 512, 512]):
            model.zero_grad()
            scaler.scale(loss(model, batch(step, dist.get_rank()))).backward()
            # DDP's all-reduce has spread an overflow to all ranks by now.
            if step in (0, 3) and (dist.get_rank() == culprit or wrapper == "ddp"):
                overflow(model)
            assert clipper.step(optimizers, scaler).finite == (step not in (0, 3))
            assert scaler.get_scale() == (scale if scaled else 1)
        torch.testing.assert_close(weights(model), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1", "fsdp1_orig_params", "fsdp2"])
def test_an_overflow_on_one_rank_skips_the_step_everywhere(wrapper, backend):
    run(2, _overflowing_shard, wrapper, backend=backend)


def _overflowing_stage(name):
    for culprit, fused in itertools.product([0, 2, 3], [False, True]):
        model = LAYOUTS[name]()
        fused = fused and not any(isinstance(param, DTensor) for param in model.params)  # torch has no such SGD.
        # No rank calls scale(), and a stage without parameters has no optimizer.
        scaler = GradScaler(device().type, init_scale=8)
        optimizers = [torch.optim.SGD([param], 1, momentum=0.9, fused=fused) for param in model.params]
        clipper, grads = Clipper(model.params, Norm(1), topology=model.topology()), model.snapshot()
        for scale in (8, 4):
            for param, grad in zip(model.params, grads, strict=True):
                local(param.grad).detach().copy_(grad * scale)
            if scale == 8 and dist.get_rank() == culprit:
                overflow(nn.ParameterList(model.params))
            report = clipper.step(optimizers, scaler)
            assert report.finite == (scale == 4) and scaler.get_scale() == 4
        model.assert_norm(report.total_norm)
        for weight in model.weights:
            for param, numbers in weight.held:
                expected = (weight.value - weight.grad / model.norm()).flatten()[numbers]
                torch.testing.assert_close(local(param).detach().cpu(), expected)


@pytest.mark.parametrize("name", ["pipeline_with_an_empty_stage", "pipeline_over_fsdp_with_a_tied_weight"])
def test_an_overflow_on_one_stage_skips_the_step_everywhere(name, backend):
    run(4, _overflowing_stage, name, backend=backend)


@pytest.mark.parametrize("unscaled_by_caller", [0, 1, 2])
def test_gradients_are_unscaled_exactly_once(unscaled_by_caller):
    model, scaler = mlp(), GradScaler("cpu")
    optimizers = two_optimizers(model, False)
    scaler.scale(loss(model, batch(0, 0))).backward()
    for optimizer in optimizers[:unscaled_by_caller]:
        scaler.unscale_(optimizer)
    Clipper(model, Norm(0.3)).step(optimizers, scaler)
    torch.testing.assert_close(weights(model), expected_weights([batch(0, 0)]))


def test_clipper_and_optimizer_may_cover_different_parameters():
    model, twin, scaler = mlp(), mlp(), GradScaler("cpu", init_scale=64)
    loss(twin, batch(0, 0)).backward()
    clipper = Clipper(model, Norm(None))
    scaler.scale(loss(model, batch(0, 0))).backward()
    report = clipper.step(torch.optim.SGD(model[0].parameters(), 0), scaler)
    torch.testing.assert_close(report.total_norm, distclip.total_grad_norm(twin))

    overflow(model[4])
    assert not Clipper(model[0], Norm(1)).step(torch.optim.SGD(model.parameters(), 1), scaler).finite
    torch.testing.assert_close(weights(model), weights(twin))


@pytest.mark.parametrize("fused", [False, True])
def test_a_nonfinite_step_leaves_weights_optimizer_and_rule_alone(fused):
    assert_skips_leave_no_trace(fused)


def test_raising_leaves_the_scaler_ready_for_the_next_step():
    model, scaler = mlp(), GradScaler("cpu", init_scale=64)
    optimizers, clipper = two_optimizers(model, False), Clipper(model, Norm(0.3), on_nonfinite="raise")
    scaler.scale(loss(model, batch(0, 0)) * math.nan).backward()
    with pytest.raises(RuntimeError, match="non-finite"):
        clipper.step(optimizers, scaler)
    model.zero_grad()
    scaler.scale(loss(model, batch(1, 0))).backward()
    clipper.step(optimizers, scaler)
    assert scaler.get_scale() == 32
    torch.testing.assert_close(weights(model), expected_weights([batch(1, 0)]))


def test_step_refuses_what_is_not_an_optimizer_or_a_scaler():
    model = mlp()
    for arguments, message in [([model], "optimizers must be"), ([None], "optimizers must be"), ([[], 2.0], "scaler")]:
        with pytest.raises(TypeError, match=message):
            Clipper(model, Norm(1)).step(*arguments)


@on_ranks(2)
def test_the_optimizers_other_parameters_are_unscaled_and_can_skip_every_rank(backend):
    twin = mlp().to(device())
    loss(twin, everyones_batch(0)).backward()
    nn.utils.clip_grad_norm_(twin[0].parameters(), 0.01)
    torch.optim.SGD(twin.parameters(), 0.1).step()
    for culprit, scaled in itertools.product(range(2), [True, False]):
        model, scaler = wrapped("fsdp2"), GradScaler(device().type, init_scale=64, enabled=scaled)
        optimizer, clipper = torch.optim.SGD(model.parameters(), 0.1), Clipper(model[0], Norm(0.01))
        for overflows in (True, False):
            model.zero_grad()
            scaler.scale(loss(model, batch(0, dist.get_rank()))).backward()
            if overflows and dist.get_rank() == culprit:
                overflow(model[2])
            assert clipper.step(optimizer, scaler).finite != overflows
        assert scaler.get_scale() == (32 if scaled else 1)
        torch.testing.assert_close(weights(model), weights(twin))


@pytest.mark.parametrize("scaled", [False, True])
def test_an_optimizer_listed_twice_steps_once(scaled):
    model, scaler = mlp(), GradScaler("cpu", enabled=scaled)
    scaler.scale(loss(model, batch(0, 0))).backward()
    Clipper(model, Norm(0.3)).step(two_optimizers(model, False) * 2, scaler)
    torch.testing.assert_close(weights(model), expected_weights([batch(0, 0)]))


def test_a_step_leaves_the_clipped_gradients_in_place():
    model, twin = backpropagated(), backpropagated()
    Clipper(model, Norm(0.3)).step(torch.optim.SGD(model.parameters(), 0.1))
    nn.utils.clip_grad_norm_(twin.parameters(), 0.3)
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


def test_an_optimizer_that_the_scaler_has_stepped_is_not_stepped_again():
    model, scaler = mlp(), GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler.scale(loss(model, batch(0, 0))).backward()
    scaler.step(optimizer)
    before = weights(model)
    with pytest.raises(RuntimeError, match="has stepped"):
        Clipper(model, Norm(0.3)).step(optimizer, scaler)
    torch.testing.assert_close(weights(model), before, rtol=0, atol=0)
