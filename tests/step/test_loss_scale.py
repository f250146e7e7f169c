"""The loss scale is never left in, taken out twice, or taken out by the wrong factor."""

import sys
from contextlib import nullcontext

import pytest
import torch
from torch.amp import GradScaler

from distclip import Clipper, Norm
from marks import compiles
from models import batch, fsdp2, loss, mlp, wrapped
from optimizers import ONES, weight, zero_layer
from ranks import command, on_ranks


def setting(**options):
    layer, optimizer = zero_layer()
    return layer, optimizer, Clipper(layer, Norm(9)), GradScaler("cpu", init_scale=8, **options)


@pytest.mark.parametrize("call", ["clip()", "clip(optimizer)", "step(optimizer)"])
@pytest.mark.parametrize(
    "after_scaling", [lambda value: value, lambda value: (value / 2 + 0) * 2], ids=["as is", "divided"]
)
def test_a_forgotten_scaler_is_refused_before_any_change(call, after_scaling):
    layer, optimizer, clipper, scaler = setting()
    after_scaling(scaler.scale(layer(ONES).sum())).backward()
    with pytest.raises(RuntimeError, match="Pass the scaler"):
        getattr(clipper, call[:4])(optimizer if "optimizer" in call else ())
    clipper.step(optimizer, scaler)
    assert weight(layer) == -1


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1", "fsdp2"])
@on_ranks(2)
def test_so_it_is_under_a_wrapper(wrapper):
    model, scaler = wrapped(wrapper), GradScaler("cpu")
    clipper = Clipper(model, Norm(1))
    scaler.scale(loss(model, batch(0, 0))).backward()
    with pytest.raises(RuntimeError, match="Pass the scaler"):
        clipper.clip()


@pytest.mark.parametrize("how", ["unscale_", "an earlier reference", "in place", "a replacement"])
def test_gradients_that_the_script_has_unscaled_are_no_forgotten_ones(how):
    layer, optimizer, clipper, scaler = setting()
    for _ in range(3):
        optimizer.zero_grad()
        scaler.scale(layer(ONES).sum()).backward()
        grad = layer.weight.grad
        {
            "unscale_": lambda: scaler.unscale_(optimizer),
            "an earlier reference": lambda: GradScaler.unscale_(scaler, optimizer),
            "in place": lambda: grad.div_(8),
            "a replacement": lambda: setattr(layer.weight, "grad", grad / 8),
        }[how]()
        clipper.step(optimizer)
        scaler.update(8.0)
    assert weight(layer) == -3


def test_another_models_scaler_leaves_an_unscaled_accumulation_alone():
    (layer, optimizer, clipper, _), (other, its_optimizer, its_clipper, scaler) = setting(), setting(growth_interval=1)
    for _ in range(3):
        its_optimizer.zero_grad()
        scaler.scale(other(ONES).sum()).backward()
        layer(ONES).sum().backward()
        its_clipper.step(its_optimizer, scaler)
    clipper.step(optimizer)
    assert weight(layer) == weight(other) == -3


@pytest.fixture
def after_a_step():
    layer, optimizer, clipper, scaler = setting(growth_interval=1)
    scaler.scale(layer(ONES).sum()).backward()
    clipper.step(optimizer, scaler)
    return layer, optimizer, clipper, scaler


@pytest.mark.parametrize(("set_to_none", "marked_passes"), [(False, 0), (True, 0), (True, 1)])
def test_a_loss_that_is_scaled_by_hand_counts_all_the_same(after_a_step, set_to_none, marked_passes):
    layer, optimizer, clipper, scaler = after_a_step
    for _ in range(2):
        optimizer.zero_grad(set_to_none=set_to_none)
        (scaler.get_scale() * layer(ONES).sum()).backward()
        for _ in range(marked_passes):
            scaler.scale(layer(ONES).sum()).backward()
        clipper.step(optimizer, scaler)
    assert weight(layer) == -3 - 2 * marked_passes


def test_another_models_pass_does_not_hide_a_missing_zero_grad(after_a_step):
    layer, optimizer, clipper, scaler = after_a_step
    zero_layer()[0](ONES).sum().backward()
    scaler.scale(layer(ONES).sum()).backward()
    with pytest.raises(RuntimeError, match="unscaled already"):
        clipper.step(optimizer, scaler)


