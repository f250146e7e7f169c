"""Sets, whose order differs between ranks; groups that are gone; and odd gradients that are sharded."""

import itertools
import math
import pickle
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import distclip
from calls import CALLS, assert_clips, copies, holder
from distclip import Clipper, Norm, Split, Topology
from layouts import LAYOUTS
from models import batch, loss, mesh, wrapped
from oracle import Model, local, whole
from ranks import on_ranks


class Shuffled(set):
    """A set whose order surely differs between ranks, as that of real ones may."""

    def __init__(self, items):
        super().__init__(items)
        shift = dist.get_rank() % max(len(items), 1)
        self.order = [*items[shift:], *items[:shift]]

    def __iter__(self):
        return iter(self.order)


@pytest.mark.slow
@on_ranks(4)
def test_a_set_is_right_or_refused_on_every_layout():
    def twin_meshes():
        model = Model()
        for size, on in enumerate([mesh(a=2, b=2)["a"], mesh(c=2, d=2)["c"], mesh(a=2, b=2)["b"]], 11):
            model.hold(model.weight(size), on, [Shard(0)])
        return model

    for layout, operation in zip([twin_meshes, *LAYOUTS.values()], itertools.cycle(["l2", "Value"])):
        model = layout()
        model.params = Shuffled(model.params)
        model.check(operation)

    model = LAYOUTS["fsdp_with_empty_shards_and_plain_tensors"]()
    before = model.snapshot()
    for name, kind in itertools.product(
        ["agc", "unit agc", "AGC", "unit AGC"], [set, frozenset, lambda p: iter(set(p))]
    ):
        with pytest.raises(TypeError, match=r"parameters is a set.* Pass the model, or a list"):
            CALLS[name][0](kind(model.params))
    model.assert_unchanged(before)

    rows = Model()  # Whole rows need no message, so they need no order.
    for shape in [(8, 3), (5, 2)]:
        rows.hold(rows.weight(*shape), mesh(dp=4), [Shard(0)])
    rows.params = Shuffled(rows.params)
    rows.check("unit-agc")

    partial = Model()
    for _ in range(2):
        partial.hold(partial.weight(3), mesh(dp=4), [Replicate()], grad_placements=[Partial()])
    with pytest.raises(TypeError, match="parameters is a set"):
        distclip.total_grad_norm(set(partial.params))
    with pytest.raises(TypeError, match="tensors is a set"):
        distclip.get_total_norm({param.grad for param in partial.params})

    grid, cut = mesh(x=2, y=2), Model()
    x, y = grid.get_coordinate()
    block = cut.hold(cut.weight(4, 6), cut=lambda tensor: tensor.chunk(2, 0)[x].chunk(2, 1)[y])
    cut.splits = Shuffled([Split({block}, grid["x"], 0), Split({block}, grid["y"], 1)])
    cut.check("l2")
    for dim in (None, 0):
        with pytest.raises(TypeError, match="splits is a set"):
            Topology(splits={Split(block, grid["x"], dim), Split(block, grid["y"], dim)})


@pytest.mark.parametrize("name", CALLS)
def test_a_set_of_plain_tensors_needs_no_order(name):
    params = [holder(torch.randn(3, size)) for size in range(1, 5)]
    assert_clips(name, set(params), params)


@on_ranks(2)
def test_a_topology_is_refused_once_its_groups_are_destroyed(tmp_path):
    rank, param = dist.get_rank(), holder(torch.ones(2))

    def topologies(group):
        return [Topology(group), Topology(splits=[Split(param, group)]), Topology(splits=[Split(param, group, 0)])]

    def assert_refused(stale):
        for topology, name in itertools.product(stale, ["l2", "value", "agc", "Norm"]):
            with pytest.raises(RuntimeError, match="has been destroyed; make the Topology"):
                CALLS[name][0](param, topology=topology)
        assert param.grad.tolist() == [1, 1]

    group = dist.new_group()
    old, on_world = topologies(group), topologies(dist.group.WORLD)
    pickled = pickle.loads(pickle.dumps(old[0]))
    assert [distclip.total_grad_norm(param, topology=topology) for topology in (*old, pickled)] == [2] * 4
    dist.barrier()
    dist.destroy_process_group(group)
    assert_refused([*old, pickled])
    assert distclip.total_grad_norm(param, topology=on_world[0]) == 2
    dist.barrier()
    dist.destroy_process_group()
    assert_refused([*old, *on_world, pickled])

    store = (tmp_path / "store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=timedelta(seconds=60))
    alone = [dist.new_group([member]) for member in range(2)]  # The first has the old group's name.
    assert_refused([*old, *on_world, pickled])
    assert distclip.total_grad_norm(param, topology=Topology(dist.group.WORLD)) == 2 and alone


@on_ranks(2)
def test_odd_gradients_when_sharded():
    on = mesh(dp=2)

    def sharded(part):
        return holder(*(DTensor.from_local(each, on, [Shard(0)]) for each in (part, torch.ones(part.shape))))

    for name in CALLS:
        buffer = torch.randn(4, 3) * (1 + dist.get_rank())
        params = [sharded(part) for part in (buffer, buffer, buffer[1:3], buffer[0].expand(2, 3))]
        twins = [holder(whole(param.grad), whole(param.detach())) for param in params]
        idle = [nn.Linear(2, 2, device="meta").requires_grad_(False), sharded(torch.empty(0, 2))]
        idle.append(nn.LazyLinear(2))
        with torch.inference_mode(), torch.autocast("cpu", torch.float16):
            CALLS[name][0]([*idle, *params])
        for param, twin in zip(params, CALLS[name][1](copies(twins), [twin.grad for twin in twins]), strict=True):
            torch.testing.assert_close(whole(param.grad).double(), twin, rtol=1e-4, atol=1e-6, msg=name)
            local(param.grad).detach().add_(1)  # No gradient has become an inference tensor.

    summed = Model()
    param = summed.hold(summed.weight(3), on, [Replicate()], grad_placements=[Partial()])
    with torch.inference_mode():
        summed.assert_norm(distclip.total_grad_norm(param))
    summed.check("l2")

    for wrapper, poison in itertools.product(["fsdp1", "fsdp2"], [math.inf, math.nan]):
        model = wrapped(wrapper)
        loss(model, batch(0, 0)).backward()
        grads = [local(param.grad).detach() for param in model.parameters()]
        grads[0].view(-1)[: dist.get_rank()] = poison
        before = copies(grads)
        norm = distclip.clip_grad_norm_(model, math.inf)
        distclip.clip_grads_with_norm_(model, math.inf, norm)
        distclip.GradientClipper(math.inf)(model)
        assert not norm.isfinite() and not Clipper(model, Norm(math.inf)).clip().finite
        torch.testing.assert_close(grads, before, rtol=0, atol=0, equal_nan=True)

    sound, spoilt = sharded(torch.randn(2, 3)), sharded(torch.ones(2, 3))
    local(spoilt).detach()[: dist.get_rank(), 0] = math.nan
    twin = holder(whole(sound.grad), whole(sound.detach()))
    assert_clips("AGC", [spoilt, sound], [sound], [twin], read=whole)
    assert whole(spoilt.grad).eq(1).all()
