"""What the user declares about a layout, because the tensors do not show it."""

from __future__ import annotations

import operator
from collections.abc import Iterable

from distclip import _arguments
from distclip._arguments import Parameters
from distclip._layout.groups import Axis, Group, user_axis


class Split:
    """Parameters that the ranks of a group share out among themselves.

    Args:
        parameters: This rank's tensors or modules.
        group: A `ProcessGroup` or a 1-D `DeviceMesh` that holds this rank.
        dim: The dimension along which each rank holds a slice of the same tensors. With `None`, each rank holds whole
            tensors of its own, such as experts; a rank that has none still passes the `Split`, empty.
    """

    def __init__(self, parameters: Parameters, group: Group, dim: int | None = None) -> None:
        self._sources = _arguments.sources("A Split's parameters", parameters)
        self._axis = user_axis("the group of a Split", group)
        if dim is not None and not hasattr(dim, "__index__"):
            raise TypeError(f"A Split's dim must be an integer or None, not {dim!r}.")
        self._dim = None if dim is None else operator.index(dim)

    def __repr__(self) -> str:
        return f"Split({len(self._sources)} entries, ranks {sorted(self._axis.members)}, dim={self._dim})"


class Topology:
    """The parts of a layout that DTensor placements and FSDP wrappers do not describe.

    Args:
        pipeline: The group that joins this rank to its peers on the other stages.
        splits: Tensors that are cut by hand or private to a rank. Ranks of a stage list the groups in the same order.
        duplicates: This rank's copies of tied weights that another stage counts. They are scaled, not counted.
    """

    def __init__(
        self, pipeline: Group | None = None, splits: Iterable[Split] = (), duplicates: Parameters = ()
    ) -> None:
        stages = None if pipeline is None else user_axis("the pipeline group", pipeline)
        self._pipeline = stages if stages is not None and stages.size > 1 else None
        self._splits = [splits] if isinstance(splits, Split) else list(splits)
        self._duplicates = _arguments.sources("duplicates", duplicates)
        private: dict[frozenset[int], Axis] = {}
        for split in self._splits:
            if not isinstance(split, Split):
                raise TypeError(f"splits must hold Split objects, not {type(split).__name__}.")
            if stages is not None and stages.overlaps(split._axis):
                raise ValueError(
                    f"{split} runs across pipeline stages, so its parameters would be split twice over those ranks. "
                    "Give it a group that lies within one stage."
                )
            if split._dim is None and split._axis.size > 1:
                private.setdefault(split._axis.members, split._axis)
        self._private = tuple(private.values())

    def __repr__(self) -> str:
        stages = None if self._pipeline is None else sorted(self._pipeline.members)
        return f"Topology(pipeline={stages}, splits={self._splits}, duplicates={len(self._duplicates)} entries)"


def checked_topology(topology: Topology | None) -> Topology | None:
    if topology is not None and not isinstance(topology, Topology):
        raise TypeError(f"topology must be a distclip.Topology or None, not {type(topology).__name__}.")
    return topology
