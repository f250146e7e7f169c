"""From the files in a folder to launches and records."""

from __future__ import annotations

import copy
import gc
import os
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from distclip._history import format
from distclip._history.history import History
from distclip._history.reader import RankFile
from distclip._history.record import Record
from distclip._history.writer import writer
from distclip._util.graphs import components, grouped
from distclip._util.warnings import warn
from distclip._util.wording import printable, rank_list


class Launch(NamedTuple):
    """All files from one launch, oldest first. A watched script's has those of every process that it launched."""

    files: list[RankFile]

    @property
    def script(self) -> str:
        """Empty for a `Clipper`'s own record, and in format 1."""
        return next((file.script for file in self.files if file.script), "")

    def absent(self, world: int) -> set[int]:
        """The ranks of a job of this size that have no file."""
        return set(range(world)) - {file.rank for file in self.files if file.world == world}

    def records(self) -> Iterator[Record]:
        """One at a time, since each may be large. What is loaded for them goes when they do."""
        for files in self.files_by_record():
            yield self.record_of(files)

    def files_by_record(self) -> Iterator[list[RankFile]]:
        """Loaded copies of each record's files, in the ranks' order. Their norms have not been read yet."""
        with_steps = [file for file in self.files if file.first_row]
        for of_a_job in grouped(with_steps, lambda file: file.job):
            files = [*map(copy.copy, of_a_job)]
            with without_collecting():
                for file in files:
                    file.load()
            for members in _sorted_into_records([file for file in files if len(file)]):
                yield sorted(members, key=lambda file: file.rank)

    def record_of(self, files: list[RankFile]) -> Record:
        with without_collecting():
            return Record(files, self.absent(files[0].world))


@contextmanager
def without_collecting() -> Iterator[None]:
    """Many ranks' columns are millions of small objects, and searching them for cycles takes most of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def read_records(folder: str | os.PathLike[str]) -> list[History]:
    """Read every record in or below a folder, oldest first. It needs no process group, and sends nothing.

    It warns if some ranks' files are missing. A foreign, damaged or newer file is a `ValueError` that names it.

    Args:
        folder: What was given to a `Clipper` as `record`, or to `distclip run` as `--record`.

    Example:
        >>> model = torch.nn.Linear(4, 1, bias=False)
        >>> clipper = distclip.Clipper(model, distclip.Norm(1.0), record="record")
        >>> model(torch.ones(4)).sum().backward()
        >>> report = clipper.clip()
        >>> (history,) = distclip.read_records("record")
        >>> history.norms()
        {'weight': 2.0}
    """
    with torch.device("cpu"):
        records = [record for launch in launches_in(folder) for record in launch.records()]
    for record in records:
        if record.missing:
            index = printable(str(record.files[0].path.parent))
            warn(f"The record in {index} has no file of {rank_list(record.missing)}.")
    return [record.history for record in records]


def launches_in(folder: str | os.PathLike[str]) -> list[Launch]:
    """Oldest first."""
    if not isinstance(folder, (str, os.PathLike)):
        raise TypeError(f"folder must be a path, not {folder!r}.")
    writer().flush()
    root = Path(folder).expanduser()
    if not root.is_dir():
        kind = NotADirectoryError if root.exists() else FileNotFoundError
        raise kind(f"There is no folder {printable(str(root))}; name the one that the job recorded in.")
    paths = sorted((path for path in root.rglob(f"*{format.SUFFIX}") if path.is_file()), key=os.path.getsize)
    # A file may have been copied to another place below the folder, and the longer one stands for both.
    longest = {(file.job, file.rank, file.id): file for file in map(RankFile, paths) if file.kind}
    files = sorted(longest.values(), key=lambda file: (file.time, file.rank))
    # The processes of one machine share a launch's name, and the machines share a job's.
    firsts = components([(file.job, file.launch) for file in files])
    launches: dict[int, Launch] = {}
    for file, first in zip(files, firsts, strict=True):
        launches.setdefault(first, Launch([])).files.append(file)
    return [*launches.values()]


def _sorted_into_records(files: list[RankFile]) -> list[list[RankFile]]:
    """Ranks exchange nothing about their records, and need not have the same ones.

    Clippers that work together have the same norm, or the same parameters over one group. Watched ranks with the same
    parameters belong together, and so do those that are left over, as the stages of a pipeline are.
    """
    uses = Counter[Hashable]()
    links = []
    for file in files:
        keys: list[Hashable] = [file.signature]
        if file.kind != "run":
            keys = [(file.rule, repr(file.first_row)), *[(file.rule, file.signature, group) for group in file.groups]]
        uses.update((file.rank, key) for key in keys)
        links.append([(key, uses[file.rank, key]) for key in keys])
    linked: dict[Hashable, list[RankFile]] = {}
    for file, first in zip(files, components(links), strict=True):
        uses[file.rank, first] += 1
        linked.setdefault((first, uses[file.rank, first]), []).append(file)
    records: list[list[RankFile]] = []
    for found in linked.values():
        ranks = {file.rank for file in found}
        others = (record for record in records if record[0].kind == found[0].kind == "run")
        record = next((each for each in others if ranks.isdisjoint(file.rank for file in each)), None)
        if record is None:
            records.append(found)
        else:
            record += found
    return records
