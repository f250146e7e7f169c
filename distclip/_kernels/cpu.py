"""Precise norms on CPU, where torch's own keep one float32 running sum and lose digits as tensors grow.

A *power* is the sum of |x|^p, or the largest |x| for the inf norm. Tensors in one call share a dtype.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.linalg import vector_norm

from distclip import _compat
from distclip._kernels.dispatch import at_least

ROW = 2048  # Added up in float32 on 8 vector lanes, a norm of this many stays within 1e-5 at worst.
CHUNK = 2**18  # Elements that are copied at once. As float32 they stay in the core's own cache.
SMALL = 2**13  # Up to here a copy into a batch is cheaper than a kernel call for the tensor.


def power(tensors: list[Tensor], order: float) -> Tensor:
    """The power of all the tensors together, in float64."""
    vectors, dtype = _vectors(tensors), tensors[0].dtype
    if dtype.is_complex:
        vectors = (chunk.abs() for vector in vectors for chunk in vector.split(CHUNK))
    # Parts are folded as they come. Kept in a list, they would pin the freed copies between them in malloc's heap.
    total = torch.zeros((), dtype=torch.float64, device="cpu")
    if order == math.inf:
        for vector in vectors:
            total = torch.maximum(total, _largest(vector))
    elif order == 2:
        for vector in vectors:
            for sums in _row_sums_of_squares(vector):
                total += sums.sum(dtype=torch.float64)
    else:  # `sum` adds in a cascade, so it keeps its digits.
        for chunk in _widened(vectors, at_least(dtype.to_real(), torch.float32 if order == 1 else torch.float64)):
            total += (chunk.abs_() if order == 1 else chunk.abs_().pow_(order)).sum()
    return total


def exceeds(tensors: list[Tensor], bound: float) -> bool:
    """Whether an element lies beyond ±`bound`. It stops at the first that does, where a pass to clamp will follow."""
    chunks = (chunk for vector in _vectors(tensors) for chunk in vector.split(8 * CHUNK))
    return any(bool(_largest(chunk) > bound) for chunk in chunks)


def powers(tensors: list[Tensor], order: float) -> Tensor:
    """The power of each tensor, in float64. None is empty."""
    small = [index for index, tensor in enumerate(tensors) if tensor.numel() <= ROW]
    result = torch.empty(len(tensors), dtype=torch.float64, device="cpu")
    if small:
        wide = at_least(tensors[0].dtype, torch.float32 if order in (2, math.inf) else torch.float64)
        norms = torch.stack(torch._foreach_norm([tensors[index] for index in small], order, dtype=wide)).double()
        result[torch.tensor(small, device="cpu")] = norms if order == math.inf else norms.pow_(order)
    for index in set(range(len(tensors))).difference(small):
        result[index] = power([tensors[index]], order)
    return result


def row_squares(tensor: Tensor) -> Tensor:
    """The squared L2 norm of each index of the first dimension, in float64."""
    width, squares = tensor[0].numel(), tensor.new_zeros(len(tensor), dtype=torch.float64)
    wide = at_least(tensor.dtype, torch.float32)
    if width > CHUNK:
        for index, row in enumerate(tensor):
            squares[index] = power([row], 2.0)
    elif tensor.dtype == wide and tensor.is_contiguous():
        _add_row_squares(squares, tensor.view(-1, width))
    else:
        scratch, rows = tensor.new_empty(min(CHUNK, tensor.numel()), dtype=wide), CHUNK // width
        for block, part in zip(tensor.split(rows), squares.split(rows), strict=True):
            _add_row_squares(part, scratch[: block.numel()].view(block.shape).copy_(block).view(-1, width))
    return squares


def _add_row_squares(squares: Tensor, matrix: Tensor) -> None:
    for columns in matrix.split(ROW, dim=1):
        squares += vector_norm(columns, dim=1).double().square_()


def _largest(vector: Tensor) -> Tensor:
    low, high = vector.aminmax()
    return torch.maximum(low.abs(), high.abs())


def _row_sums_of_squares(vector: Tensor) -> Iterator[Tensor]:
    rows, rest = divmod(vector.numel(), ROW)
    narrow = vector.element_size() == 2
    if rows:
        body = (vector[:-rest] if rest else vector).view(rows, ROW)
        yield _narrow_sums_of_squares(body) if narrow else vector_norm(body, dim=1).square_()
    if rest:
        tail = vector[-rest:]
        yield vector_norm(tail.float() if narrow else tail, dim=0, keepdim=True).square_()


def _narrow_sums_of_squares(rows: Tensor) -> Tensor:
    """Float32 sums of squares of 16-bit rows, in one read and with no copy.

    `vector_norm` rounds its result to 16 bits, or first copies its input. Batch norm's weight gradient does neither:
    it is sum(dy * (x - mean)) * invstd for each channel, which is what we want for dy = x, mean = 0 and invstd = 1.
    """
    x, ones = rows.unsqueeze(0), rows.new_ones(len(rows), dtype=torch.float32)
    mean, only_weight = torch.zeros_like(ones), [False, True, False]
    sums: Tensor = torch.ops.aten.native_batch_norm_backward(
        x, x, ones, None, None, mean, ones, True, 0.0, only_weight
    )[1]
    return sums


def _widened(vectors: Iterator[Tensor], dtype: torch.dtype) -> Iterator[Tensor]:
    """Copy the vectors through one scratch buffer. A chunk is valid until the next is asked for."""
    scratch = torch.empty(CHUNK, dtype=dtype, device="cpu")
    for vector in vectors:
        for chunk in vector.split(CHUNK):
            size = chunk.numel()
            yield (scratch if size == CHUNK else scratch[:size]).copy_(chunk)


def _vectors(tensors: list[Tensor]) -> Iterator[Tensor]:
    """All elements, in any order, as contiguous vectors that are not empty. Large dense tensors are not copied."""
    batch: list[Tensor] = []
    batched = 0
    for tensor in tensors:
        size = tensor.numel()
        if size > SMALL:
            yield from _flattened(tensor)
        elif size:
            batch.append(tensor)
            batched += size
            if batched > CHUNK - SMALL:
                yield _compat.concatenate(batch)
                batch, batched = [], 0
    if batch:
        yield _compat.concatenate(batch)


def _flattened(tensor: Tensor) -> Iterator[Tensor]:
    if not tensor.is_contiguous():
        tensor = tensor.squeeze()
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    if tensor.is_contiguous() or tensor.numel() <= CHUNK:
        yield tensor.contiguous().view(-1)
    else:
        for half in tensor.chunk(2):
            yield from _flattened(half)
