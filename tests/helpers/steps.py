"""Optimizer steps, and the weights that torch's own clipping gives."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from distclip import Clipper, ZClip
from models import batch, loss, mlp, overflow, weights
from ranks import device


def two_optimizers(model, fused):
    params = list(model.parameters())
    return [
        torch.optim.SGD(params[:2], 0.05, momentum=0.9, fused=fused and not isinstance(params[0], DTensor)),
        torch.optim.Adam(params[2:], 0.01, fused=fused),
    ]


def expected_weights(batches, build=two_optimizers):
    twin = mlp().to(device() if dist.is_initialized() else "cpu")
    optimizers = build(twin, False)
    for inputs in batches:
        twin.zero_grad()
        loss(twin, inputs).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.3)
        for optimizer in optimizers:
            optimizer.step()
    return weights(twin)


def assert_skips_leave_no_trace(fused):
    model = mlp()
    optimizers, clipper = two_optimizers(model, fused), Clipper(model, ZClip(max_norm=0.3))

    def state():
        rule = [clipper.state_dict()[key] for key in ("count", "mean", "variance")]
        return copy.deepcopy([weights(model), [o.state_dict()["state"] for o in optimizers], rule])

    for step in range(4):
        model.zero_grad()
        loss(model, batch(step, 0)).backward()
        before = state()
        if step in (0, 2):
            overflow(model)
        if not clipper.step(optimizers).finite:
            torch.testing.assert_close(state(), before, rtol=0, atol=0)
    torch.testing.assert_close(weights(model), expected_weights([batch(1, 0), batch(3, 0)]))
