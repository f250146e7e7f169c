"""Agree through the key-value store of the default group. No message is sent, and no rank waits for another."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import time
import uuid
import weakref
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from distclip._layout.sharding import Axis
from distclip._torch.process_groups import default_store

_uses = Counter[str]()  # Keys outlive `destroy_process_group()`, so this is never reset.
_job_names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # by the default group


class Attempt(NamedTuple):
    """One start of this node's workers by torchrun."""

    name: str
    began: float  # in seconds since the epoch


def torchrun_attempt() -> Attempt | None:
    """Only a node that has failed counts a restart, but each makes the attempt's log folder anew."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if not error_file:
        return None
    all_attempts = Path(error_file).parent.parent.parent  # The file is attempt_<count>/<local rank>/error.json in it.
    try:
        began = all_attempts.stat().st_mtime
    except OSError:
        return None
    digest = hashlib.sha256(os.fsencode(f"{all_attempts} {began}")).hexdigest()
    return Attempt(f"torchrun-{digest[:12]}", began)


def new_name() -> str:
    return f"{time.strftime('%Y-%m-%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"


def job_name() -> str:
    """A name that the ranks of the default group share, and that no earlier job on the same store had."""
    group = dist.group.WORLD
    if group not in _job_names:
        _job_names[group] = new_name()
        with contextlib.suppress(RuntimeError):  # The store of the fake backend holds nothing.
            _job_names[group] = _join_job(_job_names[group])
    return _job_names[group]


def _join_job(proposal: str) -> str:
    """The store holds the latest job. A rank joins that one, or replaces it if it is over."""
    store = default_store()
    key = f"distclip/latest job/{dist.get_world_size()}"
    ours = json.dumps([proposal, time.time()])

    def is_new_member(name: str) -> bool:
        return store.add(f"distclip/{name}/members/{dist.get_rank()}", 1) == 1

    latest = store.compare_set(key, "", ours).decode()
    name, named_at = json.loads(latest)
    # A job is over if it has had this rank already. A rank may fail before it joins, so the job's age counts too.
    attempt = torchrun_attempt()
    is_of_former_attempt = attempt is not None and named_at < attempt.began
    if is_of_former_attempt or not is_new_member(name):
        # Where several ranks replace it at once, all get the first one's name.
        name, _ = json.loads(store.compare_set(key, latest, ours))
        is_new_member(name)
    return str(name)


class Noticeboard:
    """Keys that the ranks of one group share. Each rank's n-th board for a group and a topic is the same one."""

    def __init__(self, topic: str, axis: Axis) -> None:
        group = hashlib.sha256(repr(sorted(axis.members)).encode()).hexdigest()[:16]
        board = f"{topic}/{group}"
        _uses[board] += 1
        self._prefix = f"distclip/{job_name()}/{board}/{_uses[board]}"
        self._store = None if dist.get_backend() == "fake" else default_store()

    def first(self, key: str, value: str) -> str:
        """Offer a value, and return the one that the first rank to come has offered."""
        return value if self._store is None else self._store.compare_set(f"{self._prefix}/{key}", "", value).decode()
