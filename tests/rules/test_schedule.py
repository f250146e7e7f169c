"""Seeded trees of rules on every layout, against NumPy, and the messages that their schedules send."""

import functools
import itertools
import math
import random
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from distclip import (
    AGC,
    AdaGC,
    AutoClip,
    Chain,
    Clipper,
    Decision,
    Groups,
    Norm,
    Rule,
    SkipSpikes,
    Topology,
    Value,
    ZClip,
)
from layouts import LAYOUTS
from marks import compiles, torch_at_least
from messages import collectives
from models import backpropagated, batch, fsdp1, loss, mlp, wrapped
from oracle import Model, local
from own_rules import CapIfNeeded, Damp, Reference, SkipLarge, Times
from ranks import gathered, on_ranks

SIZES = [1.0, 1.3, 0.8, 30.0, 1.1, math.nan, 2.5, 0.9]
LEAVES = [
    lambda rng: Norm(rng.choice([None, 0.5, 3.0, 9.0])),
    lambda rng: Value(rng.uniform(0.2, 4)),
    lambda rng: AGC(rng.uniform(0.2, 2), unitwise=rng.random() < 0.5),
    lambda rng: AutoClip(40, window=3),
    lambda rng: ZClip(warmup_steps=2, max_norm=None, patience=2),
    lambda rng: AdaGC(warmup_steps=2, max_norm=5.0),
    lambda rng: SkipSpikes(3.0, window=4),
    lambda rng: SkipLarge(rng.uniform(5, 100)),
    lambda rng: Times(rng.choice([0.5, 3.0])),
    lambda rng: CapIfNeeded(rng.uniform(1, 6)),
    lambda rng: Damp(),
]


def all_reduces(call):
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as counted:
        call()
    return counted.call_count


def random_rule(rng, model, members, depth=0, in_a_group=False):
    """Fills `members` with the numbers of each group's weights."""
    kind = rng.choice(["chain", "groups"] if not depth else ["leaf", "leaf", "leaf", "chain", "groups"])
    if depth > 2 or kind == "leaf":
        return rng.choice(LEAVES)(rng)
    inner = functools.partial(random_rule, rng, model, members, depth + 1)
    if kind == "chain" or in_a_group:
        return Chain(*[inner(in_a_group) for _ in range(rng.randint(2, 3))])
    places, groups = [rng.randrange(3) for _ in model.weights], {}
    for place in range(2):
        name = f"group{len(members)}"
        members[name] = [number for number, at in enumerate(places) if at == place]
        groups[name] = [param for number in members[name] for param, _ in model.weights[number].held], inner(True)
    has_rest = "rest" not in members and rng.random() < 0.5
    members |= {"rest": []} if has_rest else {}
    return Groups(groups, inner(True) if has_rest else None)


def check_tree(model, rule, members, sizes=SIZES, history=0):
    clipper = Clipper(model.named(), rule, topology=model.topology(), history=history)
    reference, start = Reference(rule, members), model.snapshot()
    values = {number: weight.value.numpy() for number, weight in enumerate(model.weights)}
    numbers = {id(weight): number for number, weight in enumerate(model.weights)}
    for size in sizes:
        for param, grad in zip(model.params, start, strict=True):
            local(param.grad).detach().copy_(grad * size)
        grads = {number: weight.grad.numpy() * size for number, weight in enumerate(model.weights)}
        report, expected = clipper.clip(), reference(values, grads)
        assert bool(report.skipped) == (expected is None), rule
        if expected is not None:
            model.assert_gradients(lambda weight: torch.as_tensor(expected[numbers[id(weight)]]))
            changed = any(not torch.allclose(*map(torch.as_tensor, (expected[key], grads[key])), 1e-9) for key in grads)
            assert report.clipped or not changed, rule
    assert all_reduces(clipper.clip) == clipper.describe().count("all-reduce over"), rule


def one_process():
    model = Model()
    for shape in [(3, 4), (5,), (2, 3, 2), (1, 6), (4,)]:
        model.hold(model.weight(*shape))
    return model


def in_float64():
    """Then no decision turns on rounding, however many writes come before it."""
    weight = Model.weight
    Model.weight = lambda self, *shape, dtype=None: weight(self, *shape, dtype=torch.float64)
    warnings.filterwarnings("ignore", "None of this Clipper's parameters")


@on_ranks(1)
def test_random_trees_follow_numpy_in_one_process():
    in_float64()
    for seed in range(80):
        model, members = one_process(), {}
        check_tree(model, random_rule(random.Random(seed), model, members), members, history=seed % 2)


