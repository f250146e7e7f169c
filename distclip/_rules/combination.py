"""What `Chain` and `Groups` share: rules inside a rule, each with its own part of the state."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from distclip._engine.draft import Outcome, View
from distclip._engine.protocol import Needs, Stats
from distclip._rules.consult import Verdict
from distclip._rules.rule import BuiltIn, Rule, State, leaves, needs_of


class Combination(BuiltIn):
    """The state of the rule in place `i` is kept under keys that begin with `i/`."""

    @property
    def needs(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(dict.fromkeys(name for rule in self._inner() for name in rule.needs))

    def initial_state(self) -> State:
        return {prefix + key: value for prefix, rule in self._leaves() for key, value in rule.initial_state().items()}

    def initial_tensor_state(self) -> dict[str, float]:
        return {
            prefix + key: value for prefix, rule in self._leaves() for key, value in rule.initial_tensor_state().items()
        }

    def _inner(self) -> Sequence[Rule]:
        raise NotImplementedError

    def _leaves(self) -> Iterator[tuple[str, Rule]]:
        for place, rule in enumerate(self._inner()):
            yield from ((f"{place}/{prefix}", leaf) for prefix, leaf in leaves(rule))

    def _inner_needs(self) -> list[Needs]:
        found = [needs_of(rule) for rule in self._inner()]
        for rule, needs in zip(self._inner(), found, strict=True):
            if needs.order != 2:
                raise ValueError(
                    f"The rules in a {type(self).__name__} share one L2 norm, which {rule} cannot use; "
                    "set norm_type=2, or give that rule a Clipper of its own."
                )
        return found

    def _view(self, stats: Stats) -> View:
        if not isinstance(stats, View):
            raise TypeError(f"A {type(self).__name__} needs the Stats of a Clipper; test the rules in it one by one.")
        return stats

    def _dealt_out(self, state: State) -> list[State]:
        parts: list[State] = [{} for _ in self._inner()]
        for key, value in state.items():
            place, own = key.split("/", 1)
            parts[int(place)][own] = value
        return parts


def gathered(parts: Sequence[State]) -> State:
    return {f"{place}/{key}": value for place, part in enumerate(parts) for key, value in part.items()}


def outcomes_of(verdicts: Sequence[Verdict]) -> tuple[Outcome, ...]:
    return tuple(outcome for verdict in verdicts for outcome in verdict.outcomes)
