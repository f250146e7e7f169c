"""`Clipper`: a rule, its state, and the optimizer step around it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from distclip import _agc, _arguments, _norms, _scaling, _state, _stepping
from distclip._arguments import Parameters, Source
from distclip._checking import check
from distclip._describe import describe
from distclip._kernels import apply, measure
from distclip._layout.collect import sharded_parameters
from distclip._layout.layout import Layout
from distclip._layout.topology import Topology, checked_topology
from distclip._ranges import phase
from distclip._reduce.gradients import Gradients, settle
from distclip._report import ClipReport
from distclip._rules import AGC, Norm, Rule, State, Value, checked_rule
from distclip._watchdog import Watchdog


class Clipper:
    """Clip a model's gradients by a rule, on any layout, and skip steps whose gradients are not finite.

    Args:
        parameters: A tensor, a module, or an iterable of them. Modules are read anew on each call.
        rule: A `Norm`, `Value`, `AGC`, `AutoClip` or `ZClip`.
        topology: Pipelines, hand-cut tensors, private experts and tied weights.
        on_nonfinite: `"skip"` reports a NaN or inf norm and changes nothing. `"raise"` raises on every rank.
    """

    def __init__(
        self,
        parameters: Parameters,
        rule: Rule,
        *,
        topology: Topology | None = None,
        on_nonfinite: Literal["skip", "raise"] = "skip",
    ) -> None:
        if on_nonfinite not in ("skip", "raise"):
            raise ValueError(f"on_nonfinite must be 'skip' or 'raise', not {on_nonfinite!r}.")
        self._rule, self._topology, self._on_nonfinite = checked_rule(rule), checked_topology(topology), on_nonfinite
        # What an unsharded FSDP2 module hands out cannot be traced back once it has resharded.
        given = _arguments.sources("parameters", parameters)
        tensors = iter(sharded_parameters([source for source in given if isinstance(source, Tensor)]))
        self._sources = [source if isinstance(source, nn.Module) else next(tensors) for source in given]
        self._state: State | None = None  # made on the first call, on the device that the parameters are on by then
        self._watchdog = Watchdog()

    @property
    def rule(self) -> Rule:
        """The rule. A schedule may assign its settings, as in `clipper.rule.max_norm = 0.5`."""
        return self._rule

    @property
    def skipped_steps(self) -> Tensor:
        """How many calls found a non-finite norm, those before a loaded state included."""
        return self._current_state()["skipped"].clone()

    def clip(self) -> ClipReport:
        """Measure the global norm and clip. If the norm is not finite, gradients and the rule's state stay."""
        return self._checked(self._unscale_and_clip([], None))

    def step(self, optimizers: Optimizer | Sequence[Optimizer], scaler: GradScaler | None = None) -> ClipReport:
        """Unscale, clip, step the optimizers or skip them on all ranks together, and update the scaler.

        This replaces `scaler.unscale_`, the clipping call, `scaler.step` or `optimizer.step`, and `scaler.update`.
        Gradients that the caller has unscaled are not unscaled again. They are not zeroed.
        """
        listed, scaler = _stepping.optimizer_list(optimizers), _scaling.active(scaler)
        return self._checked(self._step(listed, scaler))

    def state_dict(self) -> dict[str, Any]:
        """The rule's state and the count of skipped steps, on CPU. It is the same on every rank."""
        return _state.save(self._rule, self._current_state())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a saved state. The rule's settings stay as configured."""
        self._state = _state.load(self._rule, state_dict)

    def describe(self) -> str:
        """A table of the layouts that this rank finds and the collectives of a step. It sends nothing."""
        layout, excluded = self._inspect()
        messages = {"the norm": _norms.total_plan(layout).messages}
        if isinstance(self._rule, AGC):
            messages = {"AGC": _agc.Units(layout, self._rule.unitwise, excluded).messages()} | messages
        return describe(f"Clipper with {self._rule}", layout, dict(messages))

    def _inspect(self) -> tuple[Layout, set[tuple[int, int]]]:
        layout = Layout(self._sources, self._topology)
        if isinstance(self._rule, Value):
            layout.require_real()
        return layout, self._excluded(layout, self._rule.exclude) if isinstance(self._rule, AGC) else set()

    def _excluded(self, layout: Layout, exclude: list[Source]) -> set[tuple[int, int]]:
        return _agc.excluded_keys(layout.collection, exclude)

    def _current_state(self) -> State:
        return self._state or _state.initial(self._rule, torch.device("cpu"))

    def _checked(self, report: ClipReport) -> ClipReport:
        if self._on_nonfinite == "raise" and not report.finite:
            raise RuntimeError(
                f"The gradient norm is non-finite ({report.total_norm.item()}), so nothing was clipped or stepped. "
                "Pass on_nonfinite='skip' to skip such steps and go on."
            )
        return report

    def _step(self, optimizers: list[Optimizer], scaler: GradScaler | None) -> ClipReport:
        report = self._unscale_and_clip(optimizers, scaler)
        for optimizer in optimizers:
            _stepping.step_if(optimizer, report.finite)
        if scaler is not None:
            _scaling.record(scaler, optimizers, report.finite, self, stepped=True)
            scaler.update()
        return report

    @torch.no_grad()
    def _unscale_and_clip(self, optimizers: list[Optimizer], scaler: GradScaler | None) -> ClipReport:
        layout, excluded = self._inspect()
        check(layout, "Clipper", excluded=excluded, rule=self._rule, on_nonfinite=self._on_nonfinite)
        self._watchdog.see_gradients(layout)
        grads, device = settle(layout), _norms.result_device(layout)
        if scaler is not None:
            _scaling.unscale_(scaler, optimizers, layout.params, self)
        fault = _scaling.local_fault(scaler, optimizers, layout.params, device) if optimizers else None

        before = self._state or _state.initial(self._rule, device)
        state = {name: value.to(device) for name, value in before.items()}
        if isinstance(self._rule, Value):
            report = _by_value(self._rule, layout, grads, fault)
        elif isinstance(self._rule, AGC):
            report = _by_unit(self._rule, layout, grads, fault, excluded)
        else:
            report, state = _by_norm(self._rule, layout, grads, fault, state)

        skipped = ~report.finite
        in_a_row = (state["skipped_in_a_row"] + 1) * skipped
        self._state = state | {"skipped": state["skipped"] + skipped, "skipped_in_a_row": in_a_row}
        if scaler is not None:
            _scaling.record(scaler, optimizers, report.finite, self, stepped=False)
        self._watchdog.see_skips(in_a_row)
        return report


