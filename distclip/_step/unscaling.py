"""Undo a GradScaler's loss scale on local tensors, exactly once for each gradient.

`GradScaler.unscale_` cannot serve: it judges each rank's gradients alone, so scales drift apart, and it raises or
hangs on mixed tensors and on ranks without gradients. Nor does a scaler know whether a gradient is scaled: an update
wipes its notes, and a dropped step leaves them. So this file remembers what happened to each gradient:

- It is *unscaled* from the call that unscaled it, and stays so when the user changes it in place.
- It is *scaled* again once a backward pass has reached it, which a hook on its leaf reports.
- It is *mixed* if that pass added to the unscaled values. Using a mixed gradient is an error.

Gradients can also arrive without a pass, as when the user assigns them or a CUDA graph replays. For those, see
`UnscaledGradients._scaled_among`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from distclip._kernels import Batch, wide
from distclip._layout import dtensor
from distclip._layout.gradients import dense_values, local_tensor, stored_gradients, unshare_
from distclip._layout.sources import Source
from distclip._layout.walk import unique
from distclip._passes.hooks import HookedLeaf, LeafHooks, find_leaves
from distclip._passes.snapshots import GradientId
from distclip._step.wrappers import parameters_of
from distclip._torch import amp, hooks
from distclip._torch.modes import lasting_tensors


@dataclass(eq=False)
class _Period:
    """The time between two updates of the scaler, in which the scale stays the same."""

    scale: Tensor | None = None  # kept once the period has ended
    has_step: bool = False


@dataclass(eq=False)
class _Unscaling:
    """One call that left some gradients unscaled: a clipping call, or the scaler's own `unscale_`."""

    period: _Period
    losses_before: int
    by_the_scaler: bool
    overflow: Tensor | None = None  # what the ranks of a clipping call agreed on


@dataclass(eq=False, slots=True)
class _GradientState:
    """What has happened to one parameter's gradient since a call left it unscaled."""

    call: _Unscaling
    grad: GradientId | None = None  # as that call left it. None if there was no gradient.
    came_without_a_pass: bool = False
    is_interrupted: bool = False  # true until its multiplication has ended
    stepped_by: int | None = None  # the id of an optimizer
    stepped_in: _Period | None = None
    pass_in: _Period | None = None  # when a backward pass last reached it
    is_mixed: Tensor | None = None  # a flag on the device, where that is in doubt


class Findings(NamedTuple):
    overflows: list[Tensor]  # the flags that ranks have agreed on
    unchecked: list[Tensor]  # the parameters for which no flag holds


