"""The modules and optimizers of a watched script, and what each parameter is a part of. None of them is kept alive."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from distclip._history.recorder import shards_of
from distclip._layout import dtensor
from distclip._layout.adapters.adapter import Original
from distclip._layout.groups import Axis, Cut
from distclip._layout.parameters import LocalParameters
from distclip._layout.rows import Row
from distclip._layout.table import ParameterTable
from distclip._loop.optimizers import parameters_of
from distclip._loop.own_norm import GradientNorms

_NUMBERS = itertools.count()


@dataclass(eq=False)
class WatchedModel:
    """A module that lies in no other."""

    root: weakref.ref[nn.Module]
    own_norm: GradientNorms | None = None  # from the first pass that finds the model
    number: int = field(default_factory=_NUMBERS.__next__)

    def parameters(self) -> LocalParameters:
        return LocalParameters([] if (root := self.root()) is None else [root])


@dataclass(eq=False)
class WatchedTensor:
    """This rank's piece of one of the model's tensors, without the tensor."""

    name: str
    shape: tuple[int, ...]
    cuts: tuple[Cut, ...]
    copies: tuple[Axis, ...]
    model: WatchedModel | None
    position: int
    original: Original | None
    number: int = field(default_factory=_NUMBERS.__next__)
    fingerprints: list[float] | None = None

    def row(self, param: Tensor) -> Row:
        return Row(param, self.position, self.original)


class _Holder(NamedTuple):
    model: WatchedModel | None
    numel: int  # on this rank
    tensors: list[WatchedTensor]  # several, in a flat parameter


class Catalog:
    def __init__(self, by_rank: bool) -> None:
        self._by_rank = by_rank
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._models: dict[int, WatchedModel] = {}  # by the id of the root
        self._model_of: dict[int, WatchedModel] = {}  # These three go by the id of a parameter.
        self._bare: set[int] = set()
        self._holders: dict[int, _Holder] = {}
        self._unnamed = itertools.count()

    def add_module(self, module: nn.Module) -> None:
        self._modules[id(module)] = module
        self._bare = set()

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers[id(optimizer)] = optimizer

    def optimizer(self, key: int) -> Optimizer | None:
        return self._optimizers.get(key)

    def optimizers(self) -> list[tuple[Optimizer, list[Tensor]]]:
        return [(optimizer, parameters_of(optimizer)) for optimizer in list(self._optimizers.values())]

    def has_parameters(self) -> bool:
        return bool(self._holders) or any(params for _, params in self.optimizers())

    def watch_passes(self, params: Sequence[Tensor]) -> None:
        """Hook these parameters' models for their own norms. The forward pass has made all their leaves by now."""
        if self._by_rank:
            self._find_models(params)
            for model in {*self._model_of.values()}:
                if (root := model.root()) is not None:
                    model.own_norm = model.own_norm or GradientNorms(model.parameters)
                    model.own_norm.follow(LocalParameters([root]))

    def tensors_in(self, params: Sequence[Tensor]) -> list[list[WatchedTensor]]:
        """For each parameter. This raises on a layout that distclip refuses."""
        self._find_models(params)
        if unknown := [param for param in params if not self._is_known(param)]:
            for model in dict.fromkeys(self._model_of.get(id(param)) for param in unknown):
                self._describe(model, [param for param in unknown if self._model_of.get(id(param)) is model])
        return [self._holders[id(param)].tensors for param in params]

    def _is_known(self, param: Tensor) -> bool:
        """An FSDP1 gradient that has not been reduced is larger than its shard, and its table says why."""
        holder = self._holders.get(id(param))
        if holder is None or holder.model is not self._model_of.get(id(param)):
            return False
        grad = param.grad
        return grad is None or type(grad) is not Tensor or grad.numel() == holder.numel

    def _describe(self, model: WatchedModel | None, params: list[Tensor]) -> None:
        roots = [root] if model is not None and (root := model.root()) is not None else []
        table, found = ParameterTable([*roots] or [*params]), dict[int, _Holder]()
        for row, name, sharding, copies in shards_of(table):
            numel = 0 if isinstance(row.param, nn.UninitializedParameter) else dtensor.local(row.param).numel()
            original = None if row.original is None else row.original._replace(owners=[])  # Those are modules.
            name = name if roots else str(next(self._unnamed))
            tensor = WatchedTensor(name, tuple(row.shape), sharding.cuts, copies, model, row.position, original)
            found.setdefault(id(row.param), _Holder(model, numel, [])).tensors.append(tensor)
        for key, holder in found.items():
            if (old := self._holders.get(key)) is None or old[:2] != holder[:2]:
                self._holders[key] = holder

    def _find_models(self, params: Iterable[Tensor]) -> None:
        if any(model.root() is None for model in self._models.values()):  # Its parameters' ids may be used again.
            self._models = {key: model for key, model in self._models.items() if model.root() is not None}
            self._model_of = {key: model for key, model in self._model_of.items() if model.root() is not None}
        if not (wanted := {key for key in map(id, params) if key not in self._model_of and key not in self._bare}):
            return
        modules = list(self._modules.values())
        inner = {id(child) for module in modules for child in module.children()}
        tables = []
        for module in modules:
            with contextlib.suppress(Exception):  # Any module of the process is here, half-built ones too.
                if id(module) not in inner and wanted & (table := LocalParameters([module])).ids:
                    tables.append(table)
        # A script may hold a module both in its wrapper and in a container of its own.
        tables.sort(key=lambda table: (table.joins_parameters or bool(table.replica_groups()), len(wanted & table.ids)))
        for table in reversed(tables):
            (root,) = table.modules
            if not wanted.isdisjoint(table.ids):
                model = self._models.setdefault(id(root), WatchedModel(weakref.ref(root)))
                self._model_of = dict.fromkeys(table.ids, model) | self._model_of
                wanted -= table.ids
        self._bare |= wanted
