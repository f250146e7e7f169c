"""A `Clipper` touches only what it was given, and slips on those objects raise."""

import copy
import functools
import gc
import inspect
import logging
import pickle
import threading
import time
import types

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.amp import GradScaler
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.utils.checkpoint import checkpoint

from distclip import Clipper, Norm
from distclip._kernels import HostCopy
from distclip._microbatches import outliers, passes
from marks import compiles
from models import mesh
from optimizers import NANS, ONES, in_accelerate, weight, zero_layer
from ranks import on_ranks

alone = on_ranks(1)  # Other tests' clippers may still be alive in this process.


def patches():
    return {
        "scale": hasattr(GradScaler.scale, "__wrapped__"),
        "optimizers": bool(_global_optimizer_pre_hooks),
        "autograd": torch.autograd._engine_run_backward is not torch.autograd.graph._engine_run_backward,
    }


def patched():
    return {name for name, is_on in patches().items() if is_on}


@alone
def test_each_patch_lasts_as_long_as_the_docs_say():
    layer, optimizer = zero_layer()
    clipper = Clipper(layer, Norm(9))
    assert patched() == {"scale"}
    layer(ONES).sum().backward()
    clipper.step(optimizer)
    assert patched() == set()
    clipper.clip()
    assert patched() == {"optimizers"}
    clipper.clip(optimizer)
    assert patched() == set()
    dropping = Clipper(layer, Norm(9), drop_outliers=True)
    assert patched() == {"scale", "autograd"}
    del dropping
    assert patched() == set()


def test_only_a_scaler_of_our_model_is_noticed_and_it_is_let_go_with_the_clipper():
    (layer, _), (other, _), ours, theirs = zero_layer(), zero_layer(), GradScaler("cpu"), GradScaler("cpu")
    clipper = Clipper(layer, Norm(9))
    ours.scale(layer(ONES).sum()), theirs.scale(other(ONES).sum())
    assert "step" in vars(ours) and "step" not in vars(theirs)
    del clipper
    assert "step" not in vars(ours)


def test_a_forgotten_scaler_is_noticed_behind_reentrant_checkpointing_and_in_a_later_step():
    (layer, optimizer), scaler = zero_layer(), GradScaler("cpu")
    clipper = Clipper(layer, Norm(9))
    for _ in range(2):
        optimizer.zero_grad()
        scaler.scale(checkpoint(layer, ONES.clone().requires_grad_(), use_reentrant=True).sum()).backward()
        with pytest.raises(RuntimeError, match="Pass the scaler"):
            clipper.step(optimizer)
        clipper.step(optimizer, scaler)
    assert weight(layer) == -2


class Unreadable(nn.Parameter):
    @property
    def grad(self):
        raise AssertionError("distclip has read a gradient that it was not given")


def test_no_other_optimizers_gradient_is_read():
    (layer, optimizer), scaler = zero_layer(), GradScaler("cpu")
    clipper = Clipper(layer, Norm(9), history=1, by_rank=True, drop_outliers=True)

    class Idle(torch.optim.Optimizer):
        def step(self):
            pass

    other = Idle([Unreadable(torch.ones(1))], {})
    for _ in range(2):
        optimizer.zero_grad()
        scaler.scale(layer(ONES).sum()).backward()
        clipper.clip(scaler=scaler), other.step(), scaler.step(optimizer), scaler.update()
    assert weight(layer) == -2


@pytest.mark.parametrize("options", [{}, {"history": 1, "by_rank": True, "drop_outliers": True}])
@alone
def test_threads_train_side_by_side_with_and_without_clippers(options):
    def train(layer, optimizer, clipper):
        scaler = GradScaler("cpu", init_scale=8, growth_interval=50)
        for _ in range(200):
            optimizer.zero_grad()
            scaler.scale(layer(ONES).sum()).backward()
            clipper.step(optimizer, scaler) if clipper else (scaler.step(optimizer), scaler.update())

    pairs = [zero_layer() for _ in range(3)]
    clippers = [Clipper(pairs[0][0], Norm(9), **options), Clipper(pairs[1][0], Norm(9), **options), None]
    threads = [
        threading.Thread(target=train, args=(*pair, clipper)) for pair, clipper in zip(pairs, clippers, strict=True)
    ]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert [weight(layer) for layer, _ in pairs] == [-200] * 3


