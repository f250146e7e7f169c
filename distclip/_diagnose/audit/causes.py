"""This file explains why a norm leaves a replica set out or counts it again, and names the cure."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from distclip._diagnose.audit.declared_norms import DeclaredLayout, DeclaredNorm
from distclip._diagnose.audit.full_tensors import FullTensor, ReplicaSet
from distclip._diagnose.finding import Finding

_PIPELINE = "pass Topology(pipeline=group), with the group that joins each rank to its peers on the other stages"
_TIED = "; list tied weights in duplicates= on all stages but one"
_SLICES = "add Split(parameters, group, dim={dim}) to the topology's splits"
_PRIVATE = "add Split(parameters, group), without a dim, to the topology's splits"
_NOT_SLICES = "They are not slices: drop them from their Split with a dim, or give it the group that cuts them."
_NOT_STAGES = "If these ranks are replicas, drop Topology(pipeline=...), or give it the stages' group."
_AVERAGE = (
    "average the gradients over those ranks before you clip. Under DDP, run the last backward pass outside no_sync(); "
    "under sequence parallelism, sum the gradients of replicated weights over its group"
)


class _RankPair(NamedTuple):
    """A rank whose tensors a norm leaves out, beside the rank within the norm that is taken for its replica."""

    by_name: dict[str | int, FullTensor]  # on the rank within the norm
    shared: int  # tensors of which both have a copy
    may_be_stages: bool


def left_out(layout: DeclaredLayout, norm: DeclaredNorm, replica_sets: Iterable[ReplicaSet]) -> Iterator[Finding]:
    by_weights = {_weights_key(terms[0].full): terms[0].full for terms in norm.counted.values()}
    stages = {layout.all_ranks[rank].stage: rank for rank in layout.all_ranks[norm.rank].pipeline or ()}
    by_rank: dict[int, list[ReplicaSet]] = {}
    for replica_set in replica_sets:
        if replica_set in norm.duplicates:
            full = norm.duplicates[replica_set].full
            yield _needless_duplicate(replica_set, full, by_weights.get(_weights_key(full)))
        else:
            by_rank.setdefault(replica_set.first.rank, []).append(replica_set)
    undeclared = []
    for rank, missed in by_rank.items():
        pair = _pair(layout, stages.get(layout.all_ranks[rank].stage, norm.rank), rank, len(missed))
        matches = {replica_set: _with_same_weights(replica_set.first, pair, by_weights) for replica_set in missed}
        # LayerNorm's ones and zero biases are equal on all stages, and say nothing against the other tensors.
        has_nothing_in_common = not pair.shared and any(same_weights is None for same_weights in matches.values())
        for replica_set, same_weights in matches.items():
            if same_weights is None or (has_nothing_in_common and same_weights.has_trivial_weights()):
                undeclared.append((replica_set, pair))
            else:
                yield _unsynchronised(replica_set, same_weights, pair)
    dim = _slices_dim(undeclared)
    yield from (_undeclared(replica_set, pair, norm.rank, dim) for replica_set, pair in undeclared)


def counted_again(norm: DeclaredNorm, replica_sets: Iterable[ReplicaSet]) -> Iterator[Finding]:
    stages = [{term.stage for term in terms} for terms in norm.counted.values()]
    are_replicas = all(len(terms) > 1 for terms in stages)
    for replica_set in replica_sets:
        first, *others = norm.counted[replica_set]
        what = "There are copies of {names} on {ranks}, equal in weights and gradient, and each copy is counted."
        doubt = []
        if first.full.has_trivial_weights():
            doubt = ["If they are different tensors that start equal and get the same gradient, the topology is right."]
        tensors = {first.tensor}
        ranks = {first.stage}
        for other in others:
            if other.tensor in tensors:
                cures = [_NOT_SLICES]
            elif other.stage in ranks:
                cures = ["They are not private: drop them from their Split, or give it the group whose ranks differ."]
            else:
                cures = ["If they are tied weights, list them in Topology(duplicates=...) on all stages but one."]
                if are_replicas:
                    cures.insert(0, _NOT_STAGES)
            tensors.add(other.tensor)
            ranks.add(other.stage)
            labels = [first.full.shard.label, other.full.shard.label]
            yield Finding(what, tuple(cures), labels, first.full.ranks | other.full.ranks, hints=tuple(doubt))


def _needless_duplicate(replica_set: ReplicaSet, full: FullTensor, same_weights: FullTensor | None) -> Finding:
    copies = [full, *(other for other in replica_set.full_tensors if other.shard.is_duplicate)]
    names = [copy.shard.label for copy in copies]
    ranks = set[int]().union(*(copy.ranks for copy in copies))
    drop = "drop the entry from duplicates. One stage must count each tied weight"
    if same_weights is None:
        what = "On {ranks}, duplicates lists {names}, of which no rank counts a copy."
        return Finding(what, (f"To count it, {drop}.",), names, ranks)
    what = "On {ranks}, duplicates lists {names}. The same weights are counted on {others}, but with another gradient."
    cures = (
        "If they are tied, their gradients are not synchronised: sum them over the stages before you clip.",
        f"If they only start equal, {drop}.",
    )
    return Finding(what, cures, names, ranks, same_weights.ranks)


def _unsynchronised(replica_set: ReplicaSet, same_weights: FullTensor, pair: _RankPair) -> Finding:
    what = "The weights of {names} are the same on {others} as on {ranks}, but the gradients differ."
    full = replica_set.first
    groups = {group for _, shard in full.shards for group in shard.groups.replicas}
    if any(same_weights.rank in group for group in groups):
        cures = [f"They are replicas whose gradients are not synchronised: {_AVERAGE}."]
    else:
        cures = [
            f"If they are replicas, their gradients are not synchronised: {_AVERAGE}.",
            f"If they are experts that start equal, {_PRIVATE}; for slices, give it their dim.",
            *([f"If they are pipeline stages that start equal, {_PIPELINE}."] if pair.may_be_stages else []),
        ]
    return Finding(what, tuple(cures), [full.shard.label], _holders(replica_set), same_weights.ranks)


def _undeclared(replica_set: ReplicaSet, pair: _RankPair, norm_rank: int, dim: str) -> Finding:
    shard = replica_set.first.shard
    uneven = _uneven_dims(replica_set.first, pair)
    cures = [f"If the tensors are private to their ranks, as experts are, {_PRIVATE}."]
    hints = []
    if uneven is not None and shard.shape and len(uneven) < 2:
        hints.append(f"If they are slices cut by hand, {_SLICES.format(dim=dim)}.")
    if pair.may_be_stages and pair.shared:
        hints.append(f"If these ranks are pipeline stages, {_PIPELINE}{_TIED}.")
    elif pair.may_be_stages:
        cures.insert(0, f"If these ranks are pipeline stages, {_PIPELINE}.")
    if uneven == []:
        hints.append("If they should be replicas, they are not synchronised: start them equal, and average gradients.")
    what = "The norm on {others} leaves out {names} on {ranks}."
    return Finding(what, tuple(cures), [shard.label], _holders(replica_set), {norm_rank}, tuple(hints))


def _uneven_dims(full: FullTensor, pair: _RankPair) -> list[int] | None:
    """Where its shape differs from that of the tensor with its name. None if the two cannot be slices of one."""
    shape = full.shard.shape
    same_name = pair.by_name.get(_name_or_index(full))
    if same_name is None or len(same_name.shard.shape) != len(shape):
        return None
    return [dim for dim, size in enumerate(shape) if size != same_name.shard.shape[dim]]


def _slices_dim(undeclared: list[tuple[ReplicaSet, _RankPair]]) -> str:
    """Only slices of different sizes show it, and it is given only if it is the same for all."""
    dims: dict[str | int, set[int]] = {}
    for replica_set, pair in undeclared:
        dims.setdefault(_name_or_index(replica_set.first), set()).update(_uneven_dims(replica_set.first, pair) or ())
    shown = {str(min(some)) if len(some) == 1 else "..." for some in dims.values()}
    return shown.pop() if len(shown) == 1 else "..."


def _name_or_index(full: FullTensor) -> str | int:
    return full.shard.name or full.shard.position


def _pair(layout: DeclaredLayout, peer: int, rank: int, missed: int) -> _RankPair:
    ours = layout.held_by(peer)
    theirs = layout.held_by(rank)
    full_tensors = [full for tensor in ours for full in tensor.full_tensors if peer in full.ranks]
    replica_sets = {full.replica_set for full in full_tensors} - {None}
    shared = sum(
        full.replica_set in replica_sets for tensor in theirs for full in tensor.full_tensors if rank in full.ranks
    )
    # Stages never shard a tensor between them, and they tie only a few.
    may_be_stages = layout.all_ranks[rank].pipeline is None and set(ours).isdisjoint(theirs) and shared <= 2 * missed
    return _RankPair({_name_or_index(full): full for full in full_tensors}, shared, may_be_stages)


def _with_same_weights(full: FullTensor, pair: _RankPair, by_weights: dict[Hashable, FullTensor]) -> FullTensor | None:
    """A full tensor within the norm that has the same weights."""
    same_name = pair.by_name.get(_name_or_index(full))
    if same_name is not None and same_name.shard.shape == full.shard.shape and same_name.weight.is_near(full.weight):
        return same_name
    return None if full.has_trivial_weights() else by_weights.get(_weights_key(full))


def _weights_key(full: FullTensor) -> Hashable:
    return full.shard.shape, f"{full.weight.square:.8g} {full.weight.projections[0]:.8g}"


def _holders(replica_set: ReplicaSet) -> set[int]:
    return set[int]().union(*(full.ranks for full in replica_set.full_tensors))
