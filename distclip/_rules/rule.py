"""`Rule` is the protocol that every rule follows, and `BuiltIn` adds what distclip's own rules share.

The functions below them ask a question of any rule, since a user's rule lacks the private methods of `BuiltIn`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, cast

import torch
from torch import Tensor

from distclip._engine.protocol import VECTORS, Action, Decision, Needs, Scope, Stats
from distclip._layout.sources import Selection
from distclip._rules.settings import Check

_CLIPPER_OPTIONS = ("parameters", "topology", "on_nonfinite", "by_rank", "record", "drop_outliers", "log_depth")
_COPIES_OF_A_WINDOW = 6
_SCALARS = (bool, int, float, str, type(None))


class Rule:
    """Subclass this to write a rule of your own. You write the arithmetic, and it is right on every layout.

    A rule holds settings only. The `Clipper` keeps its state, so one rule can serve several.

    Attributes:
        needs: The vectors of `Stats` that `decide` reads, beside `numels`: any of `"norms"` and `"weight_norms"`.

    Example:
        >>> class Normalize(distclip.Rule):
        ...     def decide(self, stats, state):
        ...         return distclip.Decision(scale=1 / stats.total_norm), state
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> weight.grad = torch.tensor([0.03, 0.04])
        >>> report = distclip.Clipper(weight, Normalize()).clip()
        >>> weight.grad
        tensor([0.6000, 0.8000])
    """

    needs: tuple[str, ...] = ()

    def initial_state(self) -> dict[str, Tensor]:
        """State that is the same on all ranks. Floating-point tensors reach `decide` as float64."""
        return {}

    def initial_tensor_state(self) -> dict[str, float]:
        """State for each parameter. It reaches `decide` as a vector like `stats.numels`, and is saved by name."""
        return {}

    def decide(self, stats: Stats, state: dict[str, Tensor]) -> tuple[Decision, dict[str, Tensor]]:
        """Return this step's `Decision` and the next state, with the same keys and shapes.

        Use `torch.where` in place of `if`, so that the host does not wait for the device. If the norm is not finite,
        both results are dropped.
        """
        raise NotImplementedError

    def __repr__(self) -> str:
        return described(self, with_patterns=True)


class PlacedRule(NamedTuple):
    """A rule that combines no others, with the prefix of its state's keys, and its group."""

    prefix: str
    rule: Rule
    scope: Scope


class BuiltIn(Rule):
    """Its settings are checked whenever they are assigned, and it may ask for more than the protocol shows."""

    _checks: ClassVar[dict[str, Check]]
    # A rule that saved states of format 1 may name sets this. A new rule must not.
    _since_format_1: ClassVar[bool] = False
    _added_in_format_2: ClassVar[tuple[str, ...]] = ()  # Such a rule's state has gained these keys since.

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._checks:
            value = self._checks[name](name, value)
        elif is_in_distclip(type(self)):
            raise AttributeError(f"{type(self).__name__} has no setting {name!r}; it has {', '.join(self._checks)}.")
        super().__setattr__(name, value)

    @property
    def needs(self) -> tuple[str, ...]:
        """The vectors of `Stats` that `decide` reads. A subclass may state others."""
        if "needs" in vars(self):
            return cast(tuple[str, ...], vars(self)["needs"])
        return self._needs().vectors

    @needs.setter
    def needs(self, names: tuple[str, ...]) -> None:
        vars(self)["needs"] = names

    def _needs(self) -> Needs:
        return Needs(acts_on_total=True)

    def _inner(self) -> Sequence[Rule]:
        """The rules that this one combines."""
        return ()

    def _limits_nothing(self) -> bool:
        """Whether its settings, such as a limit of `None`, leave all finite gradients as they are."""
        return False

    def _group_names(self) -> list[str]:
        return []

    def _settings(self, with_patterns: bool) -> list[str]:
        """List the settings as `name=value`."""
        settings = [f"{name}={getattr(self, name)!r}" for name in self._checks if name != "exclude"]
        exclude = getattr(self, "exclude", None)
        if exclude and with_patterns and "exclude" in self._checks:
            settings.append(f"exclude={shown_selection(exclude)}")
        return settings

    def _signature(self) -> str:
        return type(self).__name__

    def _leaves(self) -> Iterator[PlacedRule]:
        yield PlacedRule("", self, None)


def is_in_distclip(definition: object) -> bool:
    """Whether a class or a function is distclip's own, and not a user's."""
    return definition.__module__.partition(".")[0] == "distclip"


