"""From the families that a view leaves out, or counts again, to the causes and their cures."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from distclip._diagnose.audit.census import Family, Whole
from distclip._diagnose.audit.views import View, Views
from distclip._diagnose.finding import Finding

_PIPELINE = "pass Topology(pipeline=group), with the group that joins each rank to its peers on the other stages"
_TIED = "; list tied weights in duplicates= on all stages but one"
_SLICES = "add Split(parameters, group, dim={dim}) to the topology's splits"
_PRIVATE = "add Split(parameters, group), without a dim, to the topology's splits"
_AVERAGE = (
    "average the gradients over those ranks before you clip. Under DDP, run the last backward pass outside no_sync(); "
    "under sequence parallelism, sum the gradients of replicated weights over its group"
)


class _Pair(NamedTuple):
    """A rank whose tensors a view leaves out, beside the rank of the view that it passes for a replica of."""

    namesakes: dict[str | int, Whole]  # on the rank of the view
    shared: int  # tensors of which both have a copy
    may_be_stages: bool


def left_out(views: Views, view: View, families: Iterable[Family]) -> Iterator[Finding]:
    seen = {_weights_key(found[0].whole): found[0].whole for found in view.counted.values()}
    stages = {views.statements[rank].stage: rank for rank in views.statements[view.rank].pipeline or ()}
    by_rank: dict[int, list[Family]] = {}
    for family in families:
        if family in view.duplicates:
            whole = view.duplicates[family].whole
            yield _needless_duplicate(family, whole, seen.get(_weights_key(whole)))
        else:
            by_rank.setdefault(family.first.rank, []).append(family)
    strangers = []
    for rank, missed in by_rank.items():
        pair = _pair(views, stages.get(views.statements[rank].stage, view.rank), rank, len(missed))
        twins = {family: _twin(family.first, pair, seen) for family in missed}
        # LayerNorm's ones and zero biases are equal on all stages, and say nothing against the other tensors.
        has_nothing_in_common = not pair.shared and any(twin is None for twin in twins.values())
        for family, twin in twins.items():
            if twin is None or (has_nothing_in_common and twin.has_bland_weights()):
                strangers.append((family, pair))
            else:
                yield _unsynchronised(family, twin, pair)
    dim = _slices_dim(strangers)
    yield from (_undeclared(family, pair, view.rank, dim) for family, pair in strangers)


def counted_again(view: View, families: Iterable[Family]) -> Iterator[Finding]:
    stages = [{sighting.stage for sighting in found} for found in view.counted.values()]
    are_replicas = all(len(found) > 1 for found in stages)
    for family in families:
        first, *others = view.counted[family]
        what = "There are copies of {names} on {ranks}, equal in weights and gradient, and each copy is counted."
        doubt = (
            ["If they are different tensors that start equal and get the same gradient, the topology is right."]
            if first.whole.has_bland_weights()
            else []
        )
        tensors, ranks = {first.tensor}, {first.stage}
        for other in others:
            if other.tensor in tensors:
                cures = [
                    "They are not slices: drop them from their Split with a dim, or give it the group that cuts them."
                ]
            elif other.stage in ranks:
                cures = ["They are not private: drop them from their Split, or give it the group whose ranks differ."]
            else:
                cures = ["If they are tied weights, list them in Topology(duplicates=...) on all stages but one."]
                if are_replicas:
                    cures.insert(
                        0, "If these ranks are replicas, drop Topology(pipeline=...), or give it the stages' group."
                    )
            tensors.add(other.tensor)
            ranks.add(other.stage)
            labels = [first.whole.record.label, other.whole.record.label]
            yield Finding(what, tuple(cures), labels, first.whole.ranks | other.whole.ranks, hints=tuple(doubt))


def _needless_duplicate(family: Family, whole: Whole, twin: Whole | None) -> Finding:
    copies = [whole, *(other for other in family.wholes if other.record.is_duplicate)]
    names, ranks = [copy.record.label for copy in copies], set[int]().union(*(copy.ranks for copy in copies))
    drop = "drop the entry from duplicates. One stage must count each tied weight"
    if twin is None:
        what = "On {ranks}, duplicates lists {names}, of which no rank counts a copy."
        return Finding(what, (f"To count it, {drop}.",), names, ranks)
    what = "On {ranks}, duplicates lists {names}. The same weights are counted on {others}, but with another gradient."
    cures = (
        "If they are tied, their gradients are not synchronised: sum them over the stages before you clip.",
        f"If they only start equal, {drop}.",
    )
    return Finding(what, cures, names, ranks, twin.ranks)


def _unsynchronised(family: Family, twin: Whole, pair: _Pair) -> Finding:
    what = "The weights of {names} are the same on {others} as on {ranks}, but the gradients differ."
    whole = family.first
    groups = {group for _, record in whole.pieces for group in record.spread.replicas}
    if any(twin.rank in group for group in groups):
        cures = [f"They are replicas whose gradients are not synchronised: {_AVERAGE}."]
    else:
        cures = [
            f"If they are replicas, their gradients are not synchronised: {_AVERAGE}.",
            f"If they are experts that start equal, {_PRIVATE}; for slices, give it their dim.",
            *([f"If they are pipeline stages that start equal, {_PIPELINE}."] if pair.may_be_stages else []),
        ]
    return Finding(what, tuple(cures), [whole.record.label], _holders(family), twin.ranks)


def _undeclared(family: Family, pair: _Pair, viewer: int, dim: str) -> Finding:
    record, uneven = family.first.record, _uneven_dims(family.first, pair)
    cures, hints = [f"If the tensors are private to their ranks, as experts are, {_PRIVATE}."], []
    if uneven is not None and record.shape and len(uneven) < 2:
        hints.append(f"If they are slices cut by hand, {_SLICES.format(dim=dim)}.")
    if pair.may_be_stages and pair.shared:
        hints.append(f"If these ranks are pipeline stages, {_PIPELINE}{_TIED}.")
    elif pair.may_be_stages:
        cures.insert(0, f"If these ranks are pipeline stages, {_PIPELINE}.")
    if uneven == []:
        hints.append("If they should be replicas, they are not synchronised: start them equal, and average gradients.")
    what = "The norm on {others} leaves out {names} on {ranks}."
    return Finding(what, tuple(cures), [record.label], _holders(family), {viewer}, tuple(hints))


def _uneven_dims(whole: Whole, pair: _Pair) -> list[int] | None:
    """In which its shape is not its namesake's. None if it has none that it could be cut from one tensor with."""
    shape, namesake = whole.record.shape, pair.namesakes.get(_title(whole))
    if namesake is None or len(namesake.record.shape) != len(shape):
        return None
    return [dim for dim, size in enumerate(shape) if size != namesake.record.shape[dim]]


