"""This folder sums, scales and clamps local tensors.

Callers use `Batch` for tensors as one, `Units` for a norm and a factor for each tensor or row, and `ExactBatch` for
torch's bits. Each asks `choice` for a `BackEnd` (see `interface`) for each device and dtype: `cpu`, `foreach` or
`triton`.

A *power* is the sum of |x|^order, or the largest |x| for the inf norm.
"""

from distclip._kernels.batch import Batch, wide_norm_of_norms
from distclip._kernels.choice import back_end, check_switch, kernels_in_use, on_host, reads_on_host, require_foreach
from distclip._kernels.devices import (
    capturing,
    current_stream,
    float64_device,
    is_on,
    refuse_capture,
    segment_sums,
    vector,
)
from distclip._kernels.exact import ExactBatch
from distclip._kernels.forms import Stretch
from distclip._kernels.host import HostCopy, HostQueue, has_values
from distclip._kernels.memory import overlapping
from distclip._kernels.units import Units

__all__ = [
    "Batch",
    "ExactBatch",
    "HostCopy",
    "HostQueue",
    "Stretch",
    "Units",
    "back_end",
    "capturing",
    "check_switch",
    "current_stream",
    "float64_device",
    "has_values",
    "is_on",
    "kernels_in_use",
    "on_host",
    "overlapping",
    "reads_on_host",
    "refuse_capture",
    "require_foreach",
    "segment_sums",
    "vector",
    "wide_norm_of_norms",
]
