"""Read the pickles of 0.1.0 to 0.3.0, which hold private classes, each under the module that it had then.

Later ones hold public classes, constructor arguments, `state_dict()` and plain tensors. Nothing outside this file knows
the older layouts. It imports a class only when a pickle asks for it, so that any part of the package may use it.
"""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import nn

_Class = TypeVar("_Class", bound=type)
_State = dict[str, Any]
_FIELDS_OF_0_2 = ("step", "order", "norm", "clipped", "skipped", "scale", "threshold", "own")
_FIELDS_OF_0_3 = ("step", "norm", "order", "clipped", "skipped", "scale", "threshold", "own", "dropped", "scaled")


class _Old:
    """This stands for any private class of an old pickle. It keeps the attributes, and the constructor's arguments."""

    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any) -> Any:
        old = super().__new__(cls)
        old.arguments = arguments
        return old


class _OldForwardHook:
    """Old models were pickled with a forward hook of ours. This stands for it, and removes itself when it runs."""

    def __call__(self, module: nn.Module, *_: object) -> None:
        for key in [key for key, hook in module._forward_hooks.items() if hook is self]:
            del module._forward_hooks[key]


_LISTS = {"Empty": "builtins:list", "Spent": "builtins:list", "Unordered": "distclip._layout.sources:Unordered"}
_OLD = f"{__name__}:_Old"
_HOOK = f"{__name__}:_OldForwardHook"
# These modules are gone. Each has the names that old pickles look up in it, and what now stands for those.
_GONE: dict[str, dict[str, str]] = {
    "_watchdog": {"Watchdog": _OLD},
    "_base": {},
    "_base.arguments": _LISTS,
    "_phases": {},
    "_phases.protocol": {"Decision": "distclip:Decision", "Stats": "distclip:Stats"},
    "_inspect": {},
    "_inspect.history": {"History": "distclip:History", "MissingStep": "distclip._history.history:MissingStep"},
    "_inspect.own_norm": {"OwnNorm": _OLD, "_Scout": _HOOK},
    "_inspect.ring": {"Ring": _OLD},
    "_inspect.tally": {"Tally": _OLD},
    "_inspect.watchdog": {"Watchdog": _OLD},
    "_check": {},
    "_check.watchdog": {"Watchdog": _OLD},
    "_passes": {},
    "_passes.hooks": {"_ForwardHook": _HOOK},
    "_passes.outliers": {"OutlierFilter": _OLD},
    "_passes.own_norm": {"OwnNorm": _OLD},
    "_layout.arguments": _LISTS,
    "_layout.groups": {"Axis": "distclip._layout.sharding:Axis"},
    "_rules.spikes": {"SkipSpikes": "distclip:SkipSpikes"},
    "_history.tally": {"Tally": _OLD},
}
# These modules are still there, but have lost such names.
_CHANGED = {
    "_history.record": {"StoredHistory": "distclip:History"},
    "_history.shards": {"Tensors": _OLD},
    "integrations._common": {"ClipperWithin": "distclip:Clipper", "LateClipper": "distclip:Clipper"},
}


