"""Checksums of the weights show which ranks keep the same weights although no wrapper says so."""

from __future__ import annotations

import torch
from torch import Tensor

from distclip._diagnose.watch.catalog import WatchedTensor
from distclip._diagnose.watch.looks import Rows
from distclip._kernels import HostCopy

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 2**20  # So many elements are widened at once.


def checksums_of(rows: Rows) -> list[tuple[list[WatchedTensor], HostCopy]]:
    """Count one more step for these tensors, and read them in their first, second, fourth and so on."""
    by_device: dict[torch.device, dict[WatchedTensor, Tensor]] = {}
    for tensor, row in rows.items():
        tensor.steps += 1
        if tensor.steps.bit_count() > 1 or tensor.copies or tensor.cuts or not row.param.requires_grad:
            continue
        value = row.value.detach()
        if type(value) is Tensor and value.layout == torch.strided and value.element_size() in _INTEGERS:
            bits = value.view(_INTEGERS[value.element_size()]).flatten()
            checksum = torch.stack([chunk.sum() for chunk in bits.split(_CHUNK)]).sum()
            by_device.setdefault(value.device, {})[tensor] = checksum
    return [([*sums], HostCopy([torch.stack([*sums.values()])])) for sums in by_device.values()]
