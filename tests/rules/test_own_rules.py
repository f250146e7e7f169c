"""A rule of a user's own: its state, its mistakes, and what it sees."""

import math
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from distclip import AGC, Chain, Clipper, Decision, Norm, Rule, SkipSpikes, Stats, Topology, ZClip, named_grad_norms
from marks import torch_at_least
from models import backpropagated, batch, fsdp2, loss, mesh, mlp, wrapped
from own_rules import Damp
from ranks import device, on_ranks, run
from rule_oracles import Probe, spiky, zclip_oracle


def rule_of(decide, needs=(), state=None, tensor_state=None):
    methods = {"initial_state": lambda self: state or {}, "initial_tensor_state": lambda self: tensor_state or {}}
    return type("Mine", (Rule,), {"needs": needs, "decide": staticmethod(decide), **methods})()


def unchanged(stats, state):
    return Decision(), state


ZERO = {"n": torch.tensor(0)}


@pytest.mark.parametrize(
    ("rule", "error", "cure"),
    [
        (rule_of(unchanged, needs=("norm",)), ValueError, "any of 'norms' and 'weight_norms'"),
        (rule_of(unchanged, needs="norms"), ValueError, "make it a tuple"),
        (type("Mine", (Rule,), {})(), TypeError, "define decide"),
        (rule_of(lambda s, state: (Decision(s.norms), state)), AttributeError, "add 'norms' to its needs"),
        (rule_of(lambda s, state: Decision()), TypeError, "return a pair"),
        (rule_of(lambda s, state: (s.total_norm, state)), TypeError, "return a pair"),
        (rule_of(lambda s, state: (Decision(), None)), TypeError, "return the dict"),
        (rule_of(lambda s, state: (Decision(s.numels[1:]), state)), ValueError, "which has 8 entries"),
        (rule_of(lambda s, state: (Decision(s.total_norm[None]), state)), ValueError, "make it 0-dim"),
        (rule_of(lambda s, state: (Decision("half"), state)), TypeError, "a real tensor or a number"),
        (rule_of(lambda s, state: (Decision(s.total_norm > 1), state)), TypeError, "return a number"),
        (rule_of(lambda s, state: (Decision(skip=s.numels > 1), state)), ValueError, "make it 0-dim"),
        (rule_of(lambda s, state: (Decision(skip=s.total_norm), state)), TypeError, "a comparison"),
        (rule_of(lambda s, state: (Decision(threshold=s.numels), state)), ValueError, "make it 0-dim"),
        (rule_of(lambda s, state: (Decision(0.5), {"m": 1}), state=ZERO), ValueError, "Return every key"),
        (rule_of(lambda s, state: (Decision(0.5), {"n": s.numels}), state=ZERO), ValueError, "Keep its shape"),
        (rule_of(lambda s, state: (Decision(0.5), {"n": 0.5}), state=ZERO), TypeError, "start it as a float"),
        (rule_of(unchanged, state={"n": "zero"}), TypeError, "from strings to tensors"),
        (rule_of(unchanged, tensor_state={"n": torch.zeros(8)}), TypeError, "from strings to numbers"),
        (rule_of(unchanged, state=ZERO, tensor_state={"n": 0}), ValueError, "rename one"),
    ],
)
@pytest.mark.parametrize("chained", [False, True])
def test_a_mistake_names_the_rule_and_the_cure_before_any_change(rule, error, cure, chained):
    model = backpropagated()
    with pytest.raises(error, match=f"^Mine.*{cure}"):
        Clipper(model, Chain(Norm(0.1), AGC(0.01), rule) if chained else rule).clip()
    torch.testing.assert_close(named_grad_norms(model), named_grad_norms(backpropagated()), rtol=0, atol=0)


def test_state_for_each_tensor_needs_names_that_are_unique():
    model = backpropagated()
    for given, message in [(model.parameters(), "pass modules"), ([model[0], model[2]], "called weight")]:
        with pytest.raises(ValueError, match=f"^Damp.*{message}"):
            Clipper(given, Damp()).clip()


def test_any_number_under_any_key_is_kept_and_a_dropped_step_leaves_no_trace():
    class Counter(Rule):
        def __init__(self):  # with no call of the base's
            self.by, self.notes = -1.5, []

        def initial_state(self):
            return {key: torch.zeros(()) for key in ("format", "skipped", "history")} | {"low": -math.inf}

        def decide(self, stats, state):
            for value in state.values():
                value += self.by
            stats.total_norm.zero_()
            return Decision(skip=True), state

    saving, loading = Probe(Counter()), Probe(Counter())
    assert saving(2.0).total_norm == 2 and not saving(math.nan).finite
    loading.clipper.load_state_dict(saving.clipper.state_dict())
    loading(1.0)
    state = loading.clipper.state_dict()
    assert [value.item() for value in state["state"].values()] == [-3, -3, -3, -math.inf] and state["skipped"] == 3
    assert state["state"]["format"].dtype == torch.float64 and repr(loading.clipper.rule) == "Counter(by=-1.5)"


