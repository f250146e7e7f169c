"""What a rank tells its peers in checking mode, and where the ranks' accounts differ."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from distclip._kernels import wide
from distclip._layout import dtensor
from distclip._layout.gradients import misplaced_parameters
from distclip._layout.groups import Sharding
from distclip._layout.rows import Key, Row
from distclip._layout.table import ParameterTable
from distclip._torch.modes import mode_of

_ONLY_HERE = "Under plain DDP no message carries a skip, so all-reduce its reason before the call."
_CHUNK = 2**18  # elements that are widened at once


class ListedTensor(NamedTuple):
    name: str
    form: str  # what must be the same on all ranks that list this tensor
    piece: tuple[int, ...]  # ranks with the same piece hold replicas
    fingerprint: tuple[float, ...] | None
    tolerance: float


# By this rank's position in each private group that the tensors belong to.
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
    places = {id(param): place for place, param in enumerate(table.params)}
    moving = {id(param): getattr(param.grad, "placements", None) for param in misplaced_parameters(table.params)}
    lists: Lists = {(): []}
    if table.is_unordered:
        return lists
    for sharding, params in table.buckets.items():
        scope = tuple((table.private.index(axis), axis.position) for axis in sharding.private)
        position = tuple(cut.axis.position for cut in sharding.cuts)
        for param in params:
            absent = dtensor.is_elsewhere(param)
            for piece in table.rows_of([param]):
                form = _form(piece, sharding)
                form += f", its gradient placed as {moving[id(param)]}" if id(param) in moving else ""
                form += ", excluded" if piece.key in excluded else ""
                form += f", in the groups numbered {groups[piece.key]}" if piece.key in groups else ""
                name = names.get(piece.key, f"parameter {places[id(param)]}")
                fingerprint = None if absent or id(param) in moving else _fingerprint(piece.grad)
                tolerance = max(1e-4, 2 * torch.finfo(param.dtype).eps) if param.is_floating_point() else 1e-4
                lists.setdefault(scope, []).append(ListedTensor(name, form, position, fingerprint, tolerance))
    return lists


def _form(piece: Row, sharding: Sharding) -> str:
    by_hand = {cut.dim % len(piece.shape) for cut in sharding.cuts if cut.dim is not None and cut.is_by_hand}
    shape = ", ".join("*" if dim in by_hand else str(size) for dim, size in enumerate(piece.shape))
    cuts = "".join(f", cut in {cut.axis.size} along dim {cut.dim}" for cut in sharding.cuts)
    return f"of shape ({shape}){cuts}"


def _fingerprint(grad: Tensor | None) -> tuple[float, ...]:
    """The norm and two projections, which also tell apart gradients that differ only in signs or order."""
    if grad is None or not grad.numel():
        return (0.0, 0.0, 0.0)
    places = None
    if grad.layout != torch.strided:  # Its dense form might not fit in memory.
        with mode_of(grad):
            sparse = grad.to_sparse_coo().coalesce()
        strides = torch.empty(grad.shape, device="meta").stride()[: sparse.sparse_dim()]
        places, grad = (
            sum(row * stride for row, stride in zip(sparse._indices(), strides, strict=True)),
            sparse._values(),
        )
    flat = grad.reshape(-1)
    flat = torch.view_as_real(flat.resolve_conj()).reshape(-1) if flat.is_complex() else flat
    device = wide(flat.device)
    sums = torch.zeros(3, dtype=torch.float64, device=device)
    for start in range(0, len(flat), _CHUNK):
        chunk = flat[start : start + _CHUNK].to(device).double()
        numbers = torch.arange(start, start + len(chunk), device=device)
        if isinstance(places, Tensor):
            width = len(flat) // len(places)
            numbers = places.to(device)[numbers // width] * (1 + grad.is_complex()) + numbers % width
        angles = numbers.double().pow(1.5)
        sums += torch.stack([chunk.dot(chunk), chunk.dot(angles.cos()), chunk.dot(angles.sin())])
    square, *projections = sums.tolist()
    return (math.sqrt(square), *projections)


def compare(accounts: list[Account]) -> Iterable[str]:
    first = accounts[0]
    for other in accounts[1:]:
        if other.call != first.call:
            yield f"Rank {first.rank} calls {first.call}, but rank {other.rank} calls {other.call}."
        else:
            yield from _compare_numbers(first, other)
        if other.kernels != first.kernels and other.kernels and first.kernels:
            yield (
                f"Rank {first.rank} uses the {first.kernels} kernels and rank {other.rank} the {other.kernels} ones, "
                "so their replicas may drift. Set DISTCLIP_KERNELS=foreach on all ranks."
            )
        if other.private_sizes != first.private_sizes:
            yield f"Ranks {first.rank} and {other.rank} declare different Splits without a dim."
    for scope in {scope for account in accounts for scope in account.lists}:
        holders = {account.rank: account.lists[scope] for account in accounts if scope in account.lists}
        yield from list(_compare_lists(holders)) or _compare_replicas(holders)


def _compare_numbers(first: Account, other: Account) -> Iterable[str]:
    cure = (
        "It must not depend on a stage's or an expert rank's own vectors."
        if first.call == "decide"
        else "Load the state on every rank, and call the Clipper on all of them."
    )
    for name in first.numbers.keys() & other.numbers.keys():
        one, two = first.numbers[name], other.numbers[name]
        if not (math.isclose(one, two, rel_tol=1e-4) or (math.isnan(one) and math.isnan(two))):
            where = f"{one:.6g} on rank {first.rank}, but {two:.6g} on rank {other.rank}"
            yield f"The rule's {name} is {where}. {_ONLY_HERE if name == 'skip' else cure}"


def _compare_lists(holders: dict[int, list[ListedTensor]]) -> Iterable[str]:
    (first, expected), *others = holders.items()
    for rank, entries in others:
        for place in range(max(len(expected), len(entries))):
            one, other = (side[place] if place < len(side) else None for side in (expected, entries))
            if one is None or other is None or one.form != other.form:
                mine, theirs = (f"{entry.name} {entry.form}" if entry else "nothing" for entry in (one, other))
                yield f"Where rank {first} passes {mine}, rank {rank} passes {theirs}."
                break


def _compare_replicas(holders: dict[int, list[ListedTensor]]) -> Iterable[str]:
    for entries in zip(*holders.values(), strict=True):
        firsts: dict[tuple[int, ...], tuple[int, tuple[float, ...]]] = {}
        for rank, entry in zip(holders, entries, strict=True):
            # An overflow on one rank is routine under loss scaling, and the call itself spreads the news.
            if entry.fingerprint is None or not math.isfinite(entry.fingerprint[0]):
                continue
            first, expected = firsts.setdefault(entry.piece, (rank, entry.fingerprint))
            allowed = entry.tolerance * max(expected[0], entry.fingerprint[0])
            if any(abs(one - other) > allowed for one, other in zip(expected, entry.fingerprint, strict=True)):
                yield (
                    f"The gradient of {entry.name} counts as replicated, but differs between rank {first} and rank "
                    f"{rank} (norms {expected[0]:.6g} and {entry.fingerprint[0]:.6g}). "
                    "Average it over those ranks, or declare it in a Split."
                )
