"""These are the Triton kernels. `tiling` explains segments, parts and folds.

A 16-byte load needs a promise of alignment, so each loop has a second form for other addresses. Both give the same
elements to the same lanes in the same order, and one reduction follows, so no sum depends on an address. Maxima are
taken on the bits of |x|, where NaN is the largest, because `tl.max` drops it. Nothing is autotuned: that would rerun a
write on live gradients.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from distclip._kernels.triton import tiling
from distclip._kernels.triton.tiling import SegmentField

TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
WARPS, FOLD_WARPS = 8, 4
INTERPRETED = bool(triton.knobs.runtime.interpret)

_INTERPRETED = tl.constexpr(INTERPRETED)
_CHUNK, _BLOCK = tl.constexpr(tiling.CHUNK), tl.constexpr(tiling.BLOCK)
_WIDE, _MEDIUM, _NARROW = tl.constexpr(tiling.WIDE), tl.constexpr(tiling.MEDIUM), tl.constexpr(tiling.NARROW)
_FIELDS = tl.constexpr(len(SegmentField))
_LENGTH, _WIDTH, _SKIP, _UNIT, _HEIGHT, _PARTS, _PROGRAM, _PARTIAL, _FOLD = (tl.constexpr(int(f)) for f in SegmentField)

# In every kernel ORDER is 1 or 2, or 0 for the inf norm.


@triton.jit
def _locate(addresses: tl.tensor, segments: tl.tensor, owners: tl.tensor) -> tl.tuple:
    """This program's segment, that segment's address, and the program's number within it."""
    owner = tl.load(owners + tl.program_id(0)).to(tl.int64)
    segment = segments + owner * _FIELDS
    return segment, tl.load(addresses + owner), tl.program_id(0) - tl.load(segment + _PROGRAM)


