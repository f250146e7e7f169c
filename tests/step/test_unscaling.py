"""Each gradient is unscaled exactly once, or the call raises."""

import copy
import gc
import math
import pickle
from contextlib import nullcontext, suppress

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.amp import GradScaler
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from distclip import AutoClip, Clipper, Norm, Split, Topology
from models import batch, fsdp2, loss, mesh, mlp, overflow, weights
from optimizers import ONES, fail_once, weight, zero_layer
from oracle import distribute, local
from ranks import device, on_ranks


def growing():
    """Its scale doubles at each update, so a gradient that meets the wrong scale shows."""
    return GradScaler("cpu", init_scale=8, growth_interval=1)


def two_layers(scaler):
    (a, first), (b, second) = zero_layer(), zero_layer()
    scaler.scale(a(ONES).sum() + b(ONES).sum()).backward()
    return a, b, first, second


def test_optimizers_may_step_one_by_one():
    scaler = growing()
    a, b, first, second = two_layers(scaler)
    clipper = Clipper([a, b], Norm(9))
    for expected in (-1, -2):
        for optimizer in (first, second):
            clipper.step(optimizer, scaler)
        assert (weight(a), weight(b)) == (expected, expected)
        a.zero_grad(), b.zero_grad(set_to_none=False)
        scaler.scale(a(ONES).sum() + b(ONES).sum()).backward()


def test_several_clippers_share_a_scaler_and_skip_apart():
    scaler = growing()
    a, b, first, second = two_layers(scaler)
    a.weight.grad[0, 0] = math.inf
    reports = [Clipper(a, Norm(1)).clip(first, scaler), Clipper(b, Norm(1)).clip(second, scaler)]
    assert [bool(report.skipped) for report in reports] == [True, False] and scaler.get_scale() == 8
    scaler.step(first), scaler.step(second), scaler.update()
    assert (weight(a), weight(b), scaler.get_scale()) == (0, -0.5, 4)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("given", ["one", "none", "one, then an update"])
def test_the_scalers_own_step_does_not_unscale_what_a_clipper_has(given, fused):
    (a, first), (b, second), scaler = zero_layer(fused=fused), zero_layer(fused=fused), growing()
    scaler.scale(a(ONES).sum() + b(ONES).sum()).backward()
    Clipper([a, b], Norm(9)).clip([] if given == "none" else first, scaler)
    if "update" in given:
        scaler.update()
    scaler.step(first), scaler.step(second)
    assert (weight(a), weight(b)) == (-1, -1)


@pytest.mark.parametrize("by_the_user", [0, 1])
def test_the_user_may_unscale_an_optimizer_that_the_call_is_not_given(by_the_user):
    scaler, (a, first), (b, second), (c, _) = growing(), zero_layer(), zero_layer(), zero_layer()
    clipper = Clipper([a, b, c], Norm(9))
    scaler.scale(a(ONES).sum() + b(ONES).sum() + c(ONES).sum()).backward()
    scaler.unscale_([first, second][by_the_user])
    assert clipper.step(first, scaler).total_norm.item() == pytest.approx(12**0.5)


def test_an_unclipped_step_after_a_dropped_one_is_unscaled():
    (layer, optimizer), scaler = zero_layer(), growing()
    for clips in (True, False):
        optimizer.zero_grad()
        scaler.scale(layer(ONES).sum()).backward()
        if clips:
            Clipper(layer, Norm(9)).clip(optimizer, scaler)
    scaler.step(optimizer)
    assert weight(layer) == -1


def test_gradients_that_change_without_a_trace_are_new_after_a_step():
    """As when a CUDA graph replays the backward pass."""
    scaler = growing()
    a, b, *optimizers = two_layers(scaler)
    clippers = [Clipper(a, Norm(9)), Clipper(b, Norm(9))]
    for _ in range(3):
        for layer, clipper, optimizer in zip((a, b), clippers, optimizers, strict=True):
            layer.weight.grad.data.fill_(scaler.get_scale())
            clipper.clip(optimizer, scaler)
        scaler.step(optimizers[0]), scaler.step(optimizers[1]), scaler.update()
    assert (weight(a), weight(b)) == (-3, -3)


