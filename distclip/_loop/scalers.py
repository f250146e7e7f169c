"""Unscale each gradient exactly once, and keep a GradScaler right while the user or a framework calls it.

`GradScaler.unscale_` cannot serve a clipping call: it judges each rank's gradients alone, so scales drift apart, and it
raises or hangs on mixed tensors and on ranks without gradients.

A scaler that no clipping call has been given is only watched. Of any other, `step` obeys a skip and unscales nothing a
second time. The frameworks' wrappers update it after each optimizer, so those updates wait until all have stepped.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, cast

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from distclip._kernels import Batch, float64_device
from distclip._layout import dtensor
from distclip._layout.gradients import stored_gradients, unshare_
from distclip._loop import events, watched
from distclip._loop.events import Listener, LossScale, Pass
from distclip._loop.gradient_states import GradientState, GradientStates, Status, Unscaling
from distclip._loop.optimizers import held, parameters_of
from distclip._loop.skipping import SKIPS, lifted_skip, obeying_skips, skips_by_itself
from distclip._reduce.overflow import on_any_rank
from distclip._torch import amp, hooks
from distclip._torch.modes import compile_time_constant, lasting_tensors

_MARK = "distclip"  # in the metadata of a scaled loss's node
_MOST_NODES = 64  # that are searched for it. A script may divide or add up its losses after scaling them.


class ScalerState(Listener):
    """What distclip knows of one scaler. It does not keep the scaler alive."""

    def __init__(self, scaler: GradScaler) -> None:
        self._scaler = weakref.ref(scaler)
        self.gradients = GradientStates(LossScale(scaler))
        self.is_in_use = False  # whether a clipping call has been given the scaler
        self.clipped_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # since their last step
        self.expected: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # to step before the next update
        self.backs_off = False  # whether a dropped step's overflow still lowers the scale, as in accelerate's loops
        self.owes_update = False
        self.holds = 0
        self.running: set[str] = set()  # the methods. A subclass's calls its base's, which is wrapped too.
        self._unscalings: dict[Hashable, object] = {}  # the token of the last one that was seen, by the optimizer
        events.listen(self)

    @property
    def scaler(self) -> GradScaler:
        return cast(GradScaler, self._scaler())

    # Events

    def pass_began(self, backward: Pass) -> None:
        if backward.loss_scale is None:
            self.gradients.unmarked_pass_began()
        if backward.accumulates and self._scaler() is not None:
            scale = self._scale_of(backward)
            self.gradients.pass_began(backward, scale, may_be_scaled=scale is backward.loss_scale or bool(_TRACED))

    def pass_ended(self, backward: Pass, failed: bool) -> None:
        may_be_unscaled_by_hand = not (self.is_in_use or self._unscalings)
        self.gradients.pass_ended(backward, self._scale_of(backward), keeps_peaks=may_be_unscaled_by_hand)

    def stepped(self, optimizer: Optimizer) -> None:
        if not self.holds and "step" not in self.running:
            self._note_step(optimizer)

    def _scale_of(self, backward: Pass) -> LossScale:
        """That which the pass has, if it has this scaler's."""
        marked = backward.loss_scale
        return marked if marked is not None and marked.belongs_to(self._scaler()) else self.gradients.scale

    def _note_step(self, optimizer: Optimizer) -> None:
        params = parameters_of(optimizer)
        if any(self.gradients.states_of(params)):
            self.gradients.stepped(params, optimizer)
            self.gradients.remember(params)
        self.clipped_optimizers.discard(optimizer)

    # The scaler's methods. Each gets the real one, bound.

    def scale(self, scale: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        statuses = amp.statuses(self.scaler).values() if self.backs_off else ()
        if not self.holds and (self.owes_update or any(flag for each in statuses for flag in each.overflows)):
            self.scaler.update()
        if self.is_in_use and (ids := self.gradients.with_an_old_scale()):
            params = watched.all_parameters(watched.of_clippers())
            self._rescale_([params[key] for key in params if key in ids])
        scaled = scale(*args, **kwargs)
        self.gradients.loss_scaled()
        losses = scaled if isinstance(scaled, (list, tuple)) else [scaled]
        for loss in losses:
            if isinstance(loss, Tensor) and loss.grad_fn is not None:
                cast(Any, loss.grad_fn).metadata[_MARK] = self.gradients.scale
        events.tell(Listener.loss_scaled, self.scaler)
        return scaled

    def get_scale(self, get_scale: Callable[[], float]) -> float:
        self.gradients.scale_read()
        return get_scale()

    def unscale_(self, unscale_: Callable[..., None], optimizer: Optimizer) -> None:
        events.tell(Listener.unscaling, self.scaler, optimizer)
        if self._unscale_the_rest(optimizer) is None:
            unscale_(optimizer)
            self.catch_up([optimizer])
        events.tell(Listener.unscaled, self.scaler, optimizer)

    def step(self, step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        events.tell(Listener.scaler_stepping, self.scaler, optimizer)
        inner = held(optimizer).inner
        overflow = self._unscale_the_rest(optimizer)
        try:
            if overflow is None:
                with obeying_skips(inner):
                    result = step(optimizer, *args, **kwargs)
                self.catch_up([optimizer])  # A fused kernel unscales the gradients itself.
            else:
                result = self._step_after_a_call(optimizer, overflow, lambda: step(optimizer, *args, **kwargs))
        except BaseException:
            if self.is_in_use:
                for name in ("found_inf", "grad_scale"):
                    vars(optimizer).pop(name, None)  # The scaler leaves them behind, for later steps to obey.
            raise
        self._note_step(inner)
        events.tell(Listener.scaler_stepped, self.scaler, optimizer)
        return result

    def update(self, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self.holds and all(new_scale is None for new_scale in (*args, *kwargs.values())):
            self.owes_update = True
            return
        self.catch_up([])
        with lasting_tensors():
            old_scale = amp.loss_scale(self.scaler).clone() if amp.has_scaled_a_loss(self.scaler) else None
        update(*args, **kwargs)
        if old_scale is not None:
            self.gradients.scale.end(old_scale)
            self.gradients.scale = LossScale(self.scaler)
        self.owes_update = self.backs_off = False
        self.expected = weakref.WeakSet()
        events.tell(Listener.scaler_updated, self.scaler)

    def _step_after_a_call(self, optimizer: Optimizer, overflow: Tensor, step: Callable[[], Any]) -> Any:
        has_stepped = False
        with lifted_skip(held(optimizer).inner) as skip:
            try:
                # The scaler hands this flag to a fused kernel.
                flag = overflow if skip is None else skip | overflow.to(skip.device)
                amp.set_status(self.scaler, id(optimizer), flag, stepped=False, for_step=True)
                result = step() if skip is None or skips_by_itself(optimizer, skip) or not skip else None
                has_stepped = True
            finally:  # A skip by a rule is no overflow, and must not lower the scale.
                amp.set_status(self.scaler, id(optimizer), overflow, stepped=has_stepped)
        return result

    # Unscaling

    def catch_up(self, optimizers: Sequence[Any]) -> bool:
        """Note what the scaler has unscaled, also unseen. Tell whether all those optimizers are known."""
        statuses = amp.statuses(self.scaler)
        news = {
            key for key, each in statuses.items() if not each.is_ours and self._unscalings.get(key) is not each.token
        }
        if news:
            for optimizer in [*optimizers, *watched.OPTIMIZERS]:
                if id(optimizer) in news:
                    news.remove(id(optimizer))
                    self._unscalings[id(optimizer)] = statuses[id(optimizer)].token
                    self.gradients.unscaled_by_the_scaler(parameters_of(optimizer))
        return not news

    def unscale_for_a_call_(
        self, params: list[Tensor], scaled: dict[LossScale, list[Tensor]], whole: Batch | None = None
    ) -> Unscaling:
        """`scaled` is what `by_scale` says of the `params`. `whole` has all their gradients, which share no memory."""
        every = [*chain.from_iterable(scaled.values())]
        call = Unscaling(self.gradients.scale)
        factors = [scale.inverse() for scale in scaled]
        if whole is not None and len(scaled) == 1 and len(every) == len(whole):
            batches = [whole]
        else:
            batches = _unshared_batches([*scaled.values()])
        self.gradients.clipping(params, every, call)
        for batch, factor in zip(batches, factors, strict=True):
            batch.scale_(factor)
        self.gradients.unscaled(every)
        return call

    @torch.no_grad()
    def _rescale_(self, params: list[Tensor]) -> None:
        """Give the present scale to the gradients that have an earlier one."""
        old = {scale: some for scale, some in self.gradients.by_scale(params, []).items() if scale.has_ended}
        for scale, batch in zip(old, _unshared_batches([*old.values()]), strict=True):
            batch.scale_((self.gradients.scale.value() / scale.value()).view(()))
            self.gradients.rescaled(old[scale])

    @torch.no_grad()
    def _unscale_the_rest(self, optimizer: Optimizer) -> Tensor | None:
        """If a clipping call has seen these gradients, do the scaler's `unscale_` for it, and return the overflow."""
        scaler = self.scaler
        inner = held(optimizer).inner
        SKIPS.meet(inner)
        status = amp.statuses(scaler).get(id(optimizer))
        if not self.is_in_use or (status is not None and status.stepped):
            return None  # After a step, the scaler raises.
        self.catch_up([optimizer])
        params = parameters_of(inner)
        states = self.gradients.states_of(params)
        was_clipped = inner in self.clipped_optimizers
        if not any(state is not None and state.call for state in states):
            if status is None:
                pairs = zip(params, states, strict=True)
                self._rescale_([param for param, state in pairs if state is None or state.status is Status.NEW])
            return None
        scaled = self.gradients.by_scale(params, [inner], may_be_replaced=was_clipped)
        renewed = set(map(id, chain.from_iterable(scaled.values())))
        calls = _standing_calls(params, states, renewed)
        if not calls and all(id(param) in renewed for param in params if param.grad is not None):
            if status is not None and status.is_ours:  # It is left from a step that was dropped.
                amp.clear_status(scaler, id(optimizer))
            self._rescale_([*chain.from_iterable(some for scale, some in scaled.items() if scale.has_ended)])
            return None

        device = amp.loss_scale(scaler).device
        unchecked = [p for p, state in zip(params, states, strict=True) if state is None or state.call not in calls]
        flags = [call.overflow for call in calls if call.overflow is not None]
        flags += [] if status is None or status.is_ours else status.overflows
        if unchecked:
            call = self.unscale_for_a_call_(params, scaled)
            self.gradients.remember(params)
            flags.append(~(largest(unchecked, device) < math.inf))
        overflow = torch.stack([dtensor.local(flag).to(device).any() for flag in flags]).any()
        if unchecked or not was_clipped:
            meshes = dict.fromkeys(param.device_mesh for param in unchecked if isinstance(param, DTensor))
            groups = [*amp.own_group(scaler), *(group for mesh in meshes for group in mesh.get_all_groups())]
            overflow = on_any_rank(overflow, groups)
        if unchecked:
            call.overflow = overflow
        amp.set_status(scaler, id(optimizer), overflow, stepped=False)
        return overflow


def _standing_calls(params: list[Tensor], states: list[GradientState | None], renewed: set[int]) -> set[Unscaling]:
    """The calls whose verdict on an overflow still holds, because none of the gradients that they saw is a new one."""
    calls: set[Unscaling] = set()
    outdated: set[Unscaling] = set()
    for param, state in zip(params, states, strict=True):
        if state is not None and state.call is not None and state.call.overflow is not None:
            is_used_up = state.status is Status.STEPPED and state.scale.has_ended and state.call.scale.has_ended
            is_outdated = id(param) in renewed or state.status is Status.NEW or is_used_up
            (outdated if is_outdated else calls).add(state.call)
    return calls - outdated


def _unshared_batches(lists: list[list[Tensor]]) -> list[Batch]:
    """Of the gradients of each list's parameters."""
    batches = [Batch(stored_gradients(params)) for params in lists]
    if len(batches) == 1 and not batches[0].overlaps():
        return batches
    every = [*chain.from_iterable(lists)]
    unshare_(every, stored_gradients(every))
    return [Batch(stored_gradients(params)) for params in lists]


_STATES: weakref.WeakKeyDictionary[GradScaler, ScalerState] = weakref.WeakKeyDictionary()
_TRACED: set[str] = set()  # the scalers' methods that have been compiled, and so run unseen


@compile_time_constant
def note_tracing(name: str) -> None:
    _TRACED.add(name)


def state_of(scaler: GradScaler) -> ScalerState:
    if scaler not in _STATES:
        _STATES[scaler] = ScalerState(scaler)
    return _STATES[scaler]


def call(scaler: GradScaler, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call one of the scaler's methods through its state."""
    state = state_of(scaler)
    if name in state.running:
        return method(scaler, *args, **kwargs)
    state.running.add(name)
    try:
        return getattr(state, name)(functools.partial(method, scaler), *args, **kwargs)
    finally:
        state.running.discard(name)


hooks.skip_frame(call, and_all_below=True)


def loss_scale_of(outputs: Sequence[object]) -> LossScale | None:
    """That of a scaled loss among the outputs of a pass, or just behind them."""
    if not _STATES:
        return None
    nodes: list[Any] = [output.grad_fn for output in outputs if isinstance(output, Tensor) and output.grad_fn]
    for node in islice(nodes, _MOST_NODES):
        if _MARK in node.metadata:
            return cast(LossScale, node.metadata[_MARK])
        nodes += [earlier for earlier, _ in node.next_functions if earlier is not None]
    return None


def refuse_forgotten_scaler(params: list[Tensor], optimizers: Sequence[Any]) -> None:
    """For a clipper's call that has no scaler."""
    for state in [*_STATES.values()]:
        if state.catch_up(optimizers) and state.gradients.still_scaled(params):
            raise RuntimeError(
                "These gradients still have the loss scale, so clipping them would shrink the step by that factor. "
                "Pass the scaler, as in clipper.step(optimizer, scaler), or call scaler.unscale_(optimizer) first."
            )


@contextmanager
def holding_updates(scaler: GradScaler | None, then_update: bool = False) -> Iterator[None]:
    """Put off the updates made inside until every expected optimizer has stepped. An exception cancels them."""
    if scaler is None:
        yield
        return
    state = state_of(scaler)
    owed_before = state.owes_update
    state.holds = state.holds + 1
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
    return Batch(stored_gradients(params)).sum_of_powers(math.inf, float64_device(device))[0]


def overflow_found_by_the_user(scaler: GradScaler, optimizers: Sequence[Any], device: torch.device) -> Tensor | None:
    """A value that is not finite if the user's own `unscale_` met an overflow on this rank."""
    statuses = amp.statuses(scaler)
    found = None
    for status in [statuses[id(each)] for each in optimizers if id(each) in statuses]:
        overflows = () if status.is_ours else status.overflows
        for overflow in overflows:
            found = torch.zeros(1, dtype=torch.float64, device=float64_device(device)) if found is None else found
            found = found.masked_fill(dtensor.local(overflow).to(found.device) > 0, math.inf)
    return found
