"""An agent in DreamerV3's manner under FSDP2: torchrun --nproc-per-node 2 examples/dreamer.py

The world model, the actor and the critic each have an optimizer and AGC, and share one loss scaler. In one step the
critic's loss overflows on one rank. All ranks then skip the critic, and step the other two.
"""

import copy
import math

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import distclip
from agent import agent, losses
from job import joined

STEPS, OVERFLOW_STEP, CLIP = 20, 5, 0.3


def loss(parts: nn.ModuleDict, step: int, rank: int, device: torch.device) -> Tensor:
    own = losses(parts, seed=1000 * step + rank, device=device)
    if (step, rank) == (OVERFLOW_STEP, 0):
        own["critic"] = own["critic"] * math.inf
    return sum(own.values())


def optimizers_of(parts: nn.ModuleDict) -> dict[str, torch.optim.Optimizer]:
    # Adam would hide a wrongly scaled gradient from the comparison.
    return {name: torch.optim.SGD(part.parameters(), lr=0.03, momentum=0.9) for name, part in parts.items()}


def train(parts: nn.ModuleDict, device: torch.device) -> float:
    """Returns the last loss scale."""
    optimizers, scaler = optimizers_of(parts), torch.amp.GradScaler(device.type)
    clippers = {name: distclip.Clipper(part, distclip.AGC(CLIP)) for name, part in parts.items()}
    clipped = dict.fromkeys(parts, 0)
    for step in range(STEPS):
        parts.zero_grad()
        scaler.scale(loss(parts, step, dist.get_rank(), device)).backward()
        for name, optimizer in optimizers.items():
            report = clippers[name].clip(optimizer, scaler)
            scaler.step(optimizer)  # This does nothing if the report says `skipped`.
            clipped[name] += int(report.clipped)
        scaler.update()
    if dist.get_rank() == 0:
        for name, clipper in clippers.items():
            print(f"{name}: clipped {clipped[name]}, skipped {int(clipper.skipped_steps)}")
    return scaler.get_scale()


def train_in_one_process(parts: nn.ModuleDict, device: torch.device) -> float:
    """The same on all ranks' batches, with torch alone."""
    optimizers, scaler, ranks = optimizers_of(parts), torch.amp.GradScaler(device.type), dist.get_world_size()
    for step in range(STEPS):
        parts.zero_grad()
        scaler.scale(sum(loss(parts, step, rank, device) for rank in range(ranks)) / ranks).backward()
        for name, optimizer in optimizers.items():
            scaler.unscale_(optimizer)
            for param in parts[name].parameters():
                nn.utils.clip_grad_norm_(param, CLIP * max(float(param.detach().norm()), 1e-3))
            scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale()


with joined() as device:
    torch.manual_seed(0)
    twin = agent().to(device)
    sharded, mesh = copy.deepcopy(twin), init_device_mesh(device.type, (dist.get_world_size(),))
    for part in sharded.values():
        fully_shard(part, mesh=mesh)

    scale = train(sharded, device)
    assert scale == train_in_one_process(twin, device)
    for name, param in sharded.named_parameters():
        torch.testing.assert_close(param.full_tensor(), twin.get_parameter(name))
    if dist.get_rank() == 0:
        print(f"{STEPS} steps on {mesh.size()} ranks end with the weights of one process, and its scale of {scale:g}.")
