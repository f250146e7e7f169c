"""accelerate on 2 ranks."""

import itertools
import math
import sys
import types
import warnings

import accelerate
import cases
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from torch.amp import GradScaler

from distclip import AutoClip, Clipper, Norm, Split, Topology
from distclip.integrations.accelerate import AcceleratorClipper, clip_grad_norm_
from models import WRAPPERS, batch, everyones_batch, loss, mlp, overflow, weights
from oracle import local, norm_of
from own_rules import Damp
from ranks import in_cpu_job

pytestmark = [pytest.mark.slow, pytest.mark.preload("distclip.integrations.accelerate")]
LIMIT = 0.3


def prepare(wrapper, accumulation=1, scaled=False, fused=False, optimizers=1):
    plugin = None
    if wrapper.startswith("plugin"):
        settings = {"fsdp_version": 2} if wrapper == "plugin2" else {"use_orig_params": True}
        plugin = FullyShardedDataParallelPlugin(**settings)
    accelerator = Accelerator(gradient_accumulation_steps=accumulation, fsdp_plugin=plugin)
    assert accelerator.num_processes == dist.get_world_size() == 2
    if scaled:  # accelerate makes a scaler only for GPUs.
        accelerator.scaler = GradScaler("cpu", init_scale=1024, growth_interval=3)
    if wrapper.startswith("plugin"):
        model = mlp()
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.05, 0.9, fused=fused))
        assert isinstance(model, WRAPPERS[wrapper.replace("plugin", "fsdp")][1])
        assert sum(local(param).numel() for param in model.parameters()) < 100  # of 146
        return accelerator, model, [optimizer]
    wrap, kind = WRAPPERS[wrapper]
    # Its FSDP plugin becomes DDP on CPU. So shard here, and have it register the model without wrapping it again.
    model = accelerator.prepare(mlp()) if wrapper == "ddp" else accelerator.prepare_model(wrap(mlp()), False, True)
    assert isinstance(model, kind)
    params = list(model.parameters())
    shares = [params] * optimizers if optimizers < 2 else [params[:2], params[2:]]
    build = [torch.optim.SGD(share, 0.05, momentum=0.9, fused=fused) for share in shares]
    return accelerator, model, [accelerator.prepare(optimizer) for optimizer in build]


def train(how, wrapper="ddp", steps=range(4), overflows=(), **options):
    accelerator, model, optimizers = prepare(wrapper, **options)
    if how.startswith("own") and accelerator.scaler is not None:  # It unscales only if it has made the scaler.
        accelerator.native_amp, accelerator.state._mixed_precision = True, "fp16"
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
            if step in overflows and accelerator.sync_gradients and (dist.get_rank() == 1 or wrapper == "ddp"):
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
            if how in ("step", "clip") and accelerator.sync_gradients:
                assert accelerator.optimizer_step_was_skipped == (step in overflows)
            for optimizer in optimizers:
                optimizer.zero_grad()
    accelerator.state._mixed_precision = "no"
    return weights(model), accelerator.scaler and accelerator.scaler.get_scale()


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@in_cpu_job
def test_the_result_matches_the_frameworks_own_clipping():
    for accumulation, scaled in [(1, False), (3, False), (2, True)]:
        expected = train("own", accumulation=accumulation, scaled=scaled)
        wrappers = ["ddp", "fsdp1", "fsdp2"] * 2
        for how, wrapper in zip(["function", "step", "clip"], wrappers[accumulation:], strict=False):
            assert_same(train(how, wrapper, accumulation=accumulation, scaled=scaled), expected)


@pytest.mark.parametrize("plugin", ["plugin1", pytest.param("plugin2", marks=cases.needs_fsdp2_plugin)])
@in_cpu_job
def test_the_fsdp_plugins_end_with_the_weights_of_ddp(plugin):
    expected, _ = train("own", steps=[0, 2, 3], accumulation=2)
    accelerate.state.AcceleratorState._reset_state()
    cases.let_accelerate_shard_on_cpu()
    for how in ("function", "step"):
        assert_same(train(how, plugin, [0, 2, 3], accumulation=2), (expected, None))
        assert_same(train(how, plugin, range(4), (1,), accumulation=2, scaled=True), (expected, 512.0))


