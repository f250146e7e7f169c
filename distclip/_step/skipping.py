"""Carry a clipping call's skip to every optimizer of its gradients, for as long as those gradients last."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle, unserializable_hook

from distclip._kernels import on_host
from distclip._layout import dtensor
from distclip._layout.parameters import LocalParameters
from distclip._step.guard import TOO_LATE, guard_of, install_guard
from distclip._step.optimizers import parameters_of, requires_closure
from distclip._step.snapshots import GradientId, gradient_id, peaks, with_gradients
from distclip._torch.hooks import never_compiled
from distclip._torch.modes import compile_time_constant
from distclip._util.members import Members

if TYPE_CHECKING:
    from distclip._step.loop import Loop


class PendingSkip:
    """A call's word to the steps that follow it.

    Attributes:
        flag: Whether to skip. `None` if the host knows that it is false. A flag on a device is there in every step.
        has_ended: Whether its gradients have given way to new ones.
    """

    def __init__(self, loop: Loop, flag: Tensor, given: Sequence[Optimizer], others: set[int]) -> None:
        """`others` are the ids of the call's trained parameters that no given optimizer holds."""
        self.flag = None if on_host(flag) and not flag else flag
        self.has_ended = False
        self._loop = weakref.ref(loop)
        self._others = others
        self._given: Members[Optimizer] = Members()
        for optimizer in given:
            self._given.add(optimizer)
        self._told: Members[Optimizer] = Members()
        self._to_step: Members[Optimizer] = Members()
        self._gradient: GradientId | None = None
        self._hook: RemovableHandle | None = None

    def tell(self, optimizer: Optimizer) -> None:
        """Have the optimizer's next step obey the flag."""
        install_guard(optimizer)
        self._told.add(optimizer)
        self._to_step.add(optimizer)
        guard = guard_of(optimizer)
        guard.calls().append(self)
        guard.used_by_a_clipper = None
        loop = self._loop()
        if loop is not None:
            loop.expect_a_step(optimizer)

    def was_given(self, optimizer: Optimizer) -> bool:
        return optimizer in self._given

    def concerns(self, ids: Iterable[int]) -> bool:
        return not self._others.isdisjoint(ids)

    def meet(self, optimizer: Optimizer) -> None:
        """An optimizer that the call was not given is about to step."""
        if self.has_ended or optimizer in self._told or not self.concerns(map(id, parameters_of(optimizer))):
            return
        loop = self._loop()
        # The id of a parameter that has left the model may be another model's by now.
        if loop is None or not loop.parameters_if_readable().ids.isdisjoint(map(id, parameters_of(optimizer))):
            self.tell(optimizer)

    def end_for(self, optimizer: Optimizer) -> None:
        self._to_step.discard(optimizer)
        is_awaited = self.flag is not None and bool(self._others)
        if not self._to_step and not is_awaited:
            self._unhook()

    def end(self) -> None:
        self.has_ended = True
        self._unhook()

    def end_if_freed(self) -> None:
        if self._gradient is not None and self._gradient.memory() is None:
            self.end()

    def end_with_the_gradients(self, local: LocalParameters) -> None:
        """Hook one leaf, to learn if a pass begins anew with no step in between. The hook keeps this object alive."""
        if self._hook is not None or (self.flag is None and not self._to_step):
            return
        for param in reversed(local.params):
            if param.grad is not None and dtensor.local(param.grad).numel():
                break
        else:
            return
        self._gradient = gradient_id(param.grad)
        key = id(param)
        for leaf in local.leaves({key}):
            hook = unserializable_hook(lambda grad: self._before_a_new_gradient(key))
            self._hook = leaf.tensor.register_hook(hook)

    @never_compiled
    def _before_a_new_gradient(self, key: int) -> None:
        loop = self._loop()
        params = [param for optimizer in self._to_step for param in parameters_of(optimizer)]
        if loop is not None:
            params += loop.parameters_if_readable().params
            if loop.scaler is not None and not loop.scaler.is_in_a_pass:
                loop.scaler.states.pass_came_unseen(params)
        same = [param for param in params if id(param) == key][:1]
        if not same:
            self.end_if_freed()
        elif not with_gradients(same):
            self.end()
        else:
            is_kept = peaks(same)[0] != 0
            if on_host(is_kept) and not is_kept:
                self.end()
            elif self.flag is not None:
                self.flag = self.flag & is_kept.to(self.flag.device)

    def _unhook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None


def add_skip(
    loop: Loop, flag: Tensor, given: Sequence[Optimizer], others: set[int], may_be_late: bool = True
) -> PendingSkip:
    """If `flag`, skip the next step of the `given` optimizers, and of any that holds a parameter among the `others`."""
    skip = PendingSkip(loop, flag, given, others)
    known = [each for each in loop.optimizers if each not in given and skip.concerns(map(id, parameters_of(each)))]
    optimizers = [*given, *known]
    if may_be_late and skip.flag is not None and any(map(_is_past_stopping, optimizers)) and skip.flag:
        for optimizer in optimizers:
            install_guard(optimizer)
        raise RuntimeError(TOO_LATE)
    for optimizer in optimizers:
        skip.tell(optimizer)
    if others:
        _SEEKERS.add(skip)
    loop.pending = skip
    return skip


def end_earlier_skips(loop: Loop, given: Sequence[Optimizer]) -> None:
    """A call ends its own clipper's earlier skip, and another clipper's if the gradients are new."""
    if loop.pending is not None:
        loop.pending.end()
    for optimizer in given:
        for skip in guard_of(optimizer).calls():
            skip.end_if_freed()


def _is_past_stopping(optimizer: Optimizer) -> bool:
    """Whether the caller is inside this optimizer's step, where no wrapper will look at a flag."""
    guard = guard_of(optimizer)
    if guard.depth:
        return not guard.is_in_closure
    kind: type = type(optimizer)
    # Its gradients come from a closure, so its step has begun with no wrapper around it.
    return requires_closure(kind) and bool(with_gradients(parameters_of(optimizer)))


# Optimizers that a call was not given. torch's global hook finds them, and is on only while a call looks for some.


class _Seeker(Protocol):
    def concerns(self, ids: Iterable[int]) -> bool: ...

    def meet(self, optimizer: Optimizer) -> None: ...


def _hook_all_optimizers() -> Callable[[], None]:
    return register_optimizer_step_pre_hook(_before_any_step).remove


_SEEKERS: Members[_Seeker] = Members(_hook_all_optimizers)


def seek_optimizers(seeker: _Seeker) -> None:
    """Show the `seeker` each optimizer that is about to step, for as long as it lives."""
    _SEEKERS.add(seeker)


def _before_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    # Another model's compiled step must keep its graph whole.
    if not torch.compiler.is_compiling() or _is_sought(tuple([id(param) for param in parameters_of(optimizer)])):
        introduce(optimizer)


@compile_time_constant
def _is_sought(ids: tuple[int, ...]) -> bool:
    return any(seeker.concerns(ids) for seeker in _SEEKERS)


@never_compiled
def introduce(optimizer: Optimizer) -> None:
    """Let the calls that were not given this optimizer tell it of their skips."""
    for seeker in _SEEKERS:
        seeker.meet(optimizer)
