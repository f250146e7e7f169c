"""`drop_outliers`: judge each backward pass by itself, as its gradients arrive and before any wrapper reduces them.

    R = the L2 norm of the gradients that the pass has made so far, this one included, without the loss scale
    if R > ratio · U or R is not finite:  this gradient, and every later one of the pass, becomes zero
    after the pass, with N its whole norm before dropping:  U ← 0.95 · U + 0.05 · min(N, ratio · U)

R and U, the usual norm, are this rank's own, for each module. They stay on the device, and no message is sent.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from distclip._kernels import on_host, wide
from distclip._layout import dtensor
from distclip._layout.parameters import LocalParameters
from distclip._layout.tensor_parallel import tensor_parallel_axis
from distclip._layout.topology import Topology
from distclip._passes.drop_log import DropLog
from distclip._passes.snapshots import GradientId
from distclip._torch import amp, hooks
from distclip._torch.kernels import without_autocast
from distclip._torch.modes import lasting_tensors
from distclip._util.arguments import number
from distclip._util.warnings import warn

DEFAULT_RATIO = 3.0
WARMUP_PASSES = 20
_WEIGHT = 0.05  # of a pass in the usual norm
_LARGEST = torch.finfo(torch.float64).max


def checked_ratio(drop_outliers: object) -> float | None:
    if drop_outliers is None or isinstance(drop_outliers, bool):
        return DEFAULT_RATIO if drop_outliers else None
    ratio = number("drop_outliers, if it is not True or False,", drop_outliers)
    if not ratio > 1:
        raise ValueError(
            f"drop_outliers={drop_outliers!r} would drop ordinary passes; pass True, False or a ratio above 1."
        )
    return ratio


def refuse_tensor_parallelism(table: LocalParameters, topology: Topology | None) -> None:
    if (axis := tensor_parallel_axis(table, topology)) is not None:
        raise ValueError(
            f"drop_outliers cannot be used with tensor parallelism, which ranks {sorted(axis.members)} seem to use: "
            "each would judge a pass by its own slices, and their copies of the other weights would drift apart. "
            "Leave drop_outliers off, and skip whole steps with SkipSpikes."
        )


class _UsualNorm:
    """One module's U. Its tensors change in place, so that a CUDA graph's replay advances them."""

    def __init__(self, device: torch.device) -> None:
        self.norm, self.passes = (torch.zeros((), dtype=torch.float64, device=device) for _ in range(2))

    def limit(self, ratio: float, scale: Tensor | None) -> Tensor:
        limit = ratio * self.norm if scale is None else ratio * self.norm * scale
        # An infinite ratio must still leave a limit that a norm which is not finite exceeds.
        return limit.clamp_(max=_LARGEST).masked_fill_(self.passes < WARMUP_PASSES, math.inf)

    def learn_(self, norm: Tensor, ratio: float) -> None:
        counts = (norm > 0) & (norm < math.inf)
        moved = self.norm.lerp(torch.minimum(norm, ratio * self.norm), _WEIGHT)
        self.norm.copy_(torch.where(counts, torch.where(self.passes > 0, moved, norm), self.norm))
        self.passes.add_(counts)


class _RunningNorm:
    """One module's R in one pass. It and the limit include the loss scale."""

    def __init__(self, usual: _UsualNorm, ratio: float, scaler: GradScaler | None, keeps_nonfinite: bool) -> None:
        self.usual, self.device = usual, usual.norm.device
        self.scale = None if scaler is None else amp.loss_scale(scaler).to(self.device)
        self.limit, self.norm = usual.limit(ratio, self.scale), torch.zeros_like(usual.norm)
        self._nonfinite = 0.0 if keeps_nonfinite else math.inf  # what such a norm counts as

    def add_(self, norm: Tensor) -> None:
        """R only grows, and never becomes finite again, so one comparison also finds every later gradient."""
        self.norm = torch.hypot(self.norm, norm.to(self.device))
        self.is_dropped = self.norm.nan_to_num(self._nonfinite, self._nonfinite) > self.limit


class _Pass:
    def __init__(self) -> None:
        self.by_module: dict[int, _RunningNorm] = {}


