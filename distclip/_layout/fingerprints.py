"""A fingerprint is a few numbers that stand for a tensor, by which copies on other ranks can be recognised.

They depend on each element's index in the full tensor and add up over shards, so they are the same however the tensor
is sharded. The distance between two tensors' projections estimates that between the tensors.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from distclip._kernels import float64_device
from distclip._layout.rows import Row
from distclip._layout.sharding import Cut
from distclip._torch.modes import mode_of

_Item = TypeVar("_Item")
_NEIGHBOURS = 16  # A tensor is compared with only this many sets, which keeps the time linear.
_BINS = 2048
_PROJECTIONS = 8
# The share of a norm by which copies may differ. Mixed precision leaves 16-bit values in wider tensors.
_TOLERANCE = 1e-3
_NARROW = {torch.bfloat16: 2**-5, torch.float16: 2**-8}
_LARGEST_CHUNK = 2**21  # elements, each of which takes some 40 bytes while it is read


class Fingerprint(NamedTuple):
    square: float = 0.0  # the sum of |x|²
    total: complex = 0.0
    projections: tuple[float, ...] = (0.0,) * _PROJECTIONS
    tolerance: float = max(_NARROW.values())

    @property
    def norm(self) -> float:
        return math.sqrt(self.square)

    def is_near(self, other: Fingerprint, floor: float = 0.0) -> bool:
        """Whether the two may be of copies. Norms below `floor` are allowed the difference that it would be."""
        allowed = max(self.tolerance, other.tolerance) * max(self.norm, other.norm, floor)
        return abs(self.norm - other.norm) <= allowed and math.dist(self.projections, other.projections) <= allowed

    def is_constant(self, numel: int) -> bool:
        return abs(self.total) >= (1 - 1e-12) * math.sqrt(numel * self.square)


class Fingerprints(NamedTuple):
    weight: Fingerprint
    grad: Fingerprint

    def is_near(self, other: Fingerprints) -> bool:
        return self.weight.is_near(other.weight) and self.grad.is_near(other.grad)


def joined(parts: Sequence[Fingerprint]) -> Fingerprint:
    if len(parts) == 1:
        return parts[0]
    squares, totals, projections, tolerances = zip(*parts, strict=True)
    return Fingerprint(sum(squares), sum(totals), tuple(map(sum, zip(*projections, strict=True))), min(tolerances))


def fingerprint(local: Tensor | None, row: Row, cuts: Sequence[Cut], finite: bool = False) -> Fingerprint | None:
    """`local` is a row's weights or gradient. None: it cannot be sliced. With `finite`, NaN and inf count as zero."""
    if local is None or local.is_meta or not local.numel():
        return Fingerprint()
    sums = if_sliceable(local, lambda values: _sums(values, row, cuts, finite))
    if sums is None:
        return None
    real, imaginary, square, *rest = sums.tolist()
    fitting = [share for share, misfits in zip(_NARROW.values(), rest, strict=False) if not misfits]
    total = complex(real, imaginary) if imaginary else real
    return Fingerprint(square, total, tuple(rest[len(_NARROW) :]), max([_TOLERANCE, *fitting]))


def weight_fingerprint(row: Row, cuts: Sequence[Cut]) -> Fingerprint:
    """Weights that cannot be sliced count as zeros, which leaves it to the gradients to tell tensors apart."""
    return fingerprint(row.value, row, cuts, finite=True) or Fingerprint()


def is_frozen(param: Tensor) -> bool:
    """Such a parameter adds nothing to any norm, so it needs no fingerprint."""
    return not param.requires_grad and param.grad is None


def if_sliceable(local: Tensor, read: Callable[[Tensor], Tensor]) -> Tensor | None:
    """What `read` makes of the tensor, or None if its class lacks the operations, as torchao's NF4 does."""
    if type(local) in (Tensor, nn.Parameter):
        return read(local.detach())
    try:
        return read(local.detach())
    except Exception:  # A subclass lists its operations nowhere, and each refuses with another kind of error.
        return None


def _sums(local: Tensor, row: Row, cuts: Sequence[Cut], finite: bool) -> Tensor:
    """The real and imaginary totals, the square, the misfits of each narrow dtype, and the projections."""
    device = float64_device(local.device)
    bins = torch.zeros(_BINS, dtype=torch.float64, device=device)
    sums = bins.new_zeros(3 + len(_NARROW))
    for values, numbers in _chunks(local, row, cuts, device):
        values = values.to(device).flatten()
        if values.is_complex():
            parts = torch.view_as_real(values.resolve_conj()).double()
            numbers = torch.stack([numbers, ~numbers], 1).flatten()
        else:
            parts = values.double().unsqueeze(1)
        parts = parts.nan_to_num(0.0, 0.0, 0.0) if finite else parts
        flat = parts.flatten()
        bins.index_add_(0, _bins_of_(numbers), flat)
        sums[: parts.shape[1]] += parts.sum(0)
        sums[2:] += torch.stack([flat.dot(flat), *[(flat.to(dtype) != flat).any().double() for dtype in _NARROW]])
    return torch.cat([sums, bins @ _directions().to(device)])


@functools.cache
def _directions() -> Tensor:
    """A unit vector for each bin. They sum to zero, or a large tensor's mean would drown all else."""
    half = torch.randn(
        _BINS // 2, _PROJECTIONS, dtype=torch.float64, device="cpu", generator=torch.Generator().manual_seed(0)
    )
    return torch.nn.functional.normalize(torch.cat([half, -half]))


