"""This writes the sentences below a verdict, which say what each call did."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from distclip._diagnose.verdict.received import marked
from distclip._diagnose.verdict.recorded_calls import RecordedCall, steps_of
from distclip._diagnose.verdict.summary import largest_received
from distclip._history.format import DEEPSPEED, Mark
from distclip._history.record import Record
from distclip._util.wording import counted, figure, listed, spoken

_LIMITED = {"norm": "the norm to", "rule": "the norm to", "value": "each value to", "ratio": "the ratio to"}


def evidence_in(record: Record, received: Sequence[RecordedCall]) -> Iterator[str]:
    by_line: dict[str, list[RecordedCall]] = {}
    for call in received:
        by_line.setdefault(call.site.where, []).append(call)
    sentences = [_about_call(record, calls) for calls in by_line.values()]
    if not received and marked(record, Mark.UNCLIPPED).any():
        sentences.append(f"No known call clips {listed([*map(spoken, record.snapshot.names)], 2)}.")
    largest = largest_received(record)
    if largest is not None:
        sentences.append(f"The largest norm that an optimizer received was {figure(largest)}.")
    if sentences:
        yield " ".join(sentences)


def _about_call(record: Record, calls: Sequence[RecordedCall]) -> str:
    site = calls[0].site
    limits = torch.cat([(call.field("limit") / call.field("loss_scale"))[call.is_limited] for call in calls])
    limits = limits[~limits.isnan()]
    limit = "clips by its rule"
    if len(limits) and site.limits in _LIMITED:
        least = figure(float(limits.min()))
        most = figure(float(limits.max()))
        limit = f"limits {_LIMITED[site.limits]} {least if least == most else f'between {least} and {most}'}"
    clipped = steps_of([], record)
    for call in calls:
        clipped[call.indices[call.field("clipped") > 0]] = True
    name = "DeepSpeed's step" if site.function == DEEPSPEED else site.function
    steps = counted(int(steps_of(calls, record).sum()), "step")
    return f"{name} at {site.where} {limit}, and clipped {int(clipped.sum()):,} of {steps}."
