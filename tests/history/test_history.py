"""`metrics()` and `history` in one process."""

import copy
import itertools
import math
import pickle
import sys

import pytest
import torch
from torch import nn
from torch.amp import GradScaler
from torch.utils._python_dispatch import TorchDispatchMode

import distclip
from distclip import AGC, Chain, Clipper, Groups, Norm, SkipSpikes, Value, ZClip
from language_model import LanguageModel
from marks import needs_gpu, torch_at_least
from models import batch, loss, mlp
from ranks import FIXTURES, command


def weights(*names):
    return nn.ParameterDict([(name, nn.Parameter(torch.ones(4))) for name in names])


def clip(clipper, model, *norms):
    for param, norm in zip(model.parameters(), norms, strict=True):
        param.grad = None if norm is None else torch.full_like(param, norm / param.numel() ** 0.5)
    return clipper.clip()


def recorded(rule, *steps, history=10):
    model = weights(*"abcdefgh"[: len(steps[0])])
    clipper = Clipper(model, rule, history=history)
    for norms in steps:
        clip(clipper, model, *norms)
    return clipper


def test_metrics_cover_the_calls_since_the_last_time():
    model = weights("a")
    clipper = Clipper(model, Chain(SkipSpikes(None, above=50), Norm(2)))
    for norm in (1, 3, math.inf, 100, math.nan):
        clip(clipper, model, norm)
    expected = {"steps": 5, "mean_norm": 104 / 3, "largest_norm": 100, "clipped_fraction": 0.2, "skipped": 3}
    assert clipper.metrics() == pytest.approx(expected)
    nothing = {"steps": 0, "mean_norm": math.nan, "largest_norm": math.nan, "clipped_fraction": 0, "skipped": 0}
    assert clipper.metrics() == pytest.approx(nothing, nan_ok=True)
    clip(clipper, model, 1)
    assert clipper.metrics() == nothing | {"steps": 1, "mean_norm": 1, "largest_norm": 1}
    assert clipper.history is None


def test_a_retried_step_counts_once():
    model = weights("a")
    clipper, optimizer = Clipper(model, Norm(1), history=3), torch.optim.SGD(model.parameters())
    model["a"].sum().backward()
    failing = optimizer.register_step_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        clipper.step(optimizer)
    failing.remove()
    clipper.step(optimizer)
    assert (clipper.metrics()["steps"], clipper.history.next_step, clipper.history.norms()) == (1, 1, {"a": 2})


@pytest.mark.parametrize(
    "rule", [Norm(0.1), Norm(0.1, 1), Norm(0.1, math.inf), Value(0.01), AGC(0.1, unitwise=True), ZClip()], ids=str
)
def test_norms_are_unscaled_and_unclipped_and_the_step_is_the_same(rule):
    model, twin, scaler, order = mlp(), mlp(), GradScaler("cpu"), getattr(rule, "norm_type", 2)
    clipper = Clipper(model, rule, history=2, by_rank=True)
    scaler.scale(loss(model, batch(0, 0))).backward()
    loss(twin, batch(0, 0)).backward()
    expected = {name: float(param.grad.norm(order)) for name, param in twin.named_parameters()}
    first = float(torch.cat([twin[0].weight.grad.flatten(), twin[0].bias.grad]).norm(order))
    own = float(torch.nn.utils.get_total_norm([param.grad for param in twin.parameters()]))
    assert clipper.clip(scaler=scaler).as_dict() == pytest.approx(Clipper(twin, rule).clip().as_dict())
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    assert list(clipper.history.norms()) == list(expected) and clipper.history.norms() == pytest.approx(expected)
    assert list(merged := clipper.history.norms(depth=1)) == [*"0234"] and merged["0"] == pytest.approx(first)
    assert clipper.history.by_rank() == pytest.approx([own])


