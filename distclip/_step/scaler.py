"""Unscale each gradient exactly once, and keep a scaler right while the user or a framework calls it.

`GradScaler.unscale_` cannot serve a clipping call: it judges each rank's gradients alone, so scales drift apart, and it
raises or hangs on mixed tensors and on ranks without gradients. So the call unscales, and wrappers on that one scaler
see to it that its `step` obeys a skip and unscales nothing a second time.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from distclip._kernels import Batch, float64_device, has_values, on_host
from distclip._layout import dtensor
from distclip._layout.local_tensors import stored_gradients, unshare_
from distclip._layout.walk import unique
from distclip._reduce.unplanned import on_any_rank
from distclip._step.fused import skips_by_itself
from distclip._step.guard import (
    guard_of,
    install_guard,
    lifted_skip,
    pending_skip,
    refuse_second_step,
    skips_of,
    stepping,
)
from distclip._step.loop import Loop
from distclip._step.optimizers import held, parameters_of
from distclip._step.scale_states import INTERRUPTED, SCALE_CHANGED, ScaleStates, Unscaling
from distclip._step.snapshots import with_gradients
from distclip._step.wrapping import state_without_wrappers, unwrap_method, wrap_method
from distclip._torch import amp, hooks
from distclip._torch.hooks import never_compiled
from distclip._torch.modes import lasting_tensors
from distclip._util.members import Members
from distclip._util.wording import spoken

_METHODS = ("scale", "unscale_", "step", "update")


class GivenScaler:
    """A scaler that a clipper was given or has noticed. It does not keep the scaler alive.

    Attributes:
        is_passed: Whether a clipping call has been given the scaler, and not only noticed it.
        expected: A framework's optimizers, which must all have stepped before the next update.
        backs_off: Whether a dropped step's overflow still lowers the scale, as in accelerate's loops.
        owes_update: Whether an update has been put off.
        holds: How many callers are putting the updates off.
    """

    def __init__(self, scaler: GradScaler) -> None:
        self.states = ScaleStates(scaler)
        self.is_passed = False
        self.expected: Members[Optimizer] = Members()
        self.backs_off = False
        self.owes_update = False
        self.holds = 0
        self._loops: Members[Loop] = Members()
        self._optimizers: Members[Optimizer] = Members()
        self._clipped: Members[Optimizer] = Members()  # Those whose gradients a call has ever unscaled.
        self._unscalings: dict[Hashable, object] = {}  # The token of each optimizer's last `unscale_` that was noted.
        self._has_had_a_pass = False  # Whether a scaled loss has had a pass since the last update.
        self._earlier_scale: Tensor | None = None  # The latest pass had this scale, and an update has come since.
        self._unscaled_earlier: set[Hashable] = set()  # These unknown optimizers were unscaled before that update.
        # At an update, a wrapper was accumulating for these parameters out of sight, under this scale.
        self._hidden: list[tuple[set[int], Tensor]] = []

    @property
    def scaler(self) -> GradScaler:
        return self.states.scaler

    # What it may look at

    def serve(self, loop: Loop) -> None:
        if loop not in self._loops:
            self._loops.add(loop)
            loop.scalers.add(self.states)
            weakref.finalize(loop, _release, weakref.ref(self.scaler)).atexit = False

    @property
    def is_needed(self) -> bool:
        return self.is_passed or bool([*self._loops])  # A list leaves out a loop that is just being finalized.

    def meet(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)
        guard_of(optimizer).listeners.add(self)

    def _parameters(self, loops: Sequence[Loop], optimizers: Sequence[Optimizer]) -> list[Tensor]:
        lists = [parameters_of(optimizer) for optimizer in optimizers]
        for loop in loops:
            # A walk of the model costs more than its optimizers' lists.
            if loop.is_covered and loop.optimizers:
                lists += [parameters_of(optimizer) for optimizer in loop.optimizers if optimizer not in optimizers]
            else:
                lists.append(loop.parameters_if_readable().params)
        return lists[0] if len(lists) == 1 else unique([param for some in lists for param in some])

    def _known_parameters(self) -> list[Tensor]:
        return self._parameters([*self._loops], [*self._optimizers])

    def name_of(self, param: Tensor) -> str:
        for loop in self._loops:
            name = loop.parameters_if_readable().labels().get(id(param))
            if name is not None:
                return spoken(name)
        return f"a parameter of shape {tuple(param.shape)}"

    # The passes of scaled losses

    def hook_losses(self, scaled: Any) -> None:
        self._earlier_scale = None
        self._unscaled_earlier = set()
        for loss in losses_in(scaled):
            if loss.grad_fn is not None and not hooks.is_transformed():
                cast(Any, loss.grad_fn).register_prehook(self._begin_pass)

    @never_compiled
    def _begin_pass(self, grads: object) -> None:
        if self.states.is_in_a_pass:  # It starts from several scaled losses.
            return
        self.end_pass()
        self._has_had_a_pass = True
        self.states.pass_began(self._known_parameters())
        self.states.running_pass = hooks.after_the_pass(self.end_pass)

    @never_compiled
    def end_pass(self) -> None:
        """The engine calls this. After a pass that has raised, the next event does."""
        self.states.pass_ended(self._known_parameters)

    def stepped(self, optimizer: Optimizer) -> None:
        self.end_pass()
        params = parameters_of(optimizer)
        self.states.used(params)
        self._hidden = [(ids, scale) for ids, scale in self._hidden if ids.isdisjoint(map(id, params))]

    # The wrappers. Each gets the scaler's own method, bound.

    def scale(self, scale: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.holds and (self.owes_update or self._must_back_off()):
            self.scaler.update()
        scaled = scale(*args, **kwargs)
        self.hook_losses(scaled)
        return scaled

    def _must_back_off(self) -> bool:
        """Whether the script has dropped a step that overflowed, and so left out the framework's update."""
        return self.backs_off and any(flag for each in amp.statuses(self.scaler).values() for flag in each.overflows)

    def unscale_(self, unscale_: Callable[..., Any], /, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not self._prepare_for(optimizer):
            return unscale_(optimizer, *args, **kwargs)
        if self._unscale_the_rest(optimizer) is not None:
            return None
        result = unscale_(optimizer, *args, **kwargs)
        self.catch_up([optimizer])
        return result

    def step(self, step: Callable[..., Any], /, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not self._prepare_for(optimizer):
            return step(optimizer, *args, **kwargs)
        inner = held(optimizer).inner
        overflow = self._unscale_the_rest(optimizer)
        try:
            with stepping(inner):
                if overflow is not None:
                    return self._step_after_a_call(optimizer, overflow, lambda: step(optimizer, *args, **kwargs))
                if pending_skip(inner) is not None:
                    install_guard(inner)  # accelerate puts a `step` of its own in the wrapper's place.
                result = step(optimizer, *args, **kwargs)
                self.catch_up([optimizer])  # A fused kernel unscales the gradients itself.
                return result
        except BaseException:
            if self.is_passed:
                for name in ("found_inf", "grad_scale"):
                    vars(optimizer).pop(name, None)  # The scaler leaves them behind, for later steps to obey.
            raise

    def update(self, update: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.holds and all(new_scale is None for new_scale in (*args, *kwargs.values())):
            self.owes_update = True
            return None
        if not amp.has_scaled_a_loss(self.scaler):
            return update(*args, **kwargs)
        self.catch_up([])
        statuses = amp.statuses(self.scaler)
        unmet = {key for key, each in statuses.items() if not (each.is_ours or each.stepped or key in self._unscalings)}
        with lasting_tensors():
            old_scale = amp.loss_scale(self.scaler).clone()
        result = update(*args, **kwargs)
        self._carry_over_(old_scale)
        self.states.iteration += 1
        self._earlier_scale = old_scale if self._has_had_a_pass else None
        self._unscaled_earlier = unmet
        self._has_had_a_pass = False
        self.owes_update = False
        self.backs_off = False
        self.expected = Members()
        return result

    def _prepare_for(self, optimizer: Optimizer) -> bool:
        """Get ready for the scaler's `unscale_` or `step`. Returns `False` if the optimizer is none of our business.

        It raises if `Clipper.step` has already stepped on these gradients, or skipped them.
        """
        self.end_pass()
        inner = held(optimizer).inner
        if inner not in self._optimizers:
            params = parameters_of(inner)
            if not self.is_passed and not any(self.states.notes_on(params)):
                return False
            self.catch_up([optimizer])
            if self._earlier_scale is not None:  # Our update has come between its pass and its step.
                self._rescale_(self._from_before_the_update(params), self._earlier_scale)
            self.meet(inner)
        refuse_second_step(inner)
        return True

    def _step_after_a_call(self, optimizer: Optimizer, overflow: Tensor, step: Callable[[], Any]) -> Any:
        has_stepped = False
        with lifted_skip(held(optimizer).inner) as skip:
            try:
                # The scaler hands this flag to a fused kernel.
                flag = overflow if skip is None else skip | overflow.to(skip.device)
                amp.set_status(self.scaler, id(optimizer), flag, stepped=False, for_step=True)
                is_up_to_the_host = skip is not None and not skips_by_itself(optimizer, skip)
                result = None if is_up_to_the_host and skip else step()  # Reading `skip` waits for the device.
                has_stepped = True
            finally:
                # A skip by a rule is no overflow, and must not lower the scale.
                amp.set_status(self.scaler, id(optimizer), overflow, stepped=has_stepped)
        return result

    # A change of scale

    def _carry_over_(self, old_scale: Tensor) -> None:
        """Give the new scale to the gradients that wait for a later step."""
        passing = [loop for loop in self._loops if loop.scaler is self.states]
        waiting = self.states.waiting(self._known_parameters())
        if waiting:
            # A model whose call was not given this scaler may have another, or none.
            ours = set(map(id, self._parameters(passing, [])))
            others = [param for param in waiting if id(param) not in ours]
            certain = self.states.as_their_pass_left_them(others)
            self._rescale_([param for param in waiting if id(param) in ours] + certain, old_scale)
        for loop in self._loops:
            if loop.scaler is not self.states or loop.iteration != self.states.iteration:
                local = loop.parameters_if_readable()
                if not local.is_plain and local.unreduced(clips=False):
                    self._hidden.append((local.ids, old_scale))

    def _from_before_the_update(self, params: list[Tensor]) -> list[Tensor]:
        """Those with gradients that we meet for the first time, if an update has come since the latest pass."""
        if self._earlier_scale is None:
            return []
        known = set(map(id, self._known_parameters()))
        pairs = zip(params, self.states.notes_on(params), strict=True)
        return with_gradients([param for param, note in pairs if note is None and id(param) not in known])

    def doubt_newcomers(self, params: list[Tensor]) -> None:
        """A call's gradients that no pass was seen to make may have the scale from either side of an update."""
        new = self._from_before_the_update(params)
        if new and self._is_another_scale(cast(Tensor, self._earlier_scale)):
            self.states.spoil(new, SCALE_CHANGED)

    def _is_another_scale(self, scale: Tensor) -> bool:
        return has_values(scale) and not torch.equal(scale, amp.loss_scale(self.scaler))

    @torch.no_grad()
    def _rescale_(self, params: list[Tensor], old_scale: Tensor) -> None:
        factor = (amp.loss_scale(self.scaler) / old_scale).view(())
        if params and not (on_host(factor) and factor == 1):
            untouched = self.states.as_their_pass_left_them(params)
            _unshared_batch(params).scale_(factor)
            self.states.remember(untouched)

    # Unscaling

    def catch_up(self, optimizers: Sequence[Any]) -> bool:
        """Note what the scaler has unscaled, also unseen. Tell whether all those optimizers are known."""
        self.end_pass()
        statuses = amp.statuses(self.scaler)
        theirs = {key: each.token for key, each in statuses.items() if not each.is_ours}
        news = {key for key, token in theirs.items() if self._unscalings.get(key) is not token}
        if not news and not self._unscaled_earlier:
            return True
        for optimizer in [*optimizers, *self._optimizers]:
            key = id(optimizer)
            if key in news or key in self._unscaled_earlier:
                self._unscalings[key] = theirs[key] if key in news else None
                news.discard(key)
                self._unscaled_earlier.discard(key)
                self.states.unscaled(parameters_of(optimizer), call=None)
                self.states.remember(parameters_of(optimizer))
        return not news

    def scaled_among(self, params: list[Tensor], may_be_replaced: bool = False) -> list[Tensor]:
        """Those that must be divided by the scale. It raises if a wrapper has mixed two scales in one."""
        hidden = self._hidden
        self._hidden = []
        for ids, scale in hidden:
            mixed = [param for param in params if id(param) in ids]
            if not mixed:
                self._hidden.append((ids, scale))
            elif self._is_another_scale(scale):
                self.states.spoil(mixed, SCALE_CHANGED)
        return self.states.scaled_among(params, self.name_of, may_be_replaced)

    def unscale_for_a_call_(self, params: list[Tensor], scaled: list[Tensor], whole: Batch | None = None) -> Unscaling:
        """`scaled` are among the `params`. `whole` has the gradients of all those, which share no memory."""
        call = Unscaling()
        inverse = _inverse(amp.loss_scale(self.scaler))
        batch = whole if whole is not None and len(whole) == len(scaled) else _unshared_batch(scaled)
        try:
            batch.scale_(inverse)
            self.states.unscaled(params, call)
        except BaseException:
            self.states.spoil(scaled, INTERRUPTED)
            raise
        return call

    @torch.no_grad()
    def _unscale_the_rest(self, optimizer: Optimizer) -> Tensor | None:
        """If a clipping call has seen these gradients, do the scaler's `unscale_` for it, and return the overflow."""
        scaler = self.scaler
        inner = held(optimizer).inner
        status = amp.statuses(scaler).get(id(optimizer))
        if not self.is_passed or (status is not None and status.stepped):
            return None  # After a step, the scaler raises.
        self.catch_up([optimizer])
        params = parameters_of(inner)
        calls = self.states.calls_on(params)
        if calls:
            self._clipped.add(inner)
        if inner not in self._clipped:
            return None

        was_given = any(inner in skip.given for skip in skips_of(inner))
        scaled = self.scaled_among(params, may_be_replaced=was_given)
        # A call's finding no longer holds once any of its gradients has given way to a new one.
        calls -= self.states.calls_on(scaled)
        findings = {call: call.overflow for call in calls if call.overflow is not None}
        if not findings and len(scaled) == len(with_gradients(params)):  # No call has seen these gradients.
            if status is None or not status.is_ours:
                return None
            if scaled:  # Our status is left from a step that was dropped.
                amp.clear_status(scaler, id(optimizer))
                return None

        flags = [*findings.values(), *(status.overflows if status is not None else ())]
        if was_given and flags and not scaled:  # The call's message has spoken for all that the optimizer holds.
            overflow = self._any_of(flags)
        else:
            overflow = self._check_the_rest(params, scaled, findings, flags, was_given)
        amp.set_status(scaler, id(optimizer), overflow, stepped=False)
        return overflow

    def _check_the_rest(
        self,
        params: list[Tensor],
        scaled: list[Tensor],
        calls: Container[Unscaling],
        flags: list[Tensor],
        was_given: bool,
    ) -> Tensor:
        """Unscale what the `calls` have not, and agree with the other ranks on an overflow in that or the `flags`."""
        pairs = zip(params, self.states.notes_on(params), strict=True)
        rest = [param for param, note in pairs if note is None or note.call not in calls]
        groups = amp.own_group(self.scaler)
        if not rest:
            return self._any_of(flags) if was_given else on_any_rank(self._any_of(flags), groups)
        call = self.unscale_for_a_call_(params, scaled)
        self.states.remember(params)
        is_finite = largest(rest, amp.loss_scale(self.scaler).device) < math.inf
        for mesh in dict.fromkeys(param.device_mesh for param in rest if isinstance(param, DTensor)):
            groups += mesh.get_all_groups()
        call.overflow = on_any_rank(self._any_of([*flags, ~is_finite]), groups)
        return call.overflow

    def _any_of(self, flags: list[Tensor]) -> Tensor:
        device = amp.loss_scale(self.scaler).device
        return torch.stack([dtensor.local(flag).to(device).any() for flag in flags]).any()

    def note_clipped(self, optimizer: Optimizer) -> None:
        self.meet(optimizer)
        self._clipped.add(optimizer)


def losses_in(scaled: Any) -> list[Tensor]:
    """`scaled` is what `scale()` has returned."""
    outputs = scaled if isinstance(scaled, (list, tuple)) else [scaled]
    return [output for output in outputs if isinstance(output, Tensor)]


def _inverse(scale: Tensor) -> Tensor:
    """It has the bits of the scaler's own."""
    has_float64 = float64_device(scale.device) == scale.device
    return scale.double().reciprocal().float() if has_float64 else scale.reciprocal()


def _unshared_batch(params: list[Tensor]) -> Batch:
    grads = stored_gradients(params)
    batch = Batch(grads)
    if batch.overlaps() and unshare_(params, grads):
        return Batch(stored_gradients(params))
    return batch


_GIVEN: weakref.WeakKeyDictionary[GradScaler, GivenScaler] = weakref.WeakKeyDictionary()


def given_scaler(scaler: GradScaler) -> GivenScaler:
    """The scaler's state. From the first time that it is asked for, the scaler has our wrappers."""
    if scaler not in _GIVEN:
        _GIVEN[scaler] = GivenScaler(scaler)
        for name in _METHODS:
            wrap_method(scaler, name, functools.partial(_around, name))
        wrap_method(scaler, "__getstate__", state_without_wrappers)
    return _GIVEN[scaler]


def known_scalers(loop: Loop, optimizers: Sequence[Optimizer]) -> set[GivenScaler]:
    """Those that a clipper was given or has noticed, and those that have been given with these optimizers."""
    scalers = {given_scaler(states.scaler) for states in loop.scalers if states.scaler is not None}
    for optimizer in optimizers:
        listeners = guard_of(optimizer).listeners
        scalers.update(each for each in listeners if isinstance(each, GivenScaler) and each.scaler is not None)
    return scalers


def _release(reference: weakref.ref[GradScaler]) -> None:
    """A scaler that was only noticed loses our wrappers with the last clipper that has noticed it."""
    scaler = reference()
    if scaler is not None and scaler in _GIVEN and not _GIVEN[scaler].is_needed:
        del _GIVEN[scaler]
        for name in (*_METHODS, "__getstate__"):
            unwrap_method(scaler, name)


def _around(name: str, scaler: GradScaler, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if name == "scale" and torch.compiler.is_compiling():  # A graph break here could change the loss's bits.
        return method(*args, **kwargs)
    return _outside_the_graph(name, scaler, method, *args, **kwargs)


@never_compiled
def _outside_the_graph(name: str, scaler: GradScaler, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = _GIVEN.get(scaler)
    if given is None or not scaler.is_enabled():
        return method(*args, **kwargs)
    return getattr(given, name)(method, *args, **kwargs)


def largest(params: list[Tensor], device: torch.device) -> Tensor:
    """The largest local gradient element, which is finite only if all are."""
    return Batch(stored_gradients(params)).sum_of_powers(math.inf, float64_device(device))[0]


def overflow_found_by_the_user(scaler: GradScaler, optimizers: Sequence[Any], device: torch.device) -> Tensor | None:
    """A value that is not finite if the user's own `unscale_` met an overflow on this rank."""
    statuses = amp.statuses(scaler)
    theirs = [statuses[id(each)] for each in optimizers if id(each) in statuses and not statuses[id(each)].is_ours]
    overflows = [overflow for status in theirs for overflow in status.overflows]
    if not overflows:
        return None
    found = torch.zeros(1, dtype=torch.float64, device=float64_device(device))
    for overflow in overflows:
        found = found.masked_fill(dtensor.local(overflow).to(found.device) > 0, math.inf)
    return found
