"""float64 and complex128 gradients get every digit of their factor, on every path that writes."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import distclip
from distclip import AGC, Chain, Clipper, Groups, Norm
from distclip._kernels import Batch, ExactBatch, Stretch, Units

pytestmark = pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
THIRD = 1 / 3  # In float32 it is off by 3e-8.
SHAPES = [(3, 4), (3, 4000)]  # The CPU has other kernels for large tensors.


def thirds(tensor, *shape):
    return torch.full(shape, THIRD, dtype=torch.float64, device=tensor.device)


def each_with_torchs_bits(tensor, foreach):
    batch = ExactBatch([tensor], foreach)
    batch.scale_each_([thirds(tensor, 1) for _ in batch.norm_pairs([tensor])])


def in_stretch(tensor, foreach, width, rows):
    Units([tensor.view(-1)], [Stretch(0, tensor.numel(), 1, width, rows)], foreach).scale_(thirds(tensor, rows))


WRITES = {
    "one factor": lambda tensor, foreach: Batch([tensor], foreach).scale_(thirds(tensor)),
    "neighbours": lambda tensor, foreach: Batch(list(tensor.unbind()), foreach).scale_(thirds(tensor)),
    "torch's bits": lambda tensor, foreach: ExactBatch([tensor], foreach).scale_(thirds(tensor)),
    "each with torch's bits": each_with_torchs_bits,
    "each tensor": lambda tensor, foreach: Units([tensor, None], None, foreach).scale_(thirds(tensor, 2)),
    "rows": lambda tensor, foreach: Units([tensor], [3], foreach).scale_(thirds(tensor, 3)),
    "stretch": lambda tensor, foreach: in_stretch(tensor, foreach, tensor.shape[1], 4),
    "transposed stretch": lambda tensor, foreach: in_stretch(tensor, foreach, 1, 5),
}


def assert_same_digits(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-13, atol=0)


def test_every_kernel_keeps_the_factors_digits(on, dtype):
    for shape in SHAPES:
        values = torch.randn(shape, dtype=dtype, device=on)
        for foreach in (None, True, False):
            for write in WRITES.values():
                write(tensor := values.clone(), foreach)
                assert_same_digits(tensor, values * THIRD)
        for rows in (1, 3):
            Units([sparse := values.to_sparse()], [rows]).scale_(thirds(values, rows))
            assert_same_digits(sparse.to_dense(), values * THIRD)


@pytest.mark.parametrize("name", WRITES)
def test_an_accelerators_kernels_make_nothing_narrower(name, dtype):
    """Meta tensors take the branches of every device but the CPU."""
    made = set()

    class Dtypes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            made.add(getattr(result, "dtype", dtype))
            return result

    for foreach in (True, False):
        with Dtypes():
            WRITES[name](torch.empty(3, 4, dtype=dtype, device="meta"), foreach)
    assert made - {torch.int64, dtype} <= {torch.float64} <= made


def test_every_function_and_rule_keeps_the_factors_digits(on, dtype):
    """The weights are ones and the gradients threes, so the norms are exact in any order of summing."""
    by_norm = 0.1 / (12 + 1e-6)
    calls = [
        (lambda params: distclip.clip_grad_norm_(params, 0.1), by_norm),
        (lambda params: distclip.clip_grad_norm_(params, 0.1, precise=True), by_norm),
        (lambda params: distclip.clip_grads_with_norm_(params, 0.1, distclip.total_grad_norm(params)), by_norm),
        (lambda params: distclip.clip_grad_agc_(params, 0.1), 0.1 / 3),
        (lambda params: distclip.clip_grad_agc_(params, 0.1, unitwise=True), 0.1 / 3),
        (lambda params: Clipper(params, Norm(0.1)).clip(), by_norm),
        (lambda params: Clipper(params, Chain(Norm(20.0), Norm(0.1))).clip(), by_norm),
        (lambda params: Clipper(params, Groups({"all": (params, Norm(0.1))})).clip(), by_norm),
        (lambda params: Clipper(params, AGC(0.1)).clip(), 0.1 / 3),
        (lambda params: Clipper(params, AGC(0.1, unitwise=True)).clip(), 0.1 / 3),
    ]
    for call, factor in calls:
        param = nn.Parameter(torch.ones(4, 4, dtype=dtype, device=on))
        param.grad = torch.full_like(param, 3)
        call([param])
        assert_same_digits(param.grad, torch.full_like(param, 3 * factor))
