"""Where torch is silently wrong and distclip is right: torchrun --nproc-per-node 4 examples/wrong_norm.py"""

import torch
from torch.distributed.fsdp import FullyShardedDataParallel

import distclip
from job import joined

with joined() as device:
    model = FullyShardedDataParallel(torch.nn.Linear(4, 4, bias=False), device_id=device)
    model(torch.ones(4, device=device)).sum().backward()  # 16 gradients of 1, so the norm is 4
    wrong = torch.nn.utils.clip_grad_norm_(model.parameters(), 3.0)
    right = distclip.clip_grad_norm_(model, 3.0)
    if torch.distributed.get_rank() == 0:
        print(f"torch sees {wrong:.1f} and clips nothing; distclip sees {right:.1f}")
