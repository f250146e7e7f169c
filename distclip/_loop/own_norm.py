"""The norm of what this rank's backward passes compute, taken before any wrapper reduces it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
from torch import Tensor
from torch.linalg import vector_norm

from distclip._kernels import Batch, float64_device, reads_on_host
from distclip._layout.adapters.adapter import Spans
from distclip._layout.gradients import dense_values, local_tensor
from distclip._layout.parameters import LocalParameters
from distclip._loop import events
from distclip._loop.events import Listener, LossScale, Pass
from distclip._loop.leaves import LeafHooks
from distclip._loop.outliers import LeafNorm, OutlierFilter
from distclip._torch.hooks import never_compiled
from distclip._torch.kernels import by_device_and_dtype, without_autocast
from distclip._torch.modes import lasting_tensors

_SMALL = 2**11  # elements. Up to here, the CPU's running sum in float32 keeps enough digits.
_MEDIUM = 2**16  # Up to here, a float64 copy costs the CPU less than choosing kernels.


class GradientNorms(Listener):
    """Takes the norm of each gradient as autograd makes it. It keeps no model alive, and its hooks go with it.

    Args:
        parameters: Finds what to watch. It is asked before each pass, since a model may change or be wrapped.
        is_summed: Whether `take_` is to have a norm.
        outliers: What may drop a gradient, given its norm.
    """

    def __init__(
        self, parameters: Callable[[], LocalParameters], is_summed: bool = True, outliers: OutlierFilter | None = None
    ) -> None:
        self._parameters = parameters
        self._sum = _SumOfSquares() if is_summed else None
        self._outliers = outliers
        self._hooks = LeafHooks(self)
        self._late: set[int] = set()  # leaves that had a gradient before their hook, which has not run since
        self._reads_on_host = False
        events.listen(self)

    @never_compiled
    def follow(self, local: LocalParameters) -> None:
        """Move the hooks to the leaves that these parameters have now."""
        if not self._late and local.is_plain and self._hooks.are_on([p for p in local.params if p.requires_grad]):
            return
        leaves = local.leaves()
        new = {id(leaf.tensor) for leaf in self._hooks.put_on(leaves)}
        late = self._late | new
        self._late = {id(leaf.tensor) for leaf in leaves if id(leaf.tensor) in late and leaf.has_gradient()}
        if self._outliers is not None and new:
            self._outliers.follow(local, leaves)

    def pass_began(self, backward: Pass) -> None:
        self._reads_on_host = reads_on_host()
        with suppress(Exception):  # A pass of another model must not fail for it. The clipper's own call will raise.
            self.follow(self._parameters())

    def leaf_reached(self, key: int, spans: Spans | None, grad: Tensor, backward: Pass | None) -> Tensor | None:
        if self._late:
            self._late.discard(key)
        norm: LeafNorm = math.inf
        is_small = self._reads_on_host and spans is None and type(grad) is Tensor and grad.numel() <= _SMALL
        if is_small and grad.is_cpu and grad.dtype is torch.float32 and grad.layout is torch.strided:
            norm = vector_norm(grad).item()
        if not norm < math.inf:  # Of a small one, only the squares may have overflowed.
            norm = self._wide_norm(grad, spans)
        if self._sum is not None:
            self._sum.add_(key, norm, backward)
        return None if self._outliers is None else self._outliers.judge(key, grad, norm, backward)

    def pass_ended(self, backward: Pass, failed: bool) -> None:
        if self._sum is not None:
            self._sum.sum_up_(backward)

    @never_compiled
    def take_(self, presumed_scale: LossScale | None, device: torch.device) -> Tensor | None:
        """The norm since the last call, or None if a hook came too late for a gradient. `follow` comes first.

        Passes that did not start from a scaled loss count as having the `presumed_scale`.
        """
        if self._sum is None:
            return None
        norm = self._sum.take_(presumed_scale, device).sqrt()
        has_missed = bool(self._late)
        self._late.clear()
        return None if has_missed else norm

    def _wide_norm(self, grad: Tensor, spans: Spans | None) -> LeafNorm:
        """The L2 norm. On an accelerator it takes one launch."""
        values = grad.detach() if grad.requires_grad else grad
        if type(values) is not Tensor or values.layout is not torch.strided:
            values = dense_values(local_tensor(values.coalesce() if values.is_sparse else values))
        is_on_host = self._reads_on_host and type(values) is Tensor and values.is_cpu
        if spans is not None or (is_on_host and values.numel() > _MEDIUM):
            parts = [values] if spans is None else [values[start:end] for start, end in spans]
            # Triton's launches are planned for lists that come back, and these tensors are new in every pass.
            norm = (
                Batch(parts, None if values.is_cpu else True)
                .sum_of_powers(2.0, float64_device(values.device))[0]
                .sqrt()
            )
        else:  # Accelerators add in a tree, where float32 is enough.
            least = torch.float64 if values.is_cpu else torch.float32
            norm = vector_norm(values, dtype=torch.promote_types(values.dtype, least))
        return norm.item() if is_on_host else norm


class _SumOfSquares:
    """Of the leaves' norms. They are summed when their pass ends, which saves a launch for each."""

    def __init__(self) -> None:
        self._waiting: list[LeafNorm] = []
        # For each device: without the loss scale, and from passes whose scale is unknown. They change in place, so that
        # a CUDA graph's replay adds to them.
        self._sums: dict[torch.device, Tensor] = {}
        # Zero-bubble schedules make a stage's gradients by `autograd.grad`. Beside `backward()` it serves other ends.
        self._returned: dict[int, list[LeafNorm]] = {}
        self._accumulated: set[int] = set()

    def add_(self, leaf: int, norm: LeafNorm, backward: Pass | None) -> None:
        if backward is None or backward.accumulates:
            self._waiting.append(norm)
            self._accumulated.add(leaf)
        else:
            self._returned.setdefault(leaf, []).append(norm)

    def sum_up_(self, backward: Pass | None) -> None:
        waiting = self._waiting
        self._waiting = []
        scale = None if backward is None else backward.loss_scale
        with lasting_tensors(), without_autocast():
            for square in _squares(waiting):
                if square.device not in self._sums:
                    self._sums[square.device] = square.new_zeros(2)
                sums = self._sums[square.device]
                if scale is None:
                    sums[1].add_(square)
                else:
                    sums[0].add_(square / scale.value().to(square.device).double().view(()).square())
            for leaf, norms in self._returned.items():
                if len(norms) > 1:  # They must not pile up in a loop that never clips.
                    self._returned[leaf] = [square.sqrt() for square in _squares(norms)]

    def take_(self, presumed_scale: LossScale | None, device: torch.device) -> Tensor:
        for leaf, norms in self._returned.items():
            if leaf not in self._accumulated:
                self._waiting += norms
        self._returned = {}
        self.sum_up_(None)
        self._accumulated = set()
        total = torch.zeros(2, dtype=torch.float64, device=device)
        for part in self._sums.values():
            total += part.to(device)
            part.zero_()
        unscaled, others = total.unbind()
        if presumed_scale is not None:
            others = others / presumed_scale.value().to(device).double().view(()).square()
        return unscaled + others


def _squares(norms: list[LeafNorm]) -> Iterator[Tensor]:
    """Sums of their squares, in float64: one for the numbers, and one for each device and dtype."""
    if numbers := [norm for norm in norms if isinstance(norm, float)]:
        yield torch.tensor(math.hypot(*numbers), dtype=torch.float64, device="cpu").square()
    if len(numbers) < len(norms):
        for alike, _ in by_device_and_dtype([norm for norm in norms if isinstance(norm, Tensor)]):
            yield torch.stack(alike).to(float64_device(alike[0].device)).double().square().sum()
