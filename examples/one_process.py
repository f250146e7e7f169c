"""The check that the parallel examples end with: the same training in one process gives the same weights."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

STEPS, MAX_NORM, LEARNING_RATE = 20, 0.1, 0.1


def compare(
    trained: nn.Module, twin: nn.Module, batch: Callable[[int, int], tuple[Tensor, Tensor]], replicas: int
) -> None:
    """Train `twin` on all data-parallel replicas' batches with torch's clipping, and compare it with `trained`."""
    optimizer = torch.optim.SGD(twin.parameters(), LEARNING_RATE)
    for step in range(STEPS):
        inputs, targets = map(torch.cat, zip(*(batch(step, replica) for replica in range(replicas)), strict=True))
        optimizer.zero_grad()
        nn.functional.mse_loss(twin(inputs), targets).backward()
        assert nn.utils.clip_grad_norm_(twin.parameters(), MAX_NORM) > MAX_NORM, "The limit must clip every step."
        optimizer.step()
    for name, param in trained.named_parameters():
        whole = param.full_tensor() if isinstance(param, DTensor) else param
        torch.testing.assert_close(whole, twin.get_parameter(name))
    dist.barrier()
    if dist.get_rank() == 0:
        print(f"{STEPS} clipped steps on {dist.get_world_size()} ranks end with the weights of one process.")
