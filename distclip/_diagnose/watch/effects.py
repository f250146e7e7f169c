"""Once a step's numbers are on the host, this compares what the optimizers received with what the calls left."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

from distclip._diagnose.watch.catalog import WatchedTensor
from distclip._diagnose.watch.looks import Look
from distclip._diagnose.watch.observations import OptimizerInput, SeenCall, WatchedStep
from distclip._history.format import EDIT_TOLERANCE, Fate, Mark, OptimizerSummary
from distclip._kernels import HostCopy

_SAME = 1e-4  # Two readings of the same values may differ by this share.
_UNIFORM = 0.02  # The factors by which one scaling has changed several tensors may differ by this share.
_NAMES = 4  # The names of so many parameters stand for an optimizer.

Norms = dict[WatchedTensor, float]


class Effects:
    """What became of one step's gradients on this rank. Only the norms of `as_read` may have the loss scale.

    Attributes:
        before: Each tensor's norm before any clipping.
        received: The norm of all that the optimizers got on this rank, or NaN.
        left_out: For a call's line, the tensors that went into its optimizer's step beside those that it clipped.
        summaries: What kind of gradients each optimizer got.
        has_shrunk: Whether code that is not known has made gradients smaller.
    """

    def __init__(self, step: WatchedStep) -> None:
        self._step = step
        self.loss_scale = number(step.loss_scale, 1.0) or math.nan
        self.as_read = {look: dict(zip(look.tensors, look.norms.lists()[0], strict=True)) for look in step.looks()}
        self.before = {tensor: self._norm(look, tensor) for tensor, look in step.before.items()}
        self.marks = step.marks
        self.left_out: dict[str, list[str]] = {}
        self.summaries: list[OptimizerSummary] = []
        self.has_shrunk = False

        inputs = [given for given in step.inputs if not number(given.overflow, 0.0)]
        got = {tensor: norm for given in inputs for tensor, norm in self._received(given).items()}
        parts = [*got.values(), *(norm for copy in step.partitions for norm in copy.lists()[0])]
        self.received = total(parts, step.order) if parts else math.nan
        if parts:
            self.marks |= Mark.STEPPED
        for given in inputs:
            self._mark_clipped(given, got)
            self._mark_unclipped(given, got)
            self._mark_zeros(given, got)
        self._mark_copies(inputs, got)

    def has_clipped(self, call: SeenCall) -> bool:
        before = self.as_read[call.before]
        return any(norm < before[tensor] < math.inf for tensor, norm in self.as_read[call.left].items())

    def _norm(self, look: Look, tensor: WatchedTensor) -> float:
        return float(self.as_read[look][tensor] / (self.loss_scale if tensor in look.scaled else 1))

    def _received(self, given: OptimizerInput) -> Norms:
        if given.grad_scale is None:
            return {tensor: self._norm(given.look, tensor) for tensor in given.tensors}
        divisor = abs(number(given.grad_scale)) or math.nan
        return {tensor: self.as_read[given.look][tensor] / divisor for tensor in given.tensors}

    def _around(self, calls: Iterable[SeenCall], tensors: Collection[WatchedTensor]) -> tuple[Norms, Norms]:
        """These tensors' norms before the first of the calls, and after the last."""
        before: Norms = {}
        left: Norms = {}
        for call in calls:
            for tensor in filter(tensors.__contains__, call.tensors):
                before.setdefault(tensor, self._norm(call.before, tensor))
                left[tensor] = self._norm(call.left, tensor)
        return before, left

    def _mark_clipped(self, given: OptimizerInput, got: Norms) -> None:
        if given.calls and given.calls[-1].site.fate == Fate.EARLY:  # A later pass explains any difference.
            return
        before, left = self._around(given.calls, set(given.tensors) - given.unclipped)
        self._compare([*before.values()], [*left.values()], [got[tensor] for tensor in left])

    def _mark_copies(self, inputs: list[OptimizerInput], got: Norms) -> None:
        """Master weights may be joined or listed in any order, so only the totals can be compared."""
        copies = [got[tensor] for given in inputs for tensor in given.copies]
        if copies:
            calls = dict.fromkeys(call for given in inputs for call in given.calls)
            before, left = self._around(calls, self._step.originals)
            totals = [[total(norms, self._step.order)] for norms in (before.values(), left.values(), copies)]
            self._compare(totals[0], totals[1], totals[2])

    def _compare(self, before: list[float], left: list[float], received: list[float]) -> None:
        """Mark how the norms that an optimizer `received` differ from those that the calls `left`.

        Only norms are compared, so any edit that restores the norms from `before` the calls counts as `UNDONE`.
        `EDITED` alone is no doubt of kind `edited`. That takes `FAR_OFF`.
        """
        if not any(received):
            self.marks |= Mark.DISCARDED if any(left) else Mark.NONE
            return
        if not math.isfinite(sum(before) + sum(left)) or _are_same(left, received):
            return
        if _are_same(before, received):
            self.marks |= Mark.UNDONE
            return
        self.marks |= Mark.EDITED
        expected = total(left, self._step.order)
        if abs(total(received, self._step.order) - expected) > EDIT_TOLERANCE * expected:
            self.marks |= Mark.FAR_OFF

    def _mark_unclipped(self, given: OptimizerInput, got: Norms) -> None:
        tensors = [tensor for tensor in given.tensors if tensor in given.unclipped]
        if given.calls:
            names = [tensor.name for tensor in tensors if got[tensor]]
            if names:
                self.left_out[given.calls[-1].site.where] = names
            return
        if any(got[tensor] for tensor in tensors):
            self.marks |= Mark.UNCLIPPED
            self._note(given, "unclipped")
        looks = self._step.after_pass
        earlier = {tensor: self._norm(looks[tensor], tensor) for tensor in tensors if tensor in looks}
        if not self._may_be_averaged(earlier, got):
            self.before |= earlier
        before = [self.before[tensor] for tensor in tensors]
        received = [got[tensor] for tensor in tensors]
        if not any(before):  # They came only after the call.
            self.before |= dict(zip(tensors, received, strict=True))
        elif math.isfinite(sum(before)) and not _are_same(before, received):
            self.marks |= Mark.OTHER_CODE
            self.has_shrunk |= sum(received) < sum(before)

    def _mark_zeros(self, given: OptimizerInput, got: Norms) -> None:
        tensors = given.tensors
        if any(got[tensor] for tensor in tensors):
            self._note(given, "gradients")
            self.marks |= given.marks if self.loss_scale != 1 else Mark.NONE
        elif tensors:
            had_some = any(norms.get(tensor) for norms in self.as_read.values() for tensor in tensors)
            self._note(given, "zeroed" if had_some else "nothing")

    def _note(self, given: OptimizerInput, what: str) -> None:
        tensors = given.tensors
        names = tuple(tensor.name for tensor in tensors[:_NAMES])
        model = tensors[0].model
        self.summaries.append(OptimizerSummary(names, len(tensors), what, model.name if model else ""))

    def _may_be_averaged(self, earlier: Norms, got: Norms) -> bool:
        """A script that averages by hand does so after the pass. Unlike clipping, that is no scaling."""
        if self._step.job is None or self._step.job.world == 1 or all(each.cuts or each.copies for each in earlier):
            return False
        factors = [got[tensor] / norm for tensor, norm in earlier.items() if norm]
        return bool(factors) and max(factors) > (1 + _UNIFORM) * min(factors)


def number(value: float | HostCopy | None, otherwise: float = math.nan) -> float:
    if isinstance(value, HostCopy):
        return float(value.lists()[0])
    return otherwise if value is None else value


def total(norms: Collection[float], order: float) -> float:
    """The norm of a whole, from its parts' norms."""
    plain_sum = sum(norms)
    if not math.isfinite(plain_sum) or not plain_sum:
        return plain_sum
    if order == 2:
        return math.hypot(*norms)
    largest = max(norms)
    if order == math.inf:
        return largest
    return largest * float(sum((x / largest) ** order for x in norms) ** (1 / order))


def _are_same(norms: list[float], others: list[float]) -> bool:
    return all(math.isclose(norm, other, rel_tol=_SAME) for norm, other in zip(norms, others, strict=True))
