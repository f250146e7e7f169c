"""What an audit finds and says, what it lets pass, and what it leaves alone."""

import math
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._python_dispatch import TorchDispatchMode

import distclip
from distclip import Split, Topology
from models import batch, fsdp1, loss, mesh, mlp, wrapped
from oracle import Model, Weight, norm_of
from ranks import device, gathered, on_ranks, run


def audited(parameters, topology=None, **options):
    result = distclip.audit(parameters, topology=topology, **options)
    assert len(set(gathered((str(result), repr(result.true_norm))))) == 1
    return result


def assert_passes(model, topology=None):
    result = audited(model.params, topology)
    assert result.ok and result and result.true_norm == pytest.approx(model.norm(), rel=1e-5), result
    return result


def assert_finds(result, *phrases, without=(), norm=None):
    assert not result.ok and not result and len(result.findings) == 1, result
    assert [phrase for phrase in phrases if phrase not in result.findings[0]] == [], result
    assert [phrase for phrase in without if phrase in result.findings[0]] == [], result
    assert norm is None or result.true_norm == pytest.approx(norm, rel=1e-5)


def named(**params):
    return nn.ParameterDict(params)


def own(model, *shape, value=None, grad=None):
    """Add a weight for each rank, and hold this rank's."""
    weights = [model.weight(*shape) for _ in range(dist.get_world_size())]
    for weight in weights:
        weight.value = weight.value if value is None else value
        weight.grad = weight.grad if grad is None else grad
    return model.hold(weights[dist.get_rank()])


def forgotten_pipeline():
    model, grid = Model(), mesh(pp=2, dp=2)
    stages = [[model.weight(4, 4) for _ in range(50)] for _ in range(2)]
    for weights in stages:
        weights[0].value = torch.ones(4, 4)
    layers = nn.ParameterList(model.hold(w, grid["dp"], [Shard(0)]) for w in stages[grid["pp"].get_local_rank()])
    result = audited(named(layers=layers))
    phrases = "Topology(pipeline=", "layers.0, layers.1", "46 more", "ranks [2, 3]", "rank 0"
    assert_finds(result, *phrases, norm=model.norm())
    assert result.norm == pytest.approx(distclip.total_grad_norm(layers).item()) and len(str(result)) < 900
    assert_passes(model, Topology(grid["pp"]))

    empty_stages = audited([] if dist.get_rank() else [Model().hold(stages[0][1])])
    assert_finds(empty_stages, "Topology(pipeline=", norm=norm_of([stages[0][1].grad]))


def replicas_given_as_stages():
    model = Model()
    model.hold(model.weight(3, 3))
    assert_finds(audited(model.params, Topology(dist.group.WORLD)), "drop Topology(pipeline", norm=model.norm())


def missing_and_needless_splits():
    model, world = Model(), dist.group.WORLD
    dense = model.hold(model.weight(5, 3), mesh(dp=4), [Shard(0)])
    gain = model.hold(Weight(torch.ones(6), model.weight(6).grad))
    columns = model.hold(model.weight(3, 9), cut=lambda tensor: tensor.tensor_split(4, 1)[dist.get_rank()])
    expert = own(model, 2, 2)
    module = named(dense=dense, gain=gain, columns=columns, expert=expert)
    splits = [Split(columns, world, 1), Split(expert, world)]
    assert_passes(model, Topology(splits=splits))

    def finds(splits, *phrases, without=()):
        result = audited(module, Topology(splits=splits))
        assert_finds(result, *phrases, without=["dense", "pipeline", *without], norm=model.norm())

    finds(splits[1:], "out columns on ranks [1, 2, 3]", "Split(parameters, group, dim=1)")
    finds(splits[:1], "out expert on ranks [1, 2, 3]", "without a dim")
    finds([*splits, Split(gain, world, 0)], "copies of gain on ranks [0, 1, 2, 3]", "not slices", without=["private"])
    finds([*splits, Split(gain, world)], "copies of gain", "not private", without=["slices"])


def tied_weights():
    grid, model = mesh(pp=2, dp=2), Model()
    last, tied, stages = grid["pp"].get_local_rank(), model.weight(8, 6), [model.weight(3), model.weight(4)]
    body = model.hold(stages[last])
    # The stages shard their copies differently.
    copy = model.hold(tied, grid["dp"], [Shard(1) if last else _StridedShard(0, split_factor=2)])
    module = named(body=body, **{"head" if last else "embedding": copy})

    def with_duplicates(*duplicates):
        return audited(module, Topology(grid["pp"], duplicates=duplicates))

    assert with_duplicates(*[copy] * last).ok
    assert_finds(with_duplicates(), "embedding and head", "duplicates=", without=["body"], norm=model.norm())
    assert_finds(with_duplicates(copy), "embedding", "drop the entry", norm=model.norm())
    assert_finds(with_duplicates(*[copy, body] * last), "body", "ranks [2, 3]", "drop the entry", norm=model.norm())
    copy.grad *= 1 + last
    assert_finds(with_duplicates(*[copy] * last), "head", "sum them over the stages")

    transposed = model.hold(tied, cut=lambda tensor: tensor.t().contiguous() if last else tensor)
    topology = Topology(grid["pp"], duplicates=[transposed] * last)
    assert audited([body, transposed], topology).true_norm == pytest.approx(model.norm())
    assert audited([body, transposed], topology).ok