def old_names_of(module: str) -> Callable[[str], Any]:
    """Return a `__getattr__` for the module of this name."""
    names = (_GONE | _CHANGED)[module.removeprefix("distclip.")]

    def look_up(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return pkgutil.resolve_name(names[name])

    return look_up


def add_old_modules() -> None:
    """Enter a stand-in for each module that is gone, so that pickle can import it."""
    for name in [f"distclip.{name}" for name in _GONE]:
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(__path__=[], __getattr__=old_names_of(name))


def reads_old_pickles(kind: _Class) -> _Class:
    """Decorate a public class whose layout has changed."""
    set_state: Any = getattr(kind, "__setstate__", lambda self, state: self.__dict__.update(state))

    def set_any_state(self: Any, state: _State) -> None:
        for telling_key, convert in _UPGRADES[kind.__name__].items():
            if telling_key in state:
                state = convert(state)
        set_state(self, state)

    kind.__setstate__ = set_any_state  # type: ignore[attr-defined]
    return kind


def _clipper(old: _State) -> _State:
    from distclip._layout.sources import Unordered
    from distclip._rules import saved

    rule = old.pop("_rule")
    sources = old.pop("_sources")
    state = _rule_state(rule, old.pop("_state"))
    outliers = old.pop("_outliers", None)
    sums = getattr(old.pop("_tally", None), "_tensors", [])[:2]
    del old["_watchdog"]
    old.pop("_own_norm", None)
    return {
        "parameters": set(sources) if isinstance(sources, Unordered) else sources,
        "within": old.pop("_models", []),
        "rule": rule,
        "topology": old.pop("_topology"),
        "on_nonfinite": old.pop("_on_nonfinite"),
        "drop_outliers": False if outliers is None else outliers.arguments[0],
        "history": old.pop("_history", None),
        "state_dict": None if state is None else saved.save(rule, state),
        "is_resuming": state is not None and state.is_loaded,
        "metrics": torch.cat(sums) if sums else None,
        "attributes": old,
    }


def _rule_state(rule: Any, old: Any) -> Any:
    from distclip._rules.state import COUNTERS, RuleState

    if old is None:
        return None
    if isinstance(old, dict):  # 0.1.0 kept one flat dict, which lacks what the rule has gained since.
        shared = {key: old.get(key, first) for key, first in RuleState.initial(rule).shared.items()}
        return RuleState({key: old[key] for key in COUNTERS}, shared, is_loaded=True)
    names = old.names
    if isinstance(names, tuple):  # 0.2.0 kept every vector for all parameters.
        names = dict.fromkeys(old.by_tensor, names) if names else {}
    state = RuleState(old.counters, old.shared, old.by_tensor, names, old.is_loaded, owners=vars(old).get("owners"))
    state.follow_rule_(rule)
    return state


def _history(old: _State) -> _State:
    ring = old["_ring"]
    tensors = ring._tensors
    end = int(tensors["row"])
    has_wrapped = tensors["calls"][end, 0] >= 0  # An unused row has a negative step.
    count = ring.length if has_wrapped else end
    rows = torch.arange(end - count, end, device=tensors["row"].device) % ring.length
    recorder = old.get("_recorder")
    return {
        "rule": old["_rule"],
        "by_rank": old["_keeps_own_norm"],
        "record": None if recorder is None else recorder.folder,
        "calls": _by_field(tensors["calls"][rows].cpu()),
        "names": ring._names,
        "norms": tensors["norms"][rows].cpu(),
        "factors": tensors["factors"][rows].cpu() if "factors" in tensors else None,
        "forgotten": max(ring._count - count, 0),
        "length": ring.length,
        "next_step": int(tensors["step"]),
    }


def _history_of_record(old: _State) -> _State:
    calls, names, _, norms, *_ = old["snapshot"]
    first = old["files"][0]
    ranks = []
    for file, indices in zip(old["files"], old["places"], strict=True):
        own, dropped = file._fixed[:, 9:11].double().unbind(1)
        ranks.append({"rank": file.rank, "peers": file.signature, "indices": indices, "own": own, "dropped": dropped})
    return {
        "rule": old["_rule"],
        "by_rank": old["_keeps_own_norm"],
        "record": None,
        "calls": _by_field(calls),
        "names": names,
        "norms": norms,
        "factors": None,
        "forgotten": 0,
        "recording": {
            "ranks": ranks,
            "missing": old["missing"],
            "world": first.world,
            "is_of_run": first.kind == "run",
        },
    }


def _by_field(calls: torch.Tensor) -> _State:
    fields = _FIELDS_OF_0_2 if calls.shape[1] == len(_FIELDS_OF_0_2) else _FIELDS_OF_0_3
    defaults = dict.fromkeys(_FIELDS_OF_0_3, calls.new_zeros(len(calls)))
    return defaults | dict(zip(fields, calls.unbind(1), strict=True))


def _topology(old: _State) -> _State:
    pipeline = None if old["_pipeline"] is None else old["_pipeline"].as_dict()
    return {"pipeline": pipeline, "splits": old["_splits"], "duplicates": old["_duplicates"]}


def _split(old: _State) -> _State:
    return {"parameters": old["_sources"], "group": old["_axis"].as_dict(), "dim": old["_dim"]}


def _groups(old: _State) -> _State:
    rules = old.pop("_rules")
    partition = old.pop("_partition")
    groups = {name: (partition[name], rule) for name, rule in rules.items() if name in partition}
    return old | {"groups": groups, "rest": None if "rest" in groups else rules.get("rest")}


# For each class, this has a key that only an old layout has, and the conversion of that layout.
_UPGRADES: dict[str, dict[str, Callable[[_State], _State]]] = {
    "Clipper": {"_sources": _clipper},
    "History": {"_ring": _history, "files": _history_of_record},
    "Topology": {"_splits": _topology},
    "Split": {"_axis": _split},
    "Groups": {"_partition": _groups},
    "ZClip": {"alpha": lambda old: {"patience": 25} | old},
    "ClipReport": {"finite": lambda old: old | {"skipped": old.get("skipped", ~old["finite"])}},
}
