"""Measure: one read of the local gradients, and one plan's messages, give the whole model's norms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from distclip._engine.gradients import Gradients
from distclip._engine.survey import Survey
from distclip._kernels import Units, segment_sums, vector
from distclip._layout import dtensor
from distclip._layout.gradients import local_tensor
from distclip._reduce import exchange
from distclip._reduce.exchange import Shares
from distclip._torch.kernels import without_autocast


class Measured(NamedTuple):
    total: Tensor  # the power in each cell: the sum of |x|^order, or the largest |x|
    vectors: dict[str, Tensor]  # whole norms and sizes, under the names of `Survey.parts`
    flags: Sequence[Tensor] = ()  # whether any rank raised each of those that were sent along
    clips: Tensor | None = None  # whether a rule that acts alone clips what some rank can judge by itself
    clips_here: Tensor | None = None


def measure(survey: Survey, grads: Gradients, fault: Tensor | None = None, flags: Sequence[Tensor] = ()) -> Measured:
    """A `fault` that is not finite on any rank makes the total so on all."""
    with without_autocast():
        return _measure(survey, grads, fault, flags)


def _measure(survey: Survey, grads: Gradients, fault: Tensor | None, flags: Sequence[Tensor]) -> Measured:
    needs, device = survey.needs, survey.device
    local = _read_vectors(survey, grads)
    counted, uncounted, clips = _read_total(survey, grads, local) if needs.total else ([], [], None)
    if needs.row_factors is not None and survey.plan.messages:
        clips = _local_rows_clip(survey, local)
    faults = [] if fault is None else [fault]
    if survey.layout.watched:
        faults.append(grads.watched().power(math.inf, device))
    uncounted += [nn.functional.pad(value, (survey.cells - 1, 0)) if survey.cells > 1 else value for value in faults]
    if needs.total and len(counted) < max(len(survey.shares), 1):
        counted += [_zeros(survey.cells, device)] * (max(len(survey.shares), 1) - len(counted))

    sent = flags if clips is None else [*flags, clips]
    sums, whole = _join(survey, Shares(counted, uncounted, (), sent), local)
    vectors = {name: power.round() if name == "numels" else root(power, needs.order) for name, power in whole.items()}
    return Measured(sums.total, vectors, sums.flags[: len(flags)], None if clips is None else sums.flags[-1], clips)


def total_norm(total: Tensor, order: float) -> Tensor:
    return root(total[0] if len(total) == 1 else total.sum(), order)


def root(power: Tensor, order: float) -> Tensor:
    return power.clone() if order == math.inf else power.sqrt() if order == 2 else power.pow(1 / order)


def total_of_tensors(survey: Survey, norms: Tensor, flags: Sequence[Tensor]) -> exchange.Sums:
    """The total again, from whole tensors' norms. Only other stages and private groups need be asked."""
    plan, slots = survey.later_plan(everyone=False)
    scopes = [slot.private for slot in slots]
    share_of = [scopes.index(run.sharding.private) for run in survey.entries.runs]
    counted, _ = _sorted_into_cells(survey, norms.square(), share_of, len(slots))
    return exchange.reduce(plan, len(slots), Shares(counted, flags=flags), "sum")


def raised_anywhere(survey: Survey, flags: Sequence[Tensor], everyone: bool) -> Sequence[Tensor]:
    plan, slots = survey.later_plan(everyone)
    if not plan.messages:
        return flags
    shares = Shares([_zeros(1, survey.device)] * max(len(slots), 1), flags=flags)
    return exchange.reduce(plan, len(slots), shares, "sum").flags


def sizes(survey: Survey) -> Tensor:
    """Each entry's elements. For a tensor that is cut by hand they are only this rank's, to be summed."""
    found: list[int] = []
    pieces = iter(survey.entries.pieces())
    parts = survey.parts.get("numels")
    for index, run in enumerate(survey.entries.runs):
        summed = parts is not None and parts[index].slot is not None
        members = [next(pieces) for _ in range(run.entries)]
        found += [piece.value.numel() if summed else piece.shape.numel() for piece in members]
    return vector(tuple(found), torch.float64, survey.device)


def _read_vectors(survey: Survey, grads: Gradients) -> dict[str, Tensor]:
    needs, device, local = survey.needs, survey.device, {}
    sides = [("norms", "rows", grads.units(survey.entries, needs.rows))] if survey.by_tensor else []
    if needs.weight_norms or needs.rows:
        sides.append(("weight_norms", "weight_rows", _weights(survey, grads)))
    for of_tensors, of_rows, units in sides:
        powers = units.powers(needs.order, device)
        if not needs.rows:
            local[of_tensors] = powers
            continue
        local[of_rows] = powers
        if of_tensors in survey.parts or (of_tensors == "norms" and needs.total):
            local[of_tensors] = segment_sums(powers, tuple(survey.entries.row_counts))
    if "numels" in survey.parts:
        local["numels"] = sizes(survey)
    return local


