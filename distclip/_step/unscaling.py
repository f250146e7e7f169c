"""Undo a GradScaler's loss scale on local tensors, exactly once for each gradient.

`GradScaler.unscale_` cannot serve: it judges each rank's gradients alone, so scales drift apart, and it raises or
hangs on mixed tensors and on ranks without gradients. Nor do its records say whether a gradient is scaled: an update
wipes them, and a dropped step leaves them. So each gradient that is unscaled gets a stamp.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from distclip._kernels import Batch
from distclip._layout import dtensor
from distclip._layout.gradients import stored_gradients, unshare_
from distclip._step.wrappers import parameters_of
from distclip._torch import amp


class Mark(NamedTuple):
    """Tells a gradient from a later one in the same place, and keeps neither alive."""

    local: weakref.ref[Tensor]
    version: int

    @classmethod
    def on(cls, grad: Tensor) -> Mark:
        return cls(weakref.ref(dtensor.local(grad)), dtensor.version(grad))

    def is_on(self, grad: Tensor) -> bool:
        return self.local() is dtensor.local(grad)

    def is_intact(self, grad: Tensor) -> bool:
        return self.is_on(grad) and self.version == dtensor.version(grad)


class _Call(NamedTuple):
    owner: weakref.ref[Any]
    passes: int
    period: object
    factor: Tensor
    follows_a_pass: bool  # Else its gradients came unseen, as from a CUDA graph's replay.
    is_torn: bool = False  # Its multiplication was interrupted.


class _Served(NamedTuple):
    period: object
    has_stepped: bool


def clients(optimizers: Sequence[Optimizer], owner: object) -> list[Any]:
    """Whom a call serves. Without optimizers, its owner's calls mark the steps."""
    return [*optimizers] if optimizers else [owner]


