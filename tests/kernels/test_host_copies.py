"""Copies on their way to the host, with stand-ins for the device and the clock."""

import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from distclip._kernels import HostQueue, host


def test_a_cuda_copy_holds_no_generic_event_for_another_thread_to_destroy(monkeypatch):
    for module in (torch.cuda, torch.accelerator):
        monkeypatch.setattr(module, "current_stream", mock.Mock())
    monkeypatch.setattr(host, "vector", lambda values, dtype, device: torch.tensor(values, dtype=dtype))
    monkeypatch.setattr(torch, "zeros", lambda size, **_: torch.tensor([0] * size))
    card = torch.device("cuda", 3)
    assert host._Arrival(card).has_happened()
    assert torch.cuda.current_stream.mock_calls == mock.call(card).record_event().call_list()
    torch.accelerator.current_stream.assert_not_called()


@pytest.mark.parametrize(
    ("patience", "taken", "waited"),
    [(0, [0], 0), (2.5, [0, 1, 2], 2.5), (9, [0, 1, 2, 3], 3), (math.inf, [0, 1, 2, 3], 0)],
)
def test_a_queue_waits_for_its_copies_until_one_deadline(patience, taken, waited, monkeypatch):
    pauses = []
    monkeypatch.setattr(host, "time", SimpleNamespace(monotonic=lambda: sum(pauses), sleep=pauses.append))
    queue = HostQueue()
    for second in range(4):
        queue.put(second, SimpleNamespace(has_arrived=lambda second=second: sum(pauses) >= second))
    assert [label for label, _ in queue.take(patience)] == taken
    assert len(queue) == 4 - len(taken)
    assert sum(pauses) == pytest.approx(waited, abs=0.05)
