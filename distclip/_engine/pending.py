"""`PendingGradients` stands for the gradients as the rules so far would leave them.

Factors stay unwritten for as long as they can, so that several rules share one write. `MeasuredStats` is the view of
those gradients that one rule gets.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from distclip._engine.apply import apply_, product
from distclip._engine.local_gradients import LocalGradients
from distclip._engine.measure import Measured, Meter, total_norm
from distclip._engine.messages import Messages
from distclip._engine.protocol import Effect, Scope, Stats
from distclip._engine.schedule import Reach, Refresh, ScheduledRule, Stage
from distclip._engine.scopes import Bins
from distclip._reduce.exchange import any_of
from distclip._torch.operations import phase


class PendingGradients:
    """The constructor reads the gradients and sends the first round of messages.

    Attributes:
        measured: The norms before any rule.
        current: The norms after the effects that have been `refresh`ed into them.
    """

    def __init__(self, meter: Meter, grads: LocalGradients, overflow: Tensor | None) -> None:
        self._meter = meter
        self._grads = grads
        self._local = meter.read(grads)
        self.measured = meter.reduce(grads, self._local, meter.messages, overflow)
        self.current = self.measured
        self._in_memory = self.measured
        self._unwritten: list[Effect] = []
        # Once a clamp asks, this holds each row's largest element, as the earlier stages would leave it.
        self._largest: Tensor | None = None

    def add(self, effect: Effect, scope: Scope) -> tuple[Effect, Tensor | None]:
        """Queue an effect. Return it as `apply_` takes it, and whether it changes a gradient."""
        scale = effect.scale
        scopes = self._meter.scopes
        if effect.bound is not None:
            clips, clips_here = self._would_clamp(scope, effect.bound)
            effect = replace(effect, scope=scope, only_if=clips_here)
        elif scale is not None and scale.ndim:
            if effect.by_unit:
                scale = scopes.confine(scale, by_unit=True, scope=scope, exclude=effect.exclude)
            else:
                scale = scopes.confine(scopes.spread(scale, scope), by_unit=False, scope=None, exclude=effect.exclude)
            clips = any_of([(scale != 1).any(), self.current.clips])
            effect = replace(effect, scale=scale)
        else:
            assert scale is not None
            clips = scale != 1
            effect = effect if scope is None else replace(effect, scope=scope)
        self._unwritten.append(effect)
        return effect, clips

    def write_(self, skipped: Tensor) -> None:
        if self._unwritten:
            with phase("apply"):
                apply_(self._meter.scopes, self._grads, self._unwritten, allowed=~skipped)
            self._unwritten = []

    def refresh(self, stage: Stage, due: list[Effect], flags: list[Tensor], skips: list[Tensor]) -> Sequence[Tensor]:
        """Bring the norms up to date for a stage.

        Args:
            due: The effects that they do not show yet.
            flags: They ride in the messages, and come back as raised on any rank.
            skips: If one of them holds, nothing is written.
        """
        self._largest = None
        if stage.partitions is not self._meter.bins.partitions:
            self._meter.bins = Bins(stage.partitions)
        if stage.refresh == Refresh.MEASURE:
            self._measure_again(stage.agreement.reach, flags, skips)
        elif stage.refresh == Refresh.ADD_UP:
            vectors = self._scaled(self.current.vectors, due, power=1)
            sums = self._meter.add_up(vectors["norms"], flags)
            self.current = Measured(sums.total, vectors, sums.flags)
        elif due:
            self.current = Measured(self._rescaled_total(due), self._scaled(self.current.vectors, due, power=1))
        return self.current.flags if flags else ()

    def would_overflow(self) -> Tensor | None:
        """Tell whether the factors so far, which are float64, are too large for the kernels or the gradients."""
        factor = product(self._meter.scopes, self._unwritten)
        if factor is None:
            return None
        factor = factor.abs()
        dtypes = [each for each in self._meter.table.dtypes() if each.is_floating_point or each.is_complex]
        largest = min([torch.finfo(each).max for each in [torch.float64, *dtypes]])
        norms = self._in_memory.vectors.get("norms", total_norm(self._in_memory.total, self._meter.needs.order))
        # The kernels take their factors in float32 or wider, and no element is larger than its norm.
        is_too_large = factor > max(largest, torch.finfo(torch.float32).max)
        overflows_a_gradient = (factor > 1) & (factor * norms > largest)
        return (is_too_large | overflows_a_gradient).any()

    def _would_clamp(self, scope: Scope, bound: float) -> tuple[Tensor | None, Tensor | None]:
        """Tell whether an element lies beyond the bound: as far as this rank knows, and on this rank."""
        if self._meter.needs.bound == bound:
            return self.current.clips, self.current.clips_here
        if self._largest is None:  # One read serves all the groups of a stage.
            largest = self._grads.units(unitwise=False).sums_of_powers(math.inf, self._meter.device)
            factor = product(self._meter.scopes, self._unwritten)
            self._largest = largest if factor is None else largest * factor.abs()
        here = (self._meter.scopes.pick(self._largest, scope) > bound).any()
        return here, here

    def _measure_again(self, reach: Reach, flags: list[Tensor], skips: list[Tensor]) -> None:
        """The messages are the same whatever the rules have answered. Only the local work depends on that."""
        meter = self._meter
        # The new norms follow by arithmetic only if each row's norm was kept, and the effects scale whole rows.
        changes_within_rows = any(effect.by_unit or effect.bound is not None for effect in self._unwritten)
        must_write = "norms" not in self._local or changes_within_rows
        if must_write:
            self.write_(any_of(skips))
        with phase("measure"):
            if must_write:
                self._local = meter.read(self._grads)
            local = self._scaled(self._local, self._unwritten, power=2)
            self.current = meter.reduce(self._grads, local, Messages(meter.table, meter.needs, reach), flags=flags)
        if must_write:
            self._in_memory = self.current

    def _rescaled_total(self, effects: list[Effect]) -> Tensor:
        total = self.current.total.clone()
        for effect in effects:
            assert effect.scale is not None
            bins = total if effect.scope is None else self._meter.bins.of_group(total, effect.scope)
            bins.mul_(effect.scale.square())
        return total

    def _scaled(self, vectors: dict[str, Tensor], effects: list[Effect], power: int) -> dict[str, Tensor]:
        """Return the gradients' norms, or their squares, after some effects."""
        scopes = self._meter.scopes
        factor = product(scopes, effects) if "norms" in vectors or "units" in vectors else None
        if factor is None:
            return vectors
        factor = factor.abs() if power == 1 else factor.square()
        scaled = dict(vectors)
        if "norms" in vectors:
            scaled["norms"] = vectors["norms"] * factor
        if "units" in vectors:
            scaled["units"] = vectors["units"] * (scopes.for_each_unit(factor) if factor.ndim else factor)
        return scaled


class MeasuredStats(Stats):
    """What one rule sees of a call: its scope, and only what it has asked for."""

    def __init__(self, norm: Tensor, measured: Measured, meter: Meter, rule: ScheduledRule) -> None:
        super().__init__(norm)
        self._measured = measured
        self._meter = meter
        self._rule = rule

    def _vector(self, name: str) -> Tensor:
        if name not in self._vectors:
            if name != "numels" and name not in self._rule.needs.vectors:
                raise AttributeError(
                    f"{self._rule.name} reads stats.{name} without asking for it; add {name!r} to its needs."
                )
            self._vectors[name] = self._unedited(name)
        return self._vectors[name]

    def _unedited(self, name: str) -> Tensor:
        """Return a new copy of a vector, since a user's rule may have written to the one that it was given."""
        vectors = self._measured.vectors
        values = self._meter.numels() if name == "numels" and name not in vectors else vectors[name]
        return self._meter.scopes.pick(values, self._rule.scope)

    def _units(self) -> tuple[Tensor, Tensor]:
        vectors = self._measured.vectors
        if "units" not in vectors:
            return super()._units()
        return vectors["units"], vectors["weight_units"]
