"""A `Sharding` says which ranks split a tensor and along which dimension, and an `Axis` stands for their group.

Both only name their groups and hold no torch object, so plans made from them can be cached without keeping a model
or a group alive, and `torch.compile` can treat them as constants.
"""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement

from distclip._torch import process_groups
from distclip._torch.modes import compile_time_constant, real_tensors

GroupOrMesh: TypeAlias = dist.ProcessGroup | DeviceMesh


class Axis(NamedTuple):
    """A process group, seen from this rank."""

    name: str
    members: frozenset[int]  # empty on a rank outside the mesh
    size: int
    position: int  # this rank's
    device_type: str | None = None  # where its messages live, if the layout says
    is_world: bool = False
    siblings: frozenset[frozenset[int]] | None = None  # the groups of all ranks along this axis, if known
    wider: tuple[Axis, ...] = ()  # other groups of the same mesh, which might span several axes at once

    def overlaps(self, other: Axis) -> bool:
        return len(self.members & other.members) > 1

    def as_dict(self) -> dict[str, Any]:
        """The fields in plain types, for a pickle."""
        return self._asdict() | {"wider": [axis.as_dict() for axis in self.wider]}

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> Axis:
        return Axis(**fields)._replace(wider=tuple(map(Axis.from_dict, fields["wider"])))


class Cut(NamedTuple):
    """A tensor is cut along `dim` over the ranks of `axis`."""

    axis: Axis
    dim: int | None  # None: FSDP1 cuts the flattened tensor
    stripes: int | None = None  # of a DTensor's shard. None: the other ranks' sizes are unknown

    @property
    def is_by_hand(self) -> bool:
        return self.dim is not None and self.stripes is None


class Sharding(NamedTuple):
    """How a tensor is spread over ranks. The default is a plain, replicated tensor."""

    cuts: tuple[Cut, ...] = ()
    copies: tuple[Axis, ...] = ()  # groups that are known to hold replicas
    private: tuple[Axis, ...] = ()  # groups whose ranks hold different tensors
    home: frozenset[int] | None = None  # the ranks of its mesh, if that leaves some out

    def sort_key(self) -> tuple[object, ...]:
        """A key that sorts shardings alike on all ranks, for tensors that come in no agreed order."""
        axes = [*(cut.axis for cut in self.cuts), *self.copies, *self.private]
        groups = [(axis.size, sorted(map(sorted, axis.siblings or ()))) for axis in axes]
        dims = [(cut.dim is None, cut.dim or 0, cut.stripes or 0) for cut in self.cuts]
        # Two meshes may have the same ranks. All ranks have made their groups in one order.
        ages = [process_groups.age(axis.name) if axis.siblings else -1 for axis in axes]
        return groups, dims, len(self.private), sorted(self.home or ()), ages

    def refuse_second_split(self, axis: Axis, label: str) -> None:
        for other in (*(cut.axis for cut in self.cuts), *self.private):
            if axis.overlaps(other):
                raise ValueError(
                    f"A parameter is split twice over ranks {sorted(axis.members & other.members)}: by {label}, and by "
                    "its placements, its FSDP wrapper or another Split. Declare only what the tensors do not show."
                )


PLAIN = Sharding()


@compile_time_constant
def group_axis(group: dist.ProcessGroup, device_type: str | None = None) -> Axis:
    members = frozenset(dist.get_process_group_ranks(group))
    world = dist.get_world_size()
    is_world = len(members) == world
    # The groups along an axis are of one size, so a bare group tells the others' if there is room for at most one.
    known = is_world or 2 * len(members) == world
    siblings = frozenset(filter(None, [members, frozenset(range(world)) - members])) if known else None
    return Axis(group.group_name, members, len(members), dist.get_rank(group), device_type, is_world, siblings)


