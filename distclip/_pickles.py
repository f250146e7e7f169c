"""Pickles: the classes that today's name, and the layouts of 0.1.0 to 0.3.0.

Today's hold public classes, constructor arguments, `state_dict()` and plain tensors. Older ones hold private classes,
each under the module that it had then. Nothing outside this file knows of them.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch
from torch import nn

from distclip._clipper import Clipper
from distclip._engine.protocol import Decision, Stats
from distclip._history.history import History, MissingStep
from distclip._layout.sources import Unordered
from distclip._layout.topology import Split, Topology
from distclip._report import ClipReport
from distclip._rules import saved
from distclip._rules.groups import Groups
from distclip._rules.rule import Rule
from distclip._rules.state import COUNTERS, RuleState
from distclip._rules.zclip import ZClip

_State = dict[str, Any]
_FIELDS_OF_0_2 = ("step", "order", "norm", "clipped", "skipped", "scale", "threshold", "own")
_FIELDS_OF_0_3 = ("step", "norm", "order", "clipped", "skipped", "scale", "threshold", "own", "dropped", "scaled")


class _Old:
    """Any private class of an old pickle. It keeps the attributes, and the constructor's arguments."""

    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any) -> Any:
        old = super().__new__(cls)
        old.arguments = arguments
        return old


class _OldForwardHook:
    """Models were pickled with it. It removes itself."""

    def __call__(self, module: nn.Module, *_: object) -> None:
        for key in [key for key, hook in module._forward_hooks.items() if hook is self]:
            del module._forward_hooks[key]


_LISTS: dict[str, type] = {"Empty": list, "Spent": list, "Unordered": Unordered}
_PROTOCOL = {"Decision": Decision, "Stats": Stats}
# The names that old pickles look up, and that are no longer where they were.
_OLD_NAMES: dict[str, dict[str, type]] = {
    "_watchdog": {"Watchdog": _Old},
    "_base": {},
    "_base.arguments": _LISTS,
    "_phases": {},
    "_phases.protocol": _PROTOCOL,
    "_inspect": {},
    "_inspect.history": {"History": History, "MissingStep": MissingStep},
    "_inspect.own_norm": {"OwnNorm": _Old, "_Scout": _OldForwardHook},
    "_inspect.ring": {"Ring": _Old},
    "_inspect.tally": {"Tally": _Old},
    "_inspect.watchdog": {"Watchdog": _Old},
    "_check": {},
    "_check.watchdog": {"Watchdog": _Old},
    "_passes": {},
    "_passes.hooks": {"_ForwardHook": _OldForwardHook},
    "_passes.outliers": {"OutlierFilter": _Old},
    "_passes.own_norm": {"OwnNorm": _Old},
    "_layout.arguments": _LISTS,
    "_history.tally": {"Tally": _Old},
    "_history.record": {"StoredHistory": History},
    "integrations._common": {"ClipperWithin": Clipper, "LateClipper": Clipper},
}


def register(public: Iterable[object]) -> None:
    for definition in public:
        if isinstance(definition, type):
            definition.__module__ = "distclip"
    for name, classes in _OLD_NAMES.items():
        vars(_module(f"distclip.{name}")).update(classes)
    _upgrade(Clipper, _clipper, if_it_has="_sources")
    _upgrade(History, _history, if_it_has="_ring")
    _upgrade(History, _history_of_record, if_it_has="files")
    _upgrade(Topology, _topology, if_it_has="_splits")
    _upgrade(Split, _split, if_it_has="_axis")
    _upgrade(Groups, _groups, if_it_has="_partition")
    _upgrade(ZClip, lambda old: {"patience": 25} | old, if_it_has="alpha")
    _upgrade(ClipReport, lambda old: old | {"skipped": old.get("skipped", ~old["finite"])}, if_it_has="finite")


def _module(name: str) -> ModuleType:
    if importlib.util.find_spec(name) is not None:
        return importlib.import_module(name)
    module = sys.modules[name] = ModuleType(name)
    vars(module)["__path__"] = []  # Only a package may have others below it.
    return module


def _upgrade(kind: Any, convert: Callable[[_State], _State], if_it_has: str) -> None:
    set_state: Any = getattr(kind, "__setstate__", lambda self, state: self.__dict__.update(state))

    def set_any_state(self: Any, state: _State) -> None:
        set_state(self, convert(state) if if_it_has in state else state)

    kind.__setstate__ = set_any_state


def _clipper(old: _State) -> _State:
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


def _rule_state(rule: Rule, old: Any) -> RuleState | None:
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
    count = end if tensors["calls"][end, 0] < 0 else ring.length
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
    return dict.fromkeys(_FIELDS_OF_0_3, calls.new_zeros(len(calls))) | dict(zip(fields, calls.unbind(1), strict=True))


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
