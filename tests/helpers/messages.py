"""The collectives that a call starts, as torch's profiler sees them."""

from torch.profiler import ProfilerActivity, profile


def collectives(call):
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        call()
    return [event.name for event in trace.events() if event.name.startswith("c10d::")]