def test_the_ring_keeps_the_last_calls_under_their_numbers():
    model = weights("a")
    clipper = Clipper(model, Norm(1), history=3)
    for norm in (9, 1, 5, 2):
        clip(clipper, model, norm)
    history = clipper.history
    assert (history.next_step, history.worst_step, history.norms(1), history.norms(-2)) == (4, 2, {"a": 1}, {"a": 5})
    with pytest.raises(IndexError, match=r"Step 0 is not in the history, which holds 3 from 1 to 3\. Ask sooner"):
        history.norms(0)
    history.next_step = 1000
    for norm in (math.nan, math.inf, 1e6):
        clip(clipper, model, norm)
    assert history.worst_step == 1001
    history.next_step = 1001  # A rollback: the later call stands for the step.
    clip(clipper, model, None)
    assert (history.worst_step, history.norms(1001)) == (1002, {"a": 0})
    assert clipper.state_dict().keys() == Clipper(model, Norm(1)).state_dict().keys()


def test_names_are_unique():
    parts = [nn.Linear(1, 1), nn.Linear(1, 1, bias=False), nn.Parameter(torch.ones(1))]
    parts[2].grad = torch.full((1,), 3.0)
    clipper = Clipper(parts, Norm(1), history=1)
    clipper.clip()
    assert clipper.history.norms() == {"0.weight": 0, "bias": 0, "1.weight": 0, "3": 3}
    assert "parameter 3" in clipper.history.explain()
    clipper = Clipper([parts[2], nn.ParameterList([torch.ones(1)])], Norm(1), history=1)
    clipper.clip()
    assert clipper.history.norms() == {"0.0": 0, "0": pytest.approx(1)}


def test_the_history_follows_a_model_that_changes_and_does_not_grow():
    model = weights("a", "b")
    clipper = Clipper(model, Norm(1), history=3)
    clip(clipper, model, 1, 2)
    model["c"] = model.pop("b")
    clip(clipper, model, 3, 4)
    del model["a"]
    clip(clipper, model, 5)
    assert [clipper.history.norms(step) for step in range(3)] == [{"a": 1, "b": 2}, {"a": 3, "c": 4}, {"c": 5}]
    sizes = []
    for turn in range(10, 40):
        model[f"p{turn}"] = model.pop(next(iter(model)))
        clip(clipper, model, turn)
        sizes.append(clipper.history.__getstate__()["norms"].numel())
    assert clipper.history.norms(-3) == {"p37": 37} and sizes[-1] == sizes[5]


@pytest.mark.parametrize(
    ("rule", "action"),
    [
        (Norm(2), "Norm clipped it to 2."),
        (Norm(500), "Norm left it as it was."),
        (Chain(SkipSpikes(), Norm(2)), "The rules clipped it to 2."),
        (Value(1), "Value clipped some gradients."),
        (SkipSpikes(None, above=7), "SkipSpikes skipped it, above 7."),
        (Chain(SkipSpikes(None, above=7), Norm(1)), "The rules skipped it."),
    ],
)
def test_explain_says_what_the_rule_did_and_where_the_norm_was(rule, action):
    history = recorded(rule, [2, 1, 2], [2, 1, 2], [60, 80, 0.001], [2, 1, 2]).history
    assert history.explain().splitlines() == [
        f"Step 2: norm 100, 33.3 times the median. {action}",
        "  b   64% of the squared norm, 80 times its median",
        "  a   36%, 30 times",
    ]
    assert history.explain(1).startswith("Step 1: norm 3, at the median.")
    assert "1 times" not in history.explain(1)


@pytest.mark.filterwarnings("ignore:None of this Clipper")
def test_explain_names_what_is_not_finite_and_takes_a_step_without_gradients():
    history = recorded(Norm(1), [None, None], [1, math.nan]).history
    assert history.explain() == "Step 1: norm nan. The step was skipped.\n  b  nan"
    assert history.explain(0) == "Step 0: norm 0. Norm left it as it was."
    assert recorded(Norm(1), [None]).history.explain() == history.explain(0)