def test_finished_trials_are_not_read_in_later_passes():
    class Counted(nn.Linear):
        reads = 0

        def parameters(self, recurse=True):
            Counted.reads += 1
            return super().parameters(recurse)

    old, scaler = Counted(4, 1), GradScaler("cpu")
    optimizer, clipper = torch.optim.SGD(old.parameters()), Clipper(old, Norm(9), history=1, by_rank=True)
    scaler.scale(old(ONES).sum()).backward()
    clipper.step(optimizer, scaler)
    reads = []
    for _ in range(20):
        GradScaler("cpu").scale(zero_layer()[0](ONES).sum()).backward()
        reads.append(Counted.reads)
    assert reads[-1] == reads[10]


@compiles
def test_other_code_compiles_and_fakes_beside_every_patch(fresh_compiler):
    class Sign(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            self.param_groups[0]["params"][0].sub_(1)

    (layer, _), (other, _) = zero_layer(), zero_layer()
    clipper = Clipper(layer, Norm(9), drop_outliers=True)
    layer(ONES).sum().backward()
    clipper.clip(), layer(ONES).sum().backward(), layer.weight.grad.mul_(2)
    optimizer = Sign(other.parameters(), {})
    torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True)()
    with FakeTensorMode():
        nn.Linear(3, 3)(torch.randn(2, 3)).sum().backward()
    assert weight(other) == -1


def test_the_wrappers_pass_arguments_attributes_and_signatures_on():
    class Scaler(GradScaler):
        def unscale_(self, optimizer, note=None):
            super().unscale_(optimizer)
            return note

    class Optimizer(torch.optim.SGD):
        def step(self, closure=None, step=None):
            return step, closure and closure.func

    layer, scaler = zero_layer()[0], Scaler("cpu")
    optimizer, clipper = Optimizer(layer.parameters()), Clipper(layer, Norm(9))
    for _ in range(2):
        optimizer.zero_grad()
        scaler.scale(layer(ONES).sum()).backward()
        assert scaler.unscale_(optimizer=optimizer, note=5) == 5
        clipper.clip(optimizer, scaler)
        assert scaler.step(optimizer, step=3) == (3, None)
        scaler.update()
    assert optimizer.step(functools.partial(print)) == (None, print)
    assert [*inspect.signature(optimizer.step).parameters] == ["closure", "step"]


def test_a_wrapped_step_still_looks_like_a_bound_method():
    layer, optimizer = zero_layer()
    layer(ONES).sum().backward()
    Clipper(layer, Norm(9)).clip(optimizer)
    assert (optimizer.step.__self__, optimizer.step.__name__) == (optimizer, "step")


def test_an_optimizers_own_attribute_named_found_inf_is_left_alone():
    class Counting(torch.optim.Optimizer):
        def step(self):
            self.found_inf += 1

    layer = zero_layer()[0]
    counting = Counting(layer.parameters(), {})
    counting.found_inf = 0
    layer(ONES).sum().backward()
    Clipper(layer, Norm(9)).step(counting)
    assert counting.found_inf == 1


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, lambda scaler: pickle.loads(pickle.dumps(scaler))])
def test_a_copy_of_a_scaler_shows_no_trace_of_a_clipper(copied):
    (layer, optimizer), scaler = zero_layer(), GradScaler("cpu")
    scaler.scale(layer(ONES).sum()).backward()
    Clipper(layer, Norm(9)).step(optimizer, scaler)
    twin, (layer, optimizer) = copied(scaler), zero_layer()
    assert vars(twin).keys() == vars(GradScaler("cpu")).keys()
    clipper = Clipper(layer, Norm(9))
    twin.scale(layer(ONES).sum()).backward()
    with pytest.raises(RuntimeError, match="Pass the scaler"):
        clipper.step(optimizer)


# Slips


def test_a_step_that_is_left_before_the_clippers_is_refused_also_without_a_limit():
    layer, optimizer = zero_layer()
    clipper = Clipper(layer, Norm(None))
    with pytest.raises(RuntimeError, match="take the only step"):
        for _ in range(2):
            optimizer.zero_grad()
            layer(ONES).sum().backward()
            optimizer.step(), clipper.step(optimizer)
    assert weight(layer) == -3


