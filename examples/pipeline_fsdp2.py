"""Two pipeline stages, each sharded with FSDP2: torchrun --nproc-per-node 4 examples/pipeline_fsdp2.py"""

import copy

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import distclip
from job import joined
from one_process import LEARNING_RATE, MAX_NORM, STEPS, compare

with joined() as device:
    mesh = init_device_mesh(device.type, (2, dist.get_world_size() // 2), mesh_dim_names=("pp", "dp"))
    index = mesh["pp"].get_local_rank()

    def batch(step: int, replica: int) -> tuple[Tensor, Tensor]:
        inputs = torch.randn(8, 16, generator=torch.Generator().manual_seed(1000 * step + replica)).to(device)
        return inputs, 3 * inputs[:, :4]

    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(16, 33), nn.Tanh(), nn.Linear(33, 16), nn.Tanh(), nn.Linear(16, 4)).to(device)
    part = copy.deepcopy(whole[2:] if index else whole[:2])
    fully_shard(part, mesh=mesh["dp"])
    stage = PipelineStage(part, index, 2, device, group=mesh["pp"].get_group())
    schedule = Schedule1F1B(stage, n_microbatches=2, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(part.parameters(), LEARNING_RATE)

    # Tensors do not show that other ranks hold other layers, so the topology says it.
    topology = distclip.Topology(pipeline=mesh["pp"])
    for step in range(STEPS):
        inputs, targets = batch(step, mesh["dp"].get_local_rank())
        optimizer.zero_grad()
        if index == 0:
            schedule.step(inputs)
        else:
            schedule.step(target=targets)
        if step == 0:  # A clipping call cannot notice a forgotten topology. An audit does.
            audit = distclip.audit(part, topology=topology)
            if not audit.ok:
                raise SystemExit(str(audit))
        distclip.clip_grad_norm_(part, MAX_NORM, topology=topology)
        optimizer.step()

    compare(part, whole, batch, mesh["dp"].size())
