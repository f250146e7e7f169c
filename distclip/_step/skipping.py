"""Carry a clipping call's skip to every optimizer of its gradients, for as long as those gradients last."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Protocol

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle, unserializable_hook

from distclip._kernels import on_host
from distclip._layout import dtensor
from distclip._layout.parameters import LocalParameters
from distclip._step.guard import TOO_LATE, guard_of, install_guard
from distclip._step.optimizers import parameters_of, requires_closure
from distclip._step.scale_states import ScaleStates
from distclip._step.snapshots import GradientId, gradient_id, peaks, with_gradients
from distclip._torch.hooks import never_compiled
from distclip._util.members import Members


class Caller(Protocol):
    """What a skip needs of the clipper that has made it. The skip may outlive that clipper."""

    scaler: ScaleStates | None

    def parameters_if_readable(self) -> LocalParameters: ...

    def expect_a_step(self, optimizer: Optimizer) -> None: ...


class PendingSkip:
    """Whether the steps that follow a clipping call are to be skipped.

    Attributes:
        flag: Whether to skip. `None` if the host knows that it is false. A flag on a device is there in every step.
        has_ended: Whether its gradients have given way to new ones.
        given: The optimizers that the call was given.
    """

    def __init__(self, caller: Caller, flag: Tensor | None, given: Sequence[Optimizer], others: set[int]) -> None:
        """`others` are the ids of the call's trained parameters that no given optimizer holds."""
        self.flag = None if flag is None or (on_host(flag) and not flag) else flag
        self.has_ended = False
        self.given: Members[Optimizer] = Members()
        for optimizer in given:
            self.given.add(optimizer)
        self._caller = weakref.ref(caller)
        self._others = others
        self._told: Members[Optimizer] = Members()
        self._gradient: GradientId | None = None
        self._hook: RemovableHandle | None = None

    # Its optimizers

    def tell(self, optimizer: Optimizer) -> None:
        """Have the optimizer's next step obey the flag."""
        install_guard(optimizer)
        self._told.add(optimizer)
        guard = guard_of(optimizer)
        guard.expect(self)
        guard.listeners.add(self)
        caller = self._caller()
        if caller is not None:
            caller.expect_a_step(optimizer)

    def refuse_steps_under_way(self, optimizers: Sequence[Optimizer]) -> None:
        # The last of these tests waits for the device.
        if self.flag is not None and any(map(_is_past_stopping, optimizers)) and self.flag:
            for optimizer in optimizers:
                install_guard(optimizer)  # A retry can then be stopped.
            raise RuntimeError(TOO_LATE)

    def concerns(self, ids: Iterable[int]) -> bool:
        return not self._others.isdisjoint(ids)

    def meet(self, optimizer: Optimizer) -> None:
        if self.has_ended or optimizer in self._told:
            return
        caller = self._caller()
        # The id of a parameter that has left the model may be another model's by now.
        if caller is None or not caller.parameters_if_readable().ids.isdisjoint(map(id, parameters_of(optimizer))):
            self.tell(optimizer)

    def stepped(self, optimizer: Optimizer) -> None:
        if not self._is_awaited():
            self._unhook()

    def _yet_to_step(self) -> list[Optimizer]:
        return [optimizer for optimizer in self._told if self in guard_of(optimizer).pending]

    def _is_awaited(self) -> bool:
        """Whether a known optimizer has yet to step, or an unknown one may have to skip."""
        return bool(self._yet_to_step()) or (self.flag is not None and bool(self._others))

    # Its end

    def end(self) -> None:
        self.has_ended = True
        self._unhook()

    def end_if_freed(self) -> None:
        if self._gradient is not None and self._gradient.memory() is None:
            self.end()

    def end_with_the_gradients(self, local: LocalParameters) -> None:
        """Hook one leaf, to learn if a pass begins anew with no step in between. The hook keeps this object alive."""
        if self._hook is not None or not self._is_awaited():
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
        """A pass has reached the parameter with this id. The skip ends if its gradient was zeroed first."""
        params = [param for optimizer in self._yet_to_step() for param in parameters_of(optimizer)]
        caller = self._caller()
        if caller is not None:
            params += caller.parameters_if_readable().params
            if caller.scaler is not None and not caller.scaler.is_in_a_pass:
                caller.scaler.pass_came_unseen(params)
        hooked = next((param for param in params if id(param) == key), None)
        if hooked is None:
            self.end_if_freed()
        elif not with_gradients([hooked]):
            self.end()
        else:
            is_kept = peaks([hooked])[0] != 0
            if on_host(is_kept) and not is_kept:
                self.end()
            elif self.flag is not None:
                self.flag = self.flag & is_kept.to(self.flag.device)

    def _unhook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None


def _is_past_stopping(optimizer: Optimizer) -> bool:
    """Whether the caller is inside this optimizer's step, where no wrapper will look at a flag."""
    guard = guard_of(optimizer)
    if guard.depth:
        return not guard.is_in_closure
    kind: type = type(optimizer)
    # Its gradients come from a closure, so its step has begun with no wrapper around it.
    return requires_closure(kind) and bool(with_gradients(parameters_of(optimizer)))
