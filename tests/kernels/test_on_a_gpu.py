"""What only a real card can show: streams, pending uploads, CUDA graphs, and sizes beyond the interpreter."""

import math

import pytest
import torch
from torch import nn

import distclip
from back_ends import NARROW, assert_same_bits, launches, needs_triton
from distclip import AGC, AutoClip, Clipper, Norm, Value, ZClip
from distclip._kernels import Batch, Units, devices, vector

pytestmark = [pytest.mark.gpu, needs_triton]
CUDA = torch.device("cuda", 0)
A_WHILE = 10**9  # cycles


@pytest.fixture(autouse=True)
def _triton(monkeypatch):
    monkeypatch.setenv("DISTCLIP_KERNELS", "triton")


def twins(dtype=torch.float32, shapes=((300, 70), (70,), (33, 2048), (5, 3, 3, 3), (1_000_003,))):
    """Two lists of parameters with equal weights and gradients."""
    pairs = [torch.randn(2, *shape, device=CUDA).to(dtype) for shape in shapes]
    lists = [[nn.Parameter(pair[0].clone()) for pair in pairs] for _ in range(2)]
    for params in lists:
        for param, pair in zip(params, pairs, strict=True):
            param.grad = pair[1].clone()
    return lists


def grads(params):
    return [param.grad for param in params]


def test_tables_that_are_still_on_their_way_are_not_rewritten():
    half = torch.tensor(0.5, device=CUDA)

    def steps(shift):
        tensors = [[torch.ones(shift + step + size, device=CUDA) for size in (5, 20_000)] for step in range(40)]
        torch.cuda._sleep(A_WHILE)
        squares = []
        for step in tensors:
            batch = Batch(step)
            squares.append(batch.sum_of_powers(2.0, CUDA))
            batch.scale_(half)
        return tensors, squares, not torch.cuda.current_stream().query()

    for shift in (200, 100):  # To compile, and then to fill the allocators, which may wait while they grow.
        steps(shift)
        torch.cuda.synchronize()
    tensors, squares, ran_ahead = steps(0)
    assert torch.cat(squares).tolist() == [20_005 + 2 * step for step in range(40)]
    assert all((tensor == 0.5).all() for step in tensors for tensor in step)
    assert ran_ahead


def test_a_side_stream_does_not_use_what_another_has_yet_to_upload():
    Batch([torch.ones(3, device=CUDA)]).sum_of_powers(2.0, CUDA)
    tensors, results = [torch.full((12_345,), 2.0, device=CUDA)], []
    slow, quick = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    for stream in (slow, quick):
        with torch.cuda.stream(stream):
            if stream is slow:
                torch.cuda._sleep(A_WHILE)
            results.append(Batch(tensors).sum_of_powers(2.0, CUDA) + vector((314, 159), torch.float64, CUDA).sum())
    torch.cuda.synchronize()
    assert torch.cat(results).tolist() == [4 * 12_345 + 473] * 2


def test_a_write_on_a_side_stream_follows_that_streams_work():
    tensor, half = torch.zeros(50_000, device=CUDA), torch.tensor(0.5, device=CUDA)
    Batch([tensor]).scale_(half)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(A_WHILE)
        Batch([tensor.fill_(4)]).scale_(half)
    torch.cuda.synchronize()
    assert (tensor == 2).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_may_lie_on_a_device_that_is_not_current():
    tensors = [torch.ones(4, 5, device=f"cuda:{index}") for index in (1, 0)]
    Batch(tensors).scale_(torch.tensor(0.5, device=CUDA))
    assert Units(tensors, [1, 4]).sums_of_powers(2.0, CUDA).tolist() == [5] + [1.25] * 4


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("limit", [0.37, 1e9])
def test_the_unsharded_functions_have_torchs_bits(dtype, limit):
    ours, theirs = twins(dtype)
    with launches() as counts:
        assert_same_bits([distclip.clip_grad_norm_(ours, limit)], [nn.utils.clip_grad_norm_(theirs, limit)])
        assert_same_bits(grads(ours), grads(theirs))
        distclip.clip_grad_value_(ours, 3e-4)
    nn.utils.clip_grad_value_(theirs, 3e-4)
    assert_same_bits(grads(ours), grads(theirs))
    assert counts["scale"] and counts["clamp"]


