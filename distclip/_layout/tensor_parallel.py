"""Do some ranks work on the same batch, each with its own part of the model's layers?"""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from distclip._layout import dtensor
from distclip._layout.groups import Axis
from distclip._layout.parameters import LocalParameters
from distclip._layout.topology import Topology


def tensor_parallel_axis(local: LocalParameters, topology: Topology | None) -> Axis | None:
    """A group that shares parameters, although no wrapper averages gradients over it.

    Experts are spread over ranks too, but those ranks are data-parallel for the rest of the model.
    """
    samples: Iterable[Tensor] = local.params
    if dtensor.HIDDEN_SPEC not in local.marks:
        samples = dict(zip(dtensor.kinds_of_placement(local.params), local.params, strict=True)).values()
    shardings = set(map(dtensor.shown_sharding, samples))
    axes = [axis for each in shardings for axis in (*(cut.axis for cut in each.cuts), *each.copies)]
    if topology is not None:
        axes += [split._axis for split in topology._splits if split._dim is not None]
    if not axes:
        return None
    averaging = local.ask_adapters(lambda adapter: adapter.data_parallel_groups())
    data_parallel = {axis.members for groups in averaging for axis in groups}
    return next((axis for axis in axes if axis.size > 1 and not any(map(axis.members.issubset, data_parallel))), None)
