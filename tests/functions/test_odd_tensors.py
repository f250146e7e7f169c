"""Gradients, layers and modes that are rare, in one process."""

import contextlib
import itertools
import math

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import distclip
from calls import BY_A_CLIPPER, CALLS, LIMIT, assert_clips, copies, holder
from distclip import AGC, Clipper, Topology
from models import backpropagated
from oracle import norm_of

each_call = pytest.mark.parametrize("name", CALLS)
DECLARED = {"topology": Topology()}  # With a topology, plain tensors take the path of sharded ones.


@each_call
def test_empty_gradients_add_nothing(name):
    for options in ({}, DECLARED):
        full, empty = holder(torch.randn(3, 2)), [holder(torch.empty(shape)) for shape in [(0, 4), (4, 0), (0,)]]
        assert_clips(name, [empty[0], full, *empty[1:]], [full], **options)
        CALLS[name][0](empty, **options)


def test_the_inf_norm_of_empty_gradients_is_zero():
    module = nn.ParameterList([holder(torch.empty(0, 3)), holder(torch.empty(0, dtype=torch.bfloat16))])
    assert distclip.total_grad_norm(module, math.inf) == distclip.get_total_norm([torch.empty(0)], math.inf) == 0
    assert [norm.item() for norm in distclip.named_grad_norms(module, math.inf).values()] == [0, 0]


def _aliased_by_autograd():
    a, b = nn.Parameter(torch.randn(4)), nn.Parameter(torch.randn(4) * 3)
    ((a.view(2, 2) + b.view(2, 2)) * torch.randn(2, 2)).sum().backward()
    assert a.grad.data_ptr() == b.grad.data_ptr()
    return [a, b]


def _views(*cuts):
    return lambda: (lambda buffer: [holder(cut(buffer)) for cut in cuts])(torch.randn(4, 6))


SHARED = {
    "aliased": _aliased_by_autograd,
    "the same tensor": _views(lambda b: b, lambda b: b, lambda b: b.t()),
    "overlapping": _views(lambda b: b[:3], lambda b: b[2:], lambda b: b.view(-1)[5:9]),
    "expanded": _views(lambda b: b[0].expand(3, 6), lambda b: b[1, 0].expand(5)),
    "windows": _views(lambda b: b.view(-1).unfold(0, 4, 2)),
}


@each_call
def test_gradients_that_share_memory_are_clipped_once(name):
    for build in SHARED.values():
        if name != "two halves":  # Its second half takes no topology.
            params = build()
            assert_clips(name, params, params, **DECLARED)
        if "agc" in name or name in BY_A_CLIPPER:
            params = build()
            assert_clips(name, params, params)


def test_on_plain_tensors_aliased_gradients_keep_torchs_result():
    ours = _aliased_by_autograd()
    theirs = _views(lambda _: ours[0].grad.clone())()
    theirs.append(holder(theirs[0].grad))
    assert distclip.clip_grad_norm_(ours, LIMIT) == nn.utils.clip_grad_norm_(theirs, LIMIT)
    assert torch.equal(ours[1].grad, theirs[1].grad)


@each_call
def test_views_of_one_buffer_in_two_dtypes_stay_apart(name):
    for other, options in itertools.product([torch.float64, torch.bfloat16], [{}, DECLARED]):
        buffer = torch.zeros(32)
        views = [buffer[:6].view(2, 3), buffer[6:14].view(other), buffer[14:20], buffer[20:28].view(other)]
        params = [holder(view.copy_(torch.randn(view.shape))) for view in views]
        assert_clips(name, params, params, rtol=0.02, **options)
        assert all(param.grad is view for param, view in zip(params, views, strict=True)) and not buffer[28:].any()


def test_complex_views_beside_real_ones_are_scaled_once():
    buffer = torch.randn(20)
    expected = torch.cat([buffer[:19] / buffer[:19].norm(), buffer[19:]])
    views = [buffer[:4], torch.view_as_complex(buffer[4:12].view(4, 2)), buffer[12:19]]
    Clipper([holder(view) for view in views], distclip.Norm(1)).clip()
    torch.testing.assert_close(buffer, expected)


IDLE = {
    "lazy": lambda: nn.LazyLinear(3),
    "lazy and frozen": lambda: nn.ParameterList([nn.UninitializedParameter(requires_grad=False)]),
    "frozen": lambda: nn.Linear(2, 3).requires_grad_(False),
    "integer": lambda: nn.ParameterList([nn.Parameter(torch.ones(2, 3, dtype=torch.int8), requires_grad=False)]),
    "meta": lambda: nn.Linear(2, 3, device="meta"),
    "meta and frozen": lambda: nn.Linear(2, 3, device="meta").requires_grad_(False),
}


@pytest.mark.parametrize("idle", IDLE)
@pytest.mark.parametrize("checked", "01")
def test_layers_that_take_no_part_are_passed_over(idle, checked, monkeypatch):
    monkeypatch.setenv("DISTCLIP_CHECK", checked)
    for name, options in itertools.product(CALLS, [{}, DECLARED]):
        live = nn.ParameterList([holder(torch.randn(3, 2)), holder(torch.randn(3))])
        model = nn.Sequential(IDLE[idle](), live)
        assert_clips(name, model, list(live), **options)
    norms = distclip.named_grad_norms(model)
    assert list(norms) == [name for name, _ in model.named_parameters()]
    assert [norm.item() for norm in norms.values()] == pytest.approx(
        [0] * (len(norms) - 2) + [norm_of([param.grad]) for param in live]
    )
    assert_clips("l2", model, list(live), foreach=True)
    distclip.clip_grad_agc_(model, LIMIT, exclude=model[0])
    assert "plain" in Clipper(model, AGC(LIMIT, unitwise=True)).describe()