@pytest.mark.parametrize("kind", ["tensors", "rows", "groups"])
def test_explain_names_those_clipped_most(kind):
    model = weights("a", "b", "c")
    groups = Groups({name: (model[name], Norm(1)) for name in "ab"})
    clipper = Clipper(model, groups if kind == "groups" else AGC(0.5, unitwise=kind == "rows"), history=2)
    clip(clipper, model, 2, 10, 0.5)
    assert clipper.history.explain().endswith("Clipped most, of 2:\n  b  scaled by 0.1\n  a  scaled by 0.5")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"history": -1}, ValueError, "from 0 to 1,000,000"),
        ({"history": 10**9}, ValueError, "from 0 to 1,000,000"),
        *[({"history": length}, TypeError, "must be a.* number") for length in (True, "ten", 2.5)],
        ({"history": 1, "by_rank": "false"}, TypeError, "pass True or False"),
        ({"by_rank": True}, ValueError, "such as history=1000"),
        ({"history": 1, "by_rank": True}, ValueError, "pass modules"),
    ],
)
def test_bad_arguments_are_refused(options, error, words):
    with pytest.raises(error, match=words):
        Clipper(mlp().parameters(), Norm(1), **options)


def test_bad_questions_say_what_to_do(monkeypatch):
    empty, history = Clipper(mlp(), Norm(1), history=1).history, recorded(Norm(1), [1]).history
    for name in [name for name in sys.modules if name.startswith("matplotlib")] or ["matplotlib"]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "distclip._history.picture", raising=False)
    for call, error, words in [
        *[(ask, IndexError, "is empty") for ask in (empty.norms, empty.explain, empty.plot, lambda: empty.worst_step)],
        (lambda: history.norms(5), IndexError, "Ask for one of those"),
        (lambda: history.norms(depth=0), ValueError, "1 or more"),
        (lambda: setattr(history, "next_step", -1), ValueError, "next_step is -1"),
        (history.by_rank, ValueError, "by_rank=True"),
        (history.plot, ModuleNotFoundError, "pip install matplotlib"),
    ]:
        with pytest.raises(error, match=words):
            call()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda clipper: pickle.loads(pickle.dumps(clipper))])
def test_a_copy_goes_on_by_itself(duplicate):
    model = nn.Linear(4, 1, bias=False)
    clipper = Clipper(model, Norm(9), history=3, by_rank=True)
    model(torch.ones(4)).backward()
    clipper.clip()
    twin, copied = duplicate((model, clipper))
    twin.zero_grad()
    twin(torch.full((4,), 2.0)).backward()
    copied.clip()
    clipper.clip()
    assert [copied.history.by_rank(0), copied.history.by_rank(1), clipper.history.by_rank(1)] == [[2], [4], [0]]
    assert copied.history.norms() == {"weight": 4} and copied.metrics()["mean_norm"] == 3
    model.clipper = clipper
    assert duplicate(model).clipper.history.next_step == 2


def test_a_clipper_that_the_release_pickled_has_metrics():
    param, clipper = pickle.loads((FIXTURES / "0.1.0" / "clipper_zclip.pickle").read_bytes())
    param.grad = torch.ones_like(param)
    clipper.clip()
    assert clipper.history is None and clipper.metrics()["largest_norm"] == pytest.approx(param.numel() ** 0.5)


