"""Under DDP a script need not choose a current device, so messages leave from that of the parameters."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distclip
from distclip._history.ring import Ring
from distclip._layout.table import ParameterTable
from ranks import on_ranks


@contextlib.contextmanager
def noting_current_devices(kind, *collectives):
    """Stand in for an accelerator of this kind, and yield the current devices of the collectives."""
    current, noted = [0], set()

    @contextlib.contextmanager
    def device_index(index):
        current.append(index)
        yield
        current.pop()

    def noting(collective):
        def call(*args, **kwargs):
            noted.add(current[-1])
            return collective(*args, **kwargs)

        return call

    accelerator = {"current_accelerator": lambda **_: torch.device(kind), "device_index": device_index}
    with (
        mock.patch.multiple(torch.accelerator, **accelerator),
        mock.patch.multiple(dist, **{name: noting(getattr(dist, name)) for name in collectives}),
    ):
        yield noted
    assert current == [0]


def own_card():
    return 1 + dist.get_rank()


def backpropagated():
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1, bias=False))
    clipper = distclip.Clipper(model, 9, history=2, by_rank=True)
    model(torch.ones(4) * own_card()).sum().backward()
    return model, clipper


@on_ranks(2)
def test_by_rank_sends_from_the_device_of_the_history():
    _, clipper = backpropagated()
    clipper.clip()
    card = torch.device("cuda", own_card())
    with mock.patch.object(Ring, "device", card, create=True), noting_current_devices("cuda", "all_reduce") as noted:
        assert clipper.history.by_rank() == [2, 4]
        with pytest.raises(IndexError):
            clipper.history.by_rank(7)
    assert noted == {own_card()}


@on_ranks(2, DISTCLIP_CHECK="1")
def test_checking_mode_sends_from_the_parameters_device():
    model, _ = backpropagated()
    card = torch.device("cpu", own_card())
    with (
        mock.patch.object(ParameterTable, "result_device", lambda table: card),
        noting_current_devices("cpu", "all_gather_object") as noted,
    ):
        assert distclip.clip_grad_norm_(model, 9) == 3
    assert noted == {own_card()}


class OnACard(nn.Parameter):
    @property
    def device(self):
        return torch.device("cuda", own_card())


@on_ranks(2)
def test_an_audit_sends_from_the_parameters_device_also_on_a_rank_that_refuses():
    model, _ = backpropagated()
    frozen = OnACard(torch.ones(1), requires_grad=False)
    with noting_current_devices("cuda", "gather_object", "broadcast_object_list") as noted:
        assert distclip.audit([model, frozen]).true_norm == pytest.approx(3)
        with pytest.raises(TypeError, match="topology"):
            distclip.audit([model, frozen], topology="wrong" if dist.get_rank() else None)
    assert noted == {own_card()}
