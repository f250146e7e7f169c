"""This is the format of the file that one rank writes for one record. docs/reference.md describes it too.

After `MAGIC` and the version come frames. A note is a JSON object, and a row is one step.
"""

from __future__ import annotations

import json
import math
import struct
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum, IntFlag, auto
from typing import Any, BinaryIO, NamedTuple

from distclip._history.snapshot import ABSENT, StepRow
from distclip._layout.fingerprints import Fingerprint, Fingerprints

SUFFIX = ".distclip"
MAGIC = b"distclip record\n"
VERSION = 3
PREAMBLE = MAGIC + struct.pack("<I", VERSION)
NOTE, ROW, FINGERPRINTS, END = b"NRFE"
DEEPSPEED = "DeepSpeed"  # An engine's step is a call of this function.
EDIT_TOLERANCE = 0.1  # Noise or decay may change a norm by this share after the call.


class Mark(IntFlag):
    """What a rank has measured in a watched script's step."""

    NONE = 0
    STEPPED = auto()  # An optimizer has used the gradients.
    NOT_ZEROED = auto()  # They held what an earlier step had used.
    EDITED = auto()  # They were changed after a call, however little.
    REPLACED = auto()  # The same, and not in place. Only format 2 tells the two apart.
    UNDONE = auto()  # It got them as they were before a call had changed them.
    UNCLIPPED = auto()  # No call had clipped any of one optimizer's.
    LAPSED = auto()  # That optimizer had been clipped in an earlier step. Only format 2 has this.
    OTHER_CODE = auto()  # No call had clipped them, and something else had changed them.
    PARTITIONED = auto()  # Each rank's optimizer got a part of them.
    FAR_OFF = auto()  # An optimizer got a norm that is over 10% off what a call had left.
    SCALED = auto()  # An optimizer got them with the loss scale.
    MIXED = auto()  # A scaled pass had added to them after they were unscaled.
    MAY_JOIN = auto()  # The model is under DDP's `Join`, so other replicas may take fewer steps.
    DISCARDED = auto()  # An optimizer got only zeros, where a call had left more.


class Fate(IntEnum):
    """What became of the gradients that a call left."""

    UNKNOWN = 0  # Format 1 does not say.
    UNUSED = 1
    RECEIVED = 2  # An optimizer got them.
    EARLY = 3  # A pass added to them first.
    LATE = 4  # The optimizer had stepped already.


class RunFields(NamedTuple):
    """What a row has beside its `StepRow`. In a `Clipper`'s record they keep these values."""

    pattern: int = 0  # It numbers the list of the step's calls.
    progress: float = 0  # This checksum shows whether replicas are at the same step.
    received: float = math.nan  # This rank's optimizers got this norm.
    marks: int = 0


class CallValues(NamedTuple):
    limit: float
    norm: float  # The call clipped by this.
    local: float  # Its gradients had this norm on this rank.
    loss_scale: float  # They still had this scale.
    clipped: bool


# A row has the step and the norm as float64. All that follows is float32: the other fields, the values of each of a
# watched script's calls, and a norm for each column.
ROW_FIELDS = (*StepRow._fields, *RunFields._fields)
CALL_FIELDS = CallValues._fields
WIDE = struct.Struct("<dd")
FINGERPRINT_LENGTH = 10  # It has the norm, the tolerance, and 8 projections.

_HEAD = struct.Struct("<BI")
_CHECK = struct.Struct("<I")
_SHORTEST_ROW = _HEAD.size + 2 * _CHECK.size + WIDE.size + 4 * len(StepRow._fields)


class Column(NamedTuple):
    """What a rank holds of one of the model's tensors. A group is given by its index in the file's list of groups."""

    name: str
    shape: tuple[int, ...] = ()  # It is that of the whole tensor.
    cuts: tuple[int, ...] = ()  # These groups' ranks hold its other shards.
    copies: tuple[int, ...] = ()  # A wrapper keeps replicas of this shard in these groups.
    shard_index: tuple[int, ...] = ()  # In a Clipper's record, it tells stages and experts apart.


