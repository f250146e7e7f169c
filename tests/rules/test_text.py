"""Rules as text, parameters as name patterns, and changing the rule when resuming."""

import math
import re
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from torch import nn

import distclip
from distclip import (
    AGC,
    AdaGC,
    AutoClip,
    Chain,
    Clipper,
    Groups,
    Norm,
    Rule,
    SkipSpikes,
    Topology,
    Value,
    ZClip,
    clip_grad_agc_,
    named_grad_norms,
    parse_rule,
)
from models import backpropagated, batch, loss, mlp, wrapped
from ranks import on_ranks
from rule_oracles import Probe, assert_follows, spiky, zclip_oracle


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("0.5", Norm(0.5)),
        (" 1e-3\r\n", Norm(1e-3)),
        ("inf", Norm(math.inf)),
        ("zclip", ZClip()),
        ("NORM(null, INF)", Norm(None, math.inf)),
        ("Norm(+2, 'inf')", Norm(2, math.inf)),
        ("agc(.1, unitwise=TRUE, exclude='head.*')", AGC(0.1, unitwise=True, exclude=["head.*"])),
        ("AutoClip(window=1e4)  # YAML's way", AutoClip()),
        ("AdaGC(1.1, max_norm=none,)", AdaGC(1.1, max_norm=None)),
        ("Chain(\r\n  SkipSpikes,\r\n  1,\r\n)", Chain(SkipSpikes(), Norm(1))),
        (
            """Groups({"k\\"öpf": (['a.*', "b's"], 0.5), 'b': ['c', Value(1)]}, 2)""",
            Groups({'k"öpf': (["a.*", "b's"], Norm(0.5)), "b": ("c", Value(1))}, rest=Norm(2)),
        ),
        ("Groups({'rest': ([], 1)}, rest=None)", Groups({"rest": ([], Norm(1))})),
        ("Groups({}, rest=3)", Groups({}, Norm(3))),
    ],
)
def test_text_gives_the_rule_and_its_repr_parses_back(text, rule):
    assert type(parse_rule(text)) is type(rule) and repr(parse_rule(text)) == repr(rule) == repr(parse_rule(repr(rule)))


def test_every_built_in_rule_can_be_named():
    kinds = [kind for kind in vars(distclip).values() if isinstance(kind, type) and issubclass(kind, Rule)]
    with pytest.raises(ValueError, match=", ".join(sorted(kind.__name__ for kind in kinds if kind is not Rule))):
        parse_rule("Rule()")


def test_a_repr_with_live_parameters_does_not_parse_into_another_rule():
    for rule in (AGC(0.1, exclude=[mlp(), "a"]), Groups({"a": (mlp(), Norm(1))})):
        with pytest.raises(ValueError, match="may hold only"):
            parse_rule(repr(rule))


@pytest.mark.parametrize(
    ("text", "error", "words", "place"),
    [
        ("Chain(SkipSpike(), Norm(1))", ValueError, "Did you mean SkipSpikes", "SkipSpike("),
        ("Chain(1, ZClip(maxnorm=2))", TypeError, "Did you mean max_norm", "maxnorm"),
        ("Groups({'é': ('é', Nrom(1))})", ValueError, "Did you mean Norm", "Nrom"),
        ("Chain(\n  1,\n  Value(-1))", ValueError, "0 or more", "Value"),
        ("Norm", TypeError, "missing a required argument: 'max_norm'", "Norm"),
        ("AGC(0.1, True)", TypeError, "must be a number", "AGC"),
        ("AGC(0.1, exclude=*lora_B*)", ValueError, "needs quotes", "*lora"),
        ("Groups({}, rest='1')", ValueError, "without quotes", "Groups"),
        ("Norm(1", ValueError, "never closed", "(1"),
        ("Norm(1, max_norm=1)", TypeError, "multiple values", "Norm"),
        ("ZClip(eps=1, eps=2)", TypeError, "twice", "eps=2"),
        ("SkipSpikes, Norm(1)", ValueError, "in a Chain", "Skip"),
        ("none", ValueError, r"Norm\(None\)", "none"),
        ("Norm(1,5)5", ValueError, "not a call", "5"),
        ("distclip.Norm(1)", ValueError, "Did you mean Norm", "distclip"),
        ("Groups({head: ('a', 1)})", TypeError, "in quotes", "head"),
        ("Groups({'a': ('a', 1), 'a': ('b', 1)})", ValueError, "named twice", "'a': ('b"),
        ("Groups({'a': Norm(1)})", TypeError, "must be a pair", "Norm"),
        ("Norm(1 + 1)", ValueError, "may hold only", "1 + 1"),
        ("Norm(exit(3))", ValueError, "no rule's name", "exit"),
    ],
)
def test_a_mistake_is_pointed_at(text, error, words, place):
    with pytest.raises(error, match=words) as caught:
        parse_rule(text)
    *_, shown, pointer = str(caught.value).split("\n")
    assert shown[pointer.index("^") :].startswith(place)


