"""A small model under each real wrapper."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, ShardingStrategy, fully_shard
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP1
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import ranks
from oracle import local, whole

mesh = functools.cache(ranks.mesh)


def mlp():
    """Odd sizes: shards are uneven, FSDP1's end inside rows, and the last layer has fewer rows than there are ranks."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 7), nn.LayerNorm(7), nn.Linear(7, 1))


def batch(step, rank):
    return torch.randn(4, 5, generator=torch.Generator().manual_seed(100 * step + rank))


def everyones_batch(step):
    return torch.cat([batch(step, rank) for rank in range(dist.get_world_size())])


def loss(model, inputs):
    inputs = inputs.to(ranks.device()) if dist.is_initialized() else inputs
    return (model(inputs).float() - inputs.sum(-1, keepdim=True)).square().mean()


def backpropagated():
    model = mlp()
    loss(model, batch(0, 0)).backward()
    return model


class Regression(nn.Module):
    """Returns its loss in the form that trainers take."""

    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, inputs):
        return {"loss": loss(self.net, inputs)}


class TiedNet(nn.Sequential):
    """Its two middle layers share a weight. Setting `reentrant` checkpoints them."""

    reentrant = None

    def __init__(self):
        torch.manual_seed(0)
        middle = nn.Sequential(nn.Linear(9, 9), nn.Tanh(), nn.Linear(9, 9))
        middle[2].weight = middle[0].weight
        super().__init__(nn.Linear(5, 9), nn.Tanh(), middle, nn.Linear(9, 1))

    def forward(self, inputs):
        hidden = self[1](self[0](inputs))
        if self.reentrant is None:
            return self[3](self[2](hidden))
        return self[3](checkpoint(self[2], hidden, use_reentrant=self.reentrant))


def fsdp1(model, strategy="FULL_SHARD", nested=True, **options):
    if "HYBRID" in strategy:
        options["process_group"] = tuple(mesh(replica=2, shard=2).get_group(name) for name in ("shard", "replica"))
    policy = ModuleWrapPolicy([nn.Linear]) if nested else None
    strategy = ShardingStrategy[strategy]
    return FSDP1(model, sharding_strategy=strategy, auto_wrap_policy=policy, device_id=ranks.device(), **options)


def fsdp2(model, on=None, **options):
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=on or mesh(dp=dist.get_world_size()), **options)
    return model


WRAPPERS = {
    "ddp": (DistributedDataParallel, DistributedDataParallel),
    "fsdp1": (fsdp1, FSDP1),
    "fsdp1_orig_params": (functools.partial(fsdp1, use_orig_params=True), FSDP1),
    "fsdp2": (fsdp2, FSDPModule),
    "hsdp": (lambda model: fsdp2(model, mesh(replica=2, shard=dist.get_world_size() // 2)), FSDPModule),
}


def wrapped(name):
    wrap, kind = WRAPPERS[name]
    model = wrap(mlp().to(ranks.device()))
    assert isinstance(model, kind)
    return model


def overflow(model):
    """Put an inf into this rank's part of the gradients."""
    grads = [local(param.grad).detach() for param in model.parameters() if param.grad is not None]
    next(grad for grad in grads if grad.numel()).view(-1)[0] = torch.inf


def weights(model):
    """Copies of the whole weights, in the order of their names."""
    with FSDP1.summon_full_params(model):
        named = {name.replace("_checkpoint_wrapped_module.", ""): p for name, p in model.named_parameters()}
        return [whole(named[name].detach()).cpu().clone() for name in sorted(named)]
