"""Seeded random layouts. With distclip installed, `python tests/helpers/random_layouts.py 1000` checks that many."""

import functools
import itertools
import math
import random
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import ranks
from distclip import Split
from oracle import OPERATIONS, Model, shard

DTYPES = [torch.float32] * 4 + [torch.bfloat16, torch.float16, torch.float64]


def _grid_shapes(world):
    sizes = [size for size in range(1, world + 1) if world % size == 0]
    shapes = (shape for ndim in (1, 2, 3) for shape in itertools.product(sizes, repeat=ndim))
    return [shape for shape in shapes if math.prod(shape) == world and (shape.count(1) < 2 or world == 1)]


@functools.cache
def _mesh(shape, order):
    return DeviceMesh(ranks.device().type, torch.tensor(order).view(shape), mesh_dim_names=tuple("abc"[: len(shape)]))


def _placements(rng, sizes, ndim):
    placements = [Shard(rng.randrange(ndim)) if ndim and rng.random() < 0.75 else Replicate() for _ in sizes]
    if len(sizes) > 1 and placements[-1].is_shard() and rng.random() < 0.3:  # as FSDP2 over tensor parallelism
        placements[-2] = _StridedShard(placements[-1].dim, split_factor=sizes[-1])
    return placements


def _gradient_placements(rng, sizes, placements, ndim):
    """Another layout for the gradient along one replicated axis."""
    free = [axis for axis, placement in enumerate(placements) if placement == Replicate() and sizes[axis] > 1]
    if not free or any(isinstance(placement, _StridedShard) for placement in placements):
        return None
    uncut = [Shard(dim) for dim in range(ndim) if Shard(dim) not in placements]
    changed = list(placements)
    changed[rng.choice(free)] = rng.choice([Partial(), Partial("avg"), *uncut[:1]])
    return changed


def _cut_by_hand(cuts, coordinate):
    def cut(tensor):
        for axis, dim, bounds in cuts:
            tensor = tensor.tensor_split(bounds, dim)[coordinate[axis]]
        return tensor

    return cut


def draw(seed):
    """Every rank makes the same draws, whatever it ends up holding."""
    rng, model, world = random.Random(seed), Model(seed), dist.get_world_size()
    everyone = tuple(range(world))
    grid = _mesh(rng.choice(_grid_shapes(world)), everyone)
    names, me = grid.mesh_dim_names, grid.get_coordinate()
    groups = [rng.choice([grid[name], grid[name].get_group()]) for name in names]
    axes = rng.sample(range(grid.ndim), grid.ndim)
    pipeline = axes.pop() if rng.random() < 0.35 else None
    experts = {axis: [] for axis in axes if rng.random() < 0.3}
    model.pipeline = None if pipeline is None else groups[pipeline]

    for _ in range(rng.randint(1, 7)):
        shape = [rng.choice([1, 2, 3, 5, 8, 12]) for _ in range(rng.choice([0, 1, 2, 2, 2, 3]))]
        weight = model.weight(*shape, dtype=rng.choice(DTYPES), scale=rng.choice([0.1, 1, 10]))
        private = [axis for axis in experts if rng.random() < 0.5]
        owner = {axis: rng.randrange(grid.size(axis)) for axis in [*private, pipeline] if axis is not None}
        roles = {axis: rng.choice(["mesh", "mesh", "hand", "none"]) for axis in sorted(axes) if axis not in private}
        cuts = []
        for axis, dim in zip(
            [a for a in roles if roles[a] == "hand"], rng.sample(range(len(shape)), len(shape)), strict=False
        ):
            cuts.append((axis, dim, sorted(rng.randint(0, shape[dim]) for _ in range(grid.size(axis) - 1))))
        on_axes = tuple(names[axis] for axis in roles if roles[axis] == "mesh")
        on, ordinary = grid[on_axes] if on_axes else None, True
        if not owner and pipeline is None and not cuts and rng.random() < 0.3:  # a mesh unrelated to the grid
            ordinary = rng.random() < 0.6
            on = _mesh(rng.choice(_grid_shapes(world)), everyone if ordinary else everyone[1:] + everyone[:1])
        placements = [] if on is None else _placements(rng, on.shape, len(shape))

        fate = rng.choice(["plain"] * 5 + ["missing", "missing shard", "misplaced"])
        grad_placements, missing = None, fate == "missing"
        if missing:
            weight.grad.zero_()
        elif fate == "missing shard" and on is not None and not cuts:
            numbers = torch.arange(weight.grad.numel()).view(shape)
            lost = shard(numbers, placements, on.shape, [rng.randrange(size) for size in on.shape])
            weight.grad.view(-1)[lost.flatten()] = 0
            missing = torch.equal(lost, shard(numbers, placements, on.shape, on.get_coordinate()))
        elif fate == "misplaced" and on is not None and ordinary and not cuts and weight.grad.element_size() > 2:
            grad_placements = _gradient_placements(rng, on.shape, placements, len(shape))

        tied = pipeline is not None and rng.random() < 0.15
        if all(me[axis] == place or (tied and axis == pipeline) for axis, place in owner.items()):
            param = model.hold(weight, on, placements, cut=_cut_by_hand(cuts, me), grad_placements=grad_placements)
            if missing:
                param.grad = None
            if tied and me[pipeline] != owner[pipeline]:
                model.duplicates.append(param)
            model.splits += [Split([param], groups[axis], dim - len(shape) * (seed % 2)) for axis, dim, _ in cuts]
            for axis in private:
                experts[axis].append(param)
    model.splits += [Split(params, groups[axis]) for axis, params in experts.items()]
    return model


def check_seeds(seeds):
    for seed in seeds:
        for operation in OPERATIONS:
            try:
                draw(seed).check(operation)
            except Exception as error:
                raise AssertionError(f"seed {seed}, {operation}, on {dist.get_world_size()} ranks") from error
    return len(seeds)


def main(count):
    from random_layouts import check_seeds  # by the name that the ranks know it under

    worlds, batch = itertools.cycle([4, 2, 4, 6, 4, 3, 4, 8]), 25
    for start, world in zip(range(0, count, batch), worlds, strict=False):
        seeds = range(1000 + start, 1000 + min(start + batch, count))
        ranks.run(world, check_seeds, seeds, seconds=600)
        print(f"{start + len(seeds)} layouts agree with the oracle; the last {len(seeds)} on {world} ranks", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
