"""The norm of what this rank's backward passes compute, taken before any wrapper reduces it."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from distclip._kernels import Batch, on_host, wide
from distclip._layout.adapters.adapter import Leaf
from distclip._layout.gradients import dense_values, local_tensor
from distclip._layout.parameters import LocalParameters
from distclip._layout.sources import Source
from distclip._layout.table import ParameterTable
from distclip._layout.topology import Topology
from distclip._passes.hooks import HookedLeaf, LeafHooks, Stretches, find_leaves, outermost_modules
from distclip._passes.outliers import OutlierFilter, refuse_tensor_parallelism
from distclip._torch import hooks
from distclip._torch.kernels import without_autocast
from distclip._torch.modes import lasting_tensors

_SMALL = 2**16  # elements. Up to here, a float64 copy costs the CPU less than choosing kernels.


class OwnNorm:
    """Reads each gradient once, as autograd makes it. It keeps no model alive, and its hooks go with it.

    Args:
        outliers: What may drop a gradient, given its norm.
        is_summed: Whether `take_` is to have a norm.
    """

    def __init__(self, outliers: OutlierFilter | None = None, is_summed: bool = True) -> None:
        self._outliers, self.is_summed = outliers, is_summed
        self._hooks = LeafHooks(self._on_gradient)
        self._lock = threading.Lock()  # Autograd has a thread for each device.
        self._sum = _SumOfSquares()
        self._wanted: set[int] | None = None  # the parameters' ids, where the modules hold others too
        self._late: set[int] = set()  # leaves that had a gradient before their hook, which has not run since
        self._roots: dict[int, int] = {}  # the id of a watched module, by the ids of the leaves and modules in it

    @hooks.never_compiled
    def attach(
        self, models: Sequence[nn.Module], sources: list[Source], table: LocalParameters, topology: Topology | None
    ) -> None:
        """Watch the `table` of these sources, and nothing else. Bare ones lie within the `models`."""
        if self._outliers is not None:
            refuse_tensor_parallelism(table, topology)
        modules = [source for source in sources if isinstance(source, nn.Module)]
        roots, self._wanted = (modules, None) if len(modules) == len(sources) else (models, table.ids)
        leaves = [*table.leaves()]
        self._add(leaves)
        self._late &= {id(leaf.tensor) for leaf in leaves if id(leaf.tensor) in self._late and leaf.has_gradient()}
        self._hooks.keep_only(leaves)
        called = [(module, root) for root in roots for module in outermost_modules(root)]
        self._hooks.after_each_forward([module for module, _ in called], self._after_forward)
        if self._outliers is not None:
            self._roots = {id(module): id(root) for module, root in reversed(called)}
            for root in reversed(roots):  # A tied weight goes with the first module that has it.
                inside = leaves if len(roots) == 1 else find_leaves([root])
                self._roots.update({id(leaf.tensor): id(root) for leaf in inside})

    @hooks.never_compiled
    def one_gradient_of_each_module(self, table: ParameterTable) -> Iterable[tuple[int, Tensor]]:
        found: dict[int, Tensor] = {}
        for leaf in table.leaves():
            for holder in leaf.holders:
                if (grad := holder.grad) is not None:
                    found.setdefault(self._roots.get(id(leaf.tensor), 0), grad)
        return found.items()

    @hooks.never_compiled
    def take_(self, unscaling: Tensor | None, device: torch.device) -> Tensor | None:
        """The norm since the last call, or None if a hook came too late for a gradient. `attach` comes first."""
        if not self.is_summed:
            return None
        norm, has_missed = self._sum.take_(device).sqrt(), bool(self._late)
        self._late.clear()
        return None if has_missed else norm if unscaling is None else norm * unscaling.to(device).view(())

    def _after_forward(self, module: nn.Module, leaves: list[Leaf]) -> None:
        if (wanted := self._wanted) is not None:
            leaves = [leaf for leaf in leaves if wanted.issuperset(map(id, leaf.holders))]
        self._add(leaves)
        for leaf in leaves if self._outliers is not None else ():
            self._roots.setdefault(id(leaf.tensor), self._roots.get(id(module), 0))

    def _add(self, leaves: list[Leaf]) -> None:
        self._late.update(id(leaf.tensor) for leaf in self._hooks.add(leaves) if leaf.has_gradient())

    def _on_gradient(self, leaf: HookedLeaf, grad: Tensor, accumulates: bool) -> Tensor | None:
        self._late.discard(leaf.key)
        with without_autocast():
            with torch.no_grad():
                norm = _norm(grad, leaf.stretches)
            with self._lock:
                if self.is_summed:
                    self._sum.add_(leaf.key, norm, accumulates)
                if self._outliers is None:
                    return None
                return self._outliers.judge(self._roots.get(leaf.key, 0), grad, norm, accumulates)


class _SumOfSquares:
    """Of the leaves' norms. They are summed when their pass ends, which saves a launch for each."""

    def __init__(self) -> None:
        self._waiting: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        self._sums: dict[torch.device, Tensor] = {}  # They change in place, so that a CUDA graph's replay adds to them.
        # Zero-bubble schedules make a stage's gradients by `autograd.grad`. Beside `backward()` it serves other ends.
        self._returned: dict[int, Tensor] = {}
        self._accumulated: set[int] = set()

    def add_(self, leaf: int, norm: Tensor, accumulates: bool) -> None:
        if not accumulates:
            self._returned[leaf] = torch.hypot(self._returned[leaf], norm) if leaf in self._returned else norm
            return
        if not self._waiting and hooks.is_in_backward():
            hooks.after_backward(self._sum_up)
        self._accumulated.add(leaf)
        self._waiting.setdefault((norm.device, norm.dtype), []).append(norm)

    def take_(self, device: torch.device) -> Tensor:
        for leaf, norm in self._returned.items():
            if leaf not in self._accumulated:
                self._waiting.setdefault((norm.device, norm.dtype), []).append(norm)
        self._returned, self._accumulated = {}, set()
        self._sum_up()
        total = torch.zeros(1, dtype=torch.float64, device=device)
        for part in self._sums.values():
            total += part.to(device)
            part.zero_()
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
