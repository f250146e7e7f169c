"""The collectives that a call starts, as torch's profiler sees them."""

from torch.profiler import ProfilerActivity, profile


def collectives(call):
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        call()
    # `trace.events()` would first build a tree of all events, which takes longer than the call.
    sent = [event for event in trace.profiler.kineto_results.events() if event.name().startswith("c10d::")]
    return [event.name() for event in sorted(sent, key=lambda event: event.start_ns())]
