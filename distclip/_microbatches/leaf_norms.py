"""The norm of one leaf's gradient, taken in its hook, and the sums of such norms."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias, cast

import torch
from torch import Tensor
from torch.linalg import vector_norm

from distclip._kernels import Batch, float64_device
from distclip._layout.adapters.adapter import Spans
from distclip._layout.local_tensors import dense_values, local_tensor
from distclip._torch.operations import by_device_and_dtype, concatenate

LeafNorm: TypeAlias = Tensor | float  # On the CPU it is a number, which spares most operations.
Summand: TypeAlias = LeafNorm | bytes  # Bytes are a copy of float32 elements, whose squares add up like those of norms.

_SMALL = 2**11  # Up to so many elements, the CPU's running sum in float32 keeps enough digits.
_MEDIUM = 2**16  # Up to so many, a float64 copy costs the CPU less than choosing kernels.


def leaf_norm(grad: Tensor, spans: Spans | None, reads_on_host: bool) -> LeafNorm:
    """The L2 norm."""
    if reads_on_host and spans is None and _is_small_on_the_host(grad):
        norm: float = vector_norm(grad).item()
        if norm < math.inf:  # Otherwise only the squares may have overflowed.
            return norm
    return _wide_norm(grad, spans, reads_on_host)


def leaf_summand(grad: Tensor, spans: Spans | None, reads_on_host: bool) -> Summand:
    """Where only the sum is needed. Copying a small gradient's bytes costs a fraction of any torch operation."""
    if reads_on_host and spans is None and _is_small_on_the_host(grad) and grad.is_contiguous():
        address = grad.data_ptr()
        if address:  # An empty tensor has no memory, and nor has one that autograd knows to be zero.
            return ctypes.string_at(address, grad.nbytes)
    return leaf_norm(grad, spans, reads_on_host)


def _is_small_on_the_host(grad: Tensor) -> bool:
    is_plain = type(grad) is Tensor and grad.layout is torch.strided
    return is_plain and grad.is_cpu and grad.dtype is torch.float32 and grad.numel() <= _SMALL


def _wide_norm(grad: Tensor, spans: Spans | None, reads_on_host: bool) -> LeafNorm:
    """On an accelerator it takes one launch."""
    values = grad.detach() if grad.requires_grad else grad
    if type(values) is not Tensor or values.layout is not torch.strided:
        values = dense_values(local_tensor(values.coalesce() if values.is_sparse else values))
    is_on_host = reads_on_host and type(values) is Tensor and values.is_cpu
    if spans is not None or (is_on_host and values.numel() > _MEDIUM):
        parts = [values] if spans is None else [values[start:end] for start, end in spans]
        # Triton's launches are planned for lists that come back, and these tensors are new in every pass.
        batch = Batch(parts, foreach=None if values.is_cpu else True)
        norm = batch.sum_of_powers(2.0, float64_device(values.device))[0].sqrt()
    else:
        # Accelerators add in a tree, where float32 is enough.
        least = torch.float64 if values.is_cpu else torch.float32
        norm = vector_norm(values, dtype=torch.promote_types(values.dtype, least))
    return norm.item() if is_on_host else norm


def squares(norms: Sequence[Summand]) -> Iterator[Tensor]:
    """Sums of their squares, in float64: one for the numbers, one for the bytes, and one for each device and dtype."""
    numbers = [norm for norm in norms if isinstance(norm, float)]
    if numbers:
        yield torch.tensor(math.hypot(*numbers), dtype=torch.float64, device="cpu").square()
    elements = bytearray().join([norm for norm in norms if isinstance(norm, bytes)])
    if elements:
        yield torch.frombuffer(elements, dtype=torch.float32).double().square().sum()
    # Comparing types spares most summands the slow `isinstance` of `Tensor`.
    tensors = [cast(Tensor, norm) for norm in norms if type(norm) not in (float, bytes)]
    for alike, _ in by_device_and_dtype(tensors):
        yield concatenate(alike).to(float64_device(alike[0].device)).double().square().sum()
