"""These classes hold what was observed in one step, while its numbers are still on their way to the host."""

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

    site: CallSite  # Its columns are filled in later, since they depend on the record.
    tensors: list[WatchedTensor]
    limit: float | HostCopy  # It is inf if the call only measures, and NaN for a rule without one limit.
    found: Look  # This has the call's own order of norm.
    before: Look  # This and `left` have the step's order.
    left: Look
    norm: HostCopy | None = None  # The call clipped by this.
    skipped: HostCopy | None = None


class OptimizerInput(NamedTuple):
    """The gradients as one optimizer got them."""

    look: Look
    tensors: list[WatchedTensor]  # Those that an inner optimizer has stepped on are left out.
    calls: list[SeenCall]  # These have clipped some of them, in this order.
    unclipped: set[WatchedTensor]
    copies: set[WatchedTensor]  # These master weights stand for the `originals` of the step.
    overflow: HostCopy | None = None  # It tells a fused optimizer to skip.
    grad_scale: HostCopy | None = None  # A fused optimizer divides the gradients by it.
    marks: Mark = Mark.NONE  # They count only if it got a gradient that is not zero.


@dataclass(eq=False)
class WatchedStep:
    """A step ends when its gradients have been stepped on, or discarded after a call.

    Attributes:
        before: For each tensor, the look that gives its norm before any clipping.
        after_pass: The same from just after the backward pass, for tensors that no known call has clipped.
        originals: The tensors that a call has clipped, and that an optimizer got only copies of.
        used: The tensors whose optimizer has stepped, or was skipped by a scaler.
        last_pass: The look after the last pass, which tells zeroed gradients from those that no pass made.
        checksums: Some tensors, with the checksums of their weights.
        partitions: The norms that a DeepSpeed engine's optimizer got.
        own: This rank's own norm, for each model and count of passes.
        progress: A checksum that replicas share while they are at the same step.
        changed_at: The time of the last change, or None if the files have all of it.
    """

    follows_a_pass: bool = False
    job: JobRank | None = None
    order: float = 2.0
    before: dict[WatchedTensor, Look] = field(default_factory=dict)
    after_pass: dict[WatchedTensor, Look] = field(default_factory=dict)
    calls: list[SeenCall] = field(default_factory=list)
    inputs: list[OptimizerInput] = field(default_factory=list)
    originals: set[WatchedTensor] = field(default_factory=set)
    used: set[WatchedTensor] = field(default_factory=set)
    last_pass: Look | None = None
    checksums: list[tuple[list[WatchedTensor], HostCopy]] = field(default_factory=list)
    partitions: list[HostCopy] = field(default_factory=list)
    own: dict[tuple[WatchedModel, int], HostCopy | None] = field(default_factory=dict)
    marks: Mark = Mark.NONE
    loss_scale: HostCopy | None = None
    progress: HostCopy | None = None
    has_fingerprints: bool = False
    changed_at: float | None = None

    def frozen(self) -> WatchedStep:
        """A copy for the writer's thread, while the script goes on."""
        step = copy.copy(self)
        for name in ("before", "after_pass", "inputs", "originals", "used", "checksums", "own"):
            setattr(step, name, copy.copy(getattr(self, name)))
        step.calls = [*map(copy.copy, self.calls)]
        return step

    def looks(self) -> set[Look]:
        calls = [*self.calls, *(call for given in self.inputs for call in given.calls)]
        found = {*self.before.values(), *self.after_pass.values(), *(given.look for given in self.inputs)}
        if self.last_pass is not None:
            found.add(self.last_pass)
        return found.union(*((call.found, call.before, call.left) for call in calls))

    def copies(self) -> list[HostCopy]:
        values: list[object] = [self.loss_scale, self.progress, *self.own.values(), *self.partitions]
        values += [look.norms for look in self.looks()]
        values += [value for given in self.inputs for value in (given.overflow, given.grad_scale)]
        values += [checksums for _, checksums in self.checksums]
        values += [value for call in self.calls for value in (call.limit, call.norm, call.skipped)]
        return [value for value in values if isinstance(value, HostCopy)]
