"""Expert parallelism with a common mistake: the experts' gradients are summed over the ranks, and not averaged.

distclip run --record one examples/wrong_experts.py
torchrun --nproc-per-node 2 -m distclip run --record two examples/wrong_experts.py
distclip compare one two

With --cured, the two runs are the same.
"""

import sys

import torch
import torch.distributed as dist
from torch import Tensor, nn

import distclip
from job import joined

WIDTH, EXPERTS, TOKENS = 16, 4, 64


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: object, part: Tensor) -> Tensor:
        total = part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: object, grad: Tensor) -> Tensor:
        return SumOverRanks.forward(context, grad)


class Mixture(nn.Module):
    """Each rank keeps some of the experts, and runs them on all ranks' tokens."""

    def __init__(self, rank: int, ranks: int) -> None:
        super().__init__()
        self.rank, self.ranks = rank, ranks
        self.norm, self.router = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, EXPERTS)
        experts = [nn.Linear(WIDTH, WIDTH) for _ in range(EXPERTS)]  # All are made, so that they start alike.
        self.experts = nn.ModuleDict({str(number): experts[number] for number in range(rank, EXPERTS, ranks)})

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x)
        gates = self.gathered(self.router(tokens).softmax(-1))
        tokens = self.gathered(tokens)
        mixed = sum(gates[:, int(number), None] * expert(tokens).tanh() for number, expert in self.experts.items())
        return x + self.summed(mixed).chunk(self.ranks)[self.rank]

    def gathered(self, own: Tensor) -> Tensor:
        parts = [own if rank == self.rank else torch.zeros_like(own) for rank in range(self.ranks)]
        return self.summed(torch.cat(parts))

    def summed(self, part: Tensor) -> Tensor:
        return SumOverRanks.apply(part) if self.ranks > 1 else part


def train(rank: int, ranks: int, device: torch.device, is_cured: bool) -> None:
    torch.manual_seed(0)
    layers = nn.Sequential(*(Mixture(rank, ranks) for _ in range(3)))
    model = nn.ModuleDict({"layers": layers, "head": nn.Linear(WIDTH, 1)}).to(device)
    experts = [param for name, param in model.named_parameters() if ".experts." in name]
    shared = [param for name, param in model.named_parameters() if ".experts." not in name]
    topology = distclip.Topology(splits=[distclip.Split(experts, dist.group.WORLD)]) if ranks > 1 else None
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(10):
        batch = torch.randn(TOKENS, WIDTH, generator=torch.Generator().manual_seed(step))  # The same on every layout.
        inputs = batch.chunk(ranks)[rank].to(device)
        optimizer.zero_grad()
        nn.functional.mse_loss(model.head(model.layers(inputs)), inputs[:, :1].sin()).backward()
        if ranks > 1:
            for param in shared:
                dist.all_reduce(param.grad.div_(ranks))
        if is_cured:
            for param in experts:  # An expert has no copy to average with, but every rank's loss has reached it.
                param.grad.div_(ranks)
        distclip.clip_grad_norm_(model, 1.0, topology=topology)
        optimizer.step()


if __name__ == "__main__":
    is_cured = "--cured" in sys.argv
    if dist.is_torchelastic_launched():
        with joined() as device:
            train(dist.get_rank(), dist.get_world_size(), device, is_cured)
    else:
        train(0, 1, torch.device("cpu"), is_cured)
