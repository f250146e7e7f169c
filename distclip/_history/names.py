"""A name for each of a call's tensors, for people to read."""

from __future__ import annotations

import math
from collections import Counter

import torch
from torch import Tensor, nn

from distclip._kernels import Batch
from distclip._layout.gradients import dense_values, local_tensor
from distclip._layout.rows import Key, Row
from distclip._layout.table import ParameterTable
from distclip._torch import modules

_SHOWN = 5


def unique_names(table: ParameterTable) -> dict[Key, str]:
    """In the model's order. A name that several modules have gets the module's index, and a bare tensor its place."""
    homes, keys = table.indexed_names(), [piece.key for piece in table.rows_of(table.params)]
    held = set(keys)
    homes = {key: home for key, home in homes.items() if key in held}
    counts = Counter(name for _, name in homes.values())
    names = {key: f"{index}.{name}" if counts[name] > 1 else name for key, (index, name) in homes.items()}
    for place, key in enumerate(keys):
        names.setdefault(key, str(place))
    if len(set(names.values())) < len(names):  # A number has met a name that is one.
        indexed = {key: f"{index}.{name}" for key, (index, name) in homes.items()}
        return {key: indexed.get(key, name) for key, name in names.items()}
    return names


def spoken(name: str) -> str:
    return f"parameter {name}" if name.isdigit() else printable(name)


def printable(text: str) -> str:
    """With escapes for the characters that a terminal would obey instead of showing."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def outline(roots: list[nn.Module]) -> list[str | None]:
    """The parts that names are made of, at a fraction of the names' cost. If it stays the same, so do they."""
    parts: list[str | None] = []
    queue: list[nn.Module | None] = [*roots]
    seen = {id(None)}
    for module in queue:
        if id(module) not in seen and module is not None:
            seen.add(id(module))
            parts += modules.own_parameters(module)
            parts.append(None)
            if children := modules.children(module):
                parts += children
                queue += children.values()
    return parts


def about_nonfinite(table: ParameterTable, tensors_are_grads: bool = False) -> str:
    """A sentence on this rank's tensors that hold NaN or inf. It reads them again and waits, but sends nothing."""
    names, device = unique_names(table), table.result_device()
    largest: dict[Key, Tensor] = {}
    for piece in [*table.rows_of(table.params), *map(Row, table.stepped_only)]:
        whole = piece.param if tensors_are_grads else piece.param.grad
        if whole is not None:
            largest[piece.key] = Batch([dense_values(piece.part_of(local_tensor(whole)))]).power(math.inf, device)
    values = torch.cat([*largest.values()]).tolist() if largest else []
    broken = {key for key, value in zip(largest, values, strict=True) if not math.isfinite(value)}
    found = [f"tensor {name}" if tensors_are_grads else spoken(name) for key, name in names.items() if key in broken]
    if others := len(broken) - len(found):
        found.append(f"{others} that only an optimizer holds")
    if not found:
        return f"This rank holds no NaN or inf in its {'tensors' if tensors_are_grads else 'gradients'}."
    listed = ", ".join(found[:_SHOWN]) + (f" and {len(found) - _SHOWN} more" if len(found) > _SHOWN else "")
    return f"This rank holds NaN or inf in {'' if tensors_are_grads else 'the gradients of '}{listed}."
