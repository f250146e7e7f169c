"""Train a small language model with Lightning: python examples/lightning_train.py --devices 2"""

import argparse

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import Tensor
from torch.utils.data import DataLoader

import distclip
from corpus import encode, read_text
from distclip.integrations.lightning import ClipCallback
from language_model import CONTEXT, LanguageModel


class Task(lightning.LightningModule):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.model = LanguageModel(vocabulary)

    def training_step(self, windows: Tensor) -> Tensor:
        loss = self.model(windows)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--devices", type=int, default=1)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--output", default="outputs", help="the folder for logs and checkpoints")
args = parser.parse_args()

lightning.seed_everything(0)
tokens, vocabulary = encode(read_text())
trainer = lightning.Trainer(
    devices=args.devices,
    max_steps=args.steps,
    log_every_n_steps=5,
    logger=CSVLogger(args.output),
    callbacks=[ClipCallback(distclip.AutoClip(percentile=10))],
)
trainer.fit(Task(vocabulary), DataLoader(tokens.unfold(0, CONTEXT + 1, CONTEXT), batch_size=16, shuffle=True))
