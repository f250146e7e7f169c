"""Keep a GradScaler right while the user or a framework calls it, around distclip's own calls.

Its `step` obeys a skip and unscales nothing a second time. The frameworks' wrappers update it after each optimizer,
which would change the scale under the next one, so those updates are held back until all have stepped.
"""

from __future__ import annotations

import gc
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from distclip._kernels import Batch, wide
from distclip._layout import dtensor
from distclip._layout.gradients import stored_gradients
from distclip._reduce.overflow import on_any_rank
from distclip._step.skipping import guard_of, skips_by_itself
from distclip._step.unscaling import UnscaledGradients
from distclip._step.wrappers import held, intercept, parameters_of
from distclip._torch import amp
from distclip._torch.hooks import never_compiled
from distclip._torch.modes import lasting_tensors


class ScalerState:
    """What distclip knows of one scaler, whose methods go through this object. It does not keep the scaler alive."""

    def __init__(self, scaler: GradScaler, optimizers: Sequence[Any]) -> None:
        self.gradients = UnscaledGradients(amp.has_scaled_a_loss(scaler))
        self.clipped: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # given to a clipping call since their last step
        self.expected: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # to step before the next update
        self.backs_off = False  # whether a dropped step's overflow still lowers the scale, as in accelerate's loops
        self.owes_update = False
        self.holds = 0
        for optimizer in _unscaled_so_far(scaler, optimizers):
            self.gradients.note_unscaled_by_the_scaler(optimizer)
        intercept(scaler, "scale", self._scale)
        intercept(scaler, "unscale_", self._unscale)
        intercept(scaler, "step", self._step)
        intercept(scaler, "update", self._update)

    @never_compiled
    def _scale(self, scaler: GradScaler, scale: Callable[..., Any], outputs: Any) -> Any:
        statuses = amp.statuses(scaler).values() if self.backs_off else ()
        if not self.holds and (self.owes_update or any(flag for each in statuses for flag in each.overflows)):
            scaler.update()
        self.gradients.note_loss()
        return scale(outputs)

    @never_compiled
    def _unscale(self, scaler: GradScaler, unscale_: Callable[..., None], optimizer: Optimizer) -> None:
        if self._unscale_the_rest(scaler, optimizer) is None:
            unscale_(optimizer)
            self.gradients.note_unscaled_by_the_scaler(optimizer)

    def _step(
        self, scaler: GradScaler, step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        inner, overflow = held(optimizer).inner, self._unscale_the_rest(scaler, optimizer)
        guard, result = guard_of(inner), None
        with guard.lifted() as skip:
            try:
                if overflow is not None:  # The scaler hands this flag to a fused kernel.
                    flag = overflow if skip is None else skip | overflow.to(skip.device)
                    amp.set_status(scaler, id(optimizer), flag, stepped=False, for_step=True)
                if skip is None or (overflow is not None and skips_by_itself(optimizer, skip)) or not skip:
                    result = step(optimizer, *args, **kwargs)
                    if overflow is None:  # A fused kernel unscales the gradients itself.
                        self.gradients.note_unscaled_by_the_scaler(optimizer)
                elif overflow is None:
                    overflow = torch.zeros_like(skip)
            except BaseException:
                for name in ("found_inf", "grad_scale"):  # The scaler leaves them behind, for later steps to obey.
                    vars(optimizer).pop(name, None)
                if overflow is not None:
                    amp.set_status(scaler, id(optimizer), overflow, stepped=False)
                raise
        if overflow is not None:  # A skip by a rule is no overflow, and must not lower the scale.
            amp.set_status(scaler, id(optimizer), overflow, stepped=True)
        self.note_step(inner)
        return result

    @never_compiled
    def _update(self, scaler: GradScaler, update: Callable[..., None], new_scale: float | Tensor | None = None) -> None:
        if self.holds and new_scale is None:
            self.owes_update = True
            return
        with lasting_tensors():
            old_scale = amp.loss_scale(scaler).clone()
        update() if new_scale is None else update(new_scale)
        self.gradients.note_update(old_scale)
        self.owes_update, self.backs_off, self.expected = False, False, weakref.WeakSet()

    def note_step(self, optimizer: Optimizer) -> None:
        self.clipped.discard(optimizer)
        self.gradients.note_step(optimizer, parameters_of(optimizer))

    @never_compiled
    @torch.no_grad()
    def _unscale_the_rest(self, scaler: GradScaler, optimizer: Optimizer) -> Tensor | None:
        """If a clipping call has seen these gradients, do the scaler's `unscale_` for it, and return the overflow."""
        inner, status = held(optimizer).inner, amp.statuses(scaler).get(id(optimizer))
        if status is not None and status.stepped:
            return None  # The scaler raises.
        was_clipped, device = inner in self.clipped, amp.loss_scale(scaler).device
        findings = self.gradients.findings_for(inner, may_be_replaced=was_clipped)
        if findings is None:
            if status is not None and status.is_ours:  # It is left from a step that was dropped.
                amp.clear_status(scaler, id(optimizer))
            return None
        flags = [*findings.overflows, *(() if status is None or status.is_ours else status.overflows)]
        if findings.unchecked:
            try:
                self.gradients.unscale_(scaler, [inner], [], [], may_be_replaced=was_clipped)
            finally:
                self.gradients.finish()
            flags.append(~(largest(findings.unchecked, device) < math.inf))
        overflow = torch.stack([dtensor.local(flag).to(device).any() for flag in flags]).any()
        if findings.unchecked or not was_clipped:
            meshes = dict.fromkeys(param.device_mesh for param in findings.unchecked if isinstance(param, DTensor))
            groups = [*amp.own_group(scaler), *(group for mesh in meshes for group in mesh.get_all_groups())]
            overflow = on_any_rank(overflow, groups)
        if findings.unchecked:
            self.gradients.note_overflow(overflow)
        amp.set_status(scaler, id(optimizer), overflow, stepped=False)
        return overflow


_STATES: weakref.WeakKeyDictionary[GradScaler, ScalerState] = weakref.WeakKeyDictionary()


def state_of(scaler: GradScaler, optimizers: Sequence[Any] = ()) -> ScalerState:
    """`optimizers` are some that the user may have unscaled before distclip first met this scaler."""
    if scaler not in _STATES:
        _STATES[scaler] = ScalerState(scaler, optimizers)
    return _STATES[scaler]


def _unscaled_so_far(scaler: GradScaler, known: Sequence[Any]) -> list[Optimizer]:
    keys: set[Hashable] = set(amp.statuses(scaler))
    if not keys <= set(map(id, known)):  # The scaler keeps only an id. This search happens once for a scaler, at most.
        known = gc.get_objects()
    return [each for each in known if id(each) in keys and hasattr(each, "param_groups")]


@contextmanager
def holding_updates(scaler: GradScaler | None, then_update: bool = False) -> Iterator[None]:
    """Put off the updates made inside until every expected optimizer has stepped. An exception cancels them."""
    if scaler is None:
        yield
        return
    state = state_of(scaler)
    owed_before, state.holds = state.owes_update, state.holds + 1
    try:
        yield
    except BaseException:
        state.owes_update = owed_before
        raise
    finally:
        state.holds -= 1
    state.owes_update |= then_update
    stepped = {key for key, status in amp.statuses(scaler).items() if status.stepped}
    if state.owes_update and not state.holds and stepped >= set(map(id, state.expected)):
        state.owes_update = False
        scaler.update()


def largest(params: list[Tensor], device: torch.device) -> Tensor:
    """The largest local gradient element, which is finite only if all are."""
    return Batch(stored_gradients(params)).power(math.inf, wide(device))[0]


def overflow_found_by_the_user(scaler: GradScaler, optimizers: Sequence[Any], device: torch.device) -> Tensor | None:
    """A value that is not finite if the user's own `unscale_` met an overflow on this rank."""
    statuses, found = amp.statuses(scaler), None
    for status in [statuses[id(each)] for each in optimizers if id(each) in statuses]:
        for overflow in () if status.is_ours else status.overflows:
            found = torch.zeros(1, dtype=torch.float64, device=wide(device)) if found is None else found
            found = found.masked_fill(dtensor.local(overflow).to(found.device) > 0, math.inf)
    return found
