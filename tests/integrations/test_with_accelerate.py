"""accelerate on 2 ranks."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType
from torch.amp import GradScaler

from distclip import AutoClip, Clipper, Norm, Topology
from distclip.integrations.accelerate import AcceleratorClipper, clip_grad_norm_
from models import WRAPPERS, batch, everyones_batch, loss, mlp, overflow, weights
from oracle import local, norm_of
from ranks import in_cpu_job

pytestmark = [pytest.mark.slow, pytest.mark.preload("distclip.integrations.accelerate")]
LIMIT = 0.3


def prepare(wrapper, accumulation=1, scaled=False, fused=False, optimizers=1):
    accelerator = Accelerator(gradient_accumulation_steps=accumulation)
    assert accelerator.num_processes == dist.get_world_size() == 2
    if scaled:  # accelerate makes a scaler only for GPUs.
        accelerator.scaler = GradScaler("cpu", init_scale=1024, growth_interval=3)
    wrap, kind = WRAPPERS[wrapper]
    # Its FSDP plugin becomes DDP on CPU. So shard here, and have it register the model without wrapping it again.
    model = accelerator.prepare(mlp()) if wrapper == "ddp" else accelerator.prepare_model(wrap(mlp()), False, True)
    assert isinstance(model, kind)
    params = list(model.parameters())
    shares = [params] if optimizers == 1 else [params[:2], params[2:]]
    build = [torch.optim.SGD(share, 0.05, momentum=0.9, fused=fused) for share in shares]
    return accelerator, model, [accelerator.prepare(optimizer) for optimizer in build]


def train(how, wrapper="ddp", steps=range(4), overflows=(), **options):
    accelerator, model, optimizers = prepare(wrapper, **options)
    shares = [optimizer.param_groups[0]["params"] for optimizer in optimizers]
    if how == "two clippers":
        clippers = [
            AcceleratorClipper(accelerator, *pair, Norm(LIMIT)) for pair in zip(shares, optimizers, strict=True)
        ]
    else:
        clippers = [AcceleratorClipper(accelerator, model.parameters(), optimizers, Norm(LIMIT))]
    for step, part in itertools.product(steps, range(accelerator.gradient_accumulation_steps)):
        with accelerator.accumulate(model):
            accelerator.backward(loss(model, batch(10 * step + part, dist.get_rank())))
            if step in overflows and (dist.get_rank() == 1 or wrapper == "ddp"):
                overflow(model)
            if how in ("step", "two clippers"):
                for clipper in clippers:
                    assert (clipper.step() is None) != accelerator.sync_gradients
            else:
                if how == "clip":
                    assert (clippers[0].clip() is None) != accelerator.sync_gradients
                elif how == "function":
                    clip_grad_norm_(accelerator, model.parameters(), LIMIT)
                elif accelerator.sync_gradients:
                    for params in shares if how == "own, separately" else [model.parameters()]:
                        assert accelerator.clip_grad_norm_(params, LIMIT) > LIMIT or how == "own, separately"
                for optimizer in optimizers:
                    optimizer.step()
            if how in ("step", "clip") and not (options.get("fused") and how == "clip"):
                assert accelerator.optimizer_step_was_skipped == (step in overflows)
            for optimizer in optimizers:
                optimizer.zero_grad()
    return weights(model), accelerator.scaler and accelerator.scaler.get_scale()


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@in_cpu_job
def test_the_result_matches_the_frameworks_own_clipping():
    for accumulation in (1, 3):
        expected = train("own", accumulation=accumulation)
        for how, wrapper in itertools.product(["function", "step", "clip"], ["ddp", "fsdp1", "fsdp2"]):
            assert_same(train(how, wrapper, accumulation=accumulation), expected)


@in_cpu_job
def test_an_overflow_on_one_shard_skips_everywhere():
    expected, _ = train("own", steps=[1, 2, 3, 5])
    cases = itertools.product(["function", "step", "clip"], [("fsdp1", True), ("fsdp2", False)], [1, 2])
    for how, (wrapper, fused), optimizers in cases:
        found = train(how, wrapper, range(6), (0, 4), scaled=True, fused=fused, optimizers=optimizers)
        assert_same(found, (expected, 512.0))  # halved, doubled after three good steps, halved
    for how in ("step", "clip"):
        assert_same(train(how, "fsdp2", range(6), (0, 4)), (expected, None))


@in_cpu_job
def test_two_clippers_take_separate_norms_and_share_the_scaler():
    expected, _ = train("own, separately", optimizers=2)
    assert_same(train("two clippers", "fsdp2", scaled=True, optimizers=2), (expected, 2048.0))


@in_cpu_job
def test_models_that_take_turns_share_the_scaler():
    results = []
    for scaled in (False, True):
        accelerator, first, (first_optimizer,) = prepare("ddp", scaled=scaled)
        second = accelerator.prepare(mlp())
        turns = [(first, first_optimizer), (second, accelerator.prepare(torch.optim.SGD(second.parameters(), 0.1)))]
        for step, (model, optimizer) in enumerate(turns * 4):
            optimizer.zero_grad()
            accelerator.backward(loss(model, batch(step, dist.get_rank())))
            assert 1 < clip_grad_norm_(accelerator, model.parameters(), LIMIT) < 100
            optimizer.step()
        results.append([weights(first), weights(second)])
    assert_same(*results)


@in_cpu_job
def test_the_user_may_skip_a_step_or_a_clipping_call():
    for how in ("function", "clip"):
        results = []
        for scaled in (False, True):
            accelerator, model, (optimizer,) = prepare("ddp", scaled=scaled)
            clipper, norms = AcceleratorClipper(accelerator, model, optimizer, Norm(LIMIT)), []
            for step, event in enumerate(["spike", "", "overflow", "", "stepped overflow", "no clipping", ""]):
                optimizer.zero_grad()
                accelerator.backward(loss(model, batch(step, dist.get_rank())))
                if "overflow" in event:
                    overflow(model)
                if event != "no clipping":
                    norms.append(
                        clipper.clip().total_norm if how == "clip" else clip_grad_norm_(accelerator, model, LIMIT)
                    )
                if event in ("", "no clipping") or (event == "stepped overflow" and (scaled or how == "clip")):
                    optimizer.step()
            results.append([norms, weights(model)])
        assert_same(*results)
        assert accelerator.scaler.get_scale() == 256


@in_cpu_job
def test_state_goes_through_save_state(tmp_path):
    thresholds = []
    for steps in (range(8), range(5, 8)):
        accelerator, model, (optimizer,) = prepare("ddp")
        clipper = AcceleratorClipper(accelerator, model, optimizer, AutoClip(50))
        if steps.start:
            accelerator.load_state(tmp_path)
        for step in steps:
            optimizer.zero_grad()
            accelerator.backward(loss(model, batch(step, dist.get_rank())))
            thresholds.append(clipper.step().threshold.item())
            if step == 4:
                accelerator.save_state(tmp_path)
                dist.barrier()
    assert thresholds[8:] == thresholds[5:8] and all(map(math.isfinite, thresholds))


@in_cpu_job
def test_engines_that_clip_by_themselves_are_refused():
    accelerator, model, optimizers = prepare("ddp")
    actual = accelerator.state.distributed_type
    for kind, name in [(DistributedType.DEEPSPEED, "DeepSpeed"), (DistributedType.MEGATRON_LM, "Megatron-LM")]:
        accelerator.state.distributed_type = kind
        with pytest.raises(ValueError, match=name):
            clip_grad_norm_(accelerator, model, 1)
        with pytest.raises(ValueError, match=name):
            AcceleratorClipper(accelerator, model, optimizers, Norm(1))
    accelerator.state.distributed_type = actual


def backward(accelerator, model, step=0):
    """Returns the gradients of one process that had every rank's batch."""
    accelerator.backward(loss(model, batch(step, dist.get_rank())))
    twin = mlp()
    loss(twin, everyones_batch(step)).backward()
    return [param.grad for param in twin.parameters()]


