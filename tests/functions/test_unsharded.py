"""With nothing sharded, the functions are torch's, bit for bit, apart from the deliberate differences."""

import math
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import distclip
from oracle import agc, norm_of

seeded = settings(max_examples=250, derandomize=True, deadline=None, database=None)
REAL = [torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16]
STRIDES = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "gaps": lambda t: torch.stack([t, t], -1)[..., 0],
}
tensor_specs = st.lists(
    st.fixed_dictionaries(
        {
            "shape": st.sampled_from([(), (0,), (1,), (7,), (3, 0), (5, 4), (2, 3, 4), (70, 33), (130, 77)]),
            "dtype": st.sampled_from([*REAL, *REAL, torch.complex64]),
            "strides": st.sampled_from(sorted(STRIDES)),
            "scale": st.sampled_from([0, 1e-20, 1e-3, 1, 1, 1e3]),
            "special": st.sampled_from([*[None] * 12, "no gradient", "twice", math.nan, math.inf, -math.inf]),
        }
    ),
    max_size=5,
)
limits = st.sampled_from([0, 1e-3, 0.3, 1, 1e4, 1e9, math.inf])
foreaches = st.sampled_from([None, True, False])
on_each_device = pytest.mark.parametrize("device", ["cpu", "cuda"])


def build(specs, device="cpu"):
    generator, params = torch.Generator().manual_seed(0), []
    for spec in specs:
        wide = torch.complex128 if spec["dtype"].is_complex else torch.float64
        value, grad = (torch.randn(spec["shape"], generator=generator, dtype=wide) for _ in range(2))
        grad = (grad * spec["scale"]).to(device, spec["dtype"])
        if isinstance(spec["special"], float):
            grad.view(-1)[-1:] = spec["special"]
        param = nn.Parameter(value.to(device, spec["dtype"]))
        param.grad = None if spec["special"] == "no gradient" else STRIDES[spec["strides"]](grad)
        params += [param] * (2 if spec["special"] == "twice" else 1)
    return params


def bits(tensor):
    if tensor is None:
        return None
    return (
        tensor.dtype,
        tensor.shape,
        bytes(tensor.new_empty(tensor.shape).copy_(tensor).view(-1).view(torch.uint8).tolist()),
    )


def outcome(call, params):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", r"\w+ is 0, which erases")  # a deliberate difference
        try:
            result = bits(call(params))
        except Exception as error:
            return type(error)
    return result, [bits(param.grad) for param in params], [warning.category for warning in caught]


def scalable(params, device):
    """On CUDA, a foreach kernel's blocks race on a gradient that is listed twice, so torch has no one result."""
    return list(dict.fromkeys(params)) if device == "cuda" else params


def measurable(specs, order):
    """torch raises on an empty gradient under the inf norm, and distclip passes over it."""
    return [spec for spec in specs if order != "inf" or 0 not in spec["shape"]]


def assert_same(call, specs, device):
    outcome(lambda params: call(nn.utils, params), build(specs, device))  # Some of its warnings come only once.
    ours, theirs = (outcome(lambda p: call(api, p), build(specs, device)) for api in (distclip, nn.utils))
    assert ours == theirs


@on_each_device
@seeded
@given(
    tensor_specs,
    limits,
    st.sampled_from([2, 2, 1, 3.5, 0, -1, "inf", "inf", "-inf"]),
    st.booleans(),
    foreaches,
)
def test_norm_clipping_has_torchs_bits(device, specs, limit, order, strict, foreach):
    assert_same(
        lambda api, params: api.clip_grad_norm_(scalable(params, device), limit, order, strict, foreach),
        measurable(specs, order),
        device,
    )


@on_each_device
@seeded
@given(tensor_specs, limits, foreaches)
def test_value_clipping_has_torchs_bits(device, specs, limit, foreach):
    assert_same(lambda api, params: api.clip_grad_value_(params, limit, foreach), specs, device)


@on_each_device
@seeded
@given(tensor_specs, limits, st.sampled_from([2, 0, "inf"]), foreaches)
def test_the_two_halves_have_torchs_bits(device, specs, limit, order, foreach):
    def call(api, params):
        norm = api.get_total_norm([param.grad for param in params if param.grad is not None], order, False, foreach)
        api.clip_grads_with_norm_(scalable(params, device), limit, norm, foreach)
        return norm

    assert_same(call, measurable(specs, order), device)


@on_each_device
@seeded
@given(tensor_specs, st.sampled_from([0.01, 0.7, 100]), foreaches)
def test_agc_has_the_bits_of_its_foreach_expression(device, specs, clip, foreach):
    def expression(params):
        for param in {id(param): param for param in params if param.grad is not None}.values():
            limit = torch._foreach_mul(torch._foreach_clamp_min(torch._foreach_norm([param.detach()]), 1e-3), clip)
            ratio = torch._foreach_clamp_min(torch._foreach_div(torch._foreach_norm([param.grad]), limit), 1.0)
            torch._foreach_mul_([param.grad], torch._foreach_reciprocal(ratio))

    ours = outcome(lambda params: distclip.clip_grad_agc_(params, clip, foreach=foreach), build(specs, device))
    assert ours == outcome(expression, build(specs, device))


