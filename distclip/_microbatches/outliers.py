"""`drop_outliers`: judge each backward pass by itself, as its gradients arrive and before any wrapper reduces them.

Once the norm of a pass's gradients so far is above its limit, or not finite, this gradient and every later one of the
pass becomes zero. Norms and limits are this rank's own, and no message is sent. `usual_norm` has the limit.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from distclip._engine.calls import OBSERVERS, ClippingCall, Observer
from distclip._kernels import current_stream, float64_device
from distclip._kernels.devices import CPU
from distclip._layout import dtensor
from distclip._layout.adapters import wrapped_children
from distclip._layout.parallelisms import tensor_parallel_axis
from distclip._layout.parameters import LocalParameters
from distclip._layout.topology import Topology
from distclip._microbatches.drop_log import DropLog, JudgedPass
from distclip._microbatches.leaf_norms import LeafNorm
from distclip._microbatches.leaves import LeafMap, roots_of
from distclip._microbatches.passes import Pass
from distclip._microbatches.tally import DROPPED, Tally
from distclip._microbatches.usual_norm import UsualNorm
from distclip._step.loop import Loop
from distclip._step.snapshots import GradientId, gradient_id
from distclip._torch import hooks, modules
from distclip._torch.hooks import never_compiled
from distclip._torch.modes import lasting_tensors
from distclip._util.arguments import number
from distclip._util.warnings import warn

DEFAULT_RATIO = 3.0
_PATIENCE_AT_THE_END = 5.0  # seconds. A device may never answer, if it waits for a peer that has gone.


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
    axis = tensor_parallel_axis(table, topology)
    if axis is not None:
        raise ValueError(
            f"drop_outliers cannot be used with tensor parallelism, which ranks {sorted(axis.members)} seem to use: "
            "each would judge a pass by its own slices, and their copies of the other weights would drift apart. "
            "Leave drop_outliers off, and skip whole steps with SkipSpikes."
        )


class _RunningNorm:
    """The norm of one module's gradients so far in one pass. It and its limit include the `factor`.

    Args:
        factor: What the pass's loss is multiplied by, beyond that of a usual pass.
        keeps_nonfinite: Whether the pass goes through once it is not finite.
    """

    def __init__(self, tally: Tally, factor: Tensor | float, keeps_nonfinite: bool, is_on_host: bool) -> None:
        self.tally = tally
        self.usual = usual = cast(UsualNorm, tally.usual)
        self._factor = factor
        self._nonfinite = 0.0 if keeps_nonfinite else math.inf  # what such a norm counts as
        limit = usual.limit * factor
        self._limit = limit.clamp(max=torch.finfo(limit.dtype).max).where(usual.limit < math.inf, math.inf)
        self._host_limit = self._limit.item() if is_on_host else math.nan
        self._norm: LeafNorm = 0.0 if is_on_host else torch.zeros_like(limit)
        self._is_dropped: Tensor | bool = False
        self._stream = current_stream(usual.device)
        self._from_other_streams: list[object] = []

    def add_(self, norm: LeafNorm) -> Tensor | bool:
        """Tell whether to drop this gradient. The norm only grows, so one comparison also finds all later ones."""
        if isinstance(self._norm, float):
            total = self._norm = math.hypot(self._norm, norm)
            self._is_dropped = (total if total < math.inf else self._nonfinite) > self._host_limit
            return self._is_dropped
        self._follow_the_last_stream()
        if isinstance(norm, float):
            norm = torch.full_like(self._norm, norm)
        self._norm = torch.hypot(self._norm, norm.to(self._norm.device))
        self._is_dropped = self._norm.nan_to_num(self._nonfinite, self._nonfinite) > self._limit
        return self._is_dropped

    def end(self) -> tuple[Tensor, Tensor]:
        """Whether the pass was dropped, and its norm and limit without the factor."""
        self._follow_the_last_stream()
        device = self.usual.device
        is_dropped = torch.as_tensor(self._is_dropped, device=device)
        sizes = torch.stack([torch.as_tensor(self._norm, dtype=torch.float64, device=device), self._limit])
        return is_dropped, sizes / self._factor

    def _follow_the_last_stream(self) -> None:
        """Autograd runs each hook on its own operation's stream, with no order between streams."""
        if self._stream is not None and (stream := current_stream(self.usual.device)) != self._stream:
            assert stream is not None
            stream.wait_stream(self._stream)
            self._stream = stream
            # Freed now, their memory could be written on the old stream before the new one has read it.
            self._from_other_streams += [self._norm, self._is_dropped]