class OutlierFilter:
    """The decisions for one `Clipper`. `OwnNorm` gives it each gradient with its norm, and a key for its module.

    Args:
        keeps_nonfinite: Let a pass through once it is not finite, as it does by itself under a scaler.
    """

    def __init__(self, ratio: float, keeps_nonfinite: bool) -> None:
        self.ratio, self._keeps_nonfinite = ratio, keeps_nonfinite
        self._usual: dict[int, _UsualNorm] = {}
        self._scaler: GradScaler | None = None
        # Only autograd's callback holds the running pass, so one that an exception has ended is forgotten.
        self._pass: weakref.ref[_Pass] | None = None
        self._counts: dict[torch.device, Tensor] = {}  # of dropped passes: since the last call, and the last metrics
        self._zeros: dict[tuple[torch.device, torch.dtype], Tensor] = {}
        self._log = DropLog()
        self._judged: set[int] = set()  # the modules that a pass has reached since the last call
        self._bypassed: set[int] = set()  # and those that `autograd.grad` has
        self._last_gradients: dict[int, GradientId] | None = None  # one of each module's, at the last call

    # In a backward pass

    def judge(self, module: int, grad: Tensor, norm: Tensor, accumulates: bool) -> Tensor | None:
        """The gradient to use in place of `grad`, or `None` to keep it."""
        if not (accumulates and hooks.is_in_backward()):
            self._bypassed.add(module)
            return None
        with torch.no_grad():
            running = self._running_norm(module, wide(norm.device))
            running.add_(norm)
        if on_host(running.is_dropped) and not running.is_dropped:
            return None
        return self._zeroed(grad, running.is_dropped.to(grad.device))

    def _running_norm(self, module: int, device: torch.device) -> _RunningNorm:
        current = None if self._pass is None else self._pass()
        if current is None:
            current = _Pass()
            self._pass = weakref.ref(current)
            hooks.after_backward(functools.partial(self._end, current))
        if module not in current.by_module:
            if module not in self._usual:
                self._usual[module] = _UsualNorm(device)
            keeps_nonfinite = self._keeps_nonfinite or self._scaler is not None
            current.by_module[module] = _RunningNorm(self._usual[module], self.ratio, self._scaler, keeps_nonfinite)
        return current.by_module[module]

    def _zeroed(self, grad: Tensor, condition: Tensor) -> Tensor:
        """A new tensor, since autograd may hand `grad` to others too. A product with zero would keep NaN."""
        if grad.layout != torch.strided or type(grad) is not Tensor:  # These take no plain tensor as an operand.
            grad = grad.clone()
            hooks.stored_values(dtensor.local(grad)).masked_fill_(condition, 0)
            return grad
        key = grad.device, grad.dtype
        if key not in self._zeros:
            self._zeros[key] = torch.zeros((), dtype=grad.dtype, device=grad.device)
        return torch.where(condition, self._zeros[key], grad)

    def _end(self, ended: _Pass) -> None:
        self._pass = None
        self._judged.update(ended.by_module)
        with lasting_tensors(), without_autocast():
            rows = {}
            for module, running in ended.by_module.items():
                sizes = torch.stack([running.norm, running.limit])
                sizes = sizes if running.scale is None else sizes / running.scale
                running.usual.learn_(sizes[0], self.ratio)
                rows[module] = running.is_dropped, sizes
            flags = [flag for flag, _ in rows.values()]
            is_dropped = functools.reduce(lambda some, flag: some | flag.to(some.device), flags)
            if is_dropped.device not in self._counts:
                self._counts[is_dropped.device] = torch.zeros(2, dtype=torch.int64, device=is_dropped.device)
            self._counts[is_dropped.device] += is_dropped
            self._log.add(rows)

    # In a clipping call

    @hooks.never_compiled
    def take_(self, scaler: GradScaler | None, device: torch.device) -> Tensor:
        """How many passes were dropped since the last call. The scale of `scaler` is taken out of later passes."""
        if scaler is not None and self._scaler is None:
            if self._last_gradients is not None:  # Earlier calls had no scaler, so U may or may not hold a scale.
                self._usual.clear()
            for usual in self._usual.values():
                usual.norm.div_(amp.loss_scale(scaler).to(usual.norm.device))
        self._scaler = scaler or self._scaler
        total = torch.zeros((), dtype=torch.int64, device=device)
        for counts in self._counts.values():
            total += counts[0].to(device)
            counts[0].zero_()
        self._log.send()
        return total

    def take_metric_(self) -> int:
        """How many passes were dropped since this was last asked. It waits for the device."""
        total = 0
        for counts in self._counts.values():
            total += int(counts[1])
            counts[1].zero_()
        self._log.send(wait=True)
        return total

    @hooks.never_compiled
    def warn_if_unjudged(self, gradients: Iterable[tuple[int, Tensor]]) -> None:
        """`gradients` has one gradient of each module that has any."""
        last, self._last_gradients, is_unjudged = self._last_gradients or {}, {}, False
        for module, grad in gradients:
            is_new = module in self._bypassed or module not in last or not last[module].is_same(grad)
            is_unjudged |= is_new and module not in self._judged
            self._last_gradients[module] = GradientId.of(grad)
        self._judged.clear()
        self._bypassed.clear()
        if is_unjudged:
            warn(
                "drop_outliers did not see the backward pass that made these gradients, so it could not drop a bad "
                "one. Make the Clipper after wrapping the model and before the first pass, and use backward(): "
                "assigned gradients and torch.autograd.grad, which zero-bubble pipeline schedules use, are not judged."
            )
