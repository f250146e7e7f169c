"""What the Triton back end promises beyond right results, and how it is chosen."""

import gc
import math
import sys
import warnings
import weakref

import pytest
import torch

from back_ends import NARROW, Arena, assert_same_bits, interpreted, launches, needs_triton, work
from distclip import _kernels
from distclip._kernels import Batch, ExactBatch, Stretch, Units, choice, exact
from distclip._kernels.triton import addresses
from distclip._kernels.triton.launcher import Launcher
from ranks import command

CPU = torch.device("cpu")


def use_every_kernel(tensors, on):
    present = [tensor for tensor in tensors if tensor is not None]
    batch = Batch(present)
    batch.scale_(1 / batch.sum_of_powers(math.inf, on)[0])
    batch.clamp_(0.5, batch.square_and_excess(0.5, on)[1])
    flat = torch.ones(6 * len(tensors), device=on)
    stretches = [Stretch(6 * index, 6, 1, 4, 2) for index in range(len(tensors))]
    for units in (Units(tensors), Units(tensors + [flat] * len(tensors), [2] * len(tensors) + stretches)):
        units.scale_(1 / (1 + units.sums_of_powers(2.0, on)))


def test_the_work_does_not_grow_with_the_number_of_tensors(on_triton, monkeypatch):
    counts = []
    for copies in (1, 1, 3):  # The first also fills the caches that do not depend on the tensors.
        tensors = [
            t for _ in range(copies) for t in (None, *(torch.ones(2, 3, dtype=d, device=on_triton) for d in NARROW[:2]))
        ]
        for name in ("_tilings", "_tables"):  # New tables are the most work.
            monkeypatch.setattr(addresses, name, addresses._BoundedCache())
        with work() as counted:
            use_every_kernel(tensors, on_triton)
        counts.append(counted)
    assert counts[1] == counts[2]
    assert [counts[1][name] for name in ("read", "scale", "clamp", "read_units", "scale_units")] == [4, 2, 2, 4, 4]


def test_an_exact_batch_writes_through_triton(on_triton):
    tensors = [torch.ones(3, device=on_triton)]
    batch = ExactBatch(tensors)
    with launches() as counts:
        batch.scale_(1 / batch.norm(2.0))
        batch.scale_each_([norms for norms, _ in batch.norm_pairs(tensors)])
        batch.clamp_(0.1)
    assert counts == {"scale": 1, "scale_units": 1, "clamp": 1}


@pytest.mark.parametrize("dtype", NARROW)
def test_a_sum_does_not_depend_on_alignment(on_triton, dtype):
    arena, results = Arena(dtype, on_triton), []
    shapes = [(3, 4096), (9, 16), (3, 256)]
    values = [torch.randn(shape) * torch.randn(shape).exp() for shape in shapes]
    for shift in (0, 1):
        tensors = [arena.take(*each.shape, shift=shift).copy_(each) for each in values]
        by_row = Units(tensors, [len(tensor) for tensor in tensors])
        results.append([Batch(tensors).sum_of_powers(2.0, on_triton), by_row.sums_of_powers(2.0, on_triton)])
    assert_same_bits(*results)


def test_a_bfloat16_product_is_rounded_once_to_the_nearest(on_triton):
    tensor = torch.randn(4200, device=on_triton).bfloat16()
    for factor in (0.3, 0.75):  # The second makes ties.
        expected = (tensor.float() * torch.tensor(factor)).bfloat16()
        Batch([tensor]).scale_(torch.tensor(factor))
        assert_same_bits([tensor], [expected])


def test_the_exact_write_rounds_the_factor_as_cuda_does(on_triton, monkeypatch):
    monkeypatch.setattr(exact, "_is_accelerator", lambda device: True)
    tensor, factor = torch.randn(500, device=on_triton).bfloat16(), torch.tensor(0.3, device=on_triton)
    expected = tensor * factor.bfloat16()
    ExactBatch([tensor]).scale_(factor)
    assert_same_bits([tensor], [expected])


