"""A thread appends to a record's files, so that a step waits neither for the device nor for the disk."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from distclip._history import format
from distclip._kernels import HostCopy, HostQueue
from distclip._reduce.store import job_name, new_name, torchrun_attempt
from distclip._util.warnings import warn_without_raising

_PAUSE = 0.1  # The thread waits this many seconds between two writes.
_IDLE_PAUSES = 10  # After this many pauses without work it ends, until there is more to write.
_PATIENCE = 5.0  # At the exit it waits this many seconds for a device, which may hang.


class JobRank(NamedTuple):
    """A process within the ranks that share a default group. A launch may have several jobs."""

    job: str
    rank: int
    world: int


class RecordFile:
    """A rank's file of one record. It is made with its first contents, and never over another file.

    A write that fails loses its rows. Its notes wait for the next write.
    """

    def __init__(self, folder: Path, rank: JobRank, **header: Any) -> None:
        identifier = uuid.uuid4().hex[:8]
        common = rank._asdict() | {"time": time.time(), "id": identifier}
        self.folder = folder
        self.pid = os.getpid()
        self.has_failed = False
        self._path = folder / rank.job / f"rank{rank.rank}-{identifier}{format.SUFFIX}"
        self._unwritten = format.note(**common | header)
        # This is the size after the last write that succeeded, or None while there is no file.
        self._size: int | None = None

    def append(self, encode: Callable[[], bytes], copies: Sequence[HostCopy] = ()) -> None:
        """Have the thread write what `encode` returns, once the `copies` have arrived."""
        writer().submit(self, encode, copies)

    def write(self, encoders: list[Callable[[], bytes]]) -> None:
        frames = [self._unwritten]
        for encode in encoders:
            try:
                frames.append(encode())
            except Exception as error:
                self.fail(error)
        data = b"".join(frames)
        try:
            self._append_to_disk(data)
            self._unwritten = b""
        except OSError as error:
            self._unwritten = format.without_rows(data)
            self.fail(error)

    def _append_to_disk(self, data: bytes) -> None:
        if self._size is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch(exist_ok=False)
            self._size = 0
        if not self._size:
            data = format.PREAMBLE + data
        # In this mode a deleted file is a failure, and not the beginning of one that has no header.
        with open(self._path, "r+b") as file:
            if self.has_failed:
                file.truncate(self._size)  # A part of a frame may have been written.
            file.seek(self._size)
            file.write(data)
        self._size += len(data)

    def fail(self, error: Exception) -> None:
        self.has_failed = True
        if self.folder not in writer().failed_folders:
            writer().failed_folders.add(self.folder)
            warn_without_raising(
                f"distclip cannot write its record in {self.folder} ({error}). Training goes on, and the record "
                "lacks the steps until writing works again."
            )


class Writer:
    """The queue and the thread that write all of a process's records.

    The thread is no daemon, since a process of `multiprocessing` joins its threads at the exit but runs no `atexit`
    handler.
    """

    def __init__(self) -> None:
        self.failed_folders: set[Path] = set()
        self.own_job: str | None = None
        # This is called before each write, and may submit more.
        self.collect: Callable[[bool], None] = lambda is_last: None
        self._queue: HostQueue[tuple[RecordFile, Callable[[], bytes]]] = HostQueue()
        self._writing = threading.Lock()
        self._waking = threading.Lock()
        self._is_awake = self._was_woken = False

    def submit(self, file: RecordFile, encode: Callable[[], bytes], copies: Sequence[HostCopy]) -> None:
        self._queue.put((file, encode), *copies)
        self.wake()

    def wake(self) -> None:
        with self._waking:
            self._was_woken = True
            if not self._is_awake and threading.main_thread().is_alive():
                threading.Thread(target=self._work, name="distclip record", daemon=False).start()
                self._is_awake = True

    def flush(self) -> bool:
        """Write everything now. Tell whether the devices have answered in time."""
        self.collect(True)
        self._write_what_arrives()  # The launcher may kill this process while it waits for the rest.
        return self._write_what_arrives(_PATIENCE)

    def _work(self) -> None:
        idle = 0
        main = threading.main_thread()
        while main.is_alive():
            with self._waking:
                idle = 0 if self._was_woken else idle + 1
                self._was_woken = False
                if idle >= _IDLE_PAUSES and not self._queue:
                    self._is_awake = False
                    return
            with contextlib.suppress(Exception):  # The script's next event meets the same fault, and reports it.
                self.collect(False)
            self._write_what_arrives()
            main.join(_PAUSE)
        self.flush()

    def _write_what_arrives(self, patience: float = 0.0) -> bool:
        """Write the rows whose copies have reached the host. Tell whether that was all that had been submitted."""
        with self._writing:
            submitted = len(self._queue)
            ready: dict[RecordFile, list[Callable[[], bytes]]] = {}
            for (file, encode), _ in self._queue.take(patience):
                ready.setdefault(file, []).append(encode)
            for file, encoders in ready.items():
                file.write(encoders)
        return sum(map(len, ready.values())) >= submitted


# Each process id has its own writer, since a fork inherits its parent's queue and locks, but no thread.
_WRITERS: dict[int, Writer] = {}


def writer() -> Writer:
    pid = os.getpid()
    # Two threads may get here at once, and `setdefault` gives both the same writer.
    return _WRITERS.get(pid) or _WRITERS.setdefault(pid, Writer())


atexit.register(lambda: writer().flush())


def this_job() -> JobRank:
    if dist.is_available() and dist.is_initialized():
        return JobRank(job_name(), dist.get_rank(), dist.get_world_size())
    attempt = torchrun_attempt()
    if attempt:
        return JobRank(attempt.name, int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))
    known = writer()
    known.own_job = known.own_job or new_name()
    return JobRank(known.own_job, 0, 1)