@pytest.mark.parametrize("limit", [1, float("inf")])
@pytest.mark.parametrize("order", ["before", "after", "replayed"])
def test_accelerates_function_refuses_a_limit_after_the_step_without_a_scaler(order, limit):
    pytest.importorskip("accelerate")
    from distclip.integrations.accelerate import clip_grad_norm_

    layers, optimizers = zip(zero_layer(), zero_layer(), strict=True)
    optimizers, accelerator = in_accelerate(optimizers, None)

    def train():
        for step in range(3):
            for layer in layers:
                if order == "replayed" and step:
                    layer.weight.grad.data.fill_(1)
                else:
                    layer.zero_grad(), layer(ONES).sum().backward()
            calls = [functools.partial(clip_grad_norm_, accelerator, layer, limit) for layer in layers]
            steps = [optimizer.step for optimizer in optimizers]
            [action() for action in (steps + calls if order == "after" else calls + steps)]

    if order == "after" and limit == 1:
        with pytest.raises(RuntimeError, match="Clip between backward"):
            train()
    else:
        train()
        assert [weight(layer) for layer in layers] == [-1.5 if limit == 1 else -3] * 2


@pytest.mark.parametrize("inputs", [ONES, NANS])
@pytest.mark.parametrize("left", ["step", "step with a closure", "an earlier reference", "scaler.step"])
def test_a_step_that_is_left_after_the_clippers_is_refused(left, inputs):
    (layer, optimizer), scaler = zero_layer(), GradScaler("cpu", enabled=left == "scaler.step")
    clipper, earlier = Clipper(layer, Norm(9)), optimizer.step
    scaler.scale(layer(inputs).sum()).backward()
    clipper.step(optimizer, scaler)
    with pytest.raises(RuntimeError, match="already stepped"):
        {"step with a closure": lambda: optimizer.step(lambda: None), "an earlier reference": earlier}.get(
            left, lambda: scaler.step(optimizer)
        )()
    optimizer.zero_grad(set_to_none=False)
    scaler.scale(layer(ONES).sum()).backward()
    scaler.step(optimizer)
    assert weight(layer) == (-2 if inputs is ONES else -1)


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("how", ["with the optimizer", "bare", "under a scaler", "only measuring"])
def test_a_call_after_the_step_is_refused_if_it_has_a_limit(how, set_to_none):
    (layer, optimizer), scaler = zero_layer(), GradScaler("cpu", enabled="scaler" in how)
    clipper = Clipper(layer, Norm(None if "measuring" in how else 1))

    def train():
        for _ in range(3):
            layer.zero_grad(set_to_none=set_to_none)
            scaler.scale(layer(ONES).sum()).backward()
            scaler.step(optimizer), scaler.update()
            clipper.clip(() if how == "bare" else optimizer)

    if "measuring" in how:
        train()
        assert weight(layer) == -3
    else:
        with pytest.raises(RuntimeError, match="Clip between backward"):
            train()


@pytest.mark.parametrize("call", ["step", "clip", "bare clip"])
def test_a_replayed_loop_goes_on(call):
    layer, optimizer = zero_layer()
    clipper = Clipper(layer, Norm(1))
    layer(ONES).sum().backward()
    for _ in range(4):
        layer.weight.grad.data.fill_(1)  # Like a CUDA graph's replay, this leaves no trace.
        if call == "step":
            clipper.step(optimizer)
        else:
            clipper.clip(() if "bare" in call else optimizer), layer.weight.grad.mul_(1), optimizer.step()
    assert weight(layer) == -2


def test_a_clipper_that_is_kept_for_the_next_fold_is_refused():
    def fold(layer):
        extra = nn.Parameter(torch.ones(()))
        (layer(ONES).sum() + extra).backward()
        clipper.step(torch.optim.SGD([layer.weight, extra], 1))

    first, second = zero_layer()[0], zero_layer()[0]
    clipper = Clipper(first, Norm(1))
    fold(first)
    with pytest.raises(ValueError, match="next fold"):
        fold(second)
    assert (weight(first), weight(second)) == (-0.5, 0)


@pytest.mark.filterwarnings("ignore")
def test_parameters_that_step_in_the_backward_pass_are_refused():
    (marked, _), (hooked, optimizer) = zero_layer(), zero_layer()
    early = Clipper(marked, Norm(1))
    _apply_optimizer_in_backward(torch.optim.SGD, marked.parameters(), {"lr": 1})
    hooked.weight.register_post_accumulate_grad_hook(lambda _: (optimizer.step(), optimizer.zero_grad(), None)[2])
    hooked(ONES).sum().backward()
    for call in (lambda: Clipper(marked, Norm(1)), early.clip, Clipper(hooked, Norm(1)).clip):
        with pytest.raises(ValueError, match="steps during the backward pass"):
            call()


