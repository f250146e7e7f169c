"""These functions tell from addresses which tensors overlap, which have no gaps, and which follow one another."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import groupby, pairwise
from operator import add, attrgetter, le
from typing import NamedTuple

import torch
from torch import Tensor, nn

from distclip._torch.operations import view_bases

_ORDINARY = frozenset({Tensor, nn.Parameter})
_NBYTES = attrgetter("nbytes")


class Footprint(NamedTuple):
    span: int  # in elements, from the first to the last
    may_repeat: bool  # whether two indices may name one element
    dense: bool  # whether each element of the span is named exactly once


def all_ordinary(tensors: list[Tensor]) -> bool:
    """Whether none is of a subclass, which may have kernels of its own and no memory."""
    return all(kind in _ORDINARY for kind in set(map(type, tensors)))


@functools.lru_cache(maxsize=1024)
def footprint(shape: tuple[int, ...], strides: tuple[int, ...]) -> Footprint:
    """How a tensor that is not empty lies in memory."""
    span = 1
    may_repeat = False
    dense = True
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1:
            may_repeat |= stride < span
            dense &= stride == span
            span += stride * (size - 1)
    return Footprint(span, may_repeat, dense)


def disjoint(starts: Sequence[int], lengths: Sequence[int]) -> bool:
    """Whether each range ends before the next one starts. With `map`, no Python runs for each tensor."""
    return all(map(le, sorted(map(add, starts, lengths)), sorted(starts)[1:]))


@functools.lru_cache(maxsize=8)  # Gradients tend to stay where they are.
def _still_disjoint(starts: tuple[int, ...], sizes: tuple[int, ...], itemsize: int) -> bool:
    return disjoint(starts, [size * itemsize for size in sizes])


def overlapping(tensors: list[Tensor], sizes: tuple[int, ...] | None = None) -> list[int]:
    """The positions of tensors that may share an element with themselves, or with one that is not returned.

    For ordinary tensors of one dtype, a caller may pass their numbers of elements as `sizes`, which spares two loops.
    """
    if torch.compiler.is_compiling():
        return []
    if (sizes or all_ordinary(tensors)) and all(map(Tensor.is_contiguous, tensors)):
        try:
            itemsize = tensors[0].element_size() if sizes else 1
            if _still_disjoint(tuple(map(Tensor.data_ptr, tensors)), sizes or tuple(map(_NBYTES, tensors)), itemsize):
                return []
        except RuntimeError:  # Inside `torch.func`, a tensor has no address.
            return []
    found = []
    extents = []
    for position, tensor in enumerate(tensors):
        space = _address_space(tensor) if tensor.numel() else None
        if space is None:
            continue
        span, may_repeat, _ = footprint(tensor.shape, tensor.stride())
        if may_repeat:
            found.append(position)
        else:
            extents.append((space, tensor.data_ptr(), position, span * tensor.element_size()))
    clusters: list[list[int]] = []  # of tensors whose spans meet
    last = None
    end = 0
    for space, start, position, length in sorted(extents):
        if space != last or start >= end:
            clusters.append([])
            last = space
            end = start
        clusters[-1].append(position)
        end = max(end, start + length)
    for positions in clusters:
        if len(positions) > 1 and not _are_columns_apart([tensors[position] for position in positions]):
            found += positions[1:]
    return sorted(found)


def _are_columns_apart(tensors: list[Tensor]) -> bool:
    """Whether tensors interleave without touching, as slices of one matrix's columns do. The first starts first."""
    periods = set()
    starts = []
    lengths = []
    for tensor in tensors:
        dims = sorted((stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)
        *inner, (outer_stride, _) = dims or [(1, 1)]
        period = outer_stride * tensor.element_size()
        periods.add(period)
        starts.append((tensor.data_ptr() - tensors[0].data_ptr()) % period)
        lengths.append((1 + sum(stride * (size - 1) for stride, size in inner)) * tensor.element_size())
    return len(periods) == 1 and max(map(add, starts, lengths)) <= min(periods) and disjoint(starts, lengths)


def joined_neighbours(tensors: list[Tensor]) -> list[Tensor]:
    """Replace each run of views that follow one another in one buffer by a single view of exactly their elements.

    FSDP hands out a module's gradients as such views, and a kernel call for each costs more than this check. The
    tensors are ordinary ones of one dtype.
    """
    # Where gradients are views at all, these two nearly always are. Otherwise, spare the loop.
    if all(base is None for base in view_bases([tensors[0], tensors[-1]])):
        return tensors
    addresses = tuple(map(Tensor.data_ptr, tensors))
    lengths = tuple(map(_NBYTES, tensors))
    runs = _runs(addresses, lengths, tuple(map(Tensor.is_contiguous, tensors)))
    firsts = view_bases([tensors[start] for start, _ in runs])
    lasts = view_bases([tensors[stop - 1] for _, stop in runs])
    joined = []
    dtype = tensors[0].dtype
    for (start, stop), first, last in zip(runs, firsts, lasts, strict=True):
        if stop - start == 1:
            joined.append(tensors[start])
        elif first is last and first is not None:
            nbytes = addresses[stop - 1] + lengths[stop - 1] - addresses[start]
            # The buffer itself costs less than a new view of it.
            is_whole = _is_vector(first, dtype, addresses[start], nbytes)
            joined.append(first if is_whole else _extended(tensors[start], nbytes))
        else:  # An allocator has put several buffers side by side.
            run = tensors[start:stop]
            for base, pairs in groupby(zip(view_bases(run), run, strict=True), lambda pair: id(pair[0])):
                views = [view for _, view in pairs]
                joined += views if base == id(None) else [_extended(views[0], sum(map(_NBYTES, views)))]
    return joined


@functools.lru_cache(maxsize=8)
def _runs(addresses: tuple[int, ...], lengths: tuple[int, ...], dense: tuple[bool, ...]) -> list[tuple[int, int]]:
    """The ranges of tensors that follow one another in memory. It is all in the numbers, so they are the key."""
    starts = [0]
    for index in range(1, len(addresses)):
        follows = addresses[index] == addresses[index - 1] + lengths[index - 1]
        if not (follows and dense[index] and dense[index - 1]):
            starts.append(index)
    return list(pairwise([*starts, len(addresses)]))


def _is_vector(base: Tensor, dtype: torch.dtype, address: int, nbytes: int) -> bool:
    """Whether a view's base, which may be any kind of tensor, is a plain vector of exactly this memory."""
    if type(base) is not Tensor or base.layout != torch.strided or base.ndim != 1:
        return False
    return base.nbytes == nbytes and base.data_ptr() == address and base.dtype == dtype and base.is_contiguous()


def _extended(tensor: Tensor, nbytes: int) -> Tensor:
    return tensor.as_strided((nbytes // tensor.element_size(),), (1,))


def _address_space(tensor: Tensor) -> tuple[str, int] | None:
    """What a tensor's address is relative to, if it has one."""
    try:
        storage = tensor.untyped_storage()
        if storage.device.type == "meta" or not storage.data_ptr():
            return None
    except RuntimeError:  # A wrapper has no memory of its own.
        return None
    # On MPS an address is a buffer's handle plus an offset.
    return str(tensor.device), storage.data_ptr() if tensor.is_mps else 0