def with_grad(grad):
    param = nn.Parameter(torch.randn(grad.shape, device=grad.device).to(grad.dtype))
    param.grad = grad
    return param


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64])
@pytest.mark.parametrize("strides", STRIDES)
def test_precise_norms_and_unitwise_agc_on_large_tensors(dtype, strides, device):
    shapes = [(700, 1001), (2, 300_000), (9, 3, 1000), (40, 5), (), (0, 3), *[(8000,)] * 40]
    drawn = torch.complex64 if dtype.is_complex else torch.float32
    params = [with_grad(STRIDES[strides](torch.randn(shape, dtype=drawn).to(device, dtype))) for shape in shapes]
    sizes = [param.grad.abs() for param in params]
    for order in (1, 2, 3, math.inf):
        norm = distclip.total_grad_norm(params, order, precise=True)
        assert norm.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
        assert norm.item() == pytest.approx(norm_of(sizes, order), rel=1e-6)
    distclip.clip_grad_agc_(params, 0.5, unitwise=True)
    for param, size in zip(params, sizes, strict=True):
        rtol = 1e-5 if size.element_size() > 2 else 2**-7
        torch.testing.assert_close(param.grad.abs().double(), agc(param.abs(), size, 0.5, True), rtol=rtol, atol=1e-7)


@pytest.mark.parametrize("order", [1, 2])
def test_precise_keeps_the_digits_that_a_running_sum_loses(order, device):
    param = with_grad(torch.full((2**24,), 0.1, device=device))
    expected = float(param.grad[0]) * 2 ** (24 / order)
    assert distclip.clip_grad_norm_(param, 1, order, precise=True).item() == pytest.approx(expected, rel=1e-5)
    assert param.grad[0].item() == pytest.approx(2 ** (-24 / order), rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_precise_norms_survive_small_elements_after_large_ones(dtype, device):
    grad = torch.full((64, 4096), 2**-12, dtype=dtype, device=device)  # Each square is half an ulp of 1.
    grad[:, :64] = 1
    assert distclip.get_total_norm(grad, precise=True).item() == pytest.approx(norm_of([grad]), rel=1e-5)
    grad[3, 100] = math.inf
    assert distclip.get_total_norm(grad, precise=True) == math.inf


@pytest.mark.parametrize("order", [0, -1, "-inf"])
def test_precise_takes_every_order_that_torch_does(order):
    grads = [torch.randn(5), torch.randn(3, 2)]
    torch.testing.assert_close(
        distclip.get_total_norm(grads, order, precise=True), nn.utils.get_total_norm(grads, order)
    )


@pytest.mark.parametrize(
    "call",
    [
        *[lambda model, order=order: distclip.clip_grad_norm_(model, 0.5, order) for order in (2, 1, "inf", "-inf")],
        lambda model: distclip.clip_grad_value_(model, 0.3),
        lambda model: distclip.clip_grad_agc_(model, 0.1),
        lambda model: distclip.clip_grad_agc_(model, 0.1, unitwise=True),
        lambda model: distclip.named_grad_norms(model),
        lambda model: distclip.Clipper(model, distclip.AGC(0.1)).clip().total_norm,
    ],
)
def test_sparse_gradients_are_clipped_like_dense_ones(call, device):
    results = []
    for sparse in (True, False):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 4, sparse=sparse), nn.Linear(4, 2)).to(device)
        model(torch.tensor([1, 1, 1, 4, 7], device=device)).square().sum().backward()
        results.append((call(model), [param.grad.to_dense() for param in model.parameters()]))
        assert model[0].weight.grad.is_sparse == sparse
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("chosen", [[0, 1, 2, 3, 4, 5], [0, 2, 3, 5], [5, 4, 1, 0], [1]])
def test_gradients_that_share_a_buffer_are_clipped_and_their_neighbours_are_not(chosen, device):
    buffer = torch.arange(1.0, 41, device=device)
    views = [
        buffer[:6].view(2, 3),
        buffer[6:10],
        buffer[10:16].view(2, 3).t(),
        buffer[16:16],
        buffer[16:24:2],
        buffer[24:],
    ]
    params, expected = [with_grad(views[index]) for index in chosen], buffer.clone()
    places = torch.cat([param.grad.flatten() for param in params]).long() - 1
    expected[places] /= expected[places].norm()
    distclip.clip_grad_norm_(params, 1, topology=distclip.Topology())
    torch.testing.assert_close(buffer, expected)


