"""Gradient clipping for PyTorch that gives one process's result, however the model is split over processes."""

from distclip import _pickles
from distclip._audit import Audit, audit
from distclip._clipper import Clipper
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
from distclip._history.folder import read_records
from distclip._history.history import History
from distclip._history.spikes import Spike
from distclip._layout.topology import Split, Topology
from distclip._report import ClipReport
from distclip._rules import AGC, AdaGC, AutoClip, Chain, Groups, Norm, Rule, SkipSpikes, Value, ZClip, parse_rule

__version__ = "0.4.0"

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


_pickles.register(globals()[name] for name in __all__)
