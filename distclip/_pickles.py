"""A pickle names each class by its module and its name. This keeps those of earlier releases loadable."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

# For each module of a release, where its pickled classes are now.
_MOVED = {
    "_watchdog": {"Watchdog": "_check.watchdog.Watchdog"},
    "_base": {},
    "_base.arguments": {name: f"_layout.arguments.{name}" for name in ("Empty", "Spent", "Unordered")},
    "_inspect": {},
    "_inspect.history": {name: f"_history.history.{name}" for name in ("History", "MissingStep")},
    "_inspect.own_norm": {"OwnNorm": "_passes.own_norm.OwnNorm", "_Scout": "_passes.hooks._ForwardHook"},
    "_inspect.ring": {"Ring": "_history.ring.Ring"},
    "_inspect.tally": {"Tally": "_history.tally.Tally"},
    "_inspect.watchdog": {"Watchdog": "_check.watchdog.Watchdog"},
    "_phases": {},
    "_phases.protocol": {name: f"_engine.protocol.{name}" for name in ("Decision", "Stats")},
}


def register_old_modules() -> None:
    for old, classes in _MOVED.items():
        module = sys.modules[f"distclip.{old}"] = ModuleType(f"distclip.{old}")
        vars(module)["__path__"] = []  # Only a package may have the others below it.
        for name, home in classes.items():
            path, _, new_name = home.rpartition(".")
            setattr(module, name, getattr(importlib.import_module(f"distclip.{path}"), new_name))