@compiles
def test_a_given_scalers_scale_may_be_compiled(after_a_step, fresh_compiler):
    layer, optimizer, clipper, scaler = after_a_step
    scale = torch.compile(lambda value: scaler.scale(value), backend="aot_eager")
    for _ in range(2):
        optimizer.zero_grad()
        scale(layer(ONES).sum()).backward()
        clipper.step(optimizer, scaler)
    assert weight(layer) == -3


def assign_a_gradient(layer, scaler, how, in_place=False):
    """As to a master copy, from a pass of weights that no clipper watches."""
    working, _ = zero_layer()
    value = working(ONES).sum()
    (scaler.scale(value) if how == "scaler" else value * scaler.get_scale() if how == "by hand" else value).backward()
    if in_place and layer.weight.grad is not None:
        layer.weight.grad.copy_(working.weight.grad)
    else:
        layer.weight.grad = working.weight.grad.clone()


def test_a_master_that_comes_after_another_models_update_is_refused(after_a_step):
    scaler, (master, optimizer) = after_a_step[-1], zero_layer()
    assign_a_gradient(master, scaler, "by hand")
    with pytest.raises(RuntimeError, match="scale changed"):
        Clipper(master, Norm(9)).step(optimizer, scaler)


@pytest.mark.parametrize("last", ["scaler", "by hand"])
@pytest.mark.parametrize(
    ("between", "in_place"),
    [("a step without the scaler", False), ("a step without the scaler", True), ("a dropped step", False)],
)
def test_a_master_is_unscaled_after_an_unusual_step(between, last, in_place):
    master, optimizer, clipper, scaler = setting(growth_interval=1)
    is_dropped = between == "a dropped step"
    for step, how in enumerate(["scaler", "scaler" if is_dropped else "plain", last]):
        assign_a_gradient(master, scaler, how, in_place)
        if how == "plain":
            clipper.step(optimizer)
        elif step == 1:
            clipper.clip(optimizer, scaler)
            scaler.update()
        else:
            if not is_dropped:
                scaler.unscale_(optimizer)
            clipper.step(optimizer, scaler)
    assert weight(master) == (-2 if is_dropped else -3)


def test_a_scaler_that_has_scaled_nothing_is_refused():
    layer, optimizer, clipper, scaler = setting()
    layer(ONES).sum().backward()
    with pytest.raises(RuntimeError, match="never scaled a loss"):
        clipper.step(optimizer, scaler)
    assert layer.weight.grad.norm() == 2


@pytest.mark.parametrize("is_clipped", [False, True])
def test_an_accumulation_follows_a_change_of_scale(is_clipped):
    (fast, often, first, scaler), (slow, seldom, second, _) = setting(growth_interval=1), setting()
    for step in range(6):
        scaler.scale(fast(ONES).sum() + slow(ONES).sum()).backward()
        first.clip(often, scaler)
        if step % 3 == 2:
            if is_clipped:
                second.clip(seldom, scaler)
            scaler.step(seldom), seldom.zero_grad()
        scaler.step(often), often.zero_grad(), scaler.update()
    assert weight(fast) == weight(slow) == -6


def test_an_accumulation_whose_losses_are_scaled_unseen_follows_it_too(after_a_step):
    layer, optimizer, clipper, scaler = after_a_step
    optimizer.zero_grad()
    for _ in range(2):
        (layer(ONES).sum() * scaler.get_scale()).backward()
        scaler.update(4 * scaler.get_scale())
    clipper.step(optimizer, scaler)
    assert weight(layer) == -3


@pytest.mark.parametrize("new_scale", [8.0, 16.0])
@on_ranks(2)
def test_a_change_of_scale_is_refused_while_fsdp2_accumulates_out_of_sight(new_scale):
    model, scaler = fsdp2(mlp()), GradScaler("cpu", init_scale=8)
    clipper = Clipper(model, Norm(1))
    for syncs in (False, True):
        model.set_requires_gradient_sync(syncs)
        scaler.scale(loss(model, batch(0, 0))).backward()
        scaler.update(new_scale)
    with nullcontext() if new_scale == 8 else pytest.raises(RuntimeError, match="scale changed"):
        clipper.clip(scaler=scaler)


