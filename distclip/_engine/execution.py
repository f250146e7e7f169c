"""An `Execution` runs a schedule on the gradients of one call. Call `measure`, then `decide`, then `apply_`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from distclip._engine.apply import product
from distclip._engine.local_gradients import LocalGradients
from distclip._engine.measure import Meter, total_norm
from distclip._engine.messages import Messages, plan_of_total, shares_of, stage_sees_all_units
from distclip._engine.outcomes import RuleOutcome, next_state, state_by_prefix
from distclip._engine.pending import MeasuredStats, PendingGradients
from distclip._engine.protocol import Action, Scope, State
from distclip._engine.schedule import Agreement, Reach, Refresh, Schedule, ScheduledRule, Stage
from distclip._kernels import segment_sums
from distclip._layout.table import ParameterTable
from distclip._reduce.exchange import any_of
from distclip._reduce.plan import Plan
from distclip._torch.operations import phase


class Execution:
    """One run of a schedule. The constructor sends nothing, and raises if the rule does not fit the parameters."""

    def __init__(self, table: ParameterTable, schedule: Schedule) -> None:
        self.table = table
        self.schedule = schedule
        self.meter = Meter(table, schedule.needs, schedule.first_partitions)
        self.outcomes: list[RuleOutcome] = []

    def measure(self, grads: LocalGradients, overflow: Tensor | None = None) -> None:
        """Set `total_norm` and `finite`. An `overflow` that is not finite on any rank makes the norm so on all."""
        with phase("measure"):
            self._gradients = PendingGradients(self.meter, grads, overflow)
        self.measured = self._gradients.measured
        self.total_norm = total_norm(self.measured.total, self.meter.needs.order)
        self.finite = self.total_norm < math.inf

    def decide(self, state: State) -> State:
        """Ask every rule, agree on the results, and set `skipped`. Returns the next state."""
        rules = self.schedule.rules
        states = state_by_prefix(state, rules)
        for stage in self.schedule.stages:
            self._refresh_norms(stage)
            for index in stage.rules:
                self.outcomes.append(self._ask(rules[index], states[rules[index].prefix]))
            self._skip_overflowing_factors(stage)
        self._agree()
        self.skipped = any_of(self._skips())
        return next_state(self.schedule.stages, self.outcomes)

    def apply_(self) -> None:
        self._gradients.write_(self.skipped)

    def factors(self) -> Tensor | None:
        """Return what each row's norm is multiplied by, or `None` if all get one factor.

        Under a unit-wise rule, a row's factor is worked out from this rank's units alone.
        """
        effects = [outcome.effect for outcome in self.outcomes if outcome.effect.writes]
        factor = product(self.meter.scopes, effects)
        by_unit = [effect.scale for effect in effects if effect.by_unit and effect.scale is not None]
        if not by_unit:
            return factor if factor is not None and factor.ndim else None
        counts = tuple(self.table.unit_counts)
        before = self.measured.vectors["units"].square()
        after = before * torch.stack(by_unit).prod(0).square()
        ratio = (segment_sums(after, counts) / segment_sums(before, counts)).sqrt().nan_to_num(1.0)
        return ratio if factor is None else ratio * factor

    def plans(self) -> Iterator[tuple[str, Plan]]:
        """Yield the rounds of messages that a step sends, each with its purpose."""
        table = self.table
        schedule = self.schedule
        first = self.meter.messages
        purpose = "the norms" if first.slices else "the norm"
        yield purpose, first.plan
        for stage in schedule.stages:
            purpose = f"what {schedule.rules[stage.rules[0]].name} sees"
            if stage.refresh == Refresh.MEASURE:
                yield purpose, Messages(table, schedule.needs, stage.agreement.reach).plan
            elif stage.refresh == Refresh.ADD_UP:
                yield purpose, plan_of_total(table, shares_of(table, Reach.STAGES))
        reach = self._last_reach()
        if reach != Reach.NONE:
            yield "agreeing on the result", plan_of_total(table, shares_of(table, reach))

    def _last_reach(self) -> Reach:
        """Tell how far the results that are still open after the last stage must travel."""
        indices, reach = self.schedule.agreement
        if reach != Reach.SHARDS:
            return reach
        only_scales = all(self.schedule.rules[index].needs.action <= Action.SCALES_UNITS for index in indices)
        if only_scales and stage_sees_all_units(self.table, self.meter.needs):
            return Reach.STAGES
        return reach

    def _refresh_norms(self, stage: Stage) -> None:
        """Bring the norms up to date with the earlier rules' effects, and agree on the flags that can travel along."""
        if not self.outcomes:
            return
        due = [self.outcomes[index].effect for index in stage.due if self.outcomes[index].effect.writes]
        agreed = self._gradients.refresh(stage, due, self._flags(stage.agreement), self._skips())
        self._settle_(stage.agreement, agreed)

    def _ask(self, rule: ScheduledRule, state: State) -> RuleOutcome:
        norm = self._norm(rule.scope)
        effect, learned = rule.decide(MeasuredStats(norm, self._gradients.current, self.meter, rule), state)
        clipped = None
        if effect.writes:
            effect, clipped = self._gradients.add(effect, rule.scope)
        return RuleOutcome(rule, norm, effect, effect.skip, clipped, state_before=state, state_after=learned)

    def _norm(self, scope: Scope) -> Tensor:
        current = self._gradients.current
        if scope is not None:
            return self.meter.bins.of_group(current.total, scope).sum().sqrt()
        return self.total_norm if current is self.measured else total_norm(current.total, 2.0)

    def _skip_overflowing_factors(self, stage: Stage) -> None:
        """Skip the step if its factors would overflow. Only a user's rule can give a factor above 1."""
        of_users = [self.outcomes[index] for index in stage.rules if self.outcomes[index].rule.needs.for_users_rule]
        if not of_users:
            return
        overflows = self._gradients.would_overflow()
        if overflows is not None:
            of_users[-1].skip = any_of([overflows, of_users[-1].skip])

    def _agree(self) -> None:
        """Send the flags that no earlier message has carried, so that all ranks skip and report alike."""
        agreement = self.schedule.agreement
        reach = self._last_reach()
        if reach != Reach.NONE and plan_of_total(self.table, shares_of(self.table, reach)).messages:
            self._settle_(agreement, self.meter.raised_anywhere(self._flags(agreement), reach))

    def _flags(self, agreement: Agreement) -> list[Tensor]:
        """List each rule's `skip` and `clipped`. There are always two, so that message sizes match across ranks."""
        outcomes = [self.outcomes[index] for index in agreement.rules]
        flags = [flag for outcome in outcomes for flag in (outcome.skip, outcome.clipped)]
        return [torch.zeros_like(self.finite) if flag is None else flag for flag in flags]

    def _settle_(self, agreement: Agreement, flags: Sequence[Tensor]) -> None:
        for index, skip, clipped in zip(agreement.rules, flags[::2], flags[1::2], strict=True):
            self.outcomes[index].skip = skip
            self.outcomes[index].clipped = clipped

    def _skips(self) -> list[Tensor]:
        return [~self.finite, *[outcome.skip for outcome in self.outcomes if outcome.skip is not None]]
