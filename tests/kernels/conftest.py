import pytest
import torch

from back_ends import NARROW, hasten_interpreter, interpreted, needs_triton
from distclip import _kernels

TRITON = [
    pytest.param(("triton", "cpu"), id="interpreter", marks=interpreted),
    pytest.param(("triton", "cuda"), id="triton-cuda", marks=[pytest.mark.gpu, needs_triton]),
]
OTHERS = [
    pytest.param(("cpu", "cpu"), id="cpu"),
    pytest.param(("foreach", "cpu"), id="foreach-cpu"),
    pytest.param(("foreach", "cuda"), id="foreach-cuda", marks=pytest.mark.gpu),
]


def _switch(monkeypatch, name, kind):
    monkeypatch.setenv("DISTCLIP_KERNELS", "auto" if name == "cpu" else name)
    if name == "triton":
        hasten_interpreter()
    device = torch.empty(0, device=kind).device
    assert _kernels.back_end(device) == name
    if name == "triton":  # The checks on first use, which would show in the tests' counts.
        _kernels.kernels_in_use([torch.ones(1, dtype=dtype, device=device) for dtype in NARROW])
    return device


@pytest.fixture(params=OTHERS + TRITON)
def on(request, monkeypatch):
    """A device, under each back end that can serve it."""
    return _switch(monkeypatch, *request.param)


@pytest.fixture(params=TRITON)
def on_triton(request, monkeypatch):
    return _switch(monkeypatch, *request.param)
