"""Each integration passes `drop_outliers` on, under a scaler, and the Trainers log the count."""

import pytest
import torch
import torch.distributed as dist
from torch.amp import GradScaler

from distclip import Norm
from models import batch, mlp, weights
from ranks import in_cpu_job

pytestmark = [
    pytest.mark.slow,
    pytest.mark.preload(*(f"distclip.integrations.{name}" for name in ("accelerate", "transformers", "lightning"))),
]
STEPS, PARTS, BAD_PASS = 6, 4, 21


class Passes:
    """Rank 0 has one bad pass, in the last step. A run that does not drop gives it a weight of zero."""

    def __init__(self, drops):
        self.drops, self.count = drops, 0

    def loss(self, net):
        self.count += 1
        is_bad = (self.count, dist.get_rank()) == (BAD_PASS, 0)
        with torch.autocast("cpu", enabled=False):
            value = (net(batch(self.count, dist.get_rank())) - 9).square().mean()
        return value * (1 if not is_bad else 1000 if self.drops else 0)


def scaler():
    return GradScaler("cpu", init_scale=4, growth_factor=4, growth_interval=1)


def assert_only_the_bad_pass_is_gone(train):
    """`train` gives the weights, and each count of dropped passes that it saw."""
    (ours, counts), (theirs, none) = train(Passes(True)), train(Passes(False))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert counts == [0] * (STEPS - 1) + [dist.get_rank() == 0] and none == [None] * STEPS


@in_cpu_job
def test_with_accelerate():
    from accelerate import Accelerator

    from distclip.integrations.accelerate import AcceleratorClipper

    def train(passes):
        accelerator, model, counts = Accelerator(gradient_accumulation_steps=PARTS), mlp(), []
        accelerator.scaler = scaler()  # accelerate makes one only for GPUs.
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
        clipper = AcceleratorClipper(accelerator, model.parameters(), optimizer, Norm(1), drop_outliers=passes.drops)
        for _ in range(STEPS * PARTS):
            with accelerator.accumulate(model):
                accelerator.backward(passes.loss(model))
                if clipper.step() is not None:
                    counts.append(clipper.clipper.metrics().get("dropped"))
                optimizer.zero_grad()
        assert accelerator.num_processes == 2
        return weights(model), counts

    assert_only_the_bad_pass_is_gone(train)


@in_cpu_job
def test_with_transformers(tmp_path):
    from transformers import Trainer, TrainingArguments

    from distclip.integrations.transformers import attach

    def train(passes):
        class Planting(Trainer):
            def compute_loss(self, model, *args, **kwargs):
                return passes.loss(model)

        settings = {"max_steps": STEPS, "gradient_accumulation_steps": PARTS, "logging_steps": 1, "optim": "sgd"}
        settings |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "remove_unused_columns": False}
        args = TrainingArguments(tmp_path, use_cpu=True, ddp_backend="gloo", learning_rate=0.01, **settings)
        trainer = Planting(mlp(), args, train_dataset=[{"row": torch.zeros(1)}] * 512)
        trainer.accelerator.scaler = scaler()
        attach(trainer, Norm(1), drop_outliers=passes.drops)
        trainer.train()
        assert args.world_size == 2
        return weights(trainer.model), [row.get("clip/dropped") for row in trainer.state.log_history[:STEPS]]

    assert_only_the_bad_pass_is_gone(train)


@in_cpu_job
def test_with_lightning():
    import lightning
    from lightning.pytorch.loggers import Logger
    from lightning.pytorch.plugins import MixedPrecision

    from distclip.integrations.lightning import ClipCallback

    def train(passes):
        class Task(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = mlp()

            def training_step(self, _):
                return passes.loss(self.net)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.01)

        class Counts(Logger):
            name, version, counts = "counts", 0, []

            def log_hyperparams(self, params):
                """Not kept."""

            def log_metrics(self, metrics, step=None):
                self.counts.append(metrics.get("clip/dropped"))

        settings = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        settings |= {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "max_steps": STEPS, "log_every_n_steps": 1}
        trainer = lightning.Trainer(
            **settings,
            accumulate_grad_batches=PARTS,
            plugins=MixedPrecision("16-mixed", "cpu", scaler()),
            callbacks=ClipCallback(Norm(1), drop_outliers=passes.drops),
            logger=Counts(),
        )
        trainer.fit(task := Task(), torch.utils.data.DataLoader(range(64)))
        assert trainer.world_size == 2
        return weights(task), Counts.counts

    assert_only_the_bad_pass_is_gone(train)
