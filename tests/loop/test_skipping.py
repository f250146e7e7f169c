"""`Clipper.clip(optimizers)` guards the caller's own step, whatever the optimizer is."""

import gc
import math
import weakref

import pytest
import torch
from torch import nn
from torch.amp import GradScaler

from distclip import Clipper, Norm, SkipSpikes
from marks import compiles
from optimizers import NANS, ONES, Hookless, Masters, fail_once, weight, zero_layer

KINDS = {
    "plain": lambda layer: torch.optim.SGD(layer.parameters(), 1),
    "fused": lambda layer: torch.optim.SGD(layer.parameters(), 1, fused=True),
    "hookless": lambda layer: Hookless(torch.optim.SGD(layer.parameters(), 1, fused=True)),
    "masters": lambda layer: Masters(layer.parameters()),
}


def backward(layer, inputs, scaler=None):
    layer.zero_grad()
    loss = layer(inputs).sum()
    (scaler.scale(loss) if scaler else loss).backward()
    return loss


@pytest.mark.parametrize("kernels", ["auto", "foreach"])
@pytest.mark.parametrize("how", ["step", "step with a closure", "scaler.step", "Clipper.step"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_skip_leaves_weights_and_gradients_and_ends_with_its_step(kind, how, kernels, monkeypatch):
    monkeypatch.setenv("DISTCLIP_KERNELS", kernels)
    layer, scaler = zero_layer()[0], GradScaler("cpu", init_scale=8, enabled=how == "scaler.step")
    optimizer, clipper = KINDS[kind](layer), Clipper(layer, Norm(1))
    for inputs, expected in [(NANS, 0), (ONES, -0.5), (NANS, -0.5)]:
        backward(layer, inputs, scaler)
        grad = layer.weight.grad
        report = (clipper.step if how == "Clipper.step" else clipper.clip)(optimizer, scaler)
        if how != "Clipper.step":
            optimizer.step(lambda: None) if "closure" in how else scaler.step(optimizer)
            scaler.update()
        assert weight(layer) == expected and layer.weight.grad is grad and report.skipped == (inputs is NANS)
    if kind in ("plain", "fused") or not scaler.is_enabled():  # By itself, torch's scaler cannot serve the others.
        backward(layer, ONES, scaler)
        scaler.step(optimizer)
        assert weight(layer) == -1.5


def test_a_skip_ends_at_the_next_clipping_call_and_a_bare_clip_skips_too():
    (layer, optimizer), other = zero_layer(), zero_layer()[1]
    clipper = Clipper(layer, Norm(1))
    backward(layer, NANS)
    clipper.clip([optimizer, other])
    backward(layer, ONES)
    Clipper(layer, Norm(9)).step(optimizer)
    assert weight(layer) == -1
    backward(layer, NANS)
    assert clipper.clip().skipped
    optimizer.step()
    assert weight(layer) == -1


def test_a_skip_outlasts_an_exception_in_its_step(monkeypatch):
    monkeypatch.setenv("DISTCLIP_KERNELS", "foreach")  # The fused optimizer is called, and told to do nothing.
    layer, optimizer = zero_layer(fused=True)
    backward(layer, NANS)
    Clipper(layer, Norm(1)).clip(optimizer)
    fail_once(optimizer)
    with pytest.raises(torch.OutOfMemoryError):
        optimizer.step()
    optimizer.step()
    assert weight(layer) == 0 and not hasattr(optimizer, "found_inf")


@pytest.mark.parametrize("build", [KINDS["plain"], lambda layer: torch.optim.LBFGS(layer.parameters(), max_iter=1)])
def test_a_clip_inside_a_closure_skips_that_step_and_returns_its_loss(build):
    layer = zero_layer()[0]
    optimizer, clipper, calls = build(layer), Clipper(layer, Norm(9)), []

    def closure(inputs):
        calls.append(backward(layer, inputs))
        clipper.clip(optimizer)
        return calls[-1]

    moved = []
    for inputs in (ONES, NANS, ONES):
        before = weight(layer)
        assert optimizer.step(lambda: closure(inputs)) is calls[-1]
        moved.append(weight(layer) < before)
    assert moved == [True, False, True] and len(calls) == 3


def test_a_skip_that_comes_too_late_to_stop_the_first_step_raises():
    layer, optimizer = zero_layer()
    with pytest.raises(RuntimeError, match="too late"):
        optimizer.step(lambda: (backward(layer, NANS), Clipper(layer, Norm(1)).clip(optimizer)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduler_first", [True, False])
def test_a_scheduler_works_beside_the_guard_without_a_warning(scheduler_first):
    layer, optimizer = zero_layer()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) if scheduler_first else None
    for inputs in (NANS, ONES):
        backward(layer, inputs)
        Clipper(layer, Norm(9)).clip(optimizer)
        scheduler = scheduler or torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.step()
        scheduler.step()
    assert weight(layer) == -0.5


def test_float32_gradients_of_bfloat16_weights_survive_a_skip():
    layer = nn.Linear(4, 1, bias=False).bfloat16()
    if not hasattr(layer.weight, "grad_dtype"):
        pytest.skip("this torch keeps gradients in their weights' dtype")
    layer.weight.grad_dtype, optimizer = torch.float32, torch.optim.SGD(layer.parameters(), 1)
    backward(layer, NANS.bfloat16())
    Clipper(layer, Norm(1)).clip(optimizer)
    optimizer.step()
    assert layer.weight.isfinite().all() and layer.weight.grad.dtype == torch.float32


def test_nothing_keeps_an_optimizer_or_a_gradient_alive():
    (layer, optimizer), scaler = zero_layer(), GradScaler("cpu")
    backward(layer, ONES, scaler)
    Clipper(layer, Norm(1)).clip(optimizer, scaler)
    alive = [weakref.ref(item) for item in (optimizer, layer.weight, layer.weight.grad)]
    gc.disable()
    try:
        del layer, optimizer
        assert [reference() for reference in alive] == [None] * 3
    finally:
        gc.enable()


def test_a_step_on_other_gradients_than_the_clipped_ones_is_refused():
    (layer, own), (master, optimizer) = zero_layer(), zero_layer()
    backward(layer, ONES), backward(master, ONES)
    with pytest.raises(ValueError, match="holds none"):
        Clipper(layer, Norm(1)).step(optimizer)
    assert weight(master) == 0 and layer.weight.grad.norm() == 2
    Clipper(layer, Norm(1)).step([own, optimizer])
    clipper, masters = Clipper(layer, Norm(1)), Masters(layer.parameters())
    for _ in range(2):
        backward(layer, ONES)
        clipper.step(masters)
    assert weight(layer) == -1.5


@pytest.mark.parametrize("place", ["a later closure of the first step", "a step hook"])
def test_a_skip_from_inside_a_step_that_no_guard_can_stop_raises(place):
    layer, optimizer = zero_layer()
    clipper, batches = Clipper(layer, Norm(1)), iter([ONES, NANS])

    def closure(*_):
        loss = backward(layer, next(batches))
        clipper.clip(optimizer)
        return loss

    with pytest.raises(RuntimeError, match="too late"):
        if place == "a step hook":
            optimizer.register_step_pre_hook(lambda *_: (closure(), None)[1])
            optimizer.step(), optimizer.step()
        else:
            optimizer = torch.optim.LBFGS(layer.parameters())
            optimizer.step(closure)
    assert weight(layer) == (-0.5 if place == "a step hook" else -0.25)


class Shrinking(torch.optim.SGD):
    """It halves the weights after each step."""

    def step(self):
        super().step()
        self.param_groups[0]["params"][0].detach().div_(2)


@pytest.mark.parametrize(("kind", "expected"), [(torch.optim.SGD, -1), (Shrinking, -0.375)])
def test_a_fused_optimizer_skips_under_a_late_scheduler_and_with_a_step_of_its_own(kind, expected, monkeypatch):
    monkeypatch.setenv("DISTCLIP_KERNELS", "foreach")
    layer = zero_layer()[0]
    optimizer, clipper = kind(layer.parameters(), 1, fused=True), Clipper(layer, Norm(1))
    for inputs in (ONES, NANS, ONES):
        backward(layer, inputs)
        clipper.clip(optimizer)
        optimizer.step()
        torch.optim.lr_scheduler.ConstantLR(optimizer, factor=1)
    assert weight(layer) == expected


def test_a_fused_step_heeds_the_skip_and_a_scaler_that_the_call_was_not_given(monkeypatch):
    monkeypatch.setenv("DISTCLIP_KERNELS", "foreach")
    (layer, optimizer), scaler = zero_layer(fused=True), GradScaler("cpu", init_scale=8)
    clipper = Clipper(layer, SkipSpikes(above=10))
    for inputs, expected in [(ONES, -1), (99 * ONES, -1), (NANS, -1), (ONES, -2)]:
        backward(layer, inputs, scaler)
        scaler.unscale_(optimizer)
        layer.weight.grad.nan_to_num_(1)  # Only the scaler knows of this overflow.
        clipper.clip(optimizer)
        scaler.step(optimizer), scaler.update()
        assert weight(layer) == expected


@pytest.mark.parametrize("kernels", ["auto", "foreach"])
@pytest.mark.parametrize("call", ["clip", "step"])
@pytest.mark.parametrize("between", ["nothing", "an edit", "the first again", "new gradients", "zeroing and a pass"])
def test_another_clipper_cannot_lift_a_skip_on_the_same_gradients(between, call, kernels, monkeypatch):
    monkeypatch.setenv("DISTCLIP_KERNELS", kernels)
    parts = nn.ModuleList(zero_layer()[0] for _ in range(2))
    optimizer, first = torch.optim.SGD(parts.parameters(), 1), Clipper(parts[0], SkipSpikes(above=10))
    (100 * parts[0](ONES) + parts[1](ONES)).sum().backward()
    assert first.clip(optimizer).skipped
    if between in ("an edit", "the first again"):
        parts[0].weight.grad.div_(100)
    if between == "the first again":
        first.clip(optimizer)
    if between in ("new gradients", "zeroing and a pass"):
        optimizer.zero_grad(set_to_none=between == "new gradients")
        (parts[0](ONES) + parts[1](ONES)).sum().backward()
    Clipper(parts[1], Norm(9)).clip(optimizer)
    optimizer.step() if call == "clip" else Clipper(parts[1], Norm(9)).step(optimizer)
    is_skipped = between in ("nothing", "an edit")
    assert [weight(part) for part in parts] == [0 if is_skipped else -1] * 2


def test_another_clipper_can_add_a_skip():
    layer, optimizer = zero_layer()
    backward(layer, ONES)
    Clipper(layer, Norm(9)).clip(optimizer), Clipper(layer, SkipSpikes(above=1)).clip(optimizer)
    optimizer.step()
    assert weight(layer) == 0


class Probing(torch.optim.SGD):
    def step(self, closure):
        raise AssertionError


@pytest.mark.parametrize("kind", [torch.optim.LBFGS, Probing])
def test_step_refuses_an_optimizer_that_needs_a_closure_before_it_changes_anything(kind):
    (layer, other), scaler = zero_layer(), GradScaler("cpu", init_scale=8)
    clipper = Clipper(layer, Norm(1))
    backward(layer, ONES, scaler)
    with pytest.raises(TypeError, match=r"needs a closure.*clipper\.clip"):
        clipper.step([other, kind(layer.parameters())], scaler)
    assert layer.weight.grad.tolist() == [[8] * 4] and weight(layer) == 0 and clipper.metrics()["steps"] == 0


def test_a_flag_on_a_device_is_read_before_a_fused_optimizer_steps_cpu_parameters():
    """A meta flag has no value, so reading it raises. A fused kernel would have copied it without waiting."""
    (layer, optimizer), elsewhere = zero_layer(fused=True), nn.Parameter(torch.empty(3, device="meta"))
    elsewhere.grad, seen = torch.empty_like(elsewhere), []
    optimizer.register_step_pre_hook(lambda *_: seen.append(vars(optimizer).get("found_inf")))
    backward(layer, ONES)
    optimizer.zero_grad()
    with pytest.raises(RuntimeError, match="meta"):
        Clipper(elsewhere, Norm(math.inf)).step(optimizer)
    backward(layer, ONES)
    Clipper(layer, Norm(9)).clip(optimizer)
    optimizer.found_inf = torch.empty((), device="meta")  # as a scaler on the device sets it
    with pytest.raises(RuntimeError, match="meta"):
        optimizer.step()
    assert not seen


@pytest.mark.parametrize("kernels", ["auto", "foreach"])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=[pytest.mark.long, compiles])])
def test_a_bare_clip_skips_the_optimizers_of_its_parameters_and_no_other(kernels, compiled, monkeypatch):
    monkeypatch.setenv("DISTCLIP_KERNELS", kernels)
    torch.compiler.reset()
    (layer, optimizer), (other, its_optimizer) = zero_layer(), zero_layer()
    clipper = Clipper(layer, Norm(9))
    clip = torch.compile(clipper.clip, fullgraph=True, backend="aot_eager") if compiled else clipper.clip
    for inputs in (ONES, NANS, ONES):
        backward(layer, inputs)
        clip()
        backward(other, ONES)
        its_optimizer.step(), optimizer.step()
    assert (weight(layer), weight(other)) == (-2, -3)


