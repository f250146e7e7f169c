"""`Clipper`: a rule, its state, and the optimizer step around it."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler

from distclip._engine.calls import ClippingCall, Observer, checking_mode, tell
from distclip._engine.describe import describe
from distclip._engine.execution import Execution
from distclip._engine.local_gradients import LocalGradients
from distclip._engine.mismatches import claim_names, compare_settings
from distclip._engine.nonfinite import about_nonfinite
from distclip._engine.outcomes import scale_and_threshold
from distclip._engine.schedule import Schedule
from distclip._history.history import LENGTH_BESIDE_A_RECORD, LONGEST, History, Observation
from distclip._history.metrics import Metrics
from distclip._history.ring import Ring
from distclip._kernels import capturing, check_switch
from distclip._layout.parallelisms import refuse_undeclared_pipeline
from distclip._layout.parameters import LocalParameters
from distclip._layout.reach import refuse_unreachable
from distclip._layout.sources import Parameters, Source, Unordered, as_sources, lasting_sources
from distclip._layout.table import ParameterTable
from distclip._layout.topology import Topology, checked_topology
from distclip._microbatches.outliers import OutlierFilter, checked_ratio, refuse_tensor_parallelism
from distclip._microbatches.own_norm import GradientNorms, OwnPasses
from distclip._pickles import reads_old_pickles
from distclip._reduce.exchange import any_of
from distclip._report import ClipReport, idle_report, report_on
from distclip._rules import saved
from distclip._rules.norm import Norm
from distclip._rules.rule import Rule, described, group_names, limits_nothing, refuse_misplaced_setting
from distclip._rules.scheduler import Scheduler
from distclip._rules.state import RuleState, capture_device, tensor_names
from distclip._rules.text import as_rule
from distclip._step.loop import Loop
from distclip._step.noticing import UNCALLED
from distclip._step.optimizers import Optimizers, all_held, parameters_of
from distclip._step.step import Step
from distclip._step.watchdog import Watchdog, refuse_hooks_that_step, refuse_optimizer_in_backward
from distclip._torch.hooks import never_compiled
from distclip._torch.operations import without_autocast
from distclip._util.arguments import flag, whole_number
from distclip._util.warnings import drop_repeats, warns_last

if TYPE_CHECKING:
    from distclip._in_backward.bucketed_pass import BucketedPass, Forecast


@reads_old_pickles
class Clipper:
    """Clip a model's gradients by a rule, on any layout, and skip steps whose gradients are not finite.

    Args:
        parameters: A tensor, a module, or an iterable of them. Modules are read anew on each call.
        rule: A built-in rule such as `Norm(1.0)`, its text, a number for that `Norm`, or a `Rule` of your own.
        topology: Pipelines, hand-cut tensors, private experts and tied weights.
        on_nonfinite: `"skip"` reports a NaN or inf norm and changes nothing. `"raise"` raises on every rank.
        history: Keep each parameter's norm for this many calls, in `history`.
        by_rank: Also keep the norm of what this rank computed before the reduction. It needs modules and a history.
        record: A folder in which each rank keeps every step's norms, for `read_records` and `distclip report`.
        drop_outliers: Drop a backward pass on this rank whose norm is far above the usual one, before any wrapper
            reduces it. The limit is this many times the usual norm, or more if passes are uneven. `True` is 3. A step
            with nothing left is skipped. It needs modules.

    Example:
        >>> model = torch.nn.Linear(4, 1, bias=False)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> clipper = distclip.Clipper(model, distclip.Norm(1.0))
        >>> model(torch.ones(4)).sum().backward()
        >>> report = clipper.step(optimizer)
        >>> report.total_norm, report.clipped
        (tensor(2.), tensor(True))
    """

    def __init__(
        self,
        parameters: Parameters,
        rule: Rule | str | float,
        *,
        topology: Topology | None = None,
        on_nonfinite: Literal["skip", "raise"] = "skip",
        history: int = 0,
        by_rank: bool = False,
        record: str | os.PathLike[str] | None = None,
        drop_outliers: bool | float = False,
    ) -> None:
        if on_nonfinite not in ("skip", "raise"):
            raise ValueError(f"on_nonfinite must be 'skip' or 'raise', not {on_nonfinite!r}.")
        self._rule = as_rule(rule)
        self._topology = checked_topology(topology)
        self._on_nonfinite = on_nonfinite
        self._by_rank = flag("by_rank", by_rank)
        self._history = _new_history(history, self._rule, self._by_rank, record)
        ratio = checked_ratio(drop_outliers)
        self._loop = Loop()
        self._outliers = None
        if ratio is not None:
            self._outliers = OutlierFilter(ratio, owner=self, loop=self._loop, keeps_nonfinite=on_nonfinite == "raise")
        self._norms = None
        if self._by_rank or self._outliers is not None:
            self._norms = GradientNorms(self._loop.parameters, self._loop.scale_of_pass, self._by_rank, self._outliers)
        self._has_compared_ranks = False
        self._scheduler = Scheduler(self._rule, shows_norms=self._history is not None)
        self._forecast: Forecast | None = None
        self._watchdog = Watchdog()
        self._metrics = Metrics()
        self._warned: set[str] = set()
        self._state: RuleState | None = None  # made at first use, since settings and devices may change until then
        self._set_parameters((), lasting_sources("parameters", parameters))
        local = self._loop.parameters_if_readable()
        refuse_optimizer_in_backward(local.params)
        local.unreduced(clips=True)  # From the first question on, DDP's adapter can tell a pass under no_sync.
        UNCALLED.add(self._loop)

    def __setattr__(self, name: str, value: Any) -> None:
        refuse_misplaced_setting(self, name, vars(self).get("_rule"))
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        state = None if self._state is None else self._current_state()
        ours = vars(Clipper([], "1"))
        return {
            "parameters": set(self._sources) if isinstance(self._sources, Unordered) else self._sources,
            "within": [*self._models],
            "rule": self._rule,
            "topology": self._topology,
            "on_nonfinite": self._on_nonfinite,
            "drop_outliers": False if self._outliers is None else self._outliers.ratio,
            "history": self._history,
            "state_dict": None if state is None else saved.save(self._rule, state),
            "is_resuming": state is not None and state.is_loaded,
            "metrics": self._metrics.values,
            "attributes": {name: value for name, value in vars(self).items() if name not in ours},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        history = state["history"]
        options = {name: state[name] for name in ("topology", "on_nonfinite", "drop_outliers")}
        if history is not None:
            options |= {"history": 1, "by_rank": history._by_rank}
        Clipper.__init__(self, [], state["rule"], **options)
        vars(self).update(state["attributes"])
        self._history = history
        self._metrics = Metrics(state["metrics"])
        if state["state_dict"] is not None:
            self._state = saved.load(self._rule, state["state_dict"], strict=True)
            self._state.is_loaded = state["is_resuming"]
            self._state.is_blank = not any(self._state.names.values())
        with suppress(AttributeError):  # A model that holds its clipper is not whole yet. The first pass finds it.
            self._set_parameters(state["within"], as_sources("parameters", state["parameters"]))

    @property
    def rule(self) -> Rule:
        """The rule. A schedule may assign its settings, as in `clipper.rule.max_norm = 0.5`."""
        return self._rule

    @property
    def skipped_steps(self) -> Tensor:
        """How many calls were skipped, those before a loaded state included."""
        return self._current_state().counters["skipped"].clone()

    @property
    def history(self) -> History | None:
        """The last calls, if a `history` was asked for. It is no part of the saved state."""
        return self._history

    def metrics(self) -> dict[str, float]:
        """Sum up the calls since the last `metrics()`. It is local, and waits for the device once.

        Returns:
            `steps`, `mean_norm` and `largest_norm` (of the finite norms, and NaN if there is none), `clipped_fraction`
            (of all calls) and the count `skipped`. With `drop_outliers`, also `dropped`, this rank's count of passes.
        """
        return self._metrics.take_() | ({} if self._outliers is None else {"dropped": self._outliers.take_metric_()})

    @warns_last
    def clip(self, optimizers: Optimizers = (), scaler: GradScaler | None = None) -> ClipReport:
        """Unscale and clip, for a loop that steps by itself.

        If the report says `skipped`, the next `optimizer.step()` or `scaler.step(optimizer)` of each of `optimizers`
        does nothing, and so does that of any other optimizer that holds these parameters. The scaler is not updated.
        """
        with Step(optimizers, scaler, self._loop) as step:
            if step.is_accumulating:
                return idle_report(step.params)
            report, execution = self._clip(step)
            step.guard(execution.table, report.skipped, report.finite)
        return self._warn_and_raise(report, execution)

    @warns_last
    def step(self, optimizers: Optimizers, scaler: GradScaler | None = None) -> ClipReport:
        """Unscale, clip, step the optimizers or skip them on all ranks together, and update the scaler.

        This replaces `scaler.unscale_`, the clipping call, `scaler.step` or `optimizer.step`, and `scaler.update`.
        Gradients that the caller has unscaled are not unscaled again. They are not zeroed, and a skipped step
        leaves them unscaled and unclipped. A leftover `scaler.step` or `optimizer.step` on the same gradients raises.

        Args:
            optimizers: One or several, as you hold them. A stage without parameters passes `[]`.
            scaler: The `GradScaler`. accelerate's, Fabric's and Lightning's optimizers bring their own.
        """
        with Step(optimizers, scaler, self._loop, will_step=True) as step:
            if step.is_accumulating:
                return idle_report(step.params)
            report, execution = step.resumed() or self._clip(step)
            step.step_or_skip(execution.table, report.skipped, report.finite, (report, execution))
        return self._warn_and_raise(report, execution)

    @warns_last
    @never_compiled
    def backward_and_step(self, loss: Tensor, optimizers: Optimizers, *, bucket_cap_mb: float = 16) -> ClipReport:
        """Run the backward pass, and clip, step and free the gradients in buckets as they arrive.

        This replaces `loss.backward()`, the clipping call, `optimizer.step()` and `optimizer.zero_grad()`, and saves
        the memory of the gradients. `Value` and `AGC` are exact. `Norm` forecasts the rest of the norm: the optimizers
        never receive more than its limit, and get torch's result while the layers keep their usual shares.
        From the first bucket that is not finite, none is stepped, and `skipped` says whether nothing was.

        Args:
            loss: A scalar. Gradients that earlier passes have left in `.grad` are part of the step. With accelerate's
                optimizer, it is divided by `gradient_accumulation_steps`, as in `accelerator.backward`.
            optimizers: One or several. Each steps once for each bucket, while all other gradients are `None`.
            bucket_cap_mb: A bucket is closed once its whole tensors have this many MiB, as in DDP.

        Example:
            >>> model = torch.nn.Linear(4, 1, bias=False)
            >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            >>> clipper = distclip.Clipper(model, distclip.Norm(1.0))
            >>> report = clipper.backward_and_step(model(torch.ones(4)).sum(), optimizer)
            >>> report.total_norm, model.weight.grad
            (tensor(2.), None)
        """
        from distclip._in_backward import bucketed_pass, refusals  # It is loaded only for a clipper that needs it.

        cap = 2**20 * refusals.checked_cap(bucket_cap_mb)
        held = all_held(optimizers)
        refusals.refuse_loss(loss)
        refusals.refuse_rule(self._rule, drops_outliers=self._outliers is not None)
        refusals.refuse_scaler(self._loop, held)
        for one in held:
            refusals.refuse_optimizer(one.inner)
        stepped = [param for one in held for param in parameters_of(one.inner)]
        microbatches = max([one.microbatches() for one in held], default=1)
        if microbatches > 1:
            loss = loss / microbatches
        if any(one.is_accumulating() for one in held):
            loss.backward()
            return idle_report(stepped)

        forecast = self._forecast or bucketed_pass.Forecast(self._rule)
        execution = self._execution(stepped, forecast.scheduler.schedule())
        refusals.refuse_layout(execution.table)
        if self._forecast is None:
            refusals.refuse_unseen_ddp(execution.table)
            self._forecast = forecast
        with torch.no_grad():
            self._get_ready(execution)
        self._loop.begin_call([one.inner for one in held])
        UNCALLED.discard(self._loop)

        backward = bucketed_pass.BucketedPass(execution.table, self._rule, forecast, held, loss, cap)
        report = self._run_in_buckets(backward, execution)
        for one in held:
            one.report(report.skipped)
        return self._warn_and_raise(report, execution, backward)

    def state_dict(self) -> dict[str, Any]:
        """The rule's state and the count of skipped steps, on CPU.

        It is the same on every rank, except that a pipeline stage has state for its own tensors only.
        """
        state = self._current_state()
        if len(state.names) < len(state.by_tensor):
            self._name_tensors_(state)
        return saved.save(self._rule, state)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Continue from a saved state. The rule's settings stay as configured.

        With a shorter `window`, the newest norms are kept. A parameter that the state lacks starts afresh, with a
        warning. With `strict=False`, so does a rule whose state is another's, and only `skipped_steps` goes on.
        """
        state = saved.load(self._rule, state_dict, flag("strict", strict))
        self._name_tensors_(state)
        if self._state is not None:
            state.take_over_(self._state)
        self._state = state

    def describe(self) -> str:
        """The layouts that this rank finds, the kernels in use, and the collectives of a step. It sends nothing."""
        return describe(f"Clipper with {self._rule}", self._execution([]))

    @property
    def _sources(self) -> list[Source]:
        return self._loop.sources

    @property
    def _models(self) -> Sequence[nn.Module]:
        return self._loop.within

    def _set_parameters(self, models: Sequence[nn.Module], sources: list[Source]) -> None:
        """Clip `sources` from now on. Bare parameters among them may lie within `models`."""
        if self._norms is not None and not models and any(isinstance(source, Tensor) for source in sources):
            option = "by_rank" if self._outliers is None else "drop_outliers"
            raise ValueError(f"{option} watches the model's passes; pass modules in place of their parameters.")
        self._loop.sources = sources
        self._loop.within = models
        if self._norms is not None:
            self._follow_passes(self._loop.parameters())
        device = capture_device(sources)
        if device is not None:
            self._current_state().move_(device)
            self._metrics.move_(device)

    @never_compiled
    def _follow_passes(self, local: LocalParameters) -> None:
        if self._outliers is not None:
            refuse_tensor_parallelism(local, self._topology)
        if self._norms is not None:
            self._norms.follow(local)

    def _execution(self, stepped: list[Tensor], schedule: Schedule | None = None) -> Execution:
        check_switch()
        if schedule is None:
            schedule = self._scheduler.schedule()
        units = schedule.needs.units
        table = ParameterTable(self._sources, self._topology, stepped=stepped, within=self._models, unitwise=units)
        return Execution(table, schedule)

    def _current_state(self) -> RuleState:
        if self._state is None:
            self._state = RuleState.initial(self._rule)
        self._state.follow_rule_(self._rule)
        return self._state

    def _name_tensors_(self, state: RuleState) -> None:
        if state.by_tensor and self._sources:
            execution = self._execution([])
            state.rename_(self._rule, tensor_names(self._rule, execution.table, execution.meter.scopes))

    @torch.no_grad()
    def _clip(self, step: Step) -> tuple[ClipReport, Execution]:
        execution = self._execution(step.params)
        table = execution.table
        has_a_limit = not limits_nothing(self._rule)
        state = self._prepare(execution, step, has_a_limit)
        with without_autocast():
            grads = LocalGradients(table, unshare=True)
            # Only the script's own `unscale_` gives an `overflow` here. Any other shows in the norm.
            overflow = step.unscale_(table, execution.meter.device, has_a_limit, batch=grads.all())
            order = execution.schedule.needs.order
            call = ClippingCall("distclip.Clipper", table, order=order, limits="rule", caller=self, scaler=step.scaler)
            tell(Observer.clipping, call)

            execution.measure(grads, overflow)

            learned = execution.decide(state.values())
            checking = checking_mode()
            if checking is not None:
                checking.check_answer(execution, {key: learned[key] for key in state.shared})
            # All ranks know this norm, and none knows the others' drops.
            is_empty = None if self._outliers is None else execution.total_norm == 0
            execution.skipped = any_of([execution.skipped, is_empty])
            state.update_(learned, execution.finite, execution.skipped, is_empty)

            execution.apply_()

            report = report_on(execution, group_names(self._rule))
            call.report = report
            call.norm = report.total_norm
            self._record(step, execution, report)
            tell(Observer.clipped, call)
        return report, execution

    def _run_in_buckets(self, backward: BucketedPass, execution: Execution) -> ClipReport:
        name = "distclip.Clipper.backward_and_step"
        call = ClippingCall(name, execution.table, limits="rule", caller=self, is_in_backward=True)
        if isinstance(self._rule, Norm):
            call.limit = self._rule.max_norm or math.inf
            call.limits = "norm"
        tell(Observer.clipping, call)

        with backward.running():
            backward.backward()
            own = self._take_passes(execution)  # It goes by the last bucket's gradients, which are still there.
            totals = backward.finish()

        self._current_state().update_({}, totals.finite, totals.skipped)
        self._metrics.add_(totals.norm, totals.finite, totals.clipped, totals.skipped)
        if self._history is not None:
            self._history._record(backward.observation(totals, None if own is None else own.norm))
        report = backward.report(totals)
        call.report = report
        call.norm = report.total_norm
        tell(Observer.clipped, call)
        return report

    def _prepare(self, execution: Execution, step: Step, has_a_limit: bool) -> RuleState:
        """All that may raise, before the first collective and the first change."""
        table = execution.table
        needs = execution.schedule.needs
        refuse_unreachable(table, clips=has_a_limit or needs.acts_on_total or bool(table.stepped))
        if needs.acts_on_total:
            refuse_undeclared_pipeline(table)
        if not torch.compiler.is_compiling():
            refuse_hooks_that_step(table)
        if table.stepped_only:
            self._watchdog.refuse_unclipped_optimizers(table, step.optimizers)
        return self._get_ready(execution)

    def _get_ready(self, execution: Execution) -> RuleState:
        """Follow the parameters with all that the clipper keeps, and compare the ranks."""
        table = execution.table
        device = execution.meter.device
        state = self._current_state()
        state.ready_(self._rule, table, execution.meter.scopes, device)
        self._metrics.move_(device)
        if self._history is not None:
            self._history._prepare(table)
        if self._norms is not None:
            self._follow_passes(table)
        checking = checking_mode()
        if checking is not None:
            checking.check_clipper(execution, self._rule, state, self._settings())
        if not torch.compiler.is_compiling() and not self._has_compared_ranks and not capturing():
            self._compare_ranks(execution, state)
        return state

    def _compare_ranks(self, execution: Execution, state: RuleState) -> None:
        compare_settings(execution, described(self._rule), has_history=self._history is not None)
        claim_names(execution.table, state.names)
        self._has_compared_ranks = True

    def _settings(self) -> str:
        """Those that ranks must share in checking mode, beside the rule's."""
        settings = f"on_nonfinite={self._on_nonfinite}"
        if self._history is not None:
            settings += ", with a history by rank" if self._by_rank else ", with a history"
        return settings

    def _record(self, step: Step, execution: Execution, report: ClipReport) -> None:
        self._metrics.add_(execution.total_norm, report.finite, report.clipped, report.skipped)
        own = self._take_passes(execution)
        if self._history is None:
            return
        scale, threshold = scale_and_threshold(execution.outcomes, None)
        observation = Observation(
            order=execution.schedule.needs.order,
            norm=execution.total_norm,
            clipped=report.clipped,
            skipped=report.skipped,
            scale=scale,
            threshold=threshold,
            norms=execution.measured.vectors["norms"],
            factors=execution.factors(),
            own=None if own is None else own.norm,
            dropped=None if own is None else own.dropped,
            is_scaled=step.scaler is not None,
        )
        self._history._record(observation)

    def _take_passes(self, execution: Execution) -> OwnPasses | None:
        if self._norms is None:
            return None
        self._norms.discard_zeroed_(execution.table, reads_values=False)
        own = self._norms.take_(self._loop.presumed_scale(), execution.meter.device)
        if self._outliers is not None:
            self._outliers.count_(own.dropped)
        return own

    def _warn_and_raise(
        self, report: ClipReport, execution: Execution, backward: BucketedPass | None = None
    ) -> ClipReport:
        """Warn and raise only now, when this rank has sent its last message."""
        table = execution.table
        in_a_row = self._current_state().counters["skipped_in_a_row"] if backward is None else backward.stopped_in_a_row

        def culprits() -> str:
            return about_nonfinite(table) if backward is None else backward.about_nonfinite()

        self._watchdog.see(table, in_a_row, culprits, has_freed=backward is not None and backward.has_gradients)
        drop_repeats(self._warned)
        if self._on_nonfinite == "raise" and not report.finite:
            effect = ", so nothing was clipped or stepped." if backward is None else f". {backward.about_steps()}"
            raise RuntimeError(
                f"The gradient norm is non-finite ({report.total_norm.item()}){effect} {culprits()} "
                "Pass on_nonfinite='skip' to skip such steps and go on."
            )
        return report


def _new_history(length: int, rule: Rule, by_rank: bool, record: str | os.PathLike[str] | None) -> History | None:
    length = whole_number("history", length, 0, LONGEST)
    if record is not None and not length:
        length = LENGTH_BESIDE_A_RECORD
    if by_rank and not length:
        raise ValueError("by_rank keeps its norms in the history; also pass a length, such as history=1000.")
    return History(Ring(length), type(rule).__name__, by_rank, record) if length else None