def unsynchronised_replicas():
    ddp = wrapped("ddp")
    with ddp.no_sync():
        loss(ddp, batch(0, dist.get_rank())).backward()
    assert_finds(audited(ddp), "0.weight", "not synchronised", "no_sync", "ranks [1, 2, 3]")

    model = Model()
    dense, odd = model.hold(model.weight(8, 8), mesh(tp=4), [Shard(0)]), dist.get_rank() == 2
    for on, placements in ((None, ()), (mesh(tp=4), [Replicate()])):
        gain = model.hold(Weight(torch.ones(6), torch.arange(6.0).roll(int(odd))), on, placements)
        result = audited(named(dense=dense, gain=gain))
        # Only a plain tensor might be an expert.
        assert_finds(result, "gain", "rank 2", "sequence parallelism", without=["pipeline", *["Split"] * bool(on)])
        assert on or "Split" in str(result)
    gain.grad = None if dist.get_rank() == 0 else model.params[-1].grad
    assert_finds(audited(named(dense=dense, gain=gain)), "gain", "not synchronised")


def mesh_that_reaches_no_other_rank():
    model = Model()
    model.hold(model.weight(4), DeviceMesh(device().type, [2, 3]), [Shard(0)])
    assert_passes(model)
    model.hold(model.weight(3))
    assert_finds(audited(model.params), "ranks [0, 1]", "leaves those ranks out", norm=model.norm())


@on_ranks(4)
def test_a_mistake_is_found_with_its_parameters_ranks_and_cure(backend):
    forgotten_pipeline()
    replicas_given_as_stages()
    missing_and_needless_splits()
    tied_weights()
    unsynchronised_replicas()
    mesh_that_reaches_no_other_rank()


def rounding():
    for dtype, narrow, error in [
        (torch.float32, torch.float32, 1e-5),
        (torch.bfloat16, torch.bfloat16, 2**-7),
        (torch.float32, torch.bfloat16, 2**-7),
        (torch.float16, torch.float16, 2**-10),
    ]:
        model, noise = Model(), torch.Generator().manual_seed(dist.get_rank())
        for shape in [(), (2,), (300,)] * 5:
            param = model.hold(model.weight(*shape, dtype=dtype, scale=100))
            for tensor in (param.data, param.grad):
                factors = 1 + error * (2 * torch.rand(shape, generator=noise) - 1)
                tensor.copy_((tensor * factors.to(device())).to(narrow))
        model.hold(Weight(torch.zeros(9), 1e-6 * torch.randn(9, generator=noise)))  # as a key's bias
        result = audited(model.params)
        assert result.ok and result.true_norm == pytest.approx(model.norm(), rel=error), result
        assert not audited(model.params, Topology(dist.group.WORLD)).ok
        model.params[2].grad *= 1 + dist.get_rank() * max(16 * error, 0.01)
        assert_finds(audited(model.params), "parameter 2 of shape (300,)", "not synchronised")


def equal_but_different():
    model, world, seeded = Model(), dist.group.WORLD, torch.arange(12.0).view(3, 4)
    own(model, 5, value=torch.ones(5))
    own(model, 3, 4, value=seeded)
    own(model, 3, 4, value=seeded, grad=torch.zeros(3, 4))
    for topology in (Topology(world), Topology(splits=Split(model.params, world))):
        assert "trusted" not in str(assert_passes(model, topology))
    assert_finds(audited(model.params), "not synchronised", "pipeline=", "Split(", norm=model.norm())

    model = Model()
    model.weights += [Weight(torch.ones(8), torch.full((8,), 0.3)) for _ in range(2)]
    model.weights += [Weight(seeded, seeded.cos()) for _ in range(2)]
    model.hold(model.weights[0], mesh(dp=2), [Shard(0)])
    sliced = model.hold(model.weights[1], cut=lambda tensor: tensor.chunk(2)[dist.get_rank()])
    for weight in model.weights[2:]:
        model.hold(weight)
    assert "trusted on parameter 1" in str(assert_passes(model, Topology(splits=Split(sliced, world, 0))))


