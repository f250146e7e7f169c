"""A plain FSDP1 training loop with a common mistake, and no distclip in it.

torchrun --nproc-per-node 2 -m distclip run examples/wrong_clipping.py
distclip report distclip-record
"""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

from corpus import encode, read_text, sample
from job import joined
from language_model import CONTEXT, LanguageModel

with joined() as device:
    tokens, vocabulary = encode(read_text(None))
    torch.manual_seed(0)
    model = FullyShardedDataParallel(LanguageModel(vocabulary, width=32), device_id=device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    generator = torch.Generator().manual_seed(dist.get_rank())
    for step in range(100):
        windows = sample(tokens, 8, CONTEXT + 1, generator)
        if (step, dist.get_rank()) == (70, 1):  # A corrupt document: the rarest character, over and over.
            windows.fill_(tokens.bincount().argmin())
        optimizer.zero_grad()
        model(windows.to(device)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)  # Under FSDP1, this sees only one rank's shard.
        optimizer.step()