@each_call
def test_autocast_changes_no_bit(name):
    def clipped(context, dtypes, options):
        torch.manual_seed(0)
        params = [holder(torch.randn(shape).to(dtype)) for dtype in dtypes for shape in [(70, 40), (5,)]]
        with context:
            CALLS[name][0](params, **options)
            norms = distclip.named_grad_norms(nn.ParameterList(params))
            return (
                [param.grad for param in params],
                norms,
                distclip.get_total_norm(params, precise=bool(options)),
            )

    narrow = [torch.bfloat16, torch.float16]
    for cast, dtypes, options in itertools.product(narrow, [[torch.float32], narrow], [{}, DECLARED]):
        found = clipped(torch.autocast("cpu", cast), dtypes, options)
        torch.testing.assert_close(found, clipped(contextlib.nullcontext(), dtypes, options), rtol=0, atol=0)


@each_call
def test_training_goes_on_after_a_call_under_inference_mode(name):
    table, dense, rows = nn.Embedding(7, 3, sparse=True), nn.Parameter(torch.randn(2, 3)), torch.tensor([1, 5, 1])
    for context in (torch.inference_mode, contextlib.nullcontext):
        (table(rows) @ dense.t()).square().sum().backward()  # The second one adds to what the first call left.
        twins = [holder(param.grad.to_dense().clone(), param.detach()) for param in (table.weight, dense)]
        with context():
            assert_clips(name, [table, dense], [table.weight, dense], twins, read=torch.Tensor.to_dense)
        table.weight.grad._values().mul_(2)
        torch.optim.SGD([table.weight, dense], 0.1).step()


@pytest.mark.parametrize(
    "rule", [distclip.Norm(LIMIT), AGC(LIMIT), distclip.AutoClip(), distclip.ZClip(warmup_steps=2)]
)
def test_a_clipper_that_began_under_inference_mode_learns_like_any_other(rule):
    def train(contexts):
        torch.manual_seed(0)
        params = _aliased_by_autograd()
        with contexts[0]():
            clipper = Clipper(params, rule)
        for context in contexts:
            with context():
                clipper.clip()
                clipper.load_state_dict(clipper.state_dict())
            sum(param.square().sum() for param in params).backward()
        return [param.grad for param in params]

    mixed = [torch.inference_mode, contextlib.nullcontext] * 2
    torch.testing.assert_close(train(mixed), train([contextlib.nullcontext] * 4), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["agc", "unit agc", "AGC", "unit AGC"])
def test_under_agc_a_weight_that_is_not_finite_sets_no_limit(name):
    for poison, options in itertools.product([math.nan, math.inf], [{}, DECLARED]):
        sound, spoilt = holder(torch.randn(2, 3)), holder(torch.full((2, 4), 3.0))
        spoilt.data[0, 1] = poison
        assert_clips(name, [spoilt, sound], [sound], **options)
        assert spoilt.grad[:, 0].tolist() == pytest.approx([3, LIMIT if "unit" in name else 3])


def test_an_infinite_agc_ratio_leaves_the_gradients_of_zero_weights_alone():
    param = holder(torch.ones(2, 2), torch.zeros(2, 2))
    for unitwise in (False, True):
        distclip.clip_grad_agc_(param, math.inf, pmin=0, unitwise=unitwise)
        assert Clipper(param, AGC(math.inf, pmin=0, unitwise=unitwise)).clip().finite
    assert torch.equal(param.grad, torch.ones(2, 2))


def test_an_infinite_limit_only_measures_except_with_torchs_bits():
    for options, poison in itertools.product([{}, {"precise": True}, DECLARED], [math.inf, math.nan]):
        params = [holder(torch.ones(2)), holder(torch.tensor([poison]))]
        assert not distclip.clip_grad_norm_(params, math.inf, **options).isfinite()
        assert params[0].grad.tolist() == [1, 1] if options else params[0].grad.isnan().all()


class WithoutFloat64(TorchDispatchMode):
    """Like MPS, which fake tensors claim to be on."""

    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in tree_leaves((args, result)):
            if isinstance(tensor, torch.Tensor) and tensor.device.type == "mps":
                self.calls += 1
                assert tensor.dtype not in (torch.float64, torch.complex128), f"{func} asks MPS for float64"
        return result


def test_float64_is_never_asked_of_a_device_that_lacks_it():
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        shapes = [((3, 2), torch.float32), ((3,), torch.bfloat16)]
        module = nn.ParameterList([holder(torch.empty(shape, dtype=dtype, device="mps")) for shape, dtype in shapes])
        calls = [lambda call=call: call(module, **DECLARED) for call, _ in CALLS.values()]
        calls += [lambda call=call: call(module) for call, _ in CALLS.values()]
        for order in (0.5, 3, math.inf):
            calls.append(lambda order=order: distclip.named_grad_norms(module, order))
        calls.append(lambda: distclip.total_grad_norm(module, -1, precise=True))
        for call in calls:
            with WithoutFloat64() as device:
                call()
            assert device.calls


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_is_read_like_any_other():
    model = backpropagated()
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    scripted, before = torch.jit.script(model), copies(param.grad for param in model.parameters())
    norms = distclip.named_grad_norms(scripted)
    assert list(norms) == [name for name, _ in model.named_parameters()]
    assert [norm.item() for norm in norms.values()] == pytest.approx([norm_of([grad]) for grad in before])
    assert_clips("l2", scripted, list(model.parameters()))
