"""A call's work grows in step with what it was given. Work is counted in Python's lines and calls, never timed."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import distclip
from calls import holder
from distclip import AGC, Clipper, Split, Topology
from models import fsdp1, mesh
from ranks import on_ranks


def work(call, warm=True):
    count = 0

    def tick(*_):
        nonlocal count
        count += 1
        return tick

    if warm:
        call()
    sys.settrace(tick)
    sys.setprofile(tick)
    try:
        call()
    finally:
        sys.settrace(None)
        sys.setprofile(None)
    return count


def assert_linear(build, **options):
    """For linear work, the second of two equal rises in size costs what the first did."""
    small, middle, large = (work(build(size), **options) for size in (10, 30, 50))
    assert 0 < large - middle < 1.1 * (middle - small), (small, middle, large)


def stack(size, wrap=lambda layer: layer):
    return nn.Sequential(*(wrap(nn.Linear(2, 2)) for _ in range(size)))


def trained(model):
    model(torch.ones(1, 2)).sum().backward()
    return model


def excluding(model, layers):
    return lambda: (
        distclip.clip_grad_agc_(model, 0.1, exclude=list(layers)),
        Clipper(model, AGC(0.1, unitwise=True, exclude=list(layers))).clip(),
    )


def test_exclude_lists_cost_linear_work():
    assert_linear(lambda size: excluding(model := trained(stack(size)), model[1:]))
    assert_linear(lambda size: excluding(model := trained(stack(size)), list(model.parameters())[1:]))


@on_ranks(2)
def test_a_clipper_within_a_ddp_model_does_not_walk_it_in_search_of_wrappers():
    def extra_work(size, part):
        model = trained(DistributedDataParallel(stack(size)))
        within = Clipper([], 1.0)
        within._set_parameters([model], part(model))
        return work(within.clip) - work(Clipper(part(model), 1.0).clip)

    for part in (lambda model: [model], lambda model: [*model.parameters()]):
        assert extra_work(50, part) - extra_work(10, part) < 40  # A walk takes several lines for each module.


@pytest.mark.long
@on_ranks(2)
def test_sharded_calls_cost_linear_work_and_none_for_other_models():
    def shard(layer):
        return fully_shard(layer, mesh=mesh(dp=2))

    def with_splits(model):
        def call():
            splits = [Split(layer.parameters(), dist.group.WORLD) for layer in model]
            distclip.total_grad_norm(model, topology=Topology(splits=splits, duplicates=list(model[1:])))

        return call

    own, plain = trained(stack(2, shard)), [holder(torch.ones(2)) for _ in range(3)]
    calls = [lambda: distclip.clip_grad_norm_(own, 1), lambda: distclip.clip_grad_norm_(plain, 1), excluding(own, own)]
    Clipper(plain, 1.0)  # From the first one on, every call tells the loop's listeners.
    alone, others = [work(call) for call in calls], []

    def sharded(size):
        others.append(model := stack(size, shard))
        return lambda: distclip.clip_grad_agc_(model, 1, exclude=list(model))

    assert_linear(sharded)
    beside_others = [work(call) for call in calls]
    assert all(now <= 1.05 * before for now, before in zip(beside_others, alone, strict=True)), (beside_others, alone)
    assert_linear(lambda size: with_splits(trained(stack(size))))
    # A Split is made once, so even its first time must not search the other models.
    fresh = work(lambda: Split(nn.Parameter(torch.ones(1)), dist.group.WORLD), warm=False)
    assert fresh < sum(map(len, others)) * 10
    for orig in (False, True):
        assert_linear(
            lambda size: excluding(model := trained(fsdp1(stack(size), nested=False, use_orig_params=orig)), model[1:])
        )
