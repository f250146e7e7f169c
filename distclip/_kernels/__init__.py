"""Kernels on local tensors: one interface, a file for each back end, and `choice`, which picks among them.

A *power* is the sum of |x|^order, or the largest |x| for the inf norm.
"""

from distclip._kernels.batch import Batch, wide_norm_of_norms
from distclip._kernels.choice import back_end, check_switch, deferred_warnings, on_host, require_foreach, serving
from distclip._kernels.constants import segment_sums, vector
from distclip._kernels.devices import capturing, wide
from distclip._kernels.forms import Stretch
from distclip._kernels.memory import overlapping
from distclip._kernels.units import Units

__all__ = [
    "Batch",
    "Stretch",
    "Units",
    "back_end",
    "capturing",
    "check_switch",
    "deferred_warnings",
    "on_host",
    "overlapping",
    "require_foreach",
    "segment_sums",
    "serving",
    "vector",
    "wide",
    "wide_norm_of_norms",
]
