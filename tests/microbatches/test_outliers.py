"""`drop_outliers`, against its formula and beside a twin whose bad passes have a weight of zero."""

import contextlib
import copy
import functools
import gc
import logging
import math
import pickle
import random
import statistics
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.amp import GradScaler
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import distclip
from distclip import Clipper, Norm, Split, Topology, read_records
from distclip._history.writer import writer
from distclip._kernels import HostCopy
from marks import compiles, gloo_pipelines, torch_at_least
from messages import collectives
from models import WRAPPERS, TiedNet, batch, fsdp1, fsdp2, mesh, mlp
from oracle import local
from ranks import device, on_ranks

ONE = torch.ones(1)


class Scalars(nn.Module):
    """A pass makes the gradients `sizes`, one scalar after the other."""

    def __init__(self, count=3):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros((), dtype=torch.float64) for _ in range(count))

    def forward(self, sizes):
        total = 0
        for weight, size in zip(self.weights[::-1], sizes[::-1], strict=True):  # Autograd runs the last node first.
            total = total + weight * size
        return total

    def gradients_of(self, sizes, clipper=None):
        self.zero_grad()
        self(sizes).backward()
        if clipper is not None:
            clipper.clip()
        return [weight.grad.item() for weight in self.weights]


def warmed_up(model=None, run=lambda model: model([1, 0, 0]), **options):
    model = model or Scalars()
    clipper = Clipper(model, Norm(None), **{"drop_outliers": True} | options)
    for _ in range(20):
        run(model).backward()
    clipper.clip(), model.zero_grad()
    return model, clipper


class Formula:
    """The limit, as docs/debugging.md states it."""

    def __init__(self, ratio):
        self.ratio, self.first, self.limit = ratio, [], None

    def keeps(self, norm):
        return self.limit is None or (math.isfinite(norm) and norm <= self.limit)

    def learn(self, norm):
        if not 0 < norm < math.inf:
            return
        if self.limit is not None:
            if self.keeps(norm):
                self.variance += 0.02 * (
                    min(abs(math.log(norm / self.usual)), math.log(self.width)) ** 2 - self.variance
                )
            self.usual += 0.05 * (min(norm, self.ratio * self.usual) - self.usual)
        elif len(self.first) == 19:
            self.usual = statistics.median([*self.first, norm])
            self.variance = (1.5 * statistics.median(abs(math.log(n / self.usual)) for n in [*self.first, norm])) ** 2
        else:
            return self.first.append(norm)
        self.width = max(self.ratio, math.exp(4 * math.sqrt(self.variance)))
        self.limit = self.width * self.usual


@pytest.mark.parametrize("kernels", ["auto", "foreach"])
@pytest.mark.filterwarnings("ignore:.* steps in a row")
@pytest.mark.parametrize("setting", [True, 1.5, "10", math.inf])
def test_random_passes_follow_the_formula(setting, kernels, monkeypatch):
    monkeypatch.setenv("DISTCLIP_KERNELS", kernels)
    rng, formula, model = random.Random(0), Formula(3 if setting is True else float(setting)), Scalars()
    clipper, dropped = Clipper(model, Norm(None), drop_outliers=setting), 0
    for _ in range(300):
        sizes = [
            rng.choices([1, 4, 40, math.nan, math.inf], [60, 3, 2, 1, 1])[0] * rng.uniform(0.7, 1) for _ in range(3)
        ]
        sizes = [0.0] * 3 if rng.random() < 0.1 else sizes
        kept = [formula.keeps(math.hypot(*sizes[: place + 1])) for place in range(3)]
        expected = [size if keep else 0 for size, keep in zip(sizes, kept, strict=True)]
        assert model.gradients_of(sizes, clipper) == pytest.approx(expected, rel=0, abs=0, nan_ok=True)
        formula.learn(math.hypot(*sizes))
        dropped += not kept[-1]
    assert clipper.metrics()["dropped"] == dropped > 10 and clipper.metrics()["dropped"] == 0


def dropped_of(sizes):
    model = Scalars(1)
    clipper = Clipper(model, Norm(None), drop_outliers=True)
    kept = [model.gradients_of([size], clipper)[0] for size in sizes]
    assert clipper.metrics()["dropped"] == kept.count(0)
    return [place for place, size in enumerate(kept) if not size]


