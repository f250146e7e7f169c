"""This follows each optimizer's `step()`, and notes which gradients it receives and which calls had clipped them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from distclip._diagnose.watch.catalog import Catalog
from distclip._diagnose.watch.gradient_states import GradientStates, identities
from distclip._diagnose.watch.looks import Look, Rows, joined, look_at, scalar_copy
from distclip._diagnose.watch.observations import OptimizerInput, SeenCall
from distclip._diagnose.watch.open_step import OpenStep
from distclip._history.format import Mark
from distclip._kernels import HostCopy
from distclip._layout import dtensor
from distclip._step.optimizers import parameters_of
from distclip._step.snapshots import any_nonzero


class _InnerCall(NamedTuple):
    """A clipping call inside an optimizer's `step()`."""

    call: SeenCall
    params: list[Tensor]
    versions: dict[int, int]  # Each weight had been written so often before the call.


class _RunningStep(NamedTuple):
    """What was known when an optimizer's `step()` began."""

    rows: Rows
    look: Look
    calls: int  # The step had so many clipping calls.
    replaced: set[int]
    marks: Mark
    versions: dict[int, int]  # Each weight had been written so often.
    inner_calls: list[_InnerCall]  # This list grows while it runs.


class _IdleCall(NamedTuple):
    """A call that found no gradient."""

    params: set[int]
    passes: int  # The run had had so many backward passes.