def user_axis(name: str, group: GroupOrMesh) -> Axis:
    """Check and describe a group that the user passed."""
    if isinstance(group, DeviceMesh):
        if group.get_coordinate() is not None:
            if group.ndim != 1:
                raise ValueError(f"{name} is a mesh of {group.ndim} dimensions; pass one of them, as in mesh['pp'].")
            return mesh_facts(group).axes[0]
    elif isinstance(group, dist.ProcessGroup):
        if dist.get_rank(group) >= 0:
            return group_axis(group)
    elif not isinstance(group, int) or group != dist.GroupMember.NON_GROUP_MEMBER:
        raise TypeError(f"{name} must be a ProcessGroup or a 1-D DeviceMesh, not {type(group).__name__}.")
    raise ValueError(f"Rank {dist.get_rank()} is not in {name}; on each rank, pass the group that holds that rank.")


@compile_time_constant
def message_device_type(group_name: str, preferred: str | None) -> str | None:
    """Where a group's messages must be, or None if it takes them anywhere.

    The gradients have no say: ranks that chose different devices could wait in different backends.
    """
    backends = process_groups.backends(process_groups.group_named(group_name))
    if set(backends.values()) == {"fake"}:
        return None
    if preferred in backends:
        return preferred
    return next((kind for kind, backend in backends.items() if backend != backends.get("cpu")), "cpu")


@dataclass
class MeshFacts:
    axes: list[Axis]
    home: frozenset[int] | None
    flattenings: int
    shardings: dict[tuple[Placement, ...], Sharding] = field(default_factory=dict)


# The keys are ids, because meshes that compare equal may have different process groups.
_MESHES: dict[int, MeshFacts] = {}


def mesh_facts(mesh: DeviceMesh) -> MeshFacts:
    root = process_groups.root_mesh(mesh)
    flattened = process_groups.flattened_meshes(root)
    facts = _MESHES.get(id(mesh))
    if facts is None:
        weakref.finalize(mesh, _MESHES.pop, id(mesh), None)
    # A mesh flattened later changes the plan. All ranks must see that, whenever they first came here.
    if facts is None or facts.flattenings != len(flattened):
        with real_tensors():
            order = tuple(root.mesh.flatten().tolist())
            axes = [_mesh_axis(mesh, dim, root, order) for dim in range(mesh.ndim)]
        home = frozenset(order) if len(order) < dist.get_world_size() else None
        facts = _MESHES[id(mesh)] = MeshFacts(axes, home, len(flattened))
    return facts


def _mesh_axis(mesh: DeviceMesh, dim: int, root: DeviceMesh, order: tuple[int, ...]) -> Axis:
    size = mesh.size(dim)
    first_group = mesh.mesh.movedim(dim, -1).reshape(-1, size)[0]
    siblings = _tile(order, tuple(first_group.tolist()))
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return Axis(f"outside {id(root)}", frozenset(), size, 0, siblings=siblings)
    group = mesh.get_group(dim)
    others = [
        *root.get_all_groups(),
        *(flat.get_group() for flat in process_groups.flattened_meshes(root)),
        dist.group.WORLD,
    ]
    backend = process_groups.backends(group).get(mesh.device_type)
    wider = tuple(
        group_axis(other, mesh.device_type)
        for other in others
        if other is not None and other.size() > size and process_groups.backends(other).get(mesh.device_type) == backend
    )
    axis = group_axis(group, mesh.device_type)
    return _shared(axis._replace(position=coordinate[dim], siblings=siblings, wider=wider))


@functools.lru_cache(maxsize=256)
def _shared(axis: Axis) -> Axis:
    """One object for equal axes: FSDP2 may build a mesh for each parameter, and identity is the quick comparison."""
    return axis


@functools.lru_cache(maxsize=64)
def _tile(order: tuple[int, ...], row: tuple[int, ...]) -> frozenset[frozenset[int]] | None:
    """All groups along an axis, from one of them. A sub-mesh is a strided view of its root, so they repeat."""
    position = {rank: index for index, rank in enumerate(order)}
    if not position.keys() >= set(row):
        return None
    first = min(position[rank] for rank in row)
    steps = [position[rank] - first for rank in row]
    free = set(range(len(order)))
    tiles = []
    for start in range(len(order)):
        if start in free:
            tile = {start + step for step in steps}
            if not tile <= free:
                return None
            free -= tile
            tiles.append(frozenset(order[index] for index in tile))
    return frozenset(tiles)
