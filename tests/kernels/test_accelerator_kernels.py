"""The accelerators' kernels, run on CPU."""

import math
import os

import pytest
import torch.distributed as dist

import random_layouts
from distclip import AGC, Clipper, Norm, Value
from distclip._layout.sharding import message_device_type
from layouts import LAYOUTS
from ranks import run
from steps import assert_skips_leave_no_trace


def _accelerator_kernels():
    os.environ["DISTCLIP_KERNELS"] = "foreach"
    random_layouts.check_seeds(range(100, 106))
    for rule in (Norm(0.1), Value(0.1), AGC(0.1), AGC(0.1, unitwise=True)):
        model = LAYOUTS["fsdp_with_empty_shards_and_plain_tensors"]()
        model.params[3].grad[0, 0] = math.nan
        before = model.snapshot()
        assert not Clipper(model.params, rule).clip().finite
        model.assert_unchanged(before)


@pytest.mark.long
def test_the_accelerators_kernels_match_the_oracle_when_run_on_cpu():
    run(4, _accelerator_kernels)


@pytest.mark.parametrize(
    ("config", "mesh_device", "expected"),
    [
        ("cuda:nccl", "cpu", "cuda"),
        ("cuda:nccl", None, "cuda"),
        ("cpu:gloo,cuda:nccl", None, "cuda"),
        ("cpu:gloo,cuda:nccl", "cpu", "cpu"),
        ("cpu:gloo,cuda:gloo", None, "cpu"),
    ],
)
def test_a_message_goes_to_a_device_that_its_backend_serves(config, mesh_device, expected, monkeypatch):
    monkeypatch.setattr("distclip._torch.process_groups.group_named", lambda name: name)
    monkeypatch.setattr(dist, "get_backend_config", lambda group: config)
    assert message_device_type("0", mesh_device) == expected


@pytest.mark.parametrize("fused", [False, True])
def test_a_verdict_handed_to_fused_kernels_skips_the_step(fused, monkeypatch):
    monkeypatch.setenv("DISTCLIP_KERNELS", "foreach")  # CPU has fused kernels too.
    assert_skips_leave_no_trace(fused)
