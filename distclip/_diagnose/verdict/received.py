"""This checks that a watched script's optimizers received what its calls had left."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from distclip._diagnose.finding import Finding
from distclip._diagnose.verdict.recorded_calls import RecordedCall
from distclip._diagnose.verdict.remarks import finding_for
from distclip._diagnose.verdict.summary import culprits
from distclip._history.format import EDIT_TOLERANCE, Fate, Mark, OptimizerSummary
from distclip._history.record import Record
from distclip._util.graphs import grouped
from distclip._util.wording import counted, figure, listed, printable, rank_list, spoken

_IN_A_ROW = 20  # So many skipped steps in a row are no routine.
_EXTRA_SHARE = 0.01  # This share of a call's squared norm may lie in gradients that are not used.
_BUDGET_ROUNDING = 0.01  # bfloat16 rounds each bucket's factor and each product.


def marked(record: Record, marks: Mark) -> Tensor:
    """For each step, whether any rank has given it one of these."""
    found = torch.zeros(len(record.snapshot.calls), dtype=torch.bool)
    for file, indices in zip(record.files, record.indices, strict=True):
        found[indices[file.marked(marks)]] = True
    return found


def which_steps(record: Record, steps: Tensor) -> str:
    first = int(record.snapshot.field("step")[steps].min())
    return f"{int(steps.sum()):,} of {counted(len(steps), 'step')}, first in step {first:,}"


def misplaced_calls(calls: Sequence[RecordedCall]) -> Iterator[Finding]:
    for call in calls:
        where = call.site.where
        if call.site.fate == Fate.LATE:
            yield finding_for("late", where)
        elif call.site.fate == Fate.EARLY:
            what = (
                f"The call at {where} clips gradients that a later backward pass adds to before the optimizer's step. "
                "So the earlier passes count for less than the later ones."
            )
            cure = "Clip once, after the last backward pass of each step."
            yield Finding(what, (cure,), kind="mid_accumulation", about=where)


def not_zeroed(record: Record) -> Iterator[Finding]:
    stale = marked(record, Mark.NOT_ZEROED)
    if stale.any():
        is_the_rule = bool(stale.sum() >= 2 and 3 * stale.sum() >= marked(record, Mark.STEPPED).sum())
        what = f"The optimizer got gradients that still held those of an earlier step, in {which_steps(record, stale)}."
        cure = "Call zero_grad() after each step, on everything that the backward pass reaches."
        yield Finding(what, (cure,), kind="not_zeroed", is_certain=is_the_rule, about="all")


def no_gradient(summaries: Collection[OptimizerSummary]) -> Iterator[Finding]:
    """An optimizer has received only zeros. `summaries` must be those of all ranks and records."""
    for same in grouped(sorted(summaries), lambda each: (each.model, each.names, each.size)):
        kinds = {each.what for each in same}
        if "gradients" in kinds:
            continue
        what = f"The optimizer of {_parameters_of(same[0])} received a norm of zero in every step"
        if "zeroed" in kinds:
            what += ": the backward passes made gradients, and the script zeroed them before the step."
            cure = "Call zero_grad() before backward(), or after step()."
        else:
            what += ", since no backward pass made a gradient for it."
            cure = (
                "Look for a detach(), a loss weight of zero or frozen weights, and make the optimizer after the model "
                "has been wrapped or copied."
            )
        yield Finding(what, (cure,), kind="no_gradient")


def summaries_in(record: Record) -> set[OptimizerSummary]:
    """Formats 1 and 2 tell only what all of a record's optimizers received together."""
    if record.files[0].version >= 3:
        return set[OptimizerSummary]().union(*(file.receipts for file in record.files))
    received = record.received[~record.received.isnan()]
    if not len(received):
        return set()
    had_some = any((file.field("own") > 0).any() for file in record.files) or record.snapshot.field("norm").any()
    what = "gradients" if received.any() else "zeroed" if had_some else "nothing"
    return {OptimizerSummary(tuple(record.snapshot.names[:4]), len(record.snapshot.names), what)}