def test_a_replay_onto_a_gradient_that_no_optimizer_steps_is_refused():
    scaler = growing()
    a, b, first, _ = two_layers(scaler)
    clipper = Clipper([a, b], Norm(9))
    assert clipper.step(first, scaler).total_norm.item() == pytest.approx(8**0.5)
    a.weight.grad.data.fill_(scaler.get_scale()), b.weight.grad.data.fill_(scaler.get_scale())
    with pytest.raises(RuntimeError, match=r"1\.weight .* freeze that parameter"):
        clipper.step(first, scaler)


def test_an_edit_between_two_calls_is_followed_in_place_and_refused_otherwise():
    (layer, optimizer), scaler = zero_layer(), growing()
    clipper = Clipper(layer, Norm(9))
    scaler.scale(layer(ONES).sum()).backward()
    clipper.clip(optimizer, scaler)
    layer.weight.grad.mul_(2)
    assert clipper.clip(optimizer, scaler).total_norm == 4
    layer.weight.grad = layer.weight.grad * 2
    with pytest.raises(RuntimeError, match="in place, or before clipping"):
        clipper.step(optimizer, scaler)
    assert weight(layer) == 0 and layer.weight.grad.norm() == 8


def test_clipping_in_the_middle_of_accumulation_is_refused_and_zeroing_is_the_way_out():
    (layer, optimizer), scaler = zero_layer(), growing()
    clipper = Clipper(layer, Norm(9))
    scaler.scale(layer(ONES).sum()).backward()
    clipper.clip(optimizer, scaler)
    scaler.scale(layer(ONES).sum()).backward()
    with pytest.raises(RuntimeError, match="after the last backward pass"):
        clipper.clip(optimizer, scaler)
    optimizer.zero_grad(set_to_none=False)
    scaler.scale(layer(ONES).sum()).backward()
    clipper.step(optimizer, scaler)
    assert weight(layer) == -1


def test_a_retry_neither_clips_nor_learns_nor_steps_a_second_time():
    scaler = growing()
    a, b, first, second = two_layers(scaler)
    clipper = Clipper([a, b], AutoClip(0, window=4))
    fail_once(second)
    with pytest.raises(torch.OutOfMemoryError):
        clipper.step([first, second], scaler)
    assert clipper.step([first, second], scaler).total_norm.item() == pytest.approx(8**0.5)
    assert (weight(a), weight(b), scaler.get_scale()) == (-1, -1, 16)
    assert clipper.state_dict()["history"].count_nonzero() == 1


class Interrupt(TorchDispatchMode):
    """Ctrl-C before the operation with this number."""

    def __init__(self, number):
        super().__init__()
        self.left = number

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.left -= 1
        if self.left == -1:
            raise KeyboardInterrupt
        return function(*args, **kwargs or {})


def test_ctrl_c_at_any_operation_never_leads_to_a_wrong_step():
    outcomes = set()
    for number in range(1000):
        (layer, optimizer), scaler = zero_layer(), GradScaler("cpu", init_scale=8)
        clipper = Clipper(layer, Norm(9))
        scaler.scale(layer(ONES).sum()).backward()
        with suppress(KeyboardInterrupt), Interrupt(number):
            clipper.clip(optimizer, scaler)
            break
        try:
            outcomes.add(clipper.step(optimizer, scaler).total_norm.item())
        except RuntimeError as error:
            outcomes.add("run the backward pass again" in str(error))
            optimizer.zero_grad(set_to_none=False)
            scaler.scale(layer(ONES).sum()).backward()
            clipper.step(optimizer, scaler)
        assert weight(layer) == -1
    assert outcomes == {2.0, True}


def test_gradients_that_share_memory_are_unscaled_once():
    a, b, scaler = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.zeros(4)), growing()
    scaler.scale(((a.view(2, 2) + b.view(2, 2)) * torch.ones(2, 2)).sum()).backward()
    assert a.grad.data_ptr() == b.grad.data_ptr()
    Clipper(a, Norm(9)).step(torch.optim.SGD([a, b], 1), scaler)
    assert a.tolist() == b.tolist() == [-1] * 4


def test_a_scaler_and_an_optimizer_can_still_be_copied_and_pickled():
    (layer, optimizer), scaler = zero_layer(), growing()
    scaler.scale(layer(ONES).sum()).backward()
    Clipper(layer, Norm(9)).clip(optimizer, scaler)
    scaler.step(optimizer), scaler.update()
    for copied in (copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item))):
        twin, its_optimizer, its_scaler = copied((layer, optimizer, scaler))
        its_optimizer.zero_grad()
        its_scaler.scale(twin(ONES).sum()).backward()
        its_scaler.step(its_optimizer), its_scaler.update()
        assert (weight(twin), weight(layer), its_scaler.get_scale(), scaler.get_scale()) == (-2, -1, 32, 16)


