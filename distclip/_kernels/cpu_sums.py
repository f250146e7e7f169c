"""Precise norms on CPU, where torch's own keep one float32 running sum and lose digits as tensors grow.

A *power* is the sum of |x|^p, or the largest |x| for the inf norm. Tensors in one call share a dtype.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.linalg import vector_norm

from distclip._base.kernels import concatenate

ROW = 2048  # Added up in float32 on 8 vector lanes, a norm of this many stays within 1e-5 at worst.
CHUNK = 2**18  # Elements that are copied at once. As float32 they stay in the core's own cache.
SMALL = 2**13  # Up to here a copy into a batch is cheaper than a kernel call for the tensor.

_SCRATCH = threading.local()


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
        wide = torch.promote_types(dtype.to_real(), torch.float32 if order == 1 else torch.float64)
        for chunk in (chunk for vector in vectors for chunk in vector.split(CHUNK)):
            sizes = _in_scratch(chunk, wide).abs_()
            total += (sizes if order == 1 else sizes.pow_(order)).sum()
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
        wide = torch.promote_types(tensors[0].dtype, torch.float32 if order in (2, math.inf) else torch.float64)
        norms = torch.stack(torch._foreach_norm([tensors[index] for index in small], order, dtype=wide)).double()
        result[torch.tensor(small, device="cpu")] = norms if order == math.inf else norms.pow_(order)
    for index in set(range(len(tensors))).difference(small):
        result[index] = power([tensors[index]], order)
    return result


def row_squares(tensor: Tensor) -> Tensor:
    """The squared L2 norm of each index of the first dimension, in float64."""
    width, squares = tensor[0].numel(), tensor.new_zeros(len(tensor), dtype=torch.float64)
    wide = torch.promote_types(tensor.dtype, torch.float32)
    if width > CHUNK:
        for index, row in enumerate(tensor):
            squares[index] = power([row], 2.0)
    elif tensor.dtype == wide and tensor.is_contiguous():
        _add_row_squares(squares, tensor.view(-1, width))
    else:
        rows = CHUNK // width
        for block, part in zip(tensor.split(rows), squares.split(rows), strict=True):
            _add_row_squares(part, _in_scratch(block, wide).view(-1, width))
    return squares


def scale_narrow_rows_(grad: Tensor, column: Tensor) -> None:
    """Multiply 16-bit rows by float32 factors. `mul_` on mixed dtypes would first copy all of `grad`."""
    rows = CHUNK // grad[0].numel()
    if not rows:
        for row, factor in zip(grad, column.flatten(), strict=True):
            row.mul_(factor)
        return
    for block, part in zip(grad.split(rows), column.split(rows), strict=True):
        block.copy_(_in_scratch(block, torch.float32).mul_(part))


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


def _in_scratch(block: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous copy of at most `CHUNK` elements, valid until this thread's next.

    The buffer is kept: allocated for each block, its freed copies fragment malloc's heap up to the gradients' size.
    """
    buffers = vars(_SCRATCH)
    if str(dtype) not in buffers:
        with torch.inference_mode(False):
            buffers[str(dtype)] = torch.empty(CHUNK, dtype=dtype, device="cpu")
    scratch: Tensor = buffers[str(dtype)]
    return scratch[: block.numel()].view(block.shape).copy_(block)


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
                yield concatenate(batch)
                batch, batched = [], 0
    if batch:
        yield concatenate(batch)


def _flattened(tensor: Tensor) -> Iterator[Tensor]:
    if not tensor.is_contiguous():
        tensor = tensor.squeeze()
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    if tensor.is_contiguous() or tensor.numel() <= CHUNK:
        yield tensor.contiguous().view(-1)
    else:
        for half in tensor.chunk(2):
            yield from _flattened(half)