def _bins_of_(numbers: Tensor) -> Tensor:
    """Scramble element numbers, in place. The products wrap around."""
    numbers.add_(1).mul_(0x5851F42D4C957F2D)
    numbers.bitwise_xor_(numbers >> 32).mul_(0x2545F4914F6CDD1D)
    return numbers.bitwise_right_shift_(40).bitwise_and_(_BINS - 1)


def _chunks(local: Tensor, row: Row, cuts: Sequence[Cut], device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Small views of the elements, each with their numbers in the full tensor."""
    if local.layout != torch.strided:
        yield from _sparse_chunks(local, device)
        return
    if row.original is not None:
        strides = [1]
        runs = [[range(row.original.start, row.original.start + len(local))]]
    else:
        strides = _strides(row.shape)
        runs = _runs(row.shape, cuts)
        if [sum(map(len, along)) for along in runs] != list(local.shape):  # Its shards were given sizes by hand.
            first = functools.reduce(lambda code, cut: code * cut.axis.size + cut.axis.position, cuts, 0) << 40
            strides = [1, *_strides(local.shape)]
            runs = [[range(first, first + 1)], *([range(size)] for size in local.shape)]
            local = local.unsqueeze(0)
    for values, held in _split(local, runs, _chunk_size(local)):
        numbers = torch.zeros((), dtype=torch.int64, device=device)
        for along, stride in zip(held, strides, strict=True):
            parts = [torch.arange(run.start * stride, run.stop * stride, stride, device=device) for run in along]
            numbers = numbers.unsqueeze(-1) + torch.cat(parts)
        yield values, numbers.flatten()


def _sparse_chunks(local: Tensor, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    with mode_of(local):
        sparse = local.to_sparse_coo().coalesce()
        values = sparse.values()
        indices = sparse.indices()
    width = math.prod(values.shape[1:])
    rows = max(_chunk_size(values) // width, 1)
    for start in range(0, len(values), rows):
        some = values[start : start + rows]
        firsts = torch.zeros(len(some), dtype=torch.int64, device=device)
        for along, stride in zip(indices, _strides(local.shape), strict=False):
            firsts += along[start : start + rows].to(device) * stride
        yield some, (firsts.unsqueeze(1) + torch.arange(width, device=device)).flatten()


def _chunk_size(local: Tensor) -> int:
    """A chunk takes some 30 operations. On an accelerator each is a launch, which costs more than a small chunk."""
    if local.device.type != "cpu":
        return _LARGEST_CHUNK
    return min(max(local.numel() // 256, 2**13), _LARGEST_CHUNK)


def _split(block: Tensor, runs: list[list[range]], limit: int) -> Iterator[tuple[Tensor, list[list[range]]]]:
    """Views of at most `limit` elements, each with the indices that it holds in each dimension."""
    if block.numel() <= limit:
        yield block, runs
        return
    dim = next(dim for dim, size in enumerate(block.shape) if size > 1)
    size = block.shape[dim]
    step = max(limit // (block.numel() // size), 1)
    for start in range(0, size, step):
        part = range(start, min(start + step, size))
        held = [*runs[:dim], _within(runs[dim], part), *runs[dim + 1 :]]
        yield from _split(block.narrow(dim, start, len(part)), held, limit)


def _strides(shape: torch.Size) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def _runs(shape: torch.Size, cuts: Sequence[Cut]) -> list[list[range]]:
    """For each dimension, the indices that this rank's shard holds."""
    runs = [[range(size)] for size in shape]
    for axis, dim, stripes in cuts:
        if dim is not None and stripes is not None:
            held = range(sum(map(len, runs[dim])))
            kept = [_share(_share(held, stripes, stripe), axis.size, axis.position) for stripe in range(stripes)]
            runs[dim] = [run for part in kept for run in _within(runs[dim], part)]
    return runs


def _within(runs: list[range], part: range) -> list[range]:
    """The indices at these places, if the runs are laid end to end."""
    starts = itertools.accumulate(map(len, runs), initial=0)
    pieces = []
    for start, run in zip(starts, runs, strict=False):
        pieces.append(run[max(part.start - start, 0) : max(part.stop - start, 0)])
    return [piece for piece in pieces if piece]


def _share(indices: range, count: int, position: int) -> range:
    size = (len(indices) + count - 1) // count
    return indices[position * size : (position + 1) * size]


def sets_of_copies(
    items: Sequence[_Item],
    fingerprints_of: Callable[[_Item], Fingerprints | None],
    are_copies: Callable[[_Item, _Item], bool] | None = None,
) -> list[list[_Item]]:
    """Sort items into sets of copies. By default, copies are those whose fingerprints differ only by rounding."""
    if len(items) == 1:  # This is so for every shard of a fully sharded model.
        return [[*items]]

    def match(one: _Item, other: _Item) -> bool:
        if are_copies is not None:
            return are_copies(one, other)
        ours = fingerprints_of(one)
        theirs = fingerprints_of(other)
        return ours is not None and theirs is not None and ours.is_near(theirs)

    sets: list[list[_Item]] = []
    by_bits: dict[Fingerprints | None, list[_Item]] = {}
    for item in sorted(items, key=lambda item: _direction(fingerprints_of(item))):
        bits = fingerprints_of(item)
        candidates = [by_bits.get(bits), *reversed(sets[-_NEIGHBOURS:])]
        found = next((copies for copies in candidates if copies and match(copies[0], item)), [])
        if not found:
            sets.append(found)
        found.append(item)
        by_bits[bits] = found
    return sets


def _direction(prints: Fingerprints | None) -> list[float]:
    """A key that sorts copies side by side."""
    return [each.projections[0] / each.norm if each.square else 0.0 for each in prints or ()]
