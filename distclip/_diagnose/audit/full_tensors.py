"""Join all ranks' shards into full tensors, and sort those into replica sets. The topology has no say in either."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from distclip._diagnose.audit.local_audit import AuditedShard, RankShards
from distclip._layout.fingerprints import Fingerprint, Fingerprints, joined, sets_of_copies
from distclip._util.graphs import components, grouped

_Item = TypeVar("_Item")
_FEW = 4  # Below this many elements, tensors come within rounding of each other by chance.


class FullTensor:
    replica_set: ReplicaSet | None = None  # None: its gradient is zero

    def __init__(self, shards: list[tuple[int, AuditedShard]]) -> None:
        self.shards = shards  # each with its rank
        self.rank, self.shard = shards[0]
        groups = {group for _, shard in shards for group in shard.groups.by_wrapper}
        self.ranks = {self.rank}.union(*groups)
        self.weight = joined([shard.weight for _, shard in shards])
        self.grad = joined([shard.grad for _, shard in shards])
        self.numel = math.prod(self.shard.shape)

    def fingerprints(self) -> Fingerprints:
        return Fingerprints(self.weight, self.grad)

    def has_trivial_weights(self) -> bool:
        """Whether they are what many tensors start with."""
        return self.weight.is_constant(self.numel) if self.numel > 1 else self.weight.total in (0, 1)

    def is_trivial(self) -> bool:
        """Whether a tensor that equals this one may well be another."""
        if self.numel == 1 and _is_round(self.weight) and _is_round(self.grad):
            return True
        return self.has_trivial_weights() and self.grad.is_constant(self.numel)


@dataclass(eq=False)
class ReplicaSet:
    full_tensors: list[FullTensor]
    is_doubtful: bool  # They agree, but that does not show them to be copies.

    @property
    def first(self) -> FullTensor:
        return self.full_tensors[0]


def full_tensors_of(all_ranks: Sequence[RankShards]) -> list[FullTensor]:
    """The ranks of a group list the tensors that it cuts in one order."""
    shards: list[tuple[int, AuditedShard]] = []
    links: list[list[Hashable]] = []
    for held in all_ranks:
        seen = Counter[Hashable]()
        for shard in held.shards:
            shards.append((held.rank, shard))
            links.append([numbered(seen, (group, shard.name, shard.shape)) for group in shard.groups.by_wrapper])
    return [FullTensor(found) for found in linked(shards, links)]


def replica_sets_of(full_tensors: Sequence[FullTensor]) -> list[ReplicaSet]:
    nonzero = [full for full in full_tensors if full.grad.square]
    sets = grouped(nonzero, lambda full: (full.shard.shape, full.weight, full.grad))
    # Equal names first: among all tensors of a shape, others could come between two copies.
    sets = _merged(sets, lambda full: (full.shard.shape, full.shard.name))
    sets = _merged(sets, lambda full: full.shard.shape)
    return [replica_set for alike in sets for replica_set in _one_copy_per_rank(alike)]


def numbered(seen: Counter[Hashable], key: Hashable) -> Hashable:
    """The key, with the count of its uses so far."""
    seen[key] += 1
    return key, seen[key]


def linked(items: Sequence[_Item], links: Sequence[Iterable[Hashable]]) -> list[list[_Item]]:
    """Join the items that have a link in common."""
    firsts = components(links)
    return [[items[index] for index in found] for found in grouped(range(len(items)), firsts.__getitem__)]


def _merged(sets: list[list[FullTensor]], key: Callable[[FullTensor], Hashable]) -> list[list[FullTensor]]:
    """Join the sets that have one key and differ only by rounding."""
    return [
        [full for alike in copies for full in alike]
        for candidates in grouped(sets, lambda alike: key(alike[0]))
        for copies in sets_of_copies(candidates, lambda alike: alike[0].fingerprints())
    ]


def _one_copy_per_rank(alike: list[FullTensor]) -> list[ReplicaSet]:
    """Equal tensors on one rank are different tensors, unless one is given as a duplicate."""
    alike.sort(key=lambda full: (full.rank, full.shard.position))
    first = alike[0]
    by_chance = first.numel < _FEW and any(full.fingerprints() != first.fingerprints() for full in alike)
    replica_sets: list[ReplicaSet] = []
    taken = Counter[int]()
    for full in alike:
        turn = 0
        if not full.shard.is_duplicate:
            turn = max(taken[rank] for rank in full.ranks)
            for rank in full.ranks:
                taken[rank] = turn + 1
        if turn == len(replica_sets):
            replica_sets.append(ReplicaSet([], is_doubtful=by_chance or first.is_trivial()))
        full.replica_set = replica_sets[turn]
        replica_sets[turn].full_tensors.append(full)
    return replica_sets


def _is_round(scalar: Fingerprint) -> bool:
    return (4 * abs(scalar.total)) % 1 == 0
