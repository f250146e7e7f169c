"""Rules that each integration must serve, and a run of them in one process, by NumPy."""

import math
import os
from importlib.metadata import version

import pytest
import torch
import torch.distributed as dist
from packaging.version import Version
from torch import nn

from distclip import Chain, Groups, Norm, SkipSpikes, Split, Topology
from models import loss, mlp, weights
from oracle import norm_of
from own_rules import Damp, Reference

SPIKE = 4  # The step whose loss is 1,000 times too large, counted from 0. Only a resumed window knows it for a spike.
STEPS, SAVED = 6, 3
HEAD = ["4.weight", "4.bias"]


def at_least(package, release, why):
    return pytest.mark.skipif(Version(version(package)) < Version(release), reason=f"{package} {release} brought {why}")


needs_fsdp2_plugin = at_least("accelerate", "1.6", "FSDP2")


def let_accelerate_shard_on_cpu():
    """Its FSDP plugin silently becomes DDP unless it takes the processes for a GPU job's."""
    from accelerate import DistributedType, PartialState

    PartialState(cpu=True)._shared_state.update(distributed_type=DistributedType.MULTI_GPU, device=torch.device("cpu"))
    os.environ["ACCELERATE_USE_FSDP"] = "true"


def combined(net):
    return Chain(SkipSpikes(50, window=4), Groups({"head": (net[4], Norm(0.1))}, rest=Damp()))


def boost(step):
    return 1000 if step == SPIKE else 1


def expected_run(batches):
    """The last weights under `combined`, and each step's norms, given all ranks' batches for each step."""
    net, norms = mlp(), []
    reference, optimizer = Reference(combined(net), {"head": HEAD}), torch.optim.SGD(net.parameters(), 0.05, 0.9)
    named = dict(net.named_parameters())
    for step, inputs in enumerate(batches):
        optimizer.zero_grad()
        (boost(step) * loss(net, inputs)).backward()
        norms.append({name: param.grad.norm().item() for name, param in named.items()})
        values = {name: param.detach().double().numpy() for name, param in named.items()}
        grads = reference(values, {name: param.grad.double().numpy() for name, param in named.items()})
        assert (grads is None) == (step == SPIKE)
        if grads is not None:
            for name, grad in grads.items():
                named[name].grad.copy_(torch.from_numpy(grad))
            optimizer.step()
    return weights(net), norms


def own_norms(net, inputs):
    """Each rank's norm before the reduction, for a step from these weights on everyone's `inputs`."""
    gradients = [torch.autograd.grad(loss(net, part), list(net.parameters())) for part in inputs.chunk(2)]
    return [norm_of(each) for each in gradients]


def in_net(norms):
    return {f"net.{name}": norm for name, norm in norms.items()}


def total(norms, names=None):
    return sum(norms[name] ** 2 for name in names or norms) ** 0.5


def scattered_topologies():
    return [Topology(pipeline=dist.group.WORLD), Topology(splits=[Split(nn.Linear(1, 1), dist.group.WORLD)])]


def step_in_hooks(model):
    """The recipe of torch's tutorial, and of GaLore."""
    optimizers = {param: torch.optim.SGD([param], 0.01) for param in model.parameters()}

    def step(param):
        optimizers[param].step()
        optimizers[param].zero_grad()

    for param in optimizers:
        param.register_post_accumulate_grad_hook(step)


class Lomo(torch.optim.SGD):
    """lomo_optim is not installed, and distclip knows its classes by name."""


def assert_layers_add_up(events, layers, steps, total="grad_norm"):
    """In a TensorBoard log, the layers' norms stand at these steps, and make up the whole norm."""
    series = [{event.step: event.value for event in events.Scalars(tag)} for tag in [total, *layers]]
    assert all(list(each) == steps for each in series)
    for step in steps:
        assert math.isclose(math.hypot(*[each[step] for each in series[1:]]), series[0][step], rel_tol=1e-5)
