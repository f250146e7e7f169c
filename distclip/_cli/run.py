"""`distclip run` runs a script as Python would, and watches it."""

from __future__ import annotations

import builtins
import importlib.machinery
import importlib.util
import io
import os
import runpy
import shlex
import sys
import types
from pathlib import Path

from distclip._cli import DEFAULT_FOLDER
from distclip._diagnose.watch.journal import Settings
from distclip._diagnose.watch.processes import watch, watch_children
from distclip._history.writer import this_job, writer

_OUR_MAIN = sys.modules["__main__"]  # Its frames are still running when the script's module replaces it.


def run(folder: Path, by_rank: bool, target: str, is_module: bool, arguments: list[str]) -> None:
    """The script's exception, or its `SystemExit`, passes through and gives the status."""
    pid = os.getpid()
    writer().own_job = None
    launcher = this_job()
    settings = Settings(str(folder), by_rank, launch=launcher.job, script=target)
    watcher = watch(settings)
    watch_children(settings)
    command = _report_command(folder)  # The script may change its directory.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.argv = [target, *arguments]
    try:
        if is_module or os.path.isdir(target):
            _put_first_on_the_path(os.getcwd() if is_module else os.path.abspath(target))
            runpy._run_module_as_main(target if is_module else "__main__", is_module)  # type: ignore[attr-defined]
        else:
            _run_file(os.path.abspath(target), main)
    finally:
        watcher.finish(is_the_launcher=os.getpid() == pid)
        if os.getpid() == pid and launcher.rank == 0:
            print(f"To see the verdict on this run's clipping: {command}", file=sys.stderr)


def _report_command(folder: Path) -> str:
    shown = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    return "distclip report" if str(shown) == DEFAULT_FOLDER else f"distclip report {shlex.quote(str(shown))}"


def require_target(target: str, is_module: bool) -> None:
    """Nothing of the script is imported yet, so of a module only the package is looked for."""
    if not is_module and not os.path.exists(target):
        raise ValueError(f"There is no file {target}; name the training script, or a module after -m.")
    package = target.partition(".")[0]
    if is_module and not (
        package
        and (importlib.machinery.PathFinder.find_spec(package, [os.getcwd()]) or importlib.util.find_spec(package))
    ):
        raise ValueError(f"There is no module {target}; name one that Python can import from this folder.")


def _run_file(path: str, main: types.ModuleType) -> None:
    _put_first_on_the_path(os.path.dirname(os.path.realpath(path)))
    with io.open_code(path) as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    vars(main).update(__file__=path, __cached__=None, __loader__=importlib.machinery.SourceFileLoader("__main__", path))
    exec(code, vars(main))


def _put_first_on_the_path(folder: str) -> None:
    if not (getattr(sys.flags, "safe_path", False) or sys.flags.isolated):
        sys.path[0] = folder