@pytest.mark.parametrize("way", ["an optimizer that has never stepped", "an earlier reference"])
def test_a_step_that_comes_around_the_guard_raises_and_can_be_retried(way):
    layer, optimizer = zero_layer()
    step, clipper = optimizer.step, Clipper(layer, Norm(9))
    backward(layer, NANS)
    clipper.clip(optimizer if "reference" in way else ())
    with pytest.raises(RuntimeError, match="cannot stop"):
        step()
    optimizer.step()
    backward(layer, ONES)
    step()
    assert weight(layer) == -1


@pytest.mark.parametrize("kernels", ["auto", "foreach"])
@pytest.mark.parametrize("zeroing", ["to None", "in place", "through data", "none"])
def test_an_unused_skip_lasts_as_long_as_its_gradients(zeroing, kernels, monkeypatch):
    monkeypatch.setenv("DISTCLIP_KERNELS", kernels)
    layer, optimizer = zero_layer()
    backward(layer, 50 * ONES)
    assert Clipper(layer, SkipSpikes(above=10)).clip(optimizer).skipped
    if zeroing == "through data":
        layer.weight.grad.data.zero_()
    elif zeroing != "none":
        optimizer.zero_grad(set_to_none=zeroing == "to None")
    layer(ONES).sum().backward()
    optimizer.step()
    assert weight(layer) == (0 if zeroing == "none" else -1)