@pytest.mark.parametrize("scaled", [False, True])
@in_cpu_job
def test_the_function_takes_any_order(scaled):
    for order in (1, 3, math.inf):
        accelerator, model, _ = prepare("fsdp2", scaled=scaled)
        grads = backward(accelerator, model)
        norm = clip_grad_norm_(accelerator, model, LIMIT, order)
        assert norm.item() == pytest.approx(norm_of(grads, order), rel=1e-5)
        found = [param.grad.full_tensor() for param in model.parameters()]
        assert_same(found, [grad * LIMIT / norm_of(grads, order) for grad in grads])


@in_cpu_job
def test_the_function_returns_zero_and_changes_nothing_in_the_middle_of_accumulation():
    accelerator, model, _ = prepare("ddp", accumulation=2, scaled=True)
    with accelerator.accumulate(model):
        backward(accelerator, model)
        before = [param.grad.clone() for param in model.parameters()]
        assert clip_grad_norm_(accelerator, model, LIMIT) == 0
    torch.testing.assert_close([param.grad for param in model.parameters()], before, rtol=0, atol=0)


@in_cpu_job
def test_an_overflow_beside_the_functions_parameters_skips_everywhere():
    accelerator, model, (optimizer,) = prepare("fsdp2", scaled=True)
    backward(accelerator, model)
    if dist.get_rank() == 1:
        overflow(model[2])
    assert clip_grad_norm_(accelerator, model[0], LIMIT).isfinite()
    optimizer.step()
    assert_same((weights(model), accelerator.scaler.get_scale()), (weights(mlp()), 512.0))


@pytest.mark.parametrize("call", ["clip", "step"])
@in_cpu_job
def test_topology_and_on_nonfinite_are_passed_on(call):
    accelerator, model, optimizers = prepare("ddp")
    rule, stages = Norm(LIMIT), Topology(pipeline=dist.group.WORLD)  # Each replica now counts as a stage.
    clipper = AcceleratorClipper(accelerator, model, optimizers, rule, topology=stages, on_nonfinite="raise")
    assert clipper.rule is rule and isinstance(clipper.clipper, Clipper)
    grads = backward(accelerator, model)
    assert getattr(clipper, call)().total_norm.item() == pytest.approx(norm_of(grads * 2), rel=1e-5)
    overflow(model)
    with pytest.raises(RuntimeError, match="non-finite"):
        getattr(clipper, call)()
    assert clipper.clipper.skipped_steps == 1


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1", "fsdp2"])
@in_cpu_job
def test_a_skipped_step_gives_the_gradients_back_and_holds_the_scheduler(wrapper):
    accelerator, model, (optimizer,) = prepare(wrapper)
    scheduler = accelerator.prepare(torch.optim.lr_scheduler.ExponentialLR(optimizer.optimizer, 0.5))
    clipper = AcceleratorClipper(accelerator, model, optimizer, Norm(LIMIT))
    for overflows in (False, True):
        optimizer.zero_grad()
        backward(accelerator, model)
        if overflows:
            overflow(model)
        clipper.clip()
        grads, rate = [local(param.grad).clone() for param in model.parameters()], scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
        torch.testing.assert_close([local(param.grad) for param in model.parameters()], grads, rtol=0, atol=0)
        assert (scheduler.get_last_lr() == rate) == overflows
