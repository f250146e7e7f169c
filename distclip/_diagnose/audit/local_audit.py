"""Here one rank describes its shards, and takes the norm that distclip's plan makes of them. No value is changed."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from distclip._engine.messages import Messages
from distclip._engine.protocol import Needs
from distclip._layout.dtensor import is_elsewhere
from distclip._layout.fingerprints import Fingerprint, fingerprint, is_frozen, weight_fingerprint
from distclip._layout.local_tensors import misplaced_parameters
from distclip._layout.rows import Key, Row, holder_of
from distclip._layout.sharding import Axis, Sharding
from distclip._layout.table import ParameterTable
from distclip._layout.walk import unique
from distclip._reduce import exchange
from distclip._reduce.redistribute import check_gradient, put_in_place_

Ranks: TypeAlias = Sequence[int]  # a group's, sorted


class ShardGroups(NamedTuple):
    """A `Sharding` as other ranks can read it."""

    by_wrapper: tuple[Ranks, ...] = ()  # the groups over which DTensor or FSDP1 cuts it
    replicas: tuple[Ranks, ...] = ()  # and those over which they replicate it
    by_hand: tuple[Ranks, ...] = ()
    private: tuple[int, ...] = ()  # indices into `RankShards.private`
    home: Ranks | None = None


class AuditedShard(NamedTuple):
    name: str | None
    position: int  # in the rank's list
    shape: tuple[int, ...]
    groups: ShardGroups
    weight: Fingerprint
    grad: Fingerprint
    is_duplicate: bool = False
    times_listed: int = 1

    @property
    def label(self) -> str:
        return self.name or f"parameter {self.position} of shape {self.shape}"


class RankShards(NamedTuple):
    """What a rank sends to the one that judges."""

    rank: int
    shards: list[AuditedShard]
    norm: float | None  # None: the ranks' messages do not match, so none was sent
    pipeline: Ranks | None = None
    stage: int = 0
    private: tuple[Ranks, ...] = ()
    outside: frozenset[Ranks | None] = frozenset()  # the homes of its DTensors that it has no part of


class PlannedMessages(NamedTuple):
    """The messages that a rank would send over each group."""

    norm: dict[Ranks, list[int]]  # their lengths
    gradients: dict[Ranks, list[str]]  # those that must be redistributed


class LocalAudit:
    """This rank's part. Making one is local, and fails wherever a clipping call would."""

    def __init__(self, table: ParameterTable) -> None:
        self.table = table
        self._messages = Messages(table, Needs())
        self._shardings = {id(param): key for key, params in table.buckets.items() for param in params}
        self._misplaced = misplaced_parameters(unique(table.params))
        for param in self._misplaced:
            check_gradient(param)
        if len(self._misplaced) > 1 or any(sharding.cuts for sharding in table.buckets):
            table.require_order("an audit must match each tensor's shards")
        self._weights: dict[Key, Fingerprint] = {}
        self._grads: dict[Key, Fingerprint] = {}
        moving = set(map(id, self._misplaced))
        for param in unique(table.params):
            if id(param) not in moving:
                self._read(param)

    def _read(self, param: Tensor) -> None:
        cuts = [cut for cut in self._shardings[id(param)].cuts if not cut.is_by_hand]
        if is_frozen(param) or is_elsewhere(param):
            return
        for row in self.table.rows_of([param]):
            grad = fingerprint(row.grad, row, cuts)
            if grad is None:  # The true norm would lack it.
                raise TypeError(
                    f"An audit reads each gradient in slices, which a {type(row.grad).__name__} does not allow; "
                    "audit the model with plain gradients."
                )
            self._weights[row.key] = weight_fingerprint(row, cuts)
            self._grads[row.key] = grad

    def planned_messages(self) -> PlannedMessages:
        found = PlannedMessages({}, {})
        for axis, cells in self._messages.plan.messages:
            found.norm.setdefault(_ranks(axis.members), []).append(sum(1 + (cell.use != "take") for cell in cells))
        for param in self._misplaced:
            grad = param.grad
            assert isinstance(grad, DTensor)
            if is_elsewhere(grad):
                continue
            for dim in range(grad.device_mesh.ndim):
                members = torch.distributed.get_process_group_ranks(grad.device_mesh.get_group(dim))
                if not isinstance(param, DTensor) or param.placements[dim] != grad.placements[dim]:
                    found.gradients.setdefault(_ranks(frozenset(members)), []).append(str(grad.placements))
        return found

    def spanned(self) -> set[int]:
        """The ranks whose gradients this one's norm adds to its own."""
        table = self.table
        axes = [*{cut.axis for sharding in table.buckets for cut in sharding.cuts}, *table.private]
        return set[int]().union(*(axis.members for axis in [*axes, *filter(None, [table.pipeline])]))

    def read_misplaced(self) -> None:
        """This communicates. Each gradient is put back before the next is redistributed."""
        for param in self._misplaced:
            grad = param.grad
            try:
                put_in_place_([param])
                self._read(param)
            finally:
                param.grad = grad

    def norm(self) -> float:
        """This sends a clipping call's messages, with the sums of squares that the fingerprints hold."""
        table = self.table
        messages = self._messages
        squares = [
            sum(self._grads[row.key].square for row in self._held(params) if id(row.param) not in table.duplicates)
            for params in table.buckets.values()
        ]
        spare = sum(grad.square for key, grad in self._grads.items() if holder_of(key) in table.duplicates)
        local = torch.tensor([*(squares or [0]), spare], dtype=torch.float64, device=table.result_device())
        *shares, uncounted = local.split(1)
        sums = exchange.reduce(messages.plan, len(messages.shares), exchange.Shares(shares, [uncounted]), "sum")
        return float(sums.total.sqrt())

    def _held(self, params: list[Tensor]) -> Iterator[Row]:
        return (row for row in self.table.rows_of(params) if row.key in self._grads)

    def shards(self, norm: float | None) -> RankShards:
        table = self.table
        names = table.distinct_names()
        groups_of = {sharding: _groups_of(sharding, table.private) for sharding in table.buckets}
        times_listed = Counter(map(id, table.params))
        shards = []
        outside = set()
        for index, param in enumerate(unique(table.params)):
            groups = groups_of[self._shardings[id(param)]]
            if is_elsewhere(param):
                outside.add(groups.home)
                continue
            for row in table.rows_of([param]):
                shard = AuditedShard(
                    name=names.get(row.key),
                    position=index,
                    shape=tuple(row.shape),
                    groups=groups,
                    weight=self._weights.get(row.key, Fingerprint()),
                    grad=self._grads.get(row.key, Fingerprint()),
                    is_duplicate=id(param) in table.duplicates,
                    times_listed=times_listed[id(param)],
                )
                shards.append(shard)
        return RankShards(
            rank=exchange.this_rank(),
            shards=shards,
            norm=norm,
            pipeline=None if table.pipeline is None else _ranks(table.pipeline.members),
            stage=0 if table.pipeline is None else table.pipeline.position,
            private=tuple(_ranks(axis.members) for axis in table.private),
            outside=frozenset(outside - {None}),
        )


def _groups_of(sharding: Sharding, private: tuple[Axis, ...]) -> ShardGroups:
    return ShardGroups(
        by_wrapper=tuple(_ranks(cut.axis.members) for cut in sharding.cuts if not cut.is_by_hand),
        replicas=tuple(_ranks(axis.members) for axis in sharding.copies),
        by_hand=tuple(_ranks(cut.axis.members) for cut in sharding.cuts if cut.is_by_hand),
        private=tuple(map(private.index, sharding.private)),
        home=None if sharding.home is None else _ranks(sharding.home),
    )


@functools.lru_cache(maxsize=64)
def _ranks(members: frozenset[int]) -> Ranks:
    """Evenly spaced ranks, as nearly all groups have, are a range: its size and its hash do not grow with the group."""
    ranks = sorted(members)
    even = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0]) if len(ranks) > 1 else range(0)
    return even if list(even) == ranks else tuple(ranks)
