"""What is seen of one step. Its numbers are still on their way to the host."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import NamedTuple

from distclip._diagnose.watch.catalog import WatchedModel, WatchedTensor
from distclip._diagnose.watch.looks import Look
from distclip._history.format import CallSite, Mark
from distclip._history.writer import JobRank
from distclip._kernels import HostCopy


@dataclass(eq=False)
class SeenCall:
    """A clipping call, with a look at its gradients on either side."""

    site: CallSite  # without its columns, which depend on the record
    tensors: list[WatchedTensor]
    limit: float | HostCopy  # inf: it only measures. NaN: a rule has no one limit
    found: Look  # in the call's own order of norm
    before: Look  # in the step's order, as is `left`
    left: Look
    norm: HostCopy | None = None  # that it clipped by
    skipped: HostCopy | None = None


class Receipt(NamedTuple):
    """The gradients as one optimizer got them."""

    look: Look
    tensors: list[WatchedTensor]  # those in the look that no optimizer inside its step has had
    calls: list[SeenCall]  # that have clipped some of them, in order
    unclipped: set[WatchedTensor]
    copies: set[WatchedTensor]  # those of master weights, which stand for the `originals` of the step
    overflow: HostCopy | None = None  # It tells a fused optimizer to skip.
    grad_scale: HostCopy | None = None  # A fused optimizer divides the gradients by it.
    marks: Mark = Mark.NONE  # They count only if it got a gradient that is not zero.


@dataclass(eq=False)
class WatchedStep:
    """It ends when its gradients have been stepped on, or discarded after a call."""

    follows_a_pass: bool = False
    job: JobRank | None = None
    order: float = 2.0
    before: dict[WatchedTensor, Look] = field(default_factory=dict)  # the look that gives each tensor's norm
    after_pass: dict[WatchedTensor, Look] = field(default_factory=dict)  # the same, if no known call clips it
    calls: list[SeenCall] = field(default_factory=list)
    receipts: list[Receipt] = field(default_factory=list)
    originals: set[WatchedTensor] = field(default_factory=set)  # clipped, and held by no optimizer
    used: set[WatchedTensor] = field(default_factory=set)  # an optimizer has had its turn on them
    last_pass: Look | None = None  # tells gradients that were zeroed from those that no pass made
    checksums: list[tuple[list[WatchedTensor], HostCopy]] = field(default_factory=list)  # of the weights
    partitions: list[HostCopy] = field(default_factory=list)  # the norms that an engine's optimizer got
    own: dict[tuple[WatchedModel, int], HostCopy | None] = field(default_factory=dict)  # by the count of passes too
    marks: Mark = Mark.NONE
    loss_scale: HostCopy | None = None
    progress: HostCopy | None = None
    has_fingerprints: bool = False
    changed_at: float | None = None  # None: the files know all of it

    def frozen(self) -> WatchedStep:
        """A copy for the writer's thread, while the script goes on."""
        step = copy.copy(self)
        for name in ("before", "after_pass", "receipts", "originals", "used", "checksums", "own"):
            setattr(step, name, copy.copy(getattr(self, name)))
        step.calls = [*map(copy.copy, self.calls)]
        return step

    def looks(self) -> set[Look]:
        calls = [*self.calls, *(call for receipt in self.receipts for call in receipt.calls)]
        found = {*self.before.values(), *self.after_pass.values(), *(receipt.look for receipt in self.receipts)}
        if self.last_pass is not None:
            found.add(self.last_pass)
        return found.union(*((call.found, call.before, call.left) for call in calls))

    def copies(self) -> list[HostCopy]:
        values: list[object] = [self.loss_scale, self.progress, *self.own.values(), *self.partitions]
        values += [look.norms for look in self.looks()]
        values += [value for receipt in self.receipts for value in (receipt.overflow, receipt.grad_scale)]
        values += [checksums for _, checksums in self.checksums]
        values += [value for call in self.calls for value in (call.limit, call.norm, call.skipped)]
        return [value for value in values if isinstance(value, HostCopy)]