def _slices_dim(strangers: list[tuple[Family, _Pair]]) -> str:
    """Only slices of different sizes show it, and it is given only if it is the same for all."""
    dims: dict[str | int, set[int]] = {}
    for family, pair in strangers:
        dims.setdefault(_title(family.first), set()).update(_uneven_dims(family.first, pair) or ())
    found = {str(min(some)) if len(some) == 1 else "..." for some in dims.values()}
    return found.pop() if len(found) == 1 else "..."


def _title(whole: Whole) -> str | int:
    return whole.record.name or whole.record.place


def _pair(views: Views, peer: int, rank: int, missed: int) -> _Pair:
    ours, theirs = views.held_by(peer), views.held_by(rank)
    wholes = [whole for tensor in ours for whole in tensor.wholes if peer in whole.ranks]
    families = {whole.family for whole in wholes} - {None}
    shared = sum(whole.family in families for tensor in theirs for whole in tensor.wholes if rank in whole.ranks)
    # Stages never shard a tensor between them, and they tie only a few.
    may_be_stages = views.statements[rank].pipeline is None and set(ours).isdisjoint(theirs) and shared <= 2 * missed
    return _Pair({_title(whole): whole for whole in wholes}, shared, may_be_stages)


def _twin(whole: Whole, pair: _Pair, seen: dict[Hashable, Whole]) -> Whole | None:
    """A whole of the view that has the same weights."""
    namesake = pair.namesakes.get(_title(whole))
    if namesake is not None and namesake.record.shape == whole.record.shape and namesake.weight.is_near(whole.weight):
        return namesake
    return None if whole.has_bland_weights() else seen.get(_weights_key(whole))


def _weights_key(whole: Whole) -> Hashable:
    return whole.record.shape, f"{whole.weight.square:.8g} {whole.weight.projections[0]:.8g}"


def _holders(family: Family) -> set[int]:
    return set[int]().union(*(whole.ranks for whole in family.wholes))
