"""Settings that would mean something else, and calls that would clip nothing, are refused or warned of."""

import math
import warnings
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

import distclip
from distclip import AGC, AdaGC, AutoClip, Chain, Clipper, GradientClipper, Norm, SkipSpikes, Value, ZClip
from models import backpropagated, batch, loss, wrapped
from oracle import Model
from ranks import on_ranks
from rule_oracles import Probe, assert_follows, spiky, zclip_oracle


def heard(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return " ".join(str(each.message) for each in caught)


@pytest.mark.parametrize("flag", [True, False, np.True_, torch.tensor(True)])
@pytest.mark.parametrize(
    "use",
    [
        lambda flag: AGC(0.1, flag),
        lambda flag: SkipSpikes(flag),
        lambda flag: AutoClip(window=flag),
        lambda flag: ZClip(patience=flag),
        lambda flag: AdaGC(max_norm=flag),
        lambda flag: Norm(1.0, flag),
        lambda flag: setattr(Value(1.0), "clip_value", flag),
        lambda flag: distclip.clip_grad_agc_(backpropagated(), 0.1, flag),
        lambda flag: distclip.clip_grad_norm_(backpropagated(), 1.0, flag),
    ],
)
def test_a_flag_is_no_number(use, flag):
    with pytest.raises(TypeError, match=r"must be a number.*by name"):
        use(flag)


def test_false_still_turns_a_gradient_clipper_off():
    assert GradientClipper(False)(backpropagated()) is None


def test_so_few_sigmas_that_sound_steps_are_skipped_warn():
    assert "pass None" in heard(lambda: SkipSpikes(0)) and not heard(lambda: SkipSpikes(1))


def test_counts_may_be_written_as_yaml_gives_them():
    rules = AutoClip(window="1e2"), SkipSpikes(window=100.0), ZClip(warmup_steps="100", patience=" 100")
    counts = [rules[0].window, rules[1].window, rules[2].warmup_steps, rules[2].patience]
    assert counts == [100] * 4 and {type(count) for count in counts} == {int}
    probe = Probe(Norm(1), history="2")
    probe(1.0), probe(2.0), probe(3.0)
    with pytest.raises(ValueError, match="holds 2"):
        probe.clipper.history.norms(0)


def test_a_huge_setting_is_refused_at_once_or_works():
    for settings in ({"warmup_steps": 10**30}, {"patience": 10**30}, {"max_norm": 10**400}):
        with pytest.raises(ValueError, match=next(iter(settings))):
            ZClip(**settings)
    probe = Probe(ZClip(z_threshold=1e200, warmup_steps=1, max_norm=None))
    assert not any(probe(norm).clipped for norm in (1.0, 2.0, 99.0))


def test_outliers_that_are_not_in_a_row_never_use_up_zclips_patience():
    norms = [*spiky(10), *[20.0, 0.5] * 10]
    assert_follows(ZClip(warmup_steps=10, patience=3), norms, zclip_oracle(norms, warmup_steps=10, patience=3))
    settings = {"warmup_steps": 10, "patience": 3, "max_norm": None}
    assert_follows(ZClip(**settings), norms, zclip_oracle(norms, **settings))


@pytest.mark.parametrize(
    ("rule", "name", "cure"),
    [
        (Norm(1), "max_norm", ".rule.max_norm"),
        (Chain(SkipSpikes(), Value(1)), "clip_value", ".rule.rules"),
        (Norm(1), "on_nonfinite", "when you make one"),
        (Norm(1), "my_note", ""),
    ],
)
def test_a_setting_that_is_assigned_to_the_clipper_is_refused(rule, name, cure):
    clipper = Clipper([], rule)
    with pytest.raises(AttributeError, match=cure) if cure else nullcontext():
        setattr(clipper, name, 0.1)
    assert hasattr(clipper, name) == (not cure)


def test_so_is_one_of_a_gradient_clipper():
    with pytest.raises(AttributeError, match="set_max_gradients"):
        GradientClipper(1.0).max_gradient_norm = 0.1


@pytest.mark.parametrize(
    ("name", "has_grad", "warns"),
    [
        ("fp32_grad", False, True),
        ("previous_grad", True, False),
        ("mask", False, False),
    ],
)
def test_a_gradient_in_another_attribute_warns(name, has_grad, warns):
    model = backpropagated()
    setattr(model[0].weight, name, torch.ones_like(model[0].weight))
    model[0].weight.grad = model[0].weight.grad if has_grad else None
    for clip in (lambda: distclip.clip_grad_norm_(model, 1.0), Clipper(model, Norm(1)).clip):
        assert (f"`{name}`" in heard(clip)) == warns


@pytest.mark.parametrize("requires_grad", [False, True])
def test_an_optimizer_that_steps_copies_of_some_gradients_is_refused(requires_grad):
    model = backpropagated()
    copy = model[0].weight.detach().clone().requires_grad_(requires_grad)
    copy.grad = model[0].weight.grad.clone()
    optimizer = torch.optim.SGD([copy, *list(model.parameters())[1:]], 0.1)
    clipper, before = Clipper(model, Norm(0.1)), model[0].weight.grad.clone()
    for _ in range(2):
        with pytest.raises(ValueError, match="copies of 1 of"):
            clipper.step(optimizer)
    assert torch.equal(model[0].weight.grad, before) and torch.equal(copy, model[0].weight)


def test_an_optimizer_that_also_steps_another_model_does_not():
    model, other = backpropagated(), nn.Linear(5, 9)
    other(torch.ones(5)).sum().backward()
    optimizer = torch.optim.SGD([*model[2:].parameters(), *other.parameters()], 0.1)
    assert not heard(lambda: Clipper(model, Norm(0.1)).step(optimizer))


@on_ranks(2)
def test_clipping_inside_no_sync_is_refused_and_measuring_and_local_sgd_are_not(backend):
    model = wrapped("ddp")
    clips = [
        Clipper(model, Norm(1)).clip,
        lambda: distclip.clip_grad_norm_(model, 1),
        lambda: distclip.clip_grad_agc_(model, 1),
    ]
    with model.no_sync():
        loss(model, batch(0, dist.get_rank())).backward()
        norm = distclip.total_grad_norm(model)
        for clip in clips:
            with pytest.raises(RuntimeError, match=r"no_sync.*the module inside"):
                clip()
        assert Clipper(model, Norm(None)).clip().total_norm == pytest.approx(norm.item(), rel=1e-5)
        assert distclip.clip_grad_norm_(model, math.inf) == distclip.clip_grad_norm_(model.module, 1) == norm
    loss(model, batch(1, dist.get_rank())).backward()
    with (other := wrapped("ddp")).no_sync():
        (within := Clipper([], Norm(1)))._set_parameters([model, other], [model])
        assert not heard(within.clip)
    assert not any(map(heard, clips))


@on_ranks(2)
def test_groups_whose_names_are_hashes_still_give_a_set_one_order(backend):
    """A job that is made with `device_id` names its groups so, as `use_local_synchronization` does on any device."""
    model = Model()
    for _ in range(2):
        group = dist.new_group([0, 1], use_local_synchronization=True)
        assert not group.group_name.isdigit()
        model.hold(model.weight(5, 3), DeviceMesh.from_group(group, "cpu" if backend == "gloo" else "cuda"), [Shard(0)])
    model.assert_norm(distclip.total_grad_norm(set(model.params)))