@pytest.mark.long
@on_ranks(4)
def test_random_trees_follow_numpy_on_every_layout_and_send_what_describe_says(backend):
    in_float64()
    for (name, build), seed in itertools.product(LAYOUTS.items(), range(2)):
        model, members = build(), {}
        check_tree(model, random_rule(random.Random(f"{name} {seed}"), model, members), members, SIZES[2:6], seed % 2)


@on_ranks(4)
def test_a_long_chain_of_groups_is_right_with_one_message_in_a_stage(backend):
    """Its 2**30 combinations of groups could never be sent."""
    in_float64()
    for name, more in [("fsdp_over_tensor_parallelism", 0), ("pipeline_over_fsdp_with_a_tied_weight", 2)]:
        model, rng = LAYOUTS[name](), random.Random(0)
        members = {str(place): rng.sample(range(len(model.weights)), 2) for place in range(30)}
        held = {key: [p for number in own for p, _ in model.weights[number].held] for key, own in members.items()}
        rule = Chain(*[Groups({key: (held[key], Norm(8 * 0.9 ** int(key)))}) for key in members])
        check_tree(model, rule, members, [1.0])
        clipper = Clipper(model.params, rule, topology=model.topology())
        assert all_reduces(clipper.clip) == LAYOUTS[name].norm_messages + more


@on_ranks(2)
def test_groups_share_their_messages(backend):
    model = wrapped("fsdp2")
    loss(model, batch(0, 0)).backward()
    names = [name for name, _ in model.named_parameters()]
    for inner, count in [("Chain(Value(0.1), Norm(0.1))", 2), ("Value(0.1)", 2), ("Chain(SkipSpikes, AGC(0.1), 1)", 1)]:
        assert all_reduces(Clipper(model, Groups({name: (name, inner) for name in names})).clip) == count


class SkipOnLastRank(Rule):
    def decide(self, stats, state):
        return Decision(skip=dist.get_rank() == dist.get_world_size() - 1), state


@pytest.mark.slow
@on_ranks(4)
def test_a_skip_that_only_one_rank_knows_of_reaches_shards_and_replicas(backend):
    for model in [wrapped("fsdp2"), wrapped("hsdp"), wrapped("fsdp1"), fsdp1(mlp(), "HYBRID_SHARD")]:
        loss(model, batch(0, 0)).backward()
        for rule in [SkipOnLastRank(), Chain(SkipOnLastRank(), Value(1e-3), AutoClip()), Groups({}, SkipOnLastRank())]:
            before, clipper = [local(param.grad).clone() for param in model.parameters()], Clipper(model, rule)
            assert gathered(bool(clipper.clip().skipped)) == [True] * 4
            torch.testing.assert_close([local(param.grad) for param in model.parameters()], before, rtol=0, atol=0)
            assert not any(window.any() for window in clipper.state_dict()["state"].values())


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=[pytest.mark.long, compiles])])
@on_ranks(2)
def test_such_a_skip_reaches_every_replica_under_ddp_and_join_sends_nothing(backend, compiled):
    model = wrapped("ddp")
    loss(model, batch(0, 0)).backward()
    clipper = Clipper(model, SkipOnLastRank())
    clip = torch.compile(clipper.clip, fullgraph=True, backend="aot_eager") if compiled else clipper.clip
    assert clip().skipped and len(collectives(clipper.clip)) == 1
    assert not collectives(Clipper(model, Norm(1)).clip)
    with model.join():
        assert not collectives(clipper.clip)


@on_ranks(2)
def test_a_stage_may_leave_out_its_factors(backend):
    param = nn.Parameter(torch.zeros(1))
    param.grad = torch.tensor([[8.0, 100.0][dist.get_rank()]])
    Clipper(param, Chain(CapIfNeeded(10), Norm(1)), topology=Topology(dist.group.WORLD)).clip()
    assert param.grad.item() == pytest.approx([8, 10][dist.get_rank()] / math.hypot(8, 10), rel=1e-5)


def test_a_group_keeps_state_for_its_own_tensors_only():
    clipper = Clipper(backpropagated(), Groups({"head": ("4.*", Damp()), "none": ([], AdaGC())}, rest=Damp()))
    saved = clipper.state_dict()["tensors"]
    assert {key: len(named) for key, named in saved.items()} == {"0/memory": 2, "1/average": 0, "2/memory": 6}
    assert list(saved["0/memory"]) == ["4.weight", "4.bias"]


