"""`drop_outliers`: judge each backward pass by itself, as its gradients arrive and before any wrapper reduces them.

Once the norm of a pass's gradients so far is above its limit, or not finite, this gradient and every later one of the
pass becomes zero. Norms and limits are this rank's own, and no message is sent. `usual_norm` has the limit.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias, cast

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from distclip._kernels import current_stream, float64_device
from distclip._kernels.devices import CPU
from distclip._layout import dtensor
from distclip._layout.adapters import wrapped_children
from distclip._layout.adapters.adapter import Leaf
from distclip._layout.parameters import LocalParameters
from distclip._layout.tensor_parallel import tensor_parallel_axis
from distclip._layout.topology import Topology
from distclip._loop import events
from distclip._loop.drop_log import DropLog
from distclip._loop.events import ClippingCall, Listener, Pass
from distclip._loop.optimizers import parameters_of
from distclip._loop.scalers import state_of
from distclip._loop.snapshots import GradientId, gradient_id
from distclip._loop.usual_norm import UsualNorm
from distclip._reduce.exchange import any_of
from distclip._torch import hooks, modules
from distclip._torch.hooks import never_compiled
from distclip._torch.kernels import without_autocast
from distclip._torch.modes import lasting_tensors
from distclip._util.arguments import number
from distclip._util.warnings import warn

DEFAULT_RATIO = 3.0
_MOST_KINDS = 32  # of passes through one module. Those of any further kind are not judged.

LeafNorm: TypeAlias = Tensor | float  # On the CPU it is a number, which spares most operations.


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


class _RunningNorm:
    """The norm of one module's gradients so far in one pass. It and its limit include the `factor`.

    Args:
        factor: What the pass's loss is multiplied by, beyond that of a usual pass.
        keeps_nonfinite: Whether the pass goes through once it is not finite.
    """

    def __init__(self, usual: UsualNorm, factor: Tensor | float, keeps_nonfinite: bool, is_on_host: bool) -> None:
        self.usual = usual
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
    usual: dict[int, UsualNorm] = field(default_factory=dict)  # by the kind of pass: the first leaf that it reaches
    is_training: bool | None = None  # at the clipper's latest call
    has_judged_pass: bool = False  # These two are since the latest call.
    has_other_pass: bool = False
    last_gradient: GradientId | None = None  # one of those at the latest call

    def mode(self) -> bool:
        """Of the module inside any wrappers, which is the one that scripts switch."""
        module = cast(nn.Module, self.root())
        while inner := [name for name in wrapped_children(type(module)) if name in modules.children([module])[0]]:
            module = module.get_submodule(inner[0])
        return module.training


class OutlierFilter(Listener):
    """The decisions for one `Clipper`. `GradientNorms` gives it each gradient with its norm.

    Args:
        owner: The `caller` of that clipper's calls.
        keeps_nonfinite: Let a pass through once it is not finite, as it does by itself under a loss scale.

    Attributes:
        pass_weight: Gives the factor by which a framework weighs the running pass more than a usual one.
    """

    def __init__(self, ratio: float, owner: object, keeps_nonfinite: bool) -> None:
        self.ratio = ratio
        self.pass_weight: Callable[[], float] = lambda: 1.0
        self._owner = weakref.ref(owner)
        self._keeps_nonfinite = keeps_nonfinite
        self._modules: dict[int, _Module] = {}  # by the id of the root
        self._module_of: dict[int, int] = {}  # by the id of a leaf
        self._holders: dict[int, int] = {}  # the same, by the id of a parameter
        self._running: dict[tuple[Pass, int], _RunningNorm | None] = {}  # for each module. None: it is not judged
        self._lock = threading.Lock()  # Autograd has a thread for each device.
        self._scaler: GradScaler | None = None  # of the latest call
        self._unscaler: GradScaler | None = None  # that the script has unscaled with since
        self._has_pass_of_unknown_scale = False
        self._callers: set[bool] = set()  # for each clipping call since the last pass, whether it was the owner's
        self._is_replaced = False  # by another clipper
        self._counts: dict[torch.device, Tensor] = {}  # of dropped passes: since the last call, and the last metrics
        self._zeros: dict[tuple[torch.device, torch.dtype], Tensor] = {}
        self._log = DropLog()
        weakref.finalize(self, self._log.send, wait=True)
        events.listen(self)

    def follow(self, local: LocalParameters, leaves: list[Leaf]) -> None:
        """The leaves have changed."""
        roots = local.modules if len(local.modules) == len(local.sources) else local.within
        known = {key: module for key, module in self._modules.items() if module.root() is not None}
        self._modules = {id(root): known.get(id(root)) or _Module(weakref.ref(root)) for root in roots}
        self._holders = {}
        for root in reversed(roots):  # A tied weight goes with the first module that has it.
            ids = local.ids if len(roots) == 1 else local.ids & LocalParameters([root]).ids
            self._holders |= dict.fromkeys(ids, id(root))
        self._module_of = {}
        for leaf in leaves:
            keys = [self._holders[id(holder)] for holder in leaf.holders if id(holder) in self._holders]
            self._module_of[id(leaf.tensor)] = keys[0] if keys else id(roots[0])
        for module in self._modules.values():
            module.usual = {leaf: usual for leaf, usual in module.usual.items() if leaf in self._module_of}

    # In a backward pass

    def judge(self, leaf: int, grad: Tensor, norm: LeafNorm, backward: Pass | None) -> Tensor | None:
        """The gradient to use in place of `grad`, or `None` to keep it."""
        key = self._module_of[leaf]
        if backward is None or not backward.accumulates:
            self._modules[key].has_other_pass = True
            return None
        with self._lock:
            if (backward, key) not in self._running:
                self._running[backward, key] = self._begin(self._modules[key], leaf, norm, backward)
            running = self._running[backward, key]
            is_dropped = running is not None and running.add_(norm)
        if is_dropped is False:
            return None
        return self._zeroed(grad, torch.as_tensor(is_dropped, device=grad.device))

    def _begin(self, module: _Module, first_leaf: int, norm: LeafNorm, backward: Pass) -> _RunningNorm | None:
        if self._callers:
            self._is_replaced = True not in self._callers
            self._callers = set()
            module.has_judged_pass &= not self._is_replaced
        has_room = first_leaf in module.usual or len(module.usual) < _MOST_KINDS
        if self._is_replaced or module.is_training not in (None, module.mode()) or not has_room:
            module.has_other_pass = True
            return None
        device = CPU if isinstance(norm, float) else float64_device(norm.device)
        if first_leaf not in module.usual or module.usual[first_leaf].device != device:
            module.usual[first_leaf] = UsualNorm(self.ratio, device)
        # Gradients that are handed on, as between stages, have a scale and no scaled loss.
        scale = backward.loss_scale or (self._scaler and state_of(self._scaler).gradients.scale)
        self._has_pass_of_unknown_scale |= scale is None
        weight = self.pass_weight()
        return _RunningNorm(
            module.usual[first_leaf],
            factor=scale.value().to(device).double().view(()) * weight if scale else weight,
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

    def pass_ended(self, backward: Pass, failed: bool) -> None:
        ended = {key: self._running.pop((backward, key), None) for key in self._modules}
        judged = {key: running for key, running in ended.items() if running is not None}
        if failed or not judged:
            return
        with lasting_tensors(), without_autocast():
            outcomes = {key: running.end() for key, running in judged.items()}
            for key, (is_dropped, sizes) in outcomes.items():
                judged[key].usual.learn_(sizes[0], is_dropped)
                self._modules[key].has_judged_pass = True
            flags = [flag for flag, _ in outcomes.values()]
            is_dropped = any_of([flag.to(flags[0].device) for flag in flags])
            if is_dropped.device not in self._counts:
                self._counts[is_dropped.device] = torch.zeros(2, dtype=torch.int64, device=is_dropped.device)
            self._counts[is_dropped.device] += is_dropped
            self._log.add(outcomes)

    # Between passes

    def unscaled(self, scaler: GradScaler, optimizer: Optimizer) -> None:
        if not self._holders.keys().isdisjoint(map(id, parameters_of(optimizer))):
            self._unscaler = scaler

    def clipped(self, call: ClippingCall) -> None:
        if call.caller is self._owner():
            self._callers.add(True)
            self._take_scaler(call.scaler or self._unscaler)
            self._warn_of_unjudged_gradients(call.parameters.params)
            self._log.send()
            self._log.warn_of_many_drops()
        elif call.limit != math.inf and not call.parameters.ids.isdisjoint(self._holders):
            self._callers.add(False)

    def _take_scaler(self, scaler: GradScaler | None) -> None:
        if scaler is not None and self._has_pass_of_unknown_scale:  # Those passes may have had its scale.
            for module in self._modules.values():
                module.usual.clear()
        self._scaler = scaler
        self._unscaler = None
        self._has_pass_of_unknown_scale = False

    def _warn_of_unjudged_gradients(self, params: list[Tensor]) -> None:
        samples: dict[int, Tensor] = {}
        for param in params:
            if len(samples) == len(self._modules):
                break
            if param.grad is not None and id(param) in self._holders:
                samples.setdefault(self._holders[id(param)], param.grad)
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
    def take_count_(self, device: torch.device) -> Tensor:
        """How many passes were dropped since the last call."""
        total = torch.zeros((), dtype=torch.int64, device=device)
        for counts in self._counts.values():
            total += counts[0].to(device)
            counts[0].zero_()
        return total

    def take_metric_(self) -> int:
        """How many passes were dropped since this was last asked. It waits for the device."""
        total = 0
        for counts in self._counts.values():
            total += int(counts[1])
            counts[1].zero_()
        self._log.send(wait=True)
        return total
