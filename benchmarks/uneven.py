"""What `drop_outliers` drops in a real fine-tuning run on uneven examples: python benchmarks/uneven.py

The Trainer gets one example from Python's language reference in each pass, of a few tokens up to 256. All are clean,
but the loss of every hundredth pass is multiplied by 100.
"""

import argparse
import logging
import random
import statistics
import tempfile
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from distclip.integrations.transformers import attach

PLANTED_EVERY = 100
LONGEST = 256


class PlantingTrainer(Trainer):
    passes = 0

    def compute_loss(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        self.passes += 1
        return super().compute_loss(*args, **kwargs) * (1 if self.passes % PLANTED_EVERY else 100)


class DroppedPasses(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.numbers: set[int] = set()

    def emit(self, record: logging.LogRecord) -> None:
        _rank, number, _norm, _limit = record.args
        self.numbers.add(number)


def examples(model: str, count: int) -> list[list[int]]:
    """Runs of one to four paragraphs."""
    paragraphs = [part for name in sorted(topics) for part in topics[name].split("\n\n") if part.strip()]
    chance = random.Random(0)
    starts = chance.sample(range(len(paragraphs)), count)
    texts = ["\n\n".join(paragraphs[start : start + chance.choice([1, 1, 1, 4])]) + "\n\n." for start in starts]
    return AutoTokenizer.from_pretrained(model)(texts, truncation=True, max_length=LONGEST)["input_ids"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--steps", type=int, default=102, help="of 8 passes each")
    args = parser.parse_args()
    tokens = examples(args.model, 8 * args.steps)
    logging.getLogger("distclip").addHandler(dropped := DroppedPasses())
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=8,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to=[],
        )
        dataset = [{"input_ids": ids, "labels": ids} for ids in tokens]
        trainer = PlantingTrainer(AutoModelForCausalLM.from_pretrained(args.model), settings, train_dataset=dataset)
        clipper = attach(trainer, 1.0, drop_outliers=True)
        trainer.train()
    clipper.metrics()  # It waits for the log of the last drops.
    planted = set(range(PLANTED_EVERY, trainer.passes + 1, PLANTED_EVERY))
    lengths = sorted(map(len, tokens))
    print(f"Tokens in an example: {lengths[0]} to {lengths[-1]}, median {statistics.median(lengths):.0f}")
    print(f"Clean passes dropped: {len(dropped.numbers - planted)} of {trainer.passes - len(planted)}")
    print(f"Planted passes dropped: {len(dropped.numbers & planted)} of {len(planted)}")


if __name__ == "__main__":
    main()
