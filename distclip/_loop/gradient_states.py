"""Whether each gradient has a scaler's loss scale, and which. The scaler cannot tell: an update wipes its notes.

    a pass reaches it           ->  NEW, with the pass's scale. If it adds to unscaled values: MIXED.
    the scaler unscales it      ->  UNSCALED
    a clipping call sees it     ->  CLIPPED
    an optimizer steps on it    ->  STEPPED

A change in place between two events is an edit, and keeps the status. Gradients can also come without a pass, as master
weights' do; `_has_come_without_a_pass` tells those from edits.

Following a pass costs a look at every gradient. So between its steps, a scaler ignores other models' passes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from distclip._kernels import HostCopy, has_values
from distclip._loop import watched
from distclip._loop.events import LossScale, Pass
from distclip._loop.snapshots import GradientId, gradient_ids, gradients_of, peaks


class Status(Enum):
    NEW = auto()
    UNSCALED = auto()
    CLIPPED = auto()
    STEPPED = auto()
    # These cannot be used. The value is the error.
    MIXED = (
        "A backward pass has added to gradients that were unscaled already, so no one factor can unscale them. "
        "Clip once, after the last backward pass of a step, and zero all the gradients that the call sees "
        "before the next pass, also after a step that you drop."
    )
    MIXED_SCALES = (
        "The loss scale changed while these gradients were being accumulated, so no one factor can unscale them. "
        "Update the scaler only between accumulations, or give this model a scaler of its own."
    )
    INTERRUPTED = (
        "An exception came while these gradients were being unscaled, so some may be and some not; "
        "zero them and run the backward pass again."
    )

    @property
    def is_spoiled(self) -> bool:
        return isinstance(self.value, str)


class Origin(Enum):
    SCALED_PASS = auto()  # one that started from a scaled loss
    PASS = auto()
    ASSIGNED = auto()  # A pass was watched, and did not make it.
    UNKNOWN = auto()


@dataclass(eq=False)
class Unscaling:
    """One clipping call's."""

    scale: LossScale  # the scaler's at that time
    overflow: Tensor | None = None  # what its ranks have agreed on


class GradientState(NamedTuple):
    """The gradients of one event share one, which keeps an event cheap."""

    status: Status
    scale: LossScale  # that a NEW gradient has. Otherwise, the scaler's at the time of the event.
    origin: Origin
    losses: int  # how many had been scaled by then
    call: Unscaling | None = None  # the latest that has seen this gradient, or an earlier one of its parameter
    stepped_by: int | None = None  # the id of an optimizer


class _BeforePass(NamedTuple):
    params: list[Tensor]
    gradients: list[GradientId | None]
    suspects: list[int]  # the ids of the parameters whose gradients the pass must not add to, unless they are zero
    peaks: HostCopy | None  # of the suspects


