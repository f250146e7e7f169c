"""These classes read values on the host without making the step wait for the device."""

from __future__ import annotations

import math
import os
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from distclip._kernels.devices import capturing, vector

_Label = TypeVar("_Label")
_POLL = 0.01  # seconds between two looks at a copy that is waited for


class HostCopy:
    """Tensors on their way to the host. Nothing else may write to them afterwards. Any thread may read them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
        self._arrivals = [_Arrival(device) for device in devices]
        if devices:
            _PINNED.add(self)

    def has_arrived(self) -> bool:
        return all(arrival.has_happened() for arrival in self._arrivals)

    def lists(self) -> list[Any]:
        """The values. It waits for any that have not arrived."""
        for arrival in self._arrivals:
            arrival.wait()
        return [tensor.tolist() for tensor in self._copies]


class _Arrival:
    """The end of the copies that a device's stream has been given so far.

    Querying a CUDA event from a second thread can break the first one's graph capture, and makes a context on GPU 0.
    So the stream also sets a flag in the host's memory, which is read with no call to CUDA.
    """

    def __init__(self, device: torch.device) -> None:
        self._flag: Tensor | None = None
        self._event: torch.Event | torch.cuda.Event
        if device.type == "cuda":
            self._flag = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=True)
            self._flag.copy_(vector((1,), torch.int32, device), non_blocking=True)
            # A generic event also makes that context when a second thread destroys it. CUDA's own class does not.
            self._event = torch.cuda.current_stream(device).record_event()
        else:
            self._event = torch.accelerator.current_stream(device).record_event()

    def has_happened(self) -> bool:
        return self._event.query() if self._flag is None else bool(self._flag.item())

    def wait(self) -> None:
        if not self.has_happened():
            self._event.synchronize()


# Freeing a pinned buffer calls CUDA, which aborts a forked process. So a child keeps all that it inherits.
_PINNED: weakref.WeakSet[HostCopy] = weakref.WeakSet()
_KEPT_OVER_A_FORK: list[list[HostCopy]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: _KEPT_OVER_A_FORK.append([*_PINNED]), after_in_parent=_KEPT_OVER_A_FORK.pop)


class HostQueue(Generic[_Label]):
    """Copies in the order in which they were started, each with a label. One thread may put while another takes."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[_Label, Sequence[HostCopy]]] = deque()

    def __len__(self) -> int:
        return len(self._waiting)

    def put(self, label: _Label, *copies: HostCopy) -> None:
        self._waiting.append((label, copies))

    def take(self, patience: float = 0.0) -> Iterator[tuple[_Label, Sequence[HostCopy]]]:
        """Those that arrive within `patience` seconds in all. With `math.inf` it gives all, and reading them waits."""
        deadline = time.monotonic() + patience
        for _ in range(len(self._waiting)):
            if patience != math.inf and not _arrive_by(deadline, self._waiting[0][1]):
                return
            yield self._waiting.popleft()


def _arrive_by(deadline: float, copies: Sequence[HostCopy]) -> bool:
    """It polls, since a wait for a stream never ends behind a collective whose peer has gone."""
    try:
        while not all(copy.has_arrived() for copy in copies):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL)
    except RuntimeError:  # It must not hold up the later ones. Reading it raises again.
        pass
    return True


def has_values(tensor: Tensor) -> bool:
    """Whether a copy of it could be read. A fake tensor has no values, and a captured graph computes them later."""
    return type(tensor) is Tensor and not tensor.is_meta and not capturing()
