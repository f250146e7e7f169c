"""This finds which columns of a watched script's files are shards of one tensor, and which are copies."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from distclip._history.reader import RankFile
from distclip._layout.fingerprints import Fingerprints, sets_of_copies
from distclip._pickles import old_names_of
from distclip._util.graphs import components, grouped


class FileColumn(NamedTuple):
    file: int
    column: int


class ModelTensors(NamedTuple):
    """The model's tensors, numbered from 0. The lists of lists go by file and by column."""

    tensor_of: list[list[int]]
    shard_of: list[list[int]]  # The shards are numbered from 0 too, and copies have one number.
    is_counted: list[list[bool]]  # Of the copies of a shard, only the one in the longest file counts.
    replicas: list[list[FileColumn]]  # A wrapper declares these sets of copies.
    lookalikes: list[list[FileColumn]]  # Only their values show that these are sets of copies.


def tensors_in(files: Sequence[RankFile]) -> ModelTensors:
    columns = [FileColumn(file, column) for file in range(len(files)) for column in range(len(files[file].columns))]
    numbers: dict[Hashable, int] = {}
    cuts = list[list[Hashable]]()
    copies = list[list[Hashable]]()
    for file in files:
        groups = [numbers.setdefault(group, len(numbers)) for group in file.groups]
        for column in file.columns:
            cuts.append([("cut", groups[group], column.name, column.shape) for group in column.cuts])
            copies.append([(groups[group], column.name, column.shape, column.shard_index) for group in column.copies])
    declared = components(copies)
    found = _undeclared_copies(files, {item: columns[item] for item in dict.fromkeys(declared)})
    shard_of = [found[item] for item in declared]
    tensor_of = components([[shard, *links] for shard, links in zip(shard_of, cuts, strict=True)])

    lengths = [len(file) for file in files]
    longest = dict[int, int]()
    replicas: dict[int, list[FileColumn]] = {}
    for item, shard in enumerate(shard_of):
        replicas.setdefault(declared[item], []).append(columns[item])
        if lengths[columns[item].file] > lengths[columns[longest.setdefault(shard, item)].file]:
            longest[shard] = item
    tensors = {tensor: number for number, tensor in enumerate(dict.fromkeys(tensor_of))}
    counted = set(longest.values())
    shards = {shard: number for number, shard in enumerate(longest)}
    result = ModelTensors(
        tensor_of=[[] for _ in files],
        shard_of=[[] for _ in files],
        is_counted=[[] for _ in files],
        replicas=[same for same in replicas.values() if len(same) > 1],
        lookalikes=[[columns[item] for item in same] for same in grouped(found, found.__getitem__) if len(same) > 1],
    )
    for item, (index, _) in enumerate(columns):
        result.tensor_of[index].append(tensors[tensor_of[item]])
        result.shard_of[index].append(shards[shard_of[item]])
        result.is_counted[index].append(item in counted)
    return result


def optimizers_are_disjoint(files: Sequence[RankFile], tensors: ModelTensors) -> bool:
    """Whether each rank's optimizers use other tensors among those that it clips, as under a script's own ZeRO."""
    taken: set[int] = set()
    for file, tensor_of in zip(files, tensors.tensor_of, strict=True):
        sites = [site for pattern in file.patterns for site in pattern.sites]
        if not any(site.unused for site in sites):
            return False
        used = set[int]().union(*(in_runs(tensor_of, site.columns) - in_runs(tensor_of, site.unused) for site in sites))
        if not taken.isdisjoint(used):
            return False
        taken |= used
    return True


def in_runs(tensor_of: list[int], runs: Sequence[tuple[int, int]]) -> frozenset[int]:
    """The tensors in these runs of a file's columns."""
    return frozenset[int]().union(*(tensor_of[first:end] for first, end in runs))


def _undeclared_copies(files: Sequence[RankFile], shards: dict[int, FileColumn]) -> dict[int, int]:
    """One copy for each shard. Those with one name are copies if their fingerprints and later norms agree."""
    common = functools.reduce(lambda one, other: one[torch.isin(one, other)], (file.field("step") for file in files))
    sampled = common[[len(common) // 2, 3 * len(common) // 4, -1]] if len(common) else common

    @functools.cache
    def samples(index: int) -> list[list[float]]:
        rows = torch.isin(files[index].field("step"), sampled).nonzero().flatten()
        return [norms for _, some in files[index].norms(0, rows) for norms in some.tolist()]

    @functools.cache
    def fingerprints(item: int) -> Fingerprints | None:
        return files[shards[item].file].fingerprints(shards[item].column)

    def are_copies(first_item: int, second_item: int) -> bool:
        one = shards[first_item]
        other = shards[second_item]
        ours = fingerprints(first_item)
        theirs = fingerprints(second_item)
        is_comparable = files[one.file].fingerprint_step == files[other.file].fingerprint_step
        if ours and theirs and is_comparable and not ours.is_near(theirs):
            return False
        tolerance = ours.grad.tolerance if ours else 1e-3
        steps = zip(samples(one.file), samples(other.file), strict=True)
        pairs = [(first[one.column], second[other.column]) for first, second in steps]
        differences = sum(abs(a - b) > tolerance * max(a, b) for a, b in pairs)
        return 2 * differences <= len(pairs)

    def description(item: int) -> Hashable:
        column = files[shards[item].file].columns[shards[item].column]
        return column.name, column.shape, column.shard_index

    return {
        item: copies[0]
        for candidates in grouped(shards, description)
        for copies in sets_of_copies(candidates, fingerprints, are_copies)
        for item in copies
    }


__getattr__ = old_names_of(__name__)
