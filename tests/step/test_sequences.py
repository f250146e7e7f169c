"""Random sequences of calls and mishaps end with the weights and the scale of a plain loop in one process."""

import itertools
import os
import random
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.amp import GradScaler

from distclip import Clipper, Norm
from models import batch, everyones_batch, loss, mlp, overflow, weights, wrapped
from optimizers import Hookless, fail_once, in_accelerate, in_fabric
from ranks import in_cpu_job

pytestmark = [pytest.mark.slow, pytest.mark.preload("accelerate", "lightning.fabric")]
EVENTS = [
    "step",
    "clip",
    "clip, step",
    "clip, update, step",
    "unscale, step",
    "drop",
    "drop, update",
    "retry",
    "give up",
]
HOLDERS = {
    "bare": lambda optimizers, scaler: optimizers,
    "hookless": lambda optimizers, scaler: [Hookless(optimizer) for optimizer in optimizers],
    "accelerate": lambda optimizers, scaler: in_accelerate(optimizers, scaler)[0],
    "fabric": lambda optimizers, scaler: in_fabric(optimizers, scaler)[0],
}


def build(model, fused, scaled):
    params = list(model.parameters())
    optimizers = [torch.optim.AdamW(share, 0.01, eps=0.1, fused=fused) for share in (params[:2], params[2:])]
    return optimizers, GradScaler("cpu", init_scale=1024.0, growth_interval=2, enabled=scaled)


def plain_loop(script, scaled):
    model = mlp()
    optimizers, scaler = build(model, False, scaled)
    scales = []
    for step, (event, overflows) in enumerate(script):
        model.zero_grad()
        loss(model, everyones_batch(step)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        gives_up = event == "give up" and not overflows  # A step that is skipped raises nothing.
        for optimizer in [] if overflows or "drop" in event else optimizers[: 1 if gives_up else 2]:
            optimizer.step()
        for _ in range(0 if event == "drop" or gives_up else 2 if event == "clip, update, step" else 1):
            probe = nn.Parameter(torch.ones(()))
            scaler.scale(probe * (torch.inf if overflows else 1)).backward()
            scaler.step(torch.optim.SGD([probe], 0))
            scaler.update()
        scales.append(scaler.get_scale())
    return weights(model), scales


def our_loop(script, holder, fused, scaled, rng):
    model = wrapped("fsdp2")
    inners, scaler = build(model, fused, scaled)
    optimizers, clipper = HOLDERS[holder](inners, scaler if scaled else None), Clipper(model, Norm(0.3))
    is_framework, scales = holder in ("accelerate", "fabric"), []
    for step, (event, overflows) in enumerate(script):
        was_left_out = step > 0 and script[step - 1][0].startswith(("drop", "give up"))
        model.zero_grad(set_to_none=rng.random() < 0.5 or was_left_out)
        value = loss(model, batch(step, dist.get_rank()))
        # A pipeline stage never calls scale(), and gets scaled gradients all the same.
        (scaler.scale(value) if step == 0 or rng.random() < 0.5 else value * scaler.get_scale()).backward()
        if rng.randrange(2) == dist.get_rank() and overflows:
            overflow(model)
        given = None if is_framework and rng.random() < 0.5 else scaler
        if event.startswith(("clip", "drop")):
            assert clipper.clip(optimizers, given).skipped == overflows
        if "update" in event:
            scaler.update()
        if event == "unscale, step" and not is_framework:
            scaler.unscale_(optimizers[0])
        if event == "clip":
            for optimizer in optimizers:
                optimizer.step() if is_framework else scaler.step(optimizer)
            if not is_framework:
                scaler.update()
        if event in ("retry", "give up"):
            hook, error = fail_once(inners[1], rng.choice([KeyboardInterrupt, MemoryError])), True
            if overflows:
                hook.remove()
            with suppress(KeyboardInterrupt, MemoryError):
                error = not clipper.step(optimizers, given).skipped
            assert error != overflows
        if event.endswith("step") or (event == "retry" and not overflows):
            assert clipper.step(optimizers, given).skipped == overflows
        if holder == "accelerate" and "drop" not in event:
            assert all(optimizer.step_was_skipped == overflows for optimizer in optimizers[:1])
        scales.append(scaler.get_scale())
    return weights(model), scales


@pytest.mark.long
@pytest.mark.parametrize("holder", HOLDERS)
@in_cpu_job
def test_any_sequence_matches_a_plain_loop(holder):
    for seed, (fused, scaled) in enumerate(itertools.product([False, True], repeat=2)):
        # With the foreach kernels, the skip flag goes to fused optimizers as it does on a GPU.
        os.environ["DISTCLIP_KERNELS"] = "foreach" if fused else "auto"
        rng = random.Random(f"{holder} {seed}")
        script = [(event, rng.random() < 0.3) for event in rng.sample(EVENTS * 2, 2 * len(EVENTS))]
        found, expected = our_loop(script, holder, fused, scaled, rng), plain_loop(script, scaled)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, msg=lambda text: f"{seed} {script}: {text}")
