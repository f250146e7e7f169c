"""This watches `Clipper.backward_and_step`, whose gradients exist a bucket at a time and never all at once."""

from __future__ import annotations

import math

from torch import Tensor
from torch.optim import Optimizer

from distclip._diagnose.watch import looks
from distclip._diagnose.watch.catalog import Catalog
from distclip._diagnose.watch.looks import Look, look_at, scalar_copy
from distclip._diagnose.watch.observations import OptimizerInput, SeenCall
from distclip._diagnose.watch.open_step import OpenStep
from distclip._engine.calls import ClippingCall
from distclip._history.format import CallSite, Fate
from distclip._step.optimizers import parameters_of
from distclip._step.snapshots import with_gradients


class BucketedStep:
    """It joins the buckets' looks, so that the step reads like one with a single call."""

    def __init__(self, call: ClippingCall, where: str, step: OpenStep, catalog: Catalog) -> None:
        self.call = call
        self.has_begun_its_pass = False
        self._where = where
        self._step = step
        self._catalog = catalog
        self._before: list[Look] = []
        self._received: dict[Optimizer, list[Look]] = {}

    def bucket_filled(self, params: list[Tensor]) -> None:
        rows = self._catalog.rows(params)
        self._before.append(look_at(rows, 2.0))
        self._step.take_as_before(rows, self._before[-1])
        self._step.seen.changed_at = None  # Half a step must not be written.

    def receive(self, optimizer: Optimizer) -> None:
        rows = self._catalog.rows(with_gradients(parameters_of(optimizer)))
        self._received.setdefault(optimizer, []).append(look_at(rows, 2.0))

    def end(self) -> None:
        step = self._step
        call = self.call
        clipped = self._catalog.rows(call.parameters.params)
        held = self._catalog.rows([*getattr(call.parameters, "stepped", ())])
        idle = {tensor: row for tensor, row in (clipped | held).items() if tensor not in step.seen.before}
        zeros = look_at(idle, 2.0)
        step.take_as_before(idle, zeros)
        step.take_own_norms(clipped, zeros)
        step.seen.after_pass.clear()

        before = looks.joined([*self._before, zeros])
        received = [looks.joined(some) for some in self._received.values()]
        fate = Fate.RECEIVED if received else Fate.UNUSED
        rounding = looks.rounding_of([], call.norm)
        site = CallSite(
            call.function, self._where, (), 2.0, rounding, limits=call.limits, fate=fate, is_in_backward=True
        )
        limit = math.nan if call.limit is None else call.limit
        seen = SeenCall(site, [*clipped], limit, before, before, left=looks.joined([before, *received]))
        seen.norm = scalar_copy(call.report.total_norm)
        seen.skipped = scalar_copy(call.report.skipped)
        step.seen.calls.append(seen)
        step.seen.used |= held.keys()
        for look in received:
            tensors = [*dict.fromkeys(look.tensors)]
            unclipped = set(tensors) - clipped.keys()
            calls = [seen] if limit != math.inf and len(unclipped) < len(tensors) else []
            step.seen.inputs.append(OptimizerInput(look, tensors, calls, unclipped if calls else set(tensors), set()))
        step.note_change()
