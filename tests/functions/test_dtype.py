"""The `dtype` of `get_total_norm`, which torch has from 2.16 on."""

import inspect
import math

import pytest
import torch
from torch.distributed.tensor import Shard
from torch.linalg import vector_norm

from distclip import get_total_norm
from models import mesh
from oracle import distribute, norm_of
from ranks import on_ranks


def torchs(tensors, order, foreach, dtype):
    if "dtype" in inspect.signature(torch.nn.utils.get_total_norm).parameters:
        return torch.nn.utils.get_total_norm(tensors, order, False, foreach, dtype)
    return vector_norm(torch.stack([vector_norm(tensor, order, dtype=dtype) for tensor in tensors]), order, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("foreach", [None, False])
@pytest.mark.parametrize("order", [2.0, 1.0, math.inf])
def test_plain_tensors_are_added_up_in_it_with_torchs_bits(order, foreach, dtype):
    tensors = [torch.randn(size).bfloat16() for size in (3, 1000, 77)]
    found = get_total_norm(tensors, order, False, foreach, dtype)
    torch.testing.assert_close(found, torchs(tensors, order, foreach, dtype), rtol=0, atol=0)
    assert order == math.inf or found != get_total_norm(tensors, order)
    assert get_total_norm([], dtype=dtype).dtype == get_total_norm(tensors, dtype=dtype, precise=True).dtype == dtype


@on_ranks(2)
def test_a_sharded_norm_comes_in_it_and_one_that_is_too_narrow_is_refused(backend):
    whole = torch.randn(7, 3)
    sharded = distribute(whole, mesh(dp=2), [Shard(0)])
    found = get_total_norm([sharded], dtype=torch.float64)
    assert found.dtype == torch.float64 and found.item() == pytest.approx(norm_of([whole]), rel=1e-6)
    for tensor in (whole, sharded):
        for dtype, error in [(torch.bfloat16, RuntimeError), (torch.int64, RuntimeError), ("float64", TypeError)]:
            with pytest.raises(error, match="dtype"):
                get_total_norm([tensor], dtype=dtype)
