"""Calls send few messages, and no rank waits alone."""

import itertools
import math
import os
import time
from datetime import timedelta

import pytest
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import distclip
from layouts import LAYOUTS, mesh
from messages import collectives
from models import batch, loss, wrapped
from oracle import OPERATIONS, Model, local
from ranks import gathered, run


def _count_messages():
    for name, build in LAYOUTS.items():
        model = build()
        params, options = model.params, {"topology": model.topology()}
        norm = ["c10d::allreduce_"] * build.norm_messages
        for order in (2, math.inf):
            assert collectives(lambda: distclip.clip_grad_norm_(params, 1, order, **options)) == norm, name
        assert collectives(lambda: distclip.clip_grad_value_(params, 1, **options)) == [], name
        for call in (
            lambda: distclip.clip_grad_agc_(params, 0.1, **options),
            lambda: distclip.clip_grad_agc_(params, 0.1, unitwise=True, **options),
            lambda: distclip.named_grad_norms(nn.ParameterList(params), **options),
        ):
            assert collectives(call) == ["c10d::allreduce_"] * build.agc_messages, name
        for rule in (distclip.ZClip(), distclip.Value(0.1), distclip.AGC(0.1)):
            clipper = distclip.Clipper(params, rule, **options)
            assert collectives(clipper.describe) == [], name
            # A stage or an expert rank learns in one more message whether another's tensors were clipped.
            count = build.norm_messages + (isinstance(rule, distclip.AGC) and ("pipeline" in name or "experts" in name))
            assert len(collectives(clipper.clip)) == clipper.describe().count("all-reduce over") == count, name


def test_calls_take_few_messages(backend):
    run(4, _count_messages, backend=backend)


def _unitwise_rule():
    model = wrapped("fsdp2")
    for culprit in (None, 0, 1):
        model.zero_grad()
        (loss(model, batch(0, 0)) * 1e-9).backward()
        if culprit == dist.get_rank():
            local(model[0].weight.grad).detach()[0] = 100
        clipper, reports = distclip.Clipper(model, distclip.AGC(0.1, unitwise=True)), []
        assert collectives(lambda: reports.append(clipper.clip())) == ["c10d::allreduce_"]
        assert reports[0].clipped == (culprit is not None)


def test_one_message_tells_all_ranks_of_fsdp2_that_one_has_clipped_a_row(backend):
    run(2, _unitwise_rule, backend=backend)


def _flattened_group():
    grid = mesh(replica=2, x=2, y=2)
    for messages in (2, 1):
        model = Model()
        model.hold(model.weight(5, 4), grid, [Replicate(), Shard(0), Shard(1)])
        model.hold(model.weight(5), grid["y"], [Shard(0)])
        assert len(collectives(lambda: distclip.total_grad_norm(model.params))) == messages
        model.check("unit-agc")
        grid["x", "y"]._flatten()


def test_a_flattened_mesh_carries_the_one_message():
    run(8, _flattened_group)


def _nonfinite(name):
    build = LAYOUTS[name]
    model = build()
    sound, options = model.snapshot(), {"topology": model.topology()}
    sizes = gathered([grad.numel() for grad in sound])
    for culprit, poison, order in itertools.product(range(4), (math.nan, -math.inf), (2.0, math.inf)):
        for victim, size in enumerate(sizes[culprit]):
            for param, grad in zip(model.params, sound, strict=True):
                local(param.grad).detach().copy_(grad)
            if dist.get_rank() == culprit:
                local(model.params[victim].grad).detach().view(-1)[-1:] = poison
            reached = size and any({culprit, dist.get_rank()} <= {*joined} for joined in build.joined)
            before = model.snapshot()
            report = distclip.Clipper(model.params, distclip.Norm(1e9, order), **options).clip()
            if reached:
                assert report.total_norm.isnan() if math.isnan(poison) else report.total_norm == math.inf
                with pytest.raises(RuntimeError, match="non-finite"):
                    distclip.clip_grad_norm_(model.params, 0.1, order, error_if_nonfinite=True, **options)
            else:
                assert report.finite
                distclip.clip_grad_norm_(model.params, 1e9, order, error_if_nonfinite=True, **options)
            model.assert_unchanged(before)


@pytest.mark.long
@pytest.mark.parametrize("name", LAYOUTS)
def test_nan_or_inf_in_any_tensor_of_any_rank_reaches_all_joined_ranks(name, backend):
    run(4, _nonfinite, name, backend=backend)


def _no_gradients_on_one_rank():
    for culprit, operation in itertools.product(range(4), OPERATIONS):
        model = Model()
        for shape, dim in [((9, 5), 0), ((1, 7), 0), ((2,), 0), ((3, 6), 1)]:
            model.hold(model.weight(*shape), mesh(dp=4), [Shard(dim)])
        for weight in model.weights:
            ((param, numbers),) = weight.held
            weight.grad.view(-1)[gathered(numbers)[culprit].flatten()] = 0
            if dist.get_rank() == culprit:
                param.grad = None
        model.check(operation)


@pytest.mark.long
def test_any_rank_may_have_no_gradients(backend):
    run(4, _no_gradients_on_one_rank, backend=backend)


def _drifted_replicas():
    for name, build in LAYOUTS.items():
        model = build()
        for param in model.params:
            local(param.grad).detach().mul_(1 + dist.get_rank() / 7)
        norms = gathered(distclip.total_grad_norm(model.params, topology=model.topology()).item())
        assert all(len({norms[rank] for rank in joined}) == 1 for joined in build.joined), name


def test_ranks_get_the_same_bits_even_where_replicas_have_drifted(backend):
    run(4, _drifted_replicas, backend=backend)


def _peer_dies(culprit):
    model = LAYOUTS["fsdp_with_empty_shards_and_plain_tensors"]()
    before = model.snapshot()
    dist.barrier()
    # Ranks that wait for a survivor learn of it by the timeout. Joining needed a longer one.
    (getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout)(timedelta(seconds=1))
    if dist.get_rank() == culprit:
        time.sleep(0.3)
        os._exit(1)
    with pytest.raises(RuntimeError):
        distclip.clip_grad_norm_(model.params, 0.1)
    model.assert_unchanged(before)
    return "raised"


@pytest.mark.slow
@pytest.mark.parametrize("culprit", range(4))
def test_when_a_peer_dies_the_others_raise_with_gradients_untouched(culprit):
    results = run(4, _peer_dies, culprit, dying=[culprit], group_seconds=5, seconds=60)
    assert results.count("raised") == 3


def _two_models():
    grid = mesh(job=2, x=2)
    job = grid["job"].get_local_rank()
    model = Model(seed=job)
    model.hold(model.weight(5, 3), grid["x"], [Shard(0)])
    model.hold(model.weight(4), grid, [Replicate(), Shard(0)])
    for _ in range(1 + 2 * job):  # The halves do not even call equally often.
        assert distclip.total_grad_norm(model.params).item() == pytest.approx(model.norm(), rel=1e-6)


def test_two_models_on_two_halves_do_not_mix(backend):
    run(4, _two_models, backend=backend)
