"""A `ClipReport` tells what a `Clipper` did in one step. This file builds it from the outcomes of the rules."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from distclip._engine.execution import Execution
from distclip._engine.outcomes import RuleOutcome, scale_and_threshold
from distclip._engine.protocol import Scope
from distclip._kernels import float64_device
from distclip._layout import dtensor
from distclip._pickles import reads_old_pickles
from distclip._reduce.exchange import any_of


@reads_old_pickles
@dataclass(frozen=True)
class ClipReport:
    """What one step did. The fields are 0-dim tensors on the parameters' device, equal on all ranks of the call.

    Attributes:
        total_norm: The global norm before clipping, after unscaling.
        finite: Whether that norm is finite. If not, the step is skipped.
        clipped: Whether the rule changed any gradient of the model.
        scale: The factor that all gradients got. `None` where there is no one factor, as under `Value` and `AGC`.
        threshold: The norm above which the rule acts in this step. In a `Chain` it is the least one, which may be
            a limit for skipping. It is inf if there is none yet, and `None` if there is none for all gradients.
        skipped: Whether the step is skipped, because the norm is not finite or by the rule's choice.
        groups: Under `Groups`, each group's own report.

    Example:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> report = distclip.Clipper(weight, distclip.Norm(1.0)).clip()
        >>> report.total_norm, report.clipped, report.skipped
        (tensor(5.), tensor(True), tensor(False))
    """

    total_norm: Tensor
    finite: Tensor
    clipped: Tensor
    scale: Tensor | None
    threshold: Tensor | None
    skipped: Tensor
    groups: dict[str, ClipReport] | None = None

    def as_dict(self) -> dict[str, float | bool]:
        """The rule's fields as Python numbers, and a group's as `name/field`. It waits for the device."""
        fields = tensors_of(self)
        widened = [value.to(float64_device(value.device)).double() for value in fields.values()]
        numbers = torch.stack(widened).tolist()
        return {
            name: bool(number) if value.dtype == torch.bool else number
            for (name, value), number in zip(fields.items(), numbers, strict=True)
        }


def tensors_of(report: ClipReport) -> dict[str, Tensor]:
    """Return the entries of `as_dict` as tensors, without waiting for the device."""
    fields = {name: value for name, value in vars(report).items() if isinstance(value, Tensor)}
    for group, inner in (report.groups or {}).items():
        fields |= {f"{group}/{name}": value for name, value in tensors_of(inner).items()}
    return fields


def report_on(execution: Execution, groups: list[str]) -> ClipReport:
    """Report on a call whose rules have decided. `groups` has the names of its groups, in the user's order."""
    by_group: dict[str, list[RuleOutcome]] = {name: [] for name in groups}
    for outcome in execution.outcomes:
        if outcome.rule.scope is not None:
            by_group[outcome.rule.scope.name].append(outcome)
    skipped = execution.skipped
    dtype = execution.table.result_dtype()

    def report(
        outcomes: list[RuleOutcome], scope: Scope, norm: Tensor, finite: Tensor, inner: dict[str, ClipReport]
    ) -> ClipReport:
        flags = [outcome.clipped for outcome in outcomes if outcome.clipped is not None]
        scale, threshold = scale_and_threshold(outcomes, scope)
        return ClipReport(
            total_norm=norm.to(dtype),
            finite=finite,
            clipped=any_of(flags).masked_fill(skipped, False) if flags else torch.zeros_like(finite),
            scale=None if scale is None else scale.masked_fill(skipped, 1).to(dtype),
            threshold=None if threshold is None else threshold.to(dtype),
            skipped=skipped,
            groups=inner or None,
        )

    of_groups = {}
    for name, outcomes in by_group.items():
        if outcomes:
            # Only a group's first rule saw its norm before any of the group's rules acted.
            first = outcomes[0]
            of_groups[name] = report(outcomes, first.rule.scope, first.norm, first.norm < math.inf, {})
    return report(execution.outcomes, None, execution.total_norm, execution.finite, of_groups)


def idle_report(params: list[Tensor]) -> ClipReport:
    """Report on a call in the middle of accumulation, which measures and changes nothing."""
    norm = torch.zeros((), device=dtensor.local(params[0]).device if params else "cpu")
    return ClipReport(norm, finite=norm == 0, clipped=norm != 0, scale=None, threshold=None, skipped=norm != 0)
