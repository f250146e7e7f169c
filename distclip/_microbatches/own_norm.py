"""The norm of what this rank's backward passes compute, taken before any wrapper reduces it."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from distclip._kernels import on_host, reads_on_host
from distclip._layout.adapters.adapter import Spans
from distclip._layout.parameters import LocalParameters
from distclip._microbatches.leaf_norms import LeafNorm, Summand, leaf_norm, leaf_summand, squares
from distclip._microbatches.leaves import LeafHooks, LeafMap
from distclip._microbatches.outliers import OutlierFilter
from distclip._microbatches.passes import LISTENERS, Pass
from distclip._microbatches.tally import DROPPED, OF_UNKNOWN_SCALE, UNSCALED, Tally
from distclip._step.snapshots import gradient_id, peaks, with_gradients
from distclip._torch.hooks import never_compiled
from distclip._torch.modes import lasting_tensors, real_tensors
from distclip._torch.operations import without_autocast

_PATIENCE = 8  # After so many passes of other models in a row, ours is no longer read before each pass.
_NOTHING = LocalParameters([])


class OwnPasses(NamedTuple):
    """This rank's passes since the last clipping call."""

    norm: Tensor | None  # None if it was not asked for, or cannot be known.
    dropped: Tensor


class _RunningPass:
    def __init__(self, local: LocalParameters) -> None:
        self.local = local
        self.reads_on_host = reads_on_host()
        self.keys: list[int] = []  # The ids of the leaves that it has accumulated into, in the order of `norms`.
        self.norms: list[Summand] = []
        self.has_reached_us = False
        self.scale: Tensor | None = None


