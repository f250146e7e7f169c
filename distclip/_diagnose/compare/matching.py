"""Which gradient of one run stands for which of the other?

Mostly the name says so. But models may have the same names, a record of several such models numbers them, stages and
experts may count their layers from 0, and a tensor that a script cuts by hand has its name on every rank.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from distclip._diagnose.compare.pairing import Candidates, Pair, paired
from distclip._diagnose.compare.runs import Gradient, Source
from distclip._util.formulas import norm_of_norms
from distclip._util.graphs import grouped

_SAME = 1e-3  # the share by which the norms of two copies may differ

_Key = Callable[[Gradient], Hashable]


class Matches(NamedTuple):
    pairs: list[Pair]
    only_reference: list[Gradient]
    only_other: list[Gradient]
    copies: list[Gradient]  # of weights that are tied across stages, and that are compared under another name
    repeated: list[str]  # the names that one run has on more ranks than the other


def match(reference: list[Gradient], other: list[Gradient]) -> Matches:
    """Each rule sees only the gradients that the earlier ones have left."""
    matcher = _Matcher(reference, other)
    matcher.match_renumbered()
    matcher.match_equal_names()
    matcher.match_numbered_models()
    matcher.match_unequal_counts()
    pairs = matcher.pairs
    our_copies = _tied_copies(matcher.ours, [pair.reference for pair in pairs])
    their_copies = _tied_copies(matcher.theirs, [pair.other for pair in pairs])
    return Matches(
        pairs,
        [each for each in matcher.ours if each not in our_copies],
        [each for each in matcher.theirs if each not in their_copies],
        [*our_copies, *their_copies],
        matcher.repeated,
    )


class _Matcher:
    """`ours` are the reference's gradients that have no partner yet, and `theirs` are the other run's."""

    def __init__(self, reference: list[Gradient], other: list[Gradient]) -> None:
        self.ours = reference
        self.theirs = other
        self.pairs: list[Pair] = []
        self.repeated: list[str] = []

    def match_renumbered(self) -> None:
        """Stages and experts that count from 0 on each rank, and bare tensors, whose names are their positions."""
        positions = {at for each in (*self.ours, *self.theirs) for at in _numbered_parts(each.name)}
        for position in sorted(positions):
            found = []
            for group in self._groups(functools.partial(_without_number, position)):
                is_bare = all(each.name.isdecimal() for side in group for each in side)
                is_local = is_bare or any(map(_repeats_a_name, group))
                if is_local and not _has_equal_names(group):
                    found.append(group if _has_equal_counts(group) else Candidates(*map(_without_copies, group)))
            self._pair([*filter(_has_equal_counts, found)])

    def match_equal_names(self) -> None:
        if any(each.source.model_count > 1 for each in (*self.ours, *self.theirs)):
            # A leading number may be a model's, and then it depends on the order in which the models were found.
            groups = [group for group in self._groups(_without_model) if _has_equal_names(group)]
            self._pair([Candidates(*(sorted(side, key=_name) for side in group)) for group in groups])
        self._pair([*filter(_has_equal_counts, self._groups(_name))])

    def match_numbered_models(self) -> None:
        """One run has a record for each of several models, and the other has one record for all."""
        self._pair([*filter(_has_equal_counts, self._groups(_name_in_model(self.ours), _name))])
        self._pair([*filter(_has_equal_counts, self._groups(_name, _name_in_model(self.theirs)))])

    def match_unequal_counts(self) -> None:
        """One run has a name on more ranks, or in more records, than the other."""
        joined_sources: dict[tuple[Source, ...], Source] = {}
        groups = self._groups(_name)
        self._remove({each for group in groups for side in group for each in side})
        found = []
        for group in groups:
            ours, theirs = group
            if any(map(_repeats_a_name, group)):
                self.repeated.append(ours[0].name)
            shapes = {each.shape for each in (*ours, *theirs)}
            is_in_one_record = all(len({each.source for each in side}) == 1 for side in group)
            if is_in_one_record and len(shapes) == 1 and None not in shapes and 1 in map(len, group):
                # Several ranks hold the whole tensor, and each should have the whole gradient.
                self.pairs += [Pair(one, two) for one in ours for two in theirs]
            else:
                sides = (_joined_across_rollbacks(_slices_added_up(side), joined_sources) for side in group)
                found.append(Candidates(*sides))
        self.ours += [each for group in found for each in group.ours]
        self.theirs += [each for group in found for each in group.theirs]
        self._pair(found)

    def _groups(self, our_key: _Key, their_key: _Key | None = None) -> list[Candidates]:
        """Those with a key that both runs have. Each side is in the order of its records, ranks and model."""
        groups: dict[Hashable, Candidates] = {}
        for each in self.ours:
            groups.setdefault(our_key(each), Candidates([], [])).ours.append(each)
        for each in self.theirs:
            groups.setdefault((their_key or our_key)(each), Candidates([], [])).theirs.append(each)
        return [group for key, group in groups.items() if key is not None and all(group)]

    def _pair(self, groups: list[Candidates]) -> None:
        pairs = paired(groups)
        self.pairs += pairs
        self._remove({each for pair in pairs for each in pair})

    def _remove(self, gradients: set[Gradient]) -> None:
        self.ours = [each for each in self.ours if each not in gradients]
        self.theirs = [each for each in self.theirs if each not in gradients]


def _name(gradient: Gradient) -> str:
    return gradient.name


def _numbered_parts(name: str) -> list[int]:
    return [position for position, part in enumerate(name.split(".")) if part.isdecimal()]


def _without_number(position: int, gradient: Gradient) -> tuple[str, ...] | None:
    parts = gradient.name.split(".")
    if position < len(parts) and parts[position].isdecimal():
        return *parts[:position], *parts[position + 1 :]
    return None


def _without_model(gradient: Gradient) -> str:
    number, _, rest = gradient.name.partition(".")
    return rest if rest and number.isdecimal() else gradient.name


def _name_in_model(gradients: list[Gradient]) -> _Key:
    """A record puts a model's number only before a name that several of its models have."""
    uses = Counter((each.source, _without_model(each)) for each in gradients)
    return lambda each: _without_model(each) if uses[each.source, _without_model(each)] > 1 else each.name


