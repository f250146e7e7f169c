"""A torch that has renamed a wrapper's private mark gets an error, and a new wrapper needs one class and one entry."""

import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.distributed.tensor.parallel.ddp import _pre_dp_module_transform

import distclip
from distclip._layout import adapters
from distclip._layout.sharding import Cut, Sharding, group_axis
from models import batch, fsdp1, fsdp2, loss, mesh, mlp
from ranks import on_ranks


def assert_hiding_is_refused(model, owners, name):
    distclip.total_grad_norm(model)
    hidden = [(owner, vars(owner).pop(name)) for owner in owners if name in vars(owner)]
    assert hidden, name
    for call in (distclip.total_grad_norm, lambda given: distclip.Clipper(given, "1").clip()):
        with pytest.raises(RuntimeError, match=re.escape(torch.__version__)):
            call(model)
    for owner, value in hidden:
        vars(owner)[name] = value


def trained(model):
    loss(model, batch(0, dist.get_rank())).backward()
    return model


@on_ranks(4)
def test_each_mark_of_fsdp1_is_missed():
    for options in ({}, {"use_orig_params": True}):
        model = trained(fsdp1(mlp(), "HYBRID_SHARD", **options))
        wrappers = FullyShardedDataParallel.fsdp_modules(model)
        assert_hiding_is_refused(model, [*model.parameters()], "_fsdp_flattened")
        assert_hiding_is_refused(model, [*model.modules()], "_fsdp_use_orig_params")
        assert_hiding_is_refused(model, wrappers, "_handle")
        assert_hiding_is_refused(model, wrappers, "_inter_node_pg")


@on_ranks(2)
def test_each_mark_of_fsdp2_is_missed():
    model = trained(fsdp2(mlp(), mesh(dp=2)))
    model.unshard()
    states = [module._get_fsdp_state() for module in model.modules() if hasattr(module, "_get_fsdp_state")]
    name = "_fsdp_param_groups" if "_fsdp_param_groups" in vars(states[0]) else "_fsdp_param_group"
    params = [param for state in states if state._fsdp_param_group for param in state._fsdp_param_group.fsdp_params]
    assert_hiding_is_refused(model, params, "_unsharded_param")
    unseen = fsdp2(mlp(), mesh(dp=2))
    for module in unseen.modules():
        if hasattr(module, "_get_fsdp_state"):
            del vars(module._get_fsdp_state())[name]
    with pytest.raises(RuntimeError, match=re.escape(torch.__version__)):
        distclip.total_grad_norm(unseen)


@pytest.mark.filterwarnings("ignore")
@on_ranks(2)
def test_the_mark_of_ddp_over_dtensors_is_missed():
    on, model = mesh(dp=1, tp=2), nn.Sequential(nn.Linear(5, 4))
    parallelize_module(model, on["tp"], {"0": ColwiseParallel()})
    _pre_dp_module_transform(model)
    model = trained(nn.parallel.DistributedDataParallel(model, process_group=on.get_group("dp")))
    assert_hiding_is_refused(model, model._module_parameters, "_st_info")


class Sliced(nn.Module):
    """A wrapper whose ranks each hold some rows of every parameter."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner


class SlicedAdapter(adapters.Adapter):
    wrappers = (Sliced,)
    child = "inner"

    def __init__(self, found):
        self.ids = [id(param) for wrapper in found.instances(Sliced) for param in wrapper.parameters()]
        self.hides_shards = bool(self.ids)

    def shardings(self, params, marks):
        return dict.fromkeys(self.ids, Sharding(cuts=(Cut(group_axis(dist.group.WORLD), dim=0),)))


@on_ranks(2)
def test_a_new_wrapper_is_one_adapter():
    model = Sliced(nn.Linear(4, 2, bias=False))
    model.inner.weight.grad = torch.ones(2, 4)
    assert distclip.total_grad_norm(model) == pytest.approx(8**0.5)
    adapters.ADAPTERS.append(SlicedAdapter)
    assert distclip.named_grad_norms(model) == {"weight": 4} and distclip.Clipper(model, "1").clip().total_norm == 4
