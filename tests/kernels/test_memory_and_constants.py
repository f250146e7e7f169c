"""Overlap, constants, sums of segments, and devices without float64."""

import math
import random

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from distclip._kernels import (
    Batch,
    ExactBatch,
    Stretch,
    Units,
    devices,
    float64_device,
    overlapping,
    segment_sums,
    vector,
)

CPU = torch.device("cpu")


def test_without_the_tensors_that_it_names_no_element_is_shared():
    rng, numbers = random.Random(0), torch.arange(60)
    for _ in range(500):
        tensors = [
            numbers.as_strided([rng.randint(0, 3), rng.randint(1, 3)], rng.choices(range(5), k=2), rng.randrange(40))
            for _ in range(rng.randint(1, 4))
        ]
        named = overlapping(tensors)
        kept = [n for place, tensor in enumerate(tensors) if place not in named for n in tensor.flatten().tolist()]
        assert len(kept) == len(set(kept))


def test_views_side_by_side_do_not_overlap_and_one_more_element_does():
    buffer = torch.zeros(24)
    tensors = [buffer[12:], buffer[:6].view(2, 3), buffer[3:3], buffer[6:12], torch.zeros(2)]
    assert overlapping(tensors) == overlapping([*tensors[:3], buffer[6:12].view(2, 3).t()]) == []
    assert overlapping([*tensors, buffer[11:12]]) == overlapping([*tensors, tensors[4]]) == [5]
    assert overlapping([*tensors, buffer.view(torch.int16)[-1:]]) == [5]
    assert overlapping([torch.zeros(1).expand(2)]) == [0]
    matrix = torch.zeros(4, 6)
    assert overlapping([matrix[:, :2], matrix[1:, 2:5].t(), matrix[:, 5]]) == []
    assert overlapping([matrix[:, :3], matrix[2:, 2:]]) == [1]


def test_tensors_without_memory_do_not_overlap():
    meta = torch.empty(4, device="meta")
    assert overlapping([meta, meta, meta[1:], meta[:1].expand(3)]) == []
    with FakeTensorMode():
        assert overlapping([torch.empty(4)] * 2) == []


def test_a_constant_is_shared_and_no_mode_spoils_it(device):
    with FakeTensorMode():
        assert type(vector((4, 2), torch.float64, CPU)) is not torch.Tensor
    with torch.inference_mode(), torch.device("meta"):
        first = vector((4, 2), torch.float64, device)
    assert first is vector((4, 2), torch.float64, device)
    assert first.tolist() == [4, 2] and first.device.type == device.type and not first.is_inference()
    assert vector((4, 2), torch.int64, device).dtype == torch.int64


@pytest.mark.parametrize(
    ("values", "dtype"),
    [((2**53 + 1, -1), torch.int64), ((0.1, math.inf, 3), torch.float64), ((True, False), torch.bool)],
)
def test_a_constant_for_a_graph_has_the_same_values(values, dtype, device):
    found = devices.from_kernel_arguments(values, dtype, device)
    assert (found.tolist(), found.dtype) == (list(values), dtype)


def test_segments_are_summed_apart(device):
    values = torch.tensor([1, 2, math.nan, 4, 8, math.inf], dtype=torch.float64, device=device)
    found = segment_sums(values, (0, 2, 1, 0, 2, 1)).tolist()
    assert found == pytest.approx([0, 3, math.nan, 0, 12, math.inf], nan_ok=True)
    assert segment_sums(values[:0], (0, 0)).tolist() == [0, 0]


def everything(tensors):
    device, results = tensors[0].device, []
    batch, exact = Batch(tensors), ExactBatch(tensors)
    results += [batch.sum_of_powers(3.0, device), *batch.square_and_excess(0.5, device)]
    batch.clamp_(1.5, results[-1])
    batch.scale_(1 / results[0][0])
    exact.scale_(1 / exact.norm(2.0))
    exact.scale_each_([grads / (values + 1) for grads, values in exact.norm_pairs(tensors)])
    units = Units([*tensors, None], [4, Stretch(1, 9, 2, 4, 5), 2])
    powers = units.sums_of_powers(2.0, device)
    units.scale_(1 / (1 + powers))
    return [*results, powers, segment_sums(powers, (4, 0, 7)), *tensors]


def test_every_kernel_runs_on_meta_and_fake_tensors():
    shapes = [result.shape for result in everything([torch.ones(4, 3), torch.ones(12).half()])]
    found = everything([torch.ones(4, 3, device="meta"), torch.ones(12, device="meta").half()])
    with FakeTensorMode():
        found += everything([torch.ones(4, 3), torch.ones(12).half()])
    assert [result.shape for result in found] == shapes * 2


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="needs the compiler of torch 2.13")
def test_every_kernel_compiles_into_one_graph(monkeypatch):
    tensors = [torch.randn(4, 3), torch.randn(12).double()]
    expected = everything([tensor.clone() for tensor in tensors])
    monkeypatch.setenv("DISTCLIP_KERNELS", "triton")
    torch.testing.assert_close(torch.compile(everything, fullgraph=True, backend="aot_eager")(tensors), expected)


def test_a_device_without_float64_is_never_asked_for_it(monkeypatch):
    """The meta device stands in for MPS, and its copies to the host are ones."""

    class WithoutFloat64(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            kwargs = kwargs or {}
            if function is torch.ops.aten._to_copy.default and args[0].is_meta and kwargs.get("device") == CPU:
                return torch.ones(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
            result = function(*args, **kwargs)
            for tensor in result if isinstance(result, (list, tuple)) else [result]:
                assert not (isinstance(tensor, torch.Tensor) and tensor.is_meta and tensor.dtype == torch.float64), (
                    function
                )
            return result

    assert float64_device(torch.device("mps")) == CPU and float64_device(torch.device("cuda", 1)) == torch.device(
        "cuda", 1
    )
    for module in ("foreach", "forms"):
        monkeypatch.setattr(f"distclip._kernels.{module}.float64_device", lambda device: CPU)
    tensors = [torch.empty(2, 4, device="meta")]
    with WithoutFloat64():
        assert Batch(tensors).sum_of_powers(3.0, CPU).item() == pytest.approx(8)
        Batch(tensors).scale_(Batch(tensors).square_and_excess(1.0, CPU)[0][0])
        for units in (Units(tensors), Units(tensors, [2])):
            units.scale_(units.sums_of_powers(2.0, CPU))
