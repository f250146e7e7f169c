"""`Groups` gives each named part of a model a rule of its own."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar

from distclip._engine.protocol import Group, Needs, Partition, Scope
from distclip._engine.schedule import Stages
from distclip._layout.sources import Selection, Selectors, lasting_selection
from distclip._pickles import reads_old_pickles
from distclip._rules.combination import Combination
from distclip._rules.rule import Rule, described, shown_selection, signature
from distclip._rules.text import as_rule

_REST = "rest"


@reads_old_pickles
class Groups(Combination):
    """Give each named part of the model its own norm, rule and state. All of them travel in the same messages.

    Every rank lists the same names, with empty parameters where it has none. A skip in any group skips the step.
    `Groups` may hold a `Chain` and the reverse, but not other `Groups`. Both take only L2 norms.

    Args:
        groups: For each name, a pair of parameters and their rule. The parameters are tensors, modules, or `fnmatch`
            patterns over the unwrapped model's parameter names, such as `"lm_head.*"`.
        rest: The rule for all other parameters, which reports as `"rest"`. With `None` they are left alone.

    Example:
        >>> model = torch.nn.Linear(2, 1)
        >>> model(torch.tensor([3.0, 4.0])).backward()
        >>> rule = distclip.Groups({"biases": ("bias", distclip.Norm(0.5))}, rest=distclip.Norm(1.0))
        >>> report = distclip.Clipper(model, rule).clip()
        >>> model.weight.grad, model.bias.grad
        (tensor([[0.6000, 0.8000]]), tensor([0.5000]))
    """

    _checks: ClassVar = {}
    _rules: dict[str, Rule]
    _partition: Partition

    def __init__(
        self, groups: Mapping[str, tuple[Selectors, Rule | str | float]], rest: Rule | str | float | None = None
    ) -> None:
        if not isinstance(groups, Mapping):
            raise TypeError(f"groups must be a dict of name: (parameters, rule), not a {type(groups).__name__}.")
        if not groups and rest is None:
            raise ValueError("Groups has no group, so it would clip nothing; list one, or use Norm(None).")
        if rest is not None and _REST in groups:
            raise ValueError("The name 'rest' is taken by the rule for the other parameters; rename that group.")
        checked = {name: _checked_group(name, pair) for name, pair in groups.items()}
        rest_rule = None if rest is None else as_rule(rest, "rest")
        self.__setstate__({"groups": checked, "rest": rest_rule})
        self._needs()  # This raises for rules that cannot lie inside Groups.

    def __getstate__(self) -> dict[str, Any]:
        groups = {name: (self._partition[name], rule) for name, rule in self._rules.items() if name in self._partition}
        others = {name: value for name, value in vars(self).items() if name not in ("_rules", "_partition")}
        return others | {"groups": groups, "rest": None if _REST in groups else self._rules.get(_REST)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        groups = state.pop("groups")
        rest = state.pop("rest")
        rules = {name: rule for name, (_, rule) in groups.items()}
        if rest is not None:
            rules[_REST] = rest
        # The groups are sorted, so that neither messages nor saved state depend on the order of a dict.
        partition = {name: groups[name][0] for name in sorted(groups)}
        vars(self).update(state, _rules=rules, _partition=partition)

    @property
    def rules(self) -> Mapping[str, Rule]:
        """Each group's rule by its name, whose settings a schedule may assign."""
        return MappingProxyType(self._rules)

    def _names(self) -> list[str]:
        has_rest = len(self._rules) > len(self._partition)
        return [*self._partition, _REST] if has_rest else [*self._partition]

    def _inner(self) -> Sequence[Rule]:
        return [self._rules[name] for name in self._names()]

    def _scopes(self) -> Sequence[Scope]:
        return [Group(self._partition, position, name) for position, name in enumerate(self._names())]

    def _stages(self, of_each: list[Stages]) -> Stages:
        """The groups are disjoint, so their first rules share a stage, their second rules the next, and so on."""
        depth = max([0, *map(len, of_each)])
        return [[rule for stages in of_each if at < len(stages) for rule in stages[at]] for at in range(depth)]

    def _needs(self) -> Needs:
        inner = self._needs_of_each(self._inner())
        if any(needs.partitions for needs in inner):
            raise ValueError("Groups cannot lie inside Groups; list all the groups in one, or put two in a Chain.")
        pairs = zip(inner, self._scopes(), strict=True)
        placed = [needs._replace(clamps=(scope,)) if needs.clamps else needs for needs, scope in pairs]
        return functools.reduce(Needs.joined, placed, Needs(partitions=(self._partition,)))

    def _group_names(self) -> list[str]:
        return [*self._rules]

    def _settings(self, with_patterns: bool) -> list[str]:
        rules = {name: described(rule, with_patterns) for name, rule in self._rules.items()}
        if not with_patterns:
            return [f"{name}={rules[name]}" for name in self._names()]
        named = [name for name in rules if name in self._partition]
        pairs = ", ".join(f"{name!r}: ({shown_selection(self._partition[name])}, {rules[name]})" for name in named)
        settings = ["{" + pairs + "}"]
        if len(named) < len(rules):
            settings.append(f"rest={rules[_REST]}")
        return settings

    def _signature(self) -> str:
        inner = [f"{name}={signature(self._rules[name])}" for name in self._names()]
        return f"Groups({', '.join(inner)})"


def _checked_group(name: Any, pair: Any) -> tuple[Selection, Rule]:
    if not isinstance(name, str):
        raise TypeError(f"A group's name must be a string, not {name!r}.")
    if not isinstance(pair, Sequence) or isinstance(pair, str) or len(pair) != 2:
        raise TypeError(f"The group {name!r} must be a pair of parameters and a rule, as in ('actor.*', Norm(1.0)).")
    rule = as_rule(pair[1], f"The rule of the group {name!r}")
    return lasting_selection(f"The group {name!r}", pair[0]), rule