@pytest.mark.parametrize("sharded", [False, True])
@on_ranks(1)
def test_float16_weights_are_refused_unless_the_scaler_is_made_for_them(sharded):
    layer, scaler = nn.Linear(4, 1).half(), (ShardedGradScaler if sharded else GradScaler)("cpu", init_scale=8)
    clipper, optimizer = Clipper(layer, Norm(9)), torch.optim.SGD(layer.parameters(), 0)
    scaler.scale(layer(ONES.half()).float().sum()).backward()
    with nullcontext() if sharded else pytest.raises(ValueError, match="float16"):
        clipper.step(optimizer, scaler)
    assert layer.bias.grad == (1 if sharded else 8)


@on_ranks(1)
def test_a_sharded_scaler_serves_a_clipped_and_an_unclipped_optimizer():
    scaler = ShardedGradScaler("cpu", init_scale=8, growth_interval=1)
    a, b, first, second = two_layers(scaler)
    Clipper(a, Norm(1)).clip(first, scaler)
    scaler.step(first), scaler.step(second), scaler.update()
    assert (weight(a), weight(b), scaler.get_scale()) == (-0.5, -1, 16)


@on_ranks(2)
def test_an_overflow_in_a_shard_that_only_the_optimizer_holds_skips_every_rank(backend):
    for culprit, by_hand in [(0, False), (1, False), (1, True), (None, False)]:
        dense, shard = nn.Parameter(torch.ones(4, device=device())), torch.ones(2, device=device())
        table = nn.Parameter(shard if by_hand else distribute(torch.ones(4), mesh(dp=2), [Shard(0)]))
        topology = Topology(splits=[Split(table, mesh(dp=2), 0)]) if by_hand else None
        scaler = GradScaler(device().type, init_scale=8)
        scaler.scale(dense.sum() + local(table).sum()).backward()
        if torch.distributed.get_rank() == culprit:
            local(table.grad).detach()[0] = math.inf
        optimizer = torch.optim.SGD([dense, table], 1, foreach=False)
        report = Clipper(dense, Norm(1), topology=topology).step(optimizer, scaler)
        expected = (False, 8, 0.5, 0) if culprit is None else (True, 4, 1, 1)
        found = (bool(report.skipped), scaler.get_scale(), dense[0].item(), local(table)[1].item())
        assert found == pytest.approx(expected, abs=1e-5)


def test_an_update_between_two_clippers_leaves_the_second_its_scale():
    """Fabric's optimizers update the scaler in each step."""
    scaler, pairs = growing(), [zero_layer(), zero_layer()]
    clippers = [Clipper(layer, Norm(9)) for layer, _ in pairs]
    for expected in (-1, -2):
        scaler.scale(sum(layer(ONES).sum() for layer, _ in pairs)).backward()
        for clipper, (layer, optimizer) in zip(clippers, pairs, strict=True):
            clipper.clip(optimizer, scaler)
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            assert weight(layer) == expected


@pytest.mark.parametrize("has_gradient", [True, False])
@pytest.mark.filterwarnings("ignore:None of this Clipper's")
def test_an_edit_and_another_models_pass_may_come_before_the_step(has_gradient):
    scaler, (layer, optimizer), (other, _) = growing(), zero_layer(), zero_layer()
    clipper = Clipper(layer, Norm(9))
    scaler.scale((layer if has_gradient else other)(ONES).sum()).backward()
    clipper.clip(optimizer, scaler)
    if has_gradient:
        layer.weight.grad.mul_(3)
    scaler.scale(other(ONES).sum()).backward()
    scaler.step(optimizer)
    assert weight(layer) == -3 * has_gradient


@on_ranks(2)
def test_a_sharded_scaler_still_agrees_on_an_optimizer_that_the_call_was_not_given(backend):
    (layer, optimizer), is_first = zero_layer(), torch.distributed.get_rank() == 0
    clipper = Clipper(layer.to(device()), Norm(9), topology=Topology(torch.distributed.group.WORLD))
    for other_rank_has_gradient in (True, False):
        scaler = ShardedGradScaler(device().type, init_scale=8)
        layer.zero_grad()
        scaler.scale(layer(ONES.to(device())).sum() * (math.inf if is_first else 1)).backward()
        if not (is_first or other_rank_has_gradient):
            layer.zero_grad()
        clipper.clip(scaler=scaler)
        scaler.step(optimizer), scaler.update()
        assert (weight(layer), scaler.get_scale()) == (0, 4)


