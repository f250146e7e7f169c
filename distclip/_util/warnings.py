"""This file gives distclip's warnings, and points them at the user's line.

A user may have made warnings errors. So inside a call they wait for its end, when no other rank waits for this one.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

import torch

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_NOT_THE_USERS = (f"{Path(__file__).parents[1]}{os.sep}", f"{Path(torch.__file__).with_name('utils')}{os.sep}")


class _Call(threading.local):
    warnings: list[Warning] | None = None  # It is None while no call is running.


_call = _Call()


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's line: now, or at the end of the running call. A compiled call warns of nothing."""
    if torch.compiler.is_compiling():
        return
    if _call.warnings is not None:
        _call.warnings.append(category(message))
        return
    frame = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)


def warns_last(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Hold a function's warnings until it returns. Decorate each call that may send messages with it."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if torch.compiler.is_compiling() or _call.warnings is not None:
            return function(*args, **kwargs)
        waiting: list[Warning] = []
        _call.warnings = waiting
        try:
            return function(*args, **kwargs)
        finally:
            _call.warnings = None
            for warning in waiting:
                warn(str(warning), type(warning))

    return call


def drop_repeats(given: set[str]) -> None:
    """Take the warnings `given` earlier off the list, and add the others to `given`.

    A `RuntimeWarning` tells of an event, which may happen again, so it stays.
    """
    if torch.compiler.is_compiling() or not _call.warnings:
        return
    _call.warnings[:] = [each for each in _call.warnings if isinstance(each, RuntimeWarning) or str(each) not in given]
    given.update(map(str, _call.warnings))


def warn_without_raising(message: str) -> None:
    """Warn of trouble that must not end a job, even where warnings are errors."""
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    except RuntimeWarning:
        print(message, file=sys.stderr)
