"""Run a schedule on the gradients of one call: `measure`, `decide`, `apply_`."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from distclip._engine.apply import apply_, product
from distclip._engine.gradients import Gradients
from distclip._engine.measure import Measured, Meter, total_norm
from distclip._engine.messages import Messages, plan_of_total, shares_of, stage_sees_all_units
from distclip._engine.protocol import Effect, Scope, State, Stats, newest
from distclip._engine.schedule import Action, Agreement, Reach, Refresh, Schedule, ScheduledRule, Stage, overlap
from distclip._engine.scopes import Bins
from distclip._kernels import segment_sums
from distclip._layout.table import ParameterTable
from distclip._reduce.exchange import any_of
from distclip._reduce.plan import Plan
from distclip._torch.kernels import without_autocast
from distclip._torch.ranges import phase


@dataclass
class RuleOutcome:
    """What came of one rule. `skip` and `clipped` are this rank's own until the ranks have agreed on them."""

    rule: ScheduledRule
    norm: Tensor  # that it saw
    effect: Effect
    skip: Tensor | None
    clipped: Tensor | None
    is_in_the_norms: bool = False  # whether `Execution.after_rules` shows its effect


class Execution:
    """The constructor sends nothing. It raises if the rule does not fit the parameters."""

    def __init__(self, table: ParameterTable, schedule: Schedule) -> None:
        self.table, self.schedule = table, schedule
        self.meter = Meter(table, schedule.needs, schedule.first_partitions)
        self.outcomes: list[RuleOutcome] = []
        self._unwritten: list[Effect] = []
        self._largest: Tensor | None = None  # each row's largest element, as the earlier stages would leave it

    def plans(self) -> list[tuple[str, Plan]]:
        """The rounds of messages that a step sends, each with its purpose."""
        table, needs = self.table, self.schedule.needs
        rounds = [("the norms" if self.meter.messages.slices else "the norm", self.meter.messages.plan)]
        for stage in self.schedule.stages:
            purpose = f"what {self.schedule.rules[stage.rules[0]].name} sees"
            if stage.refresh == Refresh.MEASURE:
                rounds.append((purpose, Messages(table, needs, stage.agreement.reach).plan))
            elif stage.refresh == Refresh.ADD_UP:
                rounds.append((purpose, plan_of_total(table, shares_of(table, Reach.STAGES))))
        if (reach := self._last_reach(self.schedule)) != Reach.NONE:
            rounds.append(("agreeing on the result", plan_of_total(table, shares_of(table, reach))))
        return rounds

    def measure(self, grads: Gradients, overflow: Tensor | None = None) -> None:
        meter, self._grads = self.meter, grads
        with phase("measure"), without_autocast():
            self._local = meter.read(grads)
            self.measured = meter.reduce(grads, self._local, meter.messages, overflow)
        self._in_memory = self.after_rules = self.measured  # `after_rules` is what the rules so far would leave.
        self.total_norm = total_norm(self.after_rules.total, meter.needs.order)
        self.finite = self.total_norm < math.inf

    def decide(self, state: State) -> State:
        """Ask every rule, and agree on the results. Returns the next state, and sets `skipped`."""
        learned = self._follow(self.schedule, state)
        self.skipped = self._skips_so_far()
        return learned

    def apply_(self, skipped: Tensor) -> None:
        if self._unwritten:
            with phase("apply"):
                apply_(self.meter.scopes, self._grads, self._unwritten, ~skipped)
            self._unwritten = []

    def follow_inner(self, schedule: Schedule, scope: Scope, state: State) -> tuple[list[RuleOutcome], State]:
        """Run the schedule of a combination that a user's rule has called. Its effects count as that rule's."""
        if any(not each.is_in_the_norms and overlap(each.rule.scope, scope) for each in self.outcomes):
            self._measure_again(Reach.SHARDS, [])  # That rule has called another combination before.
        before, learned = len(self.outcomes), self._follow(schedule, state)
        return self.outcomes[before:], learned

    def _follow(self, schedule: Schedule, state: State) -> State:
        states, learned = _by_prefix(state, schedule.rules), []
        outcomes: list[RuleOutcome] = []  # of this schedule's own rules
        for stage in schedule.stages:
            if schedule is self.schedule and stage.partitions is not self.meter.bins.partitions:
                self.meter.bins = Bins(stage.partitions)
            self._refresh(stage, outcomes)
            for place in stage.rules:
                rule = schedule.rules[place]
                stats = MeasuredStats(self, rule)
                norm, before = stats.total_norm, len(self.outcomes)
                effect, own = rule.decide(stats, states[rule.prefix])
                if skips := _present([inner.skip for inner in self.outcomes[before:]]):
                    effect = replace(effect, skip=any_of([*skips, *_present([effect.skip])]))
                outcomes.append(self._take(rule, norm, effect))
                learned.append(own)
            if users := [outcomes[place] for place in stage.rules if schedule.rules[place].action == Action.ANYTHING]:
                users[-1].skip = any_of([self._would_overflow(), *_present([users[-1].skip])])
        reach = self._last_reach(schedule)
        if reach != Reach.NONE and plan_of_total(self.table, shares_of(self.table, reach)).messages:
            flags = self.meter.raised_anywhere(self._flags(schedule.agreement, outcomes), reach)
            _settle_(schedule.agreement, outcomes, flags)
        return _next_state(schedule, outcomes, states, learned)

    def norm(self, scope: Scope) -> Tensor:
        if scope is not None:
            return self.meter.bins.of_group(self.after_rules.total, scope).sum().sqrt()
        return self.total_norm if self.after_rules is self.measured else total_norm(self.after_rules.total, 2.0)

    def factors(self) -> Tensor | None:
        """What each row's norm is multiplied by, unless all get one factor. Of units, only this rank's count."""
        effects = [outcome.effect for outcome in self.outcomes if outcome.effect.writes]
        factor = product(self.meter.scopes, effects)
        if by_unit := _present([effect.scale for effect in effects if effect.by_unit]):
            before, counts = self.measured.vectors["units"].square(), tuple(self.table.unit_counts)
            after = before * torch.stack(by_unit).prod(0).square()
            ratio = (segment_sums(after, counts) / segment_sums(before, counts)).sqrt().nan_to_num(1.0)
            return ratio if factor is None else ratio * factor
        return factor if factor is not None and factor.ndim else None

    # One rule's effect

    def _take(self, rule: ScheduledRule, norm: Tensor, effect: Effect) -> RuleOutcome:
        clipped = None
        if effect.writes:
            effect, clipped = self._in_scope(effect, rule.scope)
            self._unwritten.append(effect)
        self.outcomes.append(RuleOutcome(rule, norm, effect, effect.skip, clipped))
        return self.outcomes[-1]

    def _in_scope(self, effect: Effect, scope: Scope) -> tuple[Effect, Tensor | None]:
        """The effect as `apply_` takes it, and whether it changes a gradient."""
        scopes, scale = self.meter.scopes, effect.scale
        if effect.bound is not None:
            clipped, here = self._would_clamp(scope, effect.bound)
            return replace(effect, scope=scope, only_if=here), clipped
        assert scale is not None
        if not scale.ndim:
            return effect if scope is None else replace(effect, scope=scope), scale != 1
        if effect.by_unit:
            scale = scopes.confine(scale, True, scope, effect.exclude)
        else:
            scale = scopes.confine(scopes.spread(scale, scope), False, None, effect.exclude)
        return replace(effect, scale=scale), any_of([(scale != 1).any(), *_present([self.after_rules.clips])])

    def _would_clamp(self, scope: Scope, bound: float) -> tuple[Tensor | None, Tensor | None]:
        """Whether an element lies beyond the bound: as far as this rank knows, and on this rank."""
        if self.meter.needs.bound == bound:
            return self.after_rules.clips, self.after_rules.clips_here
        if self._largest is None:  # One read serves all the groups of a stage.
            largest = self._grads.units(False).powers(math.inf, self.meter.device)
            factor = product(self.meter.scopes, self._unwritten)
            self._largest = largest if factor is None else largest * factor.abs()
        here = (self.meter.scopes.pick(self._largest, scope) > bound).any()
        return here, here

    def _would_overflow(self) -> Tensor:
        """Whether the factors so far, which are float64, are too large for the kernels or the gradients."""
        factor = product(self.meter.scopes, self._unwritten)
        if factor is None:
            return torch.zeros_like(self.finite)
        ranges = [torch.finfo(each).max for each in self.table.dtypes() if each.is_floating_point or each.is_complex]
        largest, factor = min([torch.finfo(torch.float64).max, *ranges]), factor.abs()
        norms = self._in_memory.vectors.get("norms", total_norm(self._in_memory.total, self.meter.needs.order))
        # The kernels take their factors in float32 or wider, and no element is larger than its norm.
        return (
            (factor > max(largest, torch.finfo(torch.float32).max)) | (factor > 1) & (factor * norms > largest)
        ).any()

    # Between two stages

    def _refresh(self, stage: Stage, outcomes: list[RuleOutcome]) -> None:
        self._largest = None
        flags = self._flags(stage.agreement, outcomes)
        unseen = [outcomes[place] for place in stage.due if not outcomes[place].is_in_the_norms]
        due = [outcome.effect for outcome in unseen if outcome.effect.writes]
        for outcome in unseen:
            outcome.is_in_the_norms = True
        if stage.refresh == Refresh.MEASURE:
            self._measure_again(stage.agreement.reach, flags)
            _settle_(stage.agreement, outcomes, self.after_rules.flags)
        elif stage.refresh == Refresh.ADD_UP:
            vectors = self._scaled(self.after_rules.vectors, due, 1)
            total, _, agreed = self.meter.add_up(vectors["norms"], flags)
            self.after_rules = Measured(total, vectors)
            _settle_(stage.agreement, outcomes, agreed)
        elif due:
            total = self.after_rules.total.clone()
            for effect in due:
                assert effect.scale is not None
                bins = total if effect.scope is None else self.meter.bins.of_group(total, effect.scope)
                bins.mul_(effect.scale.square())
            self.after_rules = Measured(total, self._scaled(self.after_rules.vectors, due, 1))

    def _measure_again(self, reach: Reach, flags: list[Tensor]) -> None:
        """The messages are the same whatever the rules have answered. Only the local work depends on that."""
        meter = self.meter
        must_write = "norms" not in self._local or any(e.by_unit or e.bound is not None for e in self._unwritten)
        if must_write:
            self.apply_(self._skips_so_far())
        with phase("measure"):
            self._local = meter.read(self._grads) if must_write else self._local
            local = self._scaled(self._local, self._unwritten, 2)
            self.after_rules = meter.reduce(self._grads, local, Messages(self.table, meter.needs, reach), flags=flags)
        self._in_memory = self.after_rules if must_write else self._in_memory
        for outcome in self.outcomes:
            outcome.is_in_the_norms = True

    def _scaled(self, vectors: dict[str, Tensor], effects: list[Effect], power: int) -> dict[str, Tensor]:
        """The gradients' norms, or their squares, after some effects."""
        factor = product(self.meter.scopes, effects) if "norms" in vectors or "units" in vectors else None
        if factor is None:
            return vectors
        factor, scaled = factor.abs() if power == 1 else factor.square(), dict(vectors)
        if "norms" in vectors:
            scaled["norms"] = vectors["norms"] * factor
        if "units" in vectors:
            scaled["units"] = vectors["units"] * (self.meter.scopes.for_each_unit(factor) if factor.ndim else factor)
        return scaled

    # Agreeing

    def _last_reach(self, schedule: Schedule) -> Reach:
        places, reach = schedule.agreement
        only_scales = all(schedule.rules[place].action <= Action.SCALES_UNITS for place in places)
        if reach == Reach.SHARDS and only_scales and stage_sees_all_units(self.table, self.meter.needs):
            return Reach.STAGES
        return reach

    def _flags(self, agreement: Agreement, outcomes: list[RuleOutcome]) -> list[Tensor]:
        """Always two for each rule, so that message sizes match across ranks."""
        flags = [flag for place in agreement.rules for flag in (outcomes[place].skip, outcomes[place].clipped)]
        return [torch.zeros_like(self.finite) if flag is None else flag for flag in flags]

    def _skips_so_far(self) -> Tensor:
        return any_of([~self.finite, *_present([outcome.skip for outcome in self.outcomes])])


