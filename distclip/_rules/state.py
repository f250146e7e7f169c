"""`RuleState` holds a rule's state. It changes in place on the device, so that a CUDA graph's replay advances it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import TypeAlias

import torch
from torch import Tensor, nn

from distclip._engine.protocol import State, newest
from distclip._engine.scopes import Scopes
from distclip._kernels import capturing, is_on, refuse_capture
from distclip._layout.sources import Source
from distclip._layout.table import ParameterTable
from distclip._rules.rule import Rule, leaves
from distclip._torch.modes import lasting_tensors
from distclip._util.warnings import warn

COUNTERS = ("skipped", "skipped_in_a_row")
# For each key of the per-tensor state, these are the names of the parameters that have an entry.
Names: TypeAlias = dict[str, tuple[str, ...]]


@dataclass
class RuleState:
    """The state of a rule during a run.

    Attributes:
        counters: The counts of skipped steps.
        shared: The state that is the same on all ranks.
        by_tensor: Vectors, with an entry for each of their `names`.
        is_loaded: Whether it was loaded and not used since. A parameter that it lacks may then be a mistake.
        is_blank: Whether only its counters were loaded.
        owners: Each rule that the state was made for, by the prefix of its keys.
    """

    counters: State
    shared: State
    by_tensor: State = field(default_factory=dict)
    names: Names = field(default_factory=dict)
    is_loaded: bool = False
    is_blank: bool = False
    owners: dict[str, Rule] | None = None

    @classmethod
    def initial(cls, rule: Rule) -> RuleState:
        for _, leaf, _ in leaves(rule):
            _check_declarations(leaf)
        with lasting_tensors():
            counters = {name: torch.zeros((), dtype=torch.int64, device="cpu") for name in COUNTERS}
            shared = {key: _widened(value) for key, value in rule.initial_state().items()}
            by_tensor = {key: torch.zeros(0, dtype=torch.float64, device="cpu") for key in rule.initial_tensor_state()}
        return cls(counters, shared, by_tensor, owners=owners_in(rule))

    def follow_rule_(self, rule: Rule) -> None:
        """A `Chain` may have been given other rules. Each keeps its state, or takes that of a like one it replaces."""
        owners = owners_in(rule)
        if self.owners is None:
            self.owners = owners
        before = self.owners
        if len(owners) == len(before) and all(before.get(prefix) is leaf for prefix, leaf in owners.items()):
            return
        fresh = RuleState.initial(rule)
        prefixes = {id(leaf): prefix for prefix, leaf in before.items()}
        staying = {id(leaf) for leaf in owners.values()}
        for prefix, leaf in owners.items():
            old = prefix if before.get(prefix) is leaf else prefixes.get(id(leaf), prefix)
            owner = before.get(old)
            replaces_its_like = type(owner) is type(leaf) and id(owner) not in staying
            if owner is leaf or replaces_its_like:
                fresh._copy_(self, old, prefix, [*leaf.initial_state(), *leaf.initial_tensor_state()])
        self.shared = fresh.shared
        self.by_tensor = fresh.by_tensor
        self.names = fresh.names
        self.owners = owners

    def _copy_(self, other: RuleState, its_prefix: str, prefix: str, keys: list[str]) -> None:
        for bare_key in keys:
            key = prefix + bare_key
            its_key = its_prefix + bare_key
            for mine, theirs in [(self.shared, other.shared), (self.by_tensor, other.by_tensor)]:
                if its_key in theirs:
                    with lasting_tensors():
                        mine[key] = theirs[its_key].clone()
            if its_key in other.names:
                self.names[key] = other.names[its_key]

    def ready_(self, rule: Rule, table: ParameterTable, scopes: Scopes, device: torch.device) -> None:
        """Follow the parameters: to their device, and to their names."""
        if self.by_tensor:
            self.rename_(rule, tensor_names(rule, table, scopes))
        self.move_(device)
        self.is_loaded = False

    def move_(self, device: torch.device) -> None:
        for part in (self.counters, self.shared, self.by_tensor):
            for key, value in part.items():
                if not is_on(value, device):
                    refuse_capture()
                    part[key] = _moved(key, value, device)

    def rename_(self, rule: Rule, names: Names) -> None:
        """New parameters start afresh, with a warning if a loaded state lacks them."""
        if names == self.names:
            return
        refuse_capture()
        positions = {key: {name: position for position, name in enumerate(self.names.get(key, ()))} for key in names}
        missing = [*dict.fromkeys(name for key in names for name in names[key] if name not in positions[key])]
        lack = f"The saved state has nothing for {len(missing)} parameters, such as {missing[0]}" if missing else ""
        is_lacking = bool(missing) and self.is_loaded and not self.is_blank
        if is_lacking and not any(name in positions[key] for key in names for name in names[key]):
            raise ValueError(
                f"{lack}, and nothing for any other. Load one that was saved with this model; stages that saved apart "
                "are joined by torch.distributed.checkpoint."
            )
        with lasting_tensors():
            for key, first in rule.initial_tensor_state().items():
                old = self.by_tensor[key]
                # A new parameter takes the first value, which is appended behind the old ones.
                chosen = [positions[key].get(name, len(positions[key])) for name in names[key]]
                indices = torch.tensor(chosen, dtype=torch.int64, device=old.device)
                self.by_tensor[key] = torch.cat([old, old.new_full((1,), first)])[indices]
        self.names = names
        cure = "That is right if they were added or unfrozen since; otherwise load this model's own state."
        if is_lacking:
            warn(f"{lack}, so the rule starts afresh for them. {cure}")

    def values(self) -> State:
        return self.shared | self.by_tensor

    def update_(self, learned: State, finite: Tensor, skipped: Tensor, is_empty: Tensor | None = None) -> None:
        """A step that `is_empty` is skipped for want of gradients. That neither lengthens nor ends a row of skips."""
        for part in (self.shared, self.by_tensor):
            for key, old in part.items():
                new = learned[key]
                if new is old:
                    continue
                if new.shape != old.shape:  # A built-in rule's window was assigned.
                    with lasting_tensors():
                        old = newest(old, len(new)).clone()
                    part[key] = old
                if torch.compiler.is_compiling():  # The compiler drops a write to a 0-dim float64 on the CPU.
                    part[key] = torch.where(finite, new, old)
                else:
                    torch.where(finite, new, old, out=old)
        self.counters["skipped"].add_(skipped)
        in_a_row = self.counters["skipped_in_a_row"]
        in_a_row.add_(1 if is_empty is None else ~is_empty)
        in_a_row.mul_(skipped)  # A step that is taken resets the count.

    def take_over_(self, earlier: RuleState) -> None:
        """Keep this state in an earlier one's tensors, which a captured graph may point at."""
        pairs = [(self.counters, earlier.counters), (self.shared, earlier.shared)]
        if self.names == earlier.names:
            pairs.append((self.by_tensor, earlier.by_tensor))
        for mine, theirs in pairs:
            for key, value in mine.items():
                like = theirs.get(key)
                if like is not None and (like.shape, like.dtype) == (value.shape, value.dtype) and not like.is_meta:
                    mine[key] = like.copy_(value)


