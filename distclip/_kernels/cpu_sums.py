"""These CPU sums stay precise, where torch's norms keep one float32 running sum and lose digits as tensors grow.

Tensors in one call share a dtype.
"""

from __future__ import annotations

import functools
import math
import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from distclip._kernels import devices
from distclip._kernels.devices import CPU
from distclip._torch.operations import concatenate

ROW = 2048  # Added up in float32 on 8 vector lanes, a norm of this many stays within 1e-5 at worst.
CHUNK = 2**18  # Elements that are copied at once. As float32 they stay in the core's own cache.
SMALL = 2**13  # Up to here a copy into a batch is cheaper than a kernel call for the tensor.
_MANY = 32  # From this many tensors on, the views that a `cat` of their own saves pay for one more vector to read.

_SCRATCH = threading.local()


class Packing(NamedTuple):
    """How a list of tensors is read as few vectors. Tensors are named by their positions, and empty ones not at all."""

    sizes: tuple[int, ...]
    large: list[int]  # Each is read where it lies.
    alike: list[list[int]]  # Batches that differ in their first dimension only, which `cat` joins as they are.
    mixed: list[list[int]]  # Batches that need a flat view of each tensor first, which is most of the cost of joining.


@functools.lru_cache(maxsize=16)
def packing(shapes: tuple[torch.Size, ...]) -> Packing:
    """It depends on the shapes alone, so a cached one cannot go stale."""
    sizes = tuple(map(math.prod, shapes))
    by_row_shape: dict[tuple[int, ...] | None, list[int]] = {}
    for index, shape in enumerate(shapes):
        if 0 < sizes[index] <= SMALL:
            by_row_shape.setdefault(tuple(shape)[1:] if shape else None, []).append(index)
    alike = []
    mixed = by_row_shape.pop(None, [])
    for indices in by_row_shape.values():
        for batch in _batches([sizes[index] for index in indices]):
            members = indices[batch]
            if len(members) >= _MANY:
                alike.append(members)
            else:
                mixed += members
    large = [index for index, size in enumerate(sizes) if size > SMALL]
    return Packing(sizes, large, alike, [mixed[batch] for batch in _batches([sizes[index] for index in mixed])])


def sum_of_powers(tensors: list[Tensor], packed: Packing, order: float) -> Tensor:
    """The power of all the tensors together, in float64."""
    return torch.tensor(_sum_of_powers(_vectors(tensors, packed), order), dtype=torch.float64, device="cpu")


def exceeds(tensors: list[Tensor], packed: Packing, bound: float) -> bool:
    """Whether an element lies beyond ±`bound`. It stops at the first that does, where a pass to clamp will follow."""
    chunks = (chunk for vector in _vectors(tensors, packed) for chunk in vector.split(8 * CHUNK))
    return any(bool(_largest(chunk) > bound) for chunk in chunks)


def sums_of_powers(tensors: list[Tensor], sizes: Sequence[int], order: float) -> Tensor:
    """The power of each tensor, in float64. None is empty."""
    if max(sizes) <= SMALL:
        return _sums_of_small(tensors, sizes, None, order)
    pairs = zip(tensors, sizes, strict=True)
    large = [_sum_of_powers(_flattened(tensor), order) if size > SMALL else 0.0 for tensor, size in pairs]
    result = torch.tensor(large, dtype=torch.float64, device="cpu")
    small = [index for index, size in enumerate(sizes) if size <= SMALL]
    if small:
        own = _sums_of_small([tensors[index] for index in small], [sizes[index] for index in small], None, order)
        result[_integers(small)] = own
    return result


