"""The judge gives the verdict on a launch.

`verified` says one thing: every optimizer, on every rank, received what a call with the right norm left, to within
`EDIT_TOLERANCE` of its norm. Anything else that was measured is a finding, or a doubt where the user may mean it.
A doubt is a `Finding` that is not certain. The report calls it "undecided".
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from distclip._diagnose.finding import Finding, distinct
from distclip._diagnose.verdict import deepspeed_findings, received, replicas
from distclip._diagnose.verdict.evidence import evidence_in
from distclip._diagnose.verdict.received import marked
from distclip._diagnose.verdict.recorded_calls import RecordedCall, calls_in, logging_lines
from distclip._diagnose.verdict.remarks import HIDE_CLIPPING, cut_short, from_remarks
from distclip._diagnose.verdict.still_scaled import received_scaled, still_scaled
from distclip._diagnose.verdict.wrong_norm import NormCheck
from distclip._history.folder import Launch
from distclip._history.format import Fate, Mark, OptimizerSummary
from distclip._history.record import Record
from distclip._util.wording import rank_list

KINDS = (
    "bad_limit",
    "edited",
    "extra_gradients",
    "left_out",
    "mid_accumulation",
    "no_effect",
    "no_gradient",
    "nonfinite",
    "not_zeroed",
    "still_scaled",
    "unseen",
    "unsynchronised",
    "wrong_norm",
)
_WITHOUT_ALLOW_HINT = ("bad_limit", "no_effect", "nonfinite")  # `--allow` accepts them all the same.


class LaunchVerdict(NamedTuple):
    name: str | None  # It is "verified", "findings" or "not_verified", and None for a `Clipper`'s own records.
    findings: list[Finding]
    doubts: list[Finding]
    evidence: list[str]  # These sentences say what was measured.
    allowed: Collection[str] = ()  # The user accepts these kinds.

    def is_allowed(self, finding: Finding) -> bool:
        return finding.may_be_allowed and finding.kind in self.allowed

    @property
    def status(self) -> int:
        """The exit status of `report`: 1 for a finding, else 3 for a doubt, else 0. Allowed ones do not count."""
        if not all(map(self.is_allowed, self.findings)):
            return 1
        return 0 if all(map(self.is_allowed, self.doubts)) else 3


class Judge:
    """It is shown the launch's records one at a time."""

    def __init__(self, launch: Launch) -> None:
        self._files = [file for file in launch.files if file.kind == "run"]
        self._found: list[Finding] = []
        self._left_out: list[Finding] = []  # They add nothing for a script that never clips.
        self._summaries: set[OptimizerSummary] = set()
        self._never_used: list[tuple[set[str], Finding]] = []  # Each has the models of its record.
        self._records_of = Counter[str]()  # How many records have each model.
        self._evidence: list[str] = []
        self._logging_lines: set[str] = set()
        self._has_steps = False
        self._has_limits = False  # Whether a call before an optimizer's step had a limit.
        self._has_received = False  # Whether an optimizer received what such a call left.
        remarks = {each.name for file in self._files for each in file.remarks}
        self._may_clip_unseen = not remarks.isdisjoint(HIDE_CLIPPING)
        # The local norms of Partial gradients are those of neither shards nor copies.
        self._can_add_up = "partial_gradients" not in remarks

    def see(self, record: Record) -> None:
        if record.tensors is None:
            return
        every_call = calls_in(record)
        lines = logging_lines(every_call)
        logging = [call for call in every_call if call.line in lines]
        calls = [call for call in every_call if call.line not in lines]
        timely = [call for call in calls if call.site.fate != Fate.LATE]
        effective = [call for call in timely if call.site.fate == Fate.RECEIVED and call.is_limited.any()]
        self._logging_lines |= {where for where, is_looser in lines if not is_looser}
        self._has_steps = True
        self._has_limits |= any(call.is_limited.any() for call in timely)
        self._has_received |= any(call.site.fate != Fate.UNUSED and call.is_limited.any() for call in timely)
        self._may_clip_unseen |= bool((marked(record, Mark.OTHER_CODE) & (record.snapshot.field("clipped") > 0)).any())
        self._summaries |= received.summaries_in(record)
        self._found += received.misplaced_calls(calls)
        self._found += self._about_calls(record, timely)
        self._found += received_scaled(record)
        self._found += received.not_zeroed(record)
        self._found += received.nonfinite(record)
        self._found += received.other_code(record)
        self._left_out += received.left_out(record, timely, logging)
        models = {model for file in record.files for model in file.models}
        self._records_of.update(models)
        self._never_used += [(models, each) for each in received.never_used(record, timely)]
        self._evidence += evidence_in(record, effective)

    def verdict(self, allowed: Collection[str] = ()) -> LaunchVerdict:
        if not self._files:
            return LaunchVerdict(None, [], [], [], allowed)
        found = [*map(self._weighed, from_remarks(self._files)), *self._found]
        # The cause is enough, without its consequences.
        causes = {each.kind for each in found if each.is_certain}
        if "bad_limit" not in causes:
            found += received.no_gradient(self._summaries)
        if self._has_limits and ("no_effect" not in causes or "no_effect" in allowed):
            found += self._left_out
        if self._has_received and not self._may_clip_unseen:
            # If another record has the same model, an optimizer may have used those gradients there.
            found += [each for models, each in self._never_used if {self._records_of[one] for one in models} == {1}]
        found = distinct(found)
        if not (self._has_limits or self._may_clip_unseen):  # No flag accepts a script that never clips.
            found = [each._replace(may_be_allowed=each.is_certain) for each in found]
        findings = [each for each in found if each.is_certain]
        doubts = [each for each in found if not each.is_certain]

        # What is missing matters only if nothing else is wrong.
        so_far = LaunchVerdict(None, findings, doubts, [], allowed)
        if so_far.status != 1:
            doubts += self._about_missing_ends()
        if so_far.status == 0 and not self._may_clip_unseen:
            doubts += self._about_silence()
        name = "findings" if findings else "not_verified" if doubts else "verified"
        findings = [*map(_with_allow_hint, findings)]
        doubts = [*map(_with_allow_hint, doubts)]
        return LaunchVerdict(name, findings, doubts, self._evidence, allowed)

    def _weighed(self, remark: Finding) -> Finding:
        """Beside gradients that were only logged, unclipped ones are no certain slip."""
        is_beside_logged = remark.kind == "left_out" and remark.about in self._logging_lines
        return remark._replace(is_certain=False) if is_beside_logged else remark

    def _about_calls(self, record: Record, calls: Sequence[RecordedCall]) -> Iterator[Finding]:
        check = NormCheck(record)
        averaged = replicas.averaged_afterwards(record, calls) or replicas.averaged_by_the_optimizer(record, calls)
        if averaged is not None:  # It explains why the ranks' gradients and norms differ.
            yield averaged
        else:
            if self._can_add_up:
                findings, differing = replicas.unsynchronised(record, calls)
                yield from findings
                yield from check.mistakes(calls, spared=differing)
            yield from replicas.treated_differently(record, calls)
            if self._can_add_up:
                yield from replicas.received_differently(record, calls)
            yield from replicas.clipped_alone(record, calls)
        if not marked(record, Mark.MIXED).any():  # No one scale is in such gradients.
            yield from still_scaled(calls, check)
        yield from received.extra_gradients(record, calls)
        yield from received.undone_or_edited(record, calls)
        yield from deepspeed_findings.unconfirmed_steps(record, calls)
        if record.missing:
            what = f"There is no file of {rank_list(record.missing)}, so the clipping could be checked only in part."
            yield cut_short(what, "Copy all machines' files into one folder.")._replace(kind="wrong_norm")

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
        return [cut_short(what)]

    def _about_silence(self) -> list[Finding]:
        if not self._has_steps:
            return [cut_short("No clipping call and no optimizer step was seen.")]
        if not self._has_limits:
            return [cut_short("The script did not clip: no known call had a limit, and no other code was seen to act.")]
        if not self._has_received:
            what = (
                "No torch optimizer was seen to step on the gradients that the script has clipped. An update that is "
                "written by hand cannot be seen."
            )
            return [_unseen(what, "To have it checked, move it into the step() of a torch.optim.Optimizer subclass.")]
        return []


def _unseen(what: str, *cures: str) -> Finding:
    return Finding(what, cures, kind="unseen", is_certain=False)


def _with_allow_hint(finding: Finding) -> Finding:
    if not finding.may_be_allowed or (finding.is_certain and finding.kind in _WITHOUT_ALLOW_HINT):
        return finding
    return finding._replace(hints=(*finding.hints, f"If you mean it, pass --allow {finding.kind}"))