def test_elements_beyond_two_to_the_31_are_reached():
    if torch.cuda.mem_get_info()[0] < 2**33:
        pytest.skip("needs 8 GiB free")
    tensor = torch.zeros(2**21 + 4, 1024, dtype=torch.bfloat16, device=CUDA)
    tensor[-1, -1] = 8
    batch, units = Batch([tensor]), Units([tensor], [len(tensor)])
    batch.scale_(torch.tensor(0.5, device=CUDA))
    units.scale_(torch.full((len(tensor),), 0.5, device=CUDA))
    assert [batch.sum_of_powers(2.0, CUDA).item(), units.sums_of_powers(2.0, CUDA)[-1].item()] == [4, 4]
    assert Units([tensor]).sums_of_powers(math.inf, CUDA).item() == 2


@pytest.mark.parametrize("rule", [Norm(1.0), Value(0.5), AGC(0.1), AGC(0.1, unitwise=True)], ids=repr)
def test_gpt2_takes_under_16_mib_more(rule):
    block = [(2304, 768), (768, 768), (3072, 768), (768, 3072), (2304,), (3072,), *[(768,)] * 6]
    params, _ = twins(shapes=[(50257, 768), (1024, 768), (768,), (768,), *block * 12])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    Clipper(params, rule).clip()
    assert torch.cuda.max_memory_allocated() - before < 16 * 2**20


def captured(call):
    """A graph of `call` and its result. As torch asks, the call runs once before, on a side stream."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        call()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        result = call()
    devices._uploaded.cache_clear()  # The graph must not need what a cache may drop.
    torch.cuda.empty_cache()
    return graph, result


def refill(ours, theirs, scale):
    for mine, other in zip(grads(ours), grads(theirs), strict=True):
        other.copy_(mine.normal_(std=scale))


FUNCTIONS = {
    "norm": lambda params: distclip.clip_grad_norm_(params, 900.0),
    "precise norm": lambda params: distclip.clip_grad_norm_(params, 900.0, precise=True),
    "value": lambda params: distclip.clip_grad_value_(params, 0.5),
    "agc": lambda params: distclip.clip_grad_agc_(params, 0.5),
    "unit-wise agc": lambda params: distclip.clip_grad_agc_(params, 0.5, unitwise=True),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_can_be_captured_in_a_graph(name):
    ours, theirs = twins()
    graph, result = captured(lambda: FUNCTIONS[name](ours))
    for scale in (0.1, 3.0):
        refill(ours, theirs, scale)
        graph.replay()
        torch.testing.assert_close(result, FUNCTIONS[name](theirs), rtol=1e-5, atol=0)
        torch.testing.assert_close(grads(ours), grads(theirs), rtol=1e-5, atol=0)


RULES = [
    Norm(900.0),
    Value(0.5),
    AGC(0.5),
    AGC(0.5, unitwise=True),
    AutoClip(50, window=4),
    ZClip(warmup_steps=3, max_norm=None),
]


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_a_replay_of_a_captured_clipper_advances_its_state(rule):
    ours, theirs = twins()
    graphed, eager = Clipper(ours, rule), Clipper(theirs, rule)
    graph, report = captured(graphed.clip)
    eager.clip()
    for scale in (0.5, 2.0, 1.0, 1.5, 30.0, 0.1):
        refill(ours, theirs, scale)
        graph.replay()
        torch.testing.assert_close(report.total_norm, eager.clip().total_norm, rtol=1e-5, atol=0)
        torch.testing.assert_close(grads(ours), grads(theirs), rtol=1e-4, atol=0)
    torch.testing.assert_close(tensors_in(graphed.state_dict()), tensors_in(eager.state_dict()), rtol=1e-4, atol=0)


def tensors_in(state):
    if isinstance(state, dict):
        return [tensor for value in state.values() for tensor in tensors_in(value)]
    return [state] if isinstance(state, torch.Tensor) else []
