"""`Members` is a weak set that several threads may use. It can keep a patch on for as long as it has members."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

_Member = TypeVar("_Member")


class Members(Generic[_Member]):
    """Objects in the order in which they were added. None is kept alive.

    Args:
        patch: It is called for the first member. The function that it returns is called when the last one has gone.
    """

    def __init__(self, patch: Callable[[], Callable[[], None]] | None = None) -> None:
        self._references: dict[int, weakref.ref[_Member]] = {}
        self._patch = patch
        self._unpatch: Callable[[], None] | None = None
        self._lock = threading.RLock()

    def __iter__(self) -> Iterator[_Member]:
        # Copying a dict is one step for Python, so no other thread can change it meanwhile.
        members = [reference() for reference in self._references.copy().values()]
        return iter([member for member in members if member is not None])

    def __bool__(self) -> bool:
        return bool(self._references)

    def __contains__(self, member: object) -> bool:
        return id(member) in self._references

    def add(self, member: _Member) -> None:
        key = id(member)
        if key in self._references:
            return
        members = weakref.ref(self)

        def forget(_: object) -> None:
            alive = members()
            if alive is not None:
                alive._remove(key)

        with self._lock:
            self._references[key] = weakref.ref(member, forget)
            if self._patch is not None and self._unpatch is None:
                self._unpatch = self._patch()

    def discard(self, member: _Member) -> None:
        if id(member) in self._references:
            self._remove(id(member))

    def _remove(self, key: int) -> None:
        with self._lock:
            self._references.pop(key, None)
            unpatch = self._unpatch
            if unpatch is not None and not self._references:
                self._unpatch = None
                unpatch()
