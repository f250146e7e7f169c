"""Which wholes each rank's norm adds up, if the topology is taken at its word."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from distclip._diagnose.audit.census import Family, Whole, linked, numbered
from distclip._diagnose.audit.statements import Ranks, Statement


class Declared:
    """One tensor of the model, as the topology has it: a whole, or the wholes that are slices of it."""

    def __init__(self, wholes: list[Whole]) -> None:
        self.wholes = wholes
        groups = {group for whole in wholes for _, record in whole.pieces for group in record.spread.by_hand}
        self.ranks = set[int]().union(*groups, *(whole.ranks for whole in wholes))


class Sighting(NamedTuple):
    whole: Whole
    tensor: Declared
    stage: int  # the rank that brings it into the pipeline's message


class View(NamedTuple):
    rank: int
    counted: dict[Family, list[Sighting]]
    duplicates: dict[Family, Sighting]
    outside: set[Ranks | None]  # the homes of DTensors that only the plan can bring into this view


class Views:
    def __init__(self, statements: Sequence[Statement], wholes: Sequence[Whole]) -> None:
        self.statements = {statement.rank: statement for statement in statements}
        self.tensors = _declared(statements, wholes)
        self._held: dict[int, dict[tuple[int, ...], list[Declared]]] = {rank: {} for rank in self.statements}
        for tensor in self.tensors:
            for rank in tensor.ranks:
                self._held[rank].setdefault(tensor.wholes[0].record.spread.private, []).append(tensor)
        self._scopes = sorted({scope for held in self._held.values() for scope in held})

    def held_by(self, rank: int) -> list[Declared]:
        return [tensor for tensors in self._held[rank].values() for tensor in tensors]

    def of(self, rank: int) -> View:
        view = View(rank, {}, {}, set())
        for stage in self.statements[rank].pipeline or [rank]:
            view.outside.update(self.statements[stage].outside)
            for scope in self._scopes:
                owners = [stage]
                for place in scope:
                    owners = [peer for owner in owners for peer in self._peers(owner, place)]
                for tensor in (tensor for owner in owners for tensor in self._held[owner].get(scope, ())):
                    for whole in tensor.wholes:
                        if whole.family is not None and whole.record.is_duplicate:
                            view.duplicates.setdefault(whole.family, Sighting(whole, tensor, stage))
                        elif whole.family is not None:
                            view.counted.setdefault(whole.family, []).append(Sighting(whole, tensor, stage))
        return view

    def distinct(self, families: Sequence[Family]) -> list[int]:
        """A rank for each different view. Views are told apart by sums of tags, since listing all is quadratic."""
        draw = random.Random(0).getrandbits
        tags: dict[Family | None, int] = {None: 0, **{family: draw(64) for family in families}}
        sums = {t: sum(tags[whole.family] for whole in t.wholes if not whole.record.is_duplicate) for t in self.tensors}
        totals = dict.fromkeys(self.statements, 0)
        for scope in self._scopes:
            shares = {rank: sum(sums[tensor] for tensor in held.get(scope, ())) for rank, held in self._held.items()}
            for place in reversed(scope):
                shares = _summed(shares, {rank: self._peers(rank, place) for rank in shares})
            totals = {rank: total + shares[rank] for rank, total in totals.items()}
        firsts: dict[int, int] = {}
        for rank, total in _summed(totals, {r: s.pipeline or (r,) for r, s in self.statements.items()}).items():
            firsts.setdefault(total, rank)
        return list(firsts.values())

    def _peers(self, rank: int, place: int) -> Ranks:
        private = self.statements[rank].private
        return private[place] if place < len(private) else (rank,)


def _summed(values: dict[int, int], groups: dict[int, Ranks]) -> dict[int, int]:
    sums = {group: sum(values[rank] for rank in group) for group in set(groups.values())}
    return {rank: sums[group] for rank, group in groups.items()}


def _declared(statements: Sequence[Statement], wholes: Sequence[Whole]) -> list[Declared]:
    links: dict[int, list[Hashable]] = {}
    for statement in statements:
        seen = Counter[Hashable]()
        for record in statement.records:
            links[id(record)] = [numbered(seen, (group, record.spread.private)) for group in record.spread.by_hand]
    joints = [[link for _, record in whole.pieces for link in links[id(record)]] for whole in wholes]
    return [Declared(found) for found in linked(wholes, joints)]
