"""Wrap a method of one object, such as a scaler or an optimizer, and leave its class alone."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any


class _Wrapper:
    """It keeps no object alive, and a copy or a pickle of the object gets the class's own method."""

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        shadowed = vars(owner).get(name)
        # A scheduler looks for its mark on `optimizer.step`.
        vars(self).update(getattr(shadowed, "__dict__", {}))
        self._owner = weakref.ref(owner)
        self.__name__ = name
        self._around = around
        self._shadowed = shadowed

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._owner(), self.__wrapped__, *args, **kwargs)

    @property
    def __self__(self) -> Any:
        return self._owner()

    @property
    def __wrapped__(self) -> Any:
        """The method as it was. `inspect.signature` follows this name."""
        owner = self._owner()
        return self._shadowed or functools.partial(getattr(type(owner), self.__name__), owner)

    @property
    def __func__(self) -> Callable[..., Any]:
        """A scheduler takes this object for a bound method, and wraps its function."""
        return lambda _, /, *args, **kwargs: self(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._owner(), self.__name__)


def wrap_method(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """From now on, `owner.name(...)` is `around(owner, original, ...)`. It must be harmless for two to nest."""
    if not isinstance(vars(owner).get(name), _Wrapper):
        vars(owner)[name] = _Wrapper(owner, name, around)


def unwrap_method(owner: Any, name: str) -> None:
    """Take our wrapper off, unless other code has put one of its own around it."""
    wrapper = vars(owner).get(name)
    if not isinstance(wrapper, _Wrapper):
        return
    if wrapper._shadowed is None:
        del vars(owner)[name]
    else:
        vars(owner)[name] = wrapper._shadowed


def state_without_wrappers(owner: Any, get_state: Callable[[], Any]) -> Any:
    """Put this around `__getstate__`, so that a copy of the object shows no trace of us."""
    state = get_state()
    if not isinstance(state, dict):
        return state
    theirs = {name: value for name, value in state.items() if not isinstance(value, _Wrapper)}
    wrappers = [value for value in state.values() if isinstance(value, _Wrapper)]
    return theirs | {each.__name__: each._shadowed for each in wrappers if each._shadowed is not None}


class StandIn:
    """It is called in place of a closure, and shows that closure's attributes to an optimizer that reads them."""

    def __init__(self, closure: Callable[..., Any], call: Callable[..., Any]) -> None:
        self.__wrapped__ = closure
        self._call_instead = call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call_instead(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks for it."""
        return type(self.__wrapped__)