class MeasuredStats(Stats):
    """What one rule sees of a call: its scope, and only what it has asked for."""

    def __init__(self, execution: Execution, rule: ScheduledRule) -> None:
        super().__init__(execution.norm(rule.scope))
        self._execution, self._rule, self._norms = execution, rule, execution.after_rules

    def _vector(self, name: str) -> Tensor:
        if name not in self._vectors:
            if name != "numels" and name not in self._rule.vectors:
                raise AttributeError(
                    f"{self._rule.name} reads stats.{name} without asking for it; add {name!r} to its needs."
                )
            self._vectors[name] = self._unedited(name)
        return self._vectors[name]

    def _unedited(self, name: str) -> Tensor:
        meter, vectors = self._execution.meter, self._norms.vectors
        values = meter.numels() if name == "numels" and name not in vectors else vectors[name]
        return meter.scopes.pick(values, self._rule.scope)

    def _units(self) -> tuple[Tensor, Tensor]:
        vectors = self._norms.vectors
        return (vectors["units"], vectors["weight_units"]) if "units" in vectors else super()._units()


def scale_and_threshold(outcomes: Sequence[RuleOutcome], scope: Scope) -> tuple[Tensor | None, Tensor | None]:
    """The one factor that these rules give all gradients of a scope, and their least threshold on its norm."""
    effects = [outcome.effect for outcome in outcomes if (outcome.rule.scope is None) == (scope is None)]
    scales = _present([effect.scale for effect in effects if not effect.is_summary])
    thresholds = _present([effect.threshold for effect in effects])
    is_uniform = len(effects) == len(outcomes) and all(effect.bound is None for effect in effects)
    scale = functools.reduce(torch.mul, scales) if is_uniform and scales and not any(s.ndim for s in scales) else None
    return scale, functools.reduce(torch.minimum, thresholds) if thresholds else None