@pytest.mark.filterwarnings("ignore:invalid value encountered")
def test_what_would_not_change_is_not_written(on_triton):
    """A signalling NaN does not survive arithmetic, so it shows whether it has been through a kernel."""
    bits = torch.full((2, 4100), 0x7F80_0001, dtype=torch.int32, device=on_triton)
    tensor = bits.view(torch.float32)
    Batch([tensor]).scale_(torch.ones((), device=on_triton))
    Units([tensor]).scale_(torch.ones(1, device=on_triton))
    Units([tensor], [2]).scale_(torch.tensor([1, 0.5], device=on_triton))
    assert (bits[0] == 0x7F80_0001).all() and (bits[1] != 0x7F80_0001).all()


def test_tensors_that_move_vanish_or_change_at_one_address_are_followed(on_triton):
    buffer = torch.arange(1.0, 25, device=on_triton)
    steps = [
        [buffer[:6].view(2, 3), buffer[12:18].view(2, 3)],
        [buffer[6:12].view(2, 3), buffer[12:18].view(2, 3)],
        [None, buffer[12:18].view(2, 3)],
        [buffer[12:18].view(2, 3), None],
        [buffer[12:18].view(3, 2).t(), None],
        [buffer[12:].view(2, 6)[:, ::2], None],
        [buffer[12:20].view(2, 4), None],
        [buffer[12:].view(torch.bfloat16)[:8].view(2, 4), None],
    ]
    for tensors in steps:
        expected = [
            square for t in tensors for square in ([0, 0] if t is None else t.double().square().sum(1).tolist())
        ]
        assert Units(tensors, [2, 2]).sums_of_powers(2.0, on_triton).tolist() == pytest.approx(expected)


def test_only_tensors_with_memory_of_their_own_enter_a_table(on_triton):
    class Subclass(torch.Tensor):
        pass

    freed = torch.ones(64, device=on_triton)
    views = [freed[:8], freed[8:]]
    assert addresses.table_of(views) is not None
    freed.untyped_storage().resize_(0)
    assert [(addresses.table_of([view]), addresses.fits(view)) for view in views] == [(None, False)] * 2
    tensors = [torch.ones(3, device=on_triton).as_subclass(Subclass), torch.ones(2, device=on_triton)]
    with launches() as counts:
        Batch(tensors[:1]).scale_(torch.tensor(0.5))
        assert not counts
        Batch(tensors).scale_(torch.tensor(0.5))
    assert counts == {"scale": 1} and [tensor.tolist() for tensor in tensors] == [[0.25] * 3, [0.5] * 2]
    assert "triton (" in _kernels.kernels_in_use(tensors) and "foreach (" in _kernels.kernels_in_use(tensors)


@pytest.mark.parametrize("form", [4, Stretch(2, 5, 0, 2, 3), Stretch(0, 6, 1, 2, 3), Stretch(-1, 2, 0, 2, 3)])
def test_a_form_that_leads_outside_its_tensor_or_its_units_gets_no_table(form):
    assert addresses.table_of([torch.ones(6)], (form,), (0,)) is None


def test_the_caches_are_bounded_and_keep_no_tensor_alive(on_triton, monkeypatch):
    monkeypatch.setattr(addresses._BoundedCache, "BYTES", 0)
    gc.disable()
    try:
        tensor = torch.ones(2, 3, device=on_triton)
        reference = weakref.ref(tensor)
        use_every_kernel([tensor], on_triton)
        del tensor
        assert reference() is None
    finally:
        gc.enable()
    for size in range(100, 140):
        addresses.table_of([torch.ones(size, device=on_triton)])
    assert len(addresses._tilings._items) == len(addresses._tables._items) == addresses._BoundedCache.LEAST


def test_tensors_that_overlap_are_not_written_by_one_launch(on_triton):
    tensor, half = torch.ones(6, device=on_triton), torch.tensor([0.5, 0.5], device=on_triton)
    for second, expected in [(2, {}), (3, {"scale": 2, "scale_units": 2})]:
        with launches() as counts:
            for kind in (Batch, ExactBatch):
                kind([tensor[:3], tensor[second:]]).scale_(half[0])
            ExactBatch([tensor[:3], tensor[second:]]).scale_each_([half])
            Units([tensor, tensor], [Stretch(0, 3, 0, 1, 1), Stretch(second, 3, 0, 1, 1)]).scale_(half)
        assert counts == expected


def test_an_explicit_foreach_other_dtypes_and_other_orders_launch_nothing(on_triton):
    tensor = torch.ones(3, device=on_triton)
    with launches() as counts:
        batches = [(Batch([tensor], True), 2.0), (Batch([tensor], False), 2.0), (Batch([tensor.double()]), 2.0)]
        for batch, order in [*batches, (Batch([tensor]), 3.0)]:
            assert batch.sum_of_powers(order, on_triton).item() == pytest.approx(3)
    assert not counts


