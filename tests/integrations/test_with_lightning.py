"""Lightning on 2 ranks."""

import math

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.amp import GradScaler
from torch.distributed.fsdp import FSDPModule
from torch.utils.data import DataLoader

from distclip import AGC, AutoClip, Norm, Topology
from distclip.integrations.lightning import ClipCallback
from models import batch, fsdp2, loss, mlp, overflow, weights
from ranks import in_cpu_job
from rule_oracles import autoclip_oracle

pytestmark = [pytest.mark.slow, pytest.mark.preload("distclip.integrations.lightning")]
LIMIT = 0.3
LENIENT = "ddp_find_unused_parameters_true"


class Task(lightning.LightningModule):
    def __init__(self, fused=False, overflows=(), idle=()):
        super().__init__()
        self.net, self.fused, self.overflows, self.idle, self.step = mlp(), fused, overflows, idle, None

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            fsdp2(self.net, self.device_mesh["data_parallel"])

    def training_step(self, step):
        self.step = step
        with torch.autocast("cpu", enabled=False):  # Scaled runs are compared with float32 ones.
            return None if step in self.idle else loss(self.net, batch(step, self.global_rank))

    def on_after_backward(self):
        if self.step in self.overflows and (self.global_rank == 1 or not isinstance(self.net, FSDPModule)):
            overflow(self.net)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9, fused=self.fused)


class TwoOptimizers(Task):
    def __init__(self, own_clipping):
        super().__init__()
        self.automatic_optimization, self.own_clipping = False, own_clipping

    def training_step(self, step):
        for optimizer in self.optimizers():  # As in a GAN: the other half is frozen, and keeps its old gradients.
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(super().training_step(step) + self.loose.sum())
            if self.own_clipping:
                self.clip_gradients(optimizer, LIMIT, "norm")
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        self.loose = torch.ones(3, requires_grad=True)  # in an optimizer, but not in the module
        shares = [*self.net[:2].parameters(), self.loose], self.net[2:].parameters()
        return [torch.optim.SGD(share, 0.05) for share in shares]


class Memory(Logger):
    name, version = "memory", 0

    def __init__(self):
        self.rows = []

    def log_hyperparams(self, params):
        """Not kept."""

    def log_metrics(self, metrics, step=None):
        self.rows.append(metrics)


def train(task, rule=None, steps=range(6), resume=None, options=(), **settings):
    quiet = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(
        **quiet | {"strategy": "ddp", "max_epochs": 1} | settings,
        accelerator="cpu",
        devices=2,
        logger=Memory(),
        log_every_n_steps=1,
        use_distributed_sampler=False,
        callbacks=[] if rule is None else [ClipCallback(rule, **dict(options))],
    )
    trainer.fit(task, DataLoader(list(steps), batch_size=None), ckpt_path=resume)
    assert dist.get_world_size() == 2
    assert isinstance(task.net, FSDPModule) == isinstance(trainer.strategy, ModelParallelStrategy)
    assert isinstance(task.net, FSDPModule) or type(trainer.strategy).__name__ == "DDPStrategy"
    return weights(task.net), trainer


def sharded():
    return ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)


def scaled():
    return MixedPrecision("16-mixed", "cpu", GradScaler("cpu", init_scale=1024))


@in_cpu_job
def test_the_result_matches_the_frameworks_own_clipping():
    for accumulation in (1, 2):
        expected, _ = train(Task(), gradient_clip_val=LIMIT, accumulate_grad_batches=accumulation)
        for strategy in ("ddp", sharded()):
            found, trainer = train(Task(), Norm(LIMIT), strategy=strategy, accumulate_grad_batches=accumulation)
            torch.testing.assert_close(found, expected)
            assert len(trainer.logger.rows) == 6 // accumulation
            assert all(row["clip/clipped"] and row["grad_norm"] > 1 for row in trainer.logger.rows)


@in_cpu_job
def test_the_logged_norm_is_unscaled():
    twin = mlp()
    loss(twin, torch.cat([batch(0, 0), batch(0, 1)])).backward()
    first = train(Task(), Norm(LIMIT), range(1), plugins=scaled())[1].logger.rows[0]
    assert first["grad_norm"] == pytest.approx(nn.utils.clip_grad_norm_(twin.parameters(), 1).item(), rel=1e-5)


@in_cpu_job
def test_each_optimizer_is_clipped_by_itself():
    found, trainer = train(TwoOptimizers(own_clipping=False), Norm(LIMIT), strategy=LENIENT)
    torch.testing.assert_close(found, train(TwoOptimizers(own_clipping=True), strategy=LENIENT)[0])
    assert trainer.callback_metrics["grad_norm"] != trainer.callback_metrics["grad_norm_1"]
    task = TwoOptimizers(own_clipping=False)
    found, _ = train(task, AGC(1e-9, exclude=task.net[4]), strategy=LENIENT)
    moved = [not torch.allclose(*pair) for pair in zip(found, weights(mlp()), strict=True)]
    assert moved == [False] * 6 + [True] * 2


