"""The gradients as the rules so far would leave them.

Rules that scale change nothing but arithmetic here, so that any number of them share one read and one write.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from distclip._engine import measure
from distclip._engine.apply import Write, apply_, product
from distclip._engine.gradients import Gradients
from distclip._engine.protocol import Clamp, Decision, Stats, Unchanged, UnitScale
from distclip._engine.survey import Scope, Survey
from distclip._kernels import segment_sums
from distclip._reduce.exchange import any_of
from distclip._torch.ranges import phase


@dataclass
class Outcome:
    """What came of one decision. Until the ranks have agreed, it is `known` only for this stage or this rank."""

    scope: Scope
    skip: Tensor | None
    clipped: Tensor | None
    known: Literal["all", "stage", "rank"]


class Draft:
    """Making one measures. Then come `take` for each decision, `conclude` and `apply_`."""

    def __init__(self, survey: Survey, grads: Gradients, fault: Tensor | None = None) -> None:
        self.survey, self._grads = survey, grads
        with phase("measure"):
            self.measured = self.now = measure.measure(survey, grads, fault)
        self.total_norm = measure.total_norm(self.now.total, survey.needs.order)
        self.finite = self.total_norm < math.inf
        self.writes: list[Write] = []
        self._written = 0
        self._unseen: list[Write] = []  # not yet in `now`
        self._outcomes: list[Outcome] = []

    def norm(self, scope: Scope) -> Tensor:
        if scope is not None:
            return self.survey.cells_of(self.now.total, scope).sum().sqrt()
        return self.total_norm if self.now is self.measured else measure.total_norm(self.now.total, 2.0)

    def take(self, scope: Scope, decision: Decision, by_tensor: bool) -> Outcome:
        """`by_tensor`: the rule has seen vectors, which differ from stage to stage."""
        scale, outcome = decision.scale, Outcome(scope, decision.skip, None, "stage" if by_tensor else "all")
        if isinstance(decision, Clamp):
            write = self._clamp(outcome, decision.bound)
        elif scale is None or isinstance(decision, Unchanged):
            write = None
        elif scale.ndim:
            write = self._scale_each(outcome, decision, scale)
        else:
            write, outcome.clipped = Write(scope, scale), scale != 1
        if write is not None:
            self.writes.append(write)
            self._unseen.append(write)
        self._outcomes.append(outcome)
        return outcome

    def _scale_each(self, outcome: Outcome, decision: Decision, factors: Tensor) -> Write:
        survey, scope = self.survey, outcome.scope
        rows, exclude = (decision.rows, decision.exclude) if isinstance(decision, UnitScale) else (False, [])
        if not rows:
            factors = survey.put_(factors.new_ones(survey.entries.count), scope, factors)
        factors = survey.spare(factors, rows, scope if rows else None, exclude)
        outcome.clipped = any_of([(factors != 1).any(), *[flag for flag in [self.now.clips] if flag is not None]])
        outcome.known = "rank" if rows and survey.rows_differ_in_a_stage() else "stage"
        return Write(scope, factors, rows)

    def _clamp(self, outcome: Outcome, bound: float) -> Write:
        survey, scope = self.survey, outcome.scope
        if survey.needs.bound == bound:
            outcome.clipped = self.now.clips
            return Write(scope, bound=bound, only_if=self.now.clips_here)
        largest = self._grads.units(survey.entries, False).powers(math.inf, survey.device)
        if (factor := product(survey, self.writes[self._written :])) is not None:
            largest = largest * factor.abs()
        outcome.clipped, outcome.known = (survey.pick(largest, scope) > bound).any(), "rank"
        return Write(scope, bound=bound, only_if=outcome.clipped)

    def catch_up(self, scope: Scope) -> None:
        """Before another rule sees a scope, bring its norms up to date and agree on the outcomes in it."""
        due = [write for write in self._unseen if _overlap(write.scope, scope)]
        self._unseen = [write for write in self._unseen if not _overlap(write.scope, scope)]
        by_tensor = any(write.factor is not None and write.factor.ndim for write in due)
        if any(write.rows or write.factor is None for write in due) or (by_tensor and "norms" not in self.now.vectors):
            self.apply_(~self._skipped())
            self._unseen, pending = [], self._pending(None)
            with phase("measure"):
                self.now = measure.measure(self.survey, self._grads, flags=self._flags(pending))
            self._settle(pending, self.now.flags)
            return
        if due:
            self._rescale(due, by_tensor, scope)
        self._agree(self._pending(scope))

    def _rescale(self, writes: list[Write], by_tensor: bool, seen: Scope) -> None:
        survey, total, vectors = self.survey, self.now.total, dict(self.now.vectors)
        if "norms" in vectors or "rows" in vectors:
            factor = product(survey, writes)
            assert factor is not None
            if "norms" in vectors:
                vectors["norms"] = vectors["norms"] * factor.abs()
            if "rows" in vectors:
                vectors["rows"] = vectors["rows"] * (survey.per_row(factor) if factor.ndim else factor).abs()
        if by_tensor:
            pending = self._pending(seen)
            total, _, flags = measure.total_of_tensors(survey, vectors["norms"], self._flags(pending))
            self._settle(pending, flags)
        else:
            total = total.clone()
            for scope, factor, *_ in writes:
                assert factor is not None
                (total if scope is None else survey.cells_of(total, scope)).mul_(factor.square())
        self.now = measure.Measured(total, vectors)

    def conclude(self) -> Tensor:
        """Agree on what is still open, and tell whether the step is skipped."""
        self._agree(self._pending(None))
        return self._skipped()

    def apply_(self, allowed: Tensor) -> None:
        if self._written < len(self.writes):
            with phase("apply"):
                apply_(self.survey, self._grads, self.writes[self._written :], allowed)
            self._written = len(self.writes)

    def factors(self) -> Tensor | None:
        """What each entry's norm is multiplied by, unless all get one factor. Of rows, only this rank's count."""
        survey, factor = self.survey, product(self.survey, self.writes)
        if by_row := [write.factor for write in self.writes if write.rows and write.factor is not None]:
            before, counts = self.measured.vectors["rows"].square(), tuple(survey.entries.row_counts)
            after = before * torch.stack(by_row).prod(0).square()
            ratio = (segment_sums(after, counts) / segment_sums(before, counts)).sqrt().nan_to_num(1.0)
            return ratio if factor is None else ratio * factor
        return factor if factor is not None and factor.ndim else None

    def _skipped(self) -> Tensor:
        return any_of([~self.finite, *[outcome.skip for outcome in self._outcomes if outcome.skip is not None]])

    def _pending(self, scope: Scope) -> list[Outcome]:
        return [outcome for outcome in self._outcomes if outcome.known != "all" and _overlap(outcome.scope, scope)]

    def _agree(self, pending: list[Outcome]) -> None:
        everyone = any(outcome.known == "rank" for outcome in pending)
        if pending and self.survey.later_plan(everyone)[0].messages:
            self._settle(pending, measure.raised_anywhere(self.survey, self._flags(pending), everyone))

    def _flags(self, outcomes: list[Outcome]) -> list[Tensor]:
        """Two for each, whatever a rule has left out on this rank."""
        flags = [flag for outcome in outcomes for flag in (outcome.skip, outcome.clipped)]
        return [torch.zeros_like(self.finite) if flag is None else flag for flag in flags]

    @staticmethod
    def _settle(outcomes: list[Outcome], flags: Sequence[Tensor]) -> None:
        for outcome, skip, clipped in zip(outcomes, flags[::2], flags[1::2], strict=True):
            outcome.skip, outcome.clipped, outcome.known = skip, clipped, "all"


class View(Stats):
    """One rule's sight of a draft: its scope, and only what it has asked for."""

    def __init__(self, draft: Draft, scope: Scope, rule: str, needs: Collection[str]) -> None:
        super().__init__(draft.norm(scope))
        self._draft, self._scope, self._rule, self._needs = draft, scope, rule, needs
        self._now = draft.now

    def _vector(self, name: str) -> Tensor:
        if name not in self._vectors:
            if name != "numels" and name not in self._needs:
                raise AttributeError(
                    f"{self._rule} reads stats.{name} without asking for it; add {name!r} to its needs."
                )
            self._vectors[name] = self._fresh(name)
        return self._vectors[name]

    def _fresh(self, name: str) -> Tensor:
        survey, vectors = self._draft.survey, self._now.vectors
        return survey.pick(
            measure.sizes(survey) if name == "numels" and name not in vectors else vectors[name], self._scope
        )

    def _rows(self) -> tuple[Tensor, Tensor]:
        vectors = self._now.vectors
        return (vectors["rows"], vectors["weight_rows"]) if "rows" in vectors else super()._rows()


def _overlap(one: Scope, other: Scope) -> bool:
    return one is None or other is None or one.partition != other.partition or one == other
