"""This finds the line of a watched script that makes a clipping call."""

from __future__ import annotations

import inspect
import os
import sysconfig
import traceback

import torch

_LIBRARIES = (f"{os.path.dirname(torch.__file__)}{os.sep}", __file__.rpartition("_diagnose")[0])
_INSTALLED = (*{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}, "<")
_LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")


def call_site() -> str:
    """The script's line that has led here. If all is installed, the nearest line outside torch and distclip."""
    found = ""
    for frame, number in traceback.walk_stack(inspect.currentframe()):
        file = frame.f_code.co_filename
        if file.startswith(_LIBRARIES):
            continue
        line = f"{os.path.basename(file)}:{number}"
        if not file.startswith(_INSTALLED) and "/deepspeed/" not in file:
            return line
        if "/accelerate/" not in file:  # It only clips for its caller.
            found = found or line
    return found


def is_in_lightning() -> bool:
    """Whether Lightning's `Trainer` has led here."""
    return any(str(frame.f_globals.get("__name__")).startswith(_LIGHTNING) for frame, _ in traceback.walk_stack(None))
