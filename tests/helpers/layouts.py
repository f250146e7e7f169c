"""Named layouts on 4 ranks, each with the number of all-reduces that a norm and unit-wise AGC may take."""

import functools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import ranks
from distclip import Split
from models import mesh
from oracle import Model

LAYOUTS = {}


def layout(norm_messages, agc_messages, joined=((0, 1, 2, 3),)):
    def register(fill):
        def build():
            model = Model()
            fill(model)
            return model

        build.norm_messages, build.agc_messages, build.joined = norm_messages, agc_messages, joined
        LAYOUTS[fill.__name__] = build
        return build

    return register


def _fsdp(model, on, *shapes):
    return [model.hold(model.weight(*shape), on, [Shard(0)]) for shape in shapes]


@layout(1, 1)
def fsdp_with_empty_shards_and_plain_tensors(model):
    _fsdp(model, mesh(dp=4), (9, 5), (1, 7), (2,))
    model.hold(model.weight(3, 3))
    model.hold(model.weight(33, 4, dtype=torch.bfloat16), mesh(dp=4), [Shard(1)])


@layout(1, 1, joined=((0, 1), (2, 3)))
def hsdp(model):
    for shape in [(5, 3), (4,)]:
        model.hold(model.weight(*shape), mesh(replica=2, shard=2), [Replicate(), Shard(0)])


@layout(1, 1)
def fsdp_over_tensor_parallelism(model):
    grid = mesh(x=2, y=2)
    model.hold(model.weight(8, 3), grid, [_StridedShard(0, split_factor=2), Shard(0)])
    model.hold(model.weight(5, 6), grid, [Shard(0), Shard(1)])
    model.hold(model.weight(6), grid, [Shard(0), Replicate()])
    _fsdp(model, grid["x"], (3, 2))


@layout(1, 1)
def two_sub_meshes(model):
    _fsdp(model, mesh(x=2, y=2)["x"], (5,))
    _fsdp(model, mesh(x=2, y=2)["y"], (7,))


@layout(1, 1)
def expert_mesh_beside_a_dense_one(model):
    _fsdp(model, mesh(dp=4), (9, 5), (5,))
    model.hold(model.weight(4, 6, 3), mesh(edp=2, ep=2), [Shard(1), Shard(0)])


@functools.cache
def _part_of_the_world():
    return DeviceMesh(ranks.device().type, [2, 3])


@layout(1, 1)
def mesh_that_leaves_ranks_out(model):
    _fsdp(model, _part_of_the_world(), (5, 2), (3,))
    model.hold(model.weight(3, 4), _part_of_the_world(), [Shard(1)])
    _fsdp(model, mesh(dp=4), (6,))


@layout(1, 1)
def a_mesh_for_each_half(model):
    _fsdp(model, DeviceMesh.from_group(mesh(x=2, y=2)["y"].get_group(), ranks.device().type), (5, 2), (3,))
    _fsdp(model, mesh(dp=4), (6,))


@layout(2, 1)
def pipeline_over_fsdp_with_a_tied_weight(model):
    grid = mesh(pp=2, dp=2)
    stage, model.pipeline = grid["pp"].get_local_rank(), grid["pp"]
    tied, stages = model.weight(7, 4), [[model.weight(6, 4), model.weight(6)], [model.weight(3), model.weight(2, 2)]]
    params = [model.hold(weight, grid["dp"], [Shard(0)]) for weight in [tied, *stages[stage]]]
    model.duplicates = params[:stage]


@layout(1, 0)
def pipeline_with_an_empty_stage(model):
    model.pipeline = dist.group.WORLD
    for stage, weight in [(stage, model.weight(3, 2)) for stage in (0, 2, 3, 0)]:
        if stage == dist.get_rank():
            model.hold(weight)


@layout(1, 1)
def cut_by_hand_over_fsdp(model):
    grid = mesh(dp=2, tp=2)
    place = grid["tp"].get_local_rank()
    for dim in (0, 1):
        cut = functools.partial(lambda tensor, dim: tensor.tensor_split([2], dim)[place], dim=dim)
        model.splits.append(
            Split(model.hold(model.weight(7, 5), grid["dp"], [Shard(0)], cut=cut), grid["tp"].get_group(), dim)
        )
    _fsdp(model, grid["dp"], (5,))


@layout(2, 1)
def private_experts_sharded_like_the_dense_part(model):
    grid = mesh(dp=2, ep=2)
    _fsdp(model, grid["dp"], (6, 4), (3,))
    experts = [model.weight(4, 4), model.weight(5)]
    mine = [model.hold(weight, grid["dp"], [Shard(0)]) for weight in experts if grid["ep"].get_local_rank()]
    model.splits.append(Split(mine, grid["ep"]))


@layout(1, 0)
def only_experts_and_ranks_with_none(model):
    experts = [(owner, model.weight(3, 2)) for owner in (1, 1, 2)]
    mine = [model.hold(weight) for owner, weight in experts if owner == dist.get_rank()]
    model.splits.append(Split(torch.nn.ParameterList(mine), dist.group.WORLD))


@layout(2, 1)
def replicated_private_experts(model):
    grid = mesh(dp=2, ep=2)
    _fsdp(model, grid["dp"], (3,))
    experts = [model.weight(4, 4), model.weight(5)]
    model.splits.append(Split(model.hold(experts[grid["ep"].get_local_rank()]), grid["ep"]))
