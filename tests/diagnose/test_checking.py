"""DISTCLIP_CHECK=1."""

import functools
import math
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard

import distclip
import random_layouts
from layouts import LAYOUTS, mesh
from models import WRAPPERS, batch, loss, wrapped
from oracle import Model, local
from ranks import on_ranks, run


def _sound_layouts():
    os.environ["DISTCLIP_CHECK"] = "1"
    for build in LAYOUTS.values():
        build().check("unit-agc")
    grid, stage = mesh(pp=2, dp=2), Model(seed=dist.get_rank() // 2)
    stage.hold(stage.weight(4), grid, [Replicate(), Shard(0)])
    assert distclip.total_grad_norm(stage.params, topology=distclip.Topology(grid.get_group("pp"))) > stage.norm()
    for seed in range(20):
        random_layouts.draw(seed).check("l2")
    for name in WRAPPERS:
        model = wrapped(name)
        loss(model, batch(0, dist.get_rank())).backward()
        assert distclip.Clipper(model, distclip.ZClip()).clip().finite


@pytest.mark.long
def test_sound_layouts_pass(backend):
    run(4, _sound_layouts, backend=backend)


def _mistakes(culprit):
    os.environ["DISTCLIP_CHECK"] = "1"
    guilty, grid = dist.get_rank() == culprit, mesh(pp=2, dp=2)
    options = {"topology": distclip.Topology(pipeline=grid["pp"])}

    def expect(message, call, *, size=3, drift=1, grad_placements=None):
        model = Model()
        model.hold(model.weight(4, 3), grid["dp"], [Shard(0)])
        model.hold(model.weight(2), grid["dp"], [Replicate()], grad_placements=grad_placements if guilty else None)
        model.hold(model.weight(size if guilty else 3)).grad.mul_(drift if guilty else 1)
        before = model.snapshot()
        with pytest.raises(RuntimeError, match=message) as caught:
            call(nn.ParameterDict(zip(["sharded", "copied", "gain"], model.params, strict=True)))
        assert f"rank {culprit}" in str(caught.value).lower()
        model.assert_unchanged(before)

    def clip(module):
        distclip.clip_grad_norm_(module, 0.1, **options)

    expect(r"max_norm=0\.2", lambda module: distclip.clip_grad_norm_(module, 0.2 if guilty else 0.1, **options))
    expect("norm_type=inf", lambda module: distclip.total_grad_norm(module, math.inf if guilty else 2, **options))
    expect(
        "clip_grad_value_", lambda module: distclip.clip_grad_value_(module, 1, **options) if guilty else clip(module)
    )
    expect(
        "AutoClip", lambda m: distclip.Clipper(m, distclip.AutoClip() if guilty else distclip.ZClip(), **options).clip()
    )
    expect("excluded", lambda m: distclip.clip_grad_agc_(m, 0.1, exclude=[m["sharded"]] * guilty, **options))
    expect("passes nothing", lambda module: clip(list(module.values())[: 3 - guilty]))
    expect(r"gain of shape \(5\)", clip, size=5)
    expect("copied .* placed as", clip, grad_placements=[Partial()])
    expect("gradient of gain counts as replicated", clip, drift=1.01)
    expect("gradient of gain counts as replicated", clip, drift=-1)


@pytest.mark.parametrize("culprit", range(4))
def test_a_mismatch_raises_on_every_rank_and_names_the_cause(culprit, backend):
    run(4, _mistakes, culprit, backend=backend)


def _replica_axes():
    os.environ["DISTCLIP_CHECK"] = "1"
    model = LAYOUTS["hsdp"]()
    local(model.params[1].grad).detach().mul_(2 if dist.get_rank() == 3 else 1)
    with pytest.raises(RuntimeError, match=r"parameter 1 .* between rank 1 and rank 3"):
        distclip.clip_grad_norm_(model.params, 1)

    ddp = wrapped("ddp")
    loss(ddp.module, batch(0, dist.get_rank())).backward()  # DDP knows nothing of this pass.
    with pytest.raises(RuntimeError, match=r"gradient of 0\.bias"):
        distclip.clip_grad_norm_(ddp, 1)

    overflowed = LAYOUTS["fsdp_with_empty_shards_and_plain_tensors"]()
    overflowed.params[3].grad.mul_(torch.inf if dist.get_rank() == 2 else 1)
    assert not distclip.total_grad_norm(overflowed.params).isfinite()


def test_replicas_are_compared_along_groups_that_the_call_itself_leaves_alone(backend):
    run(4, _replica_axes, backend=backend)


@on_ranks(2, DISTCLIP_CHECK="1")
def test_every_setting_is_compared(backend):
    def clipper(rule, **fixed):
        return lambda params, **settings: distclip.Clipper(params, rule(**fixed | settings)).clip()

    def with_options(params, **options):
        distclip.Clipper(params, distclip.Norm(1), **options).clip()

    differences = [
        (clipper(distclip.Norm, max_norm=1), dict(max_norm=2, norm_type=3)),
        (clipper(distclip.Value, clip_value=1), dict(clip_value=2)),
        (clipper(distclip.AGC, clip=1), dict(clip=2, pmin=0.5, unitwise=True)),
        (clipper(distclip.AutoClip), dict(percentile=20, window=5)),
        (clipper(distclip.ZClip), dict(alpha=0.5, z_threshold=3, max_norm=2, warmup_steps=3, eps=0.1)),
        (with_options, dict(on_nonfinite="raise")),
        (functools.partial(distclip.clip_grad_norm_, max_norm=1), dict(norm_type=3, error_if_nonfinite=True)),
        (functools.partial(distclip.clip_grad_value_, clip_value=1), dict(clip_value=2)),
        (functools.partial(distclip.clip_grad_agc_, clip=1), dict(clip=2, pmin=0.5, unitwise=True)),
        (distclip.named_grad_norms, dict(norm_type=3)),
    ]
    model = Model()
    model.hold(model.weight(4, 3), mesh(dp=2), [Shard(0)])
    before = model.snapshot()
    for call, settings in differences:
        for name, value in settings.items():
            with pytest.raises(RuntimeError, match=f"{name}={value}"):
                call(nn.ParameterList(model.params), **{name: value} if dist.get_rank() else {})
    model.assert_unchanged(before)