def test_uneven_passes_widen_the_limit_and_no_first_pass_sets_it():
    rng = random.Random(1)
    assert dropped_of([rng.lognormvariate(0, 0.6) if place != 250 else 200 for place in range(300)]) == [250]
    assert dropped_of([1e4] + [1] * 24 + [4]) == dropped_of([1e-4] + [1] * 24 + [4]) == [25]


def test_each_kind_of_pass_has_its_own_limit_however_many_there_are():
    model = Scalars(40)
    clipper = Clipper(model, Norm(None), drop_outliers=True)
    for factor in [1] * 21 + [10]:
        model.zero_grad()
        for place, weight in enumerate(model.weights):
            (weight * factor * 2.0**place).backward()
        clipper.clip()
    assert [bool(weight.grad) for weight in model.weights] == [False] * 40
    assert clipper.metrics()["dropped"] == 40


@pytest.mark.parametrize("trains_in", [True, False])
def test_only_passes_in_the_mode_of_the_latest_call_are_judged(trains_in):
    model, clipper = warmed_up(Scalars().train(trains_in))
    assert model.train(not trains_in).gradients_of([100, 0, 0])[0] == 100
    assert model.train(trains_in).gradients_of([100, 0, 0], clipper)[0] == 0 and clipper.metrics()["dropped"] == 1


@pytest.mark.parametrize("other", ["a Clipper", "the function"])
def test_a_later_phase_with_other_clipping_is_left_alone_until_the_next_call(other):
    model, clipper = warmed_up()
    clip = Clipper(model, Norm(None)).clip if other == "a Clipper" else lambda: distclip.clip_grad_norm_(model, 1e9)
    model.gradients_of([1, 0, 0]), clip(), clipper.clip()
    assert model.gradients_of([100, 0, 0])[0] == 0
    clip()
    assert model.gradients_of([100, 0, 0])[0] == 100
    with pytest.warns(UserWarning, match="did not see"):
        clipper.clip()
    assert model.gradients_of([100, 0, 0])[0] == 0


def test_a_drop_is_logged_at_the_call_and_a_slow_devices_when_the_clipper_goes(caplog, monkeypatch):
    model, clipper = warmed_up()
    model.gradients_of([500, 0, 0], clipper)
    assert "number 21" in caplog.text
    monkeypatch.setattr(HostCopy, "has_arrived", lambda copy: False)
    model.gradients_of([500, 0, 0], clipper)
    assert "number 22" not in caplog.text
    monkeypatch.undo()
    del clipper
    assert "number 22" in caplog.text


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Rank 0 has dropped")
def test_a_step_with_nothing_left_is_skipped_and_starts_no_row_of_skips():
    model, clipper = warmed_up()
    optimizer = torch.optim.AdamW(model.parameters(), 1)
    for _ in range(25):
        model.gradients_of([math.nan, 0, 0])
        report = clipper.step(optimizer)
        assert report.skipped and report.finite
    assert not optimizer.state and clipper.skipped_steps == 25
    assert not Clipper(model, Norm(None)).clip().skipped


@pytest.mark.parametrize("how", ["unscale_", "handed on", "given up"])
def test_a_pass_has_its_loss_scale_however_the_script_unscales(how):
    model, scaler = Scalars(1), GradScaler("cpu", init_scale=1024, growth_factor=4, growth_interval=1)
    clipper, optimizer = Clipper(model, Norm(None), drop_outliers=True), torch.optim.SGD(model.parameters(), 0)
    for step, size in enumerate([1] * 23 + [10]):
        optimizer.zero_grad()
        if how == "given up" and step > 15:
            model([size]).backward()
            clipper.step(optimizer)
        elif how == "handed on":
            model([size]).backward(scaler.scale(torch.ones((), dtype=torch.float64)))
            clipper.step(optimizer, scaler)
        else:
            scaler.scale(model([size])).backward()
            scaler.unscale_(optimizer), clipper.clip(optimizer), scaler.step(optimizer), scaler.update()
        assert model.weights[0].grad == (size == 1)


