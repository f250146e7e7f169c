"""What is wrong with a watched script's clipping, from its files alone."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distclip._cli.norms import NormCheck, RecordedCall, calls_in
from distclip._history.reader import RankFile
from distclip._history.record import Record
from distclip._history.shards import are_near
from distclip._util.wording import figure, listed, rank_list

_NOISE = 0.01  # A gradient that should be zero is all rounding, so one below this share of the norm is not compared.
_LEAST_LIMIT = 1e-3  # Nobody means a smaller one.

# For each thing that a rank can tell by itself: the kind, whether it is certain, and the text.
_REMARKS = {
    "spent": (
        "no_effect",
        True,
        "The call at {where} gets a generator that has been read before, so it clips nothing. "
        "Pass model.parameters() anew in each call, or keep a list.",
    ),
    "late": (
        "no_effect",
        True,
        "The call at {where} comes after the optimizer has stepped with the unclipped gradients. "
        "Clip between backward() and step().",
    ),
    "too_early": (
        "no_effect",
        False,
        "A backward pass came between the call at {where} and the optimizer's step, so the step got gradients that "
        "were not clipped. Unless you mean that, clip after the last backward pass of each step.",
    ),
    "other_parameters": (
        "no_effect",
        False,
        "The call at {where} clips parameters that no optimizer then steps, while another optimizer steps unclipped. "
        "If it is meant for that one, pass that optimizer's parameters.",
    ),
    "piling_up": (
        "wrong_norm",
        False,
        "The norm of the call at {where} counts gradients of parameters that no optimizer holds, and that seem to "
        "add up from step to step. Freeze those parameters, or clip only the optimizer's.",
    ),
    "never_unscaled": (
        "still_scaled",
        False,
        "The loss is scaled, but the scaler neither unscales nor steps, so the call at {where} seems to get gradients "
        "that still have the loss scale. Call scaler.unscale_ before it and scaler.step after it, or give the scaler "
        "to the Clipper.",
    ),
    "left_out": (
        "left_out",
        True,
        "The call at {where} clips only some of an optimizer's gradients, and {names} went into the step unclipped. "
        "Pass all of that optimizer's parameters; distclip.clip_grad_norm_ also takes sparse gradients.",
    ),
    "no_gradients": (
        "no_effect",
        False,
        "The call at {where} got no gradient, and an optimizer stepped unclipped. If it should clip those, take the "
        "parameters from the model after wrapping it.",
    ),
    "partial_gradients": (
        "wrong_norm",
        False,
        "Some gradients are Partial, or placed unlike their parameters. Their norm cannot be added up from the ranks' "
        "own, so the norms below are not exact. distclip.audit checks such a model.",
    ),
    "compiled": (
        "wrong_norm",
        False,
        "The script clips or steps inside torch.compile, where distclip does not look, so that part is not checked. "
        "Run a few steps with TORCH_COMPILE_DISABLE=1.",
    ),
    "failure": ("wrong_norm", False, "distclip could not look at some steps on {ranks}. {names}"),
    "too_many_records": ("wrong_norm", False, "The script trains too many sets of parameters; the later are left out."),
    "nothing": (
        "no_effect",
        False,
        "No clipping call and no optimizer step was seen. If the script starts its own ranks, use torchrun.",
    ),
}


class Finding(NamedTuple):
    kind: str
    text: str
    is_certain: bool = True
    about: str = ""  # Of those that have a kind and this in common, one is shown.


def distinct(findings: Iterable[Finding]) -> list[Finding]:
    """A certain finding makes a doubt about the same thing needless."""
    kept: dict[tuple[str, str], Finding] = {}
    for finding in sorted(findings, key=lambda finding: not finding.is_certain):
        kept.setdefault((finding.kind, finding.about or finding.text), finding)
    return [*kept.values()]


def from_remarks(files: Sequence[RankFile]) -> Iterator[Finding]:
    alike: dict[tuple[str, str], tuple[set[int], dict[str, None]]] = {}
    for file in files:
        for note in file.remarks:
            ranks, names = alike.setdefault((note["remark"], note["where"]), (set(), {}))
            ranks.add(file.rank)
            names |= dict.fromkeys(note["names"])
    for (remark, where), (ranks, names) in alike.items():
        if remark in _REMARKS and not (remark == "nothing" and any(file.first_row for file in files)):
            kind, is_certain, text = _REMARKS[remark]
            text = text.format(where=where, names=listed(names), ranks=rank_list(ranks))
            yield Finding(kind, text, is_certain, where)


def from_record(record: Record, can_add_up: bool) -> Iterator[Finding]:
    """Without `can_add_up`, the ranks' local norms are not those of shards or copies."""
    if record.tensors is None:
        return
    calls, check = calls_in(record), NormCheck(record)
    differing = torch.zeros(len(record.snapshot.calls), dtype=torch.bool)
    if can_add_up:
        yield from _unsynchronised(record, calls, differing)
        yield from (Finding("wrong_norm", *found) for found in check.mistakes(calls, differing))
    yield from _clipped_alone(record, calls)
    yield from _still_scaled(calls, check)
    yield from _cleared(record, calls, check)
    if record.missing and calls:
        text = f"There is no file of {rank_list(record.missing)}, so the clipping could be checked only in part."
        yield Finding("wrong_norm", f"{text} Copy all machines' files into one folder.", False)


