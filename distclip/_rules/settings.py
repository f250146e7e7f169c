"""These functions check the built-in rules' settings. A check takes a name and a value, and returns what to keep."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from distclip._util import arguments

Check: TypeAlias = Callable[[str, Any], Any]

LONGEST_WINDOW = 10**9 - 1


def above_zero(name: str, value: Any) -> float:
    bound = arguments.limit(name, value)
    if bound == 0:
        raise ValueError(f"A {name} of 0 would erase every gradient; pass more, or use Norm(None) to clip nothing.")
    return bound


def or_none(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def such_that(holds: Callable[[float], bool], wanted: str) -> Check:
    def check(name: str, value: Any) -> float:
        number = arguments.number(name, value)
        if not holds(number):
            raise ValueError(f"{name} must be {wanted}, not {value!r}.")
        return number

    return check


def count(name: str, value: Any) -> int:
    return arguments.whole_number(name, value, 1, 10**15)  # The state counts in float64.


def window(least: int) -> Check:
    def check(name: str, value: Any) -> int:
        length = arguments.number(name, value)
        if length > LONGEST_WINDOW:
            raise ValueError(
                f"{name} must be below a billion, not {length:,.0f}: the rule keeps that many norms on the device from "
                "the first step on. To forget nothing, pass the run's number of steps."
            )
        return arguments.whole_number(name, value, least)

    return check
