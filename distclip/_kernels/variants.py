"""This file checks every variant of every kernel against float64, for any back end.

`distclip selftest` runs them all, and Triton's first use runs the `trial`.

Triton compiles a kernel anew for each dtype, norm order, dtype of the factors and optional argument, so each of these
is a variant. The factors and the bound are exact in every dtype, so a write has only one right result.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from distclip._kernels.devices import CPU
from distclip._kernels.forms import Form, Stretch
from distclip._kernels.interface import BackEnd, UnitKernels
from distclip._kernels.triton.launcher import DTYPES, ORDERS
from distclip._kernels.triton.tiling import BLOCK, CHUNK, MEDIUM, NARROW, WIDE
from distclip._torch.operations import without_autocast

_GUARD = 768.0  # the value around the tensors, which would spoil any sum
_BAND = 64  # the least length of a band of it
_BOUND = 0.75
_TOLERANCE = 1e-5
# Rows of several chunks, a full and a partial tile of each height, an odd length, and a shard that starts in a row.
_MATRICES = [(2, CHUNK + 8), (WIDE + 1, BLOCK // WIDE + 8), (MEDIUM + 1, 72), (NARROW + 1, 8), (3, 5)]
_SHARD = Stretch(offset=8, length=48, start=24, width=16, rows=6)
_TRIAL = ("norm of order 2", "norm of each row", "scale by a float64 factor", "scale each row", "clamp")


class WrongResultError(Exception):
    """A kernel ran, and gave something other than it should."""


class GuardedTensors:
    """Random tensors in one buffer, between bands of a known value. Each shape lies at an aligned and an odd offset.

    `values` is the buffer in float64 on the host, and `units` the unit of each of its elements, or -1.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device, rows: bool = False) -> None:
        shapes = 2 * [*_MATRICES, (_SHARD.offset + _SHARD.length + 8,)]
        spans = []
        end = 0
        for index, shape in enumerate(shapes):
            start = (end // _BAND + 2) * _BAND + (index >= len(shapes) // 2)
            end = start + math.prod(shape)
            spans.append(slice(start, end))
        self.values = torch.full((end + CHUNK,), _GUARD, dtype=torch.float64, device=CPU)
        self.units = torch.full_like(self.values, -1, dtype=torch.int64)
        self.forms: list[Form] = []
        self.firsts: list[int] = []
        self.count = 0
        generator = torch.Generator().manual_seed(0)
        for shape, span in zip(shapes, spans, strict=True):
            self.values[span] = torch.randn(math.prod(shape), generator=generator, device=CPU).to(dtype)
            by_row: Form = shape[0] if len(shape) == 2 else _SHARD
            self._number_units(span, by_row if rows else 1)
        self.buffer = self.values.to(dtype).to(device)
        # Detached, they are not known as views of one buffer, just as autograd's gradients are not.
        self.tensors = [self.buffer[span].view(shape).detach() for shape, span in zip(shapes, spans, strict=True)]
        self._spans = spans

    def _number_units(self, span: slice, form: Form) -> None:
        size = span.stop - span.start
        offset, length, start, width, rows = form if isinstance(form, Stretch) else (0, size, 0, size // form, form)
        self.units[span][offset : offset + length] = self.count + (start + torch.arange(length, device=CPU)) // width
        self.forms.append(form)
        self.firsts.append(self.count)
        self.count += rows

    def plant(self, value: float, tensor: int, element: int) -> None:
        for vector in (self.values, self.buffer):
            vector[self._spans[tensor]][element] = value

    def sums_of_powers(self, order: float) -> Tensor:
        """The right power of each unit."""
        sizes = self.values[self.units >= 0].abs()
        units = self.units[self.units >= 0]
        powers = sizes.new_zeros(self.count)
        if order == math.inf:
            return powers.scatter_reduce_(0, units, sizes, "amax")
        return powers.index_add_(0, units, sizes.pow(order))

    def expect(self, written: Tensor | None = None) -> None:
        """Raise unless the units hold `written`, rounded to their dtype, and all else is as it was."""
        if written is not None:
            self.values = written.to(self.buffer.dtype).double().where(self.units >= 0, self.values)
        wrong = ~torch.isclose(self.buffer.cpu().double(), self.values, rtol=0, atol=0, equal_nan=True)
        outside = int(wrong[self.units < 0].sum())
        if outside:
            raise WrongResultError(f"it changed {outside} of the elements outside its tensors")
        if wrong.any():
            raise WrongResultError(f"{int(wrong.sum())} of its tensors' elements are wrong")


def checks(kind: type[BackEnd], dtype: torch.dtype, device: torch.device) -> dict[str, Callable[[], None]]:
    """For each variant's name, a call that raises if it is wrong."""
    found: dict[str, Callable[[_Subject], None]] = {}
    for order in ORDERS:
        found[f"norm of order {order:g}"] = partial(_total, order=order)
        found[f"norm of order {order:g} of each tensor"] = partial(_each, order=order)
    found["norm and excess"] = _excess
    for factors in (torch.float64, *DTYPES):
        found[f"scale by a {dtype_name(factors)} factor"] = partial(_scale, dtype=factors)
        found[f"scale each tensor by a {dtype_name(factors)} factor"] = partial(_scale_each, dtype=factors)
    found["clamp"] = partial(_clamp, conditions=[None])
    found["clamp under a condition"] = partial(_clamp, conditions=[False, True])
    by_row = {
        "norm of each row": partial(_each, order=2.0),
        "scale each row": partial(_scale_each, dtype=torch.float64),
    }

    def run(check: Callable[[_Subject], None], rows: bool) -> None:
        check(_Subject(kind, dtype, device, rows))

    return {name: partial(run, check, name in by_row) for name, check in (found | by_row).items()}


def trial(kind: type[BackEnd], dtype: torch.dtype, device: torch.device) -> None:
    """Run each kernel once: Triton needs a C compiler and a cache folder, and may not know the device."""
    every_check = checks(kind, dtype, device)
    with without_autocast():
        for name in _TRIAL:
            every_check[name]()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class _Subject(GuardedTensors):
    """The tensors with the back end that is being checked."""

    def __init__(self, kind: type[BackEnd], dtype: torch.dtype, device: torch.device, rows: bool) -> None:
        super().__init__(dtype, device, rows)
        self.back_end = kind(self.tensors, None, True)
        self.device = device

    def unit_kernels(self) -> list[UnitKernels]:
        return self.back_end.by_units(self.forms, self.firsts)


def _require_close(found: Tensor, expected: Tensor) -> None:
    found = found.cpu()
    wrong = ~torch.isclose(found, expected, rtol=_TOLERANCE, atol=0, equal_nan=True)
    if wrong.any():
        raise WrongResultError(f"it gave {found[wrong][0].item()} where float64 gives {expected[wrong][0].item()}")


def _total(subject: _Subject, order: float) -> None:
    for last in (-9.0, math.nan):
        subject.plant(last, 0, -1)
        each = subject.sums_of_powers(order)
        _require_close(subject.back_end.sum_of_powers(order), (each.max() if order == math.inf else each.sum()).view(1))
    subject.expect()


def _each(subject: _Subject, order: float) -> None:
    subject.plant(math.nan, 0, 1)
    powers = torch.zeros(subject.count, dtype=torch.float64, device=subject.device)
    for kernels in subject.unit_kernels():
        kernels.read_into(powers, order)
    _require_close(powers, subject.sums_of_powers(order))
    subject.expect()


def _excess(subject: _Subject) -> None:
    # The first element is read in an aligned block, and the last in the remainder.
    for first, last, expected in [(8.0, -8.0, False), (-9.0, 0.0, True), (0.0, 9.0, True)]:
        subject.plant(first, 0, 0)
        subject.plant(last, 0, -1)
        square, excess = subject.back_end.square_and_excess(8.0)
        _require_close(square, subject.sums_of_powers(2.0).sum().view(1))
        if bool(excess) != expected:
            raise WrongResultError(f"it {'missed an' if expected else 'reported a false'} element beyond the bound")
    subject.expect()


def _scale(subject: _Subject, dtype: torch.dtype) -> None:
    for factor in (1.0, 19 / 64):
        subject.back_end.scale_(torch.tensor(factor, dtype=dtype, device=subject.device))
        subject.expect(subject.values * factor)


def _scale_each(subject: _Subject, dtype: torch.dtype) -> None:
    factors = (torch.arange(subject.count, dtype=torch.float64, device=CPU) * 11 % 53 + 33).div(64).clamp(max=1)
    for kernels in subject.unit_kernels():
        kernels.scale_(factors.to(dtype).to(subject.device))
    subject.expect(subject.values * factors[subject.units])


def _clamp(subject: _Subject, conditions: list[bool | None]) -> None:
    for element, value in [(0, math.nan), (1, math.inf), (-2, -math.inf), (-1, math.nan)]:
        subject.plant(value, 0, element)
    for condition in conditions:
        subject.back_end.clamp_(_BOUND, None if condition is None else torch.tensor(condition, device=subject.device))
        subject.expect(None if condition is False else subject.values.clamp(-_BOUND, _BOUND))
