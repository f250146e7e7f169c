"""A `Meter` finds the whole model's norms with one read of the local gradients and one round of all-reduces.

Until the end, a norm travels as a sum of powers: the sum of |x|^order, or the largest |x| for the inf norm.
A *share* is the part of the total that comes from tensors that are split over the same groups.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from distclip._engine.local_gradients import LocalGradients
from distclip._engine.messages import Messages, plan_of_total, shares_of
from distclip._engine.protocol import Needs, Partition
from distclip._engine.schedule import Reach
from distclip._engine.scopes import Bins, Scopes
from distclip._kernels import Units, segment_sums, vector
from distclip._layout import dtensor
from distclip._layout.local_tensors import local_tensor
from distclip._layout.rows import holder_of
from distclip._layout.table import ParameterTable
from distclip._reduce import exchange
from distclip._reduce.exchange import Shares
from distclip._torch.modes import memoised
from distclip._torch.operations import without_autocast


class Measured(NamedTuple):
    """The result of one measurement.

    Attributes:
        total: The sum of powers in each bin.
        vectors: The norms and sizes of whole tensors or units, under the names of `Messages.slices`.
        flags: For each flag that was sent along, whether any rank raised it.
        clips: For a rule that acts alone, whether it clips something that one of the ranks can judge by itself.
        clips_here: Whether it does so on this rank.
    """

    total: Tensor
    vectors: dict[str, Tensor]
    flags: Sequence[Tensor] = ()
    clips: Tensor | None = None
    clips_here: Tensor | None = None


class Meter:
    """Measures what `needs` asks for. The constructor sends nothing, and checks the needs against the table."""

    def __init__(self, table: ParameterTable, needs: Needs, partitions: tuple[Partition, ...] = ()) -> None:
        self.table = table
        self.needs = needs
        self.device = table.result_device()
        self.scopes = Scopes(table, needs, self.device)
        self.bins = Bins(partitions)
        self.messages = Messages(table, needs)

    @property
    def _reads_by_tensor(self) -> bool:
        return self.needs.by_tensor or self.needs.norms or self.needs.units or self.bins.count > 1

    def measure(self, grads: LocalGradients, overflow: Tensor | None = None) -> Measured:
        """Read and reduce. An `overflow` that is not finite on any rank makes the total so on all."""
        with without_autocast():
            return self.reduce(grads, self.read(grads), self.messages, overflow)

    def read(self, grads: LocalGradients) -> dict[str, Tensor]:
        """Return this rank's powers of each row or unit, as far as they are needed."""
        needs = self.needs
        local = {}
        sides = [("norms", "units", grads.units(needs.units))] if self._reads_by_tensor else []
        if needs.weight_norms or needs.units:
            sides.append(("weight_norms", "weight_units", self._weights(grads)))
        for of_rows, of_units, tensors in sides:
            powers = tensors.sums_of_powers(needs.order, self.device)
            local[of_units if needs.units else of_rows] = powers
            needs_rows = of_rows in self.messages.slices or (of_rows == "norms" and needs.total)
            if needs.units and needs_rows:
                local[of_rows] = segment_sums(powers, tuple(self.table.unit_counts))
        if "numels" in self.messages.slices:
            local["numels"] = self.numels()
        return local

    def reduce(
        self,
        grads: LocalGradients,
        local: dict[str, Tensor],
        messages: Messages,
        overflow: Tensor | None = None,
        flags: Sequence[Tensor] = (),
    ) -> Measured:
        """Join all ranks' `local` powers. A plain total is read only now, in one pass over each bucket."""
        needs = self.needs
        device = self.device
        bins = self.bins.count
        counted, uncounted, clips = self._local_total(grads, local) if needs.total else ([], [], None)
        if needs.unit_factors is not None and messages.plan.messages:
            clips = self._clips_a_local_unit(local)
        overflows = [] if overflow is None else [overflow]
        if self.table.stepped_only:
            overflows.append(grads.stepped_only().sum_of_powers(math.inf, device))
        if bins > 1:  # The last bin belongs to no group, and is kept for overflows.
            overflows = [nn.functional.pad(value, (bins - 1, 0)) for value in overflows]
        uncounted += overflows
        # Shares that this rank holds nothing of still take part in the messages, as zeros.
        missing = max(len(messages.shares), 1) - len(counted)
        if needs.total and missing > 0:
            counted += [self._zeros(bins)] * missing

        sent_flags = flags if clips is None else [*flags, clips]
        sums, whole = self._send(messages, Shares(counted, uncounted, flags=sent_flags), local)
        vectors = {name: each.round() if name == "numels" else _root(each, needs.order) for name, each in whole.items()}
        clips_anywhere = None if clips is None else sums.flags[-1]
        return Measured(sums.total, vectors, flags=sums.flags[: len(flags)], clips=clips_anywhere, clips_here=clips)

    def add_up(self, norms: Tensor, flags: Sequence[Tensor]) -> exchange.Sums:
        """Work out the total again, from whole tensors' norms. Only other stages and private groups need be asked."""
        shares = shares_of(self.table, Reach.STAGES)
        groups = [slot.private for slot in shares]
        share_of = [groups.index(run.sharding.private) for run in self.table.runs]
        counted, _ = self._into_bins(norms.square(), share_of, len(shares))
        return exchange.reduce(plan_of_total(self.table, shares), len(shares), Shares(counted, flags=flags), "sum")

    def raised_anywhere(self, flags: Sequence[Tensor], reach: Reach) -> Sequence[Tensor]:
        shares = shares_of(self.table, reach)
        zeros = [self._zeros(1)] * max(len(shares), 1)
        return exchange.reduce(plan_of_total(self.table, shares), len(shares), Shares(zeros, flags=flags), "sum").flags

    def numels(self) -> Tensor:
        """Count each row's elements. For a tensor that is cut by hand they are only this rank's, to be summed."""
        found: list[int] = []
        rows = iter(self.table.rows)
        slices = self.messages.slices.get("numels")
        for index, run in enumerate(self.table.runs):
            summed = slices is not None and slices[index].slot is not None
            members = [next(rows) for _ in range(run.rows)]
            found += [row.value.numel() if summed else row.shape.numel() for row in members]
        return vector(tuple(found), torch.float64, self.device)

    def _weights(self, grads: LocalGradients) -> Units:
        """A built-in rule needs a weight's norm only where some rank may hold a gradient for it."""
        values: list[Tensor | None] = []
        table = self.table
        for_users_rule = self.needs.for_users_rule
        is_cut = [bool(sharding.cuts) for sharding, params in table.buckets.items() for _ in params]
        with dtensor.quick_attributes():
            for param, grad, cut in zip(table.params_by_bucket, grads.each(), is_cut, strict=True):
                may_have_gradient_elsewhere = cut and param.requires_grad
                is_needed_anyway = for_users_rule or may_have_gradient_elsewhere
                wanted = grad is not None or (is_needed_anyway and self._has_values(param))
                values.append(local_tensor(param) if wanted else None)
        return Units(table.for_each_row(values), table.forms(self.needs.units), grads.foreach)

    def _has_values(self, param: Tensor) -> bool:
        if isinstance(param, nn.UninitializedParameter):
            return False
        if dtensor.local(param).is_meta and self.device.type != "meta":
            return False
        return param.is_floating_point() or param.is_complex()

    def _local_total(
        self, grads: LocalGradients, local: dict[str, Tensor]
    ) -> tuple[list[Tensor], list[Tensor], Tensor | None]:
        """Return each bucket's share of the total, the duplicates', and whether a clamp would change an element."""
        needs = self.needs
        device = self.device
        if self._reads_by_tensor:
            buckets = {sharding: index for index, sharding in enumerate(self.table.buckets)}
            share_of = [buckets[run.sharding] for run in self.table.runs]
            clips = None if needs.bound is None else grads.all().excess(needs.bound, device)
            counted_powers, duplicate_powers = self._into_bins(local["norms"], share_of, len(buckets))
            return counted_powers, duplicate_powers, clips
        counted, duplicates = grads.by_bucket()
        batches = counted + duplicates
        if needs.bound is None:
            powers = [batch.sum_of_powers(needs.order, device) for batch in batches]
            clips = None
        else:
            # Without a bucket, the empty batch still gives the flag that the other ranks expect.
            pairs = [batch.square_and_excess(needs.bound, device) for batch in batches or [grads.all()]]
            powers = [square for square, _ in pairs]
            clips = exchange.any_of([excess for _, excess in pairs])
        return powers[: len(counted)], powers[len(counted) :], clips

    def _into_bins(self, powers: Tensor, share_of_run: list[int], shares: int) -> tuple[list[Tensor], list[Tensor]]:
        """Add up the rows' powers by share and by bin. Duplicates go to one more share, which is returned apart."""
        table = self.table
        bins = self.bins.count
        is_largest = self.needs.order == math.inf
        if shares == 1 and bins == 1 and table.row_count and not table.duplicates:
            total = powers.amax(0, keepdim=True) if is_largest else powers.sum(0, keepdim=True)
            return [total], []
        share_of_row: list[int] = []
        for share, run in zip(share_of_run, table.runs, strict=True):
            share_of_row += [share] * run.rows
        if table.duplicates:
            keyed = zip(table.row_keys, share_of_row, strict=True)
            share_of_row = [shares if holder_of(key) in table.duplicates else share for key, share in keyed]
        bin_of_row = self.bins.of_rows(self.scopes, len(share_of_row))
        order, lengths = _sorted_rows(tuple(share_of_row), bin_of_row, shares + bool(table.duplicates), bins)
        if not lengths:
            return [], []
        ordered = powers.index_select(0, self.scopes.indices(order))
        if is_largest:  # `amax` refuses an empty tensor, whose sum is the zero that is wanted.
            sums = torch.stack([part.amax() if len(part) else part.sum() for part in ordered.split(list(lengths))])
        else:
            sums = segment_sums(ordered, lengths)
        totals = list(sums.view(-1, bins).unbind())
        return totals[:shares], totals[shares:]

    def _clips_a_local_unit(self, local: dict[str, Tensor]) -> Tensor:
        """Tell whether the rule clips a unit that lies whole on this rank."""
        assert self.needs.unit_factors is not None
        factors = self.needs.unit_factors(local["units"].sqrt(), local["weight_units"].sqrt())
        factors = self.scopes.confine(factors, True, None, self.needs.excludes[0])
        slices = self.messages.slices["units"]
        parts = factors.split([each.length for each in slices]) if slices else ()
        whole = [part for part, each in zip(parts, slices, strict=True) if each.slot is None]
        return (torch.cat([factors[:0], *whole]) < 1).any()

    def _send(
        self, messages: Messages, shares: Shares, local: dict[str, Tensor]
    ) -> tuple[exchange.Sums, dict[str, Tensor]]:
        """All-reduce the shares, and the slices of `local` that are split over ranks. Return the sums and vectors."""
        op: exchange.Op = "max" if self.needs.order == math.inf else "sum"
        plan = messages.plan
        slices = messages.slices
        whole = {name: local[name] for name in slices}
        parts = {
            name: list(whole[name].split([each.length for each in slices[name]]))
            for name in slices
            if plan.messages and any(each.slot is not None for each in slices[name])
        }
        sent = [
            (name, position) for name in parts for position, each in enumerate(slices[name]) if each.slot is not None
        ]
        vectors = [parts[name][position] for name, position in sent]
        if self.needs.total:
            shares = Shares(shares.counted, shares.uncounted, vectors, shares.flags)
            sums = exchange.reduce(plan, len(messages.shares), shares, op, messages.widths)
        else:
            sums = exchange.Sums(self._zeros(0), exchange.reduce_each(plan, vectors, op, messages.widths), ())
        for (name, position), summed in zip(sent, sums.vectors, strict=True):
            parts[name][position] = summed
        for name, pieces in parts.items():
            whole[name] = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        return sums, whole

    def _zeros(self, length: int) -> Tensor:
        return torch.zeros(length, dtype=torch.float64, device=self.device)


def total_norm(total: Tensor, order: float) -> Tensor:
    return _root(total[0] if len(total) == 1 else total.sum(), order)


def _root(sum_of_powers: Tensor, order: float) -> Tensor:
    if order == math.inf:
        return sum_of_powers.clone()
    return sum_of_powers.sqrt() if order == 2 else sum_of_powers.pow(1 / order)


@memoised
def _sorted_rows(
    share_of_row: tuple[int, ...], bin_of_row: tuple[int, ...], shares: int, bins: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Sort the rows by their shares and bins, and count how many each bin of each share has."""
    cells = [share * bins + index for share, index in zip(share_of_row, bin_of_row, strict=True)]
    order = sorted(range(len(cells)), key=lambda row: cells[row])
    counts = Counter(cells)
    return tuple(order), tuple(counts[cell] for cell in range(shares * bins))