class Count(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.operations += 1
        return operation(*args, **kwargs or {})


def test_recording_reads_nothing_on_the_host_and_takes_no_more_operations_for_more_tensors():
    def operations(layers, **options):
        model = nn.Sequential(*(nn.Linear(2, 2, device="meta") for _ in range(layers)))  # Reading these would raise.
        clipper = Clipper(model, Chain(AGC(0.1), ZClip()), **options)
        for _ in range(2):
            model(torch.ones(2, device="meta")).sum().backward()
            with Count() as count:
                clipper.clip()
                if options:
                    clipper.history.next_step = 7
        return count.operations

    extra = [operations(layers, history=4, by_rank=True) - operations(layers) for layers in (1, 9)]
    assert extra[0] == extra[1] < 40


@pytest.mark.long
@torch_at_least("2.13", "its compiler cannot trace the package")
@pytest.mark.parametrize("history", [0, 2])
def test_a_compiled_call_counts_and_is_one_graph_without_a_history(history, fresh_compiler):
    model = weights("a")
    clipper = Clipper(model, Norm(1), history=history)
    clip(clipper, model, 2)
    compiled = torch.compile(lambda: clipper.clip().total_norm, fullgraph=not history, backend="aot_eager")
    for _ in range(2):
        model["a"].grad.fill_(4)
        compiled()
    assert clipper.metrics() == {"steps": 3, "mean_norm": 6, "largest_norm": 8, "clipped_fraction": 1, "skipped": 0}
    assert not history or clipper.history.norms(2) == {"a": 8}


@needs_gpu
def test_a_graphs_replay_advances_the_history():
    model, graph = weights("a").cuda(), torch.cuda.CUDAGraph()
    clipper = Clipper(model, Norm(1), history=2)
    clip(clipper, model, 2)
    with torch.cuda.graph(graph):
        clipper.clip()
    for value in (4, 3):
        model["a"].grad.fill_(value)
        graph.replay()
    assert [clipper.history.norms(step) for step in (1, 2)] == [{"a": 8}, {"a": 6}]
    assert clipper.metrics()["steps"] == 3


def test_errors_and_the_warning_name_the_parameters_that_are_not_finite():
    model = weights(*"abcdefgh")
    with pytest.raises(RuntimeError, match=r"NaN or inf in the gradients of b and h\. Pass on_nonfinite"):
        clip(Clipper(model, Norm(1), on_nonfinite="raise"), model, 1, math.nan, None, 1, 1, 1, 1, math.inf)
    with pytest.raises(RuntimeError, match=r"^The total norm of order 2\.0 .* of parameter 1 and parameter 7\."):
        distclip.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)
    with pytest.raises(RuntimeError, match=r"NaN or inf in tensor 1\."):
        distclip.get_total_norm([torch.ones(1), torch.tensor(math.inf)], error_if_nonfinite=True)
    clipper = Clipper(model, Norm(1))
    with pytest.warns(RuntimeWarning, match="gradients of b, c, d, e, f and 2 more"):
        for _ in range(20):
            clip(clipper, model, 1, *[math.nan] * 7)
    with pytest.raises(RuntimeError, match="of 7 that only an optimizer holds"):
        Clipper(model["a"], Norm(1), on_nonfinite="raise").step(torch.optim.SGD(model.parameters()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layers", "depth", "label"), [(2, None, "blocks.1.qkv.weight"), (80, None, "blocks.1"), (2, 1, "blocks")]
)
def test_the_plot_shows_the_spike_under_labels_that_do_not_overlap(layers, depth, label):
    model = LanguageModel(5, 4, layers)
    clipper, names = Clipper(model, Norm(50), history=5), [name for name, _ in model.named_parameters()]
    for step, spike in enumerate([1, 1, 1000, 1, math.nan]):
        clip(clipper, model, *[spike if name == "blocks.1.qkv.weight" else 1 for name in names])
        clipper.history.next_step = step + 101
    figure = clipper.history.plot(depth)
    figure.draw_without_rendering()
    top, bottom = figure.axes[:2]
    labels, cells = bottom.get_yticklabels(), bottom.images[0].get_array()
    boxes = [each.get_window_extent() for each in labels]
    assert not any(one.overlaps(other) for one, other in itertools.pairwise(boxes))
    row, column = divmod(int(cells.argmax()), 5)
    assert labels[row].get_text() in (label, label.removesuffix(".weight")) and column == 2 and cells.mask[row, 4]
    assert not top.get_legend().get_window_extent().overlaps(top._left_title.get_window_extent())
    assert "102" in [each.get_text() for each in bottom.get_xticklabels()]
    marks = ["norm", "Norm's threshold", "clipped", "not finite, skipped"]
    assert [text.get_text() for text in top.get_legend().get_texts()] == marks


@pytest.mark.long
def test_importing_distclip_does_not_load_matplotlib():
    assert command(sys.executable, "-c", "import sys, distclip; print('matplotlib' in sys.modules)").endswith("False\n")
