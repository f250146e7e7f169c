"""Run a backward pass, and measure, clip, step and free its gradients in buckets.

Each bucket is an ordinary call of the engine on a part of the parameter table.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from distclip._engine.calls import Observer, tell
from distclip._engine.execution import Execution
from distclip._engine.local_gradients import LocalGradients
from distclip._engine.nonfinite import about_nonfinite_norms
from distclip._engine.schedule import Schedule
from distclip._history.history import Observation
from distclip._in_backward import refusals
from distclip._in_backward.arrivals import Arrivals
from distclip._in_backward.budget import Budget, UsualShares
from distclip._kernels import current_stream, vector
from distclip._layout import dtensor
from distclip._layout.parts import TablePart, TableParts
from distclip._layout.reach import refuse_unreachable
from distclip._layout.table import ParameterTable
from distclip._reduce.exchange import any_of
from distclip._report import ClipReport
from distclip._rules.norm import Norm
from distclip._rules.rule import Rule, limits_nothing
from distclip._rules.scheduler import Scheduler
from distclip._step.guard import guard_of, step_unless, stepping
from distclip._step.optimizers import Held, parameters_of
from distclip._step.snapshots import gradients_of, with_gradients
from distclip._step.watchdog import refuse_hooks_that_step
from distclip._torch import amp, hooks
from distclip._torch.operations import without_autocast
from distclip._util.warnings import warn
from distclip._util.wording import listed, spoken

_CHEAP_TO_COPY = 2**18  # bytes


class Forecast:
    """What one `Clipper` keeps from pass to pass. It is no part of the saved state."""

    def __init__(self, rule: Rule) -> None:
        self.scheduler = Scheduler(rule, shows_norms=True)
        self.stopped_in_a_row = torch.zeros((), dtype=torch.int64)  # steps whose last bucket was not stepped
        self._shares: UsualShares | None = None

    def shares(self, numels: tuple[int, ...], device: torch.device) -> UsualShares:
        """They start afresh when the parameters change. Ids would not show that alike on all ranks."""
        if self._shares is None or (self._shares.numels, self._shares.device) != (numels, device):
            self._shares = UsualShares(numels, device)
        return self._shares

    def count_(self, is_stopped: Tensor) -> None:
        count = self.stopped_in_a_row
        if count.device != is_stopped.device:
            count = torch.zeros_like(is_stopped, dtype=count.dtype)
        self.stopped_in_a_row = (count + 1) * is_stopped


class Totals(NamedTuple):
    """What all buckets of a step come to. The vectors have an entry for each row of the table."""

    norm: Tensor
    finite: Tensor
    clipped: Tensor
    skipped: Tensor
    threshold: Tensor | None
    norms: Tensor


class _Closed(NamedTuple):
    """What is kept of a bucket. Its `Execution` would keep its gradients."""

    rows: Tensor
    square: Tensor
    norms: Tensor
    factors: Tensor | None  # one for all rows or one for each
    clipped: Tensor | None
    is_stopped: Tensor


class BucketedPass:
    """One step: `backward` and then `finish`, both inside `running`. Making one may send a message.

    Attributes:
        has_gradients: Whether any of the table's parameters has had one.
    """

    def __init__(
        self,
        table: ParameterTable,
        rule: Rule,
        forecast: Forecast,
        optimizers: Sequence[Held],
        loss: Tensor,
        cap: float,
    ) -> None:
        self._table = table
        self._forecast = forecast
        self._parts = TableParts(table)
        self._device = table.result_device()
        self._loss = loss
        self._cap = cap
        self._optimizers = [(one.inner, set(map(id, parameters_of(one.inner)))) for one in optimizers]
        self._stepped = [*table.stepped]
        self._held = set[int]().union(*[ids for _, ids in self._optimizers])
        self._rows = dict(zip(table.row_keys, itertools.count()))
        self._arrivals = Arrivals(table, loss, cap)
        self._schedule = forecast.scheduler.schedule()
        self._shares = None
        self._budget = None
        if isinstance(rule, Norm) and rule.max_norm is not None and not limits_nothing(rule):
            self._shares = forecast.shares(self._arrivals.numels, self._device)
            self._budget = Budget(rule.max_norm, self._shares)
            self._schedule = _decided_by(self._budget, self._schedule)

        self._open: dict[int, Tensor] = {}
        self._open_bytes = 0
        self._done: dict[int, Tensor] = {}
        self._closed: list[_Closed] = []
        self._has_streams = current_stream(self._device) is not None
        self._streams: set[torch.Stream] = set()
        self._threshold: Tensor | None = None
        self._skipped: Tensor | None = None  # It is known from the first bucket that an optimizer has a part in.
        self._unheld: list[int] = []
        self._checked: set[int] = set()  # the ids of the optimizers that have had a bucket
        self.has_gradients = False

    @property
    def stopped_in_a_row(self) -> Tensor:
        return self._forecast.stopped_in_a_row

    @contextmanager
    def running(self) -> Iterator[None]:
        """To the optimizers' guards, all buckets are one step."""
        try:
            with ExitStack() as steps:
                for optimizer, _ in self._optimizers:
                    guard_of(optimizer).used_by_a_clipper = None
                    steps.enter_context(stepping(optimizer, by_a_clipper=True))
                yield
        except BaseException as error:
            # The loop has no zero_grad, so half a pass would become a part of its next step.
            _free_(self._table.params + self._table.stepped_only)
            _free_([leaf.tensor for leaf in self._table.leaves()])  # FSDP2 has not reduced those of its open modules.
            _add_to_message(error, self._aftermath(error))
            raise

    def backward(self) -> None:
        # With a thread for each device, a gradient could arrive while an optimizer steps, and be stepped unclipped.
        with ExitStack() as undoing, torch.autograd.set_multithreading_enabled(False):
            if self._arrivals.sizes:
                self._arrivals.hook(self._arrive, undoing)
            self._loss.backward()
        self._streams.clear()  # Autograd and FSDP2 have waited for theirs.

    def finish(self) -> Totals:
        """Step all that is left, with the gradients that the pass has not reached."""
        table = self._table
        refuse_unreachable(table, clips=True)
        for param in with_gradients([*self._done.values()]):
            self._refuse_second_gradient(param)
        if not self.has_gradients:
            refuse_hooks_that_step(table)
        rest = [param for param in table.params if id(param) not in self._done] if self._done else table.params
        if rest or table.stepped_only:
            self._close(self._parts.part(rest, table.stepped_only), is_last=True)
        for optimizer, _ in self._optimizers:
            amp.tell_schedulers_of_a_step(optimizer)
        if self._unheld:
            warn(
                f"No optimizer of this call holds {self._names(self._unheld)}. Their gradients count toward the norm, "
                "and are then freed without a step. Pass all optimizers, or set requires_grad to False."
            )
        with without_autocast():
            totals = self._totals()
            if self._shares is not None:
                self._shares.learn_(totals.norms)
        self._forecast.count_(self._closed[-1].is_stopped)
        return totals

    def report(self, totals: Totals) -> ClipReport:
        dtype = self._table.result_dtype()
        return ClipReport(
            total_norm=totals.norm.to(dtype),
            finite=totals.finite,
            clipped=totals.clipped,
            scale=None,
            threshold=None if totals.threshold is None else totals.threshold.to(dtype),
            skipped=totals.skipped,
        )

    def observation(self, totals: Totals, own_norm: Tensor | None) -> Observation:
        return Observation(
            order=2.0,
            norm=totals.norm,
            clipped=totals.clipped,
            skipped=totals.skipped,
            scale=None,
            threshold=totals.threshold,
            norms=totals.norms,
            factors=self._factors(),
            own=own_norm,
        )

    def _factors(self) -> Tensor | None:
        """What each row's norm was multiplied by, if the rule scales."""
        factors = [each.factors.masked_fill(each.is_stopped, 1) for each in self._closed if each.factors is not None]
        if len(factors) < len(self._closed):
            return None
        return self._by_row([some.expand(len(each.rows)) for some, each in zip(factors, self._closed, strict=True)])

    def about_nonfinite(self) -> str:
        return about_nonfinite_norms(self._table, self._by_row([each.norms for each in self._closed]))

    def about_steps(self) -> str:
        """It waits for the device."""
        if self._skipped is None or self._skipped:
            return "No parameter has been stepped."
        return "Some parameters have been stepped already, so the step is only partly taken."

    # During the pass

    def _arrive(self, param: Tensor) -> None:
        key = id(param)
        is_reduced = key in self._arrivals.reduced
        if key in self._done:
            self._refuse_second_gradient(param)
        # A penalty on FSDP2's shards reaches them directly, and the reduced gradient is still to come.
        if key in self._open or (is_reduced and hooks.is_accumulating_into(param)):
            return
        if is_reduced:
            _wait_for_offloading(param)
        if self._has_streams and (stream := current_stream(self._device)) is not None:
            self._streams.add(stream)
        if self._open and self._open_bytes >= self._cap:
            self._close_the_open_bucket()
        size = self._arrivals.sizes[key]
        self._open[key] = param
        self._open_bytes += size
        # Autograd still holds its newest gradient, which would have to be copied. So a large one waits for the next.
        if self._open_bytes >= self._cap and (is_reduced or size <= _CHEAP_TO_COPY):
            self._close_the_open_bucket()

    def _close_the_open_bucket(self) -> None:
        bucket = self._open
        self._open = {}
        self._open_bytes = 0
        self._done |= bucket
        with self._after_all_streams(), torch.no_grad():
            _own_their_memory_([param for key, param in bucket.items() if key not in self._arrivals.reduced])
            self._close(self._parts.part([*bucket.values()], []), is_last=False)
            # Fused kernels leave no trace, and autograd must notice if the rest of the pass needs the old weights.
            torch.autograd.graph.increment_version([param for key, param in bucket.items() if key in self._held])

    @contextmanager
    def _after_all_streams(self) -> Iterator[None]:
        """FSDP2 calls hooks on the streams that it reduces on. Each may reuse a gradient's memory once it is freed."""
        ours = current_stream(self._device)
        others = [] if ours is None else [(ours, stream) for stream in self._streams if stream != ours]
        for current, other in others:
            current.wait_stream(other)
        yield
        for current, other in others:
            other.wait_stream(current)

    # One bucket

    @torch.no_grad()
    def _close(self, part: TablePart, is_last: bool) -> None:
        params = part.params + part.stepped_only
        with without_autocast():
            is_stopped = self._clip_(part, is_last)
        present = set(map(id, with_gradients(params)))
        self.has_gradients = self.has_gradients or not present.isdisjoint(self._table.ids)
        self._unheld += present - self._held
        if self._skipped is None and not self._held.isdisjoint(map(id, params)):
            self._skipped = is_stopped
        with ExitStack() as undoing:
            if not is_last:
                _hide_(with_gradients(self._stepped), present, undoing)
            for optimizer, ids in self._optimizers:
                if not ids.isdisjoint(present):
                    self._step(optimizer, params, is_stopped)
        _free_(params)

    def _step(self, optimizer: Optimizer, bucket: list[Tensor], is_stopped: Tensor) -> None:
        with ExitStack() as checks:
            if self._done:  # Any optimizer can take a step that has only one bucket.
                checks.enter_context(refusals.refusing_counters(optimizer))
                if id(optimizer) not in self._checked:
                    self._checked.add(id(optimizer))
                    checks.enter_context(refusals.refusing_steps_outside(optimizer, bucket))
            step_unless(optimizer, is_stopped)

    def _clip_(self, part: TablePart, is_last: bool) -> Tensor:
        """Returns whether this bucket, or one before it, is not finite."""
        execution = Execution(part, self._schedule)
        grads = LocalGradients(part, unshare=is_last)
        tell(Observer.bucket_filled, part.params + part.stepped_only)
        rows = vector(tuple(map(self._rows.__getitem__, part.row_keys)), torch.int64, self._device)
        if self._budget is not None:
            self._budget.enter_(rows, is_last)
        execution.measure(grads)
        execution.decide({})
        if self._closed:
            execution.skipped = execution.skipped | self._closed[-1].is_stopped
        execution.apply_()

        (outcome,) = execution.outcomes
        effect = outcome.effect
        self._threshold = effect.threshold
        self._closed.append(
            _Closed(
                rows=rows,
                square=execution.measured.total.sum(),
                norms=execution.measured.vectors["norms"],
                factors=execution.factors() if effect.by_unit else effect.scale,
                clipped=None if outcome.clipped is None else outcome.clipped & ~execution.skipped,
                is_stopped=execution.skipped,
            )
        )
        return execution.skipped

    # After the pass

    def _totals(self) -> Totals:
        norm = torch.stack([each.square for each in self._closed]).sum().sqrt()
        finite = norm < math.inf
        assert self._skipped is not None  # An optimizer holds some of the parameters, and each is in a bucket.
        return Totals(
            norm=norm,
            finite=finite,
            clipped=any_of([torch.zeros_like(finite), *[each.clipped for each in self._closed]]),
            skipped=self._skipped,
            threshold=self._threshold,
            norms=self._by_row([each.norms for each in self._closed]),
        )

    def _by_row(self, by_bucket: list[Tensor]) -> Tensor:
        values = torch.cat(by_bucket)
        return torch.empty_like(values).index_copy_(0, torch.cat([each.rows for each in self._closed]), values)

    # Errors

    def _refuse_second_gradient(self, param: Tensor) -> NoReturn:
        raise RuntimeError(
            f"The gradient of {self._names([id(param)])} arrived a second time, after its bucket was closed. Reentrant "
            "checkpointing does that to a weight that is also used outside its segment, or in another; pass "
            f"use_reentrant=False. If other code writes .grad during the pass, as DDP does, {refusals.INSTEAD}."
        )

    def _aftermath(self, error: BaseException) -> str:
        text = f"backward_and_step has freed the gradients. {self.about_steps()}"
        if self._done and "modified by an inplace operation" in str(error):
            text += (
                " The pass may have needed a weight after its step: one that is also used detached, or in a segment "
                f"of reentrant checkpointing. Use detach().clone() or use_reentrant=False, or {refusals.INSTEAD}."
            )
        return text

    def _names(self, keys: list[int]) -> str:
        wanted = set(keys)
        return listed([spoken(name) for key, name in self._table.labels().items() if key in wanted])


