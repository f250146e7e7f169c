"""Fine-tune a language model with the transformers Trainer: torchrun --nproc-per-node 2 examples/trainer_finetune.py"""

import os
import time

import torch
from transformers import Trainer, TrainingArguments

import distclip
from distclip.integrations.transformers import attach
from pretrained import load

args, model, windows = load(__doc__)
on_cpu = not torch.cuda.is_available()
settings = TrainingArguments(
    args.output,
    max_steps=args.steps,
    per_device_train_batch_size=4,
    logging_steps=5,
    use_cpu=on_cpu,
    ddp_backend="gloo" if on_cpu and "RANK" in os.environ else None,
    ddp_find_unused_parameters=False,
)
trainer = Trainer(model, settings, train_dataset=windows)
attach(trainer, distclip.ZClip(warmup_steps=10, max_norm=None))
trainer.train()
trainer.accelerator.end_training()
time.sleep(0.2)  # Gloo's threads can abort a process that exits straight after a collective.