class OptimizerSteps:
    """One optimizer's step may call another's. Each parameter then counts once, as the innermost received it."""

    def __init__(self, catalog: Catalog, gradients: GradientStates, remark: Callable[[str, str], None]) -> None:
        self._catalog = catalog
        self._gradients = gradients
        self._remark = remark
        self._running: dict[int, _RunningStep] = {}  # The keys are the optimizers' ids.
        self._idle_calls: dict[str, _IdleCall] = {}
        self._was_clipped: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        self._ever_clipped: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def was_clipped(self, optimizer: Optimizer) -> bool:
        """Whether a call had clipped its gradients in its last step."""
        return self._was_clipped.get(optimizer, False)

    def note_idle_call(self, where: str, params: set[int], step: OpenStep) -> None:
        self._idle_calls[where] = _IdleCall(params, step.passes)

    def pass_began(self) -> None:
        self._running = {}

    def note_call(self, call: SeenCall, params: list[Tensor]) -> None:
        """An optimizer may clip inside its own step."""
        for running in self._running.values():
            running.inner_calls.append(_InnerCall(call, params, _versions(params)))

    def begin(self, optimizer: Optimizer, step: OpenStep) -> None:
        """A subclass's step calls its base's, which matters only if it has clipped in between."""
        running = self._running.get(id(optimizer))
        if running is not None and running.calls == len(step.seen.calls):
            return
        self._catalog.add_optimizer(optimizer)
        params = [param for param in parameters_of(optimizer) if id(param) not in step.stepped]
        # Loading a distributed checkpoint takes a step on zeros, to make the optimizer's state.
        if not (step.seen.follows_a_pass or step.seen.before or any_nonzero(params)):
            return
        if params and hasattr(params[0], "summed_grad") and hasattr(params[0], "grad_sample"):
            self._remark("opacus", "")
        rows = self._catalog.rows(params)
        look = look_at(rows, step.seen.order)
        marks = Mark.NONE if self._gradients.scaled.mixed_ids.isdisjoint(map(id, params)) else Mark.MIXED
        if step.scaler is not None and _given_to_the_kernel(optimizer, "grad_scale") is not None:
            look.scaled = frozenset(rows)
        elif step.scaler is not None:
            look.scaled = step.still_scaled(rows)
            marks |= Mark.SCALED if look.scaled else Mark.NONE
        replaced = self._gradients.replaced(params)
        self._running[id(optimizer)] = _RunningStep(
            rows, look, len(step.seen.calls), replaced, marks, _versions(params), []
        )
        if not self._has_copies(optimizer, params, step) and not step.is_covered(optimizer):
            unsettled = {tensor: row for tensor, row in rows.items() if tensor not in step.settled}
            step.remark_on_partial(unsettled)
            step.take_as_before(unsettled, look)
            step.take_own_norms(unsettled, look)

    def end(self, optimizer: Optimizer, step: OpenStep) -> None:
        is_unseen = id(optimizer) not in self._running and id(optimizer) not in step.optimizers
        if is_unseen and any_nonzero(parameters_of(optimizer)):  # It has run a backward pass inside its step.
            self.begin(optimizer, step)
        if id(optimizer) not in self._running:
            return
        running = self._after_inner_calls(self._running.pop(id(optimizer)), step)
        counted = step.seen.used | step.seen.originals
        rows = {tensor: row for tensor, row in running.rows.items() if tensor not in counted}
        if rows:
            self._note_input(optimizer, running._replace(rows=rows), step)
        self._use_up(optimizer, step)

    def _after_inner_calls(self, running: _RunningStep, step: OpenStep) -> _RunningStep:
        """The optimizer has used what these calls left. A new look would show what its update has made of that."""
        left = []
        for call, params, at_the_call in running.inner_calls:
            was_updated = any(running.versions.get(key, version) != version for key, version in at_the_call.items())
            if was_updated and _versions(params) == at_the_call:
                self._gradients.came_late(call)
                step.seen.before |= dict.fromkeys(running.rows.keys() & call.tensors, running.look)
            else:
                left.append(call.left)
        if not left:
            return running
        look = joined([running.look, *left])
        look.scaled = running.look.scaled
        return running._replace(look=look)

    def skip(self, optimizer: Optimizer, step: OpenStep) -> None:
        """After an overflow the scaler does not call the optimizer, and the step still counts."""
        params = parameters_of(optimizer)
        if step.stepped.isdisjoint(map(id, params)):
            if not self._has_copies(optimizer, params, step) and not step.is_covered(optimizer):
                step.look_before(params)
            self._use_up(optimizer, step)

    def _has_copies(self, optimizer: Optimizer, params: list[Tensor], step: OpenStep) -> bool:
        """Whether these are master weights, whose gradients stand for those that a call has clipped."""
        clipped = self._gradients.clipped()
        is_made_or_clipped = not (self._gradients.made | clipped).isdisjoint(map(id, params))
        return bool(self._originals(optimizer, step)) and not is_made_or_clipped

    def _originals(self, optimizer: Optimizer, step: OpenStep) -> set[int]:
        """The clipped parameters that no optimizer holds, apart from those whose step has called this one's."""
        holders = step.holders()
        outer = self._running.keys() - {id(optimizer)}
        return {key for key in self._gradients.clipped() if outer.issuperset(holders.get(key, ()))}

    def _note_input(self, optimizer: Optimizer, running: _RunningStep, step: OpenStep) -> None:
        gradients = self._gradients
        originals = self._originals(optimizer, step)
        ids = {id(row.param) for row in running.rows.values()}
        clipped = gradients.clipped()
        # Beside unclipped gradients of a pass, those that no pass has made are only parameters that it did not reach.
        has_copies = bool(originals) and ids.isdisjoint(gradients.made - clipped)
        copies = ids - clipped - gradients.made if has_copies else set()
        taken = ids | originals if copies else ids
        calls = gradients.receive(taken)
        if copies:
            step.seen.originals |= self._catalog.known_tensors(originals)
        if not gradients.stale.isdisjoint(taken - running.replaced):
            step.seen.marks |= Mark.NOT_ZEROED
        unclipped = ids - clipped - copies
        given = OptimizerInput(
            look=running.look,
            tensors=[*running.rows],
            calls=calls,
            unclipped=self._catalog.known_tensors(unclipped),
            copies=self._catalog.known_tensors(copies),
            overflow=_copy_of(_given_to_the_kernel(optimizer, "found_inf")),
            grad_scale=_copy_of(_given_to_the_kernel(optimizer, "grad_scale")),
            marks=running.marks,
        )
        step.seen.inputs.append(given)
        step.unclipped |= unclipped
        if calls:
            self._was_clipped[optimizer] = True
            self._ever_clipped.add(optimizer)
        elif identities(parameters_of(optimizer)):
            self._was_clipped[optimizer] = False
            self._blame_idle_calls(optimizer, step)

    def _blame_idle_calls(self, optimizer: Optimizer, step: OpenStep) -> None:
        """This optimizer has stepped unclipped, so the calls that found no gradient may have been meant for it."""
        params = parameters_of(optimizer)
        for where, call in self._idle_calls.items():
            missed = [param for param in params if id(param) in call.params]
            if missed and optimizer not in self._ever_clipped and any_nonzero(missed):
                self._remark("before_backward" if call.passes < step.passes else "before_assignment", where)
            elif call.params.isdisjoint(step.holders()):
                self._remark("no_gradients", where)

    def _use_up(self, optimizer: Optimizer, step: OpenStep) -> None:
        """From now on, this optimizer's gradients belong to a step that is over."""
        params = parameters_of(optimizer)
        ids = set(map(id, params))
        tensors = self._catalog.known_tensors(ids)
        step.optimizers.add(id(optimizer))
        step.stepped |= ids
        step.settled |= tensors
        step.seen.used |= tensors
        self._gradients.use(ids)
        self._gradients.remember(params)
        self._idle_calls = {where: call for where, call in self._idle_calls.items() if ids.isdisjoint(call.params)}
        step.note_change()


def _versions(params: list[Tensor]) -> dict[int, int]:
    with dtensor.quick_attributes():
        return {id(param): dtensor.version(param) for param in params}


def _given_to_the_kernel(optimizer: Optimizer, name: str) -> Tensor | None:
    """A scaler, or the script, hands `found_inf` and `grad_scale` to a fused optimizer in these attributes."""
    value = getattr(optimizer, name, None)
    return value if isinstance(value, Tensor) and value.numel() == 1 else None


def _copy_of(value: Tensor | None) -> HostCopy | None:
    return None if value is None else scalar_copy(value)
