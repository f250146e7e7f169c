"""How a tensor divides into *units*, each with a norm and a factor of its own."""

from __future__ import annotations

from typing import NamedTuple


class Stretch(NamedTuple):
    """A part of a flat tensor. Element `offset + i`, for `i < length`, is in unit `(start + i) // width % rows`."""

    offset: int
    length: int
    start: int
    width: int
    rows: int


Form = int | Stretch  # A number of units: 1 is the whole tensor, and any other is the length of its first dimension.
