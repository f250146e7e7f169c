"""Did a watched script's optimizers receive what its calls had left?"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from distclip._diagnose.finding import Finding
from distclip._diagnose.verdict.calls import RecordedCall, only_logs, steps_of
from distclip._diagnose.verdict.norms import NormCheck
from distclip._diagnose.verdict.remarks import finding_for
from distclip._diagnose.verdict.summary import culprits
from distclip._history.format import DEEPSPEED, Fate, Mark
from distclip._history.record import Record
from distclip._util.wording import counted, figure, listed, rank_list, spoken

_IN_A_ROW = 20  # skipped steps that are no routine
_ENGINE_ROUNDING = 0.03  # DeepSpeed may take its norm in 16 bits.


def marked(record: Record, marks: Mark) -> Tensor:
    """For each step, whether any rank has given it one of these."""
    found = torch.zeros(len(record.snapshot.calls), dtype=torch.bool)
    for file, indices in zip(record.files, record.indices, strict=True):
        found[indices[file.marked(marks)]] = True
    return found


def which_steps(record: Record, steps: Tensor) -> str:
    first = int(record.snapshot.field("step")[steps].min())
    return f"{int(steps.sum()):,} of {counted(len(steps), 'step')}, first in step {first:,}"


def misplaced_calls(record: Record, calls: Sequence[RecordedCall]) -> Iterator[Finding]:
    received = {call.site.where for call in calls if call.site.fate in (Fate.RECEIVED, Fate.EARLY)}
    unclipped = marked(record, Mark.UNCLIPPED)
    for call in calls:
        where = call.site.where
        is_unused = call.site.fate == Fate.UNUSED and where not in received and bool(unclipped[call.indices].any())
        if not (is_unused or call.site.fate in (Fate.LATE, Fate.EARLY)) or only_logs(call, record):
            continue
        if call.site.fate == Fate.LATE:
            yield finding_for("late", where)
        elif call.site.fate == Fate.EARLY:
            what = (
                f"The call at {where} clips gradients that a later backward pass adds to before the optimizer's step. "
                "So the earlier passes count for less than the later ones."
            )
            cure = "Clip once, after the last backward pass of each step."
            yield Finding(what, (cure,), kind="mid_accumulation", about=where)
        else:
            yield finding_for("other_parameters", where)


def cleared(record: Record, calls: Sequence[RecordedCall], check: NormCheck) -> Iterator[Finding]:
    """Only if it is the rule: a sound script may discard a bad batch by clearing its gradients."""
    made = Counter[str]()
    empty = Counter[str]()
    for call in calls:
        made[call.site.where] += int(call.is_limited.sum())
        if call.site.was_changed and (zero := call.is_limited & (call.field("local") == 0)).any():
            own = record.files[call.file].field("own")[call.rows]
            empty[call.site.where] += int((zero & (own != 0) & (check.norm_of_call(call) == 0)).sum())
    for where, count in empty.items():
        if 2 * count > made[where]:
            what = f"The call at {where} gets gradients that were cleared after the backward pass."
            yield Finding(
                what, ("Call zero_grad() before backward(), or after step().",), kind="no_effect", about=where
            )


def not_zeroed(record: Record) -> Iterator[Finding]:
    stale = marked(record, Mark.NOT_ZEROED)
    if stale.sum() >= 2 and 3 * stale.sum() >= marked(record, Mark.STEPPED).sum():
        what = f"The optimizer got gradients that still held those of an earlier step, in {which_steps(record, stale)}."
        cure = "Call zero_grad() after each step, on everything that the backward pass reaches."
        yield Finding(what, (cure,), kind="not_zeroed", about="all")


def other_gradients(record: Record, calls: Sequence[RecordedCall]) -> Iterator[Finding]:
    """The optimizers' gradients are not those that the calls left, and an edit in place does not explain it."""
    if (undone := marked(record, Mark.UNDONE)).any():
        where = _line_of(calls, undone)
        what = (
            f"The optimizer got the gradients as they were before the call at {where}, in "
            f"{which_steps(record, undone)}. It steps on copies that were made earlier."
        )
        cure = "Copy the gradients after the call, or clip the parameters that the optimizer holds."
        yield Finding(what, (cure,), kind="no_effect", about=where)
    if (replaced := marked(record, Mark.REPLACED)).any():
        where = _line_of(calls, replaced)
        what = f"The optimizer got other gradients than the call at {where} left, in {which_steps(record, replaced)}."
        cure = "Clip last, and clip the parameters that the optimizer holds."
        yield Finding(what, (cure,), kind="no_effect", is_certain=False, about=where)
    for call in calls:
        if call.site.function == DEEPSPEED and call.file == 0 and not record.missing:
            expected = torch.minimum(call.field("norm"), call.field("limit"))
            received = record.received[call.indices]
            if (is_off := ((received - expected).abs() > _ENGINE_ROUNDING * expected) & expected.isfinite()).any():
                row = int(is_off.nonzero()[0])
                what = (
                    f"DeepSpeed's norm and limit give {figure(float(expected[row]))}, but the ranks' optimizers got "
                    f"a norm of {figure(float(received[row]))}. They may hold copies, or clip in their own kernels."
                )
                yield Finding(what, kind="wrong_norm", is_certain=False, about=DEEPSPEED)


