"""Keep a GradScaler right while others call it between a clipping call and the end of the step.

Its `step` obeys the verdict and unscales nothing again. The frameworks' wrappers update it after each optimizer,
which would change the scale under the next one, so those updates are held back until all have stepped.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from distclip._kernels import Batch, wide
from distclip._layout import dtensor
from distclip._layout.gradients import stored_gradients
from distclip._step.interception import intercept
from distclip._step.skipping import guard_of, skips_by_itself
from distclip._step.unscaling import Ledger, clients
from distclip._step.wrappers import held, parameters_of
from distclip._torch import amp


class _Finding(NamedTuple):
    overflow: Tensor
    passes: int


class Watch:
    """One for each scaler. It holds no reference to it."""

    def __init__(self) -> None:
        self.ledger = Ledger()
        self.expected: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # to step before the next update
        self.backs_off = False  # whether a dropped step's overflow still lowers the scale, as in accelerate's loops
        self.is_owed = False
        self.holds = 0
        self._findings: weakref.WeakKeyDictionary[Optimizer, _Finding] = weakref.WeakKeyDictionary()

    def record(
        self, scaler: GradScaler, optimizers: Sequence[Optimizer], owner: object, overflow: Tensor, stepped: bool
    ) -> None:
        # The owner's own record lets a stage that has no optimizer update its scale like the others.
        keys: list[Hashable] = [("distclip", id(owner)), *map(id, optimizers)]
        for key in keys:
            amp.record(scaler, key, overflow, stepped)
        for optimizer in optimizers:
            self._findings.pop(optimizer, None)
        for client in clients(optimizers, owner) if stepped else ():
            self.ledger.note_step(scaler, client)

    def remember(self, optimizers: Sequence[Optimizer], overflow: Tensor) -> None:
        """Keep the ranks' finding for a step that the scaler will make, in case an update wipes its record."""
        self._findings.update(dict.fromkeys(optimizers, _Finding(overflow, self.ledger.passes())))

    @torch.no_grad()
    def _reconcile(self, scaler: GradScaler, optimizer: Optimizer) -> Tensor | None:
        """Make the scaler's record say what is true of the gradients. Return the overflow, if we unscaled them."""
        inner, record = held(optimizer).inner, amp.records(scaler).get(id(optimizer))
        if record is not None and (record.stepped or not record.is_ours):
            return None
        finding = self._findings.get(inner)
        # A rank that holds none of the gradients has no stamp to show that a later pass was another model's.
        if finding is not None and (finding.passes == self.ledger.passes() or not _has_gradients(inner)):
            overflow = finding.overflow
        elif self.ledger.has_unscaled_some(scaler, inner):
            self.ledger.unscale_(scaler, [inner], [], self.ledger.last_owner() or self)
            self.ledger.seal()
            overflow = ~(largest(parameters_of(inner), amp.loss_scale(scaler).device) < math.inf)
            if finding is None:
                overflow = amp.overflow_as_shared(scaler, overflow)
            else:
                overflow = overflow | finding.overflow.to(overflow.device)
        else:
            if record is not None:  # It speaks of a step that was dropped.
                amp.forget(scaler, id(optimizer))
            return None
        amp.record(scaler, id(optimizer), overflow, stepped=False)
        return overflow

    def _step(
        self, scaler: GradScaler, step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        inner, overflow = held(optimizer).inner, self._reconcile(scaler, optimizer)
        guard = guard_of(inner)
        skip, result = guard.skip, None
        if skip is not None and overflow is not None:
            amp.record(scaler, id(optimizer), skip, stepped=False)  # The scaler hands this to a fused kernel.
        guard.skip = None
        try:
            if skip is None or (overflow is not None and skips_by_itself(optimizer, skip)) or not skip:
                result = step(optimizer, *args, **kwargs)
            elif overflow is None:
                overflow = torch.zeros_like(skip)
        except BaseException:
            guard.skip = skip
            for name in ("found_inf", "grad_scale"):  # The scaler leaves them behind, for later steps to obey.
                vars(optimizer).pop(name, None)
            if overflow is not None:
                amp.record(scaler, id(optimizer), overflow, stepped=False)
            raise
        guard.spent = skip
        if overflow is not None:  # A skip by a rule is no overflow.
            amp.record(scaler, id(optimizer), overflow, stepped=True)
        self._findings.pop(inner, None)
        self.ledger.note_step(scaler, inner)
        return result

    def _unscale(self, scaler: GradScaler, unscale_: Callable[..., None], optimizer: Optimizer) -> None:
        if self._reconcile(scaler, optimizer) is None:
            unscale_(optimizer)

    def _update(self, scaler: GradScaler, update: Callable[..., None], new_scale: float | Tensor | None = None) -> None:
        if self.holds and new_scale is None:
            self.is_owed = True
            return
        update() if new_scale is None else update(new_scale)
        self.is_owed, self.backs_off, self.expected = False, False, weakref.WeakSet()

    def _scale(self, scaler: GradScaler, scale: Callable[..., Any], outputs: Any) -> Any:
        records = amp.records(scaler).values() if self.backs_off else ()
        if not self.holds and (self.is_owed or any(flag for record in records for flag in record.overflows)):
            scaler.update()
        for optimizer in self._findings:
            self.ledger.follow_edits(scaler, optimizer)
        self.ledger.losses_scaled += 1
        return scale(outputs)


_WATCHES: weakref.WeakKeyDictionary[GradScaler, Watch] = weakref.WeakKeyDictionary()


def watch_of(scaler: GradScaler) -> Watch:
    if scaler not in _WATCHES:
        _WATCHES[scaler] = Watch()
    return _WATCHES[scaler]


def stand_watch(scaler: GradScaler) -> None:
    """Have the scaler's methods go through its watch. A step that distclip makes from start to end has no need."""
    watch = watch_of(scaler)
    watch.ledger.is_watched = True
    methods: dict[str, Callable[..., Any]]
    methods = {"step": watch._step, "unscale_": watch._unscale, "update": watch._update, "scale": watch._scale}
    for name, around in methods.items():
        intercept(scaler, name, around)


@contextmanager
def holding(scaler: GradScaler | None, then_update: bool = False) -> Iterator[None]:
    """Put off the updates made inside until no expected optimizer has yet to step. An exception cancels them."""
    if scaler is None:
        yield
        return
    watch = watch_of(scaler)
    was_owed, watch.holds = watch.is_owed, watch.holds + 1
    try:
        yield
    except BaseException:
        watch.is_owed = was_owed
        raise
    finally:
        watch.holds -= 1
    watch.is_owed |= then_update
    stepped = {key for key, record in amp.records(scaler).items() if record.stepped}
    if watch.is_owed and not watch.holds and stepped >= set(map(id, watch.expected)):
        watch.is_owed = False
        scaler.update()


def _has_gradients(optimizer: Optimizer) -> bool:
    return any(param.grad is not None for param in parameters_of(optimizer))


def largest(params: list[Tensor], device: torch.device) -> Tensor:
    """The largest local gradient element, which is finite only if all are."""
    return Batch(stored_gradients(params)).power(math.inf, wide(device))[0]


def overflow_found_by_the_user(scaler: GradScaler, optimizers: Sequence[Any], device: torch.device) -> Tensor | None:
    """A value that is not finite if the user's own `unscale_` met an overflow on this rank."""
    records, fault = amp.records(scaler), None
    for record in [records[id(each)] for each in optimizers if id(each) in records and not records[id(each)].is_ours]:
        for overflow in record.overflows:
            fault = torch.zeros(1, dtype=torch.float64, device=wide(device)) if fault is None else fault
            fault = fault.masked_fill(dtensor.local(overflow).to(fault.device) > 0, math.inf)
    return fault