@pytest.mark.parametrize("rule", [distclip.Norm(0.5), distclip.Value(0.3), distclip.AGC(0.1, unitwise=True)], ids=repr)
def test_csr_gradients_are_clipped_like_dense_ones(rule):
    value = torch.randn(5, 4) * (torch.rand(5, 4) < 0.6)
    dense, sparse = nn.Parameter(value.clone()), nn.Parameter(value.to_sparse_csr())
    dense.grad, sparse.grad = value * 3, (value * 3).to_sparse_csr()
    torch.testing.assert_close(*(distclip.Clipper(param, rule).clip().total_norm for param in (dense, sparse)))
    torch.testing.assert_close(sparse.grad.to_dense(), dense.grad)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_default_device_plays_no_part(dtype):
    params = [with_grad(torch.ones(shape, dtype=dtype)) for shape in [(3, 4096), (12,)]]
    frozen = nn.Parameter(torch.ones(2, dtype=torch.complex64), requires_grad=False)
    with torch.device("meta"):
        assert distclip.clip_grad_norm_(params, 9, "inf") == 1
        assert distclip.total_grad_norm(params, 1, precise=True) == 12_300
        for rule in (distclip.Value(0.5), distclip.AGC(0.1, unitwise=True), distclip.ZClip()):
            assert distclip.Clipper([*params, frozen], rule).clip().clipped


def small_model():
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))
    model(torch.randn(5, 3)).square().sum().backward()
    return model


def test_a_parameter_met_twice_through_a_module_counts_once():
    model = small_model()
    expected = nn.utils.get_total_norm([param.grad for param in model.parameters()])
    assert distclip.total_grad_norm(part for part in [model, model[0], model[2].bias]) == expected


def test_exclude_takes_modules_and_parameters():
    model = small_model()
    before = [param.grad.clone() for param in model.parameters()]
    distclip.clip_grad_agc_(model, 1e-4, exclude=[model[2], model[1], model[0].bias])
    unchanged = [torch.equal(param.grad, grad) for param, grad in zip(model.parameters(), before, strict=True)]
    assert unchanged == [False, True, True, True]


def test_an_empty_generator_gets_a_warning_at_the_callers_line():
    with pytest.warns(UserWarning, match="empty generator") as caught:
        assert distclip.clip_grad_norm_(nn.ReLU().parameters(), 1) == 0
    assert caught[0].filename == __file__


def test_foreach_is_refused_where_torch_refuses_it():
    for call in (
        nn.utils.clip_grad_norm_,
        distclip.clip_grad_norm_,
        distclip.clip_grad_value_,
        distclip.clip_grad_agc_,
    ):
        with pytest.raises(RuntimeError, match="foreach=True"):
            call(with_grad(torch.ones(2, device="meta")), 1, foreach=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: distclip.clip_grad_norm_(m, -1), ValueError, "max_norm is -1"),
        (lambda m: distclip.clip_grad_norm_(m, math.nan), ValueError, "max_norm is nan"),
        (lambda m: distclip.clip_grad_norm_(m, None), TypeError, "max_norm must be a number"),
        (lambda m: distclip.clip_grad_norm_(m, 0.1, "fro"), ValueError, "norm_type must be a number"),
        (lambda m: distclip.clip_grad_norm_([m, 3], 0.1), TypeError, "type int"),
        (lambda m: distclip.clip_grad_norm_(m.named_parameters(), 0.1), TypeError, "without names"),
        (lambda m: distclip.clip_grad_norm_(dict(m.named_parameters()), 0.1), TypeError, "values"),
        (lambda m: distclip.clip_grad_norm_(None, 0.1), TypeError, "not NoneType"),
        (lambda m: distclip.clip_grad_norm_(m, 0.1, topology="pp"), TypeError, "distclip.Topology"),
        (lambda m: distclip.clip_grad_value_(m, -0.1), ValueError, "clip_value"),
        (lambda m: distclip.clip_grad_agc_(m, math.nan), ValueError, "clip is nan"),
        (lambda m: distclip.clip_grad_agc_(m, 0.1, -1), ValueError, "pmin"),
        (lambda m: distclip.clip_grad_agc_(m, 0.1, exclude=nn.Linear(4, 2)), ValueError, "exclude holds Linear"),
        (lambda m: distclip.clip_grad_agc_(m, 0.1, exclude=[2]), TypeError, "exclude holds"),
        (lambda m: distclip.clip_grads_with_norm_(m, -1, torch.tensor(9.0)), ValueError, "max_norm"),
        (lambda m: distclip.clip_grads_with_norm_(m, 1, 9.0), TypeError, "must be a tensor"),
        (lambda m: distclip.get_total_norm(m), TypeError, "total_grad_norm"),
        (lambda m: distclip.named_grad_norms(m.parameters()), TypeError, "pass the model"),
        (lambda m: distclip.Topology(pipeline="pp"), TypeError, "ProcessGroup"),
        (lambda m: distclip.Topology(splits=[m]), TypeError, "Split objects"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, error, message):
    model = small_model()
    before = [bits(param.grad) for param in model.parameters()]
    with pytest.raises(error, match=message):
        call(model)
    assert [bits(param.grad) for param in model.parameters()] == before
