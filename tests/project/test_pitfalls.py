"""What the manual warns of does happen, and its cures work."""

import gc
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage

import distclip
from manual import block_with
from models import backpropagated, batch, loss, mlp, overflow
from ranks import ROOT, gathered, on_ranks


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def gradients(params):
    return flat(param.grad for param in params)


@pytest.mark.parametrize("tests_the_report", [False, True])
def test_a_hand_written_update_must_test_the_report(tests_the_report):
    model = backpropagated()
    overflow(model)
    report = distclip.Clipper(model, distclip.Norm(1.0)).clip()
    if not (tests_the_report and report.skipped):
        for param in model.parameters():
            param.data -= param.grad
    assert flat(model.parameters()).isfinite().all() == tests_the_report


@pytest.mark.long
def test_opacus_replaces_the_clipped_gradients():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        opacus = pytest.importorskip("opacus")
        model = opacus.GradSampleModule(mlp())
        inner = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer = opacus.optimizers.DPOptimizer(inner, noise_multiplier=0, max_grad_norm=1.0, expected_batch_size=4)
        loss(model, batch(0, 0)).backward()
    distclip.clip_grad_norm_(model, 1e-3)
    optimizer.step()
    assert 0.1 < gradients(model.parameters()).norm() <= 1


def test_a_scaler_that_is_passed_counts_for_every_gradient():
    scaled, unscaled = mlp(), mlp()
    clipper = distclip.Clipper([scaled, unscaled], distclip.Norm(None))
    optimizer = torch.optim.SGD([*scaled.parameters(), *unscaled.parameters()], lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    scaler.scale(loss(scaled, batch(0, 0))).backward()
    loss(unscaled, batch(0, 0)).backward()
    clipper.clip(optimizer, scaler)
    torch.testing.assert_close(gradients(unscaled.parameters()), gradients(scaled.parameters()) / 8)


@on_ranks(2)
def test_freezing_the_heap_hides_a_stage():
    model = backpropagated()
    stage = PipelineStage(model, dist.get_rank(), 2, torch.device("cpu"))
    with pytest.raises(ValueError, match="one stage of a pipeline"):
        distclip.clip_grad_norm_(stage.submod, 1e9)
    gc.freeze()
    torch.testing.assert_close(distclip.clip_grad_norm_(stage.submod, 1e9), gradients(model.parameters()).norm())


def muon_step(inputs):
    names = {"torch": torch, "distclip": distclip, "replica": mlp(), "loader": [inputs]}
    exec(block_with("optim.Muon", ROOT / "docs" / "loop.md"), names)
    return names


@on_ranks(2)
def test_with_muon_only_adamws_averaged_gradients_are_clipped():
    names = muon_step(batch(0, dist.get_rank()))
    reference = mlp()
    reference(torch.cat([batch(0, 0), batch(0, 1)])).square().mean().backward()
    matrices = gradients(param for param in reference.parameters() if param.ndim == 2)
    others = gradients(param for param in reference.parameters() if param.ndim != 2)
    assert min(matrices.norm(), others.norm()) > 0.1
    torch.testing.assert_close(gradients(names["matrices"]), matrices)
    torch.testing.assert_close(gradients(names["others"]), 0.1 * others / others.norm())


@on_ranks(2)
def test_ranks_skip_together_only_if_they_average_first():
    inputs = batch(0, 0) * (torch.nan if dist.get_rank() else 1)
    assert gathered(bool(muon_step(inputs)["report"].skipped)) == [True, True]

    model = mlp()
    loss(model, inputs).backward()
    assert gathered(bool(distclip.Clipper(model, distclip.Norm(1.0)).clip().skipped)) == [False, True]
