"""What `Chain` and `Groups` share: rules inside a rule, each with its own part of the state."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from distclip._engine.execution import MeasuredStats, scale_and_threshold
from distclip._engine.protocol import Decision, Effect, Needs, Scope, State, Stats
from distclip._engine.schedule import ScheduledRule, schedule
from distclip._rules.rule import BuiltIn, PlacedRule, Rule, leaves, needs_of
from distclip._rules.scheduling import stages_of


class Combination(BuiltIn):
    """The state of the rule in place `i` is kept under keys that begin with `i/`."""

    @property
    def needs(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(dict.fromkeys(name for rule in self._inner() for name in rule.needs))

    def initial_state(self) -> State:
        return {
            prefix + key: first for prefix, rule, _ in self._leaves() for key, first in rule.initial_state().items()
        }

    def initial_tensor_state(self) -> dict[str, float]:
        inner = [(prefix, rule.initial_tensor_state()) for prefix, rule, _ in self._leaves()]
        return {prefix + key: first for prefix, state in inner for key, first in state.items()}

    def decide(self, stats: Stats, state: State) -> tuple[Decision, State]:
        """Only a rule of the user's calls this. A `Clipper` schedules the rules inside by themselves."""
        if not isinstance(stats, MeasuredStats):
            raise TypeError(f"A {type(self).__name__} needs the Stats of a Clipper; test the rules in it one by one.")
        execution, needs, scope = stats._execution, self._needs(), stats._rule.scope
        for partition in needs.partitions:
            execution.meter.scopes.places(partition)  # This raises if its groups were not measured.
        outcomes, learned = execution.follow_inner(schedule(self._stages("", scope), needs, math.inf), scope, state)
        scale, threshold = scale_and_threshold(outcomes, scope)
        return Effect(scale, threshold=threshold, is_summary=True), learned

    def _inner(self) -> Sequence[Rule]:
        raise NotImplementedError

    def _scopes(self) -> Sequence[Scope]:
        """The group of each rule inside."""
        return [None] * len(self._inner())

    def _stages(self, prefix: str, scope: Scope) -> list[list[ScheduledRule]]:
        raise NotImplementedError

    def _group_names(self) -> list[str]:
        return [name for rule in self._inner() if isinstance(rule, Combination) for name in rule._group_names()]

    def _leaves(self) -> Iterator[PlacedRule]:
        for place, (rule, group) in enumerate(zip(self._inner(), self._scopes(), strict=True)):
            for prefix, leaf, scope in leaves(rule):
                yield PlacedRule(f"{place}/{prefix}", leaf, scope or group)

    def _inner_stages(self, prefix: str, scope: Scope) -> list[list[list[ScheduledRule]]]:
        pairs = enumerate(zip(self._inner(), self._scopes(), strict=True))
        return [stages_of(rule, f"{prefix}{place}/", group or scope) for place, (rule, group) in pairs]

    def _needs_of_each(self, rules: Sequence[Rule]) -> list[Needs]:
        found = [needs_of(rule) for rule in rules]
        for rule, needs in zip(rules, found, strict=True):
            if needs.order != 2:
                raise ValueError(
                    f"The rules in a {type(self).__name__} share one L2 norm, which {rule} cannot use; "
                    "set norm_type=2, or give that rule a Clipper of its own."
                )
        return found
