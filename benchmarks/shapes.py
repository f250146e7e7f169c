"""Models with real parameter shapes and no real computation."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor

Shapes = Sequence[tuple[int, ...]]


def gpt2(width: int = 768, depth: int = 12, vocabulary: int = 50257, context: int = 1024) -> list[Shapes]:
    """The shapes of each block, the embeddings and last norm first. The defaults are GPT-2 small's."""
    w = width
    block = [(w,), (w,), (3 * w, w), (3 * w,), (w, w), (w,), (w,), (w,), (4 * w, w), (4 * w,), (w, 4 * w), (w,)]
    return [[(vocabulary, w), (context, w), (w,), (w,)], *[block] * depth]


MODELS = {"GPT-2": gpt2(), "many": gpt2(16, 83, 256, 64)}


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


def local(tensor: Tensor) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
