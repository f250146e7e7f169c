"""An audit passes sound layouts, and fails those in which a planted mistake changes the norm."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import distclip
import random_layouts
from distclip import Topology
from layouts import LAYOUTS
from models import WRAPPERS, batch, everyones_batch, fsdp1, fsdp2, loss, mesh, mlp, wrapped
from oracle import norm_of
from ranks import device, gathered, on_ranks, run


def assert_sound(parameters, norm, **options):
    result = distclip.audit(parameters, **options)
    assert result.ok and result.findings == [], result
    assert (result.true_norm, result.norm) == pytest.approx((norm, norm), rel=1e-5), result


@on_ranks(4)
def test_the_named_layouts_pass_and_stay_as_they_were(backend):
    for build in LAYOUTS.values():
        model = build()
        before = model.snapshot()
        assert_sound(model.params, model.norm(), topology=model.topology())
        model.assert_unchanged(before)


def backpropagated(model, inputs):
    loss(model, inputs).backward()
    return model


def norm_in_one_process(inputs):
    return norm_of(param.grad for param in backpropagated(mlp().to(device()), inputs).parameters())


@pytest.mark.slow
@on_ranks(4)
def test_real_wrappers_pass(backend):
    norm, mine = norm_in_one_process(everyones_batch(0)), batch(0, dist.get_rank())
    for name in WRAPPERS:
        assert_sound(backpropagated(wrapped(name), mine), norm)
    for strategy in ("HYBRID_SHARD", "NO_SHARD"):
        for orig in (False, True):
            assert_sound(backpropagated(fsdp1(mlp(), strategy, nested=orig, use_orig_params=orig), mine), norm)

    grid = mesh(dp=2, tp=2)
    for wrap in (
        lambda model: fsdp2(model, grid["dp"]),
        lambda model: DistributedDataParallel(model, device_mesh=grid["dp"]),
    ):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3)).to(device())
        norm = norm_of(param.grad for param in backpropagated(model, batch(0, 0)).parameters())
        model.zero_grad()
        parallelize_module(model, grid["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        assert_sound(backpropagated(wrap(model), batch(0, 0)), norm)


def mistakes(model):
    """The topology without each of its parts, and with a duplicate too many. All ranks list the same ones."""
    pipeline, splits, duplicates = model.pipeline, model.splits, model.duplicates
    yield None
    yield Topology(None, splits, duplicates)
    yield Topology(pipeline, splits)
    yield Topology(pipeline, splits, [param for param, _ in model.weights[0].held])
    for place in range(max(gathered(len(splits)))):
        yield Topology(pipeline, [split for split in splits if split not in splits[::-1][place:][:1]], duplicates)


def check_seeds(seeds):
    """Return how many mistakes were planted that change the norm."""
    planted = 0
    for seed in seeds:
        model = random_layouts.draw(seed)
        if not model.norm():
            continue
        assert_sound(model.params, model.norm(), topology=model.topology())
        for topology in mistakes(model):
            result = distclip.audit(model.params, topology=topology)
            assert result.true_norm == pytest.approx(model.norm(), rel=1e-5), (seed, topology, str(result))
            if not math.isnan(result.norm):
                norm = distclip.total_grad_norm(model.params, topology=topology, precise=True)
                assert result.norm == pytest.approx(norm.item(), rel=1e-5), (seed, topology)
            if any(gathered(result.norm != pytest.approx(model.norm(), rel=1e-5))):
                assert not result.ok, (seed, topology, str(result))
                planted += 1
    return planted


@pytest.mark.slow
def test_random_layouts_pass_and_their_planted_mistakes_do_not(backend):
    assert min(run(4, check_seeds, range(6), backend=backend)) >= 5