def test_a_gradient_keeps_the_scale_of_its_pass_when_another_step_updates_the_scaler():
    scaler, pairs = growing(), [zero_layer(), zero_layer()]
    clippers = [Clipper(layer, Norm(9)) for layer, _ in pairs]
    for step in range(1, 4):
        value = sum(layer(ONES).sum() for layer, _ in pairs)
        (scaler.scale(value) if step == 1 else value * scaler.get_scale()).backward()
        for clipper, (layer, optimizer) in zip(clippers, pairs, strict=True):
            clipper.step(optimizer, scaler), optimizer.zero_grad()
            assert weight(layer) == -step


@pytest.mark.parametrize("between", ["an edit and a pass", "a replacement and a pass", "a step"])
def test_a_scaled_pass_onto_an_unscaled_gradient_is_refused(between):
    (layer, optimizer), scaler = zero_layer(), growing()
    clipper = Clipper(layer, Norm(9))
    scaler.scale(layer(ONES).sum()).backward()
    (clipper.step if between == "a step" else clipper.clip)(optimizer, scaler)
    if "edit" in between:
        layer.weight.grad.mul_(0.5)
    if "replacement" in between:
        layer.weight.grad = layer.weight.grad / 2
    scaler.scale(layer(ONES).sum()).backward()
    for call in (lambda: clipper.step(optimizer, scaler), lambda: scaler.step(optimizer)):
        with pytest.raises(RuntimeError, match=r"gradient of weight, which was unscaled already.*freeze it"):
            call()
    assert weight(layer) == -(between == "a step")


def test_zeroing_through_data_and_zeroing_a_mixed_gradient_are_seen():
    """A generator's pass leaves gradients in the critic, which are zeroed before the critic's own pass."""
    (layer, optimizer), scaler = zero_layer(), growing()
    clipper = Clipper(layer, Norm(9))
    for step in range(1, 5):
        for _ in range(2):
            scaler.scale(layer(ONES).sum()).backward()
        clipper.step(optimizer, scaler)
        assert weight(layer) == -2 * step
        if step > 1:
            scaler.scale(layer(ONES).sum()).backward()
        layer.weight.grad.data.zero_()


@pytest.mark.parametrize("in_place", [False, True])
def test_master_gradients_are_new_after_a_step_and_after_a_dropped_one(in_place):
    (layer, _), (master, optimizer), scaler = zero_layer(), zero_layer(), growing()
    clipper, master.weight.grad = Clipper(master, Norm(9)), torch.zeros(1, 4)
    for event in ("update", "step", "step", "nothing", "step"):
        layer.zero_grad()
        was_dropped = event == "step" and master.weight.grad.any() and weight(master) in (0, -2)
        scaler.scale(layer(ONES).sum()).backward()
        master.weight.grad = master.weight.grad.copy_(layer.weight.grad) if in_place else layer.weight.grad.clone()
        if in_place and was_dropped:
            with pytest.raises(RuntimeError, match="Set it to None"):
                clipper.clip(optimizer, scaler)
            master.weight.grad = layer.weight.grad.clone()
        assert clipper.clip(optimizer, scaler).total_norm == 2
        if event == "step":
            scaler.step(optimizer)
        if event != "nothing":
            scaler.update()
    assert weight(master) == -3


def test_an_update_and_an_edit_may_come_before_the_step_and_so_may_a_replacement():
    (layer, optimizer), scaler = zero_layer(), growing()
    clipper = Clipper(layer, Norm(9))
    scaler.scale(layer(ONES).sum()).backward()
    clipper.clip(optimizer, scaler), scaler.update(), layer.weight.grad.mul_(2)
    assert clipper.clip(optimizer, scaler).total_norm == 4
    layer.weight.grad = layer.weight.grad * 2
    scaler.step(optimizer)
    assert weight(layer) == -4


def test_the_user_may_replace_gradients_after_their_own_unscaling():
    (layer, optimizer), scaler = zero_layer(), growing()
    clipper = Clipper(layer, Norm(9))
    for _ in range(2):
        scaler.scale(layer(ONES).sum()).backward()
        scaler.unscale_(optimizer)
        layer.weight.grad = layer.weight.grad * 2
        clipper.step(optimizer, scaler), optimizer.zero_grad()
    assert weight(layer) == -4