@pytest.mark.parametrize(("setting", "name"), [("", "cpu"), (" Auto ", "cpu"), ("FOREACH\n", "foreach")])
def test_the_switch_is_read_on_each_call(setting, name, monkeypatch):
    monkeypatch.setenv("DISTCLIP_KERNELS", setting)
    _kernels.check_switch()
    assert _kernels.back_end(CPU) == name and _kernels.kernels_in_use([torch.ones(1)]).startswith(f"{name} (")
    assert _kernels.on_host(torch.ones(1)) == (name == "cpu")
    monkeypatch.setenv("DISTCLIP_KERNELS", "cuda")
    with pytest.raises(ValueError, match="auto, triton or foreach"):
        _kernels.check_switch()


@pytest.fixture
def first_use(monkeypatch):
    for name, empty in [("_passed", set()), ("_failures", {})]:
        monkeypatch.setattr(choice, name, empty)


def break_kernel(monkeypatch, kernel, raises):
    run = Launcher._run

    def broken(self, name, *arguments):
        if name != kernel:
            run(self, name, *arguments)
        elif raises:
            raise OSError("no C compiler")

    monkeypatch.setattr(Launcher, "_run", broken)


@interpreted
@pytest.mark.parametrize("kernel", ["read_units", "fold", "scale_units", "scale", "clamp"])
def test_the_first_use_notices_a_kernel_that_does_nothing(kernel, first_use, monkeypatch):
    monkeypatch.setenv("DISTCLIP_KERNELS", "triton")
    break_kernel(monkeypatch, kernel, raises=False)
    with pytest.raises(RuntimeError, match=r"WrongResultError.*DISTCLIP_KERNELS=foreach"):
        _kernels.check_switch()


@interpreted
def test_the_first_use_draws_no_random_number_and_is_not_repeated(first_use, monkeypatch):
    monkeypatch.setenv("DISTCLIP_KERNELS", "triton")
    state = torch.get_rng_state()
    for expected in (True, False):
        with launches() as counts:
            _kernels.check_switch()
        assert bool(counts) == expected
    assert torch.equal(state, torch.get_rng_state())


@needs_triton
def test_auto_falls_back_and_warns_once(device, first_use, monkeypatch):
    monkeypatch.delenv("DISTCLIP_KERNELS", raising=False)
    monkeypatch.setattr(choice, "AUTO_CHOOSES_TRITON", True)
    if device.type == "cpu":  # It stands in for a GPU.
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(choice, "_uses_cpu_kernels", lambda setting: False)
    break_kernel(monkeypatch, "read", raises=True)
    tensors = [torch.ones(3, dtype=dtype, device=device) for dtype in NARROW]
    for count in (1, 0):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert Batch(tensors).sum_of_powers(2.0, tensors[0].device).item() == pytest.approx(9)
        heard = [str(each.message) for each in caught]
        assert len(heard) == count
        assert all("DISTCLIP_KERNELS=foreach on all ranks" in text for text in heard)
    assert _kernels.back_end(device) == "foreach" and "no C compiler" in _kernels.kernels_in_use(tensors)


@pytest.mark.long
def test_importing_loads_no_triton_and_the_switch_says_when_it_cannot_be_had():
    script = """if True:
        import importlib.util, sys, pytest, distclip
        assert "triton" not in sys.modules
        installed = importlib.util.find_spec("triton")
        sys.modules["triton"] = None
        with pytest.raises(RuntimeError, match="did not load"):
            distclip._kernels.check_switch()
        del sys.modules["triton"]
        with pytest.raises(RuntimeError, match="needs a CUDA device" if installed else "did not load"):
            distclip._kernels.check_switch()
    """
    command(sys.executable, "-c", script, DISTCLIP_KERNELS="triton", TRITON_INTERPRET="0")


@pytest.mark.long
@needs_triton
def test_each_kernel_compiles_with_wide_loads_in_its_aligned_loops_alone():
    output = command(sys.executable, "-m", "compile_kernels", TRITON_INTERPRET="0")
    assert "compiled clamp fold read read_units scale scale_units" in output
