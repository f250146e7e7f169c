"""A Clipper's saved state."""

import io
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import Shard

from distclip import AutoClip, Clipper, Norm
from oracle import distribute
from ranks import mesh, run
from rule_oracles import FIXTURE_NORMS, RULES, Probe, assert_same_state, autoclip_oracle, spiky


@pytest.mark.parametrize("name", ["autoclip", "zclip"])
def test_unusable_state_is_refused_and_changes_nothing(name):
    probe, other = Probe(RULES[name]()), Probe(RULES[name]())
    probe(1.0), other(2.0)
    before, good = probe.clipper.state_dict(), other.clipper.state_dict()
    last = "history" if name == "autoclip" else "variance"
    cases = [
        (good | {"format": 2}, "upgrade distclip"),
        (Probe(Norm(1)).clipper.state_dict(), "saved with Norm"),
        (nn.Linear(1, 1).state_dict(), "not a Clipper's state"),
        (None, "not a Clipper's state"),
        (good | {last: good[last].flatten()[1:]}, "truncated"),
        (good | {last: good[last] * math.nan}, "damaged"),
        (good | {"extra": 1}, "damaged"),
        *[({k: v for k, v in good.items() if k != key}, "truncated") for key in good if key != "format"],
    ]
    for state, message in cases:
        with pytest.raises(ValueError, match=message):
            probe.clipper.load_state_dict(state)
        assert_same_state(probe.clipper.state_dict(), before)


def test_saved_state_is_a_bounded_copy():
    probe, sizes = Probe(AutoClip(window=8)), set()
    first = probe.clipper.state_dict()
    for norm in spiky(30):
        probe(norm)
        torch.save(probe.clipper.state_dict(), buffer := io.BytesIO())
        sizes.add(buffer.tell())
    assert len(sizes) == 1 and not first["history"].any()


@pytest.mark.parametrize("window", [4, 50])
def test_a_changed_window_keeps_the_newest_norms(window):
    old, new, norms = Probe(AutoClip(50, window=16)), Probe(AutoClip(50, window=window)), spiky(40)
    for norm in norms[:10]:
        old(norm)
    new.clipper.load_state_dict(old.clipper.state_dict())
    expected = list(autoclip_oracle(norms, 50, window))[10:]
    assert [new(norm).threshold.item() for norm in norms[10:]] == pytest.approx(expected)


def _resumable_run(folder, steps, save, load):
    on, results = mesh(dp=dist.get_world_size()), {}
    for name in RULES:
        param = nn.Parameter(distribute(torch.ones(9), on, [Shard(0)]))
        clipper = Clipper(param, RULES[name]())
        if load == "torch":
            clipper.load_state_dict(torch.load(folder / f"{name}.pt", weights_only=True))
        elif load == "dcp":
            dcp.load({"clipper": clipper}, checkpoint_id=folder / name)
        results[name] = []
        for norm in steps:
            param.grad = distribute(torch.full((9,), norm / 3), on, [Shard(0)])
            report = clipper.clip()
            results[name] += [float(report.clipped), float(report.threshold or 0), int(clipper.skipped_steps)]
        if save:
            dcp.save({"clipper": clipper}, checkpoint_id=folder / name)
            if dist.get_rank() == 3:
                torch.save(clipper.state_dict(), folder / f"{name}.pt")
    return results


@pytest.mark.slow
def test_state_saved_on_four_ranks_resumes_on_two(tmp_path, backend):
    start, rest = FIXTURE_NORMS, spiky(30)
    unbroken = run(4, _resumable_run, tmp_path, start + rest, False, None, backend=backend)[0]
    run(4, _resumable_run, tmp_path, start, True, None, backend=backend)
    for load in ("torch", "dcp"):
        for resumed in run(2, _resumable_run, tmp_path, rest, False, load, backend=backend):
            for name in RULES:
                assert resumed[name] == pytest.approx(unbroken[name][3 * len(start) :], rel=1e-5)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_of_another_rule_gives_its_count_of_skips(tmp_path):
    """Both have a key `0/history`, of different lengths."""
    param = torch.nn.Parameter(torch.zeros(1))
    param.grad = torch.full((1,), math.nan)
    old, new = (Clipper(param, f"Chain({first}, Norm(1))") for first in ("SkipSpikes", "AutoClip"))
    old.clip()
    dcp.save({"clipper": old}, checkpoint_id=tmp_path)
    state = {key: new.state_dict()[key] for key in ("format", "rule", "skipped")}
    dcp.load({"clipper": state}, checkpoint_id=tmp_path)
    with pytest.warns(UserWarning, match="starts afresh"):
        new.load_state_dict(state, strict=False)
    assert new.skipped_steps == 1
