"""The catalog knows a watched script's modules, optimizers and parameters, and keeps none of them alive."""

from __future__ import annotations

import contextlib
import itertools
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from distclip._history.recorder import class_name, shards_of
from distclip._layout import dtensor
from distclip._layout.adapters.adapter import Original
from distclip._layout.fingerprints import Fingerprints
from distclip._layout.parallelisms import lies_in_a_stage
from distclip._layout.parameters import LocalParameters
from distclip._layout.rows import Row
from distclip._layout.sharding import Axis, Cut
from distclip._layout.table import ParameterTable
from distclip._microbatches.own_norm import GradientNorms
from distclip._step.optimizers import parameters_of
from distclip._util.members import Members

_NUMBERS = itertools.count()


@dataclass(eq=False)
class WatchedModel:
    """A module that lies in no other."""

    root: weakref.ref[nn.Module]
    name: str
    own_norm: GradientNorms | None = None  # The first pass that finds the model sets it.
    number: int = field(default_factory=_NUMBERS.__next__)

    def parameters(self) -> LocalParameters:
        root = self.root()
        return LocalParameters([] if root is None else [root])


@dataclass(eq=False)
class WatchedTensor:
    """This rank's piece of one of the model's tensors, without the tensor."""

    name: str
    shape: tuple[int, ...]
    cuts: tuple[Cut, ...] = ()
    copies: tuple[Axis, ...] = ()
    model: WatchedModel | None = None
    position: int = 0
    original: Original | None = None
    number: int = field(default_factory=_NUMBERS.__next__)
    fingerprints: Fingerprints | None = None
    steps: int = 0  # So many steps have covered it.
    may_join: bool = False  # Whether its model is under DDP's `Join`.
    is_unwrapped: bool = False  # Whether it is plain, in a model that a wrapper shards or replicates.

    @property
    def is_gone(self) -> bool:
        return self.model is not None and self.model.root() is None

    def row(self, param: Tensor) -> Row:
        return Row(param, self.position, self.original)


class _Holder(NamedTuple):
    model: WatchedModel | None
    numel: int  # This counts only the local elements.
    tensors: list[WatchedTensor]  # A flat parameter has several.