@triton.jit
def _chunk(segment: tl.tensor, address: tl.tensor, part: tl.tensor, TYPE: tl.constexpr) -> tl.tuple:
    """A part of a segment of one row: a pointer and length for its aligned whole blocks, and the same for the rest."""
    SIZE: tl.constexpr = TYPE.primitive_bitwidth // 8
    count = tl.minimum(tl.load(segment + _LENGTH) - part * _CHUNK, _CHUNK).to(tl.int32)
    start = address + part * (_CHUNK * SIZE)
    body = tl.where(start % 16 == 0, count // _BLOCK * _BLOCK, 0)
    aligned = tl.multiple_of(start.to(tl.pointer_type(TYPE)), 16)
    return aligned, body, (start + body * SIZE).to(tl.pointer_type(TYPE)), count - body


@triton.jit
def _narrowed(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if _INTERPRETED and tl.bfloat16 == TYPE:  # The interpreter truncates, where a GPU rounds to the nearest even.
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)
        narrow = bits.to(tl.uint16).to(TYPE, bitcast=True)
    else:
        narrow = x.to(TYPE)
    return narrow


# Reading


@triton.jit
def _absorb(total: tl.tensor, x: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    if ORDER == 2:
        total = tl.fma(x, x, total)
    elif ORDER == 1:
        total += tl.abs(x)
    else:
        bits = tl.maximum(total.to(tl.int32, bitcast=True), x.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
        total = bits.to(tl.float32, bitcast=True)
    return total


@triton.jit
def _read_chunk(
    segment: tl.tensor, address: tl.tensor, part: tl.tensor, bound: tl.tensor, ORDER: tl.constexpr, TYPE: tl.constexpr
) -> tl.tuple:
    """The chunk's power, and for each lane whether an element lies beyond `bound`, unless that is None."""
    aligned, body, rest, left = _chunk(segment, address, part, TYPE)
    lanes = tl.arange(0, _BLOCK)
    total, beyond = tl.full([_BLOCK], 0, tl.float32), tl.full([_BLOCK], 0, tl.int1)
    for start in range(0, body, _BLOCK):
        x = tl.load(aligned + start + lanes).to(tl.float32)
        total = _absorb(total, x, ORDER)
        if bound is not None:
            beyond |= tl.abs(x) > bound
    for start in range(0, left, _BLOCK):
        x = tl.load(rest + start + lanes, start + lanes < left, 0).to(tl.float32)
        total = _absorb(total, x, ORDER)
        if bound is not None:
            beyond |= tl.abs(x) > bound
    power = tl.max(total.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True) if ORDER == 0 else tl.sum(total)
    return power.to(tl.float64), beyond


@triton.jit
def read(
    addresses: tl.tensor,
    segments: tl.tensor,
    owners: tl.tensor,
    partials: tl.tensor,
    bound: tl.tensor,
    ORDER: tl.constexpr,
    TYPE: tl.constexpr,
) -> None:
    """A power for each program. With a bound, a second row of `partials` says which programs found an excess."""
    segment, address, part = _locate(addresses, segments, owners)
    power, beyond = _read_chunk(segment, address, part, bound, ORDER, TYPE)
    tl.store(partials + tl.program_id(0), power)
    if bound is not None:
        tl.store(partials + tl.num_programs(0) + tl.program_id(0), tl.max(beyond.to(tl.int32)).to(tl.float64))


@triton.jit
def _tile(
    segment: tl.tensor, address: tl.tensor, number: tl.tensor, HEIGHT: tl.constexpr, TYPE: tl.constexpr
) -> tl.tuple:
    """A program's rows and part; where each row starts, and its columns `low` to `high`; and how they may be loaded."""
    SIZE: tl.constexpr = TYPE.primitive_bitwidth // 8
    length, width, skip = tl.load(segment + _LENGTH), tl.load(segment + _WIDTH), tl.load(segment + _SKIP)
    parts = tl.load(segment + _PARTS).to(tl.int32)
    part = number.to(tl.int32) % parts
    rows = (number.to(tl.int32) // parts).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    column = part.to(tl.int64) * _CHUNK
    span = tl.minimum(width - column, _CHUNK)
    starts = rows * width + (column - skip)
    low = tl.minimum(tl.maximum(-starts, 0), span).to(tl.int32)
    high = tl.minimum(tl.maximum(length - starts, 0), span).to(tl.int32)
    is_aligned = (address | (length | width | skip) * SIZE) % 16 == 0
    return rows, part, rows * width < skip + length, starts, low, high, span.to(tl.int32), is_aligned


@triton.jit
def _corners(
    address: tl.tensor, starts: tl.tensor, low: tl.tensor, high: tl.tensor, ALIGNED: tl.constexpr, TYPE: tl.constexpr
) -> tl.tuple:
    """The rows' pointers and limits as columns. Rounding what is already round tells the compiler that it is."""
    STEP: tl.constexpr = 128 // TYPE.primitive_bitwidth if ALIGNED else 1
    base = address.to(tl.pointer_type(TYPE))
    if ALIGNED:
        base = tl.multiple_of(base, 16)
    return base + starts[:, None] // STEP * STEP, low[:, None] // STEP * STEP, high[:, None] // STEP * STEP


@triton.jit
def _square_columns(
    pointers: tl.tensor, low: tl.tensor, high: tl.tensor, span: tl.tensor, HEIGHT: tl.constexpr
) -> tl.tensor:
    total = tl.full([HEIGHT, _BLOCK // HEIGHT], 0, tl.float32)
    for start in range(0, span, _BLOCK // HEIGHT):
        columns = start + tl.arange(0, _BLOCK // HEIGHT)[None, :]
        x = tl.load(pointers + columns, (columns >= low) & (columns < high), 0).to(tl.float32)
        total = tl.fma(x, x, total)
    return total


@triton.jit
def _read_rows(
    segment: tl.tensor,
    address: tl.tensor,
    number: tl.tensor,
    powers: tl.tensor,
    partials: tl.tensor,
    HEIGHT: tl.constexpr,
    TYPE: tl.constexpr,
) -> None:
    rows, part, exists, starts, low, high, span, is_aligned = _tile(segment, address, number, HEIGHT, TYPE)
    if is_aligned:
        pointers, first, last = _corners(address, starts, low, high, True, TYPE)
        total = _square_columns(pointers, first, last, span, HEIGHT)
    else:
        pointers, first, last = _corners(address, starts, low, high, False, TYPE)
        total = _square_columns(pointers, first, last, span, HEIGHT)
    squares, parts = tl.sum(total, 1).to(tl.float64), tl.load(segment + _PARTS)
    if parts == 1:
        tl.store(powers + tl.load(segment + _UNIT) + rows, squares, exists)
    else:
        tl.store(partials + tl.load(segment + _PARTIAL) + rows * parts + part, squares, exists)


@triton.jit
def read_units(
    addresses: tl.tensor,
    segments: tl.tensor,
    owners: tl.tensor,
    powers: tl.tensor,
    partials: tl.tensor,
    ROWS: tl.constexpr,
    ORDER: tl.constexpr,
    TYPE: tl.constexpr,
) -> None:
    """The power of each unit that has one part. The others' parts go to `partials`. Rows have order 2 only."""
    segment, address, number = _locate(addresses, segments, owners)
    height = tl.load(segment + _HEIGHT)
    if height == 1:
        power, _ = _read_chunk(segment, address, number, None, ORDER, TYPE)
        if tl.load(segment + _PARTS) == 1:
            tl.store(powers + tl.load(segment + _UNIT), power)
        else:
            tl.store(partials + tl.load(segment + _PARTIAL) + number, power)
    elif ROWS:
        if height == _WIDE:
            _read_rows(segment, address, number, powers, partials, _WIDE, TYPE)
        elif height == _MEDIUM:
            _read_rows(segment, address, number, powers, partials, _MEDIUM, TYPE)
        else:
            _read_rows(segment, address, number, powers, partials, _NARROW, TYPE)


@triton.jit(do_not_specialize_on_alignment=["owners"])
def fold(segments: tl.tensor, owners: tl.tensor, powers: tl.tensor, partials: tl.tensor, LARGEST: tl.constexpr) -> None:
    """Combine the parts of one unit."""
    LANES: tl.constexpr = 1024
    segment = segments + tl.load(owners + tl.program_id(0)).to(tl.int64) * _FIELDS
    row, parts = tl.program_id(0) - tl.load(segment + _FOLD), tl.load(segment + _PARTS).to(tl.int32)
    own, lanes = partials + tl.load(segment + _PARTIAL) + row * parts, tl.arange(0, LANES)
    total = tl.full([LANES], 0, tl.int64 if LARGEST else tl.float64)
    for start in range(0, parts, LANES):
        x = tl.load(own + start + lanes, start + lanes < parts, 0)
        total = tl.maximum(total, tl.abs(x).to(tl.int64, bitcast=True)) if LARGEST else total + x
    power = tl.max(total).to(tl.float64, bitcast=True) if LARGEST else tl.sum(total)
    tl.store(powers + tl.load(segment + _UNIT) + row, power)


# Writing


@triton.jit
def _scale_rows(
    segment: tl.tensor,
    address: tl.tensor,
    number: tl.tensor,
    factors: tl.tensor,
    HEIGHT: tl.constexpr,
    TYPE: tl.constexpr,
) -> None:
    rows, _, exists, starts, low, high, span, is_aligned = _tile(segment, address, number, HEIGHT, TYPE)
    factor = tl.load(factors + tl.load(segment + _UNIT) + rows, exists, 1).to(tl.float32)
    high = tl.where(factor != 1, high, 0)  # A row that stays as it is is not even read.
    if tl.max(high) > 0:
        if is_aligned:
            pointers, first, last = _corners(address, starts, low, high, True, TYPE)
            _scale_columns(pointers, first, last, span, factor, HEIGHT, TYPE)
        else:
            pointers, first, last = _corners(address, starts, low, high, False, TYPE)
            _scale_columns(pointers, first, last, span, factor, HEIGHT, TYPE)


@triton.jit
def _scale_columns(
    pointers: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    span: tl.tensor,
    factor: tl.tensor,
    HEIGHT: tl.constexpr,
    TYPE: tl.constexpr,
) -> None:
    for start in range(0, span, _BLOCK // HEIGHT):
        columns = start + tl.arange(0, _BLOCK // HEIGHT)[None, :]
        inside = (columns >= low) & (columns < high)
        x = tl.load(pointers + columns, inside, 0).to(tl.float32)
        tl.store(pointers + columns, _narrowed(x * factor[:, None], TYPE), inside)


@triton.jit
def _scale_chunk(
    segment: tl.tensor, address: tl.tensor, part: tl.tensor, factor: tl.tensor, TYPE: tl.constexpr
) -> None:
    aligned, body, rest, left = _chunk(segment, address, part, TYPE)
    lanes = tl.arange(0, _BLOCK)
    for start in range(0, body, _BLOCK):
        x = tl.load(aligned + start + lanes).to(tl.float32)
        tl.store(aligned + start + lanes, _narrowed(x * factor, TYPE))
    for start in range(0, left, _BLOCK):
        x = tl.load(rest + start + lanes, start + lanes < left, 0).to(tl.float32)
        tl.store(rest + start + lanes, _narrowed(x * factor, TYPE), start + lanes < left)


@triton.jit(do_not_specialize_on_alignment=["factors"])
def scale(
    addresses: tl.tensor,
    segments: tl.tensor,
    owners: tl.tensor,
    factors: tl.tensor,
    TYPE: tl.constexpr,
) -> None:
    """Multiply by one factor."""
    factor = tl.load(factors).to(tl.float32)
    if factor != 1:  # The branch that the host cannot take without waiting.
        segment, address, part = _locate(addresses, segments, owners)
        _scale_chunk(segment, address, part, factor, TYPE)


@triton.jit(do_not_specialize_on_alignment=["factors"])
def scale_units(
    addresses: tl.tensor,
    segments: tl.tensor,
    owners: tl.tensor,
    factors: tl.tensor,
    ROWS: tl.constexpr,
    TYPE: tl.constexpr,
) -> None:
    """Multiply each unit by its own factor."""
    segment, address, number = _locate(addresses, segments, owners)
    height = tl.load(segment + _HEIGHT)
    if height == 1:
        factor = tl.load(factors + tl.load(segment + _UNIT)).to(tl.float32)
        if factor != 1:
            _scale_chunk(segment, address, number, factor, TYPE)
    elif ROWS:
        if height == _WIDE:
            _scale_rows(segment, address, number, factors, _WIDE, TYPE)
        elif height == _MEDIUM:
            _scale_rows(segment, address, number, factors, _MEDIUM, TYPE)
        else:
            _scale_rows(segment, address, number, factors, _NARROW, TYPE)


@triton.jit(do_not_specialize_on_alignment=["only_if"])
def clamp(
    addresses: tl.tensor,
    segments: tl.tensor,
    owners: tl.tensor,
    bound: tl.tensor,
    only_if: tl.tensor,
    TYPE: tl.constexpr,
) -> None:
    """Clamp to a bound that `TYPE` holds exactly, if `only_if` is None or points at a true value. NaN stays."""
    if True if only_if is None else tl.load(only_if) != 0:
        segment, address, part = _locate(addresses, segments, owners)
        aligned, body, rest, left = _chunk(segment, address, part, TYPE)
        lanes = tl.arange(0, _BLOCK)
        for start in range(0, body, _BLOCK):
            x = tl.load(aligned + start + lanes).to(tl.float32)
            if tl.max((tl.abs(x) > bound).to(tl.int32)) > 0:  # A block that stays as it is is not written.
                clamped = tl.where(x > bound, bound, tl.where(x < -bound, -bound, x))
                tl.store(aligned + start + lanes, _narrowed(clamped, TYPE))
        for start in range(0, left, _BLOCK):
            x = tl.load(rest + start + lanes, start + lanes < left, 0).to(tl.float32)
            tl.store(rest + start + lanes, _narrowed(tl.where(x > 0, bound, -bound), TYPE), tl.abs(x) > bound)
