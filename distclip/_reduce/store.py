"""Agree through the key-value store of the default group. No message is sent, and no rank waits for another."""

from __future__ import annotations

import hashlib
import os
from collections import Counter

import torch.distributed as dist

from distclip._layout.groups import Axis
from distclip._torch.store import default_store

_uses = Counter[str]()  # Keys outlive `destroy_process_group()`, so this is never reset.


class Noticeboard:
    """Keys that the ranks of one group share. Each rank's n-th board for a group and a topic is the same one."""

    def __init__(self, topic: str, axis: Axis) -> None:
        group = hashlib.sha256(repr(sorted(axis.members)).encode()).hexdigest()[:16]
        prefix = f"distclip/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{topic}/{group}"
        _uses[prefix] += 1
        self._prefix = f"{prefix}/{_uses[prefix]}"
        self._store = None if dist.get_backend() == "fake" else default_store()

    def first(self, key: str, value: str) -> str:
        """Offer a value, and return the one that the first rank to come has offered."""
        return value if self._store is None else self._store.compare_set(f"{self._prefix}/{key}", "", value).decode()