class Catalog:
    def __init__(self) -> None:
        self._modules: Members[nn.Module] = Members()
        self._optimizers: Members[Optimizer] = Members()
        self._models: dict[int, WatchedModel] = {}  # The keys are the ids of the roots.
        self._model_of: dict[int, WatchedModel] = {}  # These three go by the id of a parameter.
        self._bare: set[int] = set()
        self._holders: dict[int, _Holder] = {}
        self._class_names = Counter[str]()
        self._unnamed = itertools.count()
        self._stage_calls: dict[str, bool] = {}  # The keys are the lines of the calls.

    def add_module(self, module: nn.Module) -> None:
        self._modules.add(module)
        self._bare = set()

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)

    def modules(self) -> list[nn.Module]:
        return list(self._modules)

    def optimizers(self) -> list[Optimizer]:
        return list(self._optimizers)

    def has_parameters(self) -> bool:
        return bool(self._holders) or any(map(parameters_of, self.optimizers()))

    def is_of_a_stage(self, local: LocalParameters, where: str) -> bool:
        """Whether a call's parameters lie in one of torch's pipeline stages."""
        if "torch.distributed.pipelining" not in sys.modules:
            return False
        if where not in self._stage_calls:
            self._stage_calls[where] = lies_in_a_stage(local)
        return self._stage_calls[where]

    def watch_passes(self, params: Sequence[Tensor], scale_of_pass: Callable[[], Tensor | None]) -> None:
        """Hook these parameters' models for their own norms. The forward pass has made all their leaves by now."""
        self._find_models(params)
        for model in self._models.values():
            if model.own_norm is None:  # It follows the later passes by itself.
                model.own_norm = GradientNorms(model.parameters, scale_of_pass)
                model.own_norm.follow(model.parameters())

    def stop_watching_passes(self) -> None:
        for model in self._models.values():
            model.own_norm = None

    def rows(self, params: Sequence[Tensor]) -> dict[WatchedTensor, Row]:
        """This raises on a layout that distclip refuses."""
        self._find_models(params)
        with dtensor.quick_attributes():
            unknown = [param for param in params if not self._is_known(param)]
        for model in dict.fromkeys(self._model_of.get(id(param)) for param in unknown):
            self._describe(model, [param for param in unknown if self._model_of.get(id(param)) is model])
        return {tensor: tensor.row(param) for param in params for tensor in self._holders[id(param)].tensors}

    def known_tensors(self, ids: Iterable[int]) -> set[WatchedTensor]:
        """Those in the parameters with these ids, as far as they have had `rows`."""
        return {tensor for key in ids if key in self._holders for tensor in self._holders[key].tensors}

    def _is_known(self, param: Tensor) -> bool:
        """An FSDP1 gradient that has not been reduced is larger than its shard, and its table says why."""
        holder = self._holders.get(id(param))
        if holder is None or holder.model is not self._model_of.get(id(param)):
            return False
        grad = param.grad
        return grad is None or type(grad) is not Tensor or grad.numel() == holder.numel

    def _describe(self, model: WatchedModel | None, params: list[Tensor]) -> None:
        root = None if model is None else model.root()
        roots = [] if root is None else [root]
        table = ParameterTable([*roots] or [*params])
        found: dict[int, _Holder] = {}
        shards = shards_of(table)
        is_wrapped = bool(roots) and any(shard.groups for shard in shards)
        joining = table.replica_groups().keys() - table.replica_groups(in_lockstep=True).keys()
        for row, name, sharding, copies in shards:
            numel = 0 if isinstance(row.param, nn.UninitializedParameter) else dtensor.local(row.param).numel()
            original = None if row.original is None else row.original._replace(owners=[])  # Those are modules.
            name = name if roots else str(next(self._unnamed))
            tensor = WatchedTensor(name, tuple(row.shape), sharding.cuts, copies, model, row.position, original)
            tensor.may_join = id(row.param) in joining
            tensor.is_unwrapped = is_wrapped and not sharding.cuts and not copies
            found.setdefault(id(row.param), _Holder(model, numel, [])).tensors.append(tensor)
        for key, holder in found.items():
            old = self._holders.get(key)
            if old is None or (old.model, old.numel) != (holder.model, holder.numel):
                self._holders[key] = holder

    def _name_for(self, root: nn.Module) -> str:
        name = class_name(root)
        self._class_names[name] += 1
        return name if self._class_names[name] == 1 else f"{name} #{self._class_names[name]}"

    def _forget_dead_models(self) -> None:
        """Their parameters' ids may be used again."""
        dead = {model for model in self._models.values() if model.root() is None}
        if dead:
            self._models = {key: model for key, model in self._models.items() if model not in dead}
            self._model_of = {key: model for key, model in self._model_of.items() if model not in dead}
            self._holders = {key: holder for key, holder in self._holders.items() if holder.model not in dead}
            for model in dead:
                model.own_norm = None

    def _find_models(self, params: Iterable[Tensor]) -> None:
        self._forget_dead_models()
        wanted = {key for key in map(id, params) if key not in self._model_of and key not in self._bare}
        if not wanted:
            return
        modules = self.modules()
        inner = {id(child) for module in modules for child in module.children()}
        tables = []
        for root in [module for module in modules if id(module) not in inner]:
            with contextlib.suppress(Exception):  # Any module of the process is here, half-built ones too.
                table = LocalParameters([root])
                if wanted & table.ids:
                    tables.append(table)
        # A script may hold a module both in its wrapper and in a container of its own.
        tables.sort(key=lambda table: (table.joins_parameters or bool(table.replica_groups()), len(wanted & table.ids)))
        for table in reversed(tables):
            (root,) = table.modules
            if not wanted.isdisjoint(table.ids):
                if id(root) not in self._models:
                    self._models[id(root)] = WatchedModel(weakref.ref(root), self._name_for(root))
                model = self._models[id(root)]
                self._model_of = dict.fromkeys(table.ids, model) | self._model_of
                wanted -= table.ids
        self._bare |= wanted