@pytest.mark.parametrize(
    ("grad", "dtype", "rule", "skips"),
    [
        (1e-40, torch.float32, Times(1e40), True),
        (1e-40, torch.float64, Times(1e40), False),
        (1e-40, torch.float32, Chain(Times(1e20), Times(1e20), Norm(None)), True),
        (1.0, torch.float16, Times(1e5), True),
        (1e-3, torch.float16, Times(1e5), False),
        (1e10, torch.float32, Times(1e30), True),
        (1e-10, torch.float32, Times(1e30), False),
    ],
)
def test_a_factor_that_would_overflow_skips_the_step(grad, dtype, rule, skips):
    param = nn.Parameter(torch.zeros(2, dtype=dtype))
    param.grad = torch.tensor([grad, 0], dtype=dtype)
    nonzero = nn.Parameter(torch.zeros(1, dtype=dtype))
    nonzero.grad = torch.full_like(nonzero, 1e-3)
    assert Clipper([param, nonzero], rule).clip().skipped == skips and param.grad.isfinite().all()


def test_a_chain_may_be_given_other_rules_and_each_keeps_its_own_state():
    model, learner = backpropagated(), AutoClip(100, window=4)
    clipper = Clipper(model, Chain(learner, Norm(9)))
    first = clipper.clip().total_norm.item()
    clipper.rule.rules = ("SkipSpikes", Damp(), learner)
    clipper.load_state_dict(clipper.state_dict())
    assert clipper.clip().threshold.item() == pytest.approx(first)
    assert [int(window.count_nonzero()) for window in clipper.state_dict()["state"].values()] == [1, 1, 2]
    with pytest.raises(ValueError, match="share one L2 norm"):
        clipper.rule.rules = (Norm(1, "inf"),)
    assert clipper.rule.rules[2] is learner


def test_a_new_rule_in_front_of_its_like_shares_no_state_with_it():
    first = AutoClip(100, window=4)
    clipper = Clipper(backpropagated(), Chain(first))
    clipper.clip()
    clipper.rule.rules = (AutoClip(100, window=4), first)
    clipper.clip()
    assert [int(window.count_nonzero()) for window in clipper.state_dict()["state"].values()] == [1, 2]


class OwnChain(Chain):
    def decide(self, stats, state):
        return super().decide(stats, state)


class Twice(Rule):
    def decide(self, stats, state):
        Chain(Norm(1)).decide(stats, {})
        return Chain(Norm(None), Norm(0.5)).decide(stats, {})


@pytest.mark.parametrize("rule", [OwnChain(Norm(1)), Twice()], ids=["subclass", "call"])
def test_a_users_rule_may_not_call_a_combination(rule):
    param = torch.nn.Parameter(torch.zeros(4))
    param.grad = torch.full((4,), 3.0)
    with pytest.raises(TypeError, match="Put your own rule into the Chain"):
        Clipper(param, rule).clip()
    assert param.grad.tolist() == [3] * 4


def test_the_history_forgets_the_factors_of_a_step_that_it_overwrites():
    model = backpropagated()
    clipper = Clipper(model, Chain(AGC(1e-3)), history=1)
    clipper.clip()
    assert "Clipped most" in clipper.history.explain()
    clipper.rule.rules = (Norm(None),)
    clipper.clip()
    assert "Clipped most" not in clipper.history.explain()


@pytest.mark.long
@torch_at_least("2.13", "its compiler cannot trace the package")
def test_a_schedule_of_every_kind_of_stage_compiles_into_one_graph(fresh_compiler):
    def clipper():
        model = backpropagated()
        head = Chain(AGC(0.1, exclude="4.bias"), Norm(0.1))
        made = Clipper(model, Chain(Value(0.3), Groups({"head": ("4.*", head)}, Damp()), Norm(0.2)))
        made.clip()
        return model, made

    (model, compiled), (twin, eager) = clipper(), clipper()
    assert torch.compile(compiled.clip, fullgraph=True, backend="eager")().as_dict() == eager.clip().as_dict()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


def test_an_assigned_setting_of_an_inner_rule_changes_the_next_call():
    param = torch.nn.Parameter(torch.zeros(4))
    clipper = Clipper(param, Chain(Norm(None), Chain(Value(9.0))))
    for change, expected in [(lambda: None, 3), (lambda: setattr(clipper.rule.rules[1], "rules", [Norm(2)]), 1)]:
        param.grad = torch.full((4,), 3.0)
        change()
        clipper.clip()
        assert param.grad.tolist() == pytest.approx([expected] * 4)
