"""Whether a watched script's clipping calls reach the gradients that its optimizers then step with."""

from __future__ import annotations

from collections.abc import Callable

Version = tuple[int, int]  # the id of a gradient, and its count of writes


class Timeline:
    """It is told of passes, calls and optimizer steps in their order. Parameters are ids, and calls their lines.

    Args:
        remark: Takes the name of a mistake, which `findings` puts into words, and the line of the call.
    """

    def __init__(self, remark: Callable[[str, str], None]) -> None:
        self._remark = remark
        self.last_call = ""
        self.clipped: set[int] = set()  # These three last until the parameters' optimizer has stepped.
        self._grown: set[int] = set()  # those that a backward pass has reached since they were clipped
        self._waiting: dict[str, set[int]] = {}  # the calls that no optimizer has made use of yet
        self._unheld: dict[int, Version] = {}  # the gradients that the last call found without an optimizer
        self._open_step()

    def _open_step(self) -> None:
        self.reached: set[int] = set()  # by the step's backward pass
        self.stepped: set[int] = set()
        self._stepped_unclipped: set[int] = set()
        self._has_an_unclipped_optimizer = False
        self._calls: set[str] = set()
        self._idle_calls: list[str] = []
        self._late: dict[str, set[int]] = {}

    def note_pass(self, reached: set[int]) -> None:
        self.reached = reached
        self._grown |= reached & self.clipped

    def note_if_late(self, where: str, params: set[int]) -> None:
        """The call is late if they have stepped unclipped, and do not step again before the next pass."""
        if late := params & self._stepped_unclipped:
            self._late.setdefault(where, set()).update(late)

    def note_idle_call(self, where: str) -> None:
        """Its parameters have neither gradients nor an optimizer."""
        self._idle_calls.append(where)

    def note_call(self, where: str, params: set[int], held: set[int], unheld: dict[int, Version]) -> None:
        """Optimizers have the `held` ones of the `params`. The others' gradients are `unheld`."""
        if held and unheld and held.isdisjoint(self.clipped):
            # An optimizer's zero_grad() does not reach these, so each step may add to the last one's.
            pairs = [(self._unheld[key], new) for key, new in unheld.items() if key in self._unheld]
            if pairs and all(old[0] == new[0] and old[1] < new[1] for old, new in pairs):
                self._remark("piling_up", where)
            self._unheld = unheld
        self.clipped |= params
        self._grown -= params
        self._waiting.setdefault(where, set()).update(params)
        self._calls.add(where)
        self.last_call = where

    def note_update(self, params: set[int], unclipped: set[int], is_sure: bool) -> None:
        """An optimizer has stepped, or may have. The `unclipped` ones of its `params` have gradients."""
        self.stepped |= params
        self._stepped_unclipped |= unclipped
        self._late = {where: late for where, known in self._late.items() if (late := known - params)}
        if served := [where for where, known in self._waiting.items() if not known.isdisjoint(params)]:
            if is_sure and not params.isdisjoint(self._grown):
                self._remark("too_early", served[-1])
            self._waiting = {where: known for where, known in self._waiting.items() if where not in served}
        self._grown -= params
        if is_sure and unclipped and params.isdisjoint(self.clipped):
            # Master weights are clipped through the model's own, and get their gradients from no pass.
            self._has_an_unclipped_optimizer |= not unclipped.isdisjoint(self.reached)
            if self._idle_calls and not self.clipped:
                self._remark("no_gradients", self._idle_calls[0])

    def close_step(self, by_a_pass: bool) -> None:
        """Unless a pass ends the step, the script may have been stopped between two optimizers."""
        for where in self._late:
            self._remark("late", where)
        if by_a_pass and self._has_an_unclipped_optimizer:
            for where in sorted(self._calls & self._waiting.keys()):
                self._remark("other_parameters", where)
        self.clipped -= self.stepped
        self._open_step()
