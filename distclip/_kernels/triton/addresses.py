"""One launch reaches many tensors through a table of their addresses. A wrong address would corrupt memory."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from distclip._kernels.devices import CPU, current_stream, upload
from distclip._kernels.forms import Form, Stretch
from distclip._kernels.memory import disjoint, footprint
from distclip._kernels.triton.tiling import Tiling, segment, tile

_Item = TypeVar("_Item")


class AddressTable(NamedTuple):
    tiling: Tiling
    addresses: Tensor
    overlaps: bool


class _BoundedCache(Generic[_Item]):
    """The items used last. They hold numbers only, so they keep no gradient alive."""

    BYTES = 2**22
    LEAST = 16  # A step of a large model may need several tables that each exceed the budget.

    def __init__(self) -> None:
        self._items: OrderedDict[Hashable, tuple[_Item, int]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> _Item | None:
        with self._lock:
            found = self._items.get(key)
            if found is None:
                return None
            self._items.move_to_end(key)
            return found[0]

    def put(self, key: Hashable, item: _Item, tiling: Tiling) -> None:
        size = 2048 + 128 * len(tiling.lengths) + 4 * (tiling.programs + tiling.folds)
        with self._lock:
            self._bytes += size - self._items.get(key, (None, 0))[1]
            self._items[key] = item, size
            while self._bytes > self.BYTES and len(self._items) > self.LEAST:
                self._bytes -= self._items.popitem(last=False)[1][1]


_tilings: _BoundedCache[Tiling] = _BoundedCache()
_tables: _BoundedCache[AddressTable] = _BoundedCache()


def table_of(
    tensors: list[Tensor], forms: Sequence[Form] | None = None, firsts: Sequence[int] | None = None
) -> AddressTable | None:
    """The table for ordinary tensors of one device and dtype, or None unless `fits` holds for all of them.

    A table is a function of its key, which is read from the tensors on every call, so it cannot go stale.
    """
    if not all(map(Tensor.is_contiguous, tensors)) and not all(
        _in_order(tensor, form) for tensor, form in zip(tensors, forms or [1] * len(tensors), strict=True)
    ):
        return None
    try:
        addresses = tuple(map(Tensor.data_ptr, tensors))
    except RuntimeError:  # Inside `torch.func`, a tensor has no address.
        return None
    device = tensors[0].device
    itemsize = tensors[0].element_size()
    sizes = tuple(map(Tensor.numel, tensors))
    forms = None if forms is None else tuple(forms)
    firsts = None if firsts is None else tuple(firsts)
    tiling_key = (sizes, forms, firsts, device, current_stream(device))
    key = (tiling_key, itemsize, addresses)
    table = _tables.get(key)
    if table is not None:
        return table
    if not all(map(_is_live, tensors, addresses)):
        return None
    tiling = _tilings.get(tiling_key)
    if tiling is None:
        tiling = tile(sizes, forms, firsts, device)
        if tiling is None:
            return None
        _tilings.put(tiling_key, tiling, tiling)
    starts = [
        address + offset * itemsize if length else 0
        for address, offset, length in zip(addresses, tiling.offsets, tiling.lengths, strict=True)
    ]
    overlaps = not disjoint(starts, [length * itemsize for length in tiling.lengths])
    table = AddressTable(tiling, upload(torch.tensor(starts, dtype=torch.int64, device=CPU), device), overlaps)
    _tables.put(key, table, tiling)
    return table


def fits(tensor: Tensor, form: Form = 1) -> bool:
    """Whether the tensor may enter a table."""
    if type(tensor) not in (Tensor, nn.Parameter) or not _in_order(tensor, form):
        return False
    try:
        return _is_live(tensor, tensor.data_ptr()) and segment(tensor.numel(), form, 0) is not None
    except RuntimeError:
        return False


def _in_order(tensor: Tensor, form: Form) -> bool:
    """Whether each unit is one run of memory, and they follow one another."""
    if tensor.is_contiguous():
        return True
    if isinstance(form, Stretch) or not footprint(tensor.shape, tensor.stride()).dense:
        return False
    return form == 1 or tensor.stride(0) * form == tensor.numel()


def _is_live(tensor: Tensor, address: int) -> bool:
    """Storage that FSDP has freed starts at zero, so a view of it has a small address."""
    return address > tensor.storage_offset() * tensor.element_size() or not tensor.numel()
