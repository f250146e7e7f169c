"""An ordinary step reads no value on the host."""

import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # older releases have no meta collectives without it
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.amp import GradScaler
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import distclip
from distclip import AGC, AutoClip, Chain, Clipper, Groups, Norm, SkipSpikes, Value, ZClip
from marks import needs_gpu
from models import batch, loss, wrapped
from own_rules import Damp
from ranks import run


def every_call(model, **options):
    """Each public way to clip or measure, ready to be called again and again."""
    rules = [Norm(0.1), Value(0.1), AGC(0.1), AGC(0.1, unitwise=True), AutoClip(window=5), ZClip()]
    halves = {"first": (next(model.parameters()), Chain(Damp(), Value(0.1), Norm(0.1)))}
    rules += [Chain(SkipSpikes(), Damp(), AGC(0.1, unitwise=True), Norm(0.1)), Groups(halves, rest=ZClip())]
    return [
        *[lambda order=order: distclip.clip_grad_norm_(model, 0.1, order, **options) for order in (1, 2, 3, math.inf)],
        lambda: distclip.clip_grad_norm_(model, 0.1, precise=True, **options),
        lambda: distclip.clip_grad_value_(model, 0.1, **options),
        lambda: distclip.clip_grad_agc_(model, 0.1, **options),
        lambda: distclip.clip_grad_agc_(model, 0.1, unitwise=True, **options),
        lambda: distclip.clip_grads_with_norm_(model, 0.1, distclip.total_grad_norm(model, **options)),
        lambda: distclip.named_grad_norms(model, **options),
        *[Clipper(model, rule, **options).clip for rule in rules],
    ]


def _without_values(kind, sharded):
    on, options = None, {}
    if sharded:
        dist.destroy_process_group()
        dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=8)
        grid = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("pp", "dp", "tp"))
        on, options = grid["dp", "tp"], {"topology": distclip.Topology(pipeline=grid["pp"])}
    with FakeTensorMode() if kind == "fake" else nullcontext():

        def tensor(dtype):
            part = torch.empty(6, 4, dtype=dtype, device="meta" if kind == "meta" else "cpu")
            return DTensor.from_local(part, on, [Shard(0), Shard(1)]) if sharded else part

        params = [nn.Parameter(tensor(dtype)) for dtype in (torch.float32, torch.bfloat16, torch.float16)]
        for param in params:
            param.grad = tensor(param.dtype)
        for call in every_call(nn.ParameterList(params), **options) * 2:
            call()
        with pytest.raises(RuntimeError):  # The calls above would have failed like this one, had they read a value.
            distclip.clip_grad_norm_(params, 1, error_if_nonfinite=True, **options)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_no_value_is_read_on_the_host(kind, sharded):
    run(1, _without_values, kind, sharded)


class Fused(torch.optim.SGD):
    """Records the flag that a fused kernel would get. Meta tensors have no fused kernels."""

    def step(self):
        self.flags.append(self.found_inf)


@pytest.mark.parametrize("scaled", [False, True])
def test_a_fused_optimizer_with_state_steps_without_a_read(scaled):
    param = nn.Parameter(torch.empty(3, device="meta"))
    param.grad = torch.empty_like(param)
    optimizer, clipper = Fused([param], momentum=0.9, fused=True), Clipper(param, ZClip())
    optimizer.flags, scaler = [], GradScaler("meta", enabled=scaled)
    scaler.scale(param)
    scaler.update = lambda: None  # torch has no meta kernel for it.
    with pytest.raises(RuntimeError, match="meta"):
        clipper.step(optimizer, scaler)
    optimizer.state[param]["momentum_buffer"] = torch.empty_like(param)
    clipper.step(optimizer, scaler)
    assert len(optimizer.flags) == 1 and not hasattr(optimizer, "found_inf")


def _without_syncs(wrapper):
    model, scaler = wrapped(wrapper), GradScaler("cuda", init_scale=4)
    optimizer, clipper = torch.optim.AdamW(model.parameters(), fused=True), Clipper(model, ZClip())
    calls = [*every_call(model), lambda: clipper.step(optimizer, scaler)]
    for mode in ("default", "error"):  # The first step creates the optimizer's state.
        optimizer.zero_grad()
        scaler.scale(loss(model, batch(0, 0))).backward()
        torch.cuda.set_sync_debug_mode(mode)
        for call in calls:
            call()
    with pytest.raises(RuntimeError, match="synchroniz"):
        distclip.total_grad_norm(model).item()


@needs_gpu
@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1", "fsdp2"])
def test_cuda_sees_no_synchronisation(wrapper, world):
    run(world, _without_syncs, wrapper, backend="nccl")
