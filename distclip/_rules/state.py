"""A rule's state during a run. It changes in place on the device, so that a CUDA graph's replay advances it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real

import torch
from torch import Tensor, nn

from distclip._engine.survey import Survey
from distclip._kernels import capturing
from distclip._layout.arguments import Source
from distclip._rules.norm import newest
from distclip._rules.rule import Rule, State, leaves
from distclip._torch.modes import lasting_tensors

COUNTERS = ("skipped", "skipped_in_a_row")


@dataclass
class RuleState:
    counters: State
    shared: State  # the same on all ranks
    by_tensor: State = field(default_factory=dict)  # vectors, with an entry for each of `names`
    names: tuple[str, ...] = ()
    is_loaded: bool = False  # Until its first use, a parameter that it lacks is a mistake and not a newcomer.

    @classmethod
    def initial(cls, rule: Rule) -> RuleState:
        for _, leaf in leaves(rule):
            _check_declarations(leaf)
        with lasting_tensors():
            counters = {name: torch.zeros((), dtype=torch.int64, device="cpu") for name in COUNTERS}
            shared = {key: _widened(value) for key, value in rule.initial_state().items()}
            by_tensor = {key: torch.zeros(0, dtype=torch.float64, device="cpu") for key in rule.initial_tensor_state()}
        return cls(counters, shared, by_tensor)

    def ready_(self, rule: Rule, survey: Survey) -> None:
        """Follow the parameters: to their device, and to their names."""
        if self.by_tensor:
            self.rename_(rule, tensor_names(rule, survey))
        self.move_(survey.device)
        self.is_loaded = False

    def move_(self, device: torch.device) -> None:
        for part in (self.counters, self.shared, self.by_tensor):
            for key, value in part.items():
                if not is_on(value, device):
                    refuse_capture()
                    with lasting_tensors():
                        part[key] = value.to(device)

    def rename_(self, rule: Rule, names: tuple[str, ...]) -> None:
        if names == self.names:
            return
        refuse_capture()
        places = {name: place for place, name in enumerate(self.names)}
        if self.is_loaded and (missing := [name for name in names if name not in places]):
            raise ValueError(
                f"The saved state has nothing for {len(missing)} parameters, such as {missing[0]}. Load one that was "
                "saved with this model; stages that saved apart are joined by torch.distributed.checkpoint."
            )
        with lasting_tensors():
            for key, first in rule.initial_tensor_state().items():
                old = self.by_tensor[key]
                chosen = torch.tensor(
                    [places.get(name, len(places)) for name in names], dtype=torch.int64, device=old.device
                )
                self.by_tensor[key] = torch.cat([old, old.new_full((1,), first)])[chosen]
        self.names = names

    def values(self) -> State:
        return self.shared | self.by_tensor

    def update_(self, learned: State, finite: Tensor, skipped: Tensor) -> None:
        for part in (self.shared, self.by_tensor):
            for key, old in part.items():
                if (new := learned[key]) is old:
                    continue
                if new.shape != old.shape:  # A built-in rule's window was assigned.
                    with lasting_tensors():
                        part[key] = old = newest(old, len(new)).clone()
                if torch.compiler.is_compiling():  # The compiler drops a write to a 0-dim float64 on the CPU.
                    part[key] = torch.where(finite, new, old)
                else:
                    torch.where(finite, new, old, out=old)
        self.counters["skipped"].add_(skipped)
        self.counters["skipped_in_a_row"].add_(1).mul_(skipped)

    def take_over_(self, earlier: RuleState) -> None:
        """Keep this state in an earlier one's tensors, which a captured graph may point at."""
        pairs = [(self.counters, earlier.counters), (self.shared, earlier.shared)]
        pairs += [(self.by_tensor, earlier.by_tensor)] if self.names == earlier.names else []
        for mine, theirs in pairs:
            for key, value in mine.items():
                if key in theirs and theirs[key].shape == value.shape and not theirs[key].is_meta:
                    mine[key] = theirs[key].copy_(value)


def tensor_names(rule: Rule, survey: Survey) -> tuple[str, ...]:
    """The names that state for each tensor is kept under, in the order in which a rule sees the tensors."""
    each, owner = survey.entries.names(), next(leaf for _, leaf in leaves(rule) if leaf.initial_tensor_state())
    why = f"{type(owner).__name__} keeps state for each tensor under its name"
    ordered = [each[entry] for entry in survey.members(None)]
    names = tuple([name for name in ordered if name is not None])
    if len(names) < len(each):
        raise ValueError(f"{why}, and a bare tensor has none; pass modules in place of their parameters.")
    if len(set(names)) < len(names):
        raise ValueError(
            f"{why}, and several parameters are called {Counter(names).most_common(1)[0][0]}; "
            "put the modules in one nn.ModuleDict, under keys that no other stage uses."
        )
    return names


def capture_device(sources: list[Source]) -> torch.device | None:
    """The CUDA device that the first parameter is on. State that is there early lets the first call be captured."""
    first = sources[0] if sources else None
    param = next(first.parameters(), None) if isinstance(first, nn.Module) else first
    return param.device if param is not None and param.is_cuda and not capturing() else None


def _check_declarations(rule: Rule) -> None:
    name, shared, by_tensor = type(rule).__name__, rule.initial_state(), rule.initial_tensor_state()
    for method, declared, kinds, wanted in (
        ("initial_state", shared, (Tensor, Real), "tensors"),
        ("initial_tensor_state", by_tensor, (Real,), "numbers, each the first value for every parameter"),
    ):
        if not isinstance(declared, Mapping) or not all(
            isinstance(key, str) and isinstance(value, kinds) for key, value in declared.items()
        ):
            raise TypeError(f"{name}.{method} returned {declared!r}; return a dict from strings to {wanted}.")
    if both := shared.keys() & by_tensor.keys():
        raise ValueError(f"{name} has {sorted(both)} in initial_state and in initial_tensor_state; rename one of them.")


def _widened(value: Tensor | float) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.tensor(float(value), dtype=torch.float64, device="cpu")
    return value.detach().to("cpu", torch.float64 if value.is_floating_point() else value.dtype, copy=True)


def is_on(tensor: Tensor, device: torch.device) -> bool:
    return tensor.device.type == device.type and device.index in (None, tensor.device.index)


def refuse_capture() -> None:
    if capturing():
        raise RuntimeError(
            "The Clipper's state is not on the device yet, and a graph that made it would reset it in every replay; "
            "call clip() once before the capture."
        )