class Ledger:
    """What has been unscaled for one scaler. `unscale_` opens a call, and `seal` ends it after its last write."""

    def __init__(self) -> None:
        self.losses_scaled = 0
        self.is_watched = False  # whether that count runs
        self._stamps: dict[int, tuple[Mark, _Call]] = {}  # by the id of the parameter
        self._served: weakref.WeakKeyDictionary[Any, _Served] = weakref.WeakKeyDictionary()
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._last: _Call | None = None
        self._open: list[Tensor] = []
        self._unzeroed: set[int] = set()  # parameters whose unscaled gradient was still there when a loss was scaled

    def passes(self) -> int:
        """A count that grows whenever new scaled gradients may have come."""
        return amp.backward_passes() + self.losses_scaled

    def unscale_(
        self, scaler: GradScaler, optimizers: Sequence[Optimizer], others: list[Tensor], owner: object
    ) -> bool:
        """Unscale the optimizers' gradients and the `others`. Tell whether that met float16 ones."""
        self.seal()
        passes, served = self.passes(), clients(optimizers, owner)
        params = {id(p): p for p in [*others, *(p for each in optimizers for p in parameters_of(each))]}
        by_the_user = self._unscaled_by_the_user(scaler, optimizers)
        is_new_round = self._begin_round(scaler, served)
        is_repeat = is_new_round or self._is_repeat(scaler, served)
        due = [p for key, p in params.items() if key not in by_the_user and self._is_scaled(p, passes, is_repeat)]

        last, factor = self._last, amp.loss_scale(scaler).double().reciprocal().float()
        follows_a_pass = last is None or last.passes < passes
        if last is not None and not follows_a_pass and not is_repeat:
            # Optimizers take turns on one backward pass, and an update may have changed the scale.
            follows_a_pass = last.follows_a_pass
            factor = last.factor if last.owner() is owner or (follows_a_pass and self.is_watched) else factor
        grads = stored_gradients(due)
        if unshare_(due, grads):
            grads = stored_gradients(due)
        self._served.update(dict.fromkeys(served, _Served(amp.period(scaler), False)))
        call = _Call(weakref.ref(owner), passes, amp.period(scaler), factor, follows_a_pass)
        self._last, self._open = call._replace(is_torn=bool(due)), [*(params | by_the_user).values()]
        Batch(grads).scale_(factor)
        self._last = call
        return torch.float16 in dtensor.dtypes(due)

    def seal(self) -> None:
        call = self._last
        if call is not None and self._open:
            grads = [(id(param), param.grad) for param in self._open]
            self._stamps.update({key: (Mark.on(grad), call) for key, grad in grads if grad is not None})
            self._unzeroed -= {key for key, _ in grads}
            self._open = []

    def follow_edits(self, scaler: GradScaler, optimizer: Optimizer) -> None:
        """Before another backward pass, accept what was changed in place, which would look like its work after it."""
        passes = self.passes()
        for param in parameters_of(optimizer):
            if id(param) in self._stamps and param.grad is not None:
                mark, call = self._stamps[id(param)]
                is_unzeroed = call.period is amp.period(scaler) and mark.is_intact(param.grad)
                (self._unzeroed.add if is_unzeroed else self._unzeroed.discard)(id(param))
                if call.passes == passes and call.period is amp.period(scaler) and mark.is_on(param.grad):
                    self._stamps[id(param)] = Mark.on(param.grad), call

    def has_unscaled_some(self, scaler: GradScaler, optimizer: Optimizer) -> bool:
        self._begin_round(scaler, [optimizer])
        stamped = [param for param in parameters_of(optimizer) if id(param) in self._stamps and param.grad is not None]
        passes, is_repeat = self.passes() if stamped else 0, self._is_repeat(scaler, [optimizer])
        return not all(self._is_scaled(param, passes, is_repeat) for param in stamped)

    def last_factor(self) -> Tensor | None:
        return None if self._last is None else self._last.factor

    def last_owner(self) -> object | None:
        return None if self._last is None else self._last.owner()

    def note_step(self, scaler: GradScaler, client: object) -> None:
        self._served[client] = _Served(amp.period(scaler), True)

    def _is_repeat(self, scaler: GradScaler, clients: list[Any]) -> bool:
        return any(
            client in self._served and self._served[client].period is not amp.period(scaler) for client in clients
        )

    def _begin_round(self, scaler: GradScaler, clients: list[Any]) -> bool:
        """An optimizer that comes back after its step and an update brings new gradients, whatever the stamps say.

        A CUDA graph's replay, or a write through `.data`, leaves no other trace.
        """
        period = amp.period(scaler)
        finished = [
            client for client, served in self._served.items() if served.has_stepped and served.period is not period
        ]
        if not any(client is other for client in clients for other in finished):
            return False
        for client in finished:
            del self._served[client]
        waiting = {id(p) for each in self._served if hasattr(each, "param_groups") for p in parameters_of(each)}
        waiting -= {id(p) for each in clients if hasattr(each, "param_groups") for p in parameters_of(each)}
        self._unzeroed.clear()
        self._stamps = {
            key: stamp for key, stamp in self._stamps.items() if stamp[1].period is period or key in waiting
        }
        return True

    def _is_scaled(self, param: Tensor, passes: int, is_repeat: bool) -> bool:
        grad = param.grad
        if grad is None or id(param) not in self._stamps:
            return grad is not None
        mark, call = self._stamps[id(param)]
        if id(param) in self._unzeroed and passes > call.passes + 1 and mark.is_on(grad) and not mark.is_intact(grad):
            raise RuntimeError(
                "A backward pass has added scaled gradients to ones that were unscaled already. Clip once, after the "
                "last backward pass of a step; after a step that you drop, zero the gradients before scaler.scale()."
            )
        if not mark.is_intact(grad) and (passes > call.passes or is_repeat or call.owner() is None):
            return True
        if call.is_torn:
            raise RuntimeError(
                "An exception came while these gradients were being unscaled, so some may be and some not; "
                "zero them and run the backward pass again."
            )
        if not mark.is_on(grad):
            raise RuntimeError(
                f"A gradient of shape {tuple(grad.shape)} was replaced after distclip had unscaled it, with no "
                "backward pass since, so it may or may not be scaled. Change gradients in place, or before clipping."
            )
        return False

    def _unscaled_by_the_user(self, scaler: GradScaler, optimizers: Sequence[Optimizer]) -> dict[int, Tensor]:
        keys = {key for key, record in amp.records(scaler).items() if not record.is_ours}
        if not keys:
            return {}
        self._known.update({id(optimizer): optimizer for optimizer in optimizers})
        if not keys <= set(self._known):  # The scaler keeps only an id, so look for its optimizer, once.
            self._known.update({id(x): x for x in gc.get_objects() if id(x) in keys and hasattr(x, "param_groups")})
        found = [self._known[key] for key in keys if isinstance(key, int) and key in self._known]
        return {id(param): param for optimizer in found for param in parameters_of(optimizer)}
