"""Named ranges for the torch profiler."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


def phase(name: str) -> AbstractContextManager[Any]:
    """Show as `distclip::<name>` in a trace. With no profiler running, no range is opened."""
    if torch.compiler.is_compiling() or not torch._C._autograd._profiler_enabled():
        return nullcontext()
    return torch.profiler.record_function(f"distclip::{name}")
