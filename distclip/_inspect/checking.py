"""DISTCLIP_CHECK=1: before a call does anything, its ranks compare their arguments, parameters and replicas."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from distclip._base import modules
from distclip._kernels import back_end, wide
from distclip._layout.collect import Key
from distclip._layout.gradients import misplaced_parameters
from distclip._layout.groups import Axis, Sharding, group_axis
from distclip._layout.layout import Layout, Piece
from distclip._phases.draft import Draft
from distclip._phases.survey import Survey, result_device
from distclip._reduce import exchange
from distclip._reduce.plan import Slot, visiting_order
from distclip._rules.consult import Verdict
from distclip._rules.rule import Rule, described
from distclip._rules.state import RuleState

_OFF = ("0", "", "false", "no", "off")
_SHOWN = 5
_CHUNK = 2**18  # elements that are widened at once


class _Entry(NamedTuple):
    name: str
    form: str  # what must be the same on all ranks that list this tensor
    piece: tuple[int, ...]  # ranks with the same piece hold replicas
    fingerprint: tuple[float, ...] | None
    tolerance: float


# By this rank's position in each private group that the tensors belong to.
_Lists: TypeAlias = dict[tuple[tuple[int, int], ...], list[_Entry]]


class _Statement(NamedTuple):
    rank: int
    call: str
    kernels: str
    numbers: dict[str, float]  # that must be the same on all ranks, stages included
    private_sizes: list[int]
    lists: _Lists


def check(layout: Layout, operation: str, *, excluded: Collection[Key] = (), **settings: Any) -> None:
    """Raise on every rank if ranks differ. Like the other checks, it does nothing unless the mode is on."""
    if _is_on():
        call = f"{operation}({', '.join(f'{name}={value}' for name, value in settings.items())})"
        _agree(layout, call, {}, _lists(layout, excluded, {}))


def check_clipper(survey: Survey, rule: Rule, state: RuleState, on_nonfinite: str) -> None:
    if _is_on():
        groups = dict(zip(survey.entries.keys(), zip(*survey.labels, strict=True), strict=False))
        call = f"Clipper(rule={described(rule)}, on_nonfinite={on_nonfinite})"
        _agree(survey.layout, call, _numbers(state.shared), _lists(survey.layout, survey.excluded(), groups))


def check_answer(draft: Draft, verdict: Verdict, learned: Mapping[str, Tensor]) -> None:
    """Compare the results of a user's rule that are not vectors, before any gradient is scaled."""
    if draft.survey.needs.complete and _is_on():
        scales = [write.factor for write in draft.writes if write.factor is not None and not write.factor.ndim]
        answer = {f"state {key!r}": value for key, value in learned.items()}
        answer |= {f"scale number {place + 1}" if place else "scale": scale for place, scale in enumerate(scales)}
        for name, inner in [("", verdict), *[(f" for {name}", inner) for name, (_, inner) in verdict.groups.items()]]:
            answer |= {} if inner.threshold is None else {f"threshold{name}": inner.threshold}
        _agree(draft.survey.layout, "decide", _numbers(answer) if draft.finite else {}, {})


def _is_on() -> bool:
    return not torch.compiler.is_compiling() and os.environ.get("DISTCLIP_CHECK", "0").strip().lower() not in _OFF


def _numbers(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """A window of norms is compared by its sum."""
    return {name: tensor.double().sum().item() for name, tensor in tensors.items()}


def _agree(layout: Layout, call: str, numbers: dict[str, float], lists: _Lists) -> None:
    axes = _known_groups(layout)
    kernels = back_end(result_device(layout)) if layout.params else ""
    mine = _Statement(exchange.this_rank(), call, kernels, numbers, [axis.size for axis in layout.private], lists)
    faults: set[str] = set()
    for axis in axes:
        # Stages hold different parameters, so only the call is compared along a pipeline.
        statement = (
            mine._replace(kernels="", private_sizes=[], lists={})
            if layout.pipeline and axis.overlaps(layout.pipeline)
            else mine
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
        if isinstance(module, nn.parallel.DistributedDataParallel) and not modules.is_joining(module)
    ]
    inner = visiting_order(slots, layout.private, exchange.this_rank())
    return [*inner, *layout.private, *filter(None, [layout.pipeline])]


def _lists(layout: Layout, excluded: Collection[Key], groups: Mapping[Key, object]) -> _Lists:
    names = layout.collection.names()
    places = {id(param): place for place, param in enumerate(layout.params)}
    moving = {id(param): getattr(param.grad, "placements", None) for param in misplaced_parameters(layout.params)}
    lists: _Lists = {(): []}
    if layout.is_unordered:
        return lists
    for sharding, params in layout.buckets.items():
        scope = tuple((layout.private.index(axis), axis.position) for axis in sharding.private)
        position = tuple(cut.axis.position for cut in sharding.cuts)
        for param in params:
            absent = isinstance(param, DTensor) and param.device_mesh.get_coordinate() is None
            for piece in layout.pieces([param]):
                form = _form(piece, sharding)
                form += f", its gradient placed as {moving[id(param)]}" if id(param) in moving else ""
                form += ", excluded" if piece.key in excluded else ""
                form += f", in the groups numbered {groups[piece.key]}" if piece.key in groups else ""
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
    places = None
    if grad.layout != torch.strided:  # Its dense form might not fit in memory.
        sparse = grad.to_sparse_coo().coalesce()
        strides = torch.empty(grad.shape, device="meta").stride()[: sparse.sparse_dim()]
        places, grad = sum(row * stride for row, stride in zip(sparse.indices(), strides, strict=True)), sparse.values()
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


def _compare(statements: list[_Statement]) -> Iterable[str]:
    first = statements[0]
    for other in statements[1:]:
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
    for scope in {scope for statement in statements for scope in statement.lists}:
        holders = {statement.rank: statement.lists[scope] for statement in statements if scope in statement.lists}
        yield from list(_compare_lists(holders)) or _compare_replicas(holders)


def _compare_numbers(first: _Statement, other: _Statement) -> Iterable[str]:
    cure = (
        "It must not depend on a stage's or an expert rank's own vectors."
        if first.call == "decide"
        else "Load the state on every rank, and call the Clipper on all of them."
    )
    for name in first.numbers.keys() & other.numbers.keys():
        one, two = first.numbers[name], other.numbers[name]
        if not (math.isclose(one, two, rel_tol=1e-4) or (math.isnan(one) and math.isnan(two))):
            yield f"The rule's {name} is {one:.6g} on rank {first.rank}, but {two:.6g} on rank {other.rank}. {cure}"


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
