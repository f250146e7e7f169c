"""Gradient clipping for PyTorch that gives one process's result, however the model is split over processes."""

import importlib
from typing import TYPE_CHECKING, Any

from distclip import _pickles
from distclip._engine.protocol import Decision, Stats
from distclip._functions import (
    clip_grad_agc_,
    clip_grad_norm_,
    clip_grad_value_,
    clip_grads_with_norm_,
    get_total_norm,
    named_grad_norms,
    total_grad_norm,
)
from distclip._gradient_clipper import GradientClipper
from distclip._layout.topology import Split, Topology

if TYPE_CHECKING:
    from distclip._audit import Audit, audit
    from distclip._clipper import Clipper
    from distclip._history.folder import read_records
    from distclip._history.history import History
    from distclip._history.spikes import Spike
    from distclip._report import ClipReport
    from distclip._rules import AGC, AdaGC, AutoClip, Chain, Groups, Norm, Rule, SkipSpikes, Value, ZClip, parse_rule

__version__ = "0.5.0"

__all__ = [
    "AGC",
    "AdaGC",
    "Audit",
    "AutoClip",
    "Chain",
    "ClipReport",
    "Clipper",
    "Decision",
    "GradientClipper",
    "Groups",
    "History",
    "Norm",
    "Rule",
    "SkipSpikes",
    "Spike",
    "Split",
    "Stats",
    "Topology",
    "Value",
    "ZClip",
    "audit",
    "clip_grad_agc_",
    "clip_grad_norm_",
    "clip_grad_value_",
    "clip_grads_with_norm_",
    "get_total_norm",
    "named_grad_norms",
    "parse_rule",
    "read_records",
    "total_grad_norm",
]

# The functions need none of these, so each is imported at its first use.
_ON_DEMAND = {
    "_audit": ("Audit", "audit"),
    "_clipper": ("Clipper",),
    "_history.folder": ("read_records",),
    "_history.history": ("History",),
    "_history.spikes": ("Spike",),
    "_report": ("ClipReport",),
    "_rules": (
        "AGC",
        "AdaGC",
        "AutoClip",
        "Chain",
        "Groups",
        "Norm",
        "Rule",
        "SkipSpikes",
        "Value",
        "ZClip",
        "parse_rule",
    ),
}

if not TYPE_CHECKING:  # A type checker would take any misspelt name for one of these.

    def __getattr__(name: str) -> Any:
        for module, names in _ON_DEMAND.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"distclip.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'distclip' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


_pickles.add_old_modules()
