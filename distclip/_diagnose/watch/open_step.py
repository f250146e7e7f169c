"""The open step collects the looks at the gradients, at the moments that the watcher chooses."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from distclip._diagnose.watch import looks
from distclip._diagnose.watch.catalog import Catalog, WatchedTensor
from distclip._diagnose.watch.checksums import checksums_of
from distclip._diagnose.watch.gradient_states import GradientStates
from distclip._diagnose.watch.looks import Look, Rows, look_at, scalar_copy
from distclip._diagnose.watch.observations import WatchedStep
from distclip._history.format import Mark
from distclip._history.writer import JobRank, this_job, writer
from distclip._layout import dtensor
from distclip._step.optimizers import parameters_of
from distclip._torch import amp


class OpenStep:
    """The step that the script is in. It knows parameters and optimizers by their ids.

    Attributes:
        called: The parameters whose gradients a call has seen.
        stepped: Those whose optimizer has stepped or was skipped.
        unclipped: Those among them that no call had clipped.
        settled: The tensors whose norm from before clipping is known, and may have changed since.
        last_order: That of the last norm that the script has taken with a function that we know.
    """

    def __init__(self, catalog: Catalog, gradients: GradientStates, remark: Callable[..., None]) -> None:
        self.seen = WatchedStep()
        self.scaler: GradScaler | None = None
        self.passes = 0  # This counts from the start of the run.
        self.called: set[int] = set()
        self.stepped: set[int] = set()
        self.unclipped: set[int] = set()
        self.optimizers: set[int] = set()  # They have stepped, or were skipped.
        self.settled: set[WatchedTensor] = set()
        self.last_order: float | None = None
        self._catalog = catalog
        self._gradients = gradients
        self._remark = remark
        self._covered: set[int] = set()  # These optimizers' gradients have had a look since the last pass.
        self._fingerprinted: set[WatchedTensor] = set()
        self._holders: dict[int, list[int]] | None = None

    def job(self) -> JobRank:
        """The script may have left its process group by the time that the step is written."""
        if self.seen.job is None:
            self.seen.job = this_job()
        return self.seen.job

    def holders(self) -> dict[int, list[int]]:
        """The optimizers of each parameter."""
        if self._holders is None:
            self._holders = {}
            for optimizer in self._catalog.optimizers():
                for param in parameters_of(optimizer):
                    self._holders.setdefault(id(param), []).append(id(optimizer))
        return self._holders

    def pass_added_to(self, reached: set[int]) -> None:
        """A pass has added to these gradients, so the earlier looks do not give the step's norms."""
        self._covered.clear()
        self._holders = None
        tensors = self._catalog.known_tensors(reached) if self.seen.before else set()
        self.settled -= tensors
        for tensor in tensors:
            self.seen.after_pass.pop(tensor, None)
        for call in self.seen.calls:
            if not tensors.isdisjoint(call.tensors):
                call.site = call.site._replace(is_repeat=True)

    def settle(self, tensors: Iterable[WatchedTensor]) -> None:
        """A call with a limit has had the first look at these."""
        for tensor in tensors:
            self.settled.add(tensor)
            self.seen.after_pass.pop(tensor, None)

    def look_after_pass(self, params: list[Tensor], is_scaled: bool) -> None:
        """Look at these gradients now, in case code that we do not know clips them."""
        try:
            rows = self._catalog.rows(params)
        except (ValueError, RuntimeError):  # A wrapper has yet to reduce them.
            self.seen.after_pass.clear()
            return
        look = look_at(rows, self.seen.order)
        look.scaled = frozenset(rows if is_scaled else ())
        self.seen.after_pass |= dict.fromkeys(rows, look)
        self.seen.last_pass = look

    def look_before(self, params: list[Tensor], order: float | None = None) -> tuple[Rows, Look]:
        """Look at these parameters and at their optimizers' others, so that all steps cover the same tensors."""
        ids = set(map(id, params))
        keys = {key for param in ids for key in self.holders().get(param, ())} - self._covered
        optimizers = [optimizer for optimizer in self._catalog.optimizers() if id(optimizer) in keys] if keys else []
        others = [param for optimizer in optimizers for param in parameters_of(optimizer) if id(param) not in ids]
        given = self._catalog.rows(params)
        rows = given | {tensor: row for tensor, row in self._catalog.rows(others).items() if tensor not in self.settled}
        if not self.seen.before and order is not None and order > 0 and order != self.seen.order:
            self.seen.order = order
            self.seen.after_pass.clear()
        self.remark_on_partial(rows)
        look = look_at(rows, self.seen.order)
        if self.scaler is not None:
            look.scaled = self.still_scaled(rows)
        self.take_as_before({tensor: row for tensor, row in rows.items() if tensor not in self.settled}, look)
        self.take_own_norms(rows, look)
        self._covered |= keys
        return given, look

    def remark_on_partial(self, rows: Rows) -> None:
        """Name the gradients whose norm cannot be added up from the ranks' own."""
        with dtensor.quick_attributes():
            if dtensor.ready_gradients([row.param for row in rows.values()]) is not None:
                return
            names = [tensor.name for tensor, row in rows.items() if not dtensor.gradient_is_in_place(row.param)]
        if names:
            self._remark("partial_gradients", names[0], names)

    def still_scaled(self, rows: Rows) -> frozenset[WatchedTensor]:
        """The tensors that certainly have the loss scale, as far as that is known before the scaler unscales."""
        scaled = self._gradients.still_scaled([*{id(row.param): row.param for row in rows.values()}.values()])
        return frozenset(tensor for tensor, row in rows.items() if id(row.param) in scaled)

    def is_covered(self, optimizer: Optimizer) -> bool:
        return id(optimizer) in self._covered

    def take_as_before(self, rows: Rows, look: Look) -> None:
        """Let this look give these tensors' norms from before clipping."""
        seen = self.seen
        if self.job().world > 1:
            seen.checksums += checksums_of({tensor: row for tensor, row in rows.items() if tensor not in seen.before})
        if not seen.before:
            seen.progress = looks.progress_mark(rows, self.passes)
            if any(tensor.may_join for tensor in rows):
                seen.marks |= Mark.MAY_JOIN
        seen.before |= dict.fromkeys(rows, look)
        # A logger may have looked before the gradients were averaged, so the step's last look replaces its first.
        needs_fingerprints = not self._fingerprinted.isdisjoint(rows) or looks.lack_fingerprints(rows)
        if needs_fingerprints and looks.take_fingerprints(rows, look):
            seen.has_fingerprints = True
            self._fingerprinted.update(rows)
        self.note_change()

    def take_own_norms(self, rows: Rows, look: Look) -> None:
        """Note the norms that this rank's own passes have computed for these tensors' models."""
        seen = self.seen
        models = {tensor.model for tensor in rows} if seen.follows_a_pass else set()
        for model in models:
            if model is not None and model.own_norm is not None and (model, self.passes) not in seen.own:
                own = model.own_norm.take_(None, look.on_device.device).norm
                seen.own[model, self.passes] = None if own is None else scalar_copy(own)

    def note_scaled(self, optimizer: Optimizer) -> None:
        """The scaler is about to unscale these gradients, which proves that they have had the loss scale so far."""
        tensors = self._catalog.known_tensors(map(id, parameters_of(optimizer)))
        for look in self.seen.looks():
            if not look.is_unscaled:
                look.scaled |= tensors.intersection(look.tensors)
        self.note_change()

    def note_change(self) -> None:
        if self.seen.loss_scale is None and self.scaler is not None and amp.has_scaled_a_loss(self.scaler):
            self.seen.loss_scale = scalar_copy(amp.loss_scale(self.scaler))
        if self.seen.before:
            self.seen.changed_at = time.monotonic()
            writer().wake()

    def guess_order(self, params: list[Tensor], norm: Tensor) -> float:
        """The order of a norm that the script has taken by its own means. This waits for the device."""
        rows = self._catalog.rows(params)
        given = float(dtensor.local(norm))
        found = {order: looks.local_norm(rows, order) for order in (2.0, math.inf, 1.0)}
        for order, ours in found.items():
            if math.isclose(ours, given, rel_tol=looks.rounding_of([], norm)):
                return order
        # Over shards, the whole norm matches no local one. But the three orders lie far apart.
        if found[math.inf] <= given < found[2.0] / 2:
            return math.inf
        return 1.0 if given >= found[1.0] > 2 * math.sqrt(self.job().world) * found[2.0] else 2.0