class UnscaledGradients:
    """The gradients that have been unscaled for one scaler. It keeps no scaler, parameter or gradient alive."""

    def __init__(self, has_scaled_a_loss: bool) -> None:
        self._states: dict[int, _GradientState] = {}  # by the id of the parameter
        self._hooks = LeafHooks(self._on_gradient)
        self._period = self._period_of_last_loss = self._period_last_undone = _Period()
        self._losses = int(has_scaled_a_loss)
        self._last_call = _Unscaling(self._period, self._losses, by_the_scaler=False)
        self._unfinished: list[Tensor] = []  # its parameters, while it may still write their gradients

    # What the scaler and autograd report

    def note_loss(self) -> None:
        self._losses, self._period_of_last_loss = self._losses + 1, self._period

    def note_update(self, old_scale: Tensor) -> None:
        self._period.scale, self._period = old_scale, _Period()

    def note_step(self, optimizer: object, params: Iterable[Tensor]) -> None:
        self._period.has_step = True
        for state in self._states_of(params):
            state.stepped_by, state.stepped_in = id(optimizer), self._period

    def note_overflow(self, overflow: Tensor) -> None:
        """Keep what the ranks have agreed on, for the gradients of the last `unscale_`."""
        self._last_call.overflow = overflow

    def note_unscaled_by_the_scaler(self, optimizer: Optimizer) -> None:
        params = parameters_of(optimizer)
        self._add_hooks(params, [])
        self._begin(params, [], by_the_scaler=True)
        self._period_last_undone = self._period
        self.finish()

    def _on_gradient(self, leaf: HookedLeaf, new_grad: Tensor, accumulates: bool) -> None:
        for param in leaf.holders() if accumulates else ():
            if (state := self._states.get(id(param))) is not None:
                state.is_mixed = self._holds_unscaled_values(state, hooks.accumulated_gradient(param))
                state.pass_in = self._period

    def _holds_unscaled_values(self, state: _GradientState, grad: Tensor | None) -> Tensor | None:
        """Whether a pass is about to add to the unscaled gradient. `None` is a no that needs no look at the values."""
        if grad is None or state.grad is None:
            return None
        if state.pass_in is not None:  # A mixed gradient may have been zeroed since.
            return None if state.is_mixed is None else state.is_mixed & _is_nonzero(grad)
        was_written = not state.grad.is_same(grad) or dtensor.version(grad) > state.grad.version
        if was_written and state.call.period is not self._period:
            return None  # This is the usual `zero_grad(set_to_none=False)` between two steps.
        return _is_nonzero(grad)  # An edit looks like zeroing, and zeroing through `.data` looks like nothing.

    # Unscaling

    def unscale_(
        self,
        scaler: GradScaler,
        optimizers: Sequence[Optimizer],
        others: list[Tensor],
        sources: list[Source],
        may_be_replaced: bool = False,
    ) -> list[Tensor]:
        """Unscale the optimizers' gradients and the `others`, or raise and change none. Returns those that were scaled.

        `sources` hold the modules around the parameters. Call `finish` after the last write to the gradients.
        """
        self.finish()
        params = unique([*others, *(param for each in optimizers for param in parameters_of(each))])
        self._add_hooks(params, sources)
        scaled = self._scaled_among(optimizers, params)
        self._refuse_doubtful(params, scaled, may_be_replaced)
        grads = stored_gradients(scaled)
        if unshare_(scaled, grads):
            grads = stored_gradients(scaled)
        by_period: dict[_Period, list[Tensor]] = {}
        for param, grad in zip(scaled, grads, strict=True):
            by_period.setdefault(self._period_of_scale(param), []).append(grad)
        factors = [self._factor(scaler, period) for period in by_period]

        self._begin(params, scaled, by_the_scaler=False)
        for (period, some), factor in zip(by_period.items(), factors, strict=True):
            Batch(some).scale_(factor)
            self._period_last_undone = period
        for state in self._states_of(scaled):
            state.is_interrupted = False
        return scaled

    def finish(self) -> None:
        """Remember the gradients as the call has left them."""
        for param in self._unfinished:
            if (state := self._states.get(id(param))) is not None:
                state.grad = None if param.grad is None else GradientId.of(param.grad)
        self._unfinished = []

    def last_factor(self, scaler: GradScaler) -> Tensor:
        """The factor that undid the loss scale most recently, whoever applied it."""
        return self._factor(scaler, self._period_last_undone)

    def findings_for(self, optimizer: Optimizer, may_be_replaced: bool) -> Findings | None:
        """What clipping calls have found in the optimizer's gradients. `None` if none has seen the present ones."""
        self.finish()
        params = parameters_of(optimizer)
        seen = [param for param in params if (state := self._states.get(id(param))) and not state.call.by_the_scaler]
        if not seen:
            return None
        scaled, states = self._scaled_among([optimizer], params), self._states_of(seen)
        self._refuse_doubtful(seen, scaled, may_be_replaced)
        # A call's finding no longer holds once any of the gradients that it saw is a new one.
        renewed = [*self._states_of(scaled), *(state for state in states if state.pass_in or self._is_used_up(state))]
        calls = {state.call for state in states} - {state.call for state in renewed}
        if not calls and set(map(id, scaled)).issuperset(map(id, _with_gradients(seen))):
            return None
        overflows = {call: call.overflow for call in calls if call.overflow is not None}
        checked = {id(param) for param, state in zip(seen, states, strict=True) if state.call in overflows}
        return Findings([*overflows.values()], [param for param in params if id(param) not in checked])

    # Which gradients are scaled, and by what

    def _scaled_among(self, optimizers: Sequence[Optimizer], params: list[Tensor]) -> list[Tensor]:
        """The parameters whose gradients are scaled.

        A gradient that no pass has reached is still the unscaled one, with three exceptions:

        - An optimizer comes back after its step and an update, so the next step has begun. A CUDA graph's replay
          leaves no other trace.
        - It has changed, and a pass has reached another gradient of its optimizer. DDP writes the gradient of a
          parameter that only other ranks have used.
        - It has changed, and the user seems to assign gradients: see `_looks_assigned`.
        """
        in_an_optimizer: set[int] = set()
        beside_a_pass: set[int] = set()
        is_next_step = not optimizers and all(map(self._is_used_up, self._states_of(_with_gradients(params))))
        for optimizer in optimizers:
            own = parameters_of(optimizer)
            states = self._states_of(_with_gradients(own))
            is_next_step |= any(state.stepped_by == id(optimizer) and self._is_used_up(state) for state in states)
            in_an_optimizer.update(map(id, own))
            beside_a_pass.update(map(id, own) if any(state.pass_in for state in states) else ())
        has_pass = any(state.pass_in for state in self._states_of(params))

        def is_scaled(param: Tensor) -> bool:
            state = self._states.get(id(param))
            if state is None or state.grad is None or state.pass_in is not None:
                return True
            has_changed = not state.grad.is_unchanged(param.grad)
            if self._is_used_up(state):
                return is_next_step or has_changed
            if is_next_step and id(param) not in in_an_optimizer and state.call.period is not self._period:
                return has_changed or not has_pass  # It is clipped with the others, but no optimizer here steps it.
            return has_changed and (id(param) in beside_a_pass or self._looks_assigned(state))

        return [param for param in _with_gradients(params) if is_scaled(param)]

    def _is_used_up(self, state: _GradientState) -> bool:
        """Whether an optimizer has stepped on the gradient, and the scaler has been updated since."""
        return state.stepped_in is not None and state.stepped_in is not self._period

    def _looks_assigned(self, state: _GradientState) -> bool:
        """Whether a change is a new gradient, such as a master weight's after a dropped step, and no edit."""
        may_have_a_new_loss = self._losses == 0 or self._losses > state.call.losses_before
        was_dropped = state.call.period is not self._period and not state.call.period.has_step
        return may_have_a_new_loss and (was_dropped or state.came_without_a_pass)

    def _refuse_doubtful(self, params: list[Tensor], scaled: list[Tensor], may_be_replaced: bool) -> None:
        scaled_ids, mixed = set(map(id, scaled)), []
        for param in params:
            state, grad = self._states.get(id(param)), param.grad
            if state is None or state.grad is None or grad is None:
                continue
            if id(param) in scaled_ids:
                mixed += [] if state.is_mixed is None else [state.is_mixed & _is_nonzero(grad)]
            elif state.is_interrupted:
                raise RuntimeError(
                    "An exception came while these gradients were being unscaled, so some may be and some not; "
                    "zero them and run the backward pass again."
                )
            elif state.call.by_the_scaler and state.call.period is self._period:
                continue  # After their own `unscale_`, users may do anything to the gradients, as with torch alone.
            elif not may_be_replaced and not state.grad.is_same(grad):
                raise RuntimeError(
                    f"A gradient of shape {tuple(grad.shape)} was replaced after distclip had unscaled it, with no "
                    "backward pass since, so it may or may not be scaled. "
                    "Change gradients in place, or before clipping."
                )
        if mixed and torch.stack([flag.to(mixed[0].device) for flag in mixed]).any():
            raise RuntimeError(
                "A backward pass has added to gradients that were unscaled already, so no one factor can unscale them. "
                "Clip once, after the last backward pass of a step, and zero all the gradients that the call sees "
                "before the next pass, also after a step that you drop."
            )

    def _period_of_scale(self, param: Tensor) -> _Period:
        """When the gradient got its scale. Another optimizer's step may have updated the scaler since."""
        state = self._states.get(id(param))
        if state is not None and state.pass_in is not None:
            return state.pass_in
        has_new_loss = self._losses > (0 if state is None else state.call.losses_before)
        return self._period_of_last_loss if has_new_loss else self._period

    def _factor(self, scaler: GradScaler, period: _Period) -> Tensor:
        scale = amp.loss_scale(scaler) if period.scale is None else period.scale
        # These are the bits of the scaler's own factor.
        return scale.double().reciprocal().float() if wide(scale.device) == scale.device else scale.reciprocal()

    # Bookkeeping

    def _begin(self, params: list[Tensor], scaled: list[Tensor], by_the_scaler: bool) -> None:
        """Start new states for the gradients that a call is about to leave unscaled."""
        call, scaled_ids = _Unscaling(self._period, self._losses, by_the_scaler), set(map(id, scaled))
        states = {}
        for param in params:
            old = self._states.get(id(param))
            if id(param) in scaled_ids:
                is_unseen = old is not None and old.grad is not None and old.pass_in is None
                states[id(param)] = _GradientState(call, came_without_a_pass=is_unseen, is_interrupted=True)
            elif old is None or param.grad is None or by_the_scaler:
                states[id(param)] = _GradientState(call)
            else:  # It is the same gradient as in an earlier call.
                states[id(param)] = replace(old, call=call)
        self._last_call, self._unfinished = call, params
        self._states.update(states)

    def _add_hooks(self, params: list[Tensor], sources: list[Source]) -> None:
        """Hook the parameters' leaves. In an ordinary step each hook has just run, which spares the search."""

        def may_lack_a_hook(param: Tensor) -> bool:
            state = self._states.get(id(param))
            if state is None or state.pass_in is not None or param.grad is None:
                return state is None
            return state.grad is None or self._is_used_up(state) or not state.grad.is_same(param.grad)

        if any(map(may_lack_a_hook, params)):
            for leaf in self._hooks.add(find_leaves([*sources, *params], set(map(id, params)))):
                for param in filter(may_lack_a_hook, leaf.holders):  # A freed parameter may have had this id.
                    self._states.pop(id(param), None)

    def _states_of(self, params: Iterable[Tensor]) -> list[_GradientState]:
        return [state for state in map(self._states.get, map(id, params)) if state is not None]


def _with_gradients(params: list[Tensor]) -> list[Tensor]:
    return [param for param in params if param.grad is not None]


def _is_nonzero(grad: Tensor) -> Tensor:
    with lasting_tensors():
        return dense_values(local_tensor(grad)).any()
