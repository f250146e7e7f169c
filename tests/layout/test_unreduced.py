"""A call refuses gradients that a wrapper has not reduced, and takes all those that it has."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.distributed.algorithms.join import Join
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.nn.parallel import DistributedDataParallel

import distclip
from models import batch, everyones_batch, fsdp1, fsdp2, loss, mesh, mlp
from oracle import norm_of
from ranks import on_ranks

LIMIT = 1e6  # Nothing reaches it, so a call leaves the gradients as they are.


def backward(model):
    loss(model, batch(0, dist.get_rank())).backward()


def evaluate(model):
    with torch.no_grad():
        loss(model, batch(1, 0))


def averaged_norm():
    twin = mlp()
    loss(twin, everyones_batch(0)).backward()
    return pytest.approx(norm_of(param.grad for param in twin.parameters()), rel=1e-5)


def assert_refused(model, words):
    for call in (
        lambda: distclip.clip_grad_norm_(model, LIMIT),
        lambda: distclip.clip_grad_value_(model, LIMIT),
        lambda: distclip.clip_grad_agc_(model, LIMIT),
        distclip.Clipper(model, LIMIT).clip,
    ):
        with pytest.raises(RuntimeError, match=words):
            call()


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}])
@on_ranks(2)
def test_a_last_pass_under_no_sync_is_refused_in_any_step_and_an_evaluation_changes_nothing(options):
    model = DistributedDataParallel(mlp(), **options)
    for reduced_passes in (0, 0, 1):
        model.zero_grad(set_to_none=False)
        for _ in range(reduced_passes):
            backward(model)
        with model.no_sync():
            backward(model)
        assert_refused(model, "ran under DDP's no_sync")
        evaluate(model)
        assert_refused(model, "ran under DDP's no_sync")
        own = pytest.approx(norm_of(param.grad for param in model.parameters()))
        assert distclip.total_grad_norm(model).item() == own
        assert distclip.clip_grad_norm_(model, torch.inf).item() == own
        assert distclip.clip_grad_norm_(model.module, LIMIT).item() == own

        model.zero_grad()
        backward(model)
        for _ in range(2):
            evaluate(model)
            assert distclip.clip_grad_norm_(model, LIMIT).item() == averaged_norm()


@pytest.mark.parametrize("static_graph", [False, True])
@on_ranks(2)
def test_an_evaluation_before_or_after_the_backward_pass_is_no_pass_under_no_sync(static_graph):
    model = DistributedDataParallel(mlp(), static_graph=static_graph)
    for step in range(4):
        model.zero_grad()
        value = loss(model, batch(0, dist.get_rank()))
        if step % 2:
            evaluate(model)
        value.backward()
        evaluate(model)
        with torch.inference_mode():
            norm = distclip.clip_grad_norm_(model, LIMIT).item()
        assert norm == averaged_norm()
    with model.no_sync():
        backward(model)
    assert_refused(model, "ran under DDP's no_sync")


@on_ranks(2)
def test_gradients_from_no_pass_are_clipped_and_the_model_can_still_be_copied_and_freed():
    model = DistributedDataParallel(nn.Linear(4, 1, bias=False))
    model.module.weight.grad = torch.ones(1, 4)
    assert distclip.clip_grad_norm_(model, LIMIT) == 2
    copy.deepcopy(model)
    references = weakref.ref(model), weakref.ref(model.module.weight)
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@on_ranks(2)
def test_ranks_with_uneven_inputs_clip_under_join():
    model = DistributedDataParallel(mlp())
    with Join([model]):
        for _ in range(1 + dist.get_rank()):
            model.zero_grad()
            with model.no_sync():
                backward(model)
            backward(model)
            distclip.clip_grad_norm_(model, LIMIT)
    norm = norm_of(param.grad for param in model.parameters())
    assert distclip.clip_grad_norm_(model, LIMIT).item() == pytest.approx(norm)


@on_ranks(2)
def test_replicate_is_judged_as_ddp_is():
    model = replicate(mlp())
    for _ in range(2):
        model.set_requires_gradient_sync(False)
        backward(model)
        model.set_requires_gradient_sync(True)
        evaluate(model)
        assert_refused(model, "ran under DDP's no_sync")
        model.zero_grad()
        backward(model)
        evaluate(model)
        assert distclip.clip_grad_norm_(model, LIMIT).item() == averaged_norm()


@pytest.mark.parametrize("wrap", [DistributedDataParallel, fsdp2])
@on_ranks(2)
def test_a_pipeline_schedule_reduces_in_its_own_way(wrap):
    alone = mesh(dp=2, pp=1)["pp"]
    model = wrap(mlp())
    inputs = batch(0, dist.get_rank())
    example = mlp()(inputs[:2])
    target = inputs.sum(-1, keepdim=True).expand(-1, example.shape[1])
    # Without these examples the stage makes a trial pass, which upsets DDP's reducer.
    stage = PipelineStage(model, 0, 1, torch.device("cpu"), inputs[:2], example, group=alone.get_group())
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    for _ in range(3):
        model.zero_grad()
        schedule.step(inputs, target=target)
        assert distclip.clip_grad_norm_(model, LIMIT, topology=distclip.Topology(alone)).item() == averaged_norm()


@pytest.mark.parametrize("strategy", ["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD"])
@on_ranks(2)
def test_fsdp1_refuses_a_last_pass_under_no_sync(strategy):
    for use_orig_params in (False, True):
        model = fsdp1(mlp(), strategy, use_orig_params=use_orig_params)
        for _ in range(2):
            with model.no_sync():
                backward(model)
            assert_refused(model, "no_sync")
            evaluate(model)
            assert_refused(model, "no_sync")
            backward(model)
            model.zero_grad()
            backward(model)
            evaluate(model)
            assert distclip.clip_grad_norm_(model, LIMIT).item() == averaged_norm()


@pytest.mark.parametrize("switch", ["set_requires_gradient_sync", "set_is_last_backward"])
@on_ranks(2)
def test_fsdp2_refuses_until_a_last_pass_has_waited_for_the_reduction(switch):
    model = fsdp2(mlp())
    for _ in range(2):
        getattr(model, switch)(False)
        backward(model)
        assert_refused(model, switch)
        getattr(model, switch)(True)
        evaluate(model)
        assert_refused(model, switch)
        backward(model)
        model.zero_grad()
        backward(model)
        getattr(model, switch)(False)  # for the next step's first microbatch
        assert distclip.clip_grad_norm_(model, LIMIT).item() == averaged_norm()


@on_ranks(2)
def test_ddp_is_found_anywhere_in_the_model_that_bare_parameters_lie_within():
    inner = DistributedDataParallel(mlp())
    outer = nn.ModuleDict({"own": nn.Linear(1, 1), "inner": inner})
    ignored = [name for name, _ in inner.named_parameters("inner")]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(outer, ignored)
    for model in (inner, outer, DistributedDataParallel(outer)):
        clipper = distclip.Clipper([], LIMIT)
        clipper._set_parameters([model], [*inner.parameters()])
        with inner.no_sync(), pytest.raises(RuntimeError, match="inside DDP's no_sync"):
            clipper.clip()
