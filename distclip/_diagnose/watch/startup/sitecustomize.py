"""Python runs this first in each child of a watched script. The watching begins if the child imports torch."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec


class _AfterTorch:
    """An import hook. distclip imports torch, so a child that begins with distclip must finish that first."""

    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if self._is_searching or name not in ("torch", "distclip") or "distclip" in sys.modules:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is None or spec.loader is None:
            return spec
        loader = spec.loader
        execute = loader.exec_module

        def execute_and_watch(module: object) -> None:
            del vars(loader)["exec_module"]
            execute(module)  # type: ignore[arg-type]
            sys.meta_path.remove(self)
            if importlib.util.find_spec("distclip") is not None:  # The child may be another environment's Python.
                importlib.import_module("distclip._diagnose.watch.processes").watch_as_a_child()

        vars(loader)["exec_module"] = execute_and_watch
        return spec


def _run_the_users_own() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    if importlib.machinery.PathFinder.find_spec("sitecustomize") is not None:
        del sys.modules["sitecustomize"]
        importlib.import_module("sitecustomize")


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterTorch())
    _run_the_users_own()