@pytest.mark.long
@compiles
@pytest.mark.parametrize("with_autograd", [False, True])
def test_a_compiled_function_may_hold_the_backward_pass(with_autograd, fresh_compiler):
    layer = nn.Linear(4, 1)
    clipper = Clipper(layer, Norm(None), drop_outliers=True)
    with torch._dynamo.config.patch(compiled_autograd=with_autograd):
        compiled = torch.compile(lambda inputs: layer(inputs).square().sum().backward(), backend="aot_eager")
        for size in [1] * 22 + [1e3]:
            layer.zero_grad()
            compiled(torch.full((4,), float(size)))
            assert bool(clipper.clip().total_norm) == (size == 1)


def test_a_hook_on_another_stream_waits_for_the_one_before(monkeypatch):
    """Autograd runs each hook on its operation's stream. These stand in for CUDA's."""

    class Stream:
        def wait_stream(self, other):
            waits.append((self, other))

    monkeypatch.setenv("DISTCLIP_KERNELS", "foreach")
    model, _clipper = warmed_up()
    waits, main, side = [], Stream(), Stream()
    streams = iter([main, main, side, side, main])  # at the start, at each leaf, and at the end
    monkeypatch.setattr("distclip._microbatches.outliers.current_stream", lambda device: next(streams))
    model.gradients_of([1, 0, 0])
    assert waits == [(side, main), (main, side)]


def test_the_option_is_off_by_default_and_checked():
    model = Scalars()
    assert "dropped" not in Clipper(model, Norm(1)).metrics() and not model.weights[0]._backward_hooks
    for wrong in (1, 0, -2, math.nan, "yes", [3]):
        with pytest.raises((ValueError, TypeError), match="drop_outliers"):
            Clipper(model, Norm(1), drop_outliers=wrong)
    with pytest.raises(ValueError, match="drop_outliers watches the model's passes"):
        Clipper(model.parameters(), Norm(1), drop_outliers=True)


def test_each_module_has_its_own_usual_norm_and_a_pass_counts_once():
    small, large = Scalars(1), Scalars(1)
    clipper = Clipper([small, large], Norm(None), drop_outliers=True)
    for sizes, expected in [((1, 100), (1, 100))] * 20 + [((10, 100), (0, 100)), ((10, 1000), (0, 0))]:
        small.zero_grad(), large.zero_grad()
        (small(sizes[:1]) + large(sizes[1:])).backward()
        clipper.clip()
        assert (small.weights[0].grad, large.weights[0].grad) == expected
    assert clipper.metrics()["dropped"] == 2


def test_a_drop_is_logged_and_explained_with_the_norm_from_before_it(caplog):
    model, clipper = warmed_up(history=4, by_rank=True)
    model([1, 0, 0]).backward(), model([0, 300, 400]).backward()
    with caplog.at_level(logging.WARNING, "distclip"):
        assert clipper.clip().total_norm == 1
    assert [(each.levelname, each.getMessage()) for each in caplog.records] == [
        ("WARNING", "Rank 0 dropped its backward pass number 22: the gradient norm was 500, and the limit 3.")
    ]
    assert clipper.history.by_rank(1) == pytest.approx([math.hypot(1, 500)])
    assert "dropped" in clipper.history.explain(1) and "dropped" not in clipper.history.explain(0)


def test_the_log_waits_for_a_slow_device_only_when_metrics_are_read(caplog, monkeypatch):
    model, clipper = warmed_up()
    monkeypatch.setattr(HostCopy, "has_arrived", lambda copy: False)
    with caplog.at_level(logging.WARNING, "distclip"):
        model.gradients_of([500, 0, 0]), clipper.clip()
        assert not caplog.records
        assert clipper.metrics()["dropped"] == 1
    assert "the gradient norm was 500" in caplog.text


def test_twenty_drops_in_a_row_warn_and_nineteen_do_not():
    model, clipper = warmed_up()
    for size in [math.nan] * 19 + [1] + [math.nan] * 19:
        model.gradients_of([size, 0, 0]), clipper.clip()
    with pytest.warns(UserWarning, match="Rank 0 has dropped 20 backward passes in a row.*Look for NaN"):
        model.gradients_of([math.nan, 0, 0]), clipper.clip()


