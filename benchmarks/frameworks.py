"""What each integration costs a training step that the host limits: python benchmarks/frameworks.py

The model is step_cost.py's. Each figure is the quickest whole step with the integration, over the quickest with the
framework's own clipping. The two sides take turns, with one short training run each.
"""

import argparse
import contextlib
import io
import itertools
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from importlib.metadata import version

import lightning
import torch
import transformers
from accelerate import Accelerator
from torch import Tensor
from torch.utils.data import DataLoader

from distclip.integrations.accelerate import AcceleratorClipper, clip_grad_norm_
from distclip.integrations.lightning import ClipCallback
from distclip.integrations.transformers import attach
from step_cost import idle_optimizer, tiny_tensors
from tables import hardware, markdown

LIMIT = 1.0
Samples = list[dict[str, Tensor]]


class TimedTask(lightning.LightningModule):
    """It reads the clock in each forward pass, so a step includes all that the framework does between two of them."""

    def __init__(self) -> None:
        super().__init__()
        self.net = tiny_tensors()
        self.starts: list[float] = []

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        self.starts.append(time.thread_time())
        return {"loss": self.net(features).sum()}

    def training_step(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return self(**batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return idle_optimizer(self)


Training = Callable[[TimedTask, Samples, bool], None]


def with_the_function(task: TimedTask, samples: Samples, uses_distclip: bool) -> None:
    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(task, idle_optimizer(task))
    for sample in samples:
        optimizer.zero_grad()
        accelerator.backward(model(**sample)["loss"])
        if uses_distclip:
            clip_grad_norm_(accelerator, model.parameters(), LIMIT)
        else:
            accelerator.clip_grad_norm_(model.parameters(), LIMIT)
        optimizer.step()


def with_the_accelerator_clipper(task: TimedTask, samples: Samples, uses_distclip: bool) -> None:
    if not uses_distclip:
        with_the_function(task, samples, uses_distclip=False)
        return
    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(task, idle_optimizer(task))
    clipper = AcceleratorClipper(accelerator, model, optimizer, LIMIT)
    for sample in samples:
        optimizer.zero_grad()
        accelerator.backward(model(**sample)["loss"])
        clipper.step()


def with_the_trainer(task: TimedTask, samples: Samples, uses_distclip: bool) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=1,
            max_grad_norm=LIMIT,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(task, arguments, train_dataset=samples, optimizers=(idle_optimizer(task), None))
        if uses_distclip:
            attach(trainer, LIMIT)
        trainer.train()


def with_lightning(task: TimedTask, samples: Samples, uses_distclip: bool) -> None:
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        callbacks=[ClipCallback(LIMIT)] if uses_distclip else [],
        gradient_clip_val=None if uses_distclip else LIMIT,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(task, DataLoader(samples))


INTEGRATIONS: dict[str, Training] = {
    "accelerate: `clip_grad_norm_`": with_the_function,
    "accelerate: `AcceleratorClipper`": with_the_accelerator_clipper,
    "transformers: `attach`": with_the_trainer,
    "Lightning: `ClipCallback`": with_lightning,
}


def quickest_step(train: Training, steps: int, uses_distclip: bool) -> float:
    task = TimedTask()
    samples = [{"features": torch.ones(8)}] * (steps + 1)  # The last one's forward pass ends the last timed step.
    train(task, samples, uses_distclip)
    return min(end - start for start, end in itertools.pairwise(task.starts))


def over_its_own(train: Training, rounds: int, steps: int) -> float:
    times = [[quickest_step(train, steps, uses_distclip) for uses_distclip in (True, False)] for _ in range(rounds)]
    our_best, its_best = map(min, zip(*times, strict=True))
    return our_best / its_best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20, help="training runs of each side")
    parser.add_argument("--steps", type=int, default=20, help="timed steps in each run")
    flags = parser.parse_args()
    if min(flags.rounds, flags.steps) < 1:
        parser.error("--rounds and --steps must be 1 or more")
    torch.set_num_threads(1)
    # The frameworks would repeat their advice for each run.
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    rows = [[name, f"{over_its_own(train, flags.rounds, flags.steps):.2f}"] for name, train in INTEGRATIONS.items()]
    releases = ", ".join(f"{name} {version(name)}" for name in ("torch", "accelerate", "transformers", "lightning"))
    print(f"{hardware()}; {releases}\n")
    print(markdown(["Integration", "A step's time over that with the framework's clipping"], rows), end="")


if __name__ == "__main__":
    main()