def _weights(survey: Survey, grads: Gradients) -> Units:
    """A built-in rule needs a weight's norm only where some rank may hold a gradient for it."""
    values: list[Tensor | None] = []
    entries, complete = survey.entries, survey.needs.complete
    is_cut = [bool(sharding.cuts) for sharding, params in survey.layout.buckets.items() for _ in params]
    with dtensor.quick_attributes():
        for param, grad, cut in zip(entries.params, grads.each(), is_cut, strict=True):
            wanted = grad is not None or ((complete or (cut and param.requires_grad)) and _has_values(param, survey))
            values.append(local_tensor(param) if wanted else None)
    return Units(entries.of_holders(values), entries.forms(survey.needs.rows), grads.foreach)


def _has_values(param: Tensor, survey: Survey) -> bool:
    if isinstance(param, nn.UninitializedParameter) or (dtensor.local(param).is_meta and survey.device.type != "meta"):
        return False
    return param.is_floating_point() or param.is_complex()


def _read_total(
    survey: Survey, grads: Gradients, local: dict[str, Tensor]
) -> tuple[list[Tensor], list[Tensor], Tensor | None]:
    """Each bucket's share of the total, the duplicates', and whether a clamp would change an element."""
    needs, device = survey.needs, survey.device
    if survey.by_tensor:
        buckets = {sharding: index for index, sharding in enumerate(survey.layout.buckets)}
        share_of = [buckets[run.sharding] for run in survey.entries.runs]
        clips = None if needs.bound is None else grads.all().excess(needs.bound, device)
        return *_sorted_into_cells(survey, local["norms"], share_of, len(buckets)), clips
    counted, duplicates = grads.shares()
    if needs.bound is None:
        powers, clips = [batch.power(needs.order, device) for batch in counted + duplicates], None
    else:
        pairs = [batch.square_and_excess(needs.bound, device) for batch in counted + duplicates or [grads.all()]]
        powers, clips = [pair[0] for pair in pairs], exchange.any_of([pair[1] for pair in pairs])
    return powers[: len(counted)], powers[len(counted) :], clips


def _sorted_into_cells(
    survey: Survey, powers: Tensor, share_of_run: list[int], shares: int
) -> tuple[list[Tensor], list[Tensor]]:
    """Add up the entries' powers by share and by cell. Duplicates go to one more share, which comes apart."""
    entries, cells, duplicates = survey.entries, survey.cells, survey.layout.duplicates
    largest = survey.needs.order == math.inf
    if shares == 1 and cells == 1 and entries.count and not duplicates:
        return [powers.amax(0, keepdim=True) if largest else powers.sum(0, keepdim=True)], []
    share_of = [share for share, run in zip(share_of_run, entries.runs, strict=True) for _ in range(run.entries)]
    if duplicates:
        share_of = [shares if key[0] in duplicates else s for key, s in zip(entries.keys(), share_of, strict=True)]
    bins: list[list[int]] = [[] for _ in range((shares + bool(duplicates)) * cells)]
    for entry, (share, cell) in enumerate(zip(share_of, survey.cell_of_each(), strict=True)):
        bins[share * cells + cell].append(entry)
    if not bins:
        return [], []
    ordered = powers.index_select(0, survey.indices([entry for members in bins for entry in members]))
    lengths = tuple([len(members) for members in bins])
    if largest:
        sums = torch.stack([part.amax() if len(part) else part.sum() for part in ordered.split(lengths)])
    else:
        sums = segment_sums(ordered, lengths)
    rows = list(sums.view(-1, cells).unbind())
    return rows[:shares], rows[shares:]


def _local_rows_clip(survey: Survey, local: dict[str, Tensor]) -> Tensor:
    """Whether the rule clips a row that lies whole on this rank."""
    assert survey.needs.row_factors is not None
    factors = survey.needs.row_factors(local["rows"].sqrt(), local["weight_rows"].sqrt())
    factors, parts = survey.spare(factors, True, None, survey.needs.excludes[0]), survey.parts["rows"]
    slices = factors.split([part.length for part in parts]) if parts else ()
    whole = [piece for piece, part in zip(slices, parts, strict=True) if part.slot is None]
    return (torch.cat([factors[:0], *whole]) < 1).any()


def _join(survey: Survey, shares: Shares, local: dict[str, Tensor]) -> tuple[exchange.Sums, dict[str, Tensor]]:
    op: exchange.Op = "max" if survey.needs.order == math.inf else "sum"
    whole = {name: local[name] for name in survey.parts}
    slices = {
        name: list(whole[name].split([part.length for part in parts]))
        for name, parts in survey.parts.items()
        if survey.plan.messages and any(part.slot is not None for part in parts)
    }
    sent = [(name, place) for name in slices for place, part in enumerate(survey.parts[name]) if part.slot is not None]
    vectors = [slices[name][place] for name, place in sent]
    if survey.needs.total:
        shares = Shares(shares.counted, shares.uncounted, vectors, shares.flags)
        sums = exchange.reduce(survey.plan, len(survey.shares), shares, op, survey.widths)
    else:
        sums = exchange.Sums(
            _zeros(0, survey.device), exchange.reduce_each(survey.plan, vectors, op, survey.widths), ()
        )
    for (name, place), summed in zip(sent, sums.vectors, strict=True):
        slices[name][place] = summed
    return sums, whole | {name: parts[0] if len(parts) == 1 else torch.cat(parts) for name, parts in slices.items()}


def _zeros(length: int, device: torch.device) -> Tensor:
    return torch.zeros(length, dtype=torch.float64, device=device)