def test_a_factor_that_is_not_finite_never_reaches_a_gradient():
    model = backpropagated()
    model[0].bias.grad, model[2].bias.grad = None, torch.zeros(7)
    report = Clipper(model, rule_of(lambda s, state: (Decision(s.norms / s.norms**2), state), ("norms",))).clip()
    assert not report.skipped
    assert [norm.item() for norm in named_grad_norms(model).values()] == pytest.approx([1, 0, 1, 0, 1, 1, 1, 1])
    probe = Probe(rule_of(lambda s, state: (Decision((-s.total_norm).sqrt()), state)))
    assert probe(2.0).skipped and probe.param.grad.norm() == 2


def test_a_rule_may_build_on_a_built_in_one():
    class Halved(ZClip):
        def decide(self, stats, state):
            decision, state = super().decide(stats, state)
            return Decision(decision.scale, threshold=decision.threshold / self.by), state

    rule = Halved(warmup_steps=5)
    rule.by, probe = 2, Probe(rule)
    expected = [threshold / 2 for threshold in zclip_oracle(spiky(30), warmup_steps=5)]
    assert [probe(norm).threshold.item() for norm in spiky(30)] == pytest.approx(expected)


def test_a_rule_can_be_tested_on_stats_built_by_hand():
    stats = Stats(torch.tensor(4.0), norms=torch.tensor([4.0]), weight_norms=torch.tensor([2.0]))
    assert AGC(0.5).decide(stats, {})[0].scale.tolist() == [0.25]
    with pytest.raises(AttributeError, match="without numels"):
        Damp().decide(stats, {})


@pytest.mark.slow
@on_ranks(2)
def test_the_vectors_come_in_the_order_of_named_grad_norms(backend):
    seen = []
    rule = rule_of(lambda s, state: (seen.append(s) or Decision(), state), ("norms", "weight_norms"))
    for wrapper in ("fsdp1", "fsdp1_orig_params", "fsdp2"):
        model, twin = wrapped(wrapper), mlp()
        if wrapper == "fsdp2":
            model[3].weight.requires_grad_(False)
        loss(model, batch(0, 0)).backward()
        Clipper(model, rule).clip()
        assert seen[-1].norms.tolist() == pytest.approx([norm.item() for norm in named_grad_norms(model).values()])
        assert seen[-1].weight_norms.tolist() == pytest.approx([param.norm().item() for param in twin.parameters()])
        assert seen[-1].numels.tolist() == [param.numel() for param in twin.parameters()]


def _stage(folder, cut, steps, load):
    """Two layers as one sharded model, or as two stages."""
    torch.manual_seed(0)
    layers, topology = {name: nn.Linear(5, 5).to(device()) for name in ("first", "second")}, None
    if cut:
        layers, topology = dict([list(layers.items())[dist.get_rank()]]), Topology(dist.group.WORLD)
    model = nn.ModuleDict(layers)
    for layer in [] if cut else model.values():
        torch.distributed.fsdp.fully_shard(layer, mesh=mesh(dp=dist.get_world_size()))
    clipper = Clipper(model, Chain(SkipSpikes(), Damp()), topology=topology)
    if load:
        dcp.load({"clipper": clipper}, checkpoint_id=folder)
    for step in steps:
        model.zero_grad()
        sum(layer(batch(step, 0).to(device())).square().sum() for layer in model.values()).backward()
        clipper.clip()
    if not load:
        dcp.save({"clipper": clipper}, checkpoint_id=folder)
    return {name: norm.item() for name, norm in named_grad_norms(model, topology=topology).items()}


@pytest.mark.slow
def test_state_for_each_tensor_resumes_on_another_cut_and_world_size(tmp_path):
    (expected,) = run(1, _stage, tmp_path / "whole", False, range(4), False)
    for saves_cut, loads_on in [(True, 3), (False, 2)]:
        run(2, _stage, tmp_path / str(saves_cut), saves_cut, range(3), False)
        results = run(loads_on, _stage, tmp_path / str(saves_cut), not saves_cut, [3], True)
        assert results[0] | results[1] == pytest.approx(expected, rel=1e-5)


