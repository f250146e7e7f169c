"""An `Account` is what a rank tells its peers in checking mode, and `compare` finds where the accounts differ."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, TypeAlias

import torch

from distclip._diagnose.finding import Finding
from distclip._layout import dtensor
from distclip._layout.fingerprints import Fingerprint, Fingerprints, fingerprint, sets_of_copies
from distclip._layout.local_tensors import misplaced_parameters
from distclip._layout.rows import Key, Row
from distclip._layout.sharding import Sharding
from distclip._layout.table import ParameterTable
from distclip._util.graphs import grouped

_SKIP_CURE = "Under DDP's Join no message carries a skip, so all-reduce its reason before the call."
_TOLERANCE = 1e-4  # Replicas that a wrapper has averaged are nearer than those that an audit must recognise.


class ListedTensor(NamedTuple):
    name: str
    form: str  # what must be the same on all ranks that list this tensor
    shard_index: tuple[int, ...]  # Ranks with the same one hold replicas.
    grad: Fingerprint | None  # None: it cannot be compared


# The key is this rank's position in each private group that the tensors belong to.
Lists: TypeAlias = dict[tuple[tuple[int, int], ...], list[ListedTensor]]


class Account(NamedTuple):
    rank: int
    call: str
    kernels: str
    numbers: dict[str, float]  # that must be the same on all ranks, stages included
    private_sizes: list[int]
    lists: Lists


def lists_of(table: ParameterTable, excluded: Collection[Key], groups: Mapping[Key, object]) -> Lists:
    names = table.names()
    indices = {id(param): index for index, param in enumerate(table.params)}
    moving = {id(param): getattr(param.grad, "placements", None) for param in misplaced_parameters(table.params)}
    lists: Lists = {(): []}
    if table.is_unordered:
        return lists
    for sharding, params in table.buckets.items():
        scope = tuple((table.private.index(axis), axis.position) for axis in sharding.private)
        shard_index = tuple(cut.axis.position for cut in sharding.cuts)
        for param in params:
            absent = dtensor.is_elsewhere(param)
            for row in table.rows_of([param]):
                form = _form(row, sharding)
                form += f", its gradient placed as {moving[id(param)]}" if id(param) in moving else ""
                form += ", excluded" if row.key in excluded else ""
                form += f", in the groups numbered {groups[row.key]}" if row.key in groups else ""
                name = names.get(row.key, f"parameter {indices[id(param)]}")
                grad = None if absent or id(param) in moving else _fingerprint_of_gradient(row, sharding)
                lists.setdefault(scope, []).append(ListedTensor(name, form, shard_index, grad))
    return lists


def _form(row: Row, sharding: Sharding) -> str:
    by_hand = {cut.dim % len(row.shape) for cut in sharding.cuts if cut.dim is not None and cut.is_by_hand}
    shape = ", ".join("*" if dim in by_hand else str(size) for dim, size in enumerate(row.shape))
    cuts = "".join(f", cut in {cut.axis.size} along dim {cut.dim}" for cut in sharding.cuts)
    return f"of shape ({shape}){cuts}"


def _fingerprint_of_gradient(row: Row, sharding: Sharding) -> Fingerprint | None:
    grad = fingerprint(row.grad, row, [cut for cut in sharding.cuts if not cut.is_by_hand])
    # An overflow on one rank is routine under loss scaling, and the call itself spreads the news.
    if grad is None or not math.isfinite(grad.square):
        return None
    rounding = 2 * torch.finfo(row.param.dtype).eps if row.param.is_floating_point() else 0.0
    return grad._replace(tolerance=max(_TOLERANCE, rounding))


def compare(accounts: list[Account]) -> Iterable[Finding]:
    first = accounts[0]
    for other in accounts[1:]:
        if other.call != first.call:
            yield Finding(f"Rank {first.rank} calls {first.call}, but rank {other.rank} calls {other.call}.")
        else:
            yield from _compare_numbers(first, other)
        if other.kernels != first.kernels and other.kernels and first.kernels:
            what = (
                f"Rank {first.rank} uses the {first.kernels} kernels and rank {other.rank} the {other.kernels} ones, "
                "so their replicas may drift."
            )
            yield Finding(what, cures=("Set DISTCLIP_KERNELS=foreach on all ranks.",))
        if other.private_sizes != first.private_sizes:
            yield Finding(f"Ranks {first.rank} and {other.rank} declare different Splits without a dim.")
    for scope in {scope for account in accounts for scope in account.lists}:
        holders = {account.rank: account.lists[scope] for account in accounts if scope in account.lists}
        yield from list(_compare_lists(holders)) or _compare_replicas(holders)


def _compare_numbers(first: Account, other: Account) -> Iterable[Finding]:
    cure = (
        "It must not depend on a stage's or an expert rank's own vectors."
        if first.call == "decide"
        else "Load the state on every rank, and call the Clipper on all of them."
    )
    for name in first.numbers.keys() & other.numbers.keys():
        ours = first.numbers[name]
        theirs = other.numbers[name]
        if not (math.isclose(ours, theirs, rel_tol=_TOLERANCE) or (math.isnan(ours) and math.isnan(theirs))):
            what = f"The rule's {name} is {ours:.6g} on rank {first.rank}, but {theirs:.6g} on rank {other.rank}."
            yield Finding(what, cures=(_SKIP_CURE if name == "skip" else cure,))


def _compare_lists(holders: dict[int, list[ListedTensor]]) -> Iterable[Finding]:
    (first, expected), *others = holders.items()
    for rank, entries in others:
        for one, other in itertools.zip_longest(expected, entries):
            if one is None or other is None or one.form != other.form:
                ours, theirs = (f"{entry.name} {entry.form}" if entry else "nothing" for entry in (one, other))
                yield Finding(f"Where rank {first} passes {ours}, rank {rank} passes {theirs}.")
                break


def _compare_replicas(holders: dict[int, list[ListedTensor]]) -> Iterable[Finding]:
    for entries in zip(*holders.values(), strict=True):
        by_rank = dict(zip(holders, entries, strict=True))
        prints = {rank: Fingerprints(Fingerprint(), entry.grad) for rank, entry in by_rank.items() if entry.grad}
        shard_indices = {rank: entry.shard_index for rank, entry in by_rank.items()}
        for replicas in grouped(prints, shard_indices.__getitem__):
            first, *others = sorted(map(min, sets_of_copies(replicas, prints.__getitem__)))
            for rank in others:
                what = (
                    f"The gradient of {by_rank[rank].name} counts as replicated, but differs between rank {first} and "
                    f"rank {rank} (norms {prints[first].grad.norm:.6g} and {prints[rank].grad.norm:.6g})."
                )
                yield Finding(what, cures=("Average it over those ranks, or declare it in a Split.",))