def is_ours(rule: Rule) -> bool:
    """Whether none of the protocol's methods is a user's, so that the rule's answers need no checking."""
    kind = type(rule)
    methods = (kind.decide, kind.initial_state, kind.initial_tensor_state)
    return isinstance(rule, BuiltIn) and all(map(is_in_distclip, methods))


def checked_rule(rule: Rule, name: str = "rule") -> Rule:
    if not isinstance(rule, Rule):
        raise TypeError(
            f"{name} must be an instance of distclip.Rule, such as Norm(1.0), its text, or a number, not {rule!r}."
        )
    if type(rule).decide is Rule.decide:
        raise TypeError(f"{type(rule).__name__} has no decide method; define decide(self, stats, state).")
    if not is_in_distclip(type(rule)):
        needs_of(rule)
    return rule


def needs_of(rule: Rule) -> Needs:
    private = rule._needs() if isinstance(rule, BuiltIn) else Needs()
    if is_ours(rule):
        return private
    names = rule.needs
    if not isinstance(names, (tuple, list, set, frozenset)) or any(name not in VECTORS for name in names):
        raise ValueError(
            f"{type(rule).__name__}.needs is {names!r}; make it a tuple of any of 'norms' and 'weight_norms', as in "
            "('norms',). total_norm and numels are always there."
        )
    stated = Needs(action=Action.ANYTHING, norms="norms" in names, weight_norms="weight_norms" in names)
    return private.joined(stated._replace(acts_on_total=True, same_on_replicas=True))


def refuse_misplaced_setting(owner: object, name: str, rule: Rule | None) -> None:
    """Raise if a setting is assigned to a clipper, where it would do nothing. A user's subclass may have any."""
    if name.startswith("_") or rule is None or not is_in_distclip(type(owner)):
        return
    if name in _CLIPPER_OPTIONS:
        raise AttributeError(
            f"Assigning {name} to a {type(owner).__name__} would do nothing. Pass it when you make one."
        )
    if name == "max_norm" or any(name in vars(leaf) for _, leaf, _ in leaves(rule)):
        where = f"its rule, as in .rule.{name} = ..."
        if hasattr(rule, "rules"):
            where = "the rule in it, through .rule.rules"
        raise AttributeError(
            f"Assigning {name} to a {type(owner).__name__} would not change how it clips. Assign it to {where}."
        )


def described(rule: Rule, with_patterns: bool = False) -> str:
    """The class and the settings. Without patterns, it is the same on all ranks where a user's `repr` need not be."""
    checks = rule._checks if isinstance(rule, BuiltIn) else {}
    settings = rule._settings(with_patterns) if isinstance(rule, BuiltIn) else []
    others = {name: value for name, value in vars(rule).items() if name not in checks and not name.startswith("_")}
    settings += [f"{name}={value!r}" for name, value in others.items() if isinstance(value, _SCALARS)]
    return f"{type(rule).__name__}({', '.join(settings)})"


def shown_selection(entries: Selection) -> str:
    """Write the patterns as text that parses back. Live tensors and modules have none, and are shown as dots."""
    patterns = [repr(entry) for entry in entries if isinstance(entry, str)]
    if len(patterns) < len(entries):
        patterns.append("...")
    return f"[{', '.join(patterns)}]"


def limits_nothing(rule: Rule) -> bool:
    """Whether it is known to leave every step that it does not skip as it is."""
    return all(isinstance(leaf, BuiltIn) and is_ours(leaf) and leaf._limits_nothing() for _, leaf, _ in leaves(rule))


def signature(rule: Rule) -> str:
    """What a saved state must have been saved with: the classes and the groups' names, but no setting."""
    return rule._signature() if isinstance(rule, BuiltIn) else type(rule).__name__


def leaves(rule: Rule) -> Iterator[PlacedRule]:
    """Yield the rules inside that combine no others, or the rule itself if it is one."""
    return rule._leaves() if isinstance(rule, BuiltIn) else iter([PlacedRule("", rule, None)])


def group_names(rule: Rule) -> list[str]:
    """The groups that a report has, in the user's order."""
    return rule._group_names() if isinstance(rule, BuiltIn) else []


def zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float64, device="cpu")


def empty_window(length: int) -> Tensor:
    """Allocate a window of norms. A step needs a few copies of it, so the room for those is tried too."""
    try:
        torch.empty(_COPIES_OF_A_WINDOW * length, dtype=torch.float64, device="cpu")
        return zeros(length)
    except (RuntimeError, MemoryError) as error:
        raise ValueError(
            f"A window of {length:,} norms needs about {8 * _COPIES_OF_A_WINDOW * length / 1e9:,.1f} GB in each step, "
            "which could not be allocated; pass a shorter window."
        ) from error