def test_the_loss_scale_is_taken_out_from_the_first_pass_on_and_an_overflow_lowers_it():
    model, scaler = Scalars(), GradScaler("cpu", init_scale=1024, growth_factor=8, growth_interval=1)
    clipper, optimizer = Clipper(model, Norm(None), drop_outliers=True), torch.optim.SGD(model.parameters(), 0)
    steps = [([[1, 0, 0]] * 20, 20), ([[2.9, 0, 0]], 2.9), ([[1, 0, 0], [4, 0, 0]], 1), ([[9, math.inf, 0]], math.inf)]
    for passes, expected in steps:
        optimizer.zero_grad()
        for sizes in passes:
            scaler.scale(model(sizes)).backward()
        assert clipper.step(optimizer, scaler).total_norm.item() == pytest.approx(expected)
    assert scaler.get_scale() == 1024 * 8**3 / 2 and clipper.metrics()["dropped"] == 1


def test_raising_on_nan_still_raises_and_drops_what_is_finite():
    model, clipper = warmed_up(on_nonfinite="raise")
    assert model.gradients_of([100, 0, 0]) == [0, 0, 0]
    model([math.nan, 0, 0]).backward()
    with pytest.raises(RuntimeError, match="non-finite"):
        clipper.clip()
    assert clipper.metrics()["dropped"] == 1


def test_autograd_grad_is_neither_judged_nor_changed_and_its_gradients_warn():
    model, clipper = warmed_up()
    for _ in range(30):
        grads = torch.autograd.grad(model([100, 0, 0]), [*model.parameters()])
    assert (
        grads[0] == 100 and model.gradients_of([10, 0, 0], clipper) == [0, 0, 0] and clipper.metrics()["dropped"] == 1
    )
    clipper.clip(), clipper.clip(), model.zero_grad(set_to_none=False), clipper.clip()
    model.weights[0].grad += torch.autograd.grad(model([100, 0, 0]), model.weights[0])[0]
    with pytest.warns(UserWarning, match="did not see the backward pass"):
        clipper.clip()


def test_assigned_gradients_warn():
    model, clipper = warmed_up()
    model.weights[0].grad = torch.ones((), dtype=torch.float64)
    with pytest.warns(UserWarning, match="did not see the backward pass"):
        clipper.clip()


def test_a_pass_that_raised_does_not_count_against_the_next():
    model, _ = warmed_up()
    hook = model.weights[1].register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model([100, 1, 0]).backward()
    hook.remove()
    assert model.gradients_of([1, 1, 1]) == [1, 1, 1]


@pytest.mark.parametrize("kernels", ["auto", "foreach"])
def test_a_gradient_that_another_tensor_gets_too_is_not_changed(kernels, monkeypatch):
    monkeypatch.setenv("DISTCLIP_KERNELS", kernels)
    before, after = (torch.zeros(1, requires_grad=True) for _ in range(2))
    model, _ = warmed_up(nn.ParameterList([torch.zeros(1)]), lambda model: model[0].sum())
    ((before * 1 + model[0] + after) * 100).backward(ONE)  # The first product gets the gradient after the hook.
    assert (before.grad, model[0].grad, after.grad) == (100, 0, 100)