def _parameters_of(summary: OptimizerSummary) -> str:
    names = [*map(spoken, summary.names[:2])]
    if summary.size > 2:
        names.append(f"{summary.size - 2:,} more")
    return f"{printable(summary.model)}'s {listed(names)}" if summary.model else listed(names)


def extra_gradients(record: Record, calls: Sequence[RecordedCall]) -> Iterator[Finding]:
    """A call's norm counts gradients that no optimizer then uses."""
    received = [call for call in calls if call.site.fate == Fate.RECEIVED and call.site.limits in ("norm", "rule")]
    if not any(call.unused for call in received):
        return
    used_here: dict[int, frozenset[int]] = {}
    for call in received:
        used_here[call.file] = used_here.get(call.file, frozenset()) | (call.tensors - call.unused)
    used_anywhere = frozenset[int]().union(*used_here.values())
    norm_of = functools.lru_cache(16)(lambda tensors: record.norm_of(sorted(tensors)))
    for call in received:
        # Under a ZeRO of the script's own, each rank's optimizer has a part of the replicas.
        unused = call.unused - (used_anywhere - used_here[call.file])
        if not unused:
            continue
        shares = (norm_of(unused) / norm_of(call.tensors))[call.indices].square()
        shares = shares[call.is_limited & (shares > _EXTRA_SHARE)]
        if len(shares):
            names = _names(record, unused)
            what = (
                f"Up to {float(shares.max()):.0%} of the squared norm at {call.site.where} lies in gradients that no "
                f"optimizer then used, of {names}. So the others are clipped too hard."
            )
            cure = "Freeze those parameters, or clip only the optimizer's. An update written by hand cannot be seen."
            yield Finding(what, (cure,), kind="extra_gradients", is_certain=False, about=call.site.where)


def never_used(record: Record, calls: Sequence[RecordedCall]) -> Iterator[Finding]:
    """A call clips only gradients that no optimizer uses in any step of the record."""
    used = frozenset[int]().union(*{call.tensors - call.unused for call in calls})
    for tensors, where in {call.tensors: call.site.where for call in calls if call.is_limited.any()}.items():
        if tensors.isdisjoint(used) and record.norm_of(sorted(tensors)).any():
            what = f"No optimizer ever used the gradients that the call at {where} clips, of {_names(record, tensors)}."
            cure = "Call step() on their optimizer. An update written by hand cannot be seen."
            yield Finding(what, (cure,), kind="extra_gradients", is_certain=False, about=where)


def _names(record: Record, tensors: Collection[int]) -> str:
    return listed([spoken(record.snapshot.names[tensor]) for tensor in sorted(tensors)], 3)


def undone_or_edited(record: Record, calls: Sequence[RecordedCall]) -> Iterator[Finding]:
    """`Mark.UNDONE` gives the finding `no_effect`, and `Mark.FAR_OFF` the doubt `edited`. Smaller edits pass."""
    undone = marked(record, Mark.UNDONE)
    if undone.any():
        where = _line_of(calls, undone)
        what = (
            f"The optimizer got the gradients as they were before the call at {where}, in "
            f"{which_steps(record, undone)}. It may step on copies that were made earlier."
        )
        cure = "Copy the gradients after the call, or clip the parameters that the optimizer holds."
        yield Finding(what, (cure,), kind="no_effect", about=where)
    edited = _far_off(record) | _over_the_budget(record, calls)
    if edited.any():
        where = _line_of(calls, edited)
        first = int(edited.nonzero()[0])
        what = (
            f"An optimizer received a norm that is over 10% off what the call at {where} left, in "
            f"{which_steps(record, edited)}. There the optimizers got {figure(float(record.received[first]))} in all."
        )
        cure = "Clip last: unscale, divide and add to the gradients before the call, and clip what the optimizer holds."
        yield Finding(what, (cure,), kind="edited", is_certain=False, about=where)


