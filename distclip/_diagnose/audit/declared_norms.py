"""This file works out which full tensors each rank's norm adds up, if the topology is taken at its word."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from distclip._diagnose.audit.full_tensors import FullTensor, ReplicaSet, linked, numbered
from distclip._diagnose.audit.local_audit import Ranks, RankShards


class DeclaredTensor:
    """One tensor of the model, as the topology has it: a full tensor, or those that are slices of it."""

    def __init__(self, full_tensors: list[FullTensor]) -> None:
        self.full_tensors = full_tensors
        groups = {group for full in full_tensors for _, shard in full.shards for group in shard.groups.by_hand}
        self.ranks = set[int]().union(*groups, *(full.ranks for full in full_tensors))


class Term(NamedTuple):
    """A full tensor within a rank's norm."""

    full: FullTensor
    tensor: DeclaredTensor
    stage: int  # the rank that brings it into the pipeline's message


class DeclaredNorm(NamedTuple):
    """What a rank's norm adds up, and what it leaves out as a duplicate."""

    rank: int
    counted: dict[ReplicaSet, list[Term]]
    duplicates: dict[ReplicaSet, Term]
    outside: set[Ranks | None]  # the homes of DTensors that only the plan can bring into this norm


class DeclaredLayout:
    def __init__(self, all_ranks: Sequence[RankShards], full_tensors: Sequence[FullTensor]) -> None:
        self.all_ranks = {held.rank: held for held in all_ranks}
        self.tensors = _declared(all_ranks, full_tensors)
        self._held: dict[int, dict[tuple[int, ...], list[DeclaredTensor]]] = {rank: {} for rank in self.all_ranks}
        for tensor in self.tensors:
            for rank in tensor.ranks:
                self._held[rank].setdefault(tensor.full_tensors[0].shard.groups.private, []).append(tensor)
        self._scopes = sorted({scope for by_scope in self._held.values() for scope in by_scope})

    def held_by(self, rank: int) -> list[DeclaredTensor]:
        return [tensor for tensors in self._held[rank].values() for tensor in tensors]

    def norm_of(self, rank: int) -> DeclaredNorm:
        norm = DeclaredNorm(rank, counted={}, duplicates={}, outside=set())
        for stage in self.all_ranks[rank].pipeline or [rank]:
            norm.outside.update(self.all_ranks[stage].outside)
            for scope in self._scopes:
                owners = [stage]
                for index in scope:
                    owners = [peer for owner in owners for peer in self._peers(owner, index)]
                for tensor in (tensor for owner in owners for tensor in self._held[owner].get(scope, ())):
                    for full in tensor.full_tensors:
                        if full.replica_set is not None and full.shard.is_duplicate:
                            norm.duplicates.setdefault(full.replica_set, Term(full, tensor, stage))
                        elif full.replica_set is not None:
                            norm.counted.setdefault(full.replica_set, []).append(Term(full, tensor, stage))
        return norm

    def ranks_with_distinct_norms(self, replica_sets: Sequence[ReplicaSet]) -> list[int]:
        """A rank for each different norm. Norms are told apart by sums of tags, since listing all is quadratic."""
        draw = random.Random(0).getrandbits
        tags: dict[ReplicaSet | None, int] = {None: 0, **{replica_set: draw(64) for replica_set in replica_sets}}
        sums = {
            tensor: sum(tags[full.replica_set] for full in tensor.full_tensors if not full.shard.is_duplicate)
            for tensor in self.tensors
        }
        totals = dict.fromkeys(self.all_ranks, 0)
        for scope in self._scopes:
            shares = {rank: sum(sums[tensor] for tensor in held.get(scope, ())) for rank, held in self._held.items()}
            for index in reversed(scope):
                shares = _summed(shares, {rank: self._peers(rank, index) for rank in shares})
            totals = {rank: total + shares[rank] for rank, total in totals.items()}
        firsts: dict[int, int] = {}
        pipelines = {rank: held.pipeline or (rank,) for rank, held in self.all_ranks.items()}
        for rank, total in _summed(totals, pipelines).items():
            firsts.setdefault(total, rank)
        return list(firsts.values())

    def _peers(self, rank: int, index: int) -> Ranks:
        private = self.all_ranks[rank].private
        return private[index] if index < len(private) else (rank,)


def _summed(values: dict[int, int], groups: dict[int, Ranks]) -> dict[int, int]:
    sums = {group: sum(values[rank] for rank in group) for group in set(groups.values())}
    return {rank: sums[group] for rank, group in groups.items()}


def _declared(all_ranks: Sequence[RankShards], full_tensors: Sequence[FullTensor]) -> list[DeclaredTensor]:
    links: dict[int, list[Hashable]] = {}
    for held in all_ranks:
        seen = Counter[Hashable]()
        for shard in held.shards:
            links[id(shard)] = [numbered(seen, (group, shard.groups.private)) for group in shard.groups.by_hand]
    joints = [[link for _, shard in full.shards for link in links[id(shard)]] for full in full_tensors]
    return [DeclaredTensor(found) for found in linked(full_tensors, joints)]
