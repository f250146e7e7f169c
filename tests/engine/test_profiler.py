"""The ranges in a profiler trace."""

import torch

import distclip
from distclip import Clipper, ZClip
from models import batch, loss, wrapped
from ranks import run


def _ranges():
    model = wrapped("fsdp2")
    loss(model, batch(0, 0)).backward()
    for call in (
        lambda: distclip.clip_grad_norm_(model, 1),
        lambda: distclip.clip_grad_agc_(model, 1),
        Clipper(model, ZClip()).clip,
    ):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
            call()
        names = [event.name for event in trace.events() if event.name.startswith("distclip::")]
        assert names == ["distclip::measure", "distclip::reduce", "distclip::apply"]


def test_the_phases_show_in_a_profiler_trace(backend):
    run(2, _ranges, backend=backend)
