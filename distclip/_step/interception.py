"""Wrap one method of one object, such as an optimizer's `step`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any


class _Interception:
    """It keeps no object alive, and a copy or a pickle of the object gets the class's own method."""

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        shadowed = vars(owner).get(name)
        vars(self).update(getattr(shadowed, "__dict__", {}))  # A scheduler looks for its mark on `optimizer.step`.
        self._owner, self._name, self._around, self._shadowed = weakref.ref(owner), name, around, shadowed

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        owner = self._owner()
        original = self._shadowed or getattr(type(owner), self._name).__get__(owner)
        return self._around(owner, original, *args, **kwargs)

    @property
    def __func__(self) -> Callable[..., Any]:
        """What a scheduler wraps, taking this for a bound method."""
        return lambda _, *args, **kwargs: self(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        owner = self._owner()
        return functools.partial, (getattr(type(owner), self._name), owner)


def intercept(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """From now on, `owner.name(...)` is `around(owner, original, ...)`. It must be harmless for two to nest."""
    if not isinstance(vars(owner).get(name), _Interception):
        vars(owner)[name] = _Interception(owner, name, around)
