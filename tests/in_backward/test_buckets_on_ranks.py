"""`Clipper.backward_and_step` on real processes."""

import math
import os
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import models
from bucket_oracle import SMALL_BUCKETS, Net, assert_budgeted, note_buckets, tokens, weights
from distclip import AGC, Clipper, Norm, Split, Topology, Value
from messages import collectives
from models import mesh
from oracle import local, norm_of
from ranks import gathered, on_ranks


def sharded(model, on=None, **options):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=on or mesh(dp=2), **options)
    return model


def tensor_parallel(model, on=None):
    for block in model.blocks:
        parallelize_module(block, on or mesh(tp=2), {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def assert_as_a_whole_step(wrap, replica, rule):
    ends = []
    for in_backward in (True, False):
        model = wrap(Net())
        optimizer, clipper = torch.optim.AdamW(model.parameters(), foreach=False), Clipper(model, rule)
        for step in range(2):
            loss = model(tokens(step, replica))
            if in_backward:
                report = clipper.backward_and_step(loss, optimizer, bucket_cap_mb=SMALL_BUCKETS)
            else:
                loss.backward()
                report = clipper.step(optimizer)
                optimizer.zero_grad()
        ends.append([weights(model), report.total_norm, report.clipped])
    torch.testing.assert_close(*ends)


@on_ranks(2)
def test_fsdp2():
    data = {"replica": dist.get_rank(), "replicas": 2, "steps": 2}
    assert len(assert_budgeted(sharded(Net()), Net(), **data)) >= 4
    model = sharded(Net())
    assert_budgeted(model, Net(), passes=2, before=model.set_requires_gradient_sync, **data)

    def count(param):
        made.append(weakref.ref(local(param.grad).untyped_storage()))
        alive.append(sum(each() is not None for each in made))

    model, made, alive = sharded(Net()), [], []
    optimizer = torch.optim.SGD(model.parameters())
    for block in model.blocks:
        block.up.weight.register_post_accumulate_grad_hook(count)
    Clipper(model, 1).backward_and_step(model(tokens(0)), optimizer, bucket_cap_mb=0)
    assert alive == [1, 1, 1]


@pytest.mark.long
@on_ranks(2)
def test_fsdp2_with_its_options():
    data = {"replica": dist.get_rank(), "replicas": 2}
    for reentrant in (False, True):
        assert len(assert_budgeted(sharded(Net(reentrant)), Net(), **data)) >= 4
    assert_budgeted(sharded(Net(route=(0, 1, 0, 2))), Net(route=(0, 1, 0, 2)), **data)
    assert_budgeted(sharded(Net(), reshard_after_forward=False), Net(), passes=2, history=3, by_rank=True, **data)
    model = Net()
    for block in model.blocks:
        block.compile(backend="aot_eager")
    assert_budgeted(sharded(model), Net(), **data)
    narrow = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for rule in (Value(0.01), AGC(0.01, unitwise=True), AGC(0.01, exclude=["head.*"]), Norm(None)):
        assert_as_a_whole_step(lambda model: sharded(model, mp_policy=narrow), dist.get_rank(), rule)
        assert_as_a_whole_step(tensor_parallel, 0, rule)
    os.environ["DISTCLIP_CHECK"] = "1"
    assert_budgeted(sharded(Net()), Net(), **data)
    model = sharded(Net(True, (0, 1, 0)))
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        Clipper(model, 1).backward_and_step(model(tokens(0)), optimizer, bucket_cap_mb=0)


@on_ranks(2)
def test_tensor_parallelism():
    for reentrant in (None, False):
        assert len(assert_budgeted(tensor_parallel(Net(reentrant)), Net(), steps=2)) >= 4
    assert_budgeted(tensor_parallel(Net(True)), Net(), steps=2)

    # The first bucket holds only a plain tensor, and one rank alone has a NaN in it.
    model = tensor_parallel(Net())
    model.head.bias.register_hook(lambda grad: grad * (math.nan if dist.get_rank() else 1))
    optimizer = torch.optim.SGD(model.parameters(), 1, foreach=False)
    assert Clipper(model, 1).backward_and_step(model(tokens(0)), optimizer, bucket_cap_mb=0).skipped
    torch.testing.assert_close(weights(model), weights(Net()), rtol=0, atol=0)


@pytest.mark.long
@on_ranks(4)
def test_hsdp_and_fsdp2_over_tensor_parallelism():
    hybrid = sharded(Net(), mesh(replica=2, shard=2))
    assert len(assert_budgeted(hybrid, Net(), replica=dist.get_rank(), replicas=4)) >= 4
    grid = mesh(dp=2, tp=2)
    for reentrant in (None, False, True):
        model = sharded(tensor_parallel(Net(reentrant), grid["tp"]), grid["dp"])
        buckets = assert_budgeted(model, Net(), replica=grid["dp"].get_local_rank(), replicas=2)
        assert reentrant or len(buckets) >= 4


@on_ranks(2)
def test_under_fsdp2_each_bucket_takes_one_message_and_other_gradients_wait():
    model = Net()
    sharded(model, ignored_params=set(model.unused.parameters()))
    params = list(model.parameters())
    optimizer, clipper = torch.optim.SGD(params, 0.1, foreach=False), Clipper(model, Norm(1))
    buckets = note_buckets(optimizer, params)
    loss = model(tokens(0))
    sent = collectives(lambda: clipper.backward_and_step(loss, optimizer, bucket_cap_mb=SMALL_BUCKETS))
    assert sent.count("c10d::allreduce_") == len(buckets) >= 4

    # Only one rank has a gradient for the plain layer. It is NaN, and the first to arrive.
    loss = model(tokens(0))
    if dist.get_rank():
        loss = loss + model.unused.weight.sum() * math.nan
    report = clipper.backward_and_step(loss, optimizer, bucket_cap_mb=0)
    assert not report.finite and all(each.isfinite().all() for each in weights(model))


@on_ranks(2)
def test_a_penalty_on_fsdp2s_shards_is_part_of_their_gradient():
    model, twin = sharded(Net()), Net()
    shard = model.blocks[2].up.weight
    loss = model(tokens(0)) + shard.to_local().square().sum()
    (twin(tokens(0)) + twin.blocks[2].up.weight.square().sum()).backward()
    model.reshard()
    report = Clipper(model, 1).backward_and_step(loss, torch.optim.SGD(model.parameters()), bucket_cap_mb=0)
    assert report.total_norm == pytest.approx(norm_of([p.grad for p in twin.parameters() if p.grad is not None]))


class Exchange(torch.autograd.Function):
    """A collective of the model's own, in the backward pass."""

    @staticmethod
    def forward(ctx, total):
        return total.clone()

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(message := torch.ones(100))
        assert (message == 2).all()
        return grad


class Withhold(torch.autograd.Function):
    @staticmethod
    def forward(ctx, part, is_withheld):
        ctx.is_withheld = is_withheld
        return part.sum()

    @staticmethod
    def backward(ctx, grad):
        return None if ctx.is_withheld else grad.expand(2), None


@on_ranks(2)
def test_ranks_whose_gradients_differ_in_presence_or_order_do_not_hang():
    rank = dist.get_rank()
    params = [nn.Parameter(distribute_tensor(torch.zeros(4), mesh(tp=2), [Shard(0)])) for _ in range(4)]
    by_hand = [nn.Parameter(torch.zeros(2)) for _ in range(4)]
    for parts, topology in [(params, None), (by_hand, Topology(splits=Split(by_hand, dist.group.WORLD, 0)))]:
        optimizer, clipper = torch.optim.SGD(parts, 1), Clipper(parts, Norm(100), topology=topology)
        buckets = note_buckets(optimizer, parts)
        for routes, withheld in [
            (["0123"] * 2, ""),
            (["0123", "012-"], ""),
            (["0123", "3210"], ""),
            (["0123"] * 2, "2"),
        ]:
            if withheld and topology is None:  # Not every release's `to_local` takes a gradient of None.
                continue
            buckets.clear()
            total = torch.zeros((), requires_grad=True)
            for place in routes[rank]:
                total = Exchange.apply(total)
                if place != "-":
                    total = total + Withhold.apply(local(parts[int(place)]), place == withheld and rank == 1)
            report = clipper.backward_and_step(total, optimizer, bucket_cap_mb=0)
            reached = [[str(i) in routes[r] and not (r and str(i) == withheld) for i in range(4)] for r in range(2)]
            assert report.total_norm == pytest.approx(math.sqrt(2 * sum(map(sum, reached))))
            with torch.no_grad():
                assert [local(part).tolist() for part in parts] == [[-float(each)] * 2 for each in reached[rank]]
                for part in parts:
                    part.zero_()
            assert len(buckets) == (sum(reached[rank]) if routes[0] == routes[1] else 1)


@on_ranks(2)
def test_partial_gradients_and_slices_of_uneven_size():
    rank = dist.get_rank()
    copies = [nn.Parameter(DTensor.from_local(torch.zeros(1), mesh(tp=2), [Replicate()])) for _ in range(2)]
    slices = [nn.Parameter(torch.zeros(size)) for size in ([1, 3] if rank else [3, 1])]
    loss = sum(each.to_local(grad_placements=[Partial()]).sum() for each in copies) + sum(map(torch.sum, slices))
    clipper = Clipper(copies + slices, Norm(2), topology=Topology(splits=Split(slices, dist.group.WORLD, 0)))
    report = clipper.backward_and_step(
        loss, torch.optim.SGD(copies + slices, 1, foreach=False), bucket_cap_mb=8 / 2**20
    )
    steps = [local(each).detach()[0].item() for each in copies + slices]
    assert report.total_norm == 4 and gathered(steps) == [steps] * 2
    assert math.hypot(*steps[:2], 2 * steps[2], 2 * steps[3]) == pytest.approx(2)


@on_ranks(2)
def test_layouts_that_cannot_step_in_buckets_are_refused_before_anything_changes():
    def assert_refused(match, model, given, **options):
        optimizer = torch.optim.SGD(model.parameters())
        with pytest.raises(ValueError, match=match):
            Clipper(given, 1, **options).backward_and_step(models.loss(model, models.batch(0, 0)), optimizer)
        assert all(param.grad is None for param in model.parameters())

    ddp = models.wrapped("ddp")
    for given in (ddp, ddp.module, ddp.parameters()):
        assert_refused("DDP.*fully_shard", ddp, given)
    fsdp1, fsdp2, plain = models.wrapped("fsdp1"), models.wrapped("fsdp2"), models.mlp()
    assert_refused("FSDP1.*fully_shard", fsdp1, fsdp1)
    fsdp2.set_requires_gradient_sync(False)
    assert_refused("set_requires_gradient_sync", fsdp2, fsdp2)
    assert_refused("pipeline", plain, plain, topology=Topology(pipeline=dist.group.WORLD))
    assert_refused("private experts", plain, plain, topology=Topology(splits=Split(plain[0], dist.group.WORLD)))
