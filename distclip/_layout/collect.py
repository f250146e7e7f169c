"""From the tensors and modules that a user passes to the parameters that hold the gradients."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from distclip._layout import arguments, dtensor, fsdp1, fsdp2
from distclip._layout.arguments import Parameters, Source
from distclip._layout.fsdp1 import Flat, Original
from distclip._torch import modules

Key: TypeAlias = tuple[int, int]  # one of the model's tensors: the id of its holder, and its position inside that

MAIN_GRAD = "main_grad"
_MARKS = (fsdp1.MARK, dtensor.DDP_MARK, MAIN_GRAD)


def unique(tensors: list[Tensor]) -> list[Tensor]:
    if torch.compiler.is_compiling():
        return list(dict.fromkeys(tensors))  # An id would tie the graph to this step's tensors.
    if len(set(map(id, tensors))) == len(tensors):
        return tensors
    return list(dict(zip(map(id, tensors), tensors, strict=True)).values())


def lasting_sources(name: str, given: Parameters, *, may_be_empty: bool = False) -> list[Source]:
    """Sources to keep. FSDP2 forgets the stand-ins on a smaller mesh, so they are traced while it still knows them."""
    sources = arguments.sources(name, given, may_be_empty=may_be_empty)
    if sharded := fsdp2.trace([source for source in sources if isinstance(source, DTensor)]).sharded:
        sources[:] = [sharded.get(id(source), source) for source in sources]
    return sources


class _Walk:
    """The parameters in some sources, and the FSDP1 wrappers around them, with no names built on the way."""

    def __init__(self, sources: list[Source]) -> None:
        self.params: list[Tensor] = []
        self.flats: list[Flat] = []
        self.flats_outside: list[Tensor] = []  # what holds the parameters of modules that no wrapper here contains
        self.unlisted: list[Tensor] = []  # what a module's own `parameters()` leaves out
        self._hidden: list[Tensor] = []
        self._seen: set[int] = set()
        self._under_ddp = dtensor.ddp_may_hide_parameters()
        for source in sources:
            if isinstance(source, Tensor):
                self.params.append(source)
            elif torch.compiler.is_compiling():
                self._trace(source)
            elif modules.lists_its_own_parameters(source):
                self._follow(source)
            elif id(source) not in self._seen:
                self._visit(source)

    def _trace(self, root: nn.Module) -> None:
        for module in root.modules():
            if isinstance(module, FullyShardedDataParallel):
                raise RuntimeError("FSDP1's shards cannot be traced; move the clipping call out of torch.compile.")
            if self._under_ddp and any(isinstance(value, DTensor) for value in vars(module).values()):
                raise RuntimeError("DDP over DTensors cannot be traced; move the clipping call out of torch.compile.")
        self.params.extend(root.parameters())

    def _follow(self, root: nn.Module) -> None:
        listed, inside = _Walk(arguments.sources(f"{type(root).__name__}.parameters()", root.parameters())), _Walk([])
        inside._visit(root)
        ids = set(map(id, listed.params + inside._hidden))
        self.params += listed.params + inside._hidden
        self.flats += inside.flats
        self.flats_outside += inside.flats_outside
        self.unlisted += [param for param in inside.params if id(param) not in ids]
        self.unlisted += [holder for flat in inside.flats for holder in flat.unlisted(ids)]

    def _visit(self, module: nn.Module, wrapped: bool = False) -> None:
        self._seen.add(id(module))
        if isinstance(module, FullyShardedDataParallel):
            wrapped = True
            if flat := fsdp1.flat_of(module):
                self.flats.append(flat)
        elif not wrapped and fsdp1.MODULE_MARK in module.__dict__:
            self.flats_outside += fsdp1.flats_behind(module)
        if self._under_ddp and (hidden := dtensor.hidden_by_ddp(module)):
            self.params += hidden.values()
            self._hidden += hidden.values()
        for param in modules.own_parameters(module).values():
            if param is not None:
                self.params.append(param)
        for child in modules.children(module).values():
            if child is not None and id(child) not in self._seen:
                self._visit(child, wrapped)


class Collection:
    """The parameters behind a list of tensors and modules, in order. Repeats stay unless the list holds a module."""

    def __init__(self, sources: list[Source]) -> None:
        self.flats: list[Flat] = []
        self.modules: list[nn.Module] = []
        self.params = cast(list[Tensor], sources)
        self.lacks_a_wrapper = False
        self._unlisted: set[int] = set()
        # Kept by hand, since `torch.compile` cannot trace the lock of a `cached_property`.
        self._ids: set[int] | None = None
        self._originals: dict[int, list[Original]] | None = None
        self._by_module: dict[int, dict[str, Key]] | None = None
        self.kinds = set(map(type, sources))
        if any(issubclass(kind, nn.Module) for kind in self.kinds):
            self.modules = [source for source in sources if isinstance(source, nn.Module)]
            self._read_modules(sources)
            self.kinds = set(map(type, self.params))
        if DTensor in self.kinds and _may_hold_ddps_views():
            self.params = list(map(dtensor.behind_ddps_view, self.params))
            self.kinds = set(map(type, self.params))
        self._sharded, self.fsdp2_groups = fsdp2.trace(self.params, self.kinds == {DTensor})
        if self._sharded:
            self.params = [self._sharded.get(id(param), param) for param in self.params]
            self.kinds = set(map(type, self.params))
        self.marks = marks_on(self.params)

    def _read_modules(self, sources: list[Source]) -> None:
        walk = _Walk(sources)
        self.params, self.flats = walk.params, walk.flats
        if self.flats:
            registered = {id(param) for flat in self.flats for param in flat.registered()}
            left_out = set(map(id, walk.unlisted)).difference(map(id, self.params)) if walk.unlisted else set()
            self.params = [param for param in self.params if id(param) not in registered]
            self.params += [holder for flat in self.flats for holder in flat.holders if id(holder) not in left_out]
        if walk.unlisted:
            sharded = fsdp2.trace(walk.unlisted).sharded
            self._unlisted = {id(sharded.get(id(param), param)) for param in walk.unlisted}
        if walk.flats_outside:
            self.lacks_a_wrapper = not {id(flat.flat) for flat in self.flats} >= set(map(id, walk.flats_outside))
        self.params = unique(self.params)

    def require_wrappers(self, lost_shards: bool = False) -> None:
        if self.lacks_a_wrapper or lost_shards:
            raise ValueError(
                "FSDP1 shards look like whole tensors; pass the module that FullyShardedDataParallel returned, "
                "not its parameters or a module inside it."
            )

    def has_dtensors(self) -> bool:
        return dtensor.DDP_MARK in self.marks or any(issubclass(kind, DTensor) for kind in self.kinds)

    def is_sharded(self) -> bool:
        return self.has_dtensors() or fsdp1.MARK in self.marks

    @property
    def originals(self) -> dict[int, list[Original]]:
        """The unwrapped model's parameters inside each FSDP1 parameter, by its id."""
        if self._originals is None:
            pairs = [pair for flat in self.flats for pair in zip(flat.holders, flat.originals(), strict=True)]
            self._originals = {id(holder): inside for holder, inside in pairs}
        return self._originals

    @property
    def ids(self) -> set[int]:
        if self._ids is None:
            self._ids = set(map(id, self.params))
        return self._ids

    @property
    def _flattened(self) -> dict[int, dict[str, Key]]:
        """What FSDP1 has taken from each module, by the module's id."""
        if self._by_module is None:
            self._by_module = {}
            for holder, inside in self.originals.items():
                for position, original in enumerate(inside):
                    for module, name in original.homes:
                        self._by_module.setdefault(id(module), {})[name] = (holder, position)
        return self._by_module

    def names(self) -> dict[Key, str]:
        """The unwrapped model's names, in its order."""
        return {key: name for key, (_, name) in self.homes().items()}

    def homes(self) -> dict[Key, tuple[int, str]]:
        """Each tensor's name, behind the index of the first module that has it. Bare tensors have none."""
        homes: dict[Key, tuple[int, str]] = {}
        for index, root in enumerate(self.modules):
            for key, name in self._named(root):
                if key[0] in self.ids:
                    homes.setdefault(key, (index, name))
        return homes

    def _named(self, root: nn.Module) -> Iterator[tuple[Key, str]]:
        under_ddp = dtensor.ddp_may_hide_parameters()
        for prefix, module in _unwrapped_modules(root, "", set()):
            own = [
                *(dtensor.hidden_by_ddp(module).items() if under_ddp else ()),
                *modules.own_parameters(module).items(),
            ]
            keys = {name: self._key(param) for name, param in own if not (param is None or fsdp1.is_shard(param))}
            for name, key in (keys | self._flattened.get(id(module), {})).items():
                yield key, prefix + name
        if modules.lists_its_own_parameters(root):
            listed = [*root.named_parameters(), *((f"#{place}", p) for place, p in enumerate(root.parameters()))]
            yield from ((self._key(param), name) for name, param in listed if not fsdp1.is_shard(param))

    def _key(self, param: Tensor) -> Key:
        return id(self._sharded.get(id(param), param)), 0

    def select(self, name: str, entries: list[Source], also: set[int] | None = None) -> set[Key]:
        """Find the user's entries among the parameters. `also` holds the ids of others that they may name."""
        held = {id(param) for param in self.params} if torch.compiler.is_compiling() else self.ids
        found = [[entry] if isinstance(entry, Tensor) else _Walk([entry]).params for entry in entries]
        if _may_hold_ddps_views():
            found = [list(map(dtensor.behind_ddps_view, params)) for params in found]
        sharded = fsdp2.trace([param for params in found for param in params if id(param) not in held]).sharded
        chosen: set[Key] = set()
        for entry, params in zip(entries, found, strict=True):
            params = [sharded.get(id(param), param) for param in params]
            keys = self._originals_in(entry) if self.flats else set()
            known = [param for param in params if id(param) in held or (also and id(param) in also)]
            in_flats = [param for param in params if keys and fsdp1.is_shard(param)]
            unlisted = [param for param in params if id(param) in self._unlisted] if self._unlisted else []
            if {id(param) for param in [*known, *in_flats, *unlisted]} != {id(param) for param in params}:
                what = f"a tensor of shape {tuple(entry.shape)}" if isinstance(entry, Tensor) else type(entry).__name__
                raise ValueError(
                    f"{name} holds {what}, which is not among the parameters being clipped. Wrapping a model replaces "
                    "its parameters: take them from the model after wrapping, or pass the module that owns them."
                )
            chosen |= keys | {(id(param), 0) for param in known if not (keys and fsdp1.is_shard(param))}
        return chosen

    def _originals_in(self, entry: Source) -> set[Key]:
        if isinstance(entry, Tensor):
            return {(id(entry), position) for position in range(len(self.originals.get(id(entry), ())))}
        return {key for module in entry.modules() for key in self._flattened.get(id(module), {}).values()}


def _may_hold_ddps_views() -> bool:
    return not torch.compiler.is_compiling() and dtensor.ddp_may_hide_parameters()


def marks_on(params: list[Tensor]) -> set[str]:
    """The attributes that wrappers have left on any of the parameters."""
    if torch.compiler.is_compiling():
        return {mark for mark in _MARKS if any(hasattr(param, mark) for param in params)}
    return set[str]().union(*map(vars, params))


def _unwrapped_modules(module: nn.Module, prefix: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    seen.add(id(module))
    yield prefix, module
    hidden = modules.wrapped_child(module)
    for name, child in modules.children(module).items():
        if child is not None and id(child) not in seen:
            yield from _unwrapped_modules(child, prefix if name == hidden else f"{prefix}{name}.", seen)
