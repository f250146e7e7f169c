"""FSDP1's flat parameters."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel

MARK = "_fsdp_flattened"  # on every parameter that FSDP1 has taken over
MODULE_MARK = "_fsdp_use_orig_params"  # on every module inside a wrapper


class Original(NamedTuple):
    """A parameter of the unwrapped model, and the stretch of it that this rank's FSDP1 shard holds."""

    homes: list[tuple[nn.Module, str]]  # several, if it is tied
    shape: torch.Size
    row_stride: int
    start: int  # of the stretch, in the flattened original
    offset: int  # of the stretch, in the tensor that holds it
    length: int


class Flat(NamedTuple):
    """One FSDP1 wrapper's flat parameter."""

    holders: list[Tensor]  # the parameters that the optimizer sees: the flat one, or the originals
    shard_group: dist.ProcessGroup | None
    replica_group: dist.ProcessGroup | None
    device_type: str
    over_dtensors: bool
    is_sharded_now: bool
    flat: Any

    def registered(self) -> Iterator[Tensor]:
        """What the modules hold in place of the originals. After a forward pass these may be views."""
        yield self.flat
        if self.flat._params is not None:
            for name, module, *_ in (*self.flat._param_infos, *self.flat._shared_param_infos):
                if (param := module._parameters.get(name)) is not None:
                    yield param

    def unlisted(self, listed: set[int]) -> list[Tensor]:
        """The holders that a list of parameters has neither themselves nor as views, given its ids."""
        if self.flat._params is None:
            return [] if id(self.flat) in listed else [self.flat]
        return [
            holder
            for holder, (name, module, _) in zip(self.holders, self.flat._param_infos, strict=True)
            if id(holder) not in listed and id(module._parameters.get(name)) not in listed
        ]

    def originals(self) -> list[list[Original]]:
        """The originals inside each holder."""
        flat, found = self.flat, []
        ties: dict[tuple[int, str], list[tuple[nn.Module, str]]] = {}
        for tie in flat._shared_param_infos:
            ties.setdefault((id(tie.prim_module), tie.prim_param_name), []).append((tie.module, tie.param_name))
        for index, (name, module, _) in enumerate(flat._param_infos):
            shape, part = flat._shapes[index], flat._shard_param_infos[index]
            # A dense tensor is flattened in memory order, so its rows need not be consecutive.
            in_order = len(shape) < 2 or shape[0] == 1 or flat._contiguities[index]
            row_stride = shape[1:].numel() if in_order else flat._strides[index][0]
            offset = part.offset_in_shard if flat._params is None else 0
            stretch = (part.intra_param_start_idx or 0, offset or 0, part.numel_in_shard or 0)
            found.append(Original([(module, name), *ties.get((id(module), name), ())], shape, row_stride, *stretch))
        return [found] if flat._params is None else [[original] for original in found]


def flat_of(wrapper: FullyShardedDataParallel) -> Flat | None:
    handle: Any = wrapper._handle
    if handle is None:
        return None
    flat, group, device_type = handle.flat_param, handle.process_group, handle.device.type
    shards, copies = (group, vars(wrapper).get("_inter_node_pg")) if handle.uses_sharded_strategy else (None, group)
    originals, size, grad, extensions = flat._params, flat._sharded_size, flat.grad, flat._param_extensions
    is_sharded_now = flat.shape == size and (grad is None or grad.shape == size)
    over_dtensors = extensions.count(None) < len(extensions)
    return Flat(
        [flat] if originals is None else originals, shards, copies, device_type, over_dtensors, is_sharded_now, flat
    )


def is_shard(tensor: Tensor) -> bool:
    return getattr(tensor, MARK, False)


def flats_behind(module: nn.Module) -> list[Tensor]:
    """The flat parameters that FSDP1 has moved this module's own into, leaving views of them in the module."""
    held = module._parameters if vars(module)[MODULE_MARK] else vars(module)
    bases = (value._base for value in held.values() if isinstance(value, Tensor) and not is_shard(value))
    return [base for base in bases if base is not None and is_shard(base)]
