"""The norm of what this rank's backward passes compute, taken before any wrapper reduces it."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from distclip._kernels import Batch, on_host, wide
from distclip._layout.arguments import Source
from distclip._layout.gradients import dense_values, local_tensor
from distclip._layout.table import Leaf, ParameterTable
from distclip._passes.hooks import HookedLeaf, LeafHooks, Stretches
from distclip._torch import hooks
from distclip._torch.kernels import without_autocast
from distclip._torch.modes import lasting_tensors

_SMALL = 2**16  # elements. Up to here, a float64 copy costs the CPU less than choosing kernels.


class OwnNorm:
    """Reads each gradient once, as autograd makes it. It keeps no model alive, and its hooks go with it."""

    def __init__(self) -> None:
        self._hooks = LeafHooks(self._on_gradient)
        self._lock = threading.Lock()  # Autograd has a thread for each device.
        self._accumulated, self._returned = _SumOfSquares(), _SumOfSquares()  # by backward(), and by autograd.grad
        self._wanted: set[int] | None = None  # the parameters' ids, where the modules hold others too
        self._late: set[int] = set()  # leaves that had a gradient before their hook, which has not run since

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # A copy of a parameter has no hooks.

    @hooks.never_compiled
    def attach(self, models: Sequence[nn.Module], sources: list[Source], table: ParameterTable) -> None:
        """Watch the `table` of these sources, and nothing else. Bare ones lie within the `models`."""
        modules = [source for source in sources if isinstance(source, nn.Module)]
        are_modules = len(modules) == len(sources)
        self._wanted = None if are_modules else table.ids
        leaves = [*table.leaves()]
        self._add(leaves)
        self._late &= {id(leaf.tensor) for leaf in leaves if id(leaf.tensor) in self._late and leaf.has_gradient()}
        self._hooks.keep_only(leaves)
        self._hooks.after_each_forward(modules if are_modules else models, self._after_forward)

    @hooks.never_compiled
    def take_(self, unscaling: Tensor | None, device: torch.device) -> Tensor | None:
        """The norm since the last call, or None if a hook came too late for a gradient. `attach` comes first."""
        # Zero-bubble schedules make all their gradients by `autograd.grad`. Beside `backward()` it serves other ends.
        counts_returned = self._returned.has_news and not self._accumulated.has_news
        accumulated, returned = (
            self._accumulated.take_(device),
            self._returned.take_(device) if counts_returned else None,
        )
        self._returned = _SumOfSquares()
        norm, has_missed = (accumulated if returned is None else returned).sqrt(), bool(self._late)
        self._late.clear()
        return None if has_missed else norm if unscaling is None else norm * unscaling.to(device).view(())

    def _after_forward(self, module: nn.Module, leaves: list[Leaf]) -> None:
        wanted = self._wanted
        self._add(leaves if wanted is None else [leaf for leaf in leaves if wanted.issuperset(map(id, leaf.holders))])

    def _add(self, leaves: list[Leaf]) -> None:
        self._late.update(id(leaf.tensor) for leaf in self._hooks.add(leaves) if leaf.has_gradient())

    def _on_gradient(self, leaf: HookedLeaf, grad: Tensor, accumulates: bool) -> Tensor | None:
        self._late.discard(leaf.key)
        with torch.no_grad(), without_autocast():
            norm = _norm(grad, leaf.stretches)
        with self._lock:
            (self._accumulated if accumulates else self._returned).add_(norm)
        return None


class _SumOfSquares:
    """Of norms. They are summed when their pass ends, which saves a launch for each."""

    def __init__(self) -> None:
        self.has_news = False
        self._waiting: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        self._sums: dict[torch.device, Tensor] = {}  # They change in place, so that a CUDA graph's replay adds to them.

    def add_(self, norm: Tensor) -> None:
        if not self._waiting and hooks.is_in_backward():
            hooks.after_backward(self._sum_up)
        self._waiting.setdefault((norm.device, norm.dtype), []).append(norm)
        self.has_news = True

    def take_(self, device: torch.device) -> Tensor:
        self._sum_up()
        total = torch.zeros(1, dtype=torch.float64, device=device)
        for part in self._sums.values():
            total += part.to(device)
            part.zero_()
        self.has_news = False
        return total[0]

    def _sum_up(self) -> None:
        waiting, self._waiting = self._waiting, {}
        with lasting_tensors(), without_autocast():
            for (source, _), norms in waiting.items():
                device = wide(source)
                if device not in self._sums:
                    self._sums[device] = torch.zeros(1, dtype=torch.float64, device=device)
                self._sums[device] += torch.stack(norms).to(device).double().square().sum()


def _norm(grad: Tensor, stretches: Stretches) -> Tensor:
    """The L2 norm, as a scalar. On an accelerator it takes one launch."""
    values = dense_values(local_tensor(grad.coalesce() if grad.is_sparse else grad))
    if stretches is not None or (on_host(values) and values.numel() > _SMALL):
        parts = [values] if stretches is None else [values[start:end] for start, end in stretches]
        # Triton's launches are planned for lists that come back, and these tensors are new in every pass.
        return Batch(parts, None if values.is_cpu else True).power(2.0, wide(values.device))[0].sqrt()
    # Accelerators add in a tree, where float32 is enough. The CPU keeps a running sum.
    dtype = torch.promote_types(values.dtype, torch.float64 if values.is_cpu else torch.float32)
    norm: Tensor = torch.linalg.vector_norm(values, dtype=dtype)
    return norm
