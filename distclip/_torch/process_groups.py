"""These functions read what torch keeps private about process groups, meshes and the job's key-value store."""

from __future__ import annotations

from typing import Any, cast

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torch.distributed import device_mesh
from torch.distributed.device_mesh import DeviceMesh

from distclip._torch.modes import compile_time_constant


def group_named(name: str) -> dist.ProcessGroup:
    return torch._C._distributed_c10d._resolve_process_group(cast(Any, name))


@compile_time_constant
def age(name: str) -> int:
    """How many groups this rank made before that one. Its name does not tell: under `device_id` it is a hash."""
    names = list(dist.distributed_c10d._world.pg_names.values())
    return names.index(cast(Any, name)) if name in names else -1


def backends(group: dist.ProcessGroup) -> dict[str, str]:
    """The name of the backend that serves each device type."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def root_mesh(mesh: DeviceMesh) -> DeviceMesh:
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    return cast(DeviceMesh, cast(Any, device_mesh)._mesh_resources.get_root_mesh(mesh))


def flattened_meshes(root: DeviceMesh) -> list[DeviceMesh]:
    if hasattr(root, "_flatten_mapping"):
        return list(root._flatten_mapping.values())
    return list(cast(Any, device_mesh)._mesh_resources.root_to_flatten_mapping.get(root, {}).values())


def live_group(name: str) -> dist.ProcessGroup | None:
    try:
        return group_named(name) if dist.is_initialized() else None
    except RuntimeError:
        return None


def default_store() -> Store:
    return dist.distributed_c10d._get_default_store()
