"""The transformers `Trainer` on 2 ranks."""

import math

import pytest
import torch
import torch.distributed as dist
from accelerate import DistributedType
from torch import nn
from torch.amp import GradScaler
from transformers import Trainer, TrainerCallback, TrainingArguments

from distclip import AutoClip, Norm, Topology
from distclip.integrations.transformers import attach
from models import Regression, batch, overflow, weights
from ranks import in_cpu_job

pytestmark = [pytest.mark.slow, pytest.mark.preload("distclip.integrations.transformers")]
LIMIT = 0.3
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


def build(folder, rule=None, fused=False, options=(), **settings):
    model = Regression()
    settings.setdefault("lr_scheduler_type", "constant")
    settings = {"save_strategy": "no", "max_steps": 6, "logging_steps": 1, "disable_tqdm": True} | settings
    args = TrainingArguments(folder, use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=4, **settings)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, fused=fused)
    trainer = Overflowing(model, args, train_dataset=DATA, optimizers=(optimizer, None))
    trainer.add_callback(watcher := Watcher())
    if rule is not None:
        attach(trainer, rule, **dict(options))
    return trainer, watcher


def train(*args, resume=None, overflows=(), scaler=None, **settings):
    trainer, watcher = build(*args, **settings)
    trainer.overflows, trainer.accelerator.scaler = overflows, scaler
    trainer.train(resume)
    assert dist.get_world_size() == 2 and isinstance(trainer.model_wrapped, nn.parallel.DistributedDataParallel)
    return watcher


@in_cpu_job
def test_the_result_matches_the_frameworks_own_clipping(tmp_path):
    for accumulation, max_grad_norm in [(1, 1.0), (2, 0)]:
        own = train(tmp_path, max_grad_norm=LIMIT, gradient_accumulation_steps=accumulation)
        ours = train(tmp_path, Norm(LIMIT), max_grad_norm=max_grad_norm, gradient_accumulation_steps=accumulation)
        torch.testing.assert_close(ours.weights, own.weights)
        assert [log["grad_norm"] for log in ours.logs] == pytest.approx([log["grad_norm"] for log in own.logs], 1e-5)
        assert all(log["clip/clipped"] and log["clip/total_norm"] == log["grad_norm"] for log in ours.logs)
    # The Trainer's default of 1.0 must not clip beside the rule.
    torch.testing.assert_close(train(tmp_path, Norm(None)).weights, train(tmp_path, max_grad_norm=0).weights)


@in_cpu_job
def test_an_overflow_skips_the_step(tmp_path):
    expected = train(tmp_path, Norm(LIMIT), overflows=(0, 3))
    torch.testing.assert_close(expected.weights[0], weights(Regression()), rtol=0, atol=0)
    torch.testing.assert_close(expected.weights[3], expected.weights[2], rtol=0, atol=0)
    assert [log["clip/finite"] for log in expected.logs] == [0, 1, 1, 0, 1, 1]
    for fused in (False, True):
        scaler = GradScaler("cpu", init_scale=1024)
        found = train(tmp_path, Norm(LIMIT), fused, overflows=(0, 3), scaler=scaler)
        torch.testing.assert_close(found.weights, expected.weights)
        assert scaler.get_scale() == 256


@in_cpu_job
def test_state_is_resumed(tmp_path):
    unbroken = train(tmp_path, AutoClip(50), save_strategy="steps", save_steps=3)
    dist.barrier()
    resumed = train(tmp_path, AutoClip(50), resume=str(tmp_path / "checkpoint-3"))
    thresholds = [[log["clip/threshold"] for log in run.logs[-3:]] for run in (resumed, unbroken)]
    assert len(resumed.logs) == 3 and thresholds[0] == thresholds[1] and all(map(math.isfinite, thresholds[0]))
    dist.barrier()
    (tmp_path / "checkpoint-3" / "distclip_state.pt").write_bytes(b"PK")
    dist.barrier()
    with pytest.raises(ValueError, match="truncated"):
        train(tmp_path, AutoClip(50), resume=str(tmp_path / "checkpoint-3"))


@in_cpu_job
def test_conflicts_say_what_to_change(tmp_path):
    with pytest.raises(ValueError, match="set max_grad_norm=0"):
        build(tmp_path, AutoClip(), max_grad_norm=0.5)
    with pytest.raises(ValueError, match="already"):
        attach(build(tmp_path, Norm(0.5), max_grad_norm=0.5)[0], Norm(1))


@in_cpu_job
def test_the_scheduler_holds_on_a_skipped_step(tmp_path):
    for scaler in (None, GradScaler("cpu")):
        logs = train(tmp_path, Norm(LIMIT), overflows=(1, 2), scaler=scaler, lr_scheduler_type="linear").logs
        rates = [0.05 * left / 6 for left in (6, 5, 5, 5, 4, 3)]
        assert [log["learning_rate"] for log in logs] == pytest.approx(rates)


@in_cpu_job
def test_topology_and_on_nonfinite_are_passed_on(tmp_path):
    stages = Topology(pipeline=dist.group.WORLD)  # Each replica now counts as a stage.
    own = train(tmp_path, max_steps=1).logs[0]["grad_norm"]
    ours = train(tmp_path, Norm(LIMIT), max_steps=1, options={"topology": stages}).logs[0]["grad_norm"]
    assert ours == pytest.approx(2**0.5 * own, rel=1e-5)
    with pytest.raises(RuntimeError, match="non-finite"):
        train(tmp_path, Norm(LIMIT), overflows=(1,), options={"on_nonfinite": "raise"})


@in_cpu_job
def test_resuming_without_the_rules_state_warns_and_starts_afresh(tmp_path):
    train(tmp_path, save_strategy="steps", save_steps=3, max_steps=3)
    dist.barrier()
    with pytest.warns(UserWarning, match="starts afresh"):
        first = train(tmp_path, AutoClip(50), resume=str(tmp_path / "checkpoint-3")).logs[0]
    assert first["clip/threshold"] == first["grad_norm"]


@in_cpu_job
def test_a_trainer_that_cannot_be_served_is_refused(tmp_path):
    trainer, _ = build(tmp_path)
    with pytest.raises(TypeError, match="Trainer"):
        attach(trainer.model, Norm(1))
    del Trainer._get_grad_norm
    with pytest.raises(RuntimeError, match="has no _get_grad_norm"):
        attach(trainer, Norm(1))
    trainer.accelerator.state.distributed_type = DistributedType.DEEPSPEED
    with pytest.raises(ValueError, match="DeepSpeed"):
        attach(trainer, Norm(1))


@in_cpu_job
def test_a_second_run_starts_the_rule_afresh(tmp_path):
    trainer, watcher = build(tmp_path, AutoClip(50), max_steps=3)
    trainer.train()
    trainer.train()
    is_alone_in_its_window = [log["clip/threshold"] == log["grad_norm"] for log in watcher.logs]
    assert is_alone_in_its_window[:2] == is_alone_in_its_window[3:5] == [True, False]