@in_cpu_job
def test_an_overflow_skips_the_step():
    expected, _ = train(Task(), steps=[1, 2, 4, 5], gradient_clip_val=LIMIT)
    torch.testing.assert_close(train(Task(overflows=(0, 3)), Norm(LIMIT), strategy=sharded())[0], expected)
    for fused in (False, True):
        torch.testing.assert_close(train(Task(fused, (0, 3)), Norm(LIMIT))[0], expected)
        found, trainer = train(Task(fused, (0, 3)), Norm(LIMIT), plugins=scaled())
        torch.testing.assert_close(found, expected)
        assert trainer.precision_plugin.scaler.get_scale() == 256


@in_cpu_job
def test_a_batch_without_a_loss_leaves_the_scaler_alone():
    results = []
    for task, steps in [(Task(idle=(1,)), range(3)), (Task(), [0, 2])]:
        # DDP itself cannot take such a batch.
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True, plugins=scaled(), devices=1)
        trainer.callbacks.append(ClipCallback(Norm(LIMIT)))
        trainer.fit(task, DataLoader(list(steps), batch_size=None))
        results.append(weights(task.net))
    torch.testing.assert_close(*results)


@in_cpu_job
def test_state_is_resumed(tmp_path):
    _, unbroken = train(Task(), AutoClip(50), max_epochs=2)
    train(Task(), AutoClip(50))[1].save_checkpoint(tmp_path / "first.ckpt")
    _, resumed = train(Task(), AutoClip(50), max_epochs=2, resume=tmp_path / "first.ckpt")
    thresholds = [[row["clip/threshold"] for row in trainer.logger.rows] for trainer in (resumed, unbroken)]
    assert thresholds[0] == thresholds[1][6:] and all(map(math.isfinite, thresholds[0]))
    with pytest.raises(ValueError, match="saved with AutoClip"):
        train(Task(), Norm(1), resume=tmp_path / "first.ckpt")


@in_cpu_job
def test_conflicts_say_what_to_change():
    class ClipsItself(Task):
        def configure_gradient_clipping(self, optimizer, **_):
            self.clip_gradients(optimizer, 1.0)

    with pytest.raises(ValueError, match="remove gradient_clip_val"):
        train(Task(), Norm(1), gradient_clip_val=1.0)
    with pytest.raises(ValueError, match="remove that method"):
        train(ClipsItself(), Norm(1))


def logged(trainer, name):
    return [row[name] for row in trainer.logger.rows]


@in_cpu_job
def test_every_optimizers_state_is_resumed(tmp_path):
    def two(**settings):
        return train(TwoOptimizers(own_clipping=False), AutoClip(50), range(4), strategy=LENIENT, **settings)[1]

    two().save_checkpoint(tmp_path / "first.ckpt")
    unbroken, resumed = two(max_epochs=2), two(max_epochs=2, resume=tmp_path / "first.ckpt")
    for suffix in ("", "_1"):
        expected = list(autoclip_oracle(logged(unbroken, "grad_norm" + suffix), 50, 100))[4:]
        assert logged(resumed, "clip/threshold" + suffix) == pytest.approx(expected, rel=1e-5)


@in_cpu_job
def test_topology_is_passed_on_for_every_optimizer_and_after_resuming(tmp_path):
    def two(**settings):
        return train(TwoOptimizers(own_clipping=False), Norm(None), range(1), strategy=LENIENT, **settings)[1]

    options = {"topology": Topology(pipeline=dist.group.WORLD)}  # Each replica now counts as a stage.
    plain, fresh = two(max_epochs=2), two(options=options)
    fresh.save_checkpoint(tmp_path / "first.ckpt")
    resumed = two(options=options, max_epochs=2, resume=tmp_path / "first.ckpt")
    for name in ("grad_norm", "grad_norm_1"):
        expected = [2**0.5 * norm for norm in logged(plain, name)]
        assert logged(fresh, name) + logged(resumed, name) == pytest.approx(expected, rel=1e-5)


@in_cpu_job
def test_on_nonfinite_is_passed_on():
    task = Task(overflows=(1,))
    with pytest.raises(RuntimeError, match="non-finite"):
        train(task, Norm(LIMIT), options={"on_nonfinite": "raise"})
    assert task.step == 1


@in_cpu_job
def test_gradients_are_back_after_a_skipped_step():
    seen = []

    class Looks(Task):
        def on_train_batch_end(self, *_):
            seen.append([bool(param.grad.isfinite().all()) for param in self.parameters()])

    train(Looks(overflows=(0,)), Norm(LIMIT), range(2))
    assert seen == [[False] + [True] * 7, [True] * 8]


@in_cpu_job
def test_another_run_starts_the_rule_afresh_and_a_longer_one_goes_on():
    callback, counts = ClipCallback(AutoClip()), []
    settings = dict(accelerator="cpu", devices=1, max_epochs=1, barebones=True)
    first, second = (lightning.Trainer(**settings) for _ in range(2))
    for trainer, epochs in [(first, 1), (first, 2), (second, 1)]:
        trainer.callbacks, trainer.fit_loop.max_epochs = [callback], epochs
        trainer.fit(Task(), DataLoader([0, 1], batch_size=None))
        counts.append(callback.state_dict()["clippers"][0]["history"].count_nonzero())
    assert counts == [2, 4, 2]