class CallSite(NamedTuple):
    """One of the clipping calls of a watched script's step.

    Attributes:
        where: The file and the line.
        columns: The starts and ends of the runs of columns that it was given.
        rounding: The relative error that its dtypes allow.
        partial: The ranks whose parts add up to its norm, if that is a partial DTensor.
        is_repeat: Whether its gradients are no longer those that the row's norms describe.
        was_changed: Nothing reads this now. It keeps the place of the fields after it.
        limits: What it limits, as in a `ClippingCall`.
        is_of_a_stage: Whether its tensors lie in a stage of one of torch's pipelines.
        unused: The runs among its columns that no optimizer on this rank then used.
        has_unwrapped: Whether some of its tensors lie in a wrapped model, and are unknown to the wrapper.
        is_in_backward: Whether it is `backward_and_step`.
    """

    function: str
    where: str
    columns: tuple[tuple[int, int], ...]
    order: float
    rounding: float
    partial: tuple[int, ...] = ()
    is_repeat: bool = False
    was_changed: bool = False
    limits: str = "norm"
    fate: int = Fate.UNKNOWN
    is_of_a_stage: bool = False
    unused: tuple[tuple[int, int], ...] = ()
    is_in_lightning: bool = False
    has_unwrapped: bool = False
    is_in_backward: bool = False


class OptimizerSummary(NamedTuple):
    """One kind of gradients that one optimizer on one rank has received, in any step so far."""

    names: tuple[str, ...]  # The names of its first parameters stand for it.
    size: int  # It has so many parameters in all.
    what: str  # It got "gradients", "unclipped" ones, "nothing", or ones that were "zeroed" after their pass.
    model: str = ""  # Its first parameter lies in this model. Two models may have the same names inside.


class RecordError(ValueError):
    """A file cannot be read as a record."""


def frame(kind: int, payload: bytes) -> bytes:
    """The length has a checksum of its own, or damage to it would pass for a torn end."""
    head = _HEAD.pack(kind, len(payload))
    return b"".join([head, _CHECK.pack(zlib.crc32(head)), payload, _CHECK.pack(zlib.crc32(payload))])


def note(**contents: Any) -> bytes:
    return frame(NOTE, json.dumps(contents, separators=(",", ":")).encode())


def row(
    fields: Sequence[float], norms: Iterable[float], run: RunFields | None = None, calls: Iterable[CallValues] = ()
) -> bytes:
    """`fields` are those of a `StepRow`."""
    rest = [*fields[2:], *(run or RunFields()), *(value for call in calls for value in call), *norms]
    return frame(ROW, WIDE.pack(*fields[:2]) + floats(rest))


def fingerprints(step: int, columns: Iterable[Fingerprints | None]) -> bytes:
    values: list[float] = []
    for pair in columns:
        if pair is None:
            values += [ABSENT] * 2 * FINGERPRINT_LENGTH
        else:
            values += [value for each in pair for value in (each.norm, each.tolerance, *each.projections)]
    return frame(FINGERPRINTS, struct.pack("<q", step) + floats(values))


def read_fingerprint(values: Sequence[float]) -> Fingerprint:
    return Fingerprint(square=values[0] ** 2, tolerance=values[1], projections=tuple(values[2:]))


def end(files: int) -> bytes:
    """The last frame of each of the files of a watched process that has lost nothing."""
    return frame(END, _CHECK.pack(files))


def read_end(file: BinaryIO, size: int) -> int | None:
    """The count of files, if this one closes with an `end`."""
    length = len(end(0))
    file.seek(max(size - length, 0))
    data = file.read(length)
    if len(data) < length:
        return None
    files: int = _CHECK.unpack_from(data, _HEAD.size + _CHECK.size)[0]
    return files if data == end(files) else None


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


def read_version(file: BinaryIO) -> int | None:
    """None: the file ends before it."""
    file.seek(0)
    preamble = file.read(len(PREAMBLE))
    if len(preamble) < len(PREAMBLE) and MAGIC.startswith(preamble[: len(MAGIC)]):
        return None
    if not preamble.startswith(MAGIC):
        raise RecordError("is not a distclip record; move it away, or name another folder")
    version: int = _CHECK.unpack_from(preamble, len(MAGIC))[0]
    if not 1 <= version <= VERSION:
        raise RecordError(f"has version {version} of the format, and this release reads {VERSION}; upgrade distclip")
    return version


def frames(file: BinaryIO, size: int) -> Iterator[tuple[int, int, bytes]]:
    """The kind, the offset and the payload of each whole frame in the first `size` bytes."""
    if read_version(file) is None:
        return
    offset = len(PREAMBLE)
    head_size = _HEAD.size + _CHECK.size
    while offset + head_size <= size:
        head = file.read(head_size)
        kind, length = _HEAD.unpack_from(head)
        if zlib.crc32(head[: _HEAD.size]) != _CHECK.unpack_from(head, _HEAD.size)[0]:
            break
        end = offset + head_size + length + _CHECK.size
        if end > size:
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