# Passes that are zeroed and never used


@pytest.mark.parametrize("kernels", ["auto", "foreach"])
@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("size", [0.01, 100])
def test_a_generators_passes_teach_count_and_log_nothing(size, set_to_none, kernels, monkeypatch, caplog):
    monkeypatch.setenv("DISTCLIP_KERNELS", kernels)
    critic, optimizer = zero_layer()
    clipper = Clipper(critic, Norm(None), drop_outliers=True, history=1, by_rank=True)
    for own in [1] * 30 + [2.9, 4]:
        assert not caplog.records
        optimizer.zero_grad(set_to_none=set_to_none)
        (own * critic(ONES).sum()).backward()
        assert clipper.step(optimizer).skipped == (own == 4)
        assert clipper.history.by_rank() == pytest.approx([2 * own])
        for _ in range(3):
            (size * critic(ONES).sum()).backward()
    assert clipper.metrics()["dropped"] == len(caplog.records) == 1


def test_a_clipper_judges_nothing_once_its_optimizer_steps_without_it(caplog):
    layer, optimizer = zero_layer()
    clipper, kept = Clipper(layer, Norm(None), drop_outliers=True), []
    for size, is_called in [(1, True)] * 20 + [(50, False)] * 3 + [(1, True), (50, True)]:
        optimizer.zero_grad()
        (size * layer(ONES).sum()).backward()
        kept.append(bool(layer.weight.grad.any()))
        if is_called and len(kept) == 24:
            with pytest.warns(UserWarning, match="did not see"):
                clipper.step(optimizer)
        else:
            clipper.step(optimizer) if is_called else optimizer.step()
    assert kept[20:] == [False, True, True, True, False] and len(caplog.records) == 2


@pytest.mark.parametrize("by_a_property", [False, True])
@on_ranks(2)
def test_no_rank_is_named_where_the_graph_reduces_the_gradients(by_a_property):
    def gathered(param):
        return param.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial("avg")])

    model = nn.Module()
    model.weight = nn.Parameter(distribute_tensor(torch.ones(4), mesh(dp=2), [Shard(0)]))
    if by_a_property:  # As in a compiled SimpleFSDP model, whose graph shows no redistribution.
        model.__class__ = type(
            "Simple", (nn.Module,), {"weight": property(lambda self: self._parameters["weight"].to_local())}
        )
    clipper = Clipper(model, Norm(1), history=1, by_rank=True)
    (model.weight if by_a_property else gathered(model.weight)).sum().backward()
    clipper.clip()
    assert "No rank can be named" in clipper.history.explain(by_rank=True)


# Stand-ins for an accelerator


def test_a_hook_in_one_of_autograds_threads_finds_its_own_pass(monkeypatch):
    """Another thread has begun a pass later, and the hook's thread has begun none."""
    layer = zero_layer()[0]
    _clipper, found = Clipper(layer, Norm(1), history=1, by_rank=True), []

    def in_a_device_thread(grad):
        monkeypatch.setitem(passes._by_thread, -1, passes.Pass([], accumulates=False, thread=-1))
        monkeypatch.setattr(passes, "threading", types.SimpleNamespace(get_ident=lambda: -2))
        found.append(passes.current_pass().outputs[0])

    layer.weight.register_hook(in_a_device_thread)
    loss = layer(ONES).sum()
    loss.backward()
    assert found[0] is loss


def test_a_device_that_never_answers_does_not_hold_up_the_exit(monkeypatch, caplog):
    monkeypatch.setattr(outliers, "_PATIENCE_AT_THE_END", 0.05)
    monkeypatch.setattr(HostCopy, "has_arrived", lambda copy: False)
    monkeypatch.setattr(HostCopy, "lists", lambda copy: time.sleep(1000))
    layer = zero_layer()[0]
    clipper = Clipper(layer, Norm(1), drop_outliers=True)
    layer(ONES).sum().backward()
    clipper.clip()
    log = clipper._outliers._log
    with caplog.at_level(logging.WARNING):
        del clipper
        gc.collect()
    assert len(log._in_flight) == 1
