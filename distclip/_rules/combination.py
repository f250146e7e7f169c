"""`Combination` is the base of `Chain` and `Groups`. It holds other rules, each with its own part of the state."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from distclip._engine.protocol import Decision, Needs, Scope, State, Stats
from distclip._engine.schedule import Stages
from distclip._rules.rule import BuiltIn, PlacedRule, Rule, leaves, needs_of


class Combination(BuiltIn):
    """The state of the rule in index `i` is kept under keys that begin with `i/`."""

    def initial_state(self) -> State:
        return {
            prefix + key: first for prefix, rule, _ in self._leaves() for key, first in rule.initial_state().items()
        }

    def initial_tensor_state(self) -> dict[str, float]:
        inner = [(prefix, rule.initial_tensor_state()) for prefix, rule, _ in self._leaves()]
        return {prefix + key: first for prefix, state in inner for key, first in state.items()}

    def decide(self, stats: Stats, state: State) -> tuple[Decision, State]:
        """Raise `TypeError`. A `Clipper` runs the rules inside one by one, with messages between them."""
        raise no_decide(type(self))

    def _stages(self, of_each: list[Stages]) -> Stages:
        """Build this rule's stages from those of the rules inside."""
        raise NotImplementedError

    def _scopes(self) -> Sequence[Scope]:
        """The group of each rule inside."""
        return [None] * len(self._inner())

    def _group_names(self) -> list[str]:
        return [name for rule in self._inner() if isinstance(rule, Combination) for name in rule._group_names()]

    def _leaves(self) -> Iterator[PlacedRule]:
        for index, (rule, group) in enumerate(zip(self._inner(), self._scopes(), strict=True)):
            for prefix, leaf, scope in leaves(rule):
                yield PlacedRule(f"{index}/{prefix}", leaf, scope or group)

    def _needs_of_each(self, rules: Sequence[Rule]) -> list[Needs]:
        found = [needs_of(rule) for rule in rules]
        for rule, needs in zip(rules, found, strict=True):
            if needs.order != 2:
                raise ValueError(
                    f"The rules in a {type(self).__name__} share one L2 norm, which {rule} cannot use; "
                    "set norm_type=2, or give that rule a Clipper of its own."
                )
        return found


def no_decide(kind: type[Combination]) -> TypeError:
    return TypeError(
        f"{kind.__name__} combines rules, which a Clipper runs one by one, so its decide and state methods can be "
        "neither called nor replaced. Put your own rule into the Chain or the Groups, beside the others."
    )