def test_the_users_own_unscaling_outlasts_another_optimizers_update():
    scaler = growing()
    a, b, first, second = two_layers(scaler)
    clipper = Clipper(a, Norm(9))
    scaler.unscale_(second)
    clipper.step(first, scaler)
    assert Clipper(b, Norm(9)).step(second, scaler).total_norm == 2


@on_ranks(2)
def test_a_gradient_that_ddp_brings_from_another_rank_is_new_after_a_dropped_step():
    class Branches(nn.ModuleList):
        def forward(self, both):
            return sum(layer(ONES).sum() for layer in self[: 1 + both])

    model = DistributedDataParallel(Branches(zero_layer()[0] for _ in range(2)), find_unused_parameters=True)
    optimizer, clipper, scaler = torch.optim.SGD(model.parameters(), 1), Clipper(model, Norm(9)), growing()
    for both, square in [(True, 8), (torch.distributed.get_rank() == 0, 5)]:
        optimizer.zero_grad()
        scaler.scale(model(both)).backward()
        assert clipper.clip(optimizer, scaler).total_norm.item() == pytest.approx(square**0.5)


@on_ranks(2)
def test_the_scalers_step_skips_every_shard_after_a_call_without_the_optimizer(backend):
    for clipped, culprit in [("all", 0), ("all", 1), ("a part", 0), ("a part", 1), ("a part", None)]:
        model, scaler = fsdp2(mlp().to(device())), GradScaler(device().type, init_scale=8)
        optimizer, before = torch.optim.SGD(model.parameters(), 1), weights(model)
        scaler.scale(loss(model, batch(0, 0))).backward()
        if torch.distributed.get_rank() == culprit:
            overflow(model[2])
        Clipper(model if clipped == "all" else model[0], Norm(1)).clip(scaler=scaler)
        scaler.step(optimizer), scaler.update()
        assert all(map(torch.equal, weights(model), before)) == (culprit is not None)
        assert scaler.get_scale() == (8 if culprit is None else 4)


@on_ranks(1)
def test_a_sharded_scaler_steps_and_skips_fused_adam_beside_an_unclipped_optimizer():
    for given in ("the optimizer", "no optimizer", "no optimizer, after unscale_"):
        (a, _), (b, second), scaler = zero_layer(), zero_layer(), ShardedGradScaler("cpu", init_scale=8)
        first, clipper = torch.optim.AdamW(a.parameters(), 1, weight_decay=0, fused=True), Clipper(a, Norm(1))
        for factor in (1, math.inf):
            a.zero_grad(), b.zero_grad()
            scaler.scale(factor * a(ONES).sum() + b(ONES).sum()).backward()
            if "unscale_" in given:
                scaler.unscale_(first)
            clipper.clip(first if given == "the optimizer" else (), scaler)
            scaler.step(first), scaler.step(second), scaler.update()
        assert (weight(a), weight(b), scaler.get_scale()) == (-1, -2, 4)


def test_a_scaler_asks_for_no_float64_on_a_device_that_lacks_it():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.device.type == "mps":
                dtypes.add(result.dtype)
            return result

    dtypes = set()
    with FakeTensorMode(allow_non_fake_inputs=True):
        param, scaler = nn.Parameter(torch.empty(3, device="mps")), GradScaler("mps")
        param.grad = scaler.scale(torch.empty(3, device="mps"))
        with Recorder():
            Clipper(param, Norm(1)).clip(torch.optim.SGD([param], 1), scaler)
    assert torch.float32 in dtypes and torch.float64 not in dtypes


@pytest.mark.parametrize("scaled", [False, True])
def test_an_ordinary_step_runs_no_pass_scans_no_heap_and_puts_on_no_hook(scaled, monkeypatch):
    (layer, optimizer), scaler = zero_layer(), GradScaler("cpu", enabled=scaled)
    clipper = Clipper(layer, Norm(9))
    for call in ("step", "clip", "step"):
        optimizer.zero_grad()
        scaler.scale(layer(ONES).sum()).backward()
        with monkeypatch.context() as patch:
            patch.setattr(gc, "get_objects", None), patch.setattr(torch.autograd, "backward", None)
            getattr(clipper, call)(optimizer, scaler)
    assert weight(layer) == -2 and not layer.weight._backward_hooks
