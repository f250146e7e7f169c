"""Unscale each gradient exactly once, and keep a scaler right while the user or a framework calls it.

`GradScaler.unscale_` cannot serve a clipping call: it judges each rank's gradients alone, so scales drift apart, and it
raises or hangs on mixed tensors and on ranks without gradients. So the call unscales, and wrappers on that one scaler
see to it that its `step` obeys a skip and unscales nothing a second time.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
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
from distclip._step.guard import (
    guard_of,
    install_guard,
    lifted_skip,
    pending_skip,
    refuse_second_step,
    skips_by_itself,
    stepping,
)
from distclip._step.loop import Loop
from distclip._step.optimizers import held, parameters_of
from distclip._step.scale_states import INTERRUPTED, SCALE_CHANGED, ScaleStates, State, Unscaling
from distclip._step.skipping import introduce
from distclip._step.snapshots import with_gradients
from distclip._step.wrapping import unwrap_method, wrap_method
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
        holds: How many callers are putting the updates off.
    """

    def __init__(self, scaler: GradScaler) -> None:
        self._scaler = weakref.ref(scaler)
        self.states = ScaleStates()
        self.is_passed = False
        self.expected: Members[Optimizer] = Members()
        self.backs_off = False
        self.owes_update = False
        self.holds = 0
        self._loops: Members[Loop] = Members()
        self._optimizers: Members[Optimizer] = Members()
        self._clipped: Members[Optimizer] = Members()  # Those whose gradients a call has ever unscaled.
        self._unscalings: dict[Hashable, object] = {}  # The token of each optimizer's last `unscale_` that was noted.
        self._running_pass: Callable[[], object] = lambda: None
        self._has_had_a_pass = False  # In this iteration.
        self._earlier_scale: Tensor | None = None  # That of the latest pass, if one update has come since.
        self._unscaled_earlier: set[Hashable] = set()  # Unknown optimizers that it had unscaled by that update.
        self._hidden: list[tuple[set[int], Tensor]] = []  # Accumulations in a wrapper at an update, with their scale.

    @property
    def scaler(self) -> GradScaler:
        return cast(GradScaler, self._scaler())

    # What it may look at

    def serve(self, loop: Loop) -> None:
        if loop not in self._loops:
            self._loops.add(loop)
            loop.scalers.add(self)
            weakref.finalize(loop, _release, self._scaler).atexit = False

    @property
    def is_needed(self) -> bool:
        return self.is_passed or any(True for _ in self._loops)

    def meet(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)
        guard_of(optimizer).scalers.add(self)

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
        for loss in scaled if isinstance(scaled, (list, tuple)) else [scaled]:
            if isinstance(loss, Tensor) and loss.grad_fn is not None and not hooks.is_transformed():
                cast(Any, loss.grad_fn).register_prehook(self._begin_pass)

    @property
    def is_in_a_pass(self) -> bool:
        return self._running_pass() is not None

    @never_compiled
    def _begin_pass(self, grads: object) -> None:
        if self.is_in_a_pass:  # It starts from several scaled losses.
            return
        self.end_pass()
        self._has_had_a_pass = True
        self.states.pass_began(self._known_parameters())
        self._running_pass = hooks.after_the_pass(self.end_pass)

    @never_compiled
    def end_pass(self) -> None:
        """The engine calls this. After a pass that has raised, the next event does."""
        self._running_pass = lambda: None
        if self.states.is_in_a_pass:
            self.states.pass_ended(self._known_parameters())

    def stepped(self, optimizer: Optimizer) -> None:
        self.end_pass()
        params = parameters_of(optimizer)
        self.states.used(params)
        self._hidden = [(ids, scale) for ids, scale in self._hidden if ids.isdisjoint(map(id, params))]

    # The wrappers. Each gets the scaler's own method, bound.

    def scale(self, scale: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        statuses = amp.statuses(self.scaler).values() if self.backs_off else ()
        if not self.holds and (self.owes_update or any(flag for each in statuses for flag in each.overflows)):
            self.scaler.update()
        scaled = scale(*args, **kwargs)
        self.hook_losses(scaled)
        return scaled

    def unscale_(self, unscale_: Callable[..., Any], /, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not self._concerns(optimizer):
            return unscale_(optimizer, *args, **kwargs)
        if self._unscale_the_rest(optimizer) is not None:
            return None
        result = unscale_(optimizer, *args, **kwargs)
        self.catch_up([optimizer])
        return result

    def step(self, step: Callable[..., Any], /, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not self._concerns(optimizer):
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
        unmet = self._unmet_unscalings()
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

    def _concerns(self, optimizer: Optimizer) -> bool:
        """Whether the scaler's call for this optimizer is any of our business. If so, get ready for it."""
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
        introduce(inner)
        refuse_second_step(inner)
        return True

    def _step_after_a_call(self, optimizer: Optimizer, overflow: Tensor, step: Callable[[], Any]) -> Any:
        has_stepped = False
        with lifted_skip(held(optimizer).inner) as skip:
            try:
                # The scaler hands this flag to a fused kernel.
                flag = overflow if skip is None else skip | overflow.to(skip.device)
                amp.set_status(self.scaler, id(optimizer), flag, stepped=False, for_step=True)
                # Only the last of these tests waits for the device.
                may_step = skip is None or skips_by_itself(optimizer, skip) or not skip
                result = step() if may_step else None
                has_stepped = True
            finally:
                # A skip by a rule is no overflow, and must not lower the scale.
                amp.set_status(self.scaler, id(optimizer), overflow, stepped=has_stepped)
        return result

    # A change of scale

    def _carry_over_(self, old_scale: Tensor) -> None:
        """Give the new scale to the gradients that wait for a later step."""
        passing = [loop for loop in self._loops if loop.scaler is self]
        waiting = self.states.waiting(self._known_parameters())
        if waiting:
            # A model whose call was not given this scaler may have another, or none.
            ours = set(map(id, self._parameters(passing, [])))
            others = [param for param in waiting if id(param) not in ours]
            certain = self.states.as_their_pass_left_them(others)
            self._rescale_([param for param in waiting if id(param) in ours] + certain, old_scale)
        for loop in self._loops:
            if loop.scaler is not self or loop.iteration != self.states.iteration:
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
        news = {
            key for key, each in statuses.items() if not each.is_ours and self._unscalings.get(key) is not each.token
        }
        if not news and not self._unscaled_earlier:
            return True
        for optimizer in [*optimizers, *self._optimizers]:
            key = id(optimizer)
            if key in news or key in self._unscaled_earlier:
                self._unscalings[key] = statuses[key].token if key in news else None
                news.discard(key)
                self._unscaled_earlier.discard(key)
                self.states.unscaled(parameters_of(optimizer), call=None)
                self.states.remember(parameters_of(optimizer))
        return not news

    def _unmet_unscalings(self) -> set[Hashable]:
        """The optimizers that the scaler has unscaled and not stepped, and that we have never seen."""
        statuses = amp.statuses(self.scaler)
        return {key for key, each in statuses.items() if not (each.is_ours or each.stepped or key in self._unscalings)}

    def scaled_among(self, params: list[Tensor], may_be_replaced: bool = False) -> list[Tensor]:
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
        notes = self.states.notes_on(params)
        if any(note is not None and note.call is not None for note in set(notes)):
            self._clipped.add(inner)
        if inner not in self._clipped:
            return None

        was_given = any(skip.was_given(inner) for skip in guard_of(inner).calls())
        scaled = self.scaled_among(params, may_be_replaced=was_given)
        renewed = set(map(id, scaled))
        outdated = {note.call for note in self.states.notes_on(scaled) if note is not None}
        calls = {note.call for note in set(notes) if note is not None and note.state is State.UNSCALED} - outdated
        agreed = {call: call.overflow for call in calls if call is not None and call.overflow is not None}
        is_ours = status is not None and status.is_ours
        if not agreed and len(renewed) == len(with_gradients(params)) and (renewed or not is_ours):
            if is_ours:  # It is left from a step that was dropped.
                amp.clear_status(scaler, id(optimizer))
            return None

        device = amp.loss_scale(scaler).device
        flags = [*agreed.values(), *(status.overflows if status is not None else ())]
        unchecked = [p for p, note in zip(params, notes, strict=True) if note is None or note.call not in agreed]
        if was_given and not scaled and flags:
            unchecked = []
        if unchecked:
            call = self.unscale_for_a_call_(params, scaled)
            self.states.remember(params)
            flags.append(~(largest(unchecked, device) < math.inf))
        overflow = torch.stack([dtensor.local(flag).to(device).any() for flag in flags]).any()
        if unchecked or not was_given:
            meshes = dict.fromkeys(param.device_mesh for param in unchecked if isinstance(param, DTensor))
            groups = [*amp.own_group(scaler), *(group for mesh in meshes for group in mesh.get_all_groups())]
            overflow = on_any_rank(overflow, groups)
        if unchecked:
            call.overflow = overflow
        amp.set_status(scaler, id(optimizer), overflow, stepped=False)
        return overflow

    def note_clipped(self, optimizer: Optimizer) -> None:
        self.meet(optimizer)
        self._clipped.add(optimizer)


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
    return _GIVEN[scaler]


def _release(reference: weakref.ref[GradScaler]) -> None:
    """A scaler that was only noticed loses our wrappers with the last clipper that has noticed it."""
    scaler = reference()
    if scaler is not None and scaler in _GIVEN and not _GIVEN[scaler].is_needed:
        del _GIVEN[scaler]
        for name in _METHODS:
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


@contextmanager
def holding_updates(scaler: GradScaler | None, then_update: bool = False) -> Iterator[None]:
    """Put off the updates made inside until every expected optimizer has stepped. An exception cancels them.

    The frameworks' wrappers update the scaler after each optimizer.
    """
    if scaler is None:
        yield
        return
    given = given_scaler(scaler)
    owed_before = given.owes_update
    given.holds += 1
    try:
        yield
    except BaseException:
        given.owes_update = owed_before
        raise
    finally:
        given.holds -= 1
    given.owes_update |= then_update
    stepped = {key for key, status in amp.statuses(scaler).items() if status.stepped}
    if given.owes_update and not given.holds and stepped >= set(map(id, given.expected)):
        given.owes_update = False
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