def test_state_that_lacks_some_parameters_warns_and_state_that_lacks_all_is_refused():
    model = backpropagated()
    small, clipper = Clipper(model[:1], Damp()), Clipper(model, Damp())
    small.clip(), clipper.clip()
    before = clipper.state_dict()["tensors"]
    with pytest.raises(ValueError, match=r"nothing for 8 parameters, such as 0\.weight, and nothing for any other"):
        clipper.load_state_dict(Clipper(nn.Linear(1, 1), Damp()).state_dict())
    torch.testing.assert_close(clipper.state_dict()["tensors"], before)
    resumed = Clipper(model, Damp())
    with pytest.warns(UserWarning, match=r"nothing for 6 parameters, such as 2\.weight, so the rule starts afresh"):
        resumed.load_state_dict(small.state_dict())
    expected = dict.fromkeys(before["memory"], torch.tensor(0.5).double()) | small.state_dict()["tensors"]["memory"]
    torch.testing.assert_close(resumed.state_dict()["tensors"]["memory"], expected)
    model.append(nn.Linear(1, 1))
    clipper.clip()
    memory = clipper.state_dict()["tensors"]["memory"]
    assert memory["5.bias"] == 0.25 and memory["0.bias"] > before["memory"]["0.bias"] / 2


@pytest.mark.slow
@on_ranks(2)
def test_checking_mode_catches_a_result_that_depends_on_the_stage(backend):
    os.environ["DISTCLIP_CHECK"] = "1"
    model, stages = mlp().to(device()), Topology(dist.group.WORLD)
    loss(model, batch(0, dist.get_rank())).backward()
    before = named_grad_norms(model)
    for what, decide in {
        "scale": lambda s, state: (Decision(1 / s.norms.max()), state),
        "threshold": lambda s, state: (Decision(threshold=s.norms.max()), state),
        "state 'n'": lambda s, state: (Decision(0.5), {"n": s.norms.max()}),
    }.items():
        with pytest.raises(RuntimeError, match=f"rule's {what} is .* own vectors"):
            Clipper(model, rule_of(decide, ("norms",), {"n": 0.0}), topology=stages).clip()
    torch.testing.assert_close(named_grad_norms(model), before, rtol=0, atol=0)
    assert Clipper(nn.ModuleDict({f"stage{dist.get_rank()}": model}), Damp(), topology=stages).clip().clipped

    rule = Damp()
    rule.strength = dist.get_rank()
    sharded = fsdp2(mlp().to(device()))
    with pytest.raises(RuntimeError, match=r"Damp\(strength=1\)"):
        Clipper(sharded, rule).clip()


@on_ranks(2)
def test_a_skip_that_depends_on_the_sizes_of_one_stage_skips_all(backend):
    stage = nn.Linear(1 + 99 * dist.get_rank(), 1, bias=False).to(device())
    stage.weight.grad = torch.ones_like(stage.weight)
    rule = rule_of(lambda stats, state: (Decision(skip=stats.numels.sum() > 50), state))
    assert Clipper(stage, rule, topology=Topology(dist.group.WORLD)).clip().skipped


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_that_was_converted_to_one_file_loads(tmp_path):
    for rule in (SkipSpikes(above=1e-9), Chain(rule_of(lambda _, state: (Decision(skip=True), state)))):
        clipper, resumed = Clipper(backpropagated(), rule), Clipper(mlp(), rule)
        clipper.clip()
        dcp.save({"clipper": clipper}, checkpoint_id=tmp_path / type(rule).__name__)
        dcp_to_torch_save(tmp_path / type(rule).__name__, tmp_path / "whole.pt")
        resumed.load_state_dict(torch.load(tmp_path / "whole.pt")["clipper"])
        assert resumed.skipped_steps == 1


class Fading(Rule):
    def initial_state(self):
        return {"calls": torch.zeros(())}

    def decide(self, stats, state):
        calls = state["calls"] + 1
        return Decision(1 / calls), {"calls": calls}


@pytest.mark.long
@torch_at_least("2.13", "its compiler cannot trace the package")
def test_a_compiled_call_advances_the_state_without_compiling_again(fresh_compiler):
    clipper, graphs = Clipper(backpropagated(), Fading()), []
    compiled = torch.compile(clipper.clip, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert clipper.clip().scale == 1
    assert [compiled().scale.item() for _ in range(3)] == pytest.approx([1 / 2, 1 / 3, 1 / 4])
    assert len(graphs) == 1
