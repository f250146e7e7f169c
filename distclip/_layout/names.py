"""This file works out the names that a model's parameters have without its wrappers.

They follow from the model's outline alone, which costs far less to read than the names do to build.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate, islice
from typing import Any, NamedTuple

from torch import nn

from distclip._layout import adapters
from distclip._layout.walk import ids_of
from distclip._torch import modules
from distclip._torch.modes import memoised


class _Outline(NamedTuple):
    """A model's structure, in flat tuples. Modules are given by their indices, and the root's is 0."""

    parameter_counts: tuple[int, ...]  # of each module
    parameters: tuple[str, ...]  # their own names, module after module
    parents: tuple[tuple[int, int, tuple[str, ...]], ...]  # a module, its count of children, and the wrapped ones
    child_names: tuple[str, ...]  # parent after parent
    children: tuple[int | None, ...]


def full_names(
    inside: Sequence[nn.Module], own: Sequence[Mapping[str, object]], repeats: bool
) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The names in the model's order, and beside them each one's index among all `own` parameters.

    Args:
        inside: A root, and then all modules below it.
        own: For each of those, its own parameters by name.
        repeats: Name a shared module's parameters under each of its prefixes.
    """
    parents = [(index, children) for index, children in enumerate(modules.children(inside)) if children]
    wrapped = {kind: adapters.wrapped_children(kind) for kind in {type(inside[index]) for index, _ in parents}}
    indices = dict(zip(ids_of(inside), range(len(inside)), strict=True))
    child_ids = ids_of([child for _, children in parents for child in children.values()])
    outline = _Outline(
        parameter_counts=tuple(map(len, own)),
        parameters=tuple([name for each in own for name in each.keys()]),  # noqa: SIM118  TorchScript's is no dict.
        parents=tuple([(index, len(children), wrapped[type(inside[index])]) for index, children in parents]),
        child_names=tuple([name for _, children in parents for name in children.keys()]),  # noqa: SIM118
        children=tuple(map(indices.get, child_ids)),
    )
    return _names(tuple(outline), repeats)


@memoised
def _names(fields: tuple[Any, ...], repeats: bool) -> tuple[tuple[int, ...], tuple[str, ...]]:
    outline = _Outline(*fields)
    firsts = [0, *accumulate(outline.parameter_counts)]
    named_children = zip(outline.child_names, outline.children, strict=True)
    below = {
        parent: [("" if name in wrapped else f"{name}.", child) for name, child in islice(named_children, count)]
        for parent, count, wrapped in outline.parents
    }
    indices: list[int] = []
    names: list[str] = []
    seen: set[int] = set()

    def visit(module: int, prefix: str) -> None:
        seen.add(module)
        for index in range(firsts[module], firsts[module + 1]):
            indices.append(index)
            names.append(prefix + outline.parameters[index])
        for part, child in below.get(module, ()):
            if child is not None and child not in seen:
                visit(child, prefix + part)
        if repeats:
            seen.remove(module)

    visit(0, "")
    return tuple(indices), tuple(names)
