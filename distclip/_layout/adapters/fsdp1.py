"""FSDP1 joins a module's parameters into one flat parameter, and gives each rank a slice of it.

The optimizer sees either the flat parameter or, with `use_orig_params`, a 1-D view of it for each original parameter.
Both look like whole tensors, so this adapter asks the wrapper for their group.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from itertools import accumulate, chain, compress
from typing import Any, ClassVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, _common_utils, _flat_param
from torch.distributed.tensor import DTensor

from distclip._layout.adapters.adapter import Adapter, Found, Leaf, Original, Spans
from distclip._layout.sharding import Axis, Cut, Sharding, group_axis
from distclip._torch import modules
from distclip._torch.hooks import is_in_backward

_USES_ORIGINALS = "_fsdp_use_orig_params"  # on every module inside a wrapper, and on FSDP2's too
_NO_SHARD = _flat_param.HandleShardingStrategy.NO_SHARD  # It is quicker to compare than `uses_sharded_strategy`.
_HYBRID = (ShardingStrategy.HYBRID_SHARD, ShardingStrategy._HYBRID_SHARD_ZERO2)


class Fsdp1(Adapter):
    wrappers = (FullyShardedDataParallel,)
    child = "_fsdp_wrapped_module"
    mark: ClassVar[str] = _common_utils.FSDP_FLATTENED  # on every parameter that FSDP1 has taken over
    has_clipping_method = True

    def __init__(self, found: Found) -> None:
        self._found = found
        self._wrappers = [each for each in found.instances(FullyShardedDataParallel) if each._handle is not None]
        self._handles = [wrapper._handle for wrapper in self._wrappers]
        self._flats = [handle.flat_param for handle in self._handles]
        # The parameters that the optimizer sees, for each flat one.
        self._holders: list[list[Tensor]] = [[flat] if flat._params is None else flat._params for flat in self._flats]
        self.hides_shards = self.joins_parameters = bool(self._flats)
        if self._flats:
            if not _is_shard(self._holders[0][0]) or _USES_ORIGINALS not in vars(self._wrappers[0].module):
                raise AttributeError(f"FSDP1 no longer sets {self.mark} or {_USES_ORIGINALS}")
            self._replace_views_(found)

    def _replace_views_(self, found: Found) -> None:
        """After a forward pass, the modules may hold views in place of the parameters that the optimizer sees."""
        holders = [*chain.from_iterable(self._holders)]
        if len(holders) == len(found.params) and all(map(operator.is_, holders, found.params)) and not found.unlisted:
            return
        shown = set(map(id, chain(self._flats, holders)))
        others = [param for param in found.params if id(param) not in shown]
        if others or found.unlisted:
            views = self._views()
            others = [param for param in others if id(param) not in views]
            listed = {id(views.get(id(param), param)) for param in found.params}
            unlisted = [views.get(id(param), param) for param in found.unlisted]
            left_out = {id(param): param for param in unlisted}
            found.unlisted = [*left_out.values()]
            holders = [param for param in holders if id(param) in listed or id(param) not in left_out]
        found.replace_(others + holders)

    def _views(self) -> dict[int, Tensor]:
        """Each original parameter, by the id of what its modules hold for it now."""
        views = {}
        for flat in self._flats:
            if flat._params is not None:
                infos = chain(flat._param_infos, flat._shared_param_infos)
                for param, (name, module, *_) in zip(chain(flat._params, flat._shared_params), infos, strict=True):
                    views[id(module._parameters.get(name))] = param
        return views

    @staticmethod
    def refuse_tracing(module: nn.Module) -> None:
        if isinstance(module, FullyShardedDataParallel):
            raise RuntimeError("FSDP1's shards cannot be traced; move the clipping call out of torch.compile.")

    def refuse_partial_model(self) -> None:
        found = self._found
        outside = modules.below(found.roots, stop=FullyShardedDataParallel) if self._flats else found.modules
        # A module that uses its originals keeps any views among its parameters, so DTensors there rule them out.
        spared = (None, True) if found.param_kinds == {DTensor} else (None,)
        suspects = [module for module in outside if module.__dict__.get(_USES_ORIGINALS) not in spared]
        ours = set(map(id, self._flats)) if suspects else set()
        if any(id(flat) not in ours for module in suspects for flat in _flats_behind(module)):
            raise _missing_wrapper()

    def shardings(self, params: list[Tensor], marks: set[str]) -> dict[int, Sharding]:
        known: dict[int, Sharding] = {}
        group = strategy = None
        for wrapper, handle, holders in zip(self._wrappers, self._handles, self._holders, strict=True):
            _require_sharded(handle.flat_param)
            # Nearly always, a wrapper has the groups of the one before it.
            if handle.process_group is not group or handle._sharding_strategy is not strategy:
                group = handle.process_group
                strategy = handle._sharding_strategy
                sharding = _sharding(wrapper)
            for param in holders:
                known[id(param)] = sharding
        unwrapped = [param for param in params if id(param) not in known] if self.mark in marks else []
        if any(map(_is_shard, unwrapped)):
            raise _missing_wrapper()
        return known

    def originals(self) -> dict[int, list[Original]]:
        by_holder: dict[int, list[Original]] = {}
        for flat, holders in zip(self._flats, self._holders, strict=True):
            inside = _originals_in(flat)
            shares = [inside] if flat._params is None else [[original] for original in inside]
            by_holder.update(zip(map(id, holders), shares, strict=True))
        return by_holder

    def leaves_(self, wanted: dict[int, Tensor]) -> Iterator[Leaf]:
        for flat, holders in zip(self._flats, self._holders, strict=True):
            if wanted.keys().isdisjoint(map(id, holders)):  # Often a single parameter is wanted.
                continue
            # A frozen original gets a gradient too, as a part of the flat parameter's.
            chosen = [wanted.pop(id(holder), None) is not None for holder in holders]
            if flat.requires_grad:
                yield Leaf(flat, holders, None if all(chosen) else _spans(flat, chosen))

    def unfit_for_steps_in_the_pass(self, marks: set[str]) -> str | None:
        if not self._flats and self.mark not in marks:
            return None
        return (
            "FSDP1 hands over its gradients only when the pass has ended, so stepping during it would save nothing. "
            "Use fully_shard, or call loss.backward() and clipper.step(optimizer)."
        )

    def unreduced(self, params: list[Tensor], clips: bool) -> str | None:
        """Under NO_SHARD, a rank's own gradient has the size of a reduced one. `shardings` refuses the others."""
        for handle, holders in zip(self._handles, self._holders, strict=True):
            if not clips or handle._sharding_strategy is not _NO_SHARD or handle.world_size == 1:
                continue
            # Only a backward pass that reduces takes this mark off at its end.
            is_marked = handle.flat_param._post_backward_called and not is_in_backward()
            if is_marked and any(holder.grad is not None for holder in holders):
                return (
                    "This FSDP1 module's last backward pass ran under no_sync(), so each rank has only its own "
                    "gradients, and the replicas would drift apart. Clip after a backward pass outside no_sync()."
                )
        return None


