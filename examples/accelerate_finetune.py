"""Fine-tune a language model with accelerate.

GPUs: accelerate launch --config_file launch/accelerate/fsdp2.yaml examples/accelerate_finetune.py
CPU:  launch/accelerate_cpu.sh examples/accelerate_finetune.py
"""

import itertools
import time

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

import distclip
from distclip.integrations.accelerate import AcceleratorClipper
from pretrained import load

set_seed(0)
accelerator = Accelerator(gradient_accumulation_steps=2)
args, model, windows = load(__doc__)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
model, optimizer, loader = accelerator.prepare(
    model.train(), optimizer, DataLoader(windows, batch_size=2, shuffle=True)
)
clipper = AcceleratorClipper(accelerator, model, optimizer, distclip.AutoClip(percentile=10))

step = 0
for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
    with accelerator.accumulate(model):
        loss = model(**batch).loss
        accelerator.backward(loss)
        report = clipper.step()  # in place of accelerator.clip_grad_norm_(...) and optimizer.step()
        optimizer.zero_grad()
    if report is not None:
        step += 1
        accelerator.print(f"step {step} on {accelerator.num_processes} ranks: loss {loss:.3f}, {report.as_dict()}")
        if step >= args.steps:
            break

accelerator.save_state(args.output)  # The rule's history goes with it.
accelerator.end_training()
time.sleep(0.2)  # Gloo's threads can abort a process that exits straight after a collective.
