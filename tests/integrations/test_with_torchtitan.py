"""The manual's clipper, in torchtitan's own update. launch/torchtitan.sh installs it."""

import dataclasses
import importlib.util
import warnings
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import distclip
from manual import block_with
from models import batch, loss, mlp
from oracle import whole
from ranks import ROOT, on_ranks


def flat_gradient(module):
    return torch.cat([whole(param.grad).flatten() for param in module.parameters()])


def stage_with_gradients(stage, mesh=None):
    model = mlp()
    if mesh is not None:
        fully_shard(model, mesh=mesh)
    (10 * loss(model, batch(stage, 0))).backward()
    return model


@pytest.mark.long
@pytest.mark.skipif(importlib.util.find_spec("torchtitan") is None, reason="launch/torchtitan.sh runs it")
@pytest.mark.parametrize("stages", [1, 2])
@on_ranks(4)
def test_its_update_is_clipped_by_the_norm_of_all_stages(stages):
    names = {"distclip": distclip, "__name__": __name__}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        exec(block_with("torchtitan", ROOT / "docs" / "frameworks.md"), names)
        from torchtitan.components.optim import optim
        from torchtitan.components.optim.optimizer import AdamW, OptimizersContainer
        from torchtitan.distributed import parallelism_context

    degrees = {"dp_replicate": 1, "dp_shard": 4 // stages, "cp": 1, "tp": 1, "pp": stages, "ep": 1}
    context = parallelism_context.ParallelismContext(**degrees, world_size=4, enable_sequence_parallel=False)
    with mock.patch.object(parallelism_context, "device_type", "cpu"):  # It takes CUDA for granted.
        context.build_mesh()
    stage = context.get_mesh("pp").get_local_rank() if stages > 1 else 0
    model = stage_with_gradients(stage, context.get_mesh("dp_shard"))
    optimizers = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*")])
    update = dataclasses.replace(names["optim"], optimizer=optimizers).build(
        model_parts=[model], parallelism_context=context, training_steps=10, pp_has_last_stage=stage == stages - 1
    )
    assert type(update.gradient_clipper) is names["Distclip"]

    with mock.patch.object(optim, "device_module"):
        norm = update.step(torch.tensor(1.0), current_step=1)

    expected = [flat_gradient(stage_with_gradients(each)) for each in range(stages)]
    true_norm = torch.cat(expected).norm()
    assert true_norm > 1
    torch.testing.assert_close(norm, true_norm)
    torch.testing.assert_close(flat_gradient(model), expected[stage] / true_norm)