class GradientStates:
    """For one scaler. It knows parameters by their ids, and keeps none of them, nor any gradient, alive.

    Attributes:
        scale: The scaler's present one.
    """

    def __init__(self, scale: LossScale) -> None:
        self.scale = scale
        self._has_unmarked_passes = False  # whether some may have its scale, and start from none of its losses
        self._states: dict[int, GradientState] = {}
        self._gradients: dict[int, GradientId | None] = {}  # as the last event left them
        self._losses = 0
        self._scale_of_last_loss: LossScale | None = None
        self._scale_of_last_pass = scale
        self._scale_last_read: LossScale | None = None
        self._before: dict[Pass, _BeforePass] = {}
        self._watched: set[int] = set()  # in the last pass
        self._unwatched: set[int] = set()  # in some pass since their last event
        self._unreduced: dict[int, LossScale] = {}  # the scale of what a wrapper accumulates out of sight
        self._peaks: dict[int, tuple[Tensor, int]] = {}  # as their pass left them, with the index in that vector

    def state_of(self, param: Tensor) -> GradientState | None:
        return self._states.get(id(param))

    def states_of(self, params: list[Tensor]) -> list[GradientState | None]:
        return list(map(self._states.get, map(id, params)))

    # Transitions

    def loss_scaled(self) -> None:
        self._losses += 1
        self._scale_of_last_loss = self.scale

    def scale_read(self) -> None:
        """The script may scale a loss by hand."""
        self._has_unmarked_passes = True
        self._scale_last_read = self.scale

    def unmarked_pass_began(self) -> None:
        """If the script has read the scale, and the scaler has applied it to no loss, this pass is taken to have it."""
        if self._scale_last_read is self.scale and self._scale_of_last_loss is not self.scale:
            self.loss_scaled()

    def pass_began(self, backward: Pass, scale: LossScale, may_be_scaled: bool) -> None:
        if not may_be_scaled and self._is_idle():
            return
        clipped = watched.of_clippers()
        by_id = watched.all_parameters(clipped)
        self._note_unwatched(set(by_id))
        for local in clipped:
            if not local.is_plain and local.unreduced(clips=False):
                self._unreduced = dict.fromkeys(local.ids, self._scale_of_last_pass) | self._unreduced
        params = [*by_id.values()]
        grads = gradients_of(params)
        present = [key for key, grad in zip(by_id, grads, strict=True) if grad is not None]
        suspects = [key for key in present if key in self._states and _is_suspect(self._states[key], scale)]
        values = peaks([by_id[key] for key in suspects]) if suspects else None
        # The copy starts before the pass, so that a wait for it at the end does not wait for the pass.
        copy = HostCopy([values]) if values is not None and has_values(values) else None
        self._before[backward] = _BeforePass(params, gradient_ids(grads), suspects, copy)

    def pass_ended(self, backward: Pass, scale: LossScale, keeps_peaks: bool) -> None:
        """With `keeps_peaks`, `still_scaled` can notice a write that the version counter misses."""
        before = self._before.pop(backward, None)
        if before is None:
            return
        after = gradient_ids(gradients_of(before.params))
        reached = {
            id(param): new
            for param, old, new in zip(before.params, before.gradients, after, strict=True)
            if new is not None and (old is None or old.memory is not new.memory or old.version != new.version)
        }
        spoiled = self._spoiled(before, reached.keys(), scale)
        origin = Origin.SCALED_PASS if scale is backward.loss_scale else Origin.PASS
        if origin is Origin.PASS and reached:
            self._has_unmarked_passes = True
        self._move([*reached], lambda old: GradientState(Status.NEW, scale, origin, self._losses, old and old.call))
        self._states.update({key: self._states[key]._replace(status=status) for key, status in spoiled.items()})
        self._gradients.update(reached)
        self._scale_of_last_pass = scale
        if keeps_peaks and reached and origin is Origin.SCALED_PASS:
            values = peaks([param for param in before.params if id(param) in reached])
            self._peaks.update({key: (values, index) for index, key in enumerate(reached)})
        elif not keeps_peaks:
            self._peaks = {}

    def unscaled_by_the_scaler(self, params: list[Tensor]) -> None:
        def unscaled(old: GradientState | None) -> GradientState:
            return GradientState(
                Status.UNSCALED, self.scale, Origin.UNKNOWN if old is None else old.origin, self._losses
            )

        self._move([*map(id, params)], unscaled)
        self.remember(params)

    def clipping(self, params: list[Tensor], scaled: list[Tensor], call: Unscaling) -> None:
        """A call is about to unscale those that are `scaled`. `unscaled` follows if it gets to the end."""

        def seen(old: GradientState | None) -> GradientState:
            if old is not None and old.status is Status.STEPPED:
                return old._replace(call=call)
            return GradientState(
                Status.CLIPPED, self.scale, Origin.UNKNOWN if old is None else old.origin, self._losses, call
            )

        def interrupted(old: GradientState | None) -> GradientState:
            origin = old.origin if old is not None and old.status is Status.NEW else Origin.ASSIGNED
            return GradientState(Status.INTERRUPTED, self.scale, origin, self._losses, call)

        keys = [*map(id, scaled)]
        unknown = [key for key in keys if key not in self._states and key not in self._watched]
        self._move(keys, interrupted)
        self._move(unknown, lambda old: interrupted(old)._replace(origin=Origin.UNKNOWN))
        if len(scaled) < len(params):
            self._move([*set(map(id, params)).difference(keys)], seen)

    def unscaled(self, scaled: list[Tensor]) -> None:
        self._change([*map(id, scaled)], status=Status.CLIPPED)

    def stepped(self, params: list[Tensor], optimizer: object) -> None:
        keys = [key for key in map(id, params) if key in self._states]

        def stepped(old: Any) -> Any:
            is_spoiled = old.status.is_spoiled
            return (
                old if is_spoiled else old._replace(status=Status.STEPPED, scale=self.scale, stepped_by=id(optimizer))
            )

        self._move(keys, stepped)

    def rescaled(self, params: list[Tensor]) -> None:
        """These NEW gradients now have the present scale."""
        new = GradientState(Status.NEW, self.scale, Origin.UNKNOWN, self._losses)
        self._move([*map(id, params)], lambda old: new if old is None else old._replace(scale=self.scale))
        self.remember(params)

    def remember(self, params: list[Tensor]) -> None:
        """Later changes to these gradients are no longer distclip's or the scaler's."""
        self._gradients.update(zip(map(id, params), gradient_ids(gradients_of(params)), strict=True))

    def _move(self, keys: list[int], transition: Callable[[GradientState | None], GradientState]) -> None:
        old = list(map(self._states.get, keys))
        if old and old.count(old[0]) == len(old):  # As nearly always, they have shared all their events.
            self._states.update(dict.fromkeys(keys, transition(old[0])))
        else:
            new = {key: transition(state) for key, state in dict(zip(map(id, old), old, strict=True)).items()}
            self._states.update(zip(keys, map(new.__getitem__, map(id, old)), strict=True))
        if self._unwatched:
            self._unwatched.difference_update(keys)

    def _change(self, keys: list[int], **fields: Any) -> None:
        self._move(keys, lambda old: cast(GradientState, old)._replace(**fields))

    def _is_idle(self) -> bool:
        """Whether all its passes have been marked, all its gradients are used up, and no loss has been scaled since."""
        if self._has_unmarked_passes or self._scale_of_last_loss is None or not self._scale_of_last_loss.has_ended:
            return False
        return all(
            state.status is Status.STEPPED and state.scale.has_ended and state.origin is Origin.SCALED_PASS
            for state in self._distinct_states()
        )

    def _distinct_states(self) -> Collection[GradientState]:
        return {id(state): state for state in self._states.values()}.values()

    def _note_unwatched(self, ids: set[int]) -> None:
        self._watched = ids
        for key in self._states.keys() - ids:
            gradient = self._gradients.get(key)
            if gradient is not None and gradient.memory() is not None:
                self._unwatched.add(key)
            else:
                for notes in (self._states, self._gradients, self._peaks, self._unreduced):
                    notes.pop(key, None)

    def _spoiled(self, before: _BeforePass, reached: Collection[int], scale: LossScale) -> dict[int, Status]:
        """The gradients that the pass has added to, and that had another scale or none."""
        is_other = functools.cache(lambda old: old is not scale and _differ(old.value(), scale.value()))
        spoiled = {}
        for key in [key for key in self._unreduced if key in reached]:
            if is_other(self._unreduced.pop(key)):
                spoiled[key] = Status.MIXED_SCALES
        if before.peaks is None or not any(key in reached for key in before.suspects):
            return spoiled
        for key, peak in zip(before.suspects, *before.peaks.lists(), strict=True):
            state = self._states[key]
            if key not in reached or peak == 0:
                continue
            if state.status is not Status.NEW:
                spoiled[key] = state.status if state.status.is_spoiled else Status.MIXED
            elif is_other(state.scale):
                spoiled[key] = Status.MIXED_SCALES
        return spoiled

    # Questions

    def by_scale(
        self, params: list[Tensor], optimizers: Sequence[Optimizer], may_be_replaced: bool = False
    ) -> dict[LossScale, list[Tensor]]:
        """The parameters whose gradients are scaled. It raises if that cannot be told of one."""
        params = [param for param, grad in zip(params, gradients_of(params), strict=True) if grad is not None]
        states = self.states_of(params)
        first = states[0] if states else None
        if first is not None and first.status is Status.NEW and states.count(first) == len(states):
            return {first.scale: params}
        is_replay = _is_replay(states, optimizers)
        scaled: dict[LossScale, list[Tensor]] = {}
        spoiled: dict[Status, list[Tensor]] = {}
        for param, state in zip(params, states, strict=True):
            if state is not None and state.status is Status.NEW:
                scaled.setdefault(state.scale, []).append(param)
            elif state is not None and state.status.is_spoiled:
                spoiled.setdefault(state.status, []).append(param)
            elif state is None or (is_replay and state.scale.has_ended) or self._has_come_without_a_pass(param, state):
                has_new_loss = state is None or self._losses > state.losses
                scaled.setdefault((has_new_loss and self._scale_of_last_loss) or self.scale, []).append(param)
            elif not may_be_replaced:
                self._refuse_doubt(param, state)
        for status, some in spoiled.items():
            if peaks(some).any():  # They may have been zeroed since.
                raise RuntimeError(status.value)
            scaled.setdefault(self.scale, []).extend(some)
        return scaled

    def _has_come_without_a_pass(self, param: Tensor, state: GradientState) -> bool:
        known = self._gradients.get(id(param))
        if known is None or (id(param) in self._unwatched and not known.is_same(param.grad)):
            return True
        if known.is_unchanged(param.grad):
            return False
        if state.status is Status.STEPPED and state.scale.has_ended:
            return True
        # A step was dropped. A stage of a pipeline may never see a loss.
        has_new_loss = self._losses > state.losses or not self._losses
        is_used_up = state.status is Status.STEPPED or state.scale.has_ended
        return has_new_loss and (state.origin is Origin.ASSIGNED or (state.origin is Origin.UNKNOWN and is_used_up))

    def _refuse_doubt(self, param: Tensor, state: GradientState) -> None:
        known = self._gradients[id(param)]
        assert known is not None
        if id(param) in self._unwatched and not known.is_unchanged(param.grad):
            raise RuntimeError(
                f"A gradient of shape {tuple(param.shape)} has changed in a backward pass that no Clipper watched, so "
                "it may or may not be scaled. Keep one Clipper for the whole run, or give each its optimizer."
            )
        # After their own `unscale_`, users may do anything to the gradients, as with torch alone.
        if not known.is_same(param.grad) and (state.status is not Status.UNSCALED or state.scale.has_ended):
            raise RuntimeError(
                f"A gradient of shape {tuple(param.shape)} was replaced after distclip had unscaled it, with no "
                "backward pass since, so it may or may not be scaled. Change gradients in place, or before clipping."
            )

    def still_scaled(self, params: list[Tensor]) -> bool:
        """Whether a gradient is certain to have the scale. One that was written may have been unscaled by hand."""
        untouched = [
            param
            for param, state in zip(params, self.states_of(params), strict=True)
            if state is not None and state.status is Status.NEW and state.origin is Origin.SCALED_PASS
            if (known := self._gradients[id(param)]) is not None and known.is_unchanged(param.grad)
        ]
        if not untouched or not all(id(param) in self._peaks for param in untouched):
            return bool(untouched)
        now = peaks(untouched)  # A write through `.data` shows only in the values.
        then = torch.stack(
            [values[index].to(now.device) for values, index in map(self._peaks.__getitem__, map(id, untouched))]
        )
        return not has_values(now) or bool(((now == then) & (now > 0) & (now < math.inf)).any())

    def with_an_old_scale(self) -> set[int]:
        """The ids of the parameters that are known to be scaled by this scaler, and before its last update."""
        old = {
            id(state)
            for state in self._distinct_states()
            if state.status is Status.NEW
            and state.scale.has_ended
            and (state.origin is Origin.SCALED_PASS or state.call)
        }
        return {key for key, state in self._states.items() if id(state) in old} if old else set()


def _is_suspect(state: GradientState, scale: LossScale) -> bool:
    return not (state.status is Status.NEW and state.scale is scale)


def _differ(one: Tensor, other: Tensor) -> bool:
    return has_values(one) and not torch.equal(one, other)


def _is_replay(states: list[GradientState | None], optimizers: Sequence[Optimizer]) -> bool:
    """Whether an optimizer is back after its step and an update, with no pass. A CUDA graph leaves no other trace."""
    known = [state for state in states if state is not None]
    if any(state.status is Status.NEW for state in known):
        return False
    used_up = [state for state in known if state.status is Status.STEPPED and state.scale.has_ended]
    if not optimizers:
        return len(used_up) == len(known)
    return not {state.stepped_by for state in used_up}.isdisjoint(map(id, optimizers))
