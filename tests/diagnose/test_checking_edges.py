"""DISTCLIP_CHECK=1 on state, back ends, uneven inputs, hidden parameters and sparse gradients."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import distclip
from calls import holder
from distclip import AutoClip, Clipper, Norm, Topology, ZClip
from models import batch, loss, mesh, wrapped
from oracle import Model, norm_of
from ranks import on_ranks
from rule_oracles import Probe


@on_ranks(2, DISTCLIP_CHECK="1")
def test_state_back_ends_and_sparse_replicas_are_compared_and_ddp_may_join():
    rank, model = dist.get_rank(), Model()
    model.hold(model.weight(4, 3), mesh(dp=2), [Shard(0)])
    stage = holder(torch.ones(3))
    for rule in (AutoClip(window=8), ZClip(warmup_steps=2)):
        earlier = Probe(rule)
        for norm in (0.1, 0.2, 0.15):
            earlier(norm)
        for given, topology in [(model.params, None), (stage, Topology(dist.group.WORLD))]:
            clipper, before = Clipper(given, rule, topology=topology), model.snapshot()
            if rank == 0:
                clipper.load_state_dict(earlier.clipper.state_dict())
            with pytest.raises(RuntimeError, match=r"The rule's \w+ is .* Load the state on every rank"):
                clipper.clip()
            model.assert_unchanged(before)
            clipper.load_state_dict(earlier.clipper.state_dict())
            assert all(clipper.clip().finite for _ in range(2))

    os.environ["DISTCLIP_KERNELS"] = ["auto", "foreach"][rank]
    with pytest.raises(RuntimeError, match="Rank 0 uses the cpu kernels and rank 1 the foreach ones"):
        distclip.clip_grad_norm_(model.params, 1)
    del os.environ["DISTCLIP_KERNELS"]

    rows = 10**12  # Dense, such a gradient would take 8 terabytes.
    table = nn.Parameter(torch.ones(1, 2).expand(rows, 2))

    def norm_with(indices, values):
        table.grad = torch.sparse_coo_tensor([indices], values, table.shape, check_invariants=True)
        return distclip.total_grad_norm([model.params[0], table]).item()

    split, summed = ([5, rows - 1, 5], [[1.0, 0], [0, 4], [2, 0]]), ([5, rows - 1], [[3.0, 0], [0, 4]])
    assert norm_with(*(split if rank else summed)) == pytest.approx(
        norm_of([torch.tensor(5), model.params[0].grad.full_tensor()])
    )
    assert table.grad.is_sparse
    with pytest.raises(RuntimeError, match="parameter 1 counts as replicated"):
        norm_with([5, rows - 1 - rank], summed[1])

    for join in (DistributedDataParallel.join, lambda ddp: Join([ddp])):
        ddp = wrapped("ddp")
        clipper = Clipper(ddp, Norm(0.01))
        with join(ddp):
            for step in range(1 + 2 * rank):
                ddp.zero_grad()
                loss(ddp, batch(step, rank)).backward()
                distclip.clip_grad_norm_(ddp, 0.1)
                assert clipper.clip().total_norm.item() == pytest.approx(0.1, rel=1e-4)


@on_ranks(4, DISTCLIP_CHECK="1")
def test_ddp_over_tensor_parallelism_is_checked_along_both():
    grid = mesh(dp=2, tp=2)
    net = parallelize_module(nn.Sequential(nn.Linear(5, 4)), grid["tp"], {"0": ColwiseParallel()})
    ddp, inputs = DistributedDataParallel(net, device_mesh=grid["dp"]), batch(0, grid["dp"].get_local_rank())
    ddp(inputs).square().sum().backward()
    assert distclip.clip_grad_norm_(ddp, 1) > 1
    net(inputs).square().sum().backward()  # DDP knows nothing of this pass.
    with pytest.raises(RuntimeError, match=r"gradient of 0\.bias counts as replicated"):
        distclip.clip_grad_norm_(ddp, 1)