@pytest.mark.parametrize("kernels", ["auto", "foreach"])
def test_a_sound_run_keeps_its_bits_and_its_gradients_strides(kernels, monkeypatch):
    monkeypatch.setenv("DISTCLIP_KERNELS", kernels)
    runs = []
    for drops in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(288, 256))
        model.to(memory_format=torch.channels_last)
        clipper, optimizer = Clipper(model, Norm(1), drop_outliers=drops), torch.optim.AdamW(model.parameters())
        for _ in range(24):
            optimizer.zero_grad()
            with torch.autocast("cpu"):
                model(torch.randn(4, 3, 8, 8)).float().square().mean().backward()
            clipper.step(optimizer)
        runs.append([(param.detach(), param.grad) for param in model.parameters()])
    torch.testing.assert_close(*runs, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("kernels", ["auto", "foreach"])
def test_a_sparse_gradient_is_dropped_and_stays_sparse(kernels, monkeypatch):
    monkeypatch.setenv("DISTCLIP_KERNELS", kernels)
    model, clipper = warmed_up(nn.Embedding(3, 2, sparse=True), lambda model: model(torch.tensor([1])).sum())
    for rows, factor in [([0], math.nan), ([2] * 4, 1), ([1, 1], 1)]:  # Four repeats have four times the norm.
        (model(torch.tensor(rows)).sum() * factor).backward()
    clipper.clip()
    assert model.weight.grad.is_sparse and model.weight.grad.to_dense().tolist() == [[0, 0], [2, 2], [0, 0]]
    assert clipper.metrics()["dropped"] == 2


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_parts_belong_to_one_pass(reentrant):
    def nested(model, sizes):
        def part(place):
            return lambda total: total + model.weights[place] * sizes[place]

        total = checkpoint(part(2), torch.zeros((), requires_grad=True), use_reentrant=reentrant)
        return checkpoint(
            lambda total: checkpoint(part(0), part(1)(total), use_reentrant=reentrant), total, use_reentrant=reentrant
        )

    model = Scalars()
    clipper = Clipper(model, Norm(None), drop_outliers=True)
    for sizes, expected in [([1, 1, 1],) * 2] * 19 + [([9, 0, 0],) * 2, ([3, 3, 4], [3, 3, 0]), ([9, 1, 1], [0] * 3)]:
        model.zero_grad()
        nested(model, sizes).backward()
        clipper.clip()
        assert [weight.grad for weight in model.weights] == expected
    assert clipper.metrics()["dropped"] == 2


def test_a_copy_learns_again_and_nothing_is_kept_alive():
    model, clipper = warmed_up(drop_outliers=5)
    for twin, its_clipper in (copy.deepcopy((model, clipper)), pickle.loads(pickle.dumps((model, clipper)))):
        assert [twin.gradients_of([size, 0, 0], its_clipper)[0] for size in [100] * 20 + [450, 999]][-3:] == [
            100,
            450,
            0,
        ]
        assert its_clipper.metrics()["dropped"] == 1
    assert clipper.state_dict().keys() == Clipper(model, Norm(None)).state_dict().keys()
    alive = [weakref.ref(clipper), weakref.ref(model), weakref.ref(model.weights[0])]
    gc.disable()
    try:
        del clipper
        assert model.gradients_of([100, 0, 0])[0] == 100
        del model
        assert [reference() for reference in alive] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize("scaled", [False, True])
def test_a_device_is_not_read_and_gets_five_operations_for_each_tensor(scaled):
    """Meta tensors have no values, so a read on the host would raise."""

    class Counter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.count += isinstance(result, torch.Tensor) and not function.is_view
            return result

    def operations(tensors, **options):
        model, scaler = nn.ParameterList(torch.empty(4, device="meta") for _ in range(tensors)), GradScaler("meta")
        clipper = Clipper(model, Norm(1), history=2, **options)
        scaler.scale(model[0])
        for _ in range(2):
            model.zero_grad()
            with Counter() as counter:
                sum((param * 2).sum() for param in model).backward()
            clipper.clip(scaler=scaler if scaled else None)
            scaler.update(8.0)
        return counter.count

    def for_each_tensor(**options):
        return (operations(20, **options) - operations(10, **options)) / 10

    base = for_each_tensor()
    assert for_each_tensor(by_rank=True) == base + 1
    assert for_each_tensor(drop_outliers=True) == for_each_tensor(drop_outliers=True, by_rank=True) == base + 5


def _factor(step, part):
    """The last rank's first pass is bad in two steps, and rank 0's last pass in one."""
    bad = {(10, 0): 1000.0, (11, 0): math.nan} if dist.get_rank() == dist.get_world_size() - 1 else {}
    return (bad | ({(12, 1): math.inf} if dist.get_rank() == 0 else {})).get((step, part), 1.0)


def _beside_a_twin(wrap, sync_each=True, reentrant=None, early=False):
    runs = []
    for drops in (True, False):
        model = TiedNet().to(device())
        model.reentrant = reentrant
        model = model if early else wrap(model)
        clipper = Clipper(model, Norm(0.5), drop_outliers=drops)
        model = wrap(model) if early else model
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        for step in range(14):
            optimizer.zero_grad()
            for part in range(2):
                syncs, factor = sync_each or part == 1, _factor(step, part)
                if hasattr(model, "set_requires_gradient_sync"):
                    model.set_requires_gradient_sync(syncs)
                with model.no_sync() if not syncs and hasattr(model, "no_sync") else contextlib.nullcontext():
                    value = (model(batch(2 * step + part, dist.get_rank()).to(device())).float() - 3).square().mean()
                    (value * (factor if drops else float(factor == 1))).backward()
            sent = collectives(functools.partial(clipper.step, optimizer))
        runs.append(([local(param).detach().clone() for param in model.parameters()], sent, clipper.metrics()))
    (ours, our_messages, metrics), (theirs, their_messages, _) = runs
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert metrics["dropped"] == sum(_factor(step, part) != 1 for step in range(14) for part in range(2))
    assert our_messages == their_messages and metrics["skipped"] == 0


def _fsdp1(model, **options):
    model[0] = fsdp1(model[0], nested=False, **options)
    return fsdp1(model, nested=False, **options)


WRAPS = {
    "ddp": functools.partial(DistributedDataParallel, gradient_as_bucket_view=True),
    "fsdp1": _fsdp1,
    "fsdp1_orig_params": functools.partial(_fsdp1, use_orig_params=True),
    "fsdp2": fsdp2,
}


@pytest.mark.parametrize("wrapper", WRAPS)
@on_ranks(2)
def test_the_weights_have_the_bits_of_a_run_without_the_bad_passes(wrapper, backend):
    _beside_a_twin(WRAPS[wrapper], reentrant=True)
    _beside_a_twin(WRAPS[wrapper], sync_each=False, reentrant=False)


@on_ranks(2)
def test_so_they_have_in_mixed_precision_and_from_a_clipper_made_before_sharding(backend):
    _beside_a_twin(functools.partial(fsdp2, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)), early=True)
    _beside_a_twin(functools.partial(_fsdp1, mixed_precision=MixedPrecision(torch.bfloat16, torch.float32)))