@dataclass
class _Module:
    """One of the clipper's modules."""

    root: weakref.ref[nn.Module]
    is_training: bool | None = None  # Its mode at the clipper's latest call.
    has_judged_pass: bool = False  # Whether a pass was judged since that call.
    has_other_pass: bool = False  # Whether a pass was let through unjudged since that call.
    last_gradient: GradientId | None = None  # One of its gradients at that call.

    def mode(self) -> bool:
        """Of the module inside any wrappers, which is the one that scripts switch."""
        module = cast(nn.Module, self.root())
        while inner := [name for name in wrapped_children(type(module)) if name in modules.children([module])[0]]:
            module = module.get_submodule(inner[0])
        return module.training


class OutlierFilter(Observer):
    """The decisions for one `Clipper`. `GradientNorms` gives it each gradient with its norm.

    Args:
        owner: The `caller` of that clipper's calls.
        loop: What that clipper knows of its optimizers and its scaler.
        keeps_nonfinite: Let a pass through once it is not finite, as it does by itself under a loss scale.

    Attributes:
        pass_weight: Gives the factor by which a framework weighs the running pass more than a usual one.
    """

    def __init__(self, ratio: float, owner: object, loop: Loop, keeps_nonfinite: bool) -> None:
        self.ratio = ratio
        self.pass_weight: Callable[[], float] = lambda: 1.0
        self._owner = weakref.ref(owner)
        self._loop = loop
        self._keeps_nonfinite = keeps_nonfinite
        self._modules: dict[int, _Module] = {}  # By their ids.
        self._leaves = LeafMap(LocalParameters([]), [])
        self._lock = threading.Lock()  # Autograd has a thread for each device.
        self._of_unknown_scale: set[Tally] = set()  # They have had a pass with no scale since the last call.
        self._callers: set[bool] = set()  # For each clipping call since the last pass, whether it was the owner's.
        self._is_replaced = False  # Whether other code has taken over the clipping.
        self._passes = 0
        self._dropped: Tensor | None = None  # How many, since the last metrics.
        self._zeros: dict[tuple[torch.device, torch.dtype], Tensor] = {}
        self._log = DropLog()
        weakref.finalize(self, self._log.send, _PATIENCE_AT_THE_END)
        OBSERVERS.add(self)

    def follow(self, local: LocalParameters, leaves: LeafMap) -> None:
        """The leaves have changed."""
        known = {key: module for key, module in self._modules.items() if module.root() is not None}
        self._modules = {id(root): known.get(id(root)) or _Module(weakref.ref(root)) for root in roots_of(local)}
        self._leaves = leaves

    # In a backward pass

    def judge(
        self,
        leaf: int,
        grad: Tensor,
        norm: LeafNorm,
        backward: Pass,
        scale: Tensor | None,
        tally_of: Callable[[int], Tally],
    ) -> Tensor | None:
        """The gradient to use in place of `grad`, or `None` to keep it. `scale` is that of the pass's loss."""
        key = self._leaves.module_of[leaf]
        if not backward.accumulates:
            self._modules[key].has_other_pass = True
            return None
        with self._lock:
            by_module = backward.notes.setdefault(self, {})
            if key not in by_module:
                is_judged = self._is_judged(self._modules[key])
                by_module[key] = self._begin(tally_of(leaf), norm, scale) if is_judged else None
            running = by_module[key]
            is_dropped = running is not None and running.add_(norm)
        if is_dropped is False:
            return None
        return self._zeroed(grad, torch.as_tensor(is_dropped, device=grad.device))

    def _is_judged(self, module: _Module) -> bool:
        """Only while the clipper is in charge, and the module is in the mode in which it trains."""
        if self._callers:
            self._is_replaced = True not in self._callers
            self._callers = set()
        is_in_charge = not (self._is_replaced or self._loop.has_missed_a_step())
        module.has_judged_pass &= is_in_charge
        is_judged = is_in_charge and module.is_training in (None, module.mode())
        module.has_other_pass |= not is_judged
        return is_judged

    def _begin(self, tally: Tally, norm: LeafNorm, scale: Tensor | None) -> _RunningNorm:
        device = CPU if isinstance(norm, float) else float64_device(norm.device)
        if tally.usual is None or tally.usual.device != device:
            tally.usual = UsualNorm(self.ratio, device)
        if scale is None:  # Gradients that are handed on, as between stages, have a scale and no scaled loss.
            scale = self._loop.presumed_scale()
        if scale is None:
            self._of_unknown_scale.add(tally)
        weight = self.pass_weight()
        return _RunningNorm(
            tally,
            factor=weight if scale is None else scale.to(device).double().view(()) * weight,
            keeps_nonfinite=self._keeps_nonfinite or scale is not None,
            is_on_host=isinstance(norm, float),
        )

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

    def end_pass_(self, backward: Pass) -> None:
        judged = {key: running for key, running in backward.notes.get(self, {}).items() if running is not None}
        self._passes += bool(judged)
        was_dropped = None  # By an earlier module. A pass counts once.
        for key, running in judged.items():
            is_dropped, sizes = running.end()
            running.usual.learn_(sizes[0], is_dropped)
            running.tally.judged.append(JudgedPass(self._passes, key, is_dropped.clone(), sizes))
            self._modules[key].has_judged_pass = True
            if was_dropped is None:
                running.tally.add_(DROPPED, is_dropped)
                was_dropped = is_dropped
            else:
                was_dropped = was_dropped.to(is_dropped.device)
                running.tally.add_(DROPPED, is_dropped & ~was_dropped)
                was_dropped = was_dropped | is_dropped

    # Between passes

    def log(self, tallies: list[Tally]) -> None:
        self._log.add([judged for tally in tallies for judged in tally.judged])

    def log_if_used(self, tally: Tally) -> None:
        """These passes were zeroed with no call. An optimizer may have stepped on them first."""
        if self._loop.has_missed_a_step():
            self.log([tally])

    def clipped(self, call: ClippingCall) -> None:
        if call.caller is self._owner():
            self._callers.add(True)
            if call.scaler is not None:  # Those passes may have had its scale.
                for tally in self._of_unknown_scale:
                    tally.usual = None
            self._of_unknown_scale = set()
            self._warn_of_unjudged_gradients(call.parameters.params)
            self._log.warn_of_many_drops()
        elif call.limit != math.inf and not self._leaves.module_of_parameter.keys().isdisjoint(call.parameters.ids):
            self._callers.add(False)

    def _warn_of_unjudged_gradients(self, params: list[Tensor]) -> None:
        samples: dict[int, Tensor] = {}
        for param in params:
            if len(samples) == len(self._modules):
                break
            if param.grad is not None and id(param) in self._leaves.module_of_parameter:
                samples.setdefault(self._leaves.module_of_parameter[id(param)], param.grad)
        for key, module in self._modules.items():
            grad = samples.get(key)
            is_known = module.last_gradient is not None and module.last_gradient.is_same(grad)
            if grad is not None and not module.has_judged_pass and (module.has_other_pass or not is_known):
                warn(
                    "drop_outliers did not see the backward pass that made these gradients as a training pass, so it "
                    "could not drop a bad one. Make the Clipper before the first pass, keep the model in one mode, and "
                    "use backward(): assigned gradients and torch.autograd.grad, which zero-bubble pipeline schedules "
                    "use, are not judged."
                )
            module.last_gradient = None if grad is None else gradient_id(grad)
            module.has_judged_pass = module.has_other_pass = False
            module.is_training = module.mode()

    @never_compiled
    def count_(self, dropped: Tensor) -> None:
        """So many dropped passes have reached a call."""
        if self._dropped is None or self._dropped.device != dropped.device:
            with lasting_tensors():
                self._dropped = torch.zeros_like(dropped) if self._dropped is None else self._dropped.to(dropped.device)
        self._dropped.add_(dropped)

    def take_metric_(self) -> int:
        """How many passes were dropped since this was last asked. It waits for the device."""
        self._log.send(math.inf)
        if self._dropped is None:
            return 0
        total = int(self._dropped)
        self._dropped.zero_()
        return total
