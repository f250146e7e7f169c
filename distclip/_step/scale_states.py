"""Whether each gradient still has a scaler's loss scale. The scaler cannot tell, since an update wipes its notes.

    SCALED     It is new. A clipping call, or the scaler, divides it by the scale. This is the default.
    UNSCALED   One of those has done so, and the next leaves it as it is.
    USED       An optimizer has stepped on it, or skipped it. It counts as scaled, as in torch.

When the pass of a scaled loss begins, gradients that are gone or zero lose their state. If it then adds to an unscaled
or a used one, no one factor can unscale the sum, and the next call that sees it raises.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, cast

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from distclip._kernels import HostCopy, has_values
from distclip._step.snapshots import (
    GradientId,
    any_nonzero,
    are_equal,
    gradient_ids,
    gradients_of,
    peaks,
    with_gradients,
)

ADDED_TO = (
    "A backward pass has added to the gradient of {name}, which was unscaled already, so no one factor can unscale it. "
    "Clip once, after the last backward pass of a step, and zero all the gradients that the call sees before the next "
    "pass, also after a step that you drop. If no optimizer holds that parameter, freeze it with requires_grad_(False)."
)
SCALE_CHANGED = (
    "The loss scale changed while the gradient of {name} was being accumulated, so no one factor can unscale it. "
    "Update the scaler only between accumulations, or give this model a scaler of its own."
)
INTERRUPTED = (
    "An exception came while the gradient of {name} was being unscaled, so it may or may not be scaled. "
    "Zero the gradients, and run the backward pass again."
)
_REPLACED = (
    "The gradient of {name} was replaced after distclip had unscaled it, with no step since, so it may or may not be "
    "scaled. Change gradients in place, or before clipping."
)
_CHANGED_UNSEEN = (
    "The gradient of {name} was unscaled and not stepped on, and a pass that distclip could not see may have come "
    "since, so it may or may not be scaled. Set it to None before the next backward pass, or freeze that parameter if "
    "no optimizer holds it."
)


class State(Enum):
    SCALED = auto()
    UNSCALED = auto()
    USED = auto()


@dataclass(eq=False)
class Unscaling:
    """One clipping call's unscaling, with the `overflow` that its ranks have agreed on."""

    overflow: Tensor | None = None


class Note(NamedTuple):
    """What is known of a gradient. The gradients of one event share a note, which keeps an event cheap."""

    state: State
    iteration: int | None  # The count of the scaler's updates at the time, or None if a pass may have come unseen.
    is_from_a_loss: bool = False  # The pass of a scaled loss has made it, so the next such pass will be seen too.
    call: Unscaling | None = None  # The clipping call that has unscaled it.
    fault: str | None = None  # The error for a call that finds it.


class _BeforePass(NamedTuple):
    gradients: dict[int, GradientId | None]
    unscaled: list[int]  # The pass must not add to these, unless they are zero.
    peaks: HostCopy | None


