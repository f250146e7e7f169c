"""Models with real parameter shapes and no real computation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Shard

Shapes = Sequence[tuple[int, ...]]


def gpt2(width: int = 768, depth: int = 12, vocabulary: int = 50257, context: int = 1024) -> list[Shapes]:
    """The shapes of each block, the embeddings and last norm first. The defaults are GPT-2 small's."""
    w = width
    block = [(w,), (w,), (3 * w, w), (3 * w,), (w, w), (w,), (w,), (w,), (4 * w, w), (4 * w,), (w, 4 * w), (w,)]
    return [[(vocabulary, w), (context, w), (w,), (w,)], *[block] * depth]


def _llama_matrices(width: int, hidden: int) -> Shapes:
    keys = min(width // 4, 1024)
    attention = [(rows, width) for rows in (width, keys, keys, width)]
    return [*attention, (hidden, width), (hidden, width), (width, hidden)]


def llama(width: int, hidden: int, depth: int) -> list[Shapes]:
    """Llama 3, with a head that is not tied."""
    table, norm = (128256, width), (width,)
    return [[table, norm, table]] + depth * [[*_llama_matrices(width, hidden), norm, norm]]


def lora(rank: int = 16) -> list[Shapes]:
    """Adapters on every matrix in Llama 8B's blocks."""
    pairs = [[(rank, columns), (rows, rank)] for rows, columns in _llama_matrices(4096, 14336)]
    return 32 * [[shape for pair in pairs for shape in pair]]


def mixture(width: int = 2048, hidden: int = 768, experts: int = 128, depth: int = 12) -> list[Shapes]:
    """A mixture of experts, each of whose matrices is a parameter."""
    attention, expert = [(2 * width, width), (width, 2 * width)], [(hidden, width), (hidden, width), (width, hidden)]
    return [2 * [(151936, width)]] + depth * [attention + experts * expert]


class Job(NamedTuple):
    blocks: list[Shapes]
    dtype: torch.dtype = torch.float32
    ranks: int = 1  # One rank has plain tensors. More have FSDP2's.


MODELS = {"GPT-2": gpt2(), "many": gpt2(16, 83, 256, 64)}
JOBS = {
    "gpt2": Job(gpt2()),
    "llama1b-bf16": Job(llama(2048, 8192, 16), torch.bfloat16),
    "lora": Job(lora()),
    "llama8b/8": Job(llama(4096, 14336, 32), ranks=8),
    "llama8b-bf16/8": Job(llama(4096, 14336, 32), torch.bfloat16, ranks=8),
    "llama70b/512": Job(llama(8192, 28672, 80), ranks=512),
    "moe/64": Job(mixture(), ranks=64),
}


class Weights(nn.Module):
    def __init__(self, shapes: Shapes, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        for index, shape in enumerate(shapes):
            self.register_parameter(f"p{index}", nn.Parameter(torch.randn(shape, dtype=dtype, device=device)))

    def forward(self, total: Tensor) -> Tensor:
        """A loss whose gradients equal the weights."""
        return total + sum(param.square().sum() for param in self.parameters()) / 2


def build(blocks: list[Shapes], layout: str, dtype: torch.dtype, device: torch.device) -> nn.Module:
    """A model under the wrapper that `layout` names, after one real backward pass."""
    torch.manual_seed(0)
    model: nn.Module = nn.Sequential(*(Weights(shapes, dtype, device) for shapes in blocks))
    if layout == "FSDP2":
        mesh = torch.distributed.init_device_mesh(device.type, (torch.distributed.get_world_size(),))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    elif layout == "FSDP1":
        model = FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy([Weights]), device_id=device)
    model(torch.zeros((), device=device)).backward()
    return model


def share(job: Job, device: torch.device, shrink: int = 1) -> nn.Module:
    """Rank 0's parameters, with every side divided by `shrink`, and gradients that equal them.

    No backward pass runs, since it would need whole blocks in memory. Sharded gradients are laid out as FSDP2 leaves
    them: a block's lie in one buffer, and each has its parameter's spec.
    """
    torch.manual_seed(0)
    mesh = torch.distributed.init_device_mesh(device.type, (job.ranks,)) if job.ranks > 1 else None
    params = []
    for block in job.blocks:
        wholes = [torch.empty([max(2, side // shrink) for side in shape], device="meta") for shape in block]
        shapes = [(math.ceil(len(whole) / job.ranks), *whole.shape[1:]) for whole in wholes]
        lengths = list(map(math.prod, shapes))
        runs = torch.randn(sum(lengths), dtype=job.dtype, device=device).split(lengths)
        for whole, grad in zip(wholes, map(Tensor.view, runs, shapes), strict=True):
            if mesh is None:
                param = nn.Parameter(grad.clone())
                param.grad = grad.clone()
            else:
                value = DTensor.from_local(grad.clone(), mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())
                param = nn.Parameter(value)
                param.grad = DTensor(grad, param._spec, requires_grad=False)
            params.append(param)
    return nn.ParameterList(params)


def local(tensor: Tensor) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
