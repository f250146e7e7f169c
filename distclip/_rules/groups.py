"""A rule for each named part of a model."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar

import torch
from torch import Tensor

from distclip._engine.draft import Draft
from distclip._engine.protocol import Decision, Needs, Partition, Stats
from distclip._engine.survey import Group
from distclip._layout.arguments import Parameters, Source
from distclip._layout.collect import lasting_sources
from distclip._rules.combination import Combination, gathered, outcomes_of
from distclip._rules.consult import Verdict, consult
from distclip._rules.rule import Rule, State, checked_rule, described, signature

_REST = "rest"


class Groups(Combination):
    """Give each named part of the model its own norm, rule and state. All of them travel in one message.

    Every rank lists the same names, with empty parameters where it has none. A skip in any group skips the step.

    Args:
        groups: For each name, a pair of parameters (tensors or modules, as for `exclude`) and their rule.
        rest: The rule for all other parameters, which reports as `"rest"`. With `None` they are left alone.
    """

    _checks: ClassVar = {}
    _rules: dict[str, Rule]
    _partition: Partition

    def __init__(self, groups: Mapping[str, tuple[Parameters, Rule]], rest: Rule | None = None) -> None:
        if not isinstance(groups, Mapping):
            raise TypeError(f"groups must be a dict of name: (parameters, rule), not a {type(groups).__name__}.")
        if rest is not None and _REST in groups:
            raise ValueError("The name 'rest' is taken by the rule for the other parameters; rename that group.")
        checked = {name: _checked_group(name, pair) for name, pair in groups.items()}
        rules = {name: rule for name, (_, rule) in checked.items()}
        # Sorted, so that neither messages nor saved state depend on the order of a dict.
        partition = {name: checked[name][0] for name in sorted(checked)}
        vars(self).update(
            _rules=rules | ({} if rest is None else {_REST: checked_rule(rest, "rest")}), _partition=partition
        )
        self._needs()

    @property
    def rules(self) -> Mapping[str, Rule]:
        """Each group's rule by its name, whose settings a schedule may assign."""
        return MappingProxyType(self._rules)

    def decide(self, stats: Stats, state: State) -> tuple[Decision, State]:
        draft, parts = self._view(stats)._draft, self._dealt_out(state)
        reports: dict[str, tuple[Tensor, Verdict]] = {}
        for place, name in enumerate(self._names()):
            group = draft.survey.group(self._partition, place)
            norm = draft.norm(group)
            verdict, parts[place] = _consult_in(group, self._rules[name], draft, parts[place])
            reports[name] = norm, verdict
        outcomes = outcomes_of([verdict for _, verdict in reports.values()])
        return Verdict(
            outcomes=outcomes, uniform=False, groups={name: reports[name] for name in self._rules}
        ), gathered(parts)

    def _names(self) -> list[str]:
        return [*self._partition, *[_REST] * (len(self._rules) > len(self._partition))]

    def _inner(self) -> Sequence[Rule]:
        return [self._rules[name] for name in self._names()]

    def _needs(self) -> Needs:
        inner = self._inner_needs()
        if any(needs.partitions for needs in inner):
            raise ValueError("Groups cannot lie inside Groups; list all the groups in one, or put two in a Chain.")
        placed = [
            needs._replace(clamps=((self._partition, place),) * bool(needs.clamps)) for place, needs in enumerate(inner)
        ]
        return functools.reduce(Needs.joined, placed, Needs(partitions=(self._partition,)))

    def _settings(self) -> list[str]:
        return [f"{name}={described(self._rules[name])}" for name in self._names()]

    def _signature(self) -> str:
        return f"Groups({', '.join(f'{name}={signature(self._rules[name])}' for name in self._names())})"


def _checked_group(name: Any, pair: Any) -> tuple[list[Source], Rule]:
    if not isinstance(name, str):
        raise TypeError(f"A group's name must be a string, not {name!r}.")
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError(f"The group {name!r} must be a pair of parameters and a rule, as in (model.actor, Norm(1.0)).")
    rule = checked_rule(pair[1], f"The rule of the group {name!r}")
    return lasting_sources(f"The group {name!r}", pair[0], may_be_empty=True), rule


def _consult_in(group: Group, rule: Rule, draft: Draft, state: State) -> tuple[Verdict, State]:
    """State for each tensor covers all of them, and the rule gets its group's share."""
    survey = draft.survey
    wholes = {key: survey.put_(torch.empty_like(state[key]), None, state[key]) for key in rule.initial_tensor_state()}
    verdict, learned = consult(
        rule, draft, group, state | {key: survey.pick(all_, group) for key, all_ in wholes.items()}
    )
    return verdict, learned | {
        key: survey.pick(survey.put_(all_, group, learned[key]), None) for key, all_ in wholes.items()
    }
