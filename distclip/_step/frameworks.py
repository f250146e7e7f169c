"""The frameworks' optimizers update their scaler after each step. Make that once for all, and tell them of a skip."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.amp.grad_scaler import GradScaler

from distclip._step.guard import guard_of, install_guard
from distclip._step.optimizers import Held, Optimizers, all_held, held, with_wrappers
from distclip._step.scaler import given_scaler
from distclip._step.wrapping import wrap_method
from distclip._torch import amp


def expect_closure(one: Held) -> None:
    """Install the guard before a step begins, so that a clipping call from inside its closure can still skip it."""
    install_guard(one.inner)
    if one.wrappers:
        wrap_method(one.outer, "step", _framework_step)


def share_scaler(scaler: GradScaler, optimizers: Optimizers) -> None:
    """Update once for all of a framework's optimizers, clipped or not, and back off even if a step is dropped."""
    everyone = all_held(optimizers)
    given = given_scaler(scaler)
    given.catch_up(with_wrappers(everyone))
    given.backs_off = True
    for one in everyone:
        wrap_method(one.outer, "step", _framework_step)
        given.expected.add(one.inner)


@contextmanager
def holding_updates(scaler: GradScaler | None, then_update: bool = False) -> Iterator[None]:
    """Put off the updates made inside until every expected optimizer has stepped. An exception cancels them.

    `then_update` asks for an update even if none is made inside. This is how `Clipper.step` updates the scaler, also
    without a framework.
    """
    if scaler is None:
        yield
        return
    given = given_scaler(scaler)
    owed_before = given.owes_update
    given.holds += 1
    try:
        yield
    except BaseException:
        given.owes_update = owed_before
        raise
    finally:
        given.holds -= 1
    given.owes_update |= then_update
    stepped = {key for key, status in amp.statuses(scaler).items() if status.stepped}
    if given.owes_update and not given.holds and stepped >= set(map(id, given.expected)):
        given.owes_update = False
        scaler.update()


def _framework_step(wrapper: Any, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    one = held(wrapper)
    if one.is_accumulating():
        return step(*args, **kwargs)
    guard = guard_of(one.inner)
    scalers = one.scalers()
    guard.last_skip = None
    with holding_updates(scalers[0] if scalers else None):
        result = step(*args, **kwargs)
    if guard.last_skip is not None or not scalers:  # With a scaler and no skip of ours, accelerate knows by itself.
        one.report(guard.last_skip)
    return result