def _present(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _settle_(agreement: Agreement, outcomes: list[RuleOutcome], flags: Sequence[Tensor]) -> None:
    for place, skip, clipped in zip(agreement.rules, flags[::2], flags[1::2], strict=True):
        outcomes[place].skip, outcomes[place].clipped = skip, clipped


def _by_prefix(state: State, rules: list[ScheduledRule]) -> dict[str, State]:
    parts: dict[str, State] = {rule.prefix: {} for rule in rules}
    for key, value in state.items():
        end = 0
        while key[:end] not in parts:  # A user's own keys may hold slashes too.
            end = key.index("/", end) + 1
        parts[key[:end]][key[end:]] = value
    return parts


def _next_state(
    schedule: Schedule, outcomes: list[RuleOutcome], before: dict[str, State], learned: list[State]
) -> State:
    """The rules after one that skips keep their state."""
    state: State = {}
    for stage in schedule.stages:
        skipping = [outcome for outcome in outcomes[: stage.rules.start] if outcome.skip is not None]
        by_group: dict[int, list[Tensor]] = {}  # of this stage's own `Groups`
        everywhere: list[Tensor] = []
        here = schedule.rules[stage.rules.start].scope
        for outcome in skipping:
            scope = outcome.rule.scope
            if scope is not None and here is not None and scope.partition is here.partition:
                by_group.setdefault(scope.place, []).extend(_present([outcome.skip]))
            else:
                everywhere += _present([outcome.skip])
        for place in stage.rules:
            rule, own = schedule.rules[place], learned[place]
            if own and (skips := everywhere + (by_group.get(rule.scope.place, []) if rule.scope else [])):
                skip = any_of(skips)
                own = {key: _unless(skip, new, before[rule.prefix][key]) for key, new in own.items()}
            state |= {rule.prefix + key: value for key, value in own.items()}
    return state


def _unless(skip: Tensor, new: Tensor, old: Tensor) -> Tensor:
    # Only a built-in rule's window can have changed its length.
    return torch.where(skip, old if old.shape == new.shape else newest(old, len(new)), new)
