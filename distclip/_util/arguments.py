"""These functions check what users pass. Each takes the argument's name for its error, and returns the value."""

from __future__ import annotations

import math
import operator
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


class NotWholeError(TypeError, ValueError):
    """2.5 has both the wrong type and the wrong value for a count, and callers may catch either."""


def _refuse_flag(name: str, value: Any) -> None:
    if isinstance(value, bool) or str(getattr(value, "dtype", "")).endswith("bool"):
        raise TypeError(
            f"{name} must be a number, and {value!r} would count as {int(value)}. If it was meant for a flag, pass "
            "that by name, as in unitwise=True. If it was meant to turn something off, pass None or leave it out."
        )


def number(name: str, value: Any) -> float:
    _refuse_flag(name, value)
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{name} must be a number, not {value!r}.") from None


def is_traced(value: Any) -> bool:
    """Whether this is a value that a compiled graph cannot branch on."""
    return torch.compiler.is_compiling() and isinstance(value, Tensor)


def limit(name: str, value: Any) -> float:
    bound = number(name, value)
    if not is_traced(value) and not bound >= 0:
        raise ValueError(f"{name} is {bound}, which would flip or poison the gradients; pass a number of 0 or more.")
    return bound


def positive_order(norm_type: Any) -> float:
    order = number("norm_type", norm_type)
    if not order > 0:
        raise ValueError(f"A norm of order {order} cannot be added up from parts; pass a norm_type above 0, or inf.")
    return order


def flag(name: str, value: Any) -> bool:
    if isinstance(value, (str, bytes)):
        raise TypeError(f"{name} is the string {value!r}, and even 'false' would count as true; pass True or False.")
    return bool(value)


def whole_number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> int:
    _refuse_flag(name, value)
    if isinstance(value, str):  # YAML reads 1e4 as a string.
        with suppress(ValueError):
            value = float(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not hasattr(value, "__index__"):
        raise NotWholeError(f"{name} must be a whole number, not {value!r}.")
    whole = operator.index(value)
    if not least <= whole <= most:
        span = f"of {least:,} or more" if most == math.inf else f"from {least:,} to {most:,}"
        raise ValueError(f"{name} is {whole:,}; pass a whole number {span}.")
    return whole


def checked_folder(name: str, folder: object) -> Path:
    """Return the absolute path, since the program may change its directory. Nothing is created."""
    if not isinstance(folder, (str, os.PathLike)):
        raise TypeError(f"{name} must be the path of a folder, not {folder!r}.")
    text = os.fsdecode(folder)
    if not text or "\0" in text:
        raise ValueError(f"{name} is {text!r}, which names no folder; pass a path such as 'distclip-record'.")
    if re.match(r"[A-Za-z][\w+.-]+:/", text.strip()):  # `Path` turns s3://bucket into s3:/bucket.
        raise ValueError(f"{name} is {text!r}, which is a URL; pass a local folder, and copy it there afterwards.")
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if os.path.isfile(path):
        raise ValueError(f"{name} is {text!r}, which is a file; pass a folder, or a path where one can be made.")
    return path