class GradientNorms:
    """Takes the norm of each gradient as autograd makes it. It keeps no model alive, and its hooks go with it.

    Args:
        parameters: Finds what to watch. It is asked before each pass, since a model may change or be wrapped.
        scale_of_pass: Gives the loss scale of the running pass, if that starts from a scaled loss.
        is_summed: Whether `take_` is to have a norm.
        outliers: What may drop a gradient, given its norm.
    """

    def __init__(
        self,
        parameters: Callable[[], LocalParameters],
        scale_of_pass: Callable[[], Tensor | None],
        is_summed: bool = True,
        outliers: OutlierFilter | None = None,
    ) -> None:
        self._parameters = parameters
        self._scale_of_pass = scale_of_pass
        self._is_summed = is_summed
        self._outliers = outliers
        self._hooks = LeafHooks(self)
        self._leaves = LeafMap(LocalParameters([]), [])
        self._late: set[int] = set()  # Leaves that had a gradient before their hook, which has not run since.
        self._tallies: dict[int, Tally] = {}  # By the first leaf of their passes.
        self._open: dict[int, Tally] = {}  # Those that have had a pass since the last call.
        # Zero-bubble schedules make a stage's gradients by `autograd.grad`. Beside `backward()` it serves other ends.
        self._returned: dict[int, list[LeafNorm]] = {}
        self._thread = threading.get_ident()
        self._patience = math.inf  # So many more passes of other models may come. It is endless until the first call.
        self._lock = threading.Lock()  # Autograd has a thread for each device.
        LISTENERS.add(self)

    @never_compiled
    def follow(self, local: LocalParameters) -> None:
        """Move the hooks to the leaves that these parameters have now."""
        if not self._late and local.is_plain and self._hooks.are_on([p for p in local.params if p.requires_grad]):
            return
        leaves = local.leaves()
        new = {id(leaf.tensor) for leaf in self._hooks.put_on(leaves)}
        late = self._late | new
        self._late = {id(leaf.tensor) for leaf in leaves if id(leaf.tensor) in late and leaf.has_gradient()}
        if new:
            self._leaves = LeafMap(local, leaves)
            self._tallies = {key: tally for key, tally in self._tallies.items() if key in self._leaves.module_of}
            if self._outliers is not None:
                self._outliers.follow(local, self._leaves)

    # In a backward pass

    def pass_began(self, backward: Pass) -> None:
        """It may be any model's. One in another thread, or after many others, is left until it reaches our hooks."""
        if backward.thread == self._thread and self._patience > 0:
            self._get_ready(backward)

    def _get_ready(self, backward: Pass) -> _RunningPass:
        with self._lock:
            if self not in backward.notes:
                local = _NOTHING
                # A pass of another model must not fail for ours. The clipper's own call will raise.
                with suppress(Exception):
                    local = self._parameters()
                    self.follow(local)
                    self.discard_zeroed_(local, reads_values=True)
                backward.notes[self] = _RunningPass(local)
        running: _RunningPass = backward.notes[self]
        return running

    def leaf_reached(self, key: int, spans: Spans | None, grad: Tensor, backward: Pass) -> Tensor | None:
        running = backward.notes.get(self) or self._get_ready(backward)
        if not running.has_reached_us:
            running.has_reached_us = True
            running.scale = self._scale_of_pass()
        if self._late:
            self._late.discard(key)
        if self._outliers is None and backward.accumulates:
            running.keys.append(key)
            running.norms.append(leaf_summand(grad, spans, running.reads_on_host))
            return None
        norm = leaf_norm(grad, spans, running.reads_on_host)
        if backward.accumulates:
            running.keys.append(key)
            running.norms.append(norm)
        elif self._is_summed:
            self._returned.setdefault(key, []).append(norm)
        if self._outliers is None:
            return None
        return self._outliers.judge(key, grad, norm, backward, running.scale, self._tally)

    def _tally(self, first_leaf: int) -> Tally:
        if first_leaf not in self._tallies:
            self._tallies[first_leaf] = Tally()
        self._open[first_leaf] = self._tallies[first_leaf]
        return self._open[first_leaf]

    def pass_ended(self, backward: Pass, failed: bool) -> None:
        running = backward.notes.get(self)
        if running is None:
            return
        if not running.has_reached_us:
            self._patience -= 1
            return
        self._thread = backward.thread
        self._patience = max(self._patience, _PATIENCE)
        self._leaves.look_for_reductions(backward.outputs)
        with lasting_tensors(), without_autocast():
            for keys, norms in self._leaves.by_module(running.keys, running.norms):
                tally = self._tally(keys[0])
                tally.reached.update(keys)
                if self._is_summed:
                    _add_squares_(tally, norms, running.scale)
            if self._outliers is not None and not failed:
                self._outliers.end_pass_(backward)
            for key, norms in self._returned.items():
                if len(norms) > 1:  # They must not pile up in a loop that never clips.
                    self._returned[key] = [square.sqrt() for square in squares(norms)]
        self._choose_witnesses(running.local)

    # Passes that are zeroed and never used

    def _choose_witnesses(self, local: LocalParameters) -> None:
        """A tally has none while a wrapper keeps its gradients out of sight, where the script cannot zero them."""
        by_id = _by_id(local)
        for tally in self._open.values():
            tally.witness = None
            for param in self._parameters_reached(tally, by_id):
                if param.grad is not None and not tally.is_captured:
                    tally.witness = id(param), gradient_id(param.grad)
                    break

    def _parameters_reached(self, tally: Tally, by_id: dict[int, Tensor]) -> Iterator[Tensor]:
        return (by_id[key] for leaf in tally.reached for key in self._leaves.holders.get(leaf, ()) if key in by_id)

    @never_compiled
    def discard_zeroed_(self, local: LocalParameters, reads_values: bool) -> None:
        """Forget the passes whose gradients are gone. With `reads_values`, also those zeroed in place."""
        if not self._open:
            return
        by_id = _by_id(local)
        for first_leaf, tally in [*self._open.items()]:
            if tally.witness is None or tally.witness[0] not in by_id:
                continue
            key, known = tally.witness
            grad = by_id[key].grad
            if grad is None:
                self._discard_(first_leaf)
            elif reads_values and not known.is_unchanged(grad):
                tally.witness = key, gradient_id(grad)
                self._discard_if_zero_(first_leaf, with_gradients([*self._parameters_reached(tally, by_id)]))

    def _discard_if_zero_(self, first_leaf: int, params: list[Tensor]) -> None:
        with real_tensors(), lasting_tensors():
            is_zeroed = (peaks(params) == 0).all()
            if on_host(is_zeroed) and is_zeroed:
                self._discard_(first_leaf)
            else:
                self._open[first_leaf].discard_if_(is_zeroed)

    def _discard_(self, first_leaf: int) -> None:
        tally = self._open.pop(first_leaf)
        with real_tensors(), lasting_tensors():
            if self._outliers is not None:
                self._outliers.log_if_used(tally)
            tally.discard_()

    # At a clipping call

    @never_compiled
    def take_(self, presumed_scale: Tensor | None, device: torch.device) -> OwnPasses:
        """The passes that have reached this call. `follow` comes first.

        Those that did not start from a scaled loss count as having the `presumed_scale`.
        """
        tallies = [*self._open.values()]
        self._open = {key: tally for key, tally in self._open.items() if tally.is_captured}
        self._patience = _PATIENCE
        if self._outliers is not None:
            self._outliers.log(tallies)
        returned = [
            norm
            for key, norms in self._returned.items()
            if not any(key in tally.reached for tally in tallies)
            for norm in norms
        ]
        self._returned = {}
        with lasting_tensors():
            parts = [part for tally in tallies for part in tally.take_(device)]
        sums = sum(parts[1:], parts[0]) if parts else torch.zeros(3, dtype=torch.float64, device=device)

        is_known = self._is_summed and not self._late and not self._leaves.get_reduced_gradients
        self._late.clear()
        if not is_known:
            return OwnPasses(None, sums[DROPPED])
        others = sum([square.to(device) for square in squares(returned)], sums[OF_UNKNOWN_SCALE])
        if presumed_scale is not None:
            others = _without_scale(others, presumed_scale)
        return OwnPasses((sums[UNSCALED] + others).sqrt(), sums[DROPPED])


def _add_squares_(tally: Tally, norms: list[Summand], scale: Tensor | None) -> None:
    for square in squares(norms):
        if scale is None:
            tally.add_(OF_UNKNOWN_SCALE, square)
        else:
            tally.add_(UNSCALED, _without_scale(square, scale))


def _by_id(local: LocalParameters) -> dict[int, Tensor]:
    return dict(zip(map(id, local.params), local.params, strict=True))


def _without_scale(square: Tensor, scale: Tensor) -> Tensor:
    return square / scale.to(square.device).double().view(()).square()
