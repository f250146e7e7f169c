"""Where a backward pass begins and ends, and which pass a hook serves.

A leaf's hook cannot tell `backward()` from `autograd.grad`, and FSDP2 makes its leaves only in the forward pass. So
autograd's entry has a wrapper, for as long as anyone listens. It passes every argument and result on as it is.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from distclip._torch import hooks
from distclip._torch.hooks import never_compiled
from distclip._util.members import Members


@dataclass(eq=False)
class Pass:
    """One call of `backward()` or `autograd.grad`, with the passes that run inside it.

    Attributes:
        outputs: The tensors that it starts from.
        accumulates: Whether its gradients go into `.grad`.
        thread: The one that has started it.
        notes: What each listener keeps until the pass ends.
    """

    outputs: Sequence[object]
    accumulates: bool
    thread: int
    notes: dict[object, Any] = field(default_factory=dict)


class PassListener(Protocol):
    def pass_began(self, backward: Pass) -> None: ...

    def pass_ended(self, backward: Pass, failed: bool) -> None: ...


# On an accelerator, hooks run in autograd's own threads, so only the engine's task tells which pass they serve.
_by_task: dict[int, Pass] = {}
_by_thread: dict[int, Pass] = {}


def current_pass() -> Pass | None:
    """The pass that the calling hook serves."""
    return _by_task.get(hooks.graph_task()) or _by_thread.get(threading.get_ident())


def _backward(run: Callable[[], Any], outputs: Sequence[object], accumulates: bool) -> Any:
    if hooks.is_in_backward():
        return _inner_backward(run, outputs, accumulates)
    backward = _begin(outputs, accumulates)
    unbind = _bind(backward, outputs)
    failed = True
    try:
        result = run()
        failed = False
        return result
    finally:
        unbind()
        _end(backward, failed)


def _inner_backward(run: Callable[[], Any], outputs: Sequence[object], accumulates: bool) -> Any:
    """Reentrant checkpointing runs a pass inside the user's."""
    outer = current_pass()
    if outer is None:
        return run()
    before = outer.accumulates
    outer.accumulates = accumulates
    unbind = _bind(outer, outputs)
    try:
        return run()
    finally:
        unbind()
        outer.accumulates = before


hooks.skip_frame(_backward)
hooks.skip_frame(_inner_backward)
LISTENERS: Members[PassListener] = Members(lambda: hooks.around_backward(_backward))


@never_compiled
def _bind(backward: Pass, outputs: Sequence[object]) -> Callable[[], None]:
    """Learn the task's number from the first nodes that it runs. Returns the undoing."""
    tasks: list[int] = []

    def note_the_task(grads: object) -> None:
        tasks.append(hooks.graph_task())
        _by_task[tasks[-1]] = backward

    nodes = [] if hooks.has_compiled_autograd() else hooks.first_nodes(outputs)
    handles = [node.register_prehook(note_the_task) for node in nodes]

    def unbind() -> None:
        for handle in handles:
            handle.remove()
        for task in tasks:
            _by_task.pop(task, None)

    hooks.skip_frame(unbind, and_all_below=True)
    return unbind


@never_compiled
def _begin(outputs: Sequence[object], accumulates: bool) -> Pass:
    backward = Pass(outputs, accumulates, threading.get_ident())
    for listener in LISTENERS:
        listener.pass_began(backward)
    _by_thread[backward.thread] = backward
    return backward


@never_compiled
def _end(backward: Pass, failed: bool) -> None:
    _by_thread.pop(backward.thread, None)
    for listener in LISTENERS:
        listener.pass_ended(backward, failed)
