"""The guarantees for sharded gradients, on layouts placed by hand."""

import gc
import itertools
import math
import os
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.profiler import ProfilerActivity, profile

import distclip
import random_layouts
from distclip import Split, Topology
from layouts import LAYOUTS, mesh
from oracle import OPERATIONS, ORDERS, Model, agc, local, whole
from ranks import device, gathered, run


def collectives(call):
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        call()
    return [event.name for event in trace.events() if event.name.startswith("c10d::")]


def _every_operation(name):
    for operation in OPERATIONS:
        LAYOUTS[name]().check(operation)


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_operation_matches_the_oracle(name, backend):
    run(4, _every_operation, name, backend=backend)


@pytest.mark.parametrize(
    ("world", "seeds"), [(1, range(4)), (2, range(12)), (3, range(6)), (4, range(30)), (6, [1478]), (8, [1780])]
)
def test_random_layouts_match_the_oracle(world, seeds, backend):
    assert run(world, random_layouts.check_seeds, seeds, backend=backend) == [len(seeds)] * world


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
            count = build.norm_messages + build.agc_messages * isinstance(rule, distclip.AGC)
            assert len(collectives(clipper.clip)) == clipper.describe().count("all-reduce over") == count, name


def test_calls_take_few_messages(backend):
    run(4, _count_messages, backend=backend)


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
    for culprit, poison, order in itertools.product(range(4), (math.nan, -math.inf), (2.0, math.inf)):
        for victim in range(gathered(len(build().params))[culprit]):
            model = build()
            grad = local(model.params[victim].grad).detach() if dist.get_rank() == culprit else torch.zeros(0)
            grad.view(-1)[-1:] = poison
            reached = gathered(grad.numel())[culprit] and any({culprit, dist.get_rank()} <= {*j} for j in build.joined)
            before, options = model.snapshot(), {"topology": model.topology()}
            report = distclip.Clipper(model.params, distclip.Norm(1e9, order), **options).clip()
            if reached:
                assert report.total_norm.isnan() if math.isnan(poison) else report.total_norm == math.inf
                with pytest.raises(RuntimeError, match="non-finite"):
                    distclip.clip_grad_norm_(model.params, 0.1, order, error_if_nonfinite=True, **options)
            else:
                assert report.finite
                distclip.clip_grad_norm_(model.params, 1e9, order, error_if_nonfinite=True, **options)
            model.assert_unchanged(before)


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
    if dist.get_rank() == culprit:
        time.sleep(0.3)
        os._exit(1)
    with pytest.raises(RuntimeError):
        distclip.clip_grad_norm_(model.params, 0.1)
    model.assert_unchanged(before)
    return "raised"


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
