"""`Units` on every back end, against float64."""

import math

import pytest
import torch

from back_ends import NARROW, Arena, assert_rounded, assert_same_bits, widened
from distclip._kernels import Batch, Stretch, Units


def count_of(form):
    return form.rows if isinstance(form, Stretch) else form


def unit_numbers(tensor, form):
    """The unit of each element, or -1."""
    if isinstance(form, Stretch):
        place = torch.arange(len(tensor)) - form.offset
        return ((form.start + place) // form.width % form.rows).where((place >= 0) & (place < form.length), -1)
    if form == 1:
        return torch.zeros(tensor.shape, dtype=torch.int64)
    return torch.arange(form).view(-1, *[1] * (tensor.ndim - 1)).expand(tensor.shape)


def check(tensors, forms, on):
    """Read and scale. A third of the factors are 1."""
    counts = [count_of(form) for form in forms]
    squares, factors = torch.zeros(sum(counts), dtype=torch.float64), (torch.rand(sum(counts)) + 0.3).clamp(max=1)
    expected = {id(tensor): widened(tensor.to_dense()) for tensor in tensors if tensor is not None}
    for index, (tensor, form) in enumerate(zip(tensors, forms, strict=True)):
        if tensor is not None:
            values, numbers = expected[id(tensor)], unit_numbers(tensor, form)
            inside = numbers >= 0
            own = numbers[inside] + sum(counts[:index])
            squares.index_add_(0, own, values[inside].abs().square())
            values[inside] *= factors[own]
    units = Units(tensors, forms)
    torch.testing.assert_close(units.sums_of_powers(2.0, on).cpu(), squares, rtol=2e-6, atol=0)
    units.scale_(factors.double().to(on))
    for tensor in tensors:
        if tensor is not None:
            assert_rounded(tensor.to_dense(), expected[id(tensor)])


@pytest.mark.parametrize("dtype", [*NARROW, torch.complex64])
def test_rows_of_every_width_have_their_own_norm_and_factor(on, dtype):
    arena = Arena(dtype, on)
    shapes = [(300, 16), (5, 1), (7, 40), (33, 200), (3, 67), (5, 1032), (2, 1025), (2, 16392), (0, 4), (3, 0), (6,)]
    shapes += [(9, 2, 512), (2, 4099)]
    tensors = [arena.take(*shape) for shape in shapes] + [
        arena.take(4, 16, shift=1),
        arena.take(90, 100, view=torch.t),
        *arena.awkward()[4:],
    ]
    check([None, *tensors, arena.take(16400)], [3, *map(len, tensors), 1], on)
    arena.assert_guards_intact()


@pytest.mark.parametrize("dtype", NARROW[:2])
def test_stretches_of_a_flat_tensor_may_start_and_end_inside_a_row(on, dtype):
    arena = Arena(dtype, on)
    forms = [
        Stretch(0, 48, 24, 16, 6),  # aligned throughout
        Stretch(49, 23, 3, 5, 9),
        Stretch(72, 2, 11, 10, 3),  # inside one row
        Stretch(74, 10, 20, 10, 3),  # one whole row
        Stretch(84, 3, 0, 10, 3),
        Stretch(0, 0, 0, 4, 2),
        Stretch(90, 7, 5, 1, 1),
        Stretch(100, 17, 4, 1, 5),  # transposed
        Stretch(117, 7, 8, 2, 3),  # wraps around once
        Stretch(128, 17_000, 16_600, 16_800, 2),
        Stretch(17_136, 24, 3, 16, 2),  # aligned but for its start in the row
        Stretch(17_160, 27, 0, 16, 2),  # aligned but for its end
    ]
    check([arena.take(17_200)] * len(forms), forms, on)
    arena.assert_guards_intact()


@pytest.mark.filterwarnings("ignore:Sparse CS. tensor support is in beta")
def test_sparse_tensors_have_the_rows_of_their_dense_forms(on):
    dense = torch.randn(6, 4, device=on) * (torch.rand(6, 4, device=on) > 0.5)
    dense[2] = 0
    sparse = [dense.to_sparse(), dense.to_sparse(1), dense.to_sparse_csr(), (0 * dense).to_sparse()]
    check([*sparse, dense.clone(), dense.to_sparse()], [6, 6, 6, 6, 6, 1], on)
    with pytest.raises(ValueError, match="use COO or CSR"):
        Units([dense.to_sparse_csc()], [6])


@pytest.mark.parametrize("order", [1.0, 2.0, 0.5, math.inf])
def test_whole_tensors_have_powers_of_any_order_in_the_order_given(on, order):
    first, second = Arena(torch.float32, on).awkward(), Arena(torch.bfloat16, on).awkward()
    tensors = [None, *(tensor for pair in zip(first, second, strict=True) for tensor in pair), None]
    first[0][-1], second[1][-1] = math.nan, -math.inf
    sizes = [torch.zeros(1).double() if t is None or not t.numel() else widened(t).abs() for t in tensors]
    expected = torch.stack([size.max() if order == math.inf else size.pow(order).sum() for size in sizes])
    with torch.autocast(on.type, torch.float16):
        found = Units(tensors).sums_of_powers(order, on)
    torch.testing.assert_close(found.cpu(), expected, rtol=2e-6, atol=0, equal_nan=True)


def test_whole_tensors_of_mixed_dtypes_get_their_own_factors(on):
    tensors = [Arena(dtype, on, 100).take(size) for size in (3, 0, 9, 1) for dtype in [*NARROW, torch.float64]]
    check([*tensors[:5], None, *tensors[5:]], [1] * 17, on)


@pytest.mark.parametrize("dtype", NARROW[:2])
def test_the_cpu_takes_more_small_tensors_and_longer_rows_than_one_copy_holds(dtype):
    cpu, tensors = torch.device("cpu"), [torch.randn(8, 1000 - index).to(dtype) for index in range(70)]
    tensors += [torch.randn(2**18 + 1, 2).to(dtype).t(), torch.randn(2, 2**18 + 1).to(dtype)]
    total = sum(tensor.double().square().sum().item() for tensor in tensors)
    assert Batch(tensors).sum_of_powers(2.0, cpu).item() == pytest.approx(total, rel=1e-6)
    for forms in ([1] * len(tensors), [len(tensor) for tensor in tensors]):
        check(tensors, forms, cpu)


def test_a_factor_of_one_keeps_a_rows_bits(on):
    tensor = torch.tensor([-0.0, 0.0, math.inf, 0.3], dtype=torch.bfloat16, device=on).repeat(2, 1100)
    expected = torch.stack([tensor[0], tensor[1] / 2])
    Units([tensor], [2]).scale_(torch.tensor([1, 0.5], device=on))
    assert_same_bits([tensor], [expected])


def test_units_that_overlap_are_written_in_turn(on):
    tensor = torch.ones(2, 2**19 if on.type == "cuda" else 3, device=on)
    Units([tensor, tensor], [2, 1]).scale_(torch.tensor([0.5, 0.25, 0.5], device=on))
    assert tensor.unique(dim=1).tolist() == [[0.25], [0.125]]


def test_rows_refuse_another_order_and_too_few_factors(on):
    units = Units([torch.ones(3, 2, device=on)], [3])
    with pytest.raises(ValueError, match="L2 norms only"):
        units.sums_of_powers(1.0, on)
    with pytest.raises(ValueError, match="3 units"):
        units.scale_(torch.ones(2, device=on))
