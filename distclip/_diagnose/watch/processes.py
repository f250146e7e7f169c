"""Watch a script's process, and every process that it launches or forks."""

from __future__ import annotations

import atexit
import functools
import json
import os
import threading
from pathlib import Path

import torch.distributed as dist

from distclip._diagnose.watch import wrappers
from distclip._diagnose.watch.journal import Settings
from distclip._diagnose.watch.watcher import Watcher
from distclip._history.writer import writer

_VARIABLE = "DISTCLIP_RUN"  # It passes the settings to children.
_STARTUP = str(Path(__file__).with_name("startup"))


def watch(settings: Settings) -> Watcher:
    watcher = _the_watcher()
    watcher.restart(settings)
    return watcher


def watch_children(settings: Settings) -> None:
    os.environ[_VARIABLE] = json.dumps(settings)
    folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if _STARTUP not in folders:
        os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *filter(None, folders)])


def watch_as_a_child() -> None:
    text = os.environ.get(_VARIABLE)
    if text:
        settings = Settings(*json.loads(text))
        writer().own_job = settings.launch
        watch(settings)


@functools.cache
def _the_watcher() -> Watcher:
    watcher = Watcher()

    def after_fork() -> None:
        watcher.restart(watcher.settings)
        watcher.is_stopped = dist.is_initialized()  # It is a rank's worker, and must not use that rank's store.
        writer().own_job = watcher.settings.launch

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=after_fork)
    atexit.register(watcher.finish)
    # A process that `multiprocessing` has forked runs these handlers, and not those of `atexit`.
    getattr(threading, "_register_atexit", atexit.register)(watcher.finish)
    wrappers.install(watcher)
    return watcher