class ScaleStates:
    """The states under one scaler. It knows parameters by their ids, and keeps no tensor and no scaler alive.

    Attributes:
        iteration: How often the scaler has been updated.
        running_pass: It gives `None` unless the pass of a scaled loss is running.
    """

    def __init__(self, scaler: GradScaler) -> None:
        self.iteration = 0
        self.running_pass: Callable[[], object] = lambda: None
        self._scaler = weakref.ref(scaler)
        self._notes: dict[int, Note] = {}
        self._gradients: dict[int, GradientId | None] = {}  # As the last pass or unscaling left them.
        self._before: _BeforePass | None = None

    @property
    def scaler(self) -> GradScaler:
        return cast(GradScaler, self._scaler())

    @property
    def is_in_a_pass(self) -> bool:
        return self.running_pass() is not None

    def notes_on(self, params: Iterable[Tensor]) -> list[Note | None]:
        return list(map(self._notes.get, map(id, params)))

    def calls_on(self, params: list[Tensor]) -> set[Unscaling]:
        """The clipping calls that have unscaled any of these gradients."""
        return {note.call for note in set(self.notes_on(params)) if note is not None and note.call is not None}

    # Transitions

    def pass_began(self, params: list[Tensor]) -> None:
        """The pass of a scaled loss begins. `params` are all that we may look at."""
        before = _ids_of_gradients(params)
        kept = {key: self._notes[key] for key, now in before.items() if now and self._keeps_its_state(key, now)}
        for key in self._notes.keys() - before.keys():  # The pass may add to these unseen.
            gradient = self._gradients.get(key)
            if gradient is not None and gradient.memory() is not None:
                kept[key] = self._notes[key]._replace(is_from_a_loss=False)
        unscaled = [key for key, note in kept.items() if note.state is not State.SCALED]
        for key in unscaled:
            if not kept[key].is_from_a_loss:
                kept[key] = kept[key]._replace(iteration=None)
        self._notes = kept
        self._gradients = {key: self._gradients.get(key) for key in kept}

        suspects = set(unscaled)
        watched = [param for param in params if id(param) in suspects] if suspects else []
        values = peaks(watched) if watched else None
        # The copy starts before the pass, so that a wait for it at the end does not wait for the pass.
        copy = HostCopy([values]) if values is not None and has_values(values) else None
        self._before = _BeforePass(before, [*map(id, watched)], copy)

    def _keeps_its_state(self, key: int, now: GradientId) -> bool:
        note = self._notes.get(key)
        known = self._gradients.get(key)
        is_replaced = known is not None and known.memory is not now.memory
        return note is not None and not (note.state is State.USED and is_replaced)

    def pass_ended(self, known_parameters: Callable[[], list[Tensor]]) -> None:
        """It does nothing if the latest pass has been ended before."""
        self.running_pass = lambda: None
        before = self._before
        self._before = None
        if before is None:
            return
        old = before.gradients
        after = _ids_of_gradients(known_parameters())
        reached = {key: now for key, now in after.items() if now and not (old.get(key) and are_equal(old[key], now))}
        spoiled = {}
        if before.peaks is not None and not reached.keys().isdisjoint(before.unscaled):
            for key, peak in zip(before.unscaled, *before.peaks.lists(), strict=True):
                if key in reached and peak != 0:
                    note = self._notes[key]
                    spoiled[key] = note._replace(fault=note.fault or ADDED_TO)
        self._notes |= dict.fromkeys(reached, Note(State.SCALED, self.iteration, is_from_a_loss=True))
        self._notes |= spoiled
        self._gradients |= reached

    def pass_came_unseen(self, params: list[Tensor]) -> None:
        """A pass that starts from no scaled loss has come between a call and its step."""
        notes = zip(params, self.notes_on(params), strict=True)
        unscaled = [param for param, note in notes if note is not None and note.state is State.UNSCALED]
        self._move(unscaled, lambda old: old._replace(iteration=None, is_from_a_loss=False))

    def unscaled(self, params: list[Tensor], call: Unscaling | None) -> None:
        """A clipping `call` has unscaled these, or else the scaler has. `remember` follows the last write."""
        self._move(params, lambda old: Note(State.UNSCALED, self.iteration, old.is_from_a_loss, call))

    def used(self, params: list[Tensor]) -> None:
        self._move(params, lambda old: old._replace(state=State.USED, iteration=self.iteration, call=None))

    def spoil(self, params: list[Tensor], fault: str) -> None:
        self._move(params, lambda old: old._replace(state=State.UNSCALED, fault=fault))

    def remember(self, params: list[Tensor]) -> None:
        """Later changes to these gradients are the script's, and no longer ours or the scaler's."""
        self._gradients |= _ids_of_gradients(params)

    def _move(self, params: list[Tensor], transition: Callable[[Note], Note]) -> None:
        old = self.notes_on(params)
        default = Note(State.SCALED, self.iteration)
        if old and old.count(old[0]) == len(old):  # This usual case needs no hash of each note.
            self._notes |= dict.fromkeys(map(id, params), transition(old[0] or default))
        else:
            new = {note: transition(note or default) for note in set(old)}
            self._notes.update(zip(map(id, params), map(new.__getitem__, old), strict=True))

    # Questions

    def scaled_among(
        self, params: list[Tensor], name_of: Callable[[Tensor], str], may_be_replaced: bool = False
    ) -> list[Tensor]:
        """The parameters whose gradients must be divided by the scale. It raises if that cannot be told of one."""
        params = with_gradients(params)
        notes = self.notes_on(params)
        if notes and notes.count(notes[0]) == len(notes) and _counts_as_scaled(notes[0]):
            return params
        spoiled = [param for param, note in zip(params, notes, strict=True) if note and note.fault]
        if any_nonzero(spoiled):  # Otherwise they have been zeroed since.
            culprit = spoiled[int((peaks(spoiled) != 0).nonzero()[0])]
            raise RuntimeError(str(self._notes[id(culprit)].fault).replace("{name}", name_of(culprit)))
        return [
            param
            for param, note in zip(params, notes, strict=True)
            if note is None
            or note.fault
            or _counts_as_scaled(note)
            or self._is_new(param, note, name_of, may_be_replaced)
        ]

    def _is_new(self, param: Tensor, note: Note, name_of: Callable[[Tensor], str], may_be_replaced: bool) -> bool:
        """Whether a gradient that was unscaled has given way to a new one, with no step in between."""
        known = self._gradients.get(id(param))
        if known is None:
            return True
        if known.is_unchanged(param.grad):
            return False
        is_in_place = known.is_same(param.grad)
        is_this_iteration = note.iteration == self.iteration
        if not (note.is_from_a_loss or is_this_iteration):
            # Its passes cannot be seen, and the scaler has moved on.
            if is_in_place:
                raise RuntimeError(_CHANGED_UNSEEN.replace("{name}", name_of(param)))
            return True
        # After their own `unscale_`, users may do anything to the gradients, as with torch alone.
        is_the_users = note.call is None and is_this_iteration
        if not (is_in_place or is_the_users or may_be_replaced):
            raise RuntimeError(_REPLACED.replace("{name}", name_of(param)))
        return False

    def refuse_stale_gradients(
        self, params: list[Tensor], stepped: list[Tensor], name_of: Callable[[Tensor], str]
    ) -> None:
        """A CUDA graph's replay leaves no trace. Used gradients then count as new, and the others are in doubt."""
        if len(params) == len(stepped):
            return
        if not any(note and note.state is State.USED for note in self.notes_on(with_gradients(stepped))):
            return
        for param, note in zip(params, self.notes_on(params), strict=True):
            is_earlier = note is not None and note.state is State.UNSCALED and note.iteration != self.iteration
            if is_earlier and self._is_unchanged(param):
                raise RuntimeError(_CHANGED_UNSEEN.replace("{name}", name_of(param)))

    def as_their_pass_left_them(self, params: list[Tensor]) -> list[Tensor]:
        """Those that certainly have the scale. One that was written since may have been unscaled by hand."""
        pairs = zip(params, self.notes_on(params), strict=True)
        return [param for param, note in pairs if note and note.state is State.SCALED and self._is_unchanged(param)]

    def _is_unchanged(self, param: Tensor) -> bool:
        known = self._gradients.get(id(param))
        return known is not None and known.is_unchanged(param.grad)

    def waiting(self, params: list[Tensor]) -> list[Tensor]:
        """Those whose gradients are scaled and have not had their step, if all their passes have the scale."""
        notes = self.notes_on(params)
        unsettled = {
            note
            for note in set(notes)
            if note is None
            or note.state is State.SCALED
            or (note.state is State.USED and note.iteration != self.iteration)
        }
        if not unsettled:
            return []
        params = with_gradients([param for param, note in zip(params, notes, strict=True) if note in unsettled])
        return [param for param in params if not self._is_left_from_its_step(param)]

    def _is_left_from_its_step(self, param: Tensor) -> bool:
        note = self._notes.get(id(param))
        known = self._gradients.get(id(param))
        if note is None or note.state is not State.USED or known is None:
            return False
        return note.is_from_a_loss and known.is_same(param.grad)


def _ids_of_gradients(params: list[Tensor]) -> dict[int, GradientId | None]:
    return dict(zip(map(id, params), gradient_ids(gradients_of(params)), strict=True))


def _counts_as_scaled(note: Note | None) -> bool:
    return note is None or (note.state is not State.UNSCALED and not note.fault)
