"""This file recognises two layouts: an undeclared pipeline spoils a norm, and tensor parallelism forbids dropping."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from distclip._layout import dtensor
from distclip._layout.parameters import LocalParameters
from distclip._layout.sharding import Axis
from distclip._layout.table import ParameterTable
from distclip._layout.topology import Topology

_MOST_REMEMBERED = 1_000_000
_outside_stages: set[int] = set()  # the ids of the parameters that a search has not found in one


def refuse_undeclared_pipeline(table: ParameterTable) -> None:
    """Raise if a call that clips by a total norm would take one stage's for the model's."""
    if torch.compiler.is_compiling() or table.topology is not None or "torch.distributed.pipelining" not in sys.modules:
        return
    if not dist.is_initialized() or dist.get_world_size() == 1 or table.ids <= _outside_stages:
        return
    if lies_in_a_stage(table):
        gc.collect()  # The stage may be garbage.
        if lies_in_a_stage(table):
            raise ValueError(
                "These parameters are one stage of a pipeline, so their own norm is not the model's. Pass "
                "topology=distclip.Topology(pipeline=group), with the group that the PipelineStage was given, or "
                "torch.distributed.group.WORLD if it got none. To clip each stage by itself, pass distclip.Topology()."
            )
    if len(_outside_stages) > _MOST_REMEMBERED:
        _outside_stages.clear()
    _outside_stages.update(table.ids)


def lies_in_a_stage(local: LocalParameters) -> bool:
    """torch's stages leave no mark on their modules, so this searches the heap. It needs torch's pipelining loaded."""
    base = sys.modules["torch.distributed.pipelining.stage"]._PipelineStageBase
    stages = [vars(each) for each in gc.get_objects() if issubclass(type(each), base)]
    parts = [stage["submod"] for stage in stages if stage.get("group_size", 1) > 1]
    return not local.ids.isdisjoint(LocalParameters(parts).ids)


def tensor_parallel_axis(local: LocalParameters, topology: Topology | None) -> Axis | None:
    """A group that shares parameters, although no wrapper averages gradients over it.

    Experts are spread over ranks too, but those ranks are data-parallel for the rest of the model.
    """
    samples: Iterable[Tensor] = local.params
    if dtensor.HIDDEN_SPEC not in local.marks:
        samples = dict(zip(dtensor.kinds_of_placement(local.params), local.params, strict=True)).values()
    shardings = set(map(dtensor.shown_sharding, samples))
    axes: list[Axis] = []
    for sharding in shardings:
        axes += [*(cut.axis for cut in sharding.cuts), *sharding.copies]
    if topology is not None:
        axes += [split._axis for split in topology._splits if split._dim is not None]
    if not axes:
        return None
    averaging = local.ask_adapters(lambda adapter: adapter.data_parallel_groups())
    data_parallel = {axis.members for groups in averaging for axis in groups}
    return next((axis for axis in axes if axis.size > 1 and not any(map(axis.members.issubset, data_parallel))), None)
