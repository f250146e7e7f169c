"""The norm of what this rank's backward passes compute, taken before any wrapper reduces it."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from distclip._kernels import Batch, float64_device, on_host, reads_on_host
from distclip._layout.adapters.adapter import Spans
from distclip._layout.local_tensors import dense_values, local_tensor
from distclip._layout.parameters import LocalParameters
from distclip._microbatches.leaves import LeafHooks, LeafMap
from distclip._microbatches.outliers import LeafNorm, OutlierFilter
from distclip._microbatches.passes import LISTENERS, Pass
from distclip._microbatches.tally import DROPPED, OF_UNKNOWN_SCALE, UNSCALED, Tally
from distclip._step.snapshots import gradient_id, peaks, with_gradients
from distclip._torch.hooks import never_compiled
from distclip._torch.modes import lasting_tensors, real_tensors
from distclip._torch.operations import by_device_and_dtype, concatenate, without_autocast

_SMALL = 2**11  # elements. Up to here, the CPU's running sum in float32 keeps enough digits.
_MEDIUM = 2**16  # Up to here, a float64 copy costs the CPU less than choosing kernels.
_PATIENCE = 8  # passes of other models, after which we no longer read our model before each
_NOTHING = LocalParameters([])


class OwnPasses(NamedTuple):
    """This rank's passes since the last clipping call."""

    norm: Tensor | None  # None if it was not asked for, or cannot be known.
    dropped: Tensor


class _RunningPass:
    def __init__(self, local: LocalParameters) -> None:
        self.local = local
        self.reads_on_host = reads_on_host()
        self.keys: list[int] = []  # The leaves that it has accumulated into, beside their `norms`.
        self.norms: list[LeafNorm] = []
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
        self._others_passes: int | None = None  # Since our last one. They are not counted until the first call.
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
        if backward.thread == self._thread and (self._others_passes or 0) < _PATIENCE:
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
        norm: LeafNorm
        is_small = running.reads_on_host and spans is None and type(grad) is Tensor and grad.numel() <= _SMALL
        if not (is_small and grad.is_cpu and grad.dtype is torch.float32 and grad.layout is torch.strided):
            norm = _wide_norm(grad, spans, running.reads_on_host)
        elif self._outliers is None and backward.accumulates:
            # Its elements add up like norms, and one read of all such gradients costs less than a read of each.
            norm = grad.clone()
        else:
            norm = vector_norm(grad).item()
            if not norm < math.inf:  # Only the squares may have overflowed.
                norm = _wide_norm(grad, spans, running.reads_on_host)
        if backward.accumulates:
            running.keys.append(key)
            running.norms.append(norm)
        elif self._is_summed:
            self._returned.setdefault(key, []).append(norm)
        if self._late:
            self._late.discard(key)
        if self._outliers is None:
            return None
        return self._outliers.judge(key, grad, norm, backward, running.scale, self._tally)

    def _tally(self, first_leaf: int) -> Tally:
        tally = self._tallies.get(first_leaf) or self._tallies.setdefault(first_leaf, Tally())
        self._open[first_leaf] = tally
        return tally

    def pass_ended(self, backward: Pass, failed: bool) -> None:
        running = backward.notes.get(self)
        if running is None or not running.has_reached_us:
            if running is not None and self._others_passes is not None:
                self._others_passes += 1
            return
        self._thread = backward.thread
        self._others_passes = self._others_passes and 0
        self._leaves.look_for_reductions(backward.outputs)
        with lasting_tensors(), without_autocast():
            for keys, norms in self._leaves.by_module(running.keys, running.norms):
                tally = self._tally(keys[0])
                tally.reached.update(keys)
                for square in _squares(norms) if self._is_summed else ():
                    if running.scale is None:
                        tally.add_(OF_UNKNOWN_SCALE, square)
                    else:
                        tally.add_(UNSCALED, _without_scale(square, running.scale))
            if self._outliers is not None and not failed:
                self._outliers.end_pass_(backward)
            for key, norms in self._returned.items():
                if len(norms) > 1:  # They must not pile up in a loop that never clips.
                    self._returned[key] = [square.sqrt() for square in _squares(norms)]
        self._choose_witnesses(running.local)

    # Passes that are zeroed and never used

    def _choose_witnesses(self, local: LocalParameters) -> None:
        """A tally has none while a wrapper keeps its gradients out of sight, where the script cannot zero them."""
        by_id = dict(zip(map(id, local.params), local.params, strict=True))
        for tally in self._open.values():
            params = (by_id.get(key) for leaf in tally.reached for key in self._leaves.holders.get(leaf, ()))
            param = next((param for param in params if param is not None and param.grad is not None), None)
            if param is None or param.grad is None or tally.is_captured:
                tally.witness = None
            else:
                tally.witness = id(param), gradient_id(param.grad)

    @never_compiled
    def discard_zeroed_(self, local: LocalParameters, reads_values: bool) -> None:
        """Forget the passes whose gradients are gone. With `reads_values`, also those zeroed in place."""
        if not self._open:
            return
        by_id = dict(zip(map(id, local.params), local.params, strict=True))
        for first_leaf, tally in [*self._open.items()]:
            if tally.witness is None or tally.witness[0] not in by_id:
                continue
            key, known = tally.witness
            grad = by_id[key].grad
            if grad is not None and (known.is_unchanged(grad) or not reads_values):
                continue
            with real_tensors(), lasting_tensors():
                if grad is not None:
                    holders = {key for leaf in tally.reached for key in self._leaves.holders.get(leaf, ())}
                    is_zeroed = (peaks(with_gradients([by_id[key] for key in holders & by_id.keys()])) == 0).all()
                    tally.witness = key, gradient_id(grad)
                    if not (on_host(is_zeroed) and is_zeroed):
                        tally.discard_if_(is_zeroed)
                        continue
                if self._outliers is not None:
                    self._outliers.log_if_used(tally)
                tally.discard_()
                del self._open[first_leaf]

    # At a clipping call

    @never_compiled
    def take_(self, presumed_scale: Tensor | None, device: torch.device) -> OwnPasses:
        """The passes that have reached this call. `follow` comes first.

        Those that did not start from a scaled loss count as having the `presumed_scale`.
        """
        tallies = [*self._open.values()]
        self._open = {key: tally for key, tally in self._open.items() if tally.is_captured}
        self._others_passes = 0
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
        others = sum([square.to(device) for square in _squares(returned)], sums[OF_UNKNOWN_SCALE])
        if presumed_scale is not None:
            others = _without_scale(others, presumed_scale)
        return OwnPasses((sums[UNSCALED] + others).sqrt(), sums[DROPPED])


