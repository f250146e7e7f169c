"""From a script's backward passes, clipping calls and optimizer steps to the steps of its record."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from distclip._cli import looks
from distclip._cli.catalog import Catalog, WatchedTensor
from distclip._cli.journal import Journal, SeenCall, WatchedStep
from distclip._cli.looks import Look, look_at, scalar_copy
from distclip._cli.timeline import Timeline, Version
from distclip._history.format import CallSite
from distclip._history.writer import Start, this_start, writer
from distclip._layout import dtensor
from distclip._layout.parameters import LocalParameters
from distclip._layout.rows import Row
from distclip._layout.sources import Source, Spent
from distclip._loop.optimizers import parameters_of
from distclip._torch import watching
from distclip._torch.hooks import never_compiled
from distclip._torch.kernels import without_autocast
from distclip._torch.modes import lasting_tensors
from distclip._util.norms import norm_of_norms
from distclip._util.warnings import warn_without_raising

_QUIET = 0.4  # seconds without news, after which an open step is written as it stands
_MOST_FAILURES = 100  # since the last step that was recorded
_NO_LIMIT = 1e9  # A call with such a limit after the optimizer's step is there to log the norm.

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Request(NamedTuple):
    """A clipping call that is about to run."""

    function: str
    where: str
    sources: list[Source]
    limit: float  # NaN: it is not a limit on the norm, or not known yet
    order: float | None = 2.0  # None: the script has taken a norm by its own means
    norm: Tensor | None = None  # if the script passes one
    is_unscaled: bool = False


def _harmless(
    method: Callable[Concatenate[Watcher, _Arguments], _Result],
) -> Callable[Concatenate[Watcher, _Arguments], _Result | None]:
    """A failure gives one warning, and never reaches the script."""

    @functools.wraps(method)
    def guarded(self: Watcher, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result | None:
        if self.is_stopped:
            return None
        with self._lock:
            try:
                with lasting_tensors(), without_autocast():
                    return method(self, *args, **kwargs)
            except Exception as error:
                self.fail(error)
                return None

    return never_compiled(guarded)


class Watcher:
    """It knows parameters by their ids, and holds none."""

    def __init__(self, folder: Path, by_rank: bool) -> None:
        self.catalog, self.folder, self._by_rank = Catalog(by_rank), folder, by_rank
        self.compiled: set[str] = set()  # "call" and "step", once the compiler has traced one
        self.restart()

    def restart(self) -> None:
        """Forget the steps, as a forked process must."""
        self._lock, self._journal = threading.RLock(), Journal(self.folder, self._by_rank)
        self.is_stopped = self._has_warned = self._looks_after_passes = False
        self._failures, self._passes, self._guessed = 0, 0, 2.0
        self._timeline = Timeline(self._remark)
        self._looked: set[int] = set()  # until the parameters' optimizer has stepped
        self._versions_before: dict[int, Version] = {}  # of the gradients that the running pass has found
        self._scaled_by: weakref.WeakKeyDictionary[Optimizer, weakref.ref[GradScaler]] = weakref.WeakKeyDictionary()
        self._used_scalers: weakref.WeakSet[GradScaler] = weakref.WeakSet()  # those that have unscaled or stepped
        self._next_scaler: GradScaler | None = None
        self._open_step(follows_a_pass=False)
        writer().collect = self._collect

    def _open_step(self, follows_a_pass: bool) -> None:
        self._step, self._scaler, self._next_scaler = WatchedStep(follows_a_pass), self._next_scaler, None
        self._optimizers_of: dict[int, list[int]] | None = None  # by the id of a parameter, as ids
        self._covered: set[int] = set()  # the optimizers whose parameters the step covers
        self._versions: dict[int, Version] = {}  # of the gradients that the pass has left
        self._rescaled: set[WatchedTensor] = set()  # those that a call of this step may have changed
        self._clips_other_tensors = False
        self.last_order: float | None = None  # of the step's last `get_total_norm`

    # Backward passes

    @_harmless
    def before_pass(self) -> None:
        if "step" in self.compiled and not self._journal.has_steps and not self._step.sources:
            self._journal.first_number += not self._looks_after_passes
            self._looks_after_passes = True
        self._passes += 1
        self._close_step(follows_a_pass=True)
        params = [param for _, params in self.catalog.optimizers() for param in params]
        self.catalog.watch_passes(params)
        self._versions_before = looks.versions_of(params)

    @_harmless
    def after_pass(self) -> None:
        params = [param for _, params in self.catalog.optimizers() for param in params]
        self._versions |= looks.versions_of(params)
        self._timeline.note_pass({key for key, _ in self._versions.items() - self._versions_before.items()})
        if self._looks_after_passes and self._versions:
            self._look(params)

    # Clipping calls

    @_harmless
    def before_call(self, request: Request) -> tuple[SeenCall, dict[WatchedTensor, Row]] | None:
        params = LocalParameters(request.sources).params if request.sources else []
        ids, clips, timeline = {id(param) for param in params}, request.limit != math.inf, self._timeline
        if not self._step.follows_a_pass and not ids.isdisjoint(timeline.stepped):
            self._close_step(follows_a_pass=False)  # This script gets its gradients without autograd.
        if clips and isinstance(request.sources, Spent) and self.catalog.has_parameters():
            self._remark("spent", request.where)
            return None
        if not request.limit >= _NO_LIMIT:  # A NaN limit, as of clipping by value, counts too.
            timeline.note_if_late(request.where, ids)
        versions, held = looks.versions_of(params), ids & self._optimizers().keys()
        known = (ids & self._versions.keys()) - timeline.clipped
        was_changed = bool(known) and all(self._versions[key] != versions.get(key) for key in known)
        is_due = bool(held) and self._step.follows_a_pass and ids.isdisjoint(timeline.stepped)
        if not is_due and versions.keys() <= timeline.stepped:
            if clips and not held:
                timeline.note_idle_call(request.where)
            if not self.catalog.has_parameters():
                self._remark("no_parameters")  # Or an empty stage would pass for a rank whose file is missing.
            return None

        order = request.order if request.order is not None else self._guess_order(params, request.norm)
        rows, look = self._look(params, request.order, order if order > 0 else 2.0, request.is_unscaled)
        is_repeat = look.order != self._step.order or not self._rescaled.isdisjoint(rows)
        site = CallSite(request.function, request.where, (), look.order, 0.0, (), is_repeat, was_changed)
        call = SeenCall(site, set(rows), look, request.limit if order > 0 else math.nan)
        self._step.calls.append(call)
        if clips:
            self._rescaled.update(rows)
            timeline.note_call(request.where, ids, held, {key: versions[key] for key in versions.keys() - held})
        self._clips_other_tensors |= not held
        return call, rows

    @_harmless
    def after_call(
        self,
        call: SeenCall,
        rows: dict[WatchedTensor, Row],
        norm: Tensor | None,
        outcome: tuple[Tensor | None, Tensor, Tensor] | None = None,
    ) -> None:
        """A `Clipper` gives an `outcome`: its threshold, and whether it has clipped and skipped."""
        if outcome is not None:
            call.limit = math.nan if outcome[0] is None else scalar_copy(outcome[0])
            call.clipped, call.skipped = map(scalar_copy, outcome[1:])
        elif isinstance(call.limit, float) and math.isnan(call.limit):
            before = call.look.on_device[: len(rows)]  # A look lists the call's tensors first.
            call.clipped = scalar_copy((look_at(rows, call.look.order).on_device < before).any())
        partial = watching.ranks_of_partial_norm(norm) if isinstance(norm, DTensor) else ()
        if norm is not None and partial is not None:
            with dtensor.quick_attributes():
                grads = [dtensor.local(grad) for row in rows.values() if (grad := row.param.grad) is not None]
            call.norm = scalar_copy(norm)
            call.site = call.site._replace(rounding=looks.rounding_of(grads, norm), partial=partial)
        self._changed()

    def _guess_order(self, params: list[Tensor], norm: Tensor | None) -> float:
        """Until the first step has been recorded, try the usual orders on this rank's gradients."""
        if norm is not None and not self._journal.has_steps:
            rows, given = self._rows(params), float(dtensor.local(norm))
            slack = looks.rounding_of([], norm)
            found = {
                order: float(norm_of_norms(look_at(rows, order).on_device, order)) for order in (2.0, math.inf, 1.0)
            }
            matches = [order for order, ours in found.items() if math.isclose(ours, given, rel_tol=slack)]
            # Over shards, the whole norm matches no local one. But the three orders lie far apart.
            if found[math.inf] <= given < found[2.0] / 2:
                matches.append(math.inf)
            elif given >= found[1.0] > 2 * math.sqrt(self._start().world) * found[2.0]:
                matches.append(1.0)
            self._guessed = [*matches, 2.0][0]
        return self._guessed

    # Optimizers and scalers

    @_harmless
    def before_update(self, optimizer: Optimizer) -> None:
        """The gradients are about to be used: a closure has run by now."""
        self.catalog.add_optimizer(optimizer)
        ids = set(map(id, params := parameters_of(optimizer)))
        if not self._step.follows_a_pass and not ids.isdisjoint(self._timeline.stepped):
            self._close_step(follows_a_pass=False)
        # An optimizer of master weights gets copies of the gradients that were clipped.
        has_copies = self._clips_other_tensors and ids.isdisjoint(self._timeline.reached)
        if ids.isdisjoint(self._looked) and not has_copies:
            if not self._step.follows_a_pass and not self._has_values(params):
                return  # Loading a distributed checkpoint takes such a step, to make the optimizer's state.
            self._look(params)

    @_harmless
    def after_update(self, optimizer: Optimizer, is_sure: bool = True) -> None:
        """A scaler does not say whether it has let the optimizer step."""
        params, timeline = parameters_of(optimizer), self._timeline
        with dtensor.quick_attributes():
            unclipped = [param for param in params if id(param) not in timeline.clipped and param.grad is not None]
        timeline.note_update(ids := set(map(id, params)), set(map(id, unclipped)), is_sure)
        is_partly_clipped = is_sure and unclipped and not ids.isdisjoint(timeline.clipped)
        if is_partly_clipped and not self._journal.has_remark(self._start(), "left_out", timeline.last_call):
            rows = self._rows(unclipped)
            norms = look_at(rows, 2.0).on_device.tolist()
            if names := [tensor.name for tensor, norm in zip(rows, norms, strict=True) if norm]:
                self._remark("left_out", timeline.last_call, names)

    @_harmless
    def loss_is_scaled(self, scaler: GradScaler) -> None:
        self._next_scaler = scaler

    @_harmless
    def before_unscaling(self, scaler: GradScaler, optimizer: Optimizer) -> None:
        """Only now is it certain that the gradients had the loss scale when they were looked at."""
        self._used_scalers.add(scaler)
        if watching.current_scale(scaler) is None or watching.has_unscaled(scaler, optimizer):
            return
        self._scaler, self._scaled_by[optimizer] = scaler, weakref.ref(scaler)
        if self._step.sources:
            tensors = self._rows(parameters_of(optimizer)).keys()
            for look in {*self._step.sources.values(), *(call.look for call in self._step.calls)}:
                if not look.is_unscaled and (new := tensors & {*look.tensors} - look.scaled):
                    look.scaled |= new
                    self._changed()

    @_harmless
    def after_unscaling(self, optimizer: Optimizer) -> None:
        self._versions |= looks.versions_of(parameters_of(optimizer))

    def _check_for_unscaling(self, scaler: GradScaler) -> None:
        """This scaler has scaled the step's loss. If it has never unscaled, `before_unscaling` has marked nothing."""
        calls = self._step.calls
        if watching.current_scale(scaler) is None or scaler in self._used_scalers:
            return
        if not any(call.look.is_unscaled or call.site.was_changed for call in calls):
            for call in calls:
                if call.limit != math.inf:
                    self._remark("never_unscaled", call.site.where)

    # Looking

    def _optimizers(self) -> dict[int, list[int]]:
        if self._optimizers_of is None:
            self._optimizers_of = {}
            for optimizer, params in self.catalog.optimizers():
                for param in params:
                    self._optimizers_of.setdefault(id(param), []).append(id(optimizer))
        return self._optimizers_of

    def _rows(self, params: Sequence[Tensor]) -> dict[WatchedTensor, Row]:
        with dtensor.quick_attributes():
            each = zip(params, self.catalog.tensors_in(params), strict=True)
            return {tensor: tensor.row(param) for param, tensors in each for tensor in tensors}

    def _has_values(self, params: list[Tensor]) -> bool:
        return any(param.grad is not None for param in params) and bool(
            look_at(self._rows(params), 2.0).on_device.any()
        )

    def _look(
        self, params: list[Tensor], stated: float | None = None, order: float | None = None, is_unscaled: bool = False
    ) -> tuple[dict[WatchedTensor, Row], Look]:
        """At these parameters and at their optimizers' others, so that the steps cover the same parameters.

        The look for the call has its `order`. The step's norms take only an order that the script has `stated`.
        """
        step, holders = self._step, self._optimizers()
        keys = {key for param in params for key in holders.get(id(param), ())}
        optimizers = {key: each for key in sorted(keys) if (each := self.catalog.optimizer(key)) is not None}
        others = [p for key, each in optimizers.items() if key not in self._covered for p in parameters_of(each)]
        given = self._rows(params)
        ids = set(map(id, params))
        others = [param for param in others if id(param) not in ids]
        rows = given | {tensor: row for tensor, row in self._rows(others).items() if tensor not in step.sources}
        if not step.sources:
            self._start()
            step.order, step.progress = max(stated or 0, 0) or 2.0, looks.progress_mark(rows, self._passes)
        with dtensor.quick_attributes():
            is_ready = dtensor.ready_gradients(params + others) is not None
            if not is_ready and not all(map(dtensor.gradient_is_in_place, params + others)):
                self._remark("partial_gradients")
            for_row = look_at(rows, step.order)
            for_call = for_row if order in (None, step.order) else look_at(given, order or 2.0)

        for_row.is_unscaled = for_call.is_unscaled = is_unscaled
        if self._scaler is not None and not is_unscaled:
            for optimizer in optimizers.values():
                is_ours = optimizer in self._scaled_by and self._scaled_by[optimizer]() is self._scaler
                if is_ours and not watching.has_unscaled(self._scaler, optimizer):
                    scaled = {each for each, row in rows.items() if id(optimizer) in holders.get(id(row.param), ())}
                    for_row.scaled = for_call.scaled = for_row.scaled | scaled
        step.sources |= {tensor: for_row for tensor in rows if tensor not in self._rescaled}
        step.has_fingerprints |= looks.take_fingerprints(rows, for_row)
        for model in {tensor.model for tensor in rows} - step.own.keys():
            if model is not None and model.own_norm is not None and step.follows_a_pass:
                own = model.own_norm.take_(None, for_row.on_device.device)
                step.own[model] = None if own is None else scalar_copy(own)
        self._covered |= optimizers.keys()
        self._looked |= ids
        self._changed()
        return given, for_call

    # Writing

    def _changed(self) -> None:
        step = self._step
        if step.loss_scale is None and self._scaler is not None:
            scale = watching.current_scale(self._scaler)
            step.loss_scale = None if scale is None else scalar_copy(scale)
        step.changed_at, self._failures = time.monotonic(), 0
        writer().wake()

    def _close_step(self, follows_a_pass: bool) -> None:
        if self._timeline.stepped and self._scaler is not None:
            self._check_for_unscaling(self._scaler)
        self._looked -= self._timeline.stepped
        self._timeline.close_step(follows_a_pass)
        if self.compiled and follows_a_pass:
            self._remark("compiled")
        if self._step.changed_at is not None:
            self._journal.write(self._step)
        self._open_step(follows_a_pass)

    @_harmless
    def finish(self, launch: Start | None = None) -> None:
        """With the start that the process was launched in, say so if nothing was seen."""
        self._close_step(follows_a_pass=False)
        if launch is not None and self._journal.is_empty:
            warn_without_raising(
                "distclip run saw no clipping call and no optimizer step in this process. "
                "If the script starts its own ranks, start them with torchrun instead."
            )
            if launch.world == 1:
                self._journal.remark(launch, "nothing")

    def _collect(self, is_last: bool) -> None:
        """In the writer's thread. The next pass, which ends a step, may be far off or may never come."""
        if self._lock.acquire(timeout=0.05):
            try:
                since = self._step.changed_at
                if since is not None and (is_last or time.monotonic() - since > _QUIET):
                    self._journal.write(self._step)
            finally:
                self._lock.release()

    def _start(self) -> Start:
        """The script may have left its process group by the time that a step is closed."""
        self._step.start = self._step.start or this_start()
        return self._step.start

    def _remark(self, remark: str, where: str = "", names: Iterable[str] = ()) -> None:
        self._journal.remark(self._start(), remark, where, names)

    def fail(self, error: Exception) -> None:
        self._failures += 1
        self.is_stopped = self._failures >= _MOST_FAILURES
        if not self._has_warned:
            self._has_warned, text = True, f"{type(error).__name__}: {error}"
            warn_without_raising(
                f"distclip run could not look at a step, and leaves out such steps. The job goes on. {text}"
            )
            with contextlib.suppress(Exception):
                self._remark("failure", names=[text])
