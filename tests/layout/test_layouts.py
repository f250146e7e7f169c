"""The guarantees for sharded gradients, on layouts placed by hand."""

import gc
import itertools
import math
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import distclip
import random_layouts
from distclip import Split, Topology
from layouts import LAYOUTS, mesh
from messages import collectives
from oracle import OPERATIONS, ORDERS, Model, agc, whole
from ranks import device, run


def _every_operation(name):
    for operation in OPERATIONS:
        LAYOUTS[name]().check(operation)


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_operation_matches_the_oracle(name, backend):
    run(4, _every_operation, name, backend=backend)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "seeds"),
    [
        *[(1, range(4)), (2, range(12)), (4, range(4))],
        *[
            pytest.param(*case, marks=pytest.mark.long)
            for case in [(3, range(6)), (4, range(4, 30)), (6, [1478]), (8, [1780])]
        ],
    ],
)
def test_random_layouts_match_the_oracle(world, seeds, backend):
    assert run(world, random_layouts.check_seeds, seeds, backend=backend) == [len(seeds)] * world


def _extreme_norms():
    cases = [(torch.float32, 1e-15), (torch.float32, 1e15), (torch.bfloat16, 1e-15), (torch.bfloat16, 1e15)]
    for (dtype, scale), operation in itertools.product([*cases, (torch.float16, 4000)], [*ORDERS, "unit-agc"]):
        model = Model()
        model.hold(model.weight(300, 1001, dtype=dtype, scale=scale), mesh(dp=2), [Shard(0)])
        model.hold(model.weight(7, dtype=dtype, scale=scale), mesh(dp=2), [Shard(0)])
        model.check(operation)


def test_norms_are_precise_from_tiny_to_huge_in_every_dtype(backend):
    run(2, _extreme_norms, backend=backend)


def _halves():
    model = LAYOUTS["fsdp_over_tensor_parallelism"]()
    model.hold(model.weight(4, 3), mesh(dp=4), [Replicate()], grad_placements=[Partial()])
    norm = distclip.get_total_norm(param.grad for param in model.params * 2)
    model.assert_norm(norm)
    assert model.params[-1].grad.placements == (Partial(),)
    assert collectives(lambda: distclip.clip_grads_with_norm_(model.params * 2, 0.5, norm)) == []
    model.params[-1].grad = model.params[-1].grad.redistribute(placements=[Replicate()])
    model.assert_gradients(lambda weight: weight.grad.double() * 0.5 / model.norm())


def test_measuring_and_scaling_work_as_two_calls(backend):
    run(4, _halves, backend=backend)


def _changes_between_calls():
    model = Model()
    first, second = (model.hold(model.weight(4, 3), mesh(dp=2), [Shard(dim)]) for dim in (0, 1))
    clipper, grad = distclip.Clipper(model.params, distclip.Norm(None)), second.grad
    second.requires_grad_(False).grad = None
    kept = clipper.clip().total_norm
    second.requires_grad_(True).grad = grad
    model.assert_norm(clipper.clip().total_norm)
    assert kept.item() == pytest.approx(model.weights[0].grad.norm().item())
    distclip.clip_grad_agc_(model.params, 0.1, unitwise=True)
    alive = weakref.ref(first)
    del model, first, second, clipper
    gc.collect()
    assert alive() is None


def test_nothing_goes_stale_and_no_model_is_kept_alive(backend):
    run(2, _changes_between_calls, backend=backend)


def _exclude_and_complex():
    model = Model()
    kept, _ = (model.hold(model.weight(4, 3), mesh(dp=2), [Shard(1)]) for _ in range(2))
    distclip.clip_grad_agc_(model.params, 0.01, unitwise=True, exclude=kept)
    model.assert_gradients(lambda w: w.grad.double() if w is model.weights[0] else agc(w.value, w.grad, 0.01, True))

    grad = torch.randn(4, 3, dtype=torch.complex64, device=device())
    param = nn.Parameter(torch.ones_like(grad[:2]))
    param.grad = grad.chunk(2)[dist.get_rank()].clone()
    topology = Topology(splits=[Split(param, mesh(dp=2), 0)])
    torch.testing.assert_close(distclip.clip_grad_norm_(param, 1, 1, topology=topology), grad.abs().sum())
    torch.testing.assert_close(param.grad, grad.chunk(2)[dist.get_rank()] / grad.abs().sum())
    with pytest.raises(RuntimeError, match="Complex"):
        distclip.clip_grad_value_(param, 1, topology=topology)


def test_sharded_exclude_and_complex_gradients(backend):
    run(2, _exclude_and_complex, backend=backend)


class Scattered(Shard):
    """A placement that distclip cannot know."""


def _bad_input():
    grid, model = mesh(dp=2, tp=2), Model()
    sharded, plain = model.hold(model.weight(4, 4), grid["dp"], [Shard(0)]), model.hold(model.weight(4))
    moving = model.hold(model.weight(3), grid["dp"], [Replicate()], grad_placements=[Partial()])
    halves = [dist.new_group(members) for members in ([0, 1], [2, 3])]
    stranger, before = nn.Parameter(torch.ones(2)), model.snapshot()
    odd = nn.Parameter(DTensor.from_local(torch.ones(2, device=device()), grid["dp"], [Partial()]))
    unknown = nn.Parameter(DTensor.from_local(torch.ones(2, device=device()), grid["dp"], [Shard(0)]))
    unknown._spec.placements = (Scattered(0),)

    def clip(extra=(), order=2, **topology):
        distclip.clip_grad_norm_([*model.params, *extra], 0.1, order, topology=Topology(**topology))

    mistakes = [
        ("is not in the pipeline group", lambda: clip(pipeline=halves[dist.get_rank() < 2])),
        ("is not in the group of a Split", lambda: clip(splits=[Split(plain, halves[dist.get_rank() < 2], 0)])),
        ("mesh of 2 dimensions", lambda: clip(pipeline=grid)),
        ("out of range", lambda: clip(splits=[Split(plain, grid["tp"], 1)])),
        ("split twice", lambda: clip(splits=[Split(plain, grid["tp"], 0), Split(plain, grid["tp"].get_group())])),
        ("split twice", lambda: clip(splits=[Split(sharded, grid["dp"], 1)])),
        ("split twice", lambda: clip(splits=[Split(sharded, dist.group.WORLD)])),
        ("split twice", lambda: clip(pipeline=grid["dp"])),
        ("split twice", lambda: clip(pipeline=grid["tp"], splits=[Split([], grid["tp"])])),
        ("not among the parameters", lambda: clip(splits=[Split(stranger, grid["tp"])])),
        ("not among the parameters", lambda: clip(duplicates=[stranger])),
        ("not among the parameters", lambda: distclip.clip_grad_agc_(model.params, 0.1, exclude=[stranger])),
        ("placement Partial", lambda: clip([odd])),
        ("placement Scattered", lambda: clip([unknown])),
        ("norm_type above 0", lambda: clip(order=0)),
        ("norm_type above 0", lambda: clip(order=-math.inf)),
        ("norm_type above 0", lambda: distclip.get_total_norm(moving.grad, math.nan)),
        ("0 or more", lambda: distclip.clip_grad_value_(model.params, -1)),
    ]
    for message, mistake in mistakes:

        def refused():
            with pytest.raises(ValueError, match=message):
                mistake()

        assert collectives(refused) == []
        model.assert_unchanged(before)
    torch.testing.assert_close(whole(moving.grad).cpu(), model.weights[2].grad)


def test_bad_input_is_refused_before_any_change_or_collective(backend):
    run(4, _bad_input, backend=backend)