def owners_in(rule: Rule) -> dict[str, Rule]:
    return {prefix: leaf for prefix, leaf, _ in leaves(rule)}


def tensor_names(rule: Rule, table: ParameterTable, scopes: Scopes) -> Names:
    """Each rule keeps state for the tensors of its own scope, in the order in which it sees them."""
    known = table.names()
    each = [known.get(key) for key in table.row_keys]
    found: Names = {}
    for prefix, leaf, scope in leaves(rule):
        keys = leaf.initial_tensor_state()
        if not keys:
            continue
        why = f"{type(leaf).__name__} keeps state for each tensor under its name"
        rows = scopes.members(scope)
        in_scope = [each[row] for row in rows]
        names = tuple([name for name in in_scope if name is not None])
        if len(names) < len(rows):
            raise ValueError(f"{why}, and a bare tensor has none; pass modules in place of their parameters.")
        if len(set(names)) < len(names):
            raise ValueError(
                f"{why}, and several parameters are called {Counter(names).most_common(1)[0][0]}; "
                "put the modules in one nn.ModuleDict, under keys that no other stage uses."
            )
        found |= {prefix + key: names for key in keys}
    return found


def capture_device(sources: list[Source]) -> torch.device | None:
    """The CUDA device that the first parameter is on. State that is there early lets the first call be captured."""
    first = sources[0] if sources else None
    param = next(iter(first.parameters()), None) if isinstance(first, nn.Module) else first
    if param is None or not param.is_cuda or capturing():
        return None
    return param.device


def _check_declarations(rule: Rule) -> None:
    name = type(rule).__name__
    shared = rule.initial_state()
    by_tensor = rule.initial_tensor_state()
    for method, declared, kinds, wanted in (
        ("initial_state", shared, (Tensor, Real), "tensors"),
        ("initial_tensor_state", by_tensor, (Real,), "numbers, each the first value for every parameter"),
    ):
        if not isinstance(declared, Mapping) or not all(
            isinstance(key, str) and isinstance(value, kinds) for key, value in declared.items()
        ):
            raise TypeError(f"{name}.{method} returned {declared!r}; return a dict from strings to {wanted}.")
    both = shared.keys() & by_tensor.keys()
    if both:
        raise ValueError(f"{name} has {sorted(both)} in initial_state and in initial_tensor_state; rename one of them.")


def _moved(key: str, value: Tensor, device: torch.device) -> Tensor:
    try:
        with lasting_tensors():
            return value.to(device)
    except torch.OutOfMemoryError as error:
        raise ValueError(
            f"The rule's state {key!r} has {value.numel():,} numbers, which do not fit on {device}; "
            "pass a shorter window."
        ) from error


def _widened(value: Tensor | float) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.tensor(float(value), dtype=torch.float64, device="cpu")
    return value.detach().to("cpu", torch.float64 if value.is_floating_point() else value.dtype, copy=True)