@in_cpu_job
def test_an_overflow_on_one_shard_skips_everywhere():
    expected, _ = train("own", steps=[1, 2, 3, 5])
    choices = itertools.product(["function", "step", "clip"], [("fsdp1", True), ("fsdp2", False)], [1, 2])
    for how, (wrapper, fused), optimizers in choices:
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


@pytest.mark.parametrize(
    ("wrapper", "call", "scaled", "fused"),
    [("ddp", "clip", False, False), ("ddp", "clip", True, True), ("fsdp2", "step", True, False)],
)
@in_cpu_job
def test_combined_rules_skip_a_spike_after_resuming(wrapper, call, scaled, fused, tmp_path):
    expected, norms = cases.expected_run(map(everyones_batch, range(cases.STEPS)))
    accelerator, model, _ = prepare(wrapper, scaled=scaled, optimizers=0)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, fused=fused)
    optimizer, scheduler = accelerator.prepare(optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.0))
    net, saved = getattr(model, "module", model), None
    if scaled:
        accelerator.scaler.set_growth_interval(100)
    for steps in (range(cases.SAVED), range(cases.SAVED, cases.STEPS)):
        accelerator._custom_objects.clear()  # as in a new process
        clipper = AcceleratorClipper(accelerator, model.parameters(), optimizer, cases.combined(net))
        if steps.start and wrapper == "ddp":
            accelerator.load_state(tmp_path)
        elif steps.start:  # Without its plugin, accelerate cannot save a sharded model.
            clipper.load_state_dict(saved)
        for step in steps:
            optimizer.zero_grad()
            accelerator.backward(cases.boost(step) * loss(model, batch(step, dist.get_rank())))
            report, count = getattr(clipper, call)().as_dict(), scheduler.scheduler.last_epoch
            if call == "clip":
                optimizer.step()
            scheduler.step()
            is_held = scheduler.scheduler.last_epoch == count
            assert is_held == accelerator.optimizer_step_was_skipped == report["skipped"] == (step == cases.SPIKE)
            assert report["head/total_norm"] == pytest.approx(cases.total(norms[step], cases.HEAD), rel=1e-4)
        saved = clipper.state_dict()
        if wrapper == "ddp":
            dist.barrier()
            accelerator.save_state(tmp_path)
            dist.barrier()
    assert_same(weights(model), expected)
    assert not scaled or accelerator.scaler.get_scale() == 1024


@in_cpu_job
def test_state_that_differs_between_ranks_is_refused():
    accelerator, model, optimizers = prepare("ddp")
    for topology in cases.scattered_topologies():
        with pytest.raises(ValueError, match="saves only one rank's"):
            AcceleratorClipper(accelerator, model, optimizers, Damp(), topology=topology)
    assert not accelerator._custom_objects


@in_cpu_job
def test_optimizers_that_step_in_the_backward_pass_are_refused():
    accelerator, model = Accelerator(), mlp()
    optimizer = accelerator.prepare(torch.optim.SGD(model.parameters(), 0.1))
    clipper = AcceleratorClipper(accelerator, model, optimizer, Norm(1))
    assert clip_grad_norm_(accelerator, model, 1) == 0  # Having no gradients is no sign by itself.
    cases.step_in_hooks(model)
    accelerator.backward(loss(model, batch(0, 0)))
    for call in (clipper.clip, lambda: clip_grad_norm_(accelerator, model.parameters(), 1)):
        with pytest.raises(ValueError, match="a hook on each parameter steps during the backward pass"):
            call()
    model = mlp()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of torch.jit, which that module uses
        from torch.distributed.optim import _apply_optimizer_in_backward
    _apply_optimizer_in_backward(torch.optim.SGD, model[0].parameters(), {"lr": 0.1})
    with pytest.raises(ValueError, match="_apply_optimizer_in_backward"):
        AcceleratorClipper(accelerator, model, optimizer, Norm(1))
    model = mlp()
    optimizer = accelerator.prepare(cases.Lomo(model.parameters(), 0.1))
    with pytest.raises(ValueError, match="LOMO"):
        AcceleratorClipper(accelerator, model, optimizer, Norm(1))
    with pytest.raises(ValueError, match="LOMO"):
        clip_grad_norm_(accelerator, model, 1)


