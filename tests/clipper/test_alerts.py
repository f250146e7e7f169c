"""Calls that may be harmless get a warning, settings past reason an error, and sound runs neither."""

import functools
import itertools
import math
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Shard

import distclip
from calls import CALLS, LIMIT, assert_clips, holder
from distclip import AGC, AutoClip, Clipper, GradientClipper, Norm, Split, Topology
from marks import gloo_pipelines
from models import batch, fsdp2, loss, mesh, mlp
from oracle import distribute, norm_of
from ranks import on_ranks


def heard(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    assert all(each.category is UserWarning and "/tests/" in each.filename for each in caught), caught
    return [str(each.message) for each in caught]


def assert_warns(text, call):
    messages = heard(call)
    assert len(messages) == 1 and text in messages[0], messages


def read(iterator):
    assert list(iterator)
    return iterator


def spent_iterators(module):
    params = list(module.parameters())
    yield read(module.parameters())
    yield read(iter(params))
    yield read(iter(dict(enumerate(params)).values()))
    yield read(filter(lambda param: param.requires_grad, module.parameters()))
    yield read(itertools.chain(module.parameters(), params))
    yield (param for param in read(module.parameters()))
    yield itertools.islice(read(iter(params)), 5)


READERS = {name: call for name, (call, _) in CALLS.items() if name != "two halves"} | {
    "measure": distclip.total_grad_norm
}
CLIPPERS = ("Norm", "inf Norm", "Value", "AGC", "unit AGC", "ZClip", "AutoClip")
WITHOUT_TOPOLOGY = {
    "scale": lambda given: distclip.clip_grads_with_norm_(given, 1, torch.tensor(2.0)),
    "tensors": distclip.get_total_norm,
}


@pytest.mark.parametrize("name", READERS | WITHOUT_TOPOLOGY)
def test_a_spent_iterator_gets_one_warning_from_a_function_and_an_error_from_a_clipper(name):
    def call(given):
        try:
            (READERS | WITHOUT_TOPOLOGY)[name](given)
        except RuntimeError:  # torch refuses to clamp nothing.
            assert name == "value"

    for given in spent_iterators(nn.Linear(2, 2)):
        if name in CLIPPERS:
            with pytest.raises(ValueError, match="spent iterator"):
                call(given)
        else:
            assert_warns("spent iterator", lambda: call(given))
    for given in [(param for param in ()), filter(None, ())]:
        assert_warns("ever had a gradient" if name in CLIPPERS else "spent iterator", lambda: call(given))
    assert not heard(lambda: call(iter([holder(torch.ones(2))])))


def test_a_spent_list_of_exceptions_is_refused_and_an_empty_one_is_not():
    module = nn.ParameterList([holder(torch.ones(2))])
    for call in (
        lambda given: distclip.clip_grad_agc_(module, 1, exclude=given),
        lambda given: Clipper(module, AGC(1, exclude=given)).clip(),
        lambda given: distclip.total_grad_norm(module, topology=Topology(duplicates=given)),
    ):
        for given in spent_iterators(module):
            with pytest.raises(ValueError, match="spent iterator"):
                call(given)
        for given in (nn.Tanh().parameters(), filter(lambda _: False, module.parameters()), iter([]), [], set()):
            assert not heard(lambda: call(given))


def test_a_clipper_says_each_thing_once():
    unused = holder(None, torch.ones(2))
    unused.last_grad = torch.ones(2)
    clipper = Clipper([holder(torch.ones(2)), unused], Norm(1))
    assert_warns("last_grad", lambda: [clipper.clip() for _ in range(3)])


def test_a_function_warns_once_for_each_line_under_pythons_default_filter():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(3):
            distclip.clip_grad_norm_(holder(torch.ones(2)), 0)
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.parametrize("name", [*READERS, "scale"])
def test_gradients_in_main_grad_are_refused_unless_grad_is_the_same_memory(name):
    call, kept = (READERS | WITHOUT_TOPOLOGY)[name], torch.ones(2, 2)
    for grad, is_refused in [(None, True), (kept * 0, True), (kept.to_sparse(), True), (kept, False), (kept[:], False)]:
        params = [holder(torch.ones(2)), holder(grad, torch.ones(2, 2))]
        params[0].main_grad, params[1].main_grad = None, kept
        with pytest.raises(RuntimeError, match="main_grad") if is_refused else nullcontext():
            assert not heard(lambda: call(params))
        assert not is_refused or params[0].grad.tolist() == [1, 1]


@pytest.mark.parametrize("zero", [0, 0.0, "0", torch.tensor(0.0)], ids=repr)
def test_a_limit_of_zero_erases_the_gradients_with_a_warning(zero):
    for call in (
        distclip.clip_grad_norm_,
        distclip.clip_grad_value_,
        distclip.clip_grad_agc_,
        lambda given, limit: distclip.clip_grads_with_norm_(given, limit, torch.tensor(2.0)),
    ):
        param = holder(torch.ones(4))
        assert not heard(lambda: call(param, 1e-9)) and param.grad.all()
        assert_warns("is 0, which erases", lambda: call(param, zero))
        assert not param.grad.any()
    param = holder(torch.ones(4))
    assert not heard(lambda: (GradientClipper(zero)(param), distclip.clip_grad_agc_(param, 9, pmin=zero)))
    assert param.grad.tolist() == [1] * 4


@pytest.mark.parametrize("text", ["false", "True", "", b"0"])
def test_a_flag_that_is_a_string_is_refused(text):
    param, rule = holder(torch.ones(4)), AGC(1)
    flags = [
        (lambda **flag: distclip.clip_grad_norm_(param, LIMIT, **flag), "error_if_nonfinite foreach precise"),
        (lambda **flag: distclip.clip_grad_value_(param, LIMIT, **flag), "foreach"),
        (lambda **flag: distclip.clip_grad_agc_(param, LIMIT, **flag), "foreach unitwise"),
        (lambda **flag: distclip.total_grad_norm(param, **flag), "precise"),
        (lambda **flag: distclip.get_total_norm(param, **flag), "error_if_nonfinite foreach precise"),
        (lambda **flag: distclip.clip_grads_with_norm_(param, LIMIT, torch.tensor(2.0), **flag), "foreach"),
        (lambda **flag: AGC(1, **flag), "unitwise"),
        (lambda unitwise: setattr(rule, "unitwise", unitwise), "unitwise"),
    ]
    for call, names in flags:
        for name in names.split():
            with pytest.raises(TypeError, match=f"{name} is the string .* pass True or False"):
                call(**{name: text})
    assert param.grad.tolist() == [1] * 4 and rule.unitwise is False


def test_numbers_from_a_yaml_file_and_flags_that_are_numbers_stay_valid():
    for call in (
        lambda param: Clipper(param, Norm("1e-3", "inf")).clip(),
        lambda param: Clipper(param, distclip.Value("1e-3")).clip(),
        lambda param: Clipper(param, AGC("1e-3", "1e-3", unitwise=1)).clip(),
        lambda param: distclip.clip_grad_norm_(param, "1e-3", "inf", 0, 1, precise=0),
        lambda param: distclip.clip_grad_value_(param, "1e-3"),
        lambda param: distclip.clip_grad_agc_(param, "1e-3", "1e-3", unitwise=None),
        lambda param: GradientClipper("1e-3")(param),
    ):
        param = holder(torch.tensor([5.0]))
        call(param)
        assert param.grad.item() == pytest.approx(1e-3, rel=1e-5)


def test_a_window_of_a_billion_is_refused_before_anything_is_allocated():
    rule = AutoClip(window=10**9 - 1)
    for call in (
        lambda: AutoClip(window=10**9),
        lambda: AutoClip(window=2**63),
        lambda: setattr(rule, "window", 10**9),
    ):
        with pytest.raises(ValueError, match="below a billion"):
            call()
    assert rule.window == 10**9 - 1


@on_ranks(2)
def test_fsdp2_gradients_that_await_their_reduction_are_refused_until_it_comes():
    wide_sums = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
    cases = [
        (mesh(dp=2), {}, "set_requires_gradient_sync"),
        (mesh(dp=2), wide_sums, "set_requires_gradient_sync"),
        (mesh(replica=2, shard=1), {}, "set_requires_all_reduce"),
    ]
    bystander = fsdp2(mlp())
    loss(bystander, batch(0, 0)).backward()
    for on, options, switch in cases:
        model = fsdp2(mlp(), on, **options)
        params = list(model.parameters())
        calls = [
            lambda: distclip.total_grad_norm(model),
            lambda: distclip.named_grad_norms(model),
            lambda: distclip.clip_grad_value_(params, 9),
            lambda: distclip.clip_grad_agc_(model.parameters(), 9),
            lambda: distclip.clip_grads_with_norm_(model[2], 9, torch.tensor(1.0)),
            lambda: Clipper(params, Norm(9)).clip(),
        ]
        for synced in (False, True, False, True):
            getattr(model, switch)(synced)
            loss(model, batch(0, 0)).backward()
            for call in calls:
                with nullcontext() if synced else pytest.raises(RuntimeError, match="await their reduction"):
                    assert not heard(call)
            assert not heard(lambda: distclip.total_grad_norm(bystander))


@pytest.mark.slow
@gloo_pipelines
@on_ranks(4)
def test_a_pipeline_schedule_over_fsdp2_gets_no_warning():
    grid, twin = mesh(pp=2, dp=2), mlp()
    stage = grid["pp"].get_local_rank()
    part = fully_shard([mlp()[:2], mlp()[2:]][stage], mesh=grid["dp"])
    inputs, targets, criterion = batch(0, 0), torch.ones(4, 1), nn.functional.mse_loss
    criterion(twin(inputs), targets).backward()
    runner = PipelineStage(part, stage, 2, torch.device("cpu"), group=grid["pp"].get_group())
    schedule = ScheduleGPipe(runner, 2, criterion)
    for _ in range(2):
        part.zero_grad()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            schedule.step(target=targets) if stage else schedule.step(inputs)
        norm = distclip.clip_grad_norm_(part, LIMIT, topology=Topology(grid["pp"]))
        assert norm.item() == pytest.approx(norm_of(param.grad for param in twin.parameters()), rel=1e-4)


@on_ranks(2)
def test_ranks_that_have_nothing_get_no_warning_and_one_that_does_hangs_no_peer():
    rank, world = dist.get_rank(), dist.group.WORLD
    warnings.simplefilter("error")
    for name in CALLS:
        expert = holder(torch.ones(2, 2) if rank else None, torch.ones(2, 2))
        call = functools.partial(assert_clips, name, params=[expert]) if rank else CALLS[name][0]
        call(expert, topology=Topology(splits=[Split(expert, world)]))
    stage = nn.ParameterList([holder(torch.ones(4))] * rank)
    for topology in (Topology(world), Topology(splits=[Split(stage.parameters(), world)])):
        for call in READERS.values():
            call(stage.parameters(), topology=topology)
    for call in WITHOUT_TOPOLOGY.values():
        call(stage.parameters())

    def only_rank_0_warns(text, call):
        try:
            call()
        except UserWarning as warning:
            assert rank == 0 and text in str(warning)
        else:
            assert rank == 1
        total = torch.ones(1)
        dist.all_reduce(total)  # A message that the call left out would be matched with this one.
        assert total == 2

    layer = nn.ParameterList([holder(torch.ones(4))])
    for call in [call for name, call in READERS.items() if name not in CLIPPERS]:
        given = layer.parameters() if rank else read(layer.parameters())
        only_rank_0_warns("spent iterator", lambda: call(given, topology=Topology(world)))
    shard = holder(*(distribute(torch.ones(4, 2), mesh(dp=2), [Shard(1)]) for _ in range(2)))
    only_rank_0_warns("erases", lambda: distclip.clip_grad_norm_(shard, math.inf if rank else 0))
    with pytest.raises(ValueError, match="Split's parameters is a spent iterator"):
        Split(read(layer.parameters()), world)
