"""A `Chain` applies several rules, one after another."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from distclip._engine.protocol import Needs
from distclip._engine.schedule import Stages
from distclip._rules.combination import Combination
from distclip._rules.rule import Rule, described, group_names, signature
from distclip._rules.text import as_rule


def _checked_rules(name: str, rules: Iterable[Rule | str | float]) -> tuple[Rule, ...]:
    if isinstance(rules, str):
        rules = [rules]
    checked = tuple(as_rule(rule, "Each argument of Chain") for rule in rules)
    if not checked:
        raise ValueError("A Chain needs a rule; to measure and clip nothing, use Norm(None).")
    names = [name for rule in checked for name in group_names(rule)]
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise ValueError(f"Two Groups in this Chain report as {repeated[0]!r}; give each group a name of its own.")
    return checked


class Chain(Combination):
    """Apply rules in order, each to the gradients as the earlier ones left them.

    Factors multiply, so built-in rules that scale share one read, one write and one message. The rules after one that
    skips keep their state.

    Attributes:
        rules: The rules, whose settings a schedule may assign. It may also assign other rules.

    Example:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, 100.0])
        >>> rule = distclip.Chain(distclip.Value(4.0), distclip.Norm(1.0))
        >>> report = distclip.Clipper(weight, rule).clip()
        >>> weight.grad
        tensor([0.6000, 0.8000])
    """

    _checks: ClassVar = {"rules": _checked_rules}
    rules: tuple[Rule, ...]

    def __init__(self, *rules: Rule | str | float) -> None:
        self.__setattr__("rules", rules)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "rules":
            value = _checked_rules(name, value)
            # This raises for a norm that is not L2. An inner combination has checked its own rules.
            self._needs_of_each([rule for rule in value if not isinstance(rule, Combination)])
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def _inner(self) -> Sequence[Rule]:
        return self.rules

    def _stages(self, of_each: list[Stages]) -> Stages:
        return [stage for stages in of_each for stage in stages]

    def _needs(self) -> Needs:
        return functools.reduce(Needs.joined, self._needs_of_each(self.rules), Needs())

    def _settings(self, with_patterns: bool) -> list[str]:
        return [described(rule, with_patterns) for rule in self.rules]

    def _signature(self) -> str:
        return f"Chain({', '.join(map(signature, self.rules))})"
