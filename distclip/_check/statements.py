"""What a rank tells its peers in checking mode."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from distclip._kernels import wide
from distclip._layout.collect import Key
from distclip._layout.gradients import misplaced_parameters
from distclip._layout.groups import Sharding
from distclip._layout.layout import Layout, Piece
from distclip._torch.modes import mode_of

_CHUNK = 2**18  # elements that are widened at once


class Entry(NamedTuple):
    name: str
    form: str  # what must be the same on all ranks that list this tensor
    piece: tuple[int, ...]  # ranks with the same piece hold replicas
    fingerprint: tuple[float, ...] | None
    tolerance: float


# By this rank's position in each private group that the tensors belong to.
Lists: TypeAlias = dict[tuple[tuple[int, int], ...], list[Entry]]


class Statement(NamedTuple):
    rank: int
    call: str
    kernels: str
    numbers: dict[str, float]  # that must be the same on all ranks, stages included
    private_sizes: list[int]
    lists: Lists


def lists_of(layout: Layout, excluded: Collection[Key], groups: Mapping[Key, object]) -> Lists:
    names = layout.collection.names()
    places = {id(param): place for place, param in enumerate(layout.params)}
    moving = {id(param): getattr(param.grad, "placements", None) for param in misplaced_parameters(layout.params)}
    lists: Lists = {(): []}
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
                lists.setdefault(scope, []).append(Entry(name, form, position, fingerprint, tolerance))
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