def _clipped_alone(record: Record, calls: Sequence[RecordedCall]) -> Iterator[Finding]:
    """A rank clips a tensor, and another that holds a copy or a shard of it makes no call in that step."""
    assert record.tensors is not None
    steps = record.snapshot.field("step")
    no_steps = functools.partial(torch.zeros, len(steps), dtype=torch.bool)
    called = defaultdict[int, Tensor](no_steps)  # for each file, the steps that have a call with a limit
    clipped = defaultdict[frozenset[int], Tensor](no_steps)  # for each set of tensors, those where a rank clipped it
    for call in calls:
        called[call.file][call.places[call.field("limit") != math.inf]] = True
        clipped[call.tensors_of_step][call.places[call.field("clipped") > 0]] = True
    for index, (file, held) in enumerate(zip(record.files, record.tensors.tensor_of, strict=True)):
        places = record.places[index][:-1]  # The last step may be unfinished.
        if not len(idle := places[~called[index][places]]):
            continue
        for tensors, acted in clipped.items():
            if len(missed := idle[acted[idle]]) and not tensors.isdisjoint(held):
                text = (
                    f"In step {int(steps[missed[0]]):,} rank {file.rank} made no clipping call, while another rank "
                    "clipped the same tensors. Unless its own code clips alike, they drift apart. "
                    "Make the call on every rank."
                )
                yield Finding("unsynchronised", text, False, "all")
                return


def _still_scaled(calls: Sequence[RecordedCall], check: NormCheck) -> Iterator[Finding]:
    for call in calls:
        limit, scale = call.field("limit"), call.field("loss_scale")
        # A script may also divide its norm by the loss scale, and so clip rightly.
        rows = (scale != 1) & (limit != math.inf) & (call.field("local") > 0) & call.field("local").isfinite()
        if not rows.any() or check.has_unscaled_norm(call, rows):
            continue
        limit, scale = limit[rows], scale[rows]
        is_multiplied = _is_multiplied(limit, scale) if not limit.isnan().any() else False
        text = f"The call at {call.site.where} comes before scaler.unscale_, so the gradients are still multiplied by "
        text += f"the loss scale of {figure(float(scale[0]))}"
        if is_multiplied is None:
            doubt = f". Its limit of {figure(float(limit[0]))} is right only if it was multiplied by that too."
            yield Finding("still_scaled", text + doubt, False, call.site.where)
        elif not is_multiplied:
            acts = f", and its limit of {figure(float(limit[0]))} acts as {figure(float(limit[0] / scale[0]))}"
            text += f"{'' if limit.isnan().any() else acts}. Call scaler.unscale_(optimizer) before it."
            yield Finding("still_scaled", text, True, call.site.where)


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
    given, divided = (math.isclose(x, float(f"{x:.2g}"), rel_tol=1e-6) for x in (float(limits[0]), float(meant[0])))
    return None if given == divided else divided


