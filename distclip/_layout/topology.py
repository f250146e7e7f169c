"""With a `Topology` and its `Split`s, the user declares the parts of a layout that the tensors do not show."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from distclip._layout.sharding import Axis, GroupOrMesh, user_axis
from distclip._layout.sources import SETS, Parameters, lasting_sources, unordered
from distclip._pickles import reads_old_pickles
from distclip._torch import process_groups
from distclip._util.arguments import whole_number


class _OnAGroup:
    """An axis only names its group, and after a restart that name is another group's. This tells the two apart."""

    _group: weakref.ref[dist.ProcessGroup] | None = None  # A copy has none, and can compare only the ranks.

    def _remember(self, axis: Axis) -> None:
        self._group = weakref.ref(process_groups.group_named(axis.name))

    def _require(self, axis: Axis) -> None:
        group = process_groups.live_group(axis.name)
        if self._group is not None:
            is_ours = group is not None and self._group() is group
        else:
            is_ours = group is not None and set(dist.get_process_group_ranks(group)) == axis.members
        if not is_ours:
            raise RuntimeError(
                f"The topology's group of ranks {sorted(axis.members)} has been destroyed; "
                "make the Topology and its Splits again from the new groups."
            )


@reads_old_pickles
class Split(_OnAGroup):
    """Parameters that the ranks of a group share out among themselves.

    Without `use_orig_params`, an FSDP1 flat parameter is declared whole or not at all.

    Args:
        parameters: This rank's tensors or modules.
        group: A `ProcessGroup` or a 1-D `DeviceMesh` that holds this rank.
        dim: The dimension along which each rank holds a slice of the same tensors. With `None`, each rank holds whole
            tensors of its own, such as experts; a rank that has none still passes the `Split`, empty.

    Example:
        >>> import torch, torch.distributed as dist, distclip
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> distclip.Split(torch.nn.Linear(4, 2), dist.group.WORLD, dim=0)  # This rank's rows of a larger layer.
        Split(1 entries, ranks [0], dim=0)
        >>> dist.destroy_process_group()
    """

    def __init__(self, parameters: Parameters, group: GroupOrMesh, dim: int | None = None) -> None:
        self._sources = lasting_sources("A Split's parameters", parameters)
        self._axis = user_axis("the group of a Split", group)
        self._remember(self._axis)
        self._dim = None if dim is None else whole_number("A Split's dim", dim)

    def __getstate__(self) -> dict[str, Any]:
        return {"parameters": self._sources, "group": self._axis.as_dict(), "dim": self._dim}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._sources = state["parameters"]
        self._axis = Axis.from_dict(state["group"])
        self._dim = state["dim"]

    def _sort_key(self) -> tuple[bool, int, int]:
        """A key that is the same on all ranks."""
        return self._dim is None, self._dim or 0, self._axis.size

    def __repr__(self) -> str:
        return f"Split({len(self._sources)} entries, ranks {sorted(self._axis.members)}, dim={self._dim})"


@reads_old_pickles
class Topology(_OnAGroup):
    """The parts of a layout that DTensor placements and FSDP wrappers do not describe.

    Args:
        pipeline: The group that joins this rank to its peers on the other stages.
        splits: Tensors that are cut by hand or private to a rank. Ranks of a stage list the groups in the same order.
        duplicates: This rank's copies of tied weights that another stage counts. They are scaled, not counted.

    Example:
        >>> import torch, distclip
        >>> own, tied = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
        >>> (3 * own + 4 * tied).backward()
        >>> distclip.clip_grad_norm_([own, tied], 1.0, topology=distclip.Topology(duplicates=[tied]))
        tensor(3.)
    """

    def __init__(
        self, pipeline: GroupOrMesh | None = None, splits: Iterable[Split] = (), duplicates: Parameters = ()
    ) -> None:
        stages = None if pipeline is None else user_axis("the pipeline group", pipeline)
        self._pipeline = stages if stages is not None and stages.size > 1 else None
        if self._pipeline is not None:
            self._remember(self._pipeline)
        self._splits: list[Split] = [splits] if isinstance(splits, Split) else list(splits)
        self._duplicates = lasting_sources("duplicates", duplicates)
        for split in self._splits:
            if not isinstance(split, Split):
                raise TypeError(f"splits must hold Split objects, not {type(split).__name__}.")
            if stages is not None and stages.overlaps(split._axis):
                raise ValueError(
                    f"{split} runs across pipeline stages, so its parameters would be split twice over those ranks. "
                    "Give it a group that lies within one stage."
                )
        self._private = _private_groups(self._splits)
        if isinstance(splits, SETS):
            self._splits.sort(key=Split._sort_key)
            kinds = {(split._sort_key(), split._axis.members) for split in self._splits if split._axis.size > 1}
            if len(self._private) > 1 or len(kinds) > len({key for key, _ in kinds}):
                raise unordered("splits", "all ranks must visit its groups in one order")

    def __getstate__(self) -> dict[str, Any]:
        pipeline = None if self._pipeline is None else self._pipeline.as_dict()
        return {"pipeline": pipeline, "splits": self._splits, "duplicates": self._duplicates}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._pipeline = None if state["pipeline"] is None else Axis.from_dict(state["pipeline"])
        self._splits = state["splits"]
        self._duplicates = state["duplicates"]
        self._private = _private_groups(self._splits)

    def _require_groups(self) -> None:
        if torch.compiler.is_compiling():
            return
        if self._pipeline is not None:
            self._require(self._pipeline)
        for split in self._splits:
            split._require(split._axis)

    def __repr__(self) -> str:
        stages = None if self._pipeline is None else sorted(self._pipeline.members)
        return f"Topology(pipeline={stages}, splits={self._splits}, duplicates={len(self._duplicates)} entries)"


def _private_groups(splits: list[Split]) -> tuple[Axis, ...]:
    private: dict[frozenset[int], Axis] = {}
    for split in splits:
        if split._dim is None and split._axis.size > 1:
            private.setdefault(split._axis.members, split._axis)
    return tuple(private.values())


def checked_topology(topology: Topology | None) -> Topology | None:
    if topology is not None and not isinstance(topology, Topology):
        raise TypeError(f"topology must be a distclip.Topology or None, not {type(topology).__name__}.")
    return topology