def _wide_norm(grad: Tensor, spans: Spans | None, reads_on_host: bool) -> LeafNorm:
    """The L2 norm. On an accelerator it takes one launch."""
    values = grad.detach() if grad.requires_grad else grad
    if type(values) is not Tensor or values.layout is not torch.strided:
        values = dense_values(local_tensor(values.coalesce() if values.is_sparse else values))
    is_on_host = reads_on_host and type(values) is Tensor and values.is_cpu
    if spans is not None or (is_on_host and values.numel() > _MEDIUM):
        parts = [values] if spans is None else [values[start:end] for start, end in spans]
        # Triton's launches are planned for lists that come back, and these tensors are new in every pass.
        batch = Batch(parts, foreach=None if values.is_cpu else True)
        norm = batch.sum_of_powers(2.0, float64_device(values.device))[0].sqrt()
    else:
        # Accelerators add in a tree, where float32 is enough.
        least = torch.float64 if values.is_cpu else torch.float32
        norm = vector_norm(values, dtype=torch.promote_types(values.dtype, least))
    return norm.item() if is_on_host else norm


def _without_scale(square: Tensor, scale: Tensor) -> Tensor:
    return square / scale.to(square.device).double().view(()).square()


def _squares(norms: list[LeafNorm]) -> Iterator[Tensor]:
    """Sums of their squares, in float64: one for the numbers, and one for each device and dtype."""
    numbers = [norm for norm in norms if isinstance(norm, float)]
    if numbers:
        yield torch.tensor(math.hypot(*numbers), dtype=torch.float64, device="cpu").square()
    if len(numbers) < len(norms):
        for alike, _ in by_device_and_dtype([norm for norm in norms if isinstance(norm, Tensor)]):
            yield concatenate(alike).to(float64_device(alike[0].device)).double().square().sum()