def _cleared(record: Record, calls: Sequence[RecordedCall], check: NormCheck) -> Iterator[Finding]:
    """Only if it is the rule: a sound script may discard a bad batch by clearing its gradients."""
    made, cleared = Counter[str](), Counter[str]()
    for call in calls:
        clips = call.field("limit") != math.inf
        made[call.site.where] += int(clips.sum())
        if call.site.was_changed and (zero := clips & (call.field("local") == 0)).any():
            own = record.files[call.file].field("own")[call.rows]
            cleared[call.site.where] += int((zero & (own != 0) & (check.norm_of_call(call) == 0)).sum())
    for where, count in cleared.items():
        if 2 * count > made[where]:
            text = f"The call at {where} gets gradients that were cleared after the backward pass. "
            yield Finding("no_effect", text + "Call zero_grad() before backward(), or after step().", True, where)


def _unsynchronised(record: Record, calls: Sequence[RecordedCall], differing: Tensor) -> Iterator[Finding]:
    """Compare replicas by their fingerprints in one step, and by their norms in all. It marks the `differing` steps."""
    assert record.tensors is not None
    files, tensor_of, count = record.files, record.tensors.tensor_of, len(differing)
    clips, clipped = torch.zeros(count, dtype=torch.bool), set[int]()
    for call in calls:
        if (limited := call.field("limit") != math.inf).any():
            clips[call.places[limited]] = True
            clipped |= call.tensors
    pairs: dict[tuple[int, int], list[tuple[int, int]]] = {}  # each pair of files, with the pairs of their columns
    for (first, column), *others in record.tensors.replicas:
        for other, twin in others if tensor_of[first][column] in clipped else ():
            pairs.setdefault((first, other), []).append((column, twin))

    sums: dict[tuple[int, tuple[int, ...]], Tensor] = {}
    found: dict[bool, Finding] = {}
    steps = record.snapshot.field("step")
    for pair, columns in pairs.items():
        for index, chosen in zip(pair, zip(*columns, strict=True), strict=True):
            if (index, chosen) not in sums:
                sums[index, chosen] = torch.full((count,), math.nan, dtype=torch.float64)
                for rows, norms in files[index].norms():
                    sums[index, chosen][record.places[index][rows]] = norms[:, chosen].sum(1, dtype=torch.float64)
        one, two = (files[index] for index in pair)
        ours, theirs = sums[pair[0], tuple(c for c, _ in columns)], sums.pop((pair[1], tuple(c for _, c in columns)))
        prints = [(one.fingerprint(a), two.fingerprint(b), one.columns[a].name) for a, b in columns]
        grads = [(a[1], b[1], name) for a, b, name in prints if a and b]
        tolerance = max([a[1] for a, _, _ in grads], default=1e-3)
        apart = ((ours - theirs).abs() > tolerance * torch.maximum(ours, theirs)) & clips
        names = []
        if one.fingerprint_step == two.fingerprint_step and (at := (steps == one.fingerprint_step) & clips).any():
            floor = _NOISE * math.hypot(*[a[0] for a, _, _ in grads])
            if names := [name for a, b, name in grads if a != b and not are_near(a, b, floor)]:
                apart |= at
        if not apart.any():
            continue
        differing |= apart
        place = int(apart.nonzero()[0])
        marks = [files[index].field("progress")[record.places[index] == place] for index in pair]
        is_certain = torch.equal(*marks)
        text = (
            f"Ranks {one.rank} and {two.rank} are replicas, but in step {int(steps[place]):,} they had different "
            f"gradients{f' for {listed(names)}' if names else ''} when the script clipped. "
        )
        cure = (
            "Clip after the gradients are averaged: run the last backward pass outside no_sync(), and call the "
            "wrapper, not the module inside it."
        )
        doubt = "So did their weights or their counts of passes, so they may only have numbered their steps apart."
        found.setdefault(
            is_certain, Finding("unsynchronised", text + (cure if is_certain else doubt), is_certain, "all")
        )
    yield from found.values()