def _by_norm(
    rule: Rule, layout: Layout, grads: Gradients, fault: Tensor | None, state: State
) -> tuple[ClipReport, State]:
    with phase("measure"):
        norm = _norms.global_norm(layout, grads, rule.norm_type if isinstance(rule, Norm) else 2.0, fault=fault).norm
    threshold, learned = rule._threshold(norm, state)
    finite = norm.isfinite()
    clipped = finite & (norm > threshold)
    # A norm at its threshold is left alone: an adaptive threshold often equals it, and the 1e-6 would shrink it.
    scale = (threshold / (norm + 1e-6)).masked_fill(~clipped, 1)
    if not (isinstance(rule, Norm) and rule.max_norm in (None, math.inf)):
        with phase("apply"):
            apply.scale_(grads.all(), scale)
    dtype = layout.result_dtype()
    return ClipReport(norm.to(dtype), finite, clipped, scale.to(dtype), threshold.to(dtype)), state | learned


def _by_value(rule: Value, layout: Layout, grads: Gradients, fault: Tensor | None) -> ClipReport:
    with phase("measure"):
        exceeds = measure.exceeds(grads.all(), rule.clip_value, _norms.result_device(layout))
        norm, exceeds_anywhere = _norms.global_norm(layout, grads, 2.0, flag=exceeds, fault=fault)
    finite = norm.isfinite()
    with phase("apply"):
        apply.clamp_(grads.all(), rule.clip_value, only_if=finite & exceeds)
    return ClipReport(norm.to(layout.result_dtype()), finite, finite & exceeds_anywhere)


def _by_unit(
    rule: AGC, layout: Layout, grads: Gradients, fault: Tensor | None, excluded: set[tuple[int, int]]
) -> ClipReport:
    with phase("measure"):
        # Units first, so that the norm's message can tell all ranks whether any of them clips.
        units = _agc.Units(layout, rule.unitwise, excluded)
        units.measure()
        factors = units.factors(rule.clip, rule.pmin)
        exceeds = torch.stack([(factor < 1).any() for factor in factors]).any() if factors else None
        norm, exceeds_anywhere = _norms.global_norm(layout, grads, 2.0, flag=exceeds, fault=fault)
    finite = norm.isfinite()
    with phase("apply"):
        units.apply_([factor.masked_fill(~finite, 1) for factor in factors])
    return ClipReport(norm.to(layout.result_dtype()), finite, finite & exceeds_anywhere)
