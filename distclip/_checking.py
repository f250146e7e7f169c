"""DISTCLIP_CHECK=1: before a call does anything, its ranks compare their arguments, parameters and replicas."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from distclip._kernels.cpu_sums import CHUNK
from distclip._layout.groups import Axis, Sharding, group_axis
from distclip._layout.layout import Layout, Piece
from distclip._reduce import exchange
from distclip._reduce.gradients import misplaced_parameters
from distclip._reduce.plan import Slot, visiting_order

_SHOWN = 5


class _Entry(NamedTuple):
    name: str
    form: str  # what must be the same on all ranks that list this tensor
    piece: tuple[int, ...]  # ranks with the same piece hold replicas
    fingerprint: tuple[float, ...] | None
    tolerance: float


class _Statement(NamedTuple):
    rank: int
    call: str
    private_sizes: list[int]
    # By this rank's position in each private group that the tensors belong to.
    lists: dict[tuple[tuple[int, int], ...], list[_Entry]]


def check(layout: Layout, operation: str, *, excluded: Collection[tuple[int, int]] = (), **settings: Any) -> None:
    """Raise on every rank if ranks differ. Does nothing unless the mode is on."""
    if torch.compiler.is_compiling() or os.environ.get("DISTCLIP_CHECK", "0").lower() in ("0", "", "false"):
        return
    axes = _known_groups(layout)
    if not axes:
        return
    call = f"{operation}({', '.join(f'{name}={value}' for name, value in settings.items())})"
    mine = _Statement(exchange.this_rank(), call, [axis.size for axis in layout.private], _lists(layout, excluded))
    faults: set[str] = set()
    for axis in axes:
        # Stages hold different parameters, so only the call is compared along a pipeline.
        statement = (
            mine._replace(private_sizes=[], lists={}) if layout.pipeline and axis.overlaps(layout.pipeline) else mine
        )
        faults.update(_compare(exchange.gather_objects(statement, axis)))
    # Outwards and back in, so that a fault also reaches the groups that only other stages have.
    for axis in [*axes, *reversed(axes[:-1])]:
        faults = set().union(*exchange.gather_objects(faults, axis))
    if faults:
        shown = "".join(f"\n- {fault}" for fault in sorted(faults)[:_SHOWN])
        more = f"\n- and {len(faults) - _SHOWN} more" if len(faults) > _SHOWN else ""
        raise RuntimeError(f"DISTCLIP_CHECK found that ranks disagree. No gradient was changed.{shown}{more}")


def _known_groups(layout: Layout) -> list[Axis]:
    slots = [
        Slot((*(cut.axis for cut in sharding.cuts), *sharding.copies), sharding.private, sharding.home)
        for sharding in layout.buckets
    ]
    slots += [
        Slot((group_axis(module.process_group),))
        for root in layout.collection.modules
        for module in root.modules()
        if isinstance(module, nn.parallel.DistributedDataParallel)
    ]
    inner = visiting_order(slots, layout.private, exchange.this_rank())
    return [*inner, *layout.private, *filter(None, [layout.pipeline])]


def _lists(layout: Layout, excluded: Collection[tuple[int, int]]) -> dict[tuple[tuple[int, int], ...], list[_Entry]]:
    names = layout.collection.names()
    places = {id(param): place for place, param in enumerate(layout.params)}
    moving = {id(param): getattr(param.grad, "placements", None) for param in misplaced_parameters(layout.params)}
    lists: dict[tuple[tuple[int, int], ...], list[_Entry]] = {(): []}
    for sharding, params in layout.buckets.items():
        scope = tuple((layout.private.index(axis), axis.position) for axis in sharding.private)
        position = tuple(cut.axis.position for cut in sharding.cuts)
        for param in params:
            absent = isinstance(param, DTensor) and param.device_mesh.get_coordinate() is None
            for piece in layout.pieces([param]):
                form = _form(piece, sharding)
                form += f", its gradient placed as {moving[id(param)]}" if id(param) in moving else ""
                form += ", excluded" if piece.key in excluded else ""
                name = names.get(piece.key, f"parameter {places[id(param)]}")
                fingerprint = None if absent or id(param) in moving else _fingerprint(piece.grad)
                tolerance = max(1e-4, 2 * torch.finfo(param.dtype).eps) if param.is_floating_point() else 1e-4
                lists.setdefault(scope, []).append(_Entry(name, form, position, fingerprint, tolerance))
    return lists


def _form(piece: Piece, sharding: Sharding) -> str:
    by_hand = {cut.dim % len(piece.shape) for cut in sharding.cuts if cut.dim is not None and cut.stripes is None}
    shape = ", ".join("*" if dim in by_hand else str(size) for dim, size in enumerate(piece.shape))
    cuts = "".join(f", cut in {cut.axis.size} along dim {cut.dim}" for cut in sharding.cuts)
    return f"of shape ({shape}){cuts}"


def _fingerprint(grad: Tensor | None) -> tuple[float, ...]:
    """The norm and two projections, which also tell apart gradients that differ only in signs or order."""
    if grad is None or not grad.numel():
        return (0.0, 0.0, 0.0)
    flat = grad.to_dense().reshape(-1)
    flat = torch.view_as_real(flat.resolve_conj()).reshape(-1) if flat.is_complex() else flat
    sums = torch.zeros(3, dtype=torch.float64, device=flat.device)
    for start in range(0, len(flat), CHUNK):
        chunk = flat[start : start + CHUNK].double()
        angles = torch.arange(start, start + len(chunk), dtype=torch.float64, device=flat.device).pow(1.5)
        sums += torch.stack([chunk.dot(chunk), chunk.dot(angles.cos()), chunk.dot(angles.sin())])
    square, *projections = sums.tolist()
    return (math.sqrt(square), *projections)


def _compare(statements: list[_Statement]) -> Iterable[str]:
    first = statements[0]
    for other in statements[1:]:
        if other.call != first.call:
            yield f"Rank {first.rank} calls {first.call}, but rank {other.rank} calls {other.call}."
        if other.private_sizes != first.private_sizes:
            yield f"Ranks {first.rank} and {other.rank} declare different Splits without a dim."
    for scope in {scope for statement in statements for scope in statement.lists}:
        holders = {statement.rank: statement.lists[scope] for statement in statements if scope in statement.lists}
        yield from list(_compare_lists(holders)) or _compare_replicas(holders)


def _compare_lists(holders: dict[int, list[_Entry]]) -> Iterable[str]:
    (first, expected), *others = holders.items()
    for rank, entries in others:
        for place in range(max(len(expected), len(entries))):
            one, other = (side[place] if place < len(side) else None for side in (expected, entries))
            if one is None or other is None or one.form != other.form:
                mine, theirs = (f"{entry.name} {entry.form}" if entry else "nothing" for entry in (one, other))
                yield f"Where rank {first} passes {mine}, rank {rank} passes {theirs}."
                break


def _compare_replicas(holders: dict[int, list[_Entry]]) -> Iterable[str]:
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
