"""Reading values on the host without making the step wait for the device."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from distclip._kernels.devices import capturing

_Label = TypeVar("_Label")


class HostCopy:
    """Tensors on their way to the host. Nothing else may write to them afterwards."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
        self._events = [torch.accelerator.current_stream(device).record_event() for device in devices]

    def has_arrived(self) -> bool:
        return all(event.query() for event in self._events)

    def lists(self) -> list[Any]:
        """The values. It waits for any that have not arrived."""
        for event in self._events:
            event.synchronize()
        return [tensor.tolist() for tensor in self._copies]


class HostQueue(Generic[_Label]):
    """Copies in the order in which they were started, each with a label. One thread may put while another takes."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[_Label, Sequence[HostCopy]]] = deque()

    def __len__(self) -> int:
        return len(self._waiting)

    def put(self, label: _Label, *copies: HostCopy) -> None:
        self._waiting.append((label, copies))

    def take(self, wait: bool = False) -> Iterator[tuple[_Label, Sequence[HostCopy]]]:
        """Those that have arrived, or with `wait` all."""
        for _ in range(len(self._waiting)):
            if not (wait or all(copy.has_arrived() for copy in self._waiting[0][1])):
                return
            yield self._waiting.popleft()


def has_values(tensor: Tensor) -> bool:
    """Whether a copy of it could be read. A fake tensor has no values, and a captured graph computes them later."""
    return type(tensor) is Tensor and not tensor.is_meta and not capturing()
