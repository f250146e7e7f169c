"""This finds calls and optimizers that got gradients which still had the loss scale."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from distclip._diagnose.finding import Finding
from distclip._diagnose.verdict.received import marked, which_steps
from distclip._diagnose.verdict.recorded_calls import RecordedCall
from distclip._diagnose.verdict.wrong_norm import NormCheck
from distclip._history.format import Mark
from distclip._history.record import Record
from distclip._util.wording import figure

_LEAST_LIMIT = 1e-3  # Nobody means a smaller one.
_UNSCALE_FIRST = "Call scaler.unscale_(optimizer) before it, for each optimizer whose gradients it clips."
_IN_LIGHTNING = (
    "Lightning unscales inside the optimizer's step, so clip in on_before_optimizer_step. With a fused optimizer they "
    "are scaled even there; use distclip's ClipCallback."
)


def still_scaled(calls: Sequence[RecordedCall], check: NormCheck) -> Iterator[Finding]:
    for call in calls:
        local = call.field("local")
        rows = (call.field("loss_scale") != 1) & call.is_limited & (local > 0) & local.isfinite()
        # A script may also divide its norm by the loss scale, and so clip rightly.
        if not rows.any() or check.has_unscaled_norm(call, rows):
            continue
        limits = call.field("limit")[rows]
        scales = call.field("loss_scale")[rows]
        limit = float(limits[0])
        scale = float(scales[0])
        is_known = not limits.isnan().any()
        is_multiplied = _is_multiplied(limits, scales) if is_known else False
        what = (
            f"The call at {call.site.where} comes before the gradients are unscaled, so they are still multiplied by "
            f"the loss scale of {figure(scale)}"
        )
        if is_multiplied is None:
            what += f". Its limit of {figure(limit)} is right only if it was multiplied by that too."
            yield Finding(what, kind="still_scaled", is_certain=False, about=call.site.where)
        elif not is_multiplied:
            what += f", and its limit of {figure(limit)} acts as {figure(limit / scale)}." if is_known else "."
            cure = _IN_LIGHTNING if call.site.is_in_lightning else _UNSCALE_FIRST
            yield Finding(what, (cure,), kind="still_scaled", about=call.site.where)


def received_scaled(record: Record) -> Iterator[Finding]:
    mixed = marked(record, Mark.MIXED)
    scaled = marked(record, Mark.SCALED)
    if mixed.any():
        what = (
            f"A scaled backward pass added to gradients that were unscaled already, in {which_steps(record, mixed)}. "
            "So that pass counts as many times too much as the loss scale is large."
        )
        yield Finding(what, ("Unscale and clip once, after the last pass of a step.",), kind="still_scaled")
    elif scaled.any():
        what = f"An optimizer stepped on gradients that still had the loss scale, in {which_steps(record, scaled)}."
        yield Finding(what, ("Call scaler.step(optimizer) in place of optimizer.step().",), kind="still_scaled")


def _is_multiplied(limits: Tensor, scales: Tensor) -> bool | None:
    """Whether the script has multiplied its limit by the loss scale. None: the numbers allow both."""
    meant = limits / scales
    if len(scales.unique()) > 1:
        if torch.allclose(meant, meant[0]):
            return True
        if torch.allclose(limits, limits[0]):
            return False
    if float(meant.max()) < _LEAST_LIMIT * (1 - 1e-6):
        return False
    # People write round limits, and a loss scale is a power of two.
    is_divided_round = _is_round(float(meant[0]))
    return None if _is_round(float(limits[0])) == is_divided_round else is_divided_round


def _is_round(value: float) -> bool:
    return math.isclose(value, float(f"{value:.2g}"), rel_tol=1e-6)