def test_a_skip_reaches_an_optimizer_that_step_was_not_given():
    (a, first), (b, second) = zero_layer(), zero_layer()
    clipper = Clipper([a, b], Norm(9))
    for inputs in (ONES, NANS):
        backward(a, inputs), backward(b, ONES)
        clipper.step(first), second.step()
    assert weight(a) == weight(b) == -1


def test_a_rules_skip_holds_when_only_the_scaler_is_given_and_keeps_the_scale():
    (layer, optimizer), scaler = zero_layer(), GradScaler("cpu", init_scale=8)
    backward(layer, 50 * ONES, scaler)
    Clipper(layer, SkipSpikes(above=10)).clip(scaler=scaler)
    scaler.step(optimizer), scaler.update()
    assert (weight(layer), scaler.get_scale()) == (0, 8)


def test_a_spent_iterator_of_optimizers_is_refused():
    layer, optimizer = zero_layer()
    clipper, optimizers = Clipper(layer, Norm(9)), filter(None, [optimizer, None])
    backward(layer, ONES)
    clipper.step(optimizers)
    with pytest.raises(ValueError, match="read before"):
        clipper.step(optimizers)


@pytest.mark.parametrize("how", ["step", "closure", "the other clipper's step"])
def test_a_bare_clip_skips_an_optimizer_that_only_another_clipper_has_met(how):
    layer, optimizer = zero_layer()
    first, second = Clipper(layer, Norm(9)), Clipper(layer, SkipSpikes(above=3))
    layer(ONES).sum().backward()
    first.step(optimizer)

    def spike():
        optimizer.zero_grad()
        (2 * layer(ONES).sum()).backward()
        assert second.clip().skipped

    if how == "closure":
        optimizer.step(spike)
    else:
        spike()
        optimizer.step() if how == "step" else first.step(optimizer)
    assert weight(layer) == -1
