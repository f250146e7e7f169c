"""The verdict on a launch. `verified` needs evidence, and silence is none."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from distclip._diagnose.finding import Finding, distinct
from distclip._diagnose.verdict import receipts, replicas
from distclip._diagnose.verdict.calls import RecordedCall, calls_in, only_logs, steps_of
from distclip._diagnose.verdict.norms import NormCheck
from distclip._diagnose.verdict.receipts import marked, which_steps
from distclip._diagnose.verdict.remarks import from_remarks
from distclip._diagnose.verdict.scaling import still_scaled
from distclip._diagnose.verdict.summary import largest_received
from distclip._history.folder import Launch
from distclip._history.format import DEEPSPEED, Fate, Mark
from distclip._history.record import Record
from distclip._util.wording import counted, figure, listed, rank_list, spoken

_LIMITED = {"norm": "the norm to", "rule": "the norm to", "value": "each value to", "ratio": "the ratio to"}


class Verdict(NamedTuple):
    name: str | None  # "verified", "findings" or "not_verified". None: these are a `Clipper`'s own records
    findings: list[Finding]
    doubts: list[Finding]
    evidence: list[str]  # what was measured


class Judge:
    """It is shown the launch's records one at a time."""

    def __init__(self, launch: Launch) -> None:
        self._files = [file for file in launch.files if file.kind == "run"]
        self._found: list[Finding] = []
        self._evidence: list[str] = []
        self._logging_lines: set[str] = set()
        self._has_steps = False
        self._has_limits = False
        self._has_received = False
        # Otherwise the ranks' local norms are not those of shards or copies.
        self._can_add_up = not any(each.name == "partial_gradients" for file in self._files for each in file.remarks)

    def see(self, record: Record) -> None:
        if record.tensors is None:
            return
        calls = calls_in(record)
        timely = [call for call in calls if call.site.fate != Fate.LATE]
        received = [call for call in timely if call.site.fate == Fate.RECEIVED and call.is_limited.any()]
        self._has_steps = True
        self._has_limits |= any(call.is_limited.any() for call in timely)
        self._has_received |= bool(received)
        self._logging_lines |= {call.site.where for call in calls if call.file == 0 and only_logs(call, record)}
        self._found += receipts.misplaced_calls(record, calls)
        self._found += self._about_calls(record, timely)
        self._found += receipts.not_zeroed(record)
        self._found += receipts.nonfinite(record)
        self._found += receipts.unclipped_steps(record, timely)
        self._evidence += _evidence(record, received)

    def verdict(self) -> Verdict:
        if not self._files:
            return Verdict(None, [], [], [])
        remarks = from_remarks(self._files)
        found = [each for each in remarks if each.kind != "left_out" or each.about not in self._logging_lines]
        found = distinct([*found, *self._found])
        findings = [each for each in found if each.is_certain]
        doubts = [each for each in found if not each.is_certain]
        if findings:
            return Verdict("findings", findings, doubts, self._evidence)
        doubts += self._about_missing_ends() or ([] if doubts else self._about_silence())
        return Verdict("not_verified" if doubts else "verified", [], doubts, self._evidence)

    def _about_calls(self, record: Record, calls: Sequence[RecordedCall]) -> Iterator[Finding]:
        check = NormCheck(record)
        if averaged := replicas.averaged_afterwards(record, calls):
            yield averaged
            return
        if self._can_add_up:
            findings, differing = replicas.unsynchronised(record, calls)
            yield from findings
            yield from check.mistakes(calls, spared=differing)
        yield from replicas.clipped_alone(record, calls)
        yield from still_scaled(calls, check)
        yield from receipts.cleared(record, calls, check)
        yield from receipts.other_gradients(record, calls)
        if record.missing and calls:
            what = f"There is no file of {rank_list(record.missing)}, so the clipping could be checked only in part."
            yield Finding(what, ("Copy all machines' files into one folder.",), kind="wrong_norm", is_certain=False)

    def _about_missing_ends(self) -> list[Finding]:
        if any(file.version == 1 for file in self._files):
            return [_unseen("An earlier release made this record, and did not measure what the optimizers received.")]
        counts = Counter(file.process for file in self._files)
        ranks = {file.rank for file in self._files if file.files_of_process != counts[file.process]}
        if not ranks:
            return []
        what = (
            f"The record of {rank_list(ranks)} is not whole. The job is still running or was killed, "
            "or a file was lost or could not be written."
        )
        return [_unseen(what)]

    def _about_silence(self) -> list[Finding]:
        if not self._has_steps:
            return [_unseen("No clipping call and no optimizer step was seen.")]
        if not self._has_limits:
            return [_unseen("The script did not clip: no known call had a limit, and no other code was seen to act.")]
        if not self._has_received:
            return [_unseen("No torch optimizer was seen to step on the gradients that the script has clipped.")]
        return []


def _unseen(what: str) -> Finding:
    return Finding(what, kind="unseen", is_certain=False)


def _evidence(record: Record, received: Sequence[RecordedCall]) -> Iterator[str]:
    by_line: dict[str, list[RecordedCall]] = {}
    for call in received:
        by_line.setdefault(call.site.where, []).append(call)
    sentences = [_about_call(record, calls) for calls in by_line.values()]
    unclipped = marked(record, Mark.UNCLIPPED)
    if not received and unclipped.any():
        sentences.append(f"No known call clips {listed([*map(spoken, record.snapshot.names)], 2)}.")
    elif unclipped.any():
        sentences.append(f"An optimizer stepped with no clipping call in {which_steps(record, unclipped)}.")
    if (largest := largest_received(record)) is not None:
        sentences.append(f"The largest norm that an optimizer received was {figure(largest)}.")
    if (edited := marked(record, Mark.EDITED)).any():
        sentences.append(f"The script changed the gradients in place after clipping, in {which_steps(record, edited)}.")
    if (stale := marked(record, Mark.NOT_ZEROED)).any():
        sentences.append(f"They were not zeroed in {which_steps(record, stale)}.")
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
