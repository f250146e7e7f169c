"""From the tensors and modules that a user passes to the parameters that hold the gradients."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from distclip import _compat
from distclip._arguments import Source
from distclip._compat import Fsdp1Unit, Original

FSDP1_WITHOUT_MODULE = (
    "FSDP1 shards look like whole tensors; pass the module that FullyShardedDataParallel returned, "
    "not its parameters or a module inside it."
)


def unique(tensors: list[Tensor]) -> list[Tensor]:
    if torch.compiler.is_compiling():
        return list(dict.fromkeys(tensors))  # An id would tie the graph to this step's tensors.
    return list(dict(zip(map(id, tensors), tensors, strict=True)).values())


class Collection:
    """The parameters behind a list of tensors and modules, in order. Repeats stay unless the list holds a module."""

    def __init__(self, sources: list[Source]) -> None:
        self.units: list[Fsdp1Unit] = []
        self.modules: list[nn.Module] = []
        self.params = cast(list[Tensor], sources)
        if any(issubclass(kind, nn.Module) for kind in set(map(type, sources))):
            self.modules = [source for source in sources if isinstance(source, nn.Module)]
            self._read_modules(sources)
        self.params = sharded_parameters(self.params)

    def _read_modules(self, sources: list[Source]) -> None:
        self.params = []
        for source in sources:
            if isinstance(source, Tensor):
                self.params.append(source)
            elif not torch.compiler.is_compiling():
                self._walk(source, set())
            elif any(isinstance(module, FullyShardedDataParallel) for module in source.modules()):
                raise RuntimeError("FSDP1's shards cannot be traced; move the clipping call out of torch.compile.")
            else:
                self.params.extend(source.parameters())
        if self.units:
            registered = {id(param) for unit in self.units for param in unit.registered()}
            self.params = [param for param in self.params if id(param) not in registered]
            self.params += [holder for unit in self.units for holder in unit.holders]
        self.params = unique(self.params)

    def _walk(self, module: nn.Module, seen: set[int]) -> None:
        """`module.parameters()` and a search for FSDP1 wrappers in one pass, with no names built on the way."""
        seen.add(id(module))
        if isinstance(module, FullyShardedDataParallel) and (unit := _compat.fsdp1_unit(module)):
            self.units.append(unit)
        for param in _compat.own_parameters(module).values():
            if param is not None:
                self.params.append(param)
        for child in _compat.children(module).values():
            if child is not None and id(child) not in seen:
                self._walk(child, seen)

    def is_sharded(self) -> bool:
        return any(isinstance(param, DTensor) or _compat.is_fsdp1_shard(param) for param in self.params)

    @functools.cached_property
    def originals(self) -> dict[int, list[Original]]:
        """The unwrapped model's parameters inside each FSDP1 parameter, by its id."""
        return {
            id(holder): inside
            for unit in self.units
            for holder, inside in zip(unit.holders, unit.originals(), strict=True)
        }

    @functools.cached_property
    def _ids(self) -> set[int]:
        return set(map(id, self.params))

    def names(self) -> dict[tuple[int, int], str]:
        """The unwrapped model's names, in its order, by the id of the holder and the position inside it."""
        flattened: dict[int, dict[str, tuple[int, int]]] = {}
        for holder, inside in self.originals.items():
            for position, original in enumerate(inside):
                for module, name in original.homes:
                    flattened.setdefault(id(module), {})[name] = (holder, position)
        stand_ins = _compat.fsdp2_stand_ins()
        names: dict[tuple[int, int], str] = {}
        for root in self.modules:
            for prefix, module in _unwrapped_modules(root, "", set()):
                own = {
                    name: (id(stand_ins.get(id(param), param)), 0)
                    for name, param in _compat.own_parameters(module).items()
                    if param is not None and not _compat.is_fsdp1_shard(param)
                }
                for name, key in (own | flattened.get(id(module), {})).items():
                    if key[0] in self._ids:
                        names.setdefault(key, prefix + name)
        return names

    def select(self, name: str, entries: list[Source]) -> set[tuple[int, int]]:
        """Find the user's entries among the parameters, as keys of the kind that `names` has."""
        held = {id(param) for param in self.params} if torch.compiler.is_compiling() else self._ids
        chosen: set[tuple[int, int]] = set()
        for entry in entries:
            if id(entry) in held and not self.units:
                chosen.add((id(entry), 0))
                continue
            found = Collection([entry]).params
            keys = {(id(param), 0) for param in found if id(param) in held}
            missing = any(
                id(param) not in held and not (self.units and _compat.is_fsdp1_shard(param)) for param in found
            )
            if self.units:
                keys |= self._originals_in(entry)
            if missing or (found and not keys):
                what = f"a tensor of shape {tuple(entry.shape)}" if isinstance(entry, Tensor) else type(entry).__name__
                raise ValueError(
                    f"{name} holds {what}, which is not among the parameters being clipped. Wrapping a model replaces "
                    "its parameters: take them from the model after wrapping, or pass the module that owns them."
                )
            chosen |= keys
        return chosen

    def _originals_in(self, entry: Source) -> set[tuple[int, int]]:
        if isinstance(entry, Tensor):
            return {(id(entry), position) for position in range(len(self.originals.get(id(entry), ())))}
        modules = {id(module) for module in entry.modules()}
        return {
            (holder, position)
            for holder, inside in self.originals.items()
            for position, original in enumerate(inside)
            if any(id(module) in modules for module, _ in original.homes)
        }


def sharded_parameters(params: list[Tensor]) -> list[Tensor]:
    """Replace what an unsharded FSDP2 module hands out by the sharded parameters, which have the gradients."""
    if torch.compiler.is_compiling():
        if _any_stand_in(tuple(id(param) for param in params if isinstance(param, nn.Parameter))):
            raise RuntimeError("An FSDP2 module is unsharded; call its reshard() before a compiled clipping call.")
        return params
    stand_ins = _compat.fsdp2_stand_ins()
    return [stand_ins.get(id(param), param) for param in params] if stand_ins else params


@_compat.compile_time_constant
def _any_stand_in(ids: tuple[int, ...]) -> bool:
    return not _compat.fsdp2_stand_ins().keys().isdisjoint(ids)


def _unwrapped_modules(module: nn.Module, prefix: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    seen.add(id(module))
    yield prefix, module
    hidden = _compat.wrapped_child(module)
    for name, child in _compat.children(module).items():
        if child is not None and id(child) not in seen:
            yield from _unwrapped_modules(child, prefix if name == hidden else f"{prefix}{name}.", seen)
