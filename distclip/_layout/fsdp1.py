"""The adapter for FSDP1, which joins a module's parameters into one flat parameter and gives each rank a slice of it.

The optimizer sees either the flat parameter or, with `use_orig_params`, a 1-D view of it for each original parameter.
Both look like whole tensors, and only the wrapper knows their group.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel

from distclip._layout.groups import Cut, Sharding, group_axis
from distclip._torch import modules

MARK = "_fsdp_flattened"  # on every parameter that FSDP1 has taken over
_USES_ORIGINALS = "_fsdp_use_orig_params"  # on every module inside a wrapper, and on FSDP2's too


class Original(NamedTuple):
    """A parameter of the unwrapped model, and the stretch of it that this rank's shard holds."""

    owners: list[tuple[nn.Module, str]]  # its module and its name there; several, if it is tied
    shape: torch.Size
    row_stride: int
    start: int  # of the stretch, in the flattened original
    offset: int  # of the stretch, in the tensor that holds it
    length: int


class FlatParameters:
    """The flat parameters of the wrappers among some modules."""

    def __init__(self, found: list[nn.Module]) -> None:
        self._wrappers: list[Any] = [each for each in modules.of_kind(found, FullyShardedDataParallel) if each._handle]
        self._flats = [wrapper._handle.flat_param for wrapper in self._wrappers]
        self._holders: list[list[Tensor]] = [[flat] if flat._params is None else flat._params for flat in self._flats]
        self._originals: dict[int, list[Original]] | None = None
        self._by_module: dict[int, dict[str, tuple[int, int]]] | None = None

    @property
    def exist(self) -> bool:
        return bool(self._flats)

    def replace_views(self, params: list[Tensor], unlisted: list[Tensor]) -> list[Tensor]:
        """After a forward pass the modules may hold views. Replace them by the parameters that the optimizer sees."""
        registered = set(map(id, self._flats))
        for flat, holders in zip(self._flats, self._holders, strict=True):
            if holders[0] is not flat:
                infos = (*flat._param_infos, *flat._shared_param_infos)
                registered.update([id(module._parameters.get(name)) for name, module, *_ in infos])
        left_out = set(map(id, unlisted)).difference(map(id, params)) if unlisted else set()
        others = [param for param in params if id(param) not in registered]
        return others + [param for holders in self._holders for param in holders if id(param) not in left_out]

    def unlisted(self, listed: set[int]) -> Iterator[Tensor]:
        """The parameters that a list with these ids has neither themselves nor as views."""
        for flat in self._flats:
            if flat._params is None:
                yield from [] if id(flat) in listed else [flat]
                continue
            for param, (name, module, _) in zip(flat._params, flat._param_infos, strict=True):
                if id(param) not in listed and id(module._parameters.get(name)) not in listed:
                    yield param

    def cover(self, roots: list[nn.Module], found: Iterable[nn.Module], only_dtensors: bool) -> bool:
        """Whether every flat parameter that holds a part of these modules is here. `found` are all below the roots."""
        outside = modules.below(roots, FullyShardedDataParallel) if self._flats else found
        # A module that uses its originals keeps any views among its parameters, so DTensors there rule them out.
        spared = (None, True) if only_dtensors else (None,)
        suspects = [module for module in outside if module.__dict__.get(_USES_ORIGINALS) not in spared]
        ours = set(map(id, self._flats)) if suspects else set()
        return all(id(flat) in ours for module in suspects for flat in _flats_behind(module))

    def shardings(self) -> dict[int, Sharding]:
        """By the id of each parameter."""
        found: dict[int, Sharding] = {}
        by_groups: dict[tuple[Any, Any, int], Sharding] = {}
        for wrapper, flat, holders in zip(self._wrappers, self._flats, self._holders, strict=True):
            _require_sharded(flat)
            handle = wrapper._handle
            key = handle.process_group, wrapper.__dict__.get("_inter_node_pg"), id(handle._sharding_strategy)
            if (sharding := by_groups.get(key)) is None:
                groups = key[:2] if handle.uses_sharded_strategy else (None, key[0])
                shards, copies = (
                    [group_axis(g, handle.device.type)] if g is not None and g.size() > 1 else [] for g in groups
                )
                sharding = by_groups[key] = Sharding(tuple(Cut(axis, None) for axis in shards), tuple(copies))
            for param in holders:
                found[id(param)] = sharding
        return found

    @property
    def originals(self) -> dict[int, list[Original]]:
        """The unwrapped model's parameters inside each parameter, by its id."""
        if self._originals is None:
            self._originals = {}
            for flat, holders in zip(self._flats, self._holders, strict=True):
                inside = _originals_in(flat)
                shares = [inside] if flat._params is None else [[original] for original in inside]
                self._originals.update(zip(map(id, holders), shares, strict=True))
        return self._originals

    def taken_from(self, module: nn.Module) -> dict[str, tuple[int, int]]:
        """For each name of the module's own, the id of the parameter that holds it now, and its position in that."""
        if self._by_module is None:
            self._by_module = {}
            for holder, inside in self.originals.items():
                for position, original in enumerate(inside):
                    for owner, name in original.owners:
                        self._by_module.setdefault(id(owner), {})[name] = (holder, position)
        return self._by_module.get(id(module), {})

    def leaves(self) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Each flat parameter, which is what autograd makes a gradient for, with the parameters that get its parts."""
        return zip(self._flats, self._holders, strict=True)


def stretches(flat: Any, chosen: list[bool]) -> tuple[tuple[int, int], ...]:
    """The start and end of the chosen originals in a whole flat parameter."""
    sizes = flat._numels_with_padding
    spans = zip(accumulate(sizes), sizes, flat._is_padding_mask, strict=True)
    originals = [(end - size, end) for end, size, is_padding in spans if not is_padding]
    return tuple([span for span, wanted in zip(originals, chosen, strict=True) if wanted])


def is_shard(tensor: Tensor) -> bool:
    return getattr(tensor, MARK, False)


def is_wrapper(module: nn.Module) -> bool:
    return isinstance(module, FullyShardedDataParallel)


def wrapped_child(module: nn.Module) -> str | None:
    return "_fsdp_wrapped_module" if is_wrapper(module) else None


def refuse_tracing(module: nn.Module) -> None:
    if is_wrapper(module):
        raise RuntimeError("FSDP1's shards cannot be traced; move the clipping call out of torch.compile.")


def missing_wrapper() -> ValueError:
    return ValueError(
        "FSDP1 shards look like whole tensors; pass the module that FullyShardedDataParallel returned, "
        "not its parameters or a module inside it."
    )


NAMED_PARAMETERS = FullyShardedDataParallel.named_parameters


def _require_sharded(flat: Any) -> None:
    size, grad, extensions = flat._sharded_size, flat.grad, flat._param_extensions
    if extensions.count(None) < len(extensions):
        raise ValueError("FSDP1 over DTensors hides their placements; shard with fully_shard (FSDP2) instead.")
    if flat.shape != size or (grad is not None and grad.shape != size):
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
        shape, part = flat._shapes[index], flat._shard_param_infos[index]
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
    bases = (value._base for value in held.values() if isinstance(value, Tensor) and not is_shard(value))
    return [base for base in bases if base is not None and is_shard(base)]