def test_text_past_the_limits_is_refused():
    assert isinstance(parse_rule("Chain(" * 20 + "1" + ")" * 20), Chain)
    assert isinstance(parse_rule("1".ljust(100_000)), Norm)
    for text in [
        "Chain(" * 21 + "1" + ")" * 21,
        "1".ljust(100_001),
        "(" * 9999,
        "-" * 99_999 + "1",
        "1+" * 40_000 + "1",
        "",
    ]:
        with pytest.raises(ValueError, match="rule's text"):
            parse_rule(text)


WORDS = [*distclip.__all__[:16], "ZClip", "Value", "rest=", "window=", "exclude=", "max_norm=", "None", "true", "inf"]
ATOMS = st.sampled_from([*WORDS, "0", "1", "-1", ".5", "1e999", "9" * 400, "'a'", "'1'", "''", "1j", "...", "b''", "*"])
CALLS = st.recursive(
    ATOMS,
    lambda inner: st.tuples(
        st.sampled_from(["Chain({})", "Groups({{'a': ({})}})", "[{}]", "{{{}}}", *[f"{word}({{}})" for word in WORDS]]),
        st.lists(inner, max_size=3).map(", ".join),
    ).map(lambda pair: pair[0].format(pair[1])),
    max_leaves=6,
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.one_of(CALLS, st.text(max_size=30), st.tuples(CALLS, st.text(max_size=2), CALLS).map("".join)))
def test_any_text_gives_a_rule_or_a_clear_error(text):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            rule = parse_rule(text)
        except (TypeError, ValueError) as error:
            assert str(error)
        else:
            assert repr(parse_rule(repr(rule))) == repr(rule)


def test_text_serves_wherever_a_rule_does():
    norms = spiky(40)
    assert_follows("zclip(warmup_steps=5)", norms, zclip_oracle(norms, warmup_steps=5))
    report = Clipper(backpropagated(), Chain("9", Groups({"a": ("0.*", "0.25")}, rest="Norm(0.5)"))).clip()
    assert [each.threshold for each in (report, *report.groups.values())] == [9, 0.25, 0.5]


def test_a_rule_comes_from_omegaconf():
    config = OmegaConf.create("rule: Chain(skipspikes, 1e-1)\ngroups:\n  head: [['4.*'], 'Norm(0.25)']\n")
    assert Probe(config.rule)(1.0).threshold == 0.1
    assert Clipper(backpropagated(), Groups(config.groups)).clip().groups["head"].threshold == 0.25


@pytest.mark.slow
@on_ranks(2)
def test_patterns_match_the_unwrapped_names_under_every_wrapper(backend):
    def norms_after(wrapper, clip):
        model = wrapped(wrapper)
        loss(model, batch(0, 0)).backward()
        clip(model, getattr(model, "module", model))
        return named_grad_norms(model)

    def grouped(model, head, others):
        Clipper(model, Groups({"head": (head, Norm(0.01))}, AGC(0.01, exclude=others))).clip()

    for wrapper in ("ddp", "fsdp1", "fsdp1_orig_params", "fsdp2"):
        for by_pattern, by_module in [
            (lambda m, _: grouped(m, "4.*", ["[03].*"]), lambda m, net: grouped(m, net[4], [net[0], net[3]])),
            (
                lambda m, _: clip_grad_agc_(m, 0.01, exclude="2.*"),
                lambda m, net: clip_grad_agc_(m, 0.01, exclude=net[2]),
            ),
        ]:
            torch.testing.assert_close(
                norms_after(wrapper, by_pattern), norms_after(wrapper, by_module), rtol=0, atol=0
            )