def _decided_by(budget: Budget, schedule: Schedule) -> Schedule:
    return schedule._replace(rules=[rule._replace(decide=budget.decide) for rule in schedule.rules])


def _wait_for_offloading(param: Tensor) -> None:
    """Older releases of FSDP2 call the hooks while their stream is still copying the gradient to pinned memory."""
    (grad,) = gradients_of([param])
    if grad is not None and dtensor.local(grad).is_pinned():
        torch.accelerator.current_stream().synchronize()


def _own_their_memory_(params: list[Tensor]) -> None:
    """The gradient of a view that was added is the very memory that the rest of the pass will read."""
    for param, grad in zip(params, gradients_of(params), strict=True):
        if grad is not None and hooks.may_share_memory(grad if type(grad) is Tensor else dtensor.local(grad)):
            param.grad = grad.clone()


def _hide_(params: list[Tensor], but: set[int], undoing: ExitStack) -> None:
    """Keep from the optimizers the gradients that earlier passes have left, and those that wait for a later bucket."""
    with dtensor.quick_attributes():
        hidden = [(param, param.grad) for param in params if id(param) not in but]

    def restore() -> None:
        with dtensor.quick_attributes():
            for param, grad in hidden:
                param.grad = grad

    undoing.callback(restore)
    _free_([param for param, _ in hidden])


def _free_(params: list[Tensor]) -> None:
    with dtensor.quick_attributes():
        for param in params:
            param.grad = None


def _add_to_message(error: BaseException, text: str) -> None:
    """The error keeps its type, since loops catch a lack of memory by it."""
    shows_its_arguments = type(error).__str__ is BaseException.__str__
    if shows_its_arguments and len(error.args) <= 1 and all(isinstance(each, str) for each in error.args):
        error.args = ("\n".join([*error.args, text]),)
    else:
        vars(error).setdefault("__notes__", []).append(text)
