"""`Batch` on every back end, against float64 and against torch."""

import gc
import math
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from back_ends import NARROW, Arena, assert_rounded, assert_same_bits, widened
from distclip._kernels import Batch, ExactBatch

REAL = [*NARROW, torch.float64]


def power_of(tensors, order):
    sizes = torch.cat([widened(tensor).abs().flatten() for tensor in tensors])
    return float(sizes.max() if order == math.inf else sizes.pow(order).sum())


def holders(grads):
    params = [nn.Parameter(torch.zeros_like(grad)) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    return params


@pytest.mark.parametrize("dtype", [*REAL, torch.complex64])
def test_powers_are_precise(on, dtype):
    tensors = Arena(dtype, on).awkward()
    for order in (1.0, 2.0, 3.0, math.inf):
        found = Batch(tensors).sum_of_powers(order, on)
        assert (found.shape, found.dtype, found.device) == ((1,), torch.float64, on)
        assert found.item() == pytest.approx(power_of(tensors, order), rel=1e-6)


@pytest.mark.parametrize("size", [1e-12, 1e18])
def test_a_norm_at_either_end_of_the_range_is_precise(on, size):
    tensors = [torch.full((10_000,), size / 100, device=on)]
    assert Batch(tensors).sum_of_powers(2.0, on).sqrt().item() == pytest.approx(size, rel=1e-5, abs=0)


@pytest.mark.parametrize("value", [math.nan, -math.nan, -math.inf])
@pytest.mark.parametrize("length", [4096, 4099])
def test_a_last_element_that_is_not_finite_shows_in_every_order(on, value, length):
    tensors = [torch.ones(3, device=on), torch.ones(length, device=on), torch.ones(2, dtype=torch.float16, device=on)]
    tensors[1][-1] = value
    for order in (1.0, 2.0, math.inf):
        assert Batch(tensors).sum_of_powers(order, on).item() == pytest.approx(abs(value), nan_ok=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("values", [(math.inf, 1), (math.inf, -math.inf), (math.inf, math.nan)])
def test_inf_and_nan_stay_apart_in_a_long_16_bit_tensor(on, dtype, values):
    tensor = torch.ones(3 * 4096, dtype=dtype, device=on)
    tensor[5], tensor[6] = values
    found = Batch([tensor]).sum_of_powers(2.0, on).item()
    assert found == pytest.approx(power_of([tensor], 2.0), nan_ok=True)


def test_no_elements_have_no_power_and_no_excess(on):
    for tensors in ([], [torch.empty(0, 2, device=on)]):
        batch = Batch(tensors)
        assert [batch.sum_of_powers(order, on).tolist() for order in (2.0, math.inf)] == [[0], [0]]
        assert [part.item() for part in batch.square_and_excess(1.0, on)] == [0, False]
        batch.scale_(torch.tensor(0.5, device=on))
        batch.clamp_(1.0)


@pytest.mark.parametrize("dtype", [*REAL, torch.complex64])
def test_scaling_reaches_every_element_and_nothing_beside_it(on, dtype):
    arena = Arena(dtype, on)
    tensors = arena.awkward()
    expected = [widened(tensor) * 0.3 for tensor in tensors]
    Batch(tensors).scale_(torch.tensor(0.3, dtype=torch.float64))
    for tensor, values in zip(tensors, expected, strict=True):
        assert_rounded(tensor, values)
    arena.assert_guards_intact()


def test_a_small_factor_does_not_vanish_in_float16(on):
    tensors = [torch.full(shape, 60_000.0, dtype=torch.float16, device=on) for shape in [(), (70, 3)]]
    Batch(tensors).scale_(torch.tensor(1e-8, device=on))
    assert [tensor.max().item() for tensor in tensors] == pytest.approx([6e-4] * 2, rel=1e-3)


@pytest.mark.parametrize("dtype", REAL)
def test_a_clamp_obeys_its_condition_keeps_nan_and_touches_nothing_beside(on, dtype):
    arena = Arena(dtype, on)
    tensors = arena.awkward()
    tensors[0][[0, -1]], tensors[0][[1, -2]] = math.nan, -math.inf
    before = [tensor.clone() for tensor in tensors]
    Batch(tensors).clamp_(0.7, torch.tensor(False, device=on))
    torch.testing.assert_close(tensors, before, rtol=0, atol=0, equal_nan=True)
    for bound, only_if in [(0.7, torch.tensor(True, device=on)), (0.3, None)]:
        Batch(tensors).clamp_(bound, only_if)
        torch.testing.assert_close(tensors, [t.clamp(-bound, bound) for t in before], rtol=0, atol=0, equal_nan=True)
    arena.assert_guards_intact()


def test_a_bound_beyond_a_dtypes_range_is_its_largest_number(on):
    tensor = torch.tensor([1, -math.inf], dtype=torch.float16, device=on)
    assert not Batch([tensor]).excess(math.inf, on)
    assert Batch([tensor]).excess(1e5, on)
    Batch([tensor]).clamp_(1e5)
    assert tensor.tolist() == [1, -65504]


@pytest.mark.parametrize("place", [(0, 5), (0, -1), (1, 2)])
def test_an_excess_is_judged_by_the_bound_as_the_dtype_rounds_it(on, place):
    tensors = [torch.zeros(4100, dtype=torch.bfloat16, device=on), torch.zeros(9, dtype=torch.bfloat16, device=on)[::3]]
    tensors[place[0]][place[1]] = -1
    for bound, expected in [(0.9995, False), (0.99, True)]:
        square, excess = Batch(tensors).square_and_excess(bound, on)
        assert (square.tolist(), excess.tolist(), excess.dtype) == ([1], expected, torch.bool)
        assert Batch(tensors).excess(bound, on).item() is expected


def test_views_of_one_buffer_in_two_dtypes_stay_apart(on):
    buffer = torch.ones(8, dtype=torch.complex64, device=on)
    tensors = [buffer[:2], torch.view_as_real(buffer[2:4]), torch.view_as_real(buffer[4:5]), buffer[5:7]]
    assert Batch(tensors).sum_of_powers(1.0, on).item() == 7
    Batch(tensors).scale_(torch.tensor(0.5, device=on))
    assert buffer.tolist() == [0.5] * 7 + [1]


def test_neighbours_stand_for_their_own_elements_whatever_they_are_views_of(on):
    storage = torch.ones(12, device=on)
    for views_of, changed in [
        (lambda: storage[:6].detach(), range(6)),
        (lambda: storage[:8].detach()[:6], range(6)),
        (lambda: storage[:6].detach().as_strided((6,), (1,), 3), range(3, 9)),
        (lambda: storage[::2].detach().as_strided((6,), (1,)), range(6)),
        (lambda: torch.view_as_real(storage[:6].view(torch.complex64).detach()).flatten(), range(6)),
    ]:
        storage.fill_(1)
        batch = Batch(list(views_of().split([2, 4])))
        assert batch.sum_of_powers(1.0, on).item() == 6
        batch.scale_(torch.tensor(0.5, device=on))
        assert storage.tolist() == [0.5 if index in changed else 1 for index in range(12)]
    assert Batch(list(torch.ones(6, device=on).to_sparse().values().split(3))).sum_of_powers(1.0, on).item() == 6


def test_the_cpu_joins_many_small_tensors_of_any_shapes_follows_changes_and_keeps_none_alive():
    cpu, shapes = torch.device("cpu"), [(), (0, 3), (5,), (2, 3), (4, 3), (3, 2), (1, 8000), (2, 3, 2, 2)]
    tensors = [torch.randn(shape) for shape in shapes * 40] + [torch.randn(3, 9000), torch.randn(2, 7)]
    tensors = [t.contiguous(memory_format=torch.channels_last) if t.ndim == 4 else t for t in tensors]
    for change in (lambda: None, tensors[3].t_, lambda: tensors[2].resize_(9000).fill_(2), tensors.reverse):
        change()
        batch, expected = Batch(tensors), [widened(tensor) / 2 for tensor in tensors]
        for order in (1.0, 2.0, math.inf):
            assert batch.sum_of_powers(order, cpu).item() == pytest.approx(power_of(tensors, order), rel=1e-6)
        batch.scale_(torch.tensor(0.5))
        assert not batch.overlaps() and all(map(torch.equal, map(widened, tensors), expected))
    row = torch.ones(9)
    assert [Batch([row[start:], row[:7]]).overlaps() for start in (6, 7)] == [True, False]
    gc.disable()
    try:
        reference = weakref.ref(tensors[5])
        tensors.clear()
        del batch
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", [Batch, ExactBatch])
@pytest.mark.parametrize("dtype", NARROW)
def test_tensors_that_overlap_are_written_in_turn(on, dtype, kind):
    buffer = torch.ones(2**20 if on.type == "cuda" else 12, dtype=dtype, device=on)
    kind([buffer, buffer[4:], buffer]).scale_(torch.tensor(0.5, dtype=dtype, device=on))
    assert (buffer[:4] == 0.25).all() and (buffer[4:] == 0.125).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_write_is_noticed_by_autograd(on, dtype):
    for write in (lambda batch: batch.scale_(torch.tensor(0.5, device=on)), lambda batch: batch.clamp_(0.5)):
        tensor = torch.ones(3, dtype=dtype, device=on)
        product = (torch.ones(3, device=on, requires_grad=True) * tensor).sum()
        write(Batch([tensor]))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.backward()


@pytest.mark.parametrize("mode", ["autocast", "inference", "default device"])
def test_the_callers_modes_change_nothing(on, mode):
    modes = {
        "autocast": torch.autocast(on.type),
        "inference": torch.inference_mode(),
        "default device": torch.device("meta"),
    }
    for context in (modes[mode], nullcontext()):  # What the mode left in a cache must work without it.
        with context:
            tensors = [torch.full((len(mode),), 2.0, dtype=dtype, device=on) for dtype in NARROW * 2]
            batch = Batch(tensors)
            batch.scale_(torch.tensor(0.5, device=on))
            assert batch.sum_of_powers(2.0, on).item() == pytest.approx(6 * len(mode), rel=1e-6)
            assert batch.excess(0.5, on)


@pytest.mark.parametrize("dtypes", [[dtype] for dtype in REAL] + [NARROW], ids=str)
@pytest.mark.parametrize("shapes", [[(4100,), (5, 3)], [(), (), (), (7,)]], ids=["vectors", "scalars"])
def test_an_exact_batch_has_torchs_bits(on, dtypes, shapes):
    grads = [torch.randn(shape, device=on).to(dtype) for shape in shapes for dtype in dtypes]
    theirs = holders([grad.clone() for grad in grads])
    batch = ExactBatch(grads)
    for order in (2.0, 1.0, math.inf, 0.0):
        assert_same_bits([batch.norm(order)], [nn.utils.get_total_norm([p.grad for p in theirs], order)])
    for norm in (batch.norm(2.0), torch.tensor(1.23456789, dtype=torch.float64, device=on)):
        batch.scale_((0.7 / (norm + 1e-6)).clamp(max=1))
        nn.utils.clip_grads_with_norm_(theirs, 0.7, norm)
        assert_same_bits(grads, [param.grad for param in theirs])
    for bound in (0.003, 0.0):
        batch.clamp_(bound)
        nn.utils.clip_grad_value_(theirs, bound)
        assert_same_bits(grads, [param.grad for param in theirs])


def test_the_exact_inf_norm_passes_over_empty_tensors(on):
    empty, full = torch.empty(0, device=on), torch.tensor([-3.0], device=on)
    assert [ExactBatch(tensors).norm(math.inf).item() for tensors in ([empty, full], [empty])] == [3, 0]


def test_each_tensor_gets_its_own_factor_with_the_bits_of_a_loop(on):
    grads = [torch.randn(size, device=on).to(dtype) for size in (50, 3, 4100) for dtype in NARROW]
    values = [torch.randn_like(grad) * scale for grad, scale in zip(grads, [1] * 3 + [99] * 3 + [0.1] * 3, strict=True)]

    def factor(grad_norm, value_norm):
        return (grad_norm / (value_norm * 0.3)).clamp(min=1).reciprocal()

    norms = [torch._foreach_norm([grad, value]) for grad, value in zip(grads, values, strict=True)]
    expected = [grad * factor(*pair) for grad, pair in zip(grads, norms, strict=True)]
    batch = ExactBatch(grads)
    batch.scale_each_([factor(*pair) for pair in batch.norm_pairs(values)])
    assert_same_bits(grads, expected)
