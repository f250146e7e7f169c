"""Listen to a script's loop, and choose when to look at its gradients and where its steps end."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, NamedTuple, ParamSpec

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from distclip._diagnose.watch import deepspeed_engine, looks
from distclip._diagnose.watch.buckets import BucketedStep
from distclip._diagnose.watch.call_sites import call_site, is_in_lightning
from distclip._diagnose.watch.catalog import Catalog
from distclip._diagnose.watch.gradient_states import GradientStates, identities
from distclip._diagnose.watch.journal import Journal, Settings
from distclip._diagnose.watch.looks import Rows, look_at, scalar_copy
from distclip._diagnose.watch.observations import SeenCall
from distclip._diagnose.watch.open_step import OpenStep
from distclip._diagnose.watch.optimizer_steps import OptimizerSteps
from distclip._diagnose.watch.scaled_gradients import mark_losses, scaler_of
from distclip._engine.calls import ClippingCall, Observer
from distclip._history.format import CallSite, Fate
from distclip._history.writer import JobRank, this_job, writer
from distclip._kernels import capturing
from distclip._layout import dtensor
from distclip._layout.dtensor import ranks_of_partial_norm
from distclip._layout.sources import Spent
from distclip._microbatches.passes import Pass, current_pass
from distclip._rules.rule import Rule, limits_nothing
from distclip._step.optimizers import parameters_of
from distclip._step.snapshots import any_nonzero, gradients_of
from distclip._torch import amp
from distclip._torch.hooks import never_compiled
from distclip._torch.modes import lasting_tensors
from distclip._torch.operations import without_autocast
from distclip._util.warnings import warn_without_raising

_QUIET_SECONDS = 0.4  # An open step that has not changed for so long is written as it stands.
_MOST_FAILURES = 100  # So many without a recorded step end the watching.
_MOST_CALLS = 10_000  # So many end a step, in a loop that neither steps nor zeroes.

_Arguments = ParamSpec("_Arguments")


class _RunningCall(NamedTuple):
    event: ClippingCall
    seen: SeenCall
    rows: Rows


def _harmless(
    method: Callable[Concatenate[Watcher, _Arguments], None],
) -> Callable[Concatenate[Watcher, _Arguments], None]:
    """A failure gives one warning, and never reaches the script."""

    @functools.wraps(method)
    def guarded(self: Watcher, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        if self.is_stopped:
            return
        with self._lock:
            try:
                if self.is_stopped or not self._is_the_training_thread():
                    return
                if capturing():  # A copy to the host would become a part of the script's graph.
                    self._remark("captured")
                    return
                with lasting_tensors(), without_autocast():
                    method(self, *args, **kwargs)
            except Exception as error:
                self._fail(error)

    return never_compiled(guarded)


class Watcher(Observer):
    """It gets each event of the script's loop. It knows parameters by their ids, and keeps none alive."""

    settings: Settings

    def __init__(self) -> None:
        self.catalog = Catalog()
        self.is_stopped = True

    def restart(self, settings: Settings) -> None:
        """Forget the steps, as a forked process must."""
        self.settings = settings
        self._lock = threading.RLock()
        self._journal = Journal(settings)
        self._gradients = GradientStates()
        self._step = OpenStep(self.catalog, self._gradients, self._remark)
        self._passes = 0
        self._failures = 0
        self._has_warned = False
        self._guessed_order = 2.0
        self._job: JobRank | None = None  # This is the job that the last call was made in.
        self._scaler: GradScaler | None = None  # It has scaled a loss since the last pass.
        self._scaler_of_pass: GradScaler | None = None
        self._has_seen_a_scaler = False
        self._call: _RunningCall | None = None
        self._optimizer_steps = OptimizerSteps(self.catalog, self._gradients, self._remark)
        self._engine_step: deepspeed_engine.EngineStep | None = None
        self._buckets: BucketedStep | None = None
        # A call has clipped these parameters, and no optimizer holds them.
        self._unheld: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._thread: threading.Thread | None = None  # This one trains.
        self.is_stopped = False
        writer().collect = self._collect

    def _is_the_training_thread(self) -> bool:
        """Reading a gradient while another thread zeroes it can crash. So a second thread ends the watching."""
        thread = threading.current_thread()
        if self._thread is None or not self._thread.is_alive():
            self._thread = thread
        backward = current_pass()  # On an accelerator, hooks run in autograd's threads.
        caller = thread.ident if backward is None else backward.thread
        if caller != self._thread.ident:
            self.is_stopped = True
            self.catalog.stop_watching_passes()
            self._step.seen.changed_at = None
            self._remark("threads")
        return not self.is_stopped

    # Backward passes

    @_harmless
    def pass_began(self, backward: Pass) -> None:
        params = self._followed()
        step = self._step
        called = [param for param in params if id(param) in step.called]
        was_discarded = not step.stepped and bool(step.called) and not any_nonzero(called)
        if step.stepped or was_discarded or len(step.seen.calls) > _MOST_CALLS:
            step = self._close_step()
        self._passes += 1
        self._scaler_of_pass = scaler_of(backward.outputs) if self._has_seen_a_scaler else None
        step.passes = self._passes
        step.seen.follows_a_pass = True
        step.scaler = self._scaler or step.scaler
        self._scaler = None
        self._optimizer_steps.pass_began()
        if self._buckets is not None and self._buckets.has_begun_its_pass:  # That call has raised.
            self._buckets = None
        if self._buckets is not None:
            self._buckets.has_begun_its_pass = True
        if self.settings.by_rank:
            self.catalog.watch_passes(params, self._scale_of_pass)
        self._gradients.pass_began(params)

    @_harmless
    def pass_ended(self, backward: Pass, failed: bool) -> None:
        followed = self._followed()
        reached = self._gradients.pass_ended(followed)
        is_scaled = self._scaler_of_pass is not None
        if reached and self._has_seen_a_scaler:
            self._gradients.scaled.pass_ended([param for param in followed if id(param) in reached], is_scaled)
        if failed or not reached or self._buckets is not None:
            return
        self._step.pass_added_to(reached)
        optimizers = [each for each in self.catalog.optimizers() if not self._optimizer_steps.was_clipped(each)]
        params = [param for each in optimizers for param in parameters_of(each) if id(param) in reached]
        if params and not deepspeed_engine.is_in_use():
            self._step.look_after_pass(params, is_scaled)

    def _scale_of_pass(self) -> Tensor | None:
        return None if self._scaler_of_pass is None else amp.loss_scale(self._scaler_of_pass)

    def _followed(self) -> list[Tensor]:
        params = {id(param): param for each in self.catalog.optimizers() for param in parameters_of(each)}
        return [*(params | dict(self._unheld)).values()]

    # Clipping calls

    @_harmless
    def norm_taken(self, order: float) -> None:
        self._step.last_order = order

    @_harmless
    def clipping(self, call: ClippingCall) -> None:
        self._call = None
        self._buckets = None
        self._job = this_job()
        rule = getattr(call.caller, "rule", None)
        if isinstance(rule, Rule) and limits_nothing(rule):
            call.limit = math.inf
        params = call.parameters.params
        where = call_site()
        if call.scaler is not None:
            self._gradients.scaled.unscaled([*params, *getattr(call.parameters, "stepped", ())])
        if call.is_in_backward:
            step = self._close_step() if self._step.seen.before else self._step
            self._buckets = BucketedStep(call, where, step, self.catalog)
            return
        if self._engine_step is not None or self._cannot_reach_gradients(call, where):
            return
        step = self._step
        stepped = [param for param in params if id(param) in step.stepped]
        if stepped and (not step.seen.follows_a_pass or self._have_new_gradients(stepped)):
            step = self._close_step()  # The script gets its gradients without a backward pass.

        ids = set(map(id, params))
        present = set(identities(params))
        held = ids & step.holders().keys()
        # The call stands between a pass and its optimizer's step.
        is_due = bool(held) and step.seen.follows_a_pass and ids.isdisjoint(step.stepped)
        # All gradients have been zeroed since their step, or there are none.
        is_cleared = bool(stepped) and len(self._gradients.changed(stepped)) == len(params)
        is_idle = not present or (is_cleared and step.stepped >= ids)
        # An optimizer has already stepped on some of them, unclipped.
        is_late = not is_idle and not present.isdisjoint(step.unclipped)
        if call.limit != math.inf and is_idle and ids:
            self._optimizer_steps.note_idle_call(where, ids, step)
        if not is_due and not is_late and (is_idle or present <= step.stepped):
            return  # The call has no bearing on any step.

        seen, rows = self._look_before_call(call, where)
        self._call = _RunningCall(call, seen, rows)
        step.called |= present
        if len(held) < len(ids):
            self._unheld.update({id(param): param for param in params if id(param) not in held})
        if call.limit == math.inf:
            return
        if call.limit is not None and not call.limit > 0:
            self._remark("bad_limit", where, [f"{call.limit:g}"])
        if is_late:
            seen.site = seen.site._replace(fate=Fate.LATE)
        self._gradients.clip(seen, present - step.stepped)
        self._optimizer_steps.note_call(seen, params)
        step.settle(rows)

    def _have_new_gradients(self, stepped: list[Tensor]) -> bool:
        """Whether the script has written more than zeros into these since their optimizer's step."""
        return bool(stepped) and any_nonzero(self._gradients.changed(stepped))

    def _cannot_reach_gradients(self, call: ClippingCall, where: str) -> bool:
        """Whether the call would clip nothing wherever it stood. If so, this remarks on the reason."""
        params = call.parameters.params
        if deepspeed_engine.holds(params):
            remark = "beside_deepspeed" if identities(params) else "deepspeed"
        elif isinstance(call.parameters.sources, Spent) and self.catalog.has_parameters():
            remark = "spent"
        elif "main_grad" in call.parameters.marks and not any_nonzero(params) and looks.has_main_grad(params):
            remark = "main_grad"
        else:
            return False
        if call.limit != math.inf:
            self._remark(remark, where)
        return True

    def _look_before_call(self, call: ClippingCall, where: str) -> tuple[SeenCall, Rows]:
        step = self._step
        params = call.parameters.params
        stated = step.last_order if call.order is None else call.order
        if stated is None and call.norm is not None and not self._journal.has_steps:
            self._guessed_order = step.guess_order(params, call.norm)
        order = self._guessed_order if stated is None else stated
        step.scaler = call.scaler or step.scaler
        rows, before = step.look_before(params, stated)
        found = before if order == before.order or not order > 0 else look_at(rows, order)
        found.scaled = before.scaled
        found.is_unscaled = before.is_unscaled = call.scaler is not None
        site = CallSite(
            function=call.function,
            where=where,
            columns=(),
            order=found.order,
            rounding=0.0,
            is_repeat=found is not before or not step.settled.isdisjoint(rows),
            limits=call.limits if order > 0 else "other",
            fate=Fate.UNUSED,
            is_of_a_stage=self.catalog.is_of_a_stage(call.parameters, where),
            is_in_lightning=step.scaler is not None and is_in_lightning(),
            has_unwrapped=any(tensor.is_unwrapped for tensor in rows),
        )
        seen = SeenCall(site, [*rows], math.nan if call.limit is None else call.limit, found, before, left=before)
        step.seen.calls.append(seen)
        return seen, rows

    @_harmless
    def bucket_filled(self, params: list[Tensor]) -> None:
        if self._buckets is not None:
            self._buckets.bucket_filled(params)

    @_harmless
    def clipped(self, call: ClippingCall) -> None:
        if self._buckets is not None and self._buckets.call is call:
            self._buckets.end()
            self._buckets = None
            self._close_step()
        if self._call is None or self._call.event is not call:
            return
        _, seen, rows = self._call
        self._call = None
        params = call.parameters.params
        if call.limit != math.inf:
            seen.left = look_at(rows, seen.before.order)
            seen.left.scaled = seen.before.scaled
            seen.left.is_unscaled = seen.before.is_unscaled
        if call.report is not None:
            seen.skipped = scalar_copy(call.report.skipped)
            if call.limit is None and call.report.threshold is not None:
                seen.limit = scalar_copy(call.report.threshold)
        partial = ranks_of_partial_norm(call.norm) if isinstance(call.norm, DTensor) else ()
        if isinstance(call.norm, Tensor) and partial is not None and seen.site.limits != "other":
            grads = [dtensor.local(grad) for grad in gradients_of(params) if grad is not None]
            seen.norm = scalar_copy(call.norm)
            seen.site = seen.site._replace(rounding=looks.rounding_of(grads, call.norm), partial=partial)
        self._gradients.remember(params)
        if seen.before.scaled:
            self._gradients.scaled.remember(params)
        self._step.note_change()

    # Optimizers

    @_harmless
    def stepping(self, optimizer: Optimizer) -> None:
        if self._engine_step is not None:
            self._engine_step.receive(optimizer)
            return
        if self._buckets is not None:
            self._buckets.receive(optimizer)
            return
        if id(optimizer) in self._step.optimizers:  # No pass has come since it last stepped.
            for call in self._step.seen.calls:
                if call.site.fate == Fate.LATE:
                    call.site = call.site._replace(fate=Fate.UNUSED)
            self._close_step()
        elif self._have_new_gradients([param for param in parameters_of(optimizer) if id(param) in self._step.stepped]):
            self._close_step()  # It shares these with an earlier optimizer, which has got other gradients.
        self._optimizer_steps.begin(optimizer, self._step)

    @_harmless
    def stepped(self, optimizer: Optimizer) -> None:
        if self._engine_step is None and self._buckets is None:
            self._optimizer_steps.end(optimizer, self._step)

    def step_compiled(self) -> None:
        """The compiler is putting an optimizer's step into one graph, where no hook of ours may run."""
        self._remark("compiled")

    # Scalers

    @_harmless
    def loss_scaled(self, scaler: GradScaler, scaled: object) -> None:
        self._scaler = scaler
        self._has_seen_a_scaler = True
        mark_losses(scaler, scaled)

    @_harmless
    def unscaling(self, scaler: GradScaler, optimizer: Optimizer) -> None:
        if amp.has_scaled_a_loss(scaler) and id(optimizer) not in amp.statuses(scaler):
            self._step.scaler = scaler
            self._step.note_scaled(optimizer)

    @_harmless
    def unscaled(self, optimizer: Optimizer) -> None:
        self._gradients.scaled.unscaled(parameters_of(optimizer))
        self._gradients.remember(parameters_of(optimizer))

    @_harmless
    def scaler_stepped(self, optimizer: Optimizer) -> None:
        if self._engine_step is None:
            self._optimizer_steps.skip(optimizer, self._step)

    # DeepSpeed

    @_harmless
    def engine_stepping(self, engine: object) -> None:
        self._engine_step = deepspeed_engine.EngineStep(engine, call_site(), self._remark)

    @_harmless
    def engine_stepped(self, failed: bool) -> None:
        engine_step, self._engine_step = self._engine_step, None
        if engine_step is not None and not failed:
            self._close_step()
            self._journal.write(engine_step.seen())

    @_harmless
    def call_discarded(self, accelerator: object, /, *args: Any, **kwargs: Any) -> None:
        deepspeed_engine.note_discarded_call(self._remark, call_site(), accelerator, *args, **kwargs)

    # Writing

    def _close_step(self) -> OpenStep:
        step = self._step
        if step.stepped:  # What a call has clipped for no optimizer has had its use too.
            self._gradients.use(step.called - step.holders().keys())
        if step.seen.changed_at is not None:
            self._journal.write(step.seen)
            self._failures = 0
        self._step = OpenStep(self.catalog, self._gradients, self._remark)
        self._step.passes = self._passes
        return self._step

    def finish(self, is_the_launcher: bool = False) -> None:
        """A child that has seen nothing leaves no file. The launcher must, or an earlier launch would pass for this."""
        with self._lock, contextlib.suppress(Exception):
            if self._step.seen.changed_at is not None:
                self._journal.write(self._step.seen)
            if self._journal.is_empty and (is_the_launcher or self._job is not None):
                self._journal.remark(self._job or this_job(), "nothing")
            self._journal.end()

    def _collect(self, is_last: bool) -> None:
        """This runs in the writer's thread. The next pass, which ends a step, may be far off or may never come."""
        if self._lock.acquire(timeout=0.05):
            try:
                since = self._step.seen.changed_at
                if since is not None and (is_last or time.monotonic() - since > _QUIET_SECONDS):
                    self._journal.write(self._step.seen)
            finally:
                self._lock.release()

    def _remark(self, remark: str, where: str = "", names: Iterable[str] = ()) -> None:
        self._journal.remark(self._step.job(), remark, where, names)

    def _fail(self, error: Exception) -> None:
        self._failures += 1
        self.is_stopped = self._failures >= _MOST_FAILURES
        if not self._has_warned:
            self._has_warned = True
            text = f"{type(error).__name__}: {error}"
            warn_without_raising(
                f"distclip run could not look at a step, and leaves out such steps. The job goes on. {text}"
            )
            with contextlib.suppress(Exception):
                self._remark("failure", names=[text])
