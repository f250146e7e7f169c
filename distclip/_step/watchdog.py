"""Notice a run that looks alive and is not: its steps are unclipped, or all skipped, or it has no gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from distclip._kernels import HostCopy, HostQueue, has_values
from distclip._layout import dtensor
from distclip._layout.parameters import LocalParameters
from distclip._layout.table import ParameterTable
from distclip._torch import hooks
from distclip._torch.hooks import never_compiled
from distclip._util.members import Members
from distclip._util.warnings import warn

# A GradScaler that starts at 2**16 halves its way down to 1 in 16 skipped steps, so fewer would be a false alarm.
MANY_SKIPS = 20
_STEP_IN_BACKWARD = {"LayerWiseDummyOptimizer": "A layer-wise optimizer", "Lomo": "LOMO", "AdaLomo": "AdaLOMO"}


class Watchdog:
    """What one `Clipper` has seen of its run so far."""

    def __init__(self) -> None:
        self._gradients_settled = False
        self._checked_optimizers: Members[Optimizer] = Members()
        self._skips_reported = False
        self._counts: HostQueue[None] = HostQueue()

    @never_compiled
    def refuse_unclipped_optimizers(self, table: ParameterTable, optimizers: Sequence[Optimizer]) -> None:
        """Only at an optimizer's first step, since one with master weights may leave its copies' gradients behind."""
        if any(optimizer not in self._checked_optimizers for optimizer in optimizers):
            _refuse_unclipped_optimizers(table)
            for optimizer in optimizers:
                self._checked_optimizers.add(optimizer)

    def see(
        self, table: ParameterTable, in_a_row: Tensor, about_nonfinite: Callable[[], str], has_freed: bool = False
    ) -> None:
        """After a call. `has_freed` says that it had gradients, which are gone."""
        if torch.compiler.is_compiling():
            return
        if not self._gradients_settled:
            self._gradients_settled = True
            if not has_freed:
                _warn_of_no_gradients(table)
        if has_values(in_a_row):
            self._see_skips(in_a_row, about_nonfinite, extent=", in whole or in part" if has_freed else "")

    def _see_skips(self, in_a_row: Tensor, about_nonfinite: Callable[[], str], extent: str) -> None:
        if not self._counts:
            self._counts.put(None, HostCopy([in_a_row]))
        for _, (copy,) in self._counts.take():
            (count,) = copy.lists()
            if count >= MANY_SKIPS and not self._skips_reported:
                warn(
                    f"{count} steps in a row were skipped{extent}, so the model is not learning. Where the norm is not "
                    "finite, look for NaN in the data and the weights, or lower the learning rate; else raise the "
                    "threshold. " + about_nonfinite(),
                    RuntimeWarning,
                )
            self._skips_reported = count >= MANY_SKIPS


def refuse_step_in_backward(name: str) -> NoReturn:
    """Such an optimizer would run unclipped, under a logged norm of 0."""
    raise ValueError(
        f"{name} steps during the backward pass, so no gradient is left for distclip to clip. "
        "Use an optimizer that steps afterwards. To save the gradients' memory and still clip, give that one to "
        "clipper.backward_and_step(loss, optimizer)."
    )


def refuse_optimizer_with_hooks(optimizer: object) -> None:
    """These step from hooks of their own. They are known by name, so that their packages need not be imported."""
    for kind in type(optimizer).__mro__:
        if kind.__name__ in _STEP_IN_BACKWARD:
            refuse_step_in_backward(_STEP_IN_BACKWARD[kind.__name__])


def refuse_optimizer_in_backward(params: Iterable[Tensor]) -> None:
    """torch's own kind leaves a mark on the parameters, so it can be told before it has changed any weight."""
    if any(param.requires_grad and hooks.has_optimizer_in_backward(param) for param in params):
        refuse_step_in_backward("An optimizer from _apply_optimizer_in_backward")


def refuse_hooks_that_step(local: LocalParameters) -> None:
    """After a backward pass, every parameter has a hook and none has a gradient. A sound step leaves at the first."""
    if hooks.IN_BACKWARD_MARK in local.marks:
        refuse_optimizer_in_backward(local.params)
    has_trained_parameter = False
    for param in local.params:
        if param.requires_grad:
            if param.grad is not None or not hooks.has_post_accumulate_hook(param):
                return
            has_trained_parameter = True
    if has_trained_parameter:
        refuse_step_in_backward("It seems that a hook on each parameter")


def _warn_of_no_gradients(table: ParameterTable) -> None:
    if any(param.grad is not None for param in table.params):
        return
    # A stage without parameters, a rank with empty shards and an expert without tokens may well have no gradient.
    shared = [param for sharding, params in table.buckets.items() if not sharding.private for param in params]
    if table.is_plain or any(row.param.requires_grad and row.value.numel() for row in table.rows_of(shared)):
        warn(
            "None of this Clipper's parameters has ever had a gradient. Clip after the backward pass, and pass "
            "the model itself: fully_shard replaces the parameters that were taken from it earlier."
        )


def _refuse_unclipped_optimizers(table: ParameterTable) -> None:
    unclipped = [param for param in table.stepped_only if param.grad is not None]
    if not unclipped or (table.lacks_others_tensors and not table.params):
        return
    stepped = set(map(id, table.stepped))
    if stepped.isdisjoint(table.ids):
        raise ValueError(
            "The optimizers step on gradients of which this Clipper holds none, so the step would not be clipped. "
            "Pass the model itself, since fully_shard replaces the parameters that were taken from it earlier. "
            "A new model, such as the next fold's, needs a new Clipper. "
            "With master weights, give the Clipper the masters, and clip after their gradients are copied."
        )
    unstepped = [param for param in table.params if id(param) not in stepped and param.grad is not None]
    sizes = {param.numel() for param in unstepped}
    # Autograd gives no gradient to a tensor that does not require one, so someone has copied it there.
    copies = [
        each
        for each in unclipped
        if each.numel() in sizes and (not each.requires_grad or _copies_a_gradient(each, unstepped))
    ]
    if copies:
        raise ValueError(
            f"The optimizers step on copies of {len(copies)} of this Clipper's gradients, and the copies would not be "
            "clipped. Give the Clipper the optimizers' own parameters, and clip after their gradients are copied."
        )


def _copies_a_gradient(copy: Tensor, params: list[Tensor]) -> bool:
    """Whether one of the `params` has the same gradient, up to a factor. It waits for the device."""
    ours = _direction(copy)
    theirs = (_direction(param) for param in params if param.numel() == copy.numel())
    is_telling = len(ours) >= 4 and bool(ours.min() < ours.max())  # Short or constant ones agree by chance.
    return is_telling and any(each.shape == ours.shape and each.dist(ours) < 0.01 for each in theirs)


def _direction(param: Tensor) -> Tensor:
    """Of the first few elements of the gradient."""
    grad = None if param.grad is None else dtensor.local(param.grad)
    if grad is None or type(grad) is not Tensor or grad.layout != torch.strided or grad.is_complex() or grad.is_meta:
        return torch.zeros(0)
    return torch.nn.functional.normalize(grad.detach().flatten()[:64].to("cpu", torch.float32), dim=0)
