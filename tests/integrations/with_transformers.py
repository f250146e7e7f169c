"""Run by test_integrations.py under torchrun with 2 processes."""

import math
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.amp import GradScaler
from transformers import Trainer, TrainerCallback, TrainingArguments

from distclip import AutoClip, Norm
from distclip.integrations.transformers import attach
from job import leave
from models import Regression, batch, overflow, weights

FOLDER, LIMIT = Path(sys.argv[1]), 0.3
DATA = [{"inputs": row} for step in range(16) for row in batch(step, 0)]


class Watcher(TrainerCallback):
    def __init__(self):
        self.logs, self.weights = [], []

    def on_log(self, args, state, control, logs, **_):
        self.logs += [dict(logs)] if "grad_norm" in logs else []

    def on_step_end(self, args, state, control, model, **_):
        self.weights.append(weights(model))


class Overflowing(Trainer):
    overflows = ()

    def training_step(self, model, *args):
        result = super().training_step(model, *args)
        if self.state.global_step in self.overflows:
            overflow(model)
        return result


def build(rule=None, fused=False, **settings):
    model = Regression()
    settings.setdefault("lr_scheduler_type", "constant")
    settings = {"save_strategy": "no", "max_steps": 6, "logging_steps": 1, "disable_tqdm": True} | settings
    args = TrainingArguments(FOLDER, use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=4, **settings)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, fused=fused)
    trainer = Overflowing(model, args, train_dataset=DATA, optimizers=(optimizer, None))
    trainer.add_callback(watcher := Watcher())
    if rule is not None:
        attach(trainer, rule)
    return trainer, watcher


def train(*args, resume=None, overflows=(), scaler=None, **settings):
    trainer, watcher = build(*args, **settings)
    trainer.overflows, trainer.accelerator.scaler = overflows, scaler
    trainer.train(resume)
    assert dist.get_world_size() == 2 and isinstance(trainer.model_wrapped, nn.parallel.DistributedDataParallel)
    return watcher


def matches_its_own_clipping():
    for accumulation, max_grad_norm in [(1, 1.0), (2, 0)]:
        own = train(max_grad_norm=LIMIT, gradient_accumulation_steps=accumulation)
        ours = train(Norm(LIMIT), max_grad_norm=max_grad_norm, gradient_accumulation_steps=accumulation)
        torch.testing.assert_close(ours.weights, own.weights)
        assert [log["grad_norm"] for log in ours.logs] == pytest.approx([log["grad_norm"] for log in own.logs], 1e-5)
        assert all(log["clip/clipped"] and log["clip/total_norm"] == log["grad_norm"] for log in ours.logs)
    # The Trainer's default of 1.0 must not clip beside the rule.
    torch.testing.assert_close(train(Norm(None)).weights, train(max_grad_norm=0).weights)


def an_overflow_skips_the_step():
    expected = train(Norm(LIMIT), overflows=(0, 3))
    torch.testing.assert_close(expected.weights[0], weights(Regression()), rtol=0, atol=0)
    torch.testing.assert_close(expected.weights[3], expected.weights[2], rtol=0, atol=0)
    assert [log["clip/finite"] for log in expected.logs] == [0, 1, 1, 0, 1, 1]
    for fused in (False, True):
        scaler = GradScaler("cpu", init_scale=1024)
        found = train(Norm(LIMIT), fused, overflows=(0, 3), scaler=scaler)
        torch.testing.assert_close(found.weights, expected.weights)
        assert scaler.get_scale() == 256


def state_is_resumed():
    unbroken = train(AutoClip(50), save_strategy="steps", save_steps=3)
    dist.barrier()
    resumed = train(AutoClip(50), resume=str(FOLDER / "checkpoint-3"))
    thresholds = [[log["clip/threshold"] for log in run.logs[-3:]] for run in (resumed, unbroken)]
    assert len(resumed.logs) == 3 and thresholds[0] == thresholds[1] and all(map(math.isfinite, thresholds[0]))
    dist.barrier()
    (FOLDER / "checkpoint-3" / "distclip_state.pt").write_bytes(b"PK")
    dist.barrier()
    with pytest.raises(ValueError, match="truncated"):
        train(AutoClip(50), resume=str(FOLDER / "checkpoint-3"))


def conflicts_say_what_to_change():
    with pytest.raises(ValueError, match="set max_grad_norm=0"):
        build(AutoClip(), max_grad_norm=0.5)
    with pytest.raises(ValueError, match="already"):
        attach(build(Norm(0.5), max_grad_norm=0.5)[0], Norm(1))


matches_its_own_clipping()
an_overflow_skips_the_step()
state_is_resumed()
conflicts_say_what_to_change()
print(f"rank {dist.get_rank()} passed")
leave()