def test_a_tied_weight_matches_by_any_of_its_names():
    model = nn.ModuleDict({"embed": nn.Linear(2, 2, bias=False), "lm_head": nn.Linear(2, 2, bias=False)})
    model["lm_head"].weight, model["again"] = model["embed"].weight, model["embed"]
    for pattern in ("embed.*", "lm_head.*", "again.weight"):
        model["embed"].weight.grad = torch.ones(2, 2)
        assert Clipper(model, Groups({"tied": (pattern, Norm(9))})).clip().groups["tied"].total_norm == 2
    with pytest.raises(ValueError, match=r"embed.weight is in the groups"):
        Clipper(model, Groups({"a": ("embed.*", Norm(9)), "b": ("lm_head.*", Norm(9))})).clip()


def test_a_module_with_its_own_parameters_method_has_no_other_names():
    class Own(nn.Sequential):
        def parameters(self):
            return list(super().parameters())

    report = Clipper(Own(*backpropagated()), Groups({"most": ("[!0]*", Norm(9))}, Norm(9))).clip()
    assert report.groups["rest"].total_norm > 0


def test_a_pattern_that_matches_nothing_shows_near_names_and_changes_nothing():
    model = backpropagated()
    with pytest.raises(ValueError, match=re.escape("The nearest names are 4.weight")):
        clip_grad_agc_(model, 1e-3, exclude=["0.*", "4.wieght"])
    with pytest.raises(ValueError, match="bare tensors have no names"):
        Clipper(model.parameters(), "AGC(1e-3, exclude='4.*')").clip()
    torch.testing.assert_close(named_grad_norms(model), named_grad_norms(backpropagated()), rtol=0, atol=0)


@on_ranks(2)
def test_on_a_stage_such_a_pattern_only_warns(backend):
    stage = nn.ModuleDict({["stem", "head"][dist.get_rank()]: nn.Linear(4, 1, bias=False)})
    next(stage.parameters()).grad = torch.ones(1, 4)
    clipper = Clipper(stage, "Groups({'head': ('head.*', 1)})", topology=Topology(dist.group.WORLD))
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        assert clipper.clip().groups["head"].total_norm == 2
    assert ["matches no parameter" in str(each.message) for each in heard] == [True] * (dist.get_rank() == 0)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("rule", ["ZClip(warmup_steps=1)", "Chain(SkipSpikes, AdaGC(warmup_steps=1))", "Value(1)"])
@pytest.mark.parametrize("distributed", [False, True])
def test_another_rule_resumes_afresh_with_the_count_of_skips(rule, distributed, tmp_path):
    earlier = Probe(AutoClip())
    earlier(math.nan), earlier(3.0)
    clipper, state = Clipper(backpropagated(), rule), earlier.clipper.state_dict()
    fresh = clipper.state_dict()
    clipper.clip()
    if distributed:
        dcp.save({"clipper": earlier.clipper}, checkpoint_id=tmp_path)
        state = clipper.state_dict()
        dcp.load({"clipper": state}, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    with pytest.raises(ValueError, match="strict=False"):
        clipper.load_state_dict(state)
    with pytest.warns(UserWarning, match=r"saved with AutoClip.*starts afresh") as heard:
        clipper.load_state_dict(state, strict=False)
    found = clipper.state_dict()
    assert len(heard) == 1 and found.pop("rule") == fresh.pop("rule")
    torch.testing.assert_close(found, fresh | {"skipped": torch.tensor(1)})
    with pytest.raises(ValueError, match="damaged"):
        clipper.load_state_dict({key: value for key, value in state.items() if key != "skipped"}, strict=False)