def unclipped_steps(record: Record, calls: Sequence[RecordedCall]) -> Iterator[Finding]:
    if (changed := marked(record, Mark.OTHER_CODE)).any():
        what = (
            f"Code that distclip does not know, or that is compiled, changed the gradients in "
            f"{which_steps(record, changed)}. If it clips, the norms below are from before it, and it is not checked."
        )
        cure = "To check it, use torch's or distclip's functions, or run with TORCH_COMPILE_DISABLE=1."
        yield Finding(what, (cure,), kind="unseen", is_certain=False, about="other code")
        return
    limits = [call.field("limit")[call.is_limited] for call in calls if call.site.limits in ("norm", "rule")]
    limit = float(torch.cat([*limits, torch.zeros(1, dtype=torch.float64)]).nan_to_num(0.0).max())
    clips = steps_of(calls, record)
    lapsed = marked(record, Mark.LAPSED)
    if clips.any():
        lapsed |= marked(record, Mark.UNCLIPPED) & ~clips
    if (lapsed := lapsed & (record.received > limit)).any():
        what = f"An optimizer that is clipped at other times got no clipping call in {which_steps(record, lapsed)}."
        yield Finding(what, ("Clip before every step.",), kind="no_effect", is_certain=False, about="lapsed")


def nonfinite(record: Record) -> Iterator[Finding]:
    stepped = marked(record, Mark.STEPPED)
    spoiled = torch.zeros_like(stepped)
    for file, indices in zip(record.files, record.indices, strict=True):
        spoiled[indices[file.marked(Mark.STEPPED) & ~file.field("received").isfinite()]] = True
    is_broken = ~record.snapshot.field("norm").isfinite()
    if spoiled.any():
        index = int(spoiled.nonzero()[0])
        what = f"The optimizer stepped on NaN or inf in {which_steps(record, spoiled)}{_origin(record, index)}"
        cure = "Skip a step whose norm is not finite, as distclip.Clipper does, and look for the cause in that step."
        yield Finding(what, (cure,), kind="nonfinite", about="all")
    elif record.files[0].version != 1:
        skipped = ~stepped & (is_broken | (record.snapshot.field("skipped") > 0))
        values, lengths = skipped.unique_consecutive(return_counts=True)
        if len(long := (values & (lengths >= _IN_A_ROW)).nonzero()):
            streak = int(long[0])
            index = int(lengths[:streak].sum())
            step = int(record.snapshot.field("step")[index])
            what = f"{int(lengths[streak]):,} steps in a row were skipped, from step {step:,}{_origin(record, index)}"
            cure = "The model does not train then. Look for the cause in the first of those steps."
            yield Finding(what, (cure,), kind="nonfinite", about="all")


def _origin(record: Record, index: int) -> str:
    if math.isfinite(record.snapshot.call(index).norm):
        return ". The gradients were finite before clipping."
    found = culprits(record, index)
    ranks = found["ranks"] or [file.rank for file in record.files]
    return f", in {listed([*map(spoken, found['parameters'])], 3) or 'the gradients'} on {rank_list(ranks)}."


def _line_of(calls: Sequence[RecordedCall], steps: Tensor) -> str:
    return next((call.site.where for call in calls if (steps[call.indices] & call.is_limited).any()), "an earlier step")
