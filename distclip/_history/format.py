"""The file that one rank writes for one record. docs/record.md describes it for other readers.

After `MAGIC` and the version come frames. A note is a JSON object, and a row is one step.
"""

from __future__ import annotations

import json
import struct
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

from distclip._history.snapshot import Call

SUFFIX = ".distclip"
MAGIC = b"distclip record\n"
VERSION = 1
PREAMBLE = MAGIC + struct.pack("<I", VERSION)
NOTE, ROW, FINGERPRINTS = b"NRF"

# A row has the step and the norm as float64. All that follows is float32: the other fields, the fields of each of a
# watched script's calls, and a norm for each column.
ROW_FIELDS = (*Call._fields, "pattern", "progress")
CALL_FIELDS = ("limit", "norm", "local", "loss_scale", "clipped")
WIDE = struct.Struct("<dd")
FINGERPRINT_LENGTH = 10  # the norm, the tolerance, and 8 projections

_HEAD, _CHECK = struct.Struct("<BI"), struct.Struct("<I")
_SHORTEST_ROW = _HEAD.size + 2 * _CHECK.size + WIDE.size + 4 * (len(ROW_FIELDS) - 2)


class Column(NamedTuple):
    """What a rank holds of one of the model's tensors. A group is given by its place in the file's list of groups."""

    name: str
    shape: tuple[int, ...] = ()  # of the whole tensor
    cuts: tuple[int, ...] = ()  # the groups whose ranks hold its other shards
    copies: tuple[int, ...] = ()  # the groups in which a wrapper keeps replicas of this shard
    place: tuple[int, ...] = ()  # which shard this is. In a Clipper's record, which stage's or expert's tensor


class CallSite(NamedTuple):
    """One of the clipping calls of a watched script's step."""

    function: str
    where: str  # the file and the line
    columns: tuple[tuple[int, int], ...]  # the starts and ends of the runs of columns that it was given
    order: float
    rounding: float  # the relative error that its dtypes allow
    partial: tuple[int, ...] = ()  # the ranks whose parts add up to its norm, if that is a partial DTensor
    is_repeat: bool = False  # whether its gradients are no longer those that the row's norms describe
    was_changed: bool = False  # whether its gradients were written to between the backward pass and the call


class RecordError(ValueError):
    """A file cannot be read as a record."""


def frame(kind: int, payload: bytes) -> bytes:
    """The length has a checksum of its own, or damage to it would pass for a torn end."""
    head = _HEAD.pack(kind, len(payload))
    return b"".join([head, _CHECK.pack(zlib.crc32(head)), payload, _CHECK.pack(zlib.crc32(payload))])


def note(**contents: Any) -> bytes:
    return frame(NOTE, json.dumps(contents, separators=(",", ":")).encode())


def row(values: Sequence[float]) -> bytes:
    return frame(ROW, WIDE.pack(*values[:2]) + floats(values[2:]))


def without_rows(data: bytes) -> bytes:
    """Of whole frames, those that later rows may depend on."""
    kept = []
    offset = 0
    while offset < len(data):
        kind, length = _HEAD.unpack_from(data, offset)
        end = offset + _HEAD.size + length + 2 * _CHECK.size
        if kind != ROW:
            kept.append(data[offset:end])
        offset = end
    return b"".join(kept)


def floats(values: Iterable[float]) -> bytes:
    return array("f", values).tobytes()


def frames(file: BinaryIO, size: int) -> Iterator[tuple[int, int, bytes]]:
    """The kind, the offset and the payload of each whole frame in the first `size` bytes."""
    start = file.read(len(PREAMBLE))
    if len(start) < len(PREAMBLE) and PREAMBLE.startswith(start):
        return
    if not start.startswith(MAGIC) or len(start) < len(PREAMBLE):
        raise RecordError("is not a distclip record; move it away, or name another folder")
    if (version := _CHECK.unpack_from(start, len(MAGIC))[0]) != VERSION:
        raise RecordError(f"has version {version} of the format, and this release reads {VERSION}; upgrade distclip")
    offset, head_size = len(start), _HEAD.size + _CHECK.size
    while offset + head_size <= size:
        head = file.read(head_size)
        kind, length = _HEAD.unpack_from(head)
        if zlib.crc32(head[: _HEAD.size]) != _CHECK.unpack_from(head, _HEAD.size)[0]:
            break
        if (end := offset + head_size + length + _CHECK.size) > size:
            return
        payload = file.read(length)
        if zlib.crc32(payload) != _CHECK.unpack(file.read(_CHECK.size))[0]:
            break
        yield kind, offset + head_size, payload
        offset = end
    else:
        return
    if size - offset < _SHORTEST_ROW:
        return
    # A machine that loses power may leave zeros where the end of the last row should be.
    file.seek(file.tell() - 1)
    if file.read(1) != b"\0" or any(block.strip(b"\0") for block in iter(lambda: file.read(2**20), b"")):
        raise damaged(offset)


def damaged(offset: int) -> RecordError:
    return RecordError(f"is damaged at byte {offset:,}; cut it there, or move it away to read the other ranks' files")