def _repeats_a_name(gradients: list[Gradient]) -> bool:
    return len({(each.source, each.name) for each in gradients}) < len(gradients)


def _has_equal_counts(group: Candidates) -> bool:
    return len(group.ours) == len(group.theirs)


def _has_equal_names(group: Candidates) -> bool:
    return Counter(map(_name, group.ours)) == Counter(map(_name, group.theirs))


def _slices_added_up(gradients: list[Gradient]) -> list[Gradient]:
    """One for each record, from the slices that its ranks hold under one name. A tied weight counts once."""
    wholes = []
    for first, *others in grouped(gradients, lambda each: each.source):
        if first.shape is None and all(_is_copy(each, first) for each in others):
            others = []  # `run` tells copies by their fingerprints, but a Clipper lists one for each stage.
        if others:
            slices = [first, *others]
            order = first.source.order
            first = dataclasses.replace(
                first,
                reported=first.name,
                label=first.name,
                shape=None,
                norms=norm_of_norms(torch.stack([each.norms for each in slices], -1), order).float(),
                extremes=norm_of_norms(torch.stack([each.extremes for each in slices], -1), order[:, None]).float(),
            )
        wholes.append(first)
    return wholes


def _joined_across_rollbacks(gradients: list[Gradient], sources: dict[tuple[Source, ...], Source]) -> list[Gradient]:
    """Records that begin at different steps are one model's, before and after a rollback. The later step counts."""
    if len(gradients) == 1 or len({each.source.first_step for each in gradients}) < len(gradients):
        return gradients
    first, *later = gradients
    norms = first.norms
    extremes = first.extremes
    source = first.source
    for each in later:
        is_newer = each.source.has_step
        norms = each.norms.where(is_newer, norms)
        extremes = each.extremes.where(is_newer[:, None], extremes)
        source = dataclasses.replace(
            source,
            has_step=source.has_step | is_newer,
            overflowed=each.source.overflowed.where(is_newer, source.overflowed),
            order=each.source.order.where(is_newer, source.order),
            noise=each.source.noise.where(is_newer, source.noise),
        )
    source = sources.setdefault(tuple(each.source for each in gradients), source)
    return [dataclasses.replace(first, label=first.reported, source=source, norms=norms, extremes=extremes)]


def _tied_copies(unmatched: list[Gradient], matched: list[Gradient]) -> dict[Gradient, None]:
    """One process has one name for a tied weight, and a pipeline has one on each stage that holds it."""
    copies: dict[Gradient, None] = {}
    for alike in grouped(unmatched, lambda each: (each.source, each.shape)):
        originals = [each for each in matched if (each.source, each.shape) == (alike[0].source, alike[0].shape)]
        if not originals:
            continue
        sums = torch.stack([each.norms for each in originals]).nan_to_num(0.0, 0.0).sum(1)
        for gradient in alike:
            is_near = torch.isclose(sums, gradient.norms.nan_to_num(0.0, 0.0).sum(), rtol=_SAME, atol=0) & (sums > 0)
            near = [originals[index] for index in is_near.nonzero().flatten().tolist()]
            if any(each.rank != gradient.rank and _is_copy(gradient, each) for each in near):
                copies[gradient] = None
    return copies


def _without_copies(gradients: list[Gradient]) -> list[Gradient]:
    """Weights are tied between the ends of a pipeline, so only the first gradient's copies are looked for."""
    copies = _tied_copies(gradients[1:], gradients[:1])
    return [each for each in gradients if each not in copies]


def _is_copy(one: Gradient, other: Gradient) -> bool:
    return torch.allclose(one.norms, other.norms, rtol=_SAME, atol=0, equal_nan=True)