def unusual_gradients():
    model, rank = Model(), dist.get_rank()
    summed = model.hold(model.weight(4, 3), mesh(dp=2), [Replicate()], grad_placements=[Partial()])
    waves = model.hold(Weight(*torch.randn(2, 5, dtype=torch.complex64, generator=model.generator)))
    table, first, second = model.hold(model.weight(6, 2)), model.hold(model.weight(3)), model.hold(model.weight(3))
    halves = (table.grad / 2).to_sparse(1)
    if rank:
        doubled = torch.cat([halves.indices()] * 2, 1), torch.cat([halves.values()] * 2)
        table.grad = torch.sparse_coo_tensor(*doubled, (6, 2), check_invariants=True)
    second.grad, model.weights[-1].grad = first.grad, model.weights[-2].grad
    frozen = nn.Parameter(torch.full((2,), float(rank)), requires_grad=False)
    norm = math.hypot(model.norm(), waves.grad.norm())
    grads, values, state = [param.grad for param in model.params], model.snapshot(), torch.get_rng_state()

    with torch.inference_mode():
        result = audited([*model.params, frozen, nn.LazyLinear(2)])
    assert result.ok and (result.true_norm, result.norm) == pytest.approx((norm, norm)), result
    assert all(param.grad is grad for param, grad in zip(model.params, grads, strict=True))
    assert summed.grad.placements == (Partial(),) and not (rank and table.grad.is_coalesced())
    assert torch.equal(state, torch.get_rng_state())
    model.assert_unchanged(values)

    waves.grad = waves.grad.conj() if rank else waves.grad
    assert_finds(audited(model.params), "parameter 1", "not synchronised")


def fsdp1_copies_at_other_offsets():
    sharded, twin = fsdp1(mlp(), nested=False), mlp().to(device())
    for model in (sharded, twin):
        loss(model, batch(0, 0)).backward()
    result = audited([sharded, twin[2]], Topology(duplicates=twin[2]))
    assert result.ok and result.true_norm == pytest.approx(norm_of(param.grad for param in twin.parameters()))


@on_ranks(2)
def test_look_alikes_rounding_and_unusual_gradients_raise_no_alarm(backend):
    rounding()
    equal_but_different()
    unusual_gradients()
    fsdp1_copies_at_other_offsets()


def _groups_and_refusals():
    grid, rank = mesh(job=2, dp=2), dist.get_rank()
    model = Model(seed=grid["job"].get_local_rank())
    param = model.hold(model.weight(4, 4), grid["dp"], [Shard(0)])
    for group in (grid["dp"], grid["dp"].get_group()):
        result = distclip.audit(param, group=group)
        assert result.ok and result.true_norm == pytest.approx(model.norm())
    assert not audited(param).ok

    with pytest.raises(ValueError, match="outside the audit's group"):
        distclip.audit(param, group=grid["job"])
    with pytest.raises(TypeError, match="topology must be" if rank == 3 else "because of rank 3: topology must be"):
        distclip.audit(param, topology="pp" if rank == 3 else None)
    with pytest.raises(TypeError, match="ProcessGroup or a 1-D DeviceMesh"):
        distclip.audit(param, group="dp")

    lopsided = audited(param, None if rank == 3 else Topology(grid["job"]))
    assert "would hang" in lopsided.findings[0] and "rank 3" in lopsided.findings[0] and math.isnan(lopsided.norm)
    summed = model.hold(model.weight(3), grid["dp"], [Replicate()], grad_placements=[Partial()])
    summed.grad = None if rank == 1 else summed.grad
    assert_finds(audited(model.params), "would hang", "rank 1", "Partial")

    if rank == 2:
        param.grad.to_local()[0, 0] = math.inf
    result = audited(named(gate=param), Topology(grid["job"]))
    assert_finds(result, "No verdict", "gate", "not finite on rank 2")
    assert result.true_norm == result.norm == math.inf


def test_groups_and_what_would_hang_or_cannot_be_judged(backend):
    run(4, _groups_and_refusals, backend=backend)


def test_one_process_needs_no_group(device):
    model = mlp().to(device)
    assert_finds(distclip.audit(model), "No verdict", "no gradients")
    (65536 * model(batch(0, 0).to(device)).square().sum()).backward()
    norm = norm_of(param.grad for param in model.parameters())
    result = distclip.audit(model)
    assert isinstance(result, distclip.Audit) and pickle.loads(pickle.dumps(result)) == result
    verdict, meaning = str(result).splitlines()
    assert "script's own clipping was not checked" in meaning
    assert verdict == f"distclip audit: ok. The true norm is {norm:.6g}; distclip gives {norm:.6g} on rank 0."

    repeated = [*model.parameters(), model[0].weight]
    result = distclip.audit(repeated)
    assert_finds(result, "parameter 0", "more than once", norm=norm)
    assert result.norm == pytest.approx(distclip.total_grad_norm(repeated).item())


class LargestNewTensor(TorchDispatchMode):
    def __init__(self, given):
        super().__init__()
        self.given, self.size = {tensor.untyped_storage().data_ptr() for tensor in given}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() not in self.given:
            self.size = max(self.size, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("shape", [(2**20,), (2, 2**19), (1024, 1024)])
def test_a_large_tensor_is_read_in_small_chunks(shape):
    param = nn.Parameter(torch.randn(shape[::-1]).t())
    param.grad = torch.randn_like(param)
    with LargestNewTensor([param, param.grad]) as largest:
        result = distclip.audit(param)
    assert result.true_norm == pytest.approx(norm_of([param.grad])) and 0 < largest.size <= param.nbytes / 32