def _far_off(record: Record) -> Tensor:
    """The steps in which an optimizer got much more or much less than a call had left."""
    far_off = marked(record, Mark.FAR_OFF)
    left = torch.minimum(record.snapshot.field("norm"), record.snapshot.field("threshold"))
    is_total_near = (record.received - left).abs() <= EDIT_TOLERANCE * left
    first = record.files[0]
    optimizers = {(each.model, each.names) for each in first.receipts}
    if first.version < 3:  # It marked every edit, and the totals must tell how large one was.
        far_off = marked(record, Mark.EDITED | Mark.REPLACED) & ~is_total_near & (record.received > 0)
    elif any(column.cuts for column in first.columns) and len(optimizers) == 1:
        # Each rank has judged its own shard, but the norm over all ranks is the one that counts.
        far_off &= ~is_total_near
    return far_off


def _over_the_budget(record: Record, calls: Sequence[RecordedCall]) -> Tensor:
    """`backward_and_step` promises only to keep the limit, and only for the gradients that it clips."""
    over = torch.zeros_like(record.received, dtype=torch.bool)
    budgeted = [call for call in calls if call.site.is_in_backward and call.site.limits == "norm"]
    if not budgeted:
        return over
    trained = set((record.snapshot.matrix > 0).any(0).nonzero().flatten().tolist())
    received = _least_received(record)
    for call in budgeted:
        if call.tensors >= trained:
            is_over = received[call.indices] > call.field("limit") * (1 + _BUDGET_ROUNDING)
            over[call.indices[is_over]] = True
    return over


def _least_received(record: Record) -> Tensor:
    """The total is exact if all tensors are cut alike or get one factor. Otherwise only each rank's own norm is."""
    if all(len({column.cuts for column in file.columns}) == 1 for file in record.files):
        return record.received
    largest = torch.zeros_like(record.received)
    for file, indices in zip(record.files, record.indices, strict=True):
        largest[indices] = largest[indices].fmax(file.field("received"))
    return largest


def other_code(record: Record) -> Iterator[Finding]:
    changed = marked(record, Mark.OTHER_CODE)
    if changed.any():
        what = (
            f"Code that distclip does not know, or that is compiled, changed the gradients in "
            f"{which_steps(record, changed)}. If it clips, the norms below are from before it, and it is not checked."
        )
        cure = "To check it, use torch's or distclip's functions, or run with TORCH_COMPILE_DISABLE=1."
        yield Finding(what, (cure,), kind="unseen", is_certain=False, about="other code")


def left_out(record: Record, clipping: Sequence[RecordedCall], logging: Sequence[RecordedCall]) -> Iterator[Finding]:
    """An optimizer steps on gradients that no call has clipped. A rank tells by itself if it has clipped ones too."""
    cure = "Clip them before each of that optimizer's steps."
    unclipped = marked(record, Mark.UNCLIPPED) & ~marked(record, Mark.OTHER_CODE)
    if unclipped.any():
        known = sorted(each for each in summaries_in(record) if each.what == "unclipped")
        which = "The optimizer of {names}" if known else "An optimizer"
        what = f"{which} stepped on gradients that no call had clipped, in {which_steps(record, unclipped)}."
        yield Finding(what, (cure,), [*map(_parameters_of, known)], kind="left_out", is_certain=False)
    clipped = frozenset[int]().union(*{call.tensors for call in clipping if call.is_limited.any()})
    for call in logging:
        only_logged = sorted(call.tensors - call.unused - clipped)
        if call.site.fate in (Fate.RECEIVED, Fate.EARLY) and only_logged and record.norm_of(only_logged).any():
            names = _names(record, only_logged)
            what = f"Only the call at {call.site.where}, which never changed a gradient, saw those of {names}."
            yield Finding(what, (cure,), kind="left_out", is_certain=False, about=call.site.where)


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
        long = (values & (lengths >= _IN_A_ROW)).nonzero()
        if len(long):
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
