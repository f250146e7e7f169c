"""Which columns of a watched script's files are shards of one tensor, and which are copies of each other."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

import torch

from distclip._history.reader import RankFile
from distclip._util.graphs import components

_NEIGHBOURS = 16  # that a tensor is compared with, beside those that have its very bits
_Place: TypeAlias = tuple[int, int]  # a file, and a column of it


class Tensors(NamedTuple):
    """The model's tensors, numbered from 0. The lists of lists go by file and by column."""

    tensor_of: list[list[int]]
    is_counted: list[list[bool]]  # Of the copies of a shard, the one in the longest file is.
    replicas: list[list[_Place]]  # the sets of copies that a wrapper declares


def tensors_in(files: Sequence[RankFile]) -> Tensors:
    places = [(file, column) for file in range(len(files)) for column in range(len(files[file].columns))]
    numbers: dict[Hashable, int] = {}
    cuts, copies = list[list[Hashable]](), list[list[Hashable]]()
    for file in files:
        groups = [numbers.setdefault(group, len(numbers)) for group in file.groups]
        for column in file.columns:
            cuts.append([("cut", groups[group], column.name, column.shape) for group in column.cuts])
            copies.append([(groups[group], column.name, column.shape, column.shard_index) for group in column.copies])
    declared = components(copies)
    found = _undeclared_copies(files, {item: places[item] for item in dict.fromkeys(declared)})
    shard_of = [found[item] for item in declared]
    whole_of = components([[shard, *links] for shard, links in zip(shard_of, cuts, strict=True)])

    lengths, longest = [len(file) for file in files], dict[int, int]()
    replicas: dict[int, list[_Place]] = {}
    for item, (place, shard) in enumerate(zip(places, shard_of, strict=True)):
        replicas.setdefault(declared[item], []).append(place)
        if lengths[place[0]] > lengths[places[longest.setdefault(shard, item)][0]]:
            longest[shard] = item
    tensors, counted = {whole: number for number, whole in enumerate(dict.fromkeys(whole_of))}, set(longest.values())
    result = Tensors([[] for _ in files], [[] for _ in files], [same for same in replicas.values() if len(same) > 1])
    for item, (index, _) in enumerate(places):
        result.tensor_of[index].append(tensors[whole_of[item]])
        result.is_counted[index].append(item in counted)
    return result


def _undeclared_copies(files: Sequence[RankFile], shards: dict[int, _Place]) -> dict[int, int]:
    """The first copy of each shard. Namesakes are copies if their fingerprints and their later norms agree."""
    common = functools.reduce(lambda one, other: one[torch.isin(one, other)], (file.field("step") for file in files))
    sampled = common[[len(common) // 2, 3 * len(common) // 4, -1]] if len(common) else common

    @functools.cache
    def samples(index: int) -> list[list[float]]:
        rows = torch.isin(files[index].field("step"), sampled).nonzero().flatten()
        return [norms for _, some in files[index].norms(0, rows) for norms in some.tolist()]

    def are_copies(one: _Place, other: _Place) -> bool:
        ours, theirs = (files[index].fingerprints(column) for index, column in (one, other))
        is_comparable = files[one[0]].fingerprint_step == files[other[0]].fingerprint_step
        if ours and theirs and is_comparable and not ours.is_near(theirs):
            return False
        tolerance = ours.grad.tolerance if ours else 1e-3
        pairs = [
            (first[one[1]], second[other[1]]) for first, second in zip(*map(samples, (one[0], other[0])), strict=True)
        ]
        return 2 * sum(abs(a - b) > tolerance * max(a, b) for a, b in pairs) <= len(pairs)

    found: dict[int, int] = {}
    namesakes: dict[Hashable, list[int]] = {}
    alike: dict[Hashable, int] = {}
    for item, (index, number) in shards.items():
        column, prints = files[index].columns[number], files[index].fingerprints(number)
        others = namesakes.setdefault((column.name, column.shape, column.shard_index), [])
        bits = column.name, column.shard_index, prints
        candidates = [alike.get(bits), *others[-_NEIGHBOURS:]]
        copies = (other for other in candidates if other is not None and are_copies(shards[other], (index, number)))
        found[item] = alike[bits] = next(copies, item)
        if found[item] == item:
            others.append(item)
    return found