@pytest.mark.parametrize("fused", [False, True])
def test_an_unclipped_optimizer_gets_the_scale_of_its_loss(fused):
    (clipped, one, clipper, scaler), (plain, other) = setting(), zero_layer(fused=fused)
    scaler.scale(1e38 * clipped(ONES).sum() + plain(ONES).sum()).backward()
    assert clipper.step(one, scaler).skipped and scaler.get_scale() == 4
    scaler.step(other)
    assert weight(plain) == -1


def test_a_gradient_that_is_edited_after_its_step_is_not_taken_for_a_zeroed_one():
    layer, optimizer, clipper, scaler = setting()
    scaler.scale(layer(ONES).sum()).backward()
    clipper.step(optimizer, scaler)
    layer.weight.grad.mul_(0.5)
    scaler.scale(layer(ONES).sum()).backward()
    with pytest.raises(RuntimeError, match="unscaled already"):
        clipper.step(optimizer, scaler)


def test_a_scalers_subclass_that_calls_its_base_unscales_once():
    layer, optimizer, clipper, _ = setting()

    class Counting(GradScaler):
        calls = 0

        def unscale_(self, optimizer):
            self.calls += 1
            super().unscale_(optimizer)

    scaler = Counting("cpu", init_scale=8)
    scaler.scale(layer(ONES).sum()).backward()
    scaler.unscale_(optimizer)
    clipper.step(optimizer, scaler)
    assert weight(layer) == -1 and scaler.calls == 1


@pytest.mark.long
@compiles
@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("compiled", ["autograd", "the whole step", "scale"])
def test_each_step_is_unscaled_once_under_the_compiler(compiled, set_to_none, fresh_compiler):
    layer, optimizer, clipper, scaler = setting(growth_interval=1)
    scale = scaler.scale
    if "scale" in compiled:
        scale(torch.ones(()))
        scale = torch.compile(lambda value: scaler.scale(value), backend="aot_eager")

    def step():
        optimizer.zero_grad(set_to_none=set_to_none)
        scale(layer(ONES).sum()).backward()
        clipper.clip(optimizer, scaler)
        scaler.step(optimizer)
        scaler.update()

    call = torch.compile(step, backend="aot_eager") if "step" in compiled else step
    autograd = torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager"))
    with autograd if compiled == "autograd" else nullcontext():
        for _ in range(3):
            call()
    assert weight(layer) == -3


@pytest.mark.long
def test_importing_distclip_wraps_nothing_and_an_optimizer_unscaled_before_that_is_a_doubt():
    program = """
import torch, distclip
assert not hasattr(torch.amp.GradScaler.scale, "__wrapped__")
layer, scaler = torch.nn.Linear(1, 1), torch.amp.GradScaler("cpu")
optimizer = torch.optim.SGD(layer.parameters(), 1)
scaler.scale(layer(torch.ones(1))).backward()
scaler.unscale_(optimizer)
clipper = distclip.Clipper(layer, 9)
try:
    clipper.clip(scaler=scaler)
except RuntimeError as error:
    print(error, round(float(clipper.clip(optimizer, scaler).total_norm) ** 2))
"""
    output = command(sys.executable, "-c", program)
    assert "has not met" in output and output.split()[-1] == "2"


@pytest.mark.parametrize("set_to_none", [False, True])
def test_an_unseen_pass_after_a_dropped_step_is_right_or_refused(set_to_none):
    layer, optimizer, clipper, scaler = setting()
    layer(ONES).sum().backward(scaler.scale(torch.ones(())))
    clipper.clip(optimizer, scaler)
    optimizer.zero_grad(set_to_none=set_to_none)
    layer(ONES).sum().backward(scaler.scale(torch.ones(())))
    with nullcontext() if set_to_none else pytest.raises(RuntimeError, match="Set it to None"):
        clipper.step(optimizer, scaler)
    assert weight(layer) == -set_to_none