def _sharding(wrapper: Any) -> Sharding:
    handle = wrapper._handle

    def axes(group: dist.ProcessGroup) -> tuple[Axis, ...]:
        return (group_axis(group, handle.device.type),) if group.size() > 1 else ()

    if not handle.uses_sharded_strategy:
        return Sharding(copies=axes(handle.process_group))
    cuts = tuple(Cut(axis, dim=None) for axis in axes(handle.process_group))
    return Sharding(cuts, copies=axes(wrapper._inter_node_pg) if wrapper.sharding_strategy in _HYBRID else ())


def _spans(flat: Any, chosen: list[bool]) -> Spans:
    """Where the chosen originals lie in a whole flat parameter."""
    sizes = flat._numels_with_padding
    parts = zip(accumulate(sizes), sizes, flat._is_padding_mask, strict=True)
    originals = [(end - size, end) for end, size, is_padding in parts if not is_padding]
    return tuple(compress(originals, chosen))


def _is_shard(tensor: Tensor) -> bool:
    return hasattr(tensor, Fsdp1.mark)


def _missing_wrapper() -> ValueError:
    return ValueError(
        "FSDP1 shards look like whole tensors; pass the module that FullyShardedDataParallel returned, "
        "not its parameters or a module inside it."
    )


def _require_sharded(flat: Any) -> None:
    extensions = flat._param_extensions
    if extensions.count(None) < len(extensions):
        raise ValueError("FSDP1 over DTensors hides their placements; shard with fully_shard (FSDP2) instead.")
    (size,) = flat._sharded_size
    grad = flat.grad
    if flat.numel() != size or (grad is not None and grad.numel() != size):
        raise RuntimeError(
            "This FSDP1 module's gradients are not reduced and sharded; "
            "clip after a backward pass outside no_sync(), and outside summon_full_params()."
        )


def _originals_in(flat: Any) -> list[Original]:
    found = []
    ties: dict[tuple[int, str], list[tuple[nn.Module, str]]] = {}
    for tie in flat._shared_param_infos:
        ties.setdefault((id(tie.prim_module), tie.prim_param_name), []).append((tie.module, tie.param_name))
    for index, (name, module, _) in enumerate(flat._param_infos):
        shape = flat._shapes[index]
        part = flat._shard_param_infos[index]
        # A dense tensor is flattened in memory order, so its rows need not be consecutive.
        in_order = len(shape) < 2 or shape[0] == 1 or flat._contiguities[index]
        row_stride = shape[1:].numel() if in_order else flat._strides[index][0]
        offset = part.offset_in_shard if flat._params is None else 0
        stretch = (part.intra_param_start_idx or 0, offset or 0, part.numel_in_shard or 0)
        found.append(Original([(module, name), *ties.get((id(module), name), ())], shape, row_stride, *stretch))
    return found


def _flats_behind(module: nn.Module) -> list[Tensor]:
    """The flat parameters that FSDP1 has moved this module's own into, leaving views of them in the module."""
    held = module._parameters if vars(module)[_USES_ORIGINALS] else vars(module)
    bases = (value._base for value in held.values() if isinstance(value, Tensor) and not _is_shard(value))
    return [base for base in bases if base is not None and _is_shard(base)]
