"""This tracks what has happened to each gradient since it was last zero, by the id of its parameter.

a pass reaches it           ->  made. If a call had clipped it, that call is overtaken. If a step had used it: stale.
a call clips it             ->  pending
an optimizer steps on it    ->  used, and its calls have their fate
it is found to be zero      ->  forgotten
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from torch import Tensor

from distclip._diagnose.watch.observations import SeenCall
from distclip._diagnose.watch.scaled_gradients import ScaledGradients
from distclip._history.format import Fate
from distclip._kernels import HostCopy
from distclip._step.snapshots import GradientId, are_equal, gradient_ids, gradients_of, peaks


class _Pending(NamedTuple):
    params: set[int]  # No optimizer has had their gradients yet.
    overtaken: set[int]  # A later pass has added to these.


class GradientStates:
    """Values decide whether a gradient has been zeroed, since a write through `.data` leaves no other trace."""

    def __init__(self) -> None:
        self.made: set[int] = set()  # A backward pass has made them.
        self.stale: set[int] = set()  # They hold what an earlier step has used.
        self.scaled = ScaledGradients()
        self._used: set[int] = set()
        self._pending: dict[SeenCall, _Pending] = {}
        self._last_seen: dict[int, GradientId] = {}
        self._before_pass: dict[int, GradientId] = {}
        self._suspects: tuple[list[int], HostCopy] | None = None

    # Transitions

    def pass_began(self, params: list[Tensor]) -> None:
        self._before_pass = identities(params)
        self._forget(self._last_seen.keys() - self._before_pass.keys())
        known = self._used | self.clipped() | self.scaled.unscaled_ids
        suspects = [param for param in params if id(param) in known and id(param) in self._before_pass]
        # The copy begins before the pass, so that a wait for it at the end does not wait for the pass.
        self._suspects = ([*map(id, suspects)], HostCopy([peaks(suspects)])) if suspects else None

    def pass_ended(self, params: list[Tensor]) -> set[int]:
        """Returns the parameters that it has reached."""
        if self._suspects is not None:
            keys, copy = self._suspects
            self._forget({key for key, peak in zip(keys, *copy.lists(), strict=True) if peak == 0})
        now = identities(params)
        reached = {key for key, identity in now.items() if not are_equal(identity, self._before_pass.get(key))}
        self._last_seen.update({key: now[key] for key in reached})
        self.made |= reached
        self.stale |= reached & self._used
        for pending in self._pending.values():
            pending.overtaken.update(reached & pending.params)
        return reached

    def remember(self, params: list[Tensor]) -> None:
        """Note these gradients as an event has left them, for `changed` and `replaced`."""
        self._last_seen.update(identities(params))

    def clip(self, call: SeenCall, params: Iterable[int]) -> None:
        self._pending[call] = _Pending(set(params), set())

    def receive(self, params: set[int]) -> list[SeenCall]:
        """An optimizer has got these. Returns the calls that had clipped them."""
        calls = [call for call, pending in self._pending.items() if not params.isdisjoint(pending.params)]
        for call in calls:
            # What one optimizer has found wrong with a call stays, whatever the next one receives.
            if call.site.fate not in (Fate.EARLY, Fate.LATE):
                is_early = not params.isdisjoint(self._pending[call].overtaken)
                call.site = call.site._replace(fate=Fate.EARLY if is_early else Fate.RECEIVED)
        return calls

    def came_late(self, call: SeenCall) -> None:
        """The optimizer had updated the weights before this call."""
        call.site = call.site._replace(fate=Fate.LATE)
        self._pending.pop(call, None)

    def use(self, params: set[int]) -> None:
        self._used |= params & self.made
        self.stale -= params
        self.scaled.forget(params)
        self._drop_from_calls(params)

    def _forget(self, params: set[int]) -> None:
        if params:
            self.made -= params
            self.stale -= params
            self._used -= params
            self.scaled.forget(params)
            self._drop_from_calls(params)
            self._last_seen = {key: identity for key, identity in self._last_seen.items() if key not in params}

    def _drop_from_calls(self, params: set[int]) -> None:
        for call, pending in [*self._pending.items()]:
            pending.overtaken.difference_update(pending.params & params)
            pending.params.difference_update(pending.params & params)
            if not pending.params:
                del self._pending[call]

    # Questions

    def clipped(self) -> set[int]:
        return set[int]().union(*(pending.params for pending in self._pending.values()))

    def changed(self, params: Collection[Tensor]) -> list[Tensor]:
        """Those whose gradients are gone since the last event, or were written as far as torch has counted."""
        now = identities([*params])
        return [param for param in params if not are_equal(now.get(id(param)), self._last_seen.get(id(param)))]

    def still_scaled(self, params: list[Tensor]) -> set[int]:
        """The ids of those that are certain to have the loss scale. Once all were written, it may be gone."""
        scaled = [param for param in params if id(param) in self.scaled.ids]
        changed = set(map(id, self.changed(scaled)))
        untouched = [param for param in scaled if id(param) not in changed and param.grad is not None]
        if self.scaled.have_their_values(untouched):
            return set(map(id, scaled))
        self.scaled.ids.difference_update(map(id, scaled))
        return set()

    def replaced(self, params: list[Tensor]) -> set[int]:
        """Those whose gradients lie in other memory than at the last event."""
        now = identities(params)
        return {
            key for key in now.keys() & self._last_seen.keys() if now[key].memory is not self._last_seen[key].memory
        }


def identities(params: list[Tensor]) -> dict[int, GradientId]:
    """By the id of each parameter that has a gradient."""
    pairs = zip(params, gradient_ids(gradients_of(params)), strict=True)
    return {id(param): identity for param, identity in pairs if identity is not None}
