"""Tensors that are hard on a kernel, and a count of what a call runs."""

import dataclasses
import functools
import importlib.util
import os
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from distclip._kernels.triton.launcher import Launcher

NARROW = [torch.float32, torch.bfloat16, torch.float16]
HAS_TRITON = importlib.util.find_spec("triton") is not None
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
interpreted = pytest.mark.skipif(
    not HAS_TRITON or os.environ.get("TRITON_INTERPRET") != "1", reason="needs Triton's interpreter"
)
GUARD = 777.0


@functools.cache
def hasten_interpreter():
    """Spare Triton's interpreter two jobs that take half of its time and change no result."""
    if os.environ.get("TRITON_INTERPRET") != "1" or not HAS_TRITON:
        return
    from triton.runtime import interpreter

    # It works out whether each integer operation overflows, and without its debug option drops the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    # It patches `triton.language` for each call of a helper, though the launch has done so for our whole module.
    call = interpreter.InterpretedFunction.__call__

    def call_unpatched(self, *args, **kwargs):
        ours = self.fn.__module__.startswith("distclip.")
        return self.rewrite()(*args, **kwargs) if ours else call(self, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call_unpatched


class Arena:
    """Tensors that are views of one buffer, with guard values between them."""

    def __init__(self, dtype, device, size=200_000):
        self.buffer = torch.full((size,), GUARD, dtype=dtype, device=device)
        self._used, self._end = torch.zeros(size, dtype=torch.bool, device=device), 0

    def take(self, *shape, shift=0, view=lambda tensor: tensor):
        """Random values, `shift` elements past an aligned address."""
        start, count = (self._end // 8 + 1) * 8 + shift, torch.Size(shape).numel()
        self._end = start + count
        view(self._used[start : self._end].view(shape)).fill_(True)
        tensor = view(self.buffer[start : self._end].view(shape))
        return tensor.copy_(torch.randn(tensor.shape, dtype=torch.promote_types(tensor.dtype, torch.float32)))

    def awkward(self):
        return [
            self.take(16384 + 4096 + 5),
            self.take(4096 + 3, shift=1),
            self.take(),
            self.take(0, 3),
            self.take(7, 9, shift=3, view=torch.t),
            self.take(2, 3, 4, 5, view=lambda tensor: tensor.permute(0, 3, 1, 2)),
            self.take(6, 10, view=lambda tensor: tensor[:, ::2]),
        ]

    def assert_guards_intact(self):
        assert (self.buffer[~self._used] == self.buffer.new_tensor(GUARD)).all()


def widened(tensor):
    return tensor.to("cpu", torch.promote_types(tensor.dtype, torch.float64), copy=True)


def assert_rounded(found, expected):
    """Within one rounding of the factor and one of the product."""
    limits = torch.finfo(found.dtype)
    torch.testing.assert_close(widened(found), expected, rtol=1.01 * limits.eps, atol=limits.tiny * limits.eps)


def assert_same_bits(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert torch.equal(ours.reshape(-1).clone().view(torch.uint8), theirs.reshape(-1).clone().view(torch.uint8))


class _Operations(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.counts[str(function)] += len(result) if isinstance(result, (list, tuple)) else 1
        return result


@contextmanager
def launches(run=True):
    """Count the launches of each Triton kernel. Not to `run` them saves the interpreter's time, and spoils results."""
    hasten_interpreter()
    counts, launch = Counter(), Launcher._run

    def counted(self, name, *arguments):
        counts[name] += 1
        if run:
            launch(self, name, *arguments)

    with mock.patch.object(Launcher, "_run", counted):
        yield counts


@contextmanager
def work(run=True):
    """Count launches and tensor operations. An operation that makes many tensors counts as many."""
    with launches(run) as counts, _Operations(counts):
        yield counts