@in_cpu_job
def test_tensor_parallelism_that_shows_no_cuts_is_refused():
    accelerator, model, optimizers = prepare("ddp")
    model.module._tp_size, sys.modules["transformers"] = 2, types.SimpleNamespace(__version__="5.5.4")
    with pytest.raises(ValueError, match="tensor parallelism"):
        clip_grad_norm_(accelerator, model, 1)
    with pytest.raises(ValueError, match="tensor parallelism"):
        AcceleratorClipper(accelerator, model, optimizers, Norm(1))
    declared = Topology(splits=[Split(model.module[0], dist.group.WORLD, 0)])
    AcceleratorClipper(accelerator, model, optimizers, Norm(1), topology=declared)


@in_cpu_job
def test_a_release_outside_the_range_is_refused():
    accelerator, model, optimizers = prepare("ddp")
    for accelerate.__version__ in ("0.34.2", "2.0.0.dev0"):
        with pytest.raises(RuntimeError, match=r"accelerate>=1\.0,<2"):
            AcceleratorClipper(accelerator, model, optimizers, Norm(1))
        with pytest.raises(RuntimeError, match=r"accelerate>=1\.0,<2"):
            clip_grad_norm_(accelerator, model, 1)
    accelerate.__version__ = "1.99.0"
    assert clip_grad_norm_(accelerator, model, 1) == 0


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
@in_cpu_job
def test_the_history_has_names_and_each_ranks_norm_from_bare_parameters(wrapper):
    accelerator, model, optimizers = prepare(wrapper, scaled=True)
    assert AcceleratorClipper(accelerator, model, optimizers, Norm(LIMIT)).history is None
    clipper = AcceleratorClipper(accelerator, model.parameters(), optimizers, Norm(LIMIT), history=4, by_rank=True)
    grads = backward(accelerator, model)
    clipper.step()
    expected = {name: norm_of([grad]) for (name, _), grad in zip(mlp().named_parameters(), grads, strict=True)}
    assert clipper.history.norms(0) == pytest.approx(expected, rel=1e-5)
    assert clipper.history.by_rank(0) == pytest.approx(cases.own_norms(mlp(), everyones_batch(0)), rel=1e-5)
    assert clipper.clipper.metrics()["steps"] == 1


@in_cpu_job
def test_a_checkpoint_from_before_the_clipper_or_with_another_rule_loads_with_a_warning(tmp_path):
    accelerator, model, (optimizer,) = prepare("ddp")
    before, after = (torch.optim.lr_scheduler.StepLR(torch.optim.SGD(mlp().parameters(), 1), size) for size in (3, 4))
    accelerator.register_for_checkpointing(before, after)
    accelerator.save_state(tmp_path / "without")
    accelerator._custom_objects.remove(after)  # as in a new process
    clipper = AcceleratorClipper(accelerator, model, optimizer, "SkipSpikes(above=1e-9)")
    accelerator.register_for_checkpointing(after)
    before.step_size = after.step_size = 0
    dist.barrier()
    with pytest.warns(UserWarning, match="holds no distclip state"):
        accelerator.load_state(tmp_path / "without")
    assert (before.step_size, after.step_size) == (3, 4)

    accelerator.backward(loss(model, batch(0, 0)))
    assert clipper.step().skipped
    accelerator.save_state(tmp_path / "with")
    dist.barrier()
    accelerator._custom_objects[:] = [before]
    resumed = AcceleratorClipper(accelerator, model, optimizer, "ZClip")
    accelerator.register_for_checkpointing(after)
    with pytest.warns(UserWarning, match="saved with SkipSpikes"):
        accelerator.load_state(tmp_path / "with")
    assert resumed.clipper.skipped_steps == 1
    accelerator.register_for_checkpointing(before)  # What is missing now is not the clipper's.
    with pytest.raises(RuntimeError, match="Number of custom checkpoints"):
        accelerator.load_state(tmp_path / "with")
