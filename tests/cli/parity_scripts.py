"""The same weights and global batches on several layouts, sound and not, for `distclip compare`.

Each function takes its words, and runs in one process if no group exists.
"""

from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn.utils import clip_grad_norm_

import distclip
import wrong_experts
from ranks import mesh

STEPS = 4


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def batch(step):
    return torch.randn(16, 8, generator=torch.Generator().manual_seed(step))


def train(model, loss_of, after_backward=lambda: None, clipper=None):
    """No step is clipped, so the layouts need not agree on the total norm."""
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(batch(step))
        after_backward()
        if clipper is not None:
            clipper.clip()
        optimizer.step()


def experts(words, folder):
    wrong_experts.train(*place(), torch.device("cpu"), is_cured="cured" in words)


def tensor_parallel(words, folder):
    """The mistake sums the gradients of the norm over the group, as only sequence parallelism needs."""
    model = nn.Sequential(OrderedDict(norm=nn.LayerNorm(8), up=nn.Linear(8, 16), act=nn.Tanh(), down=nn.Linear(16, 8)))
    rank, ranks = place()
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    if "sequence" in words:
        plan |= {"norm": SequenceParallel(sequence_dim=0), "up": ColwiseParallel(input_layouts=Shard(0))}
    if ranks > 1:
        parallelize_module(model, mesh(tp=ranks), plan)

    def passes(inputs):
        model(inputs.chunk(ranks)[rank] if "sequence" in words else inputs).square().mean().backward()

    def after_backward():
        if "summed" in words:
            for param in model.norm.parameters():
                dist.all_reduce(param.grad)
        if "sequence" in words and "clipper" not in words:
            clip_grad_norm_(model.parameters(), 1e9)

    train(model, passes, after_backward, distclip.Clipper(model, 1e9, record=folder) if "clipper" in words else None)


def by_hand(words, folder):
    """Plain tensors, of which each rank keeps some rows. The gain is on all ranks, and must be summed over them."""
    rank, ranks = place()
    rows = torch.randn(6, 8).chunk(ranks)[rank].clone()
    model = nn.ParameterDict({"rows": rows, "gain": torch.ones(8)})

    def reduce():
        if ranks > 1 and "unreduced" not in words:
            dist.all_reduce(model["gain"].grad)
        clip_grad_norm_(model.parameters(), 1e9)

    train(model, lambda inputs: (inputs * model["gain"] @ model["rows"].T).tanh().square().sum().backward(), reduce)


def pipeline(words, folder):
    """Two stages of two layers each. The first layer's weight may be tied to the last's."""
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    rank, ranks = place()
    layers = [nn.Linear(8, 8) for _ in range(4)]
    if "tied" in words:
        layers[3].weight = layers[0].weight
    own = range(4) if ranks == 1 else range(2 * rank, 2 * rank + 2)
    first_number = own[0] if "renumbered" in words else 0
    blocks = OrderedDict((str(number - first_number), nn.Sequential(layers[number], nn.Tanh())) for number in own)
    model = nn.Sequential(OrderedDict(layers=nn.Sequential(blocks)))
    if ranks == 1:
        clipper = distclip.Clipper(model, distclip.Norm(1e9), record=folder if "clipper" in words else None)
        train(model, lambda inputs: nn.functional.mse_loss(model(inputs), inputs).backward(), clipper=clipper)
        return

    schedule = ScheduleGPipe(PipelineStage(model, rank, 2, torch.device("cpu")), 2, nn.functional.mse_loss)
    duplicates = [layers[3].weight] if "tied" in words and rank else []
    topology = distclip.Topology(pipeline=dist.group.WORLD, duplicates=duplicates)
    clipper = distclip.Clipper(model, 1e9, topology=topology, record=folder if "clipper" in words else None)

    def after_backward():
        if "tied" in words and "unsummed" not in words:
            dist.all_reduce(layers[0].weight.grad)
        if "tripled" in words and rank:
            layers[3].bias.grad *= 3

    def passes(inputs):
        schedule.step(target=inputs) if rank else schedule.step(inputs)

    train(model, passes, after_backward, clipper)


def twins(words, folder):
    """Two models with the same names, stepped together or in turn."""
    models = [nn.Sequential(OrderedDict(body=nn.Linear(8, 8), act=nn.Tanh(), head=nn.Linear(8, 8))) for _ in range(2)]
    weights = {models[0]: 1, models[1]: 2 if "doubled" in words else 1}
    if "swapped" in words:
        models.reverse()
    optimizers = {model: torch.optim.Adam(model.parameters(), 1e-2) for model in models}
    for step in range(STEPS):
        for turn in [models] if "together" in words else [[model] for model in models]:
            sum(weights[model] * model(batch(step)).square().mean() for model in turn).backward()
            for model in turn:
                clip_grad_norm_(model.parameters(), 1e9)
                optimizers[model].step()
                optimizers[model].zero_grad()
