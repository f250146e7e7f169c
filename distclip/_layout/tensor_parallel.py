"""Do some ranks work on the same batch, each with its own part of the model's layers?"""

from __future__ import annotations

from distclip._layout import ddp, dtensor
from distclip._layout.declared import shown_sharding
from distclip._layout.groups import Axis, group_axis, mesh_facts
from distclip._layout.table import ParameterTable


def tensor_parallel_axis(table: ParameterTable) -> Axis | None:
    """A group that shares parameters, although no wrapper averages gradients over it. The table may be a local one.

    Experts are spread over ranks too, but those ranks are data-parallel for the rest of the model.
    """
    samples = dict(zip(dtensor.kinds_of_placement(table.params), table.params, strict=True)).values()
    shardings = set(map(shown_sharding, table.params if ddp.MARK in table.marks else samples))
    axes = [axis for each in shardings for axis in (*(cut.axis for cut in each.cuts), *each.copies)]
    axes += [split._axis for split in (table.topology._splits if table.topology else ()) if split._dim is not None]
    if not axes:
        return None
    averaging = [axis for mesh in table.fsdp2.meshes() for axis in mesh_facts(mesh).axes]
    averaging += [group_axis(wrapper.process_group) for wrapper in ddp.wrappers([*table.submodules, *table.within])]
    data_parallel = {axis.members for axis in averaging}
    return next((axis for axis in axes if axis.size > 1 and not any(map(axis.members.issubset, data_parallel))), None)
