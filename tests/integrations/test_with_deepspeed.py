"""DeepSpeed clips in its own step, so every call refuses its parameters. launch/deepspeed.sh installs it."""

import importlib.util
import warnings

import pytest
import torch

import distclip
from models import backpropagated, batch, loss, mlp
from ranks import on_ranks


@pytest.mark.long
@pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="launch/deepspeed.sh runs it")
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@on_ranks(2, DS_ACCELERATOR="cpu")
def test_deepspeeds_parameters_are_refused(stage):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would start a C++ build.
        model = mlp()
        config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": stage}}
        engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)
        engine.backward(loss(engine, batch(0, 0)))
    for call in (
        lambda: distclip.clip_grad_norm_(engine, 1),
        lambda: distclip.clip_grad_norm_(model.parameters(), 1),
        lambda: distclip.clip_grad_value_(model, 1),
        lambda: distclip.total_grad_norm(model),
        distclip.Clipper(model, 1).clip,
    ):
        with pytest.raises(RuntimeError, match="Set gradient_clipping in the DeepSpeed"):
            call()
    plain = backpropagated()
    expected = torch.nn.utils.get_total_norm([param.grad for param in plain.parameters()])
    assert distclip.clip_grad_norm_(plain, 1).item() == pytest.approx(expected.item())

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        later = mlp()
        deepspeed.initialize(model=later, optimizer=torch.optim.Adam(later.parameters()), config=config)
    with pytest.raises(RuntimeError, match="Set gradient_clipping in the DeepSpeed"):
        distclip.clip_grad_norm_(engine, 1)