def row_squares(tensors: list[Tensor]) -> Tensor:
    """The squared L2 norm of each index of the first dimension, tensor after tensor, in float64. None is empty."""
    sizes = list(map(Tensor.numel, tensors))
    rows = [tensor.shape[0] for tensor in tensors]
    parts = []
    start = 0
    for end in [*(index for index, size in enumerate(sizes) if size > SMALL), len(tensors)]:
        if start < end:
            parts.append(_sums_of_small(tensors[start:end], sizes[start:end], rows[start:end], 2.0))
        if end < len(tensors):
            parts.append(_row_squares_of_large(tensors[end]))
        start = end + 1
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _row_squares_of_large(tensor: Tensor) -> Tensor:
    width = tensor.numel() // len(tensor)
    sum_dtype = torch.promote_types(tensor.dtype, torch.float32)
    pieces = math.ceil(width / ROW)
    # The kernel for 16 bits has a cost for each row, which short ones cannot afford.
    if tensor.is_contiguous() and width % pieces == 0 and (tensor.dtype == sum_dtype or width >= 256):
        sums = _sums_of_squares(tensor.view(-1, width // pieces))
        return sums.double() if pieces == 1 else sums.view(-1, pieces).sum(1, dtype=torch.float64)
    if width > CHUNK:
        return torch.tensor([_sum_of_powers(_flattened(row), 2.0) for row in tensor], dtype=torch.float64, device="cpu")
    squares = tensor.new_zeros(len(tensor), dtype=torch.float64)
    rows = CHUNK // width
    for block, part in zip(tensor.split(rows), squares.split(rows), strict=True):
        for columns in in_scratch(block, sum_dtype).view(-1, width).split(ROW, dim=1):
            part += vector_norm(columns, dim=1).double().square_()
    return squares


def in_scratch(block: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous copy of at most `CHUNK` elements, valid until this thread's next.

    The buffer is kept: allocated for each block, its freed copies fragment malloc's heap up to the gradients' size.
    """
    buffers = vars(_SCRATCH)
    if str(dtype) not in buffers:
        with torch.inference_mode(False):
            buffers[str(dtype)] = torch.empty(CHUNK, dtype=dtype, device="cpu")
    scratch: Tensor = buffers[str(dtype)]
    return scratch[: block.numel()].view(block.shape).copy_(block)


def _sum_of_powers(vectors: Iterable[Tensor], order: float) -> float:
    # Parts are folded as they come. Kept in a list, they would pin the freed copies between them in malloc's heap.
    total = 0.0
    for vector in vectors:
        chunks = (part.abs() for part in vector.split(CHUNK)) if vector.is_complex() else [vector]
        for chunk in chunks:
            part = _sum_for_vector(chunk, order)
            if order != math.inf:
                total += part
            elif part > total or math.isnan(part):
                total = part
    return total


def _sum_for_vector(vector: Tensor, order: float) -> float:
    if order == math.inf:
        return _largest(vector).item()
    if order != 2:  # `sum` adds in a cascade, so it keeps its digits.
        sum_dtype = torch.promote_types(vector.dtype, torch.float32 if order == 1 else torch.float64)
        copies = (in_scratch(chunk, sum_dtype).abs_() for chunk in vector.split(CHUNK))
        return sum((sizes if order == 1 else sizes.pow_(order)).sum().item() for sizes in copies)
    total = 0.0
    rows, rest = divmod(vector.numel(), ROW)
    if rows:
        body = vector[:-rest] if rest else vector
        total += _sums_of_squares(body.view(rows, ROW)).sum(dtype=torch.float64).item()
    if rest:
        tail = vector[-rest:]
        norm = vector_norm(tail.float() if vector.element_size() == 2 else tail).item()
        total += norm * norm
    return total


def _sums_of_small(tensors: list[Tensor], sizes: Sequence[int], rows: list[int] | None, order: float) -> Tensor:
    """The power of each small tensor, or of each of its rows, from a few copies that hold many of them."""
    parts = []
    for batch in _batches(sizes):
        values = concatenate(tensors[batch])
        lengths = _integers(sizes[batch])
        values = in_scratch(values.abs() if values.is_complex() else values, torch.float64)
        if order != 2:
            values.abs_()
        if order != math.inf:
            values.pow_(order)
        if rows is not None:
            counts = _integers(rows[batch])
            lengths = (lengths // counts).repeat_interleave(counts)
        parts.append(torch.segment_reduce(values, "max" if order == math.inf else "sum", lengths=lengths, unsafe=True))
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _integers(numbers: Sequence[int]) -> Tensor:
    return devices.vector(tuple(numbers), torch.int64, CPU)


def _largest(vector: Tensor) -> Tensor:
    low, high = vector.aminmax()
    return torch.maximum(low.abs(), high.abs())


def _sums_of_squares(rows: Tensor) -> Tensor:
    """For each row of a contiguous matrix, in float32 at least, in one read and with no copy.

    On 16 bits, `vector_norm` rounds its result to them, or first copies its input. Group norm's weight gradient does
    neither: it is (sum(dy * x) - sum(dy) * mean) * rstd for each channel, our sum for dy = x, mean = 0 and rstd = 1.
    """
    if rows.element_size() > 2:
        norms: Tensor = vector_norm(rows, dim=1)
        return norms.square_()
    count, width = rows.shape
    x = rows.unsqueeze(0)
    weight = rows.new_ones(count, dtype=torch.float32)
    mean = weight.new_zeros(1, 1)
    rstd = weight.new_ones(1, 1)
    only_weight = [False, True, False]
    backward = torch.ops.aten.native_group_norm_backward
    sums: Tensor = backward(x, x, mean, rstd, weight, 1, count, width, 1, only_weight)[1]
    nan = sums.isnan()
    # An inf times the mean of 0 has become NaN too. torch's norm tells the two apart.
    return sums.where(~nan, vector_norm(rows, dim=1)) if nan.any() else sums


def _batches(sizes: Sequence[int]) -> Iterator[slice]:
    """Runs of small tensors that have at most `CHUNK` elements."""
    ends = list(accumulate(sizes))
    start = 0
    while start < len(sizes):
        stop = bisect_right(ends, ends[start] - sizes[start] + CHUNK)
        yield slice(start, stop)
        start = stop


def _vectors(tensors: list[Tensor], packed: Packing) -> Iterator[Tensor]:
    """All elements, in any order, as contiguous vectors that are not empty. Large dense tensors are not copied."""
    for index in packed.large:
        yield from _flattened(tensors[index])
    for batch in packed.alike:
        yield from _flattened(torch.cat([tensors[index] for index in batch]))
    for batch in packed.mixed:
        yield concatenate([tensors[index] for index in batch])


def _flattened(tensor: Tensor) -> Iterator[Tensor]:
    if not tensor.is_contiguous():
        tensor = tensor.squeeze()
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    if tensor.is_contiguous() or tensor.numel() <= CHUNK:
        yield tensor.contiguous().view(-1)
    else:
        for half in tensor.chunk(2):
            yield from _flattened(half)
