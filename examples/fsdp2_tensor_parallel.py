"""FSDP2 over tensor and sequence parallelism: torchrun --nproc-per-node 4 examples/fsdp2_tensor_parallel.py"""

import copy

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import distclip
from job import joined
from one_process import LEARNING_RATE, MAX_NORM, STEPS, compare

with joined() as device:
    mesh = init_device_mesh(device.type, (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))

    def batch(step: int, replica: int) -> tuple[Tensor, Tensor]:
        inputs = torch.randn(4, 6, 16, generator=torch.Generator().manual_seed(1000 * step + replica)).to(device)
        return inputs, 3 * inputs[..., :3].flatten(0, 1)

    torch.manual_seed(0)
    layers = nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)
    # On a 3-D input the last layer would return a view, which FSDP2 warns of.
    twin = nn.Sequential(*layers, nn.Flatten(0, 1), nn.Linear(16, 3)).to(device)
    plan = {  # The last layer is left out, so it lands on a smaller mesh than the rest.
        "0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "1": SequenceParallel(),
        "2": ColwiseParallel(input_layouts=Shard(1)),
        "4": RowwiseParallel(),
    }
    model = parallelize_module(copy.deepcopy(twin), mesh["tp"], plan)
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, foreach=False)

    for step in range(STEPS):
        inputs, targets = batch(step, mesh["dp"].get_local_rank())
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        distclip.clip_grad_norm_(model, MAX_NORM)  # The placements tell all, so there is no topology.
        optimizer.step()

    compare(model, twin, batch, mesh["dp"].size())