@pytest.mark.long
@on_ranks(4)
def test_so_they_have_under_hsdp(backend):
    _beside_a_twin(WRAPPERS["hsdp"][0], sync_each=False)
    _beside_a_twin(functools.partial(_fsdp1, strategy="HYBRID_SHARD"))


@pytest.mark.long
@torch_at_least("2.13", "its compiler cannot trace the package")
@on_ranks(2)
def test_so_they_have_in_a_compiled_model(backend):
    def compiled_block(model):
        model[2].compile(backend="aot_eager")
        return fsdp2(model)

    _beside_a_twin(compiled_block)
    _beside_a_twin(lambda net: torch.compile(DistributedDataParallel(net), backend="aot_eager"))


def _pipeline(name, drops, steps=6, wrap=lambda part: part):
    """Returns this rank's weights and its clipper. The first pipeline has a bad microbatch in the last step."""
    from torch.distributed import pipelining

    torch.manual_seed(0)
    group = mesh(dp=dist.get_world_size() // 2, pp=2).get_group("pp")
    count, rank = 2 if name in ("GPipe", "1F1B") else 4, group.rank()
    parts = [nn.Sequential(nn.Linear(5, 5), nn.Tanh()).to(device()) for _ in range(count)][rank::2]
    clipper = Clipper([*map(wrap, parts)], Norm(1), topology=Topology(pipeline=group), drop_outliers=drops)
    stages = [
        pipelining.PipelineStage(part, rank + 2 * at, count, device(), group=group) for at, part in enumerate(parts)
    ]
    schedule = getattr(pipelining, f"Schedule{name}")(
        stages if count > 2 else stages[0], 4, lambda output, weight: (output * weight).sum()
    )
    optimizer = torch.optim.SGD(nn.ModuleList(parts).parameters(), 0.001)
    for step in range(steps):
        inputs, weights = (3 + batch(step, 0) / 10).to(device()) / 3, torch.ones(4, 1, device=device())
        weights[1] = 1 if step < 5 or dist.get_rank() > 1 else 1000 if drops else 0
        optimizer.zero_grad()
        schedule.step(inputs) if rank == 0 else schedule.step(target=weights)
        clipper.step(optimizer)
    return [local(param) for param in nn.ModuleList(parts).parameters()], clipper


@gloo_pipelines
@on_ranks(2)
def test_each_pipeline_stage_drops_the_bad_microbatch_and_zero_bubble_warns(backend):
    for name, stages in [("GPipe", 1), ("1F1B", 1), ("Interleaved1F1B", 2)]:
        (ours, clipper), (theirs, _) = _pipeline(name, True), _pipeline(name, False)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        assert clipper.metrics()["dropped"] == stages
    with pytest.warns(UserWarning, match="zero-bubble"):
        _pipeline("InterleavedZeroBubble", True, steps=1)


@pytest.mark.slow
@gloo_pipelines
@on_ranks(4)
def test_so_does_a_pipeline_over_fsdp2(backend):
    wrap = functools.partial(fully_shard, mesh=mesh(dp=2, pp=2)["dp"])
    (ours, clipper), (theirs, _) = _pipeline("1F1B", True, wrap=wrap), _pipeline("1F1B", False, wrap=wrap)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert clipper.metrics()["dropped"] == (dist.get_rank() < 2)


@on_ranks(2)
def test_explain_and_the_record_name_the_rank_that_dropped(tmp_path):
    model = DistributedDataParallel(Scalars())
    model, clipper = warmed_up(model, record=tmp_path)
    for size in (1, 1000 if dist.get_rank() == 1 else 1, 1):
        model.zero_grad()
        model([size, 0, 0]).backward()
        clipper.clip()
    line = "Rank 1 dropped 1 backward pass."
    assert (line in clipper.history.explain(2)) == (dist.get_rank() == 1) and line not in clipper.history.explain(3)
    writer().flush()  # Its thread would write a moment later.
    dist.barrier()
    (record,) = read_records(tmp_path)
    assert [line in record.explain(step) for step in range(4)] == [False, False, True, False]


@on_ranks(4)
def test_tensor_parallelism_is_refused_at_once_and_experts_are_not(backend):
    grid = mesh(dp=2, tp=2)

    def parallel():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.LayerNorm(4)).to(device())
        return parallelize_module(model, grid["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})

    by_hand = mlp().to(device())
    for model, topology in [
        (parallel(), None),
        (fully_shard(parallel(), mesh=grid["dp"]), None),
        (DistributedDataParallel(parallel(), device_mesh=grid["dp"]), None),
        (by_hand, Topology(splits=[Split(by_hand[0], grid["tp"], 0)])),
    ]:
        with pytest.raises(ValueError, match=r"drop_outliers.*tensor parallelism"):
            Clipper(model, Norm(1), topology=topology, drop_outliers=True)
    late = nn.Sequential(nn.Linear(4, 4)).to(device())
    clipper = Clipper(late, Norm(1), drop_outliers=True)
    parallelize_module(late, grid["tp"], {"0": ColwiseParallel()})
    with pytest.raises(ValueError, match="tensor parallelism"):
        clipper.clip()

    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.dense = nn.Linear(1, 1, bias=False)
            self.experts = nn.ParameterList([distribute_tensor(torch.ones(2, 4), grid["tp"], [Shard(0)])])

        def forward(self, size):
            return (self.dense(ONE.to(device())).sum() + self.experts[0].to_local().sum()) * size

    model = Mixture().to(device())
    fully_shard(model, mesh=mesh(dp=4), ignored_params={model.experts[0]})
    model, clipper = warmed_up(model, lambda model: model(1))
    model(math.nan if dist.get_rank() == 0 else 1).backward()
    assert local(model.experts[0].grad).unique().tolist() == [dist.get_rank() != 0]
    assert model.dense.weight.grad.full_tensor() == 0.75
    Clipper(by_hand, Norm(1), topology=Topology(splits=[Split(by_hand[0], grid["tp"])]), drop_outliers=True)
