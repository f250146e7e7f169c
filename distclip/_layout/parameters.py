"""This file finds a call's parameters on this rank, behind all wrappers, with their names and their leaves."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from distclip._layout import adapters
from distclip._layout.adapters.adapter import Adapter, Leaf, Original, unknown_torch
from distclip._layout.names import full_names
from distclip._layout.rows import Key, Row, holder_of, key_of
from distclip._layout.sharding import Axis
from distclip._layout.sources import Source
from distclip._layout.walk import NO_ID, ids_of, lists_its_own_parameters, own_parameters, unique, walk
from distclip._torch import modules
from distclip._util.wording import distinct_names

_Answer = TypeVar("_Answer")


class NamedKeys(NamedTuple):
    keys: list[Key]
    names: tuple[str, ...]


class LocalParameters:
    """The parameters of one call. `ParameterTable` adds how they are split over ranks.

    Args:
        keep_repeats: Count a plain tensor as often as it is listed, as torch does.
        within: The whole models, where the sources are a part of them. They name the parameters, and a topology or a
            rule may speak of all of theirs.

    Attributes:
        params: The tensors whose `.grad` is clipped, in the order given.
        modules: The modules among the sources.
        marks: The names of the attributes that wrappers and frameworks have left on any of the parameters.
        is_plain: Whether nothing is sharded, so that torch's own functions are right.
        joins_parameters: Whether a wrapper has joined several of the model's tensors into one parameter.
    """

    def __init__(self, sources: list[Source], *, keep_repeats: bool = False, within: Sequence[nn.Module] = ()) -> None:
        self.sources = sources
        self.within = within
        self.found = found = walk(sources, within)
        self.adapters = adapters.adapt_(found)
        self.modules = found.roots
        self.marks = attributes_of(found.params)
        self.joins_parameters = any(adapter.joins_parameters for adapter in self.adapters)
        self.is_plain = not (
            any(adapter.hides_shards for adapter in self.adapters)
            or any(issubclass(kind, DTensor) for kind in found.param_kinds)
            or (self.marks and any(adapter.mark in self.marks for adapter in self.adapters))
        )
        counts_repeats = keep_repeats and self.is_plain and not self.modules
        self._ids = None if torch.compiler.is_compiling() else set(map(id, found.params))
        has_no_repeats = self._ids is not None and len(self._ids) == len(found.params)
        self.params = found.params if counts_repeats or has_no_repeats else unique(found.params)
        # These are cached by hand, since `torch.compile` cannot trace the lock of a `cached_property`.
        self._originals: dict[int, list[Original]] | None = None
        self._taken: dict[int, dict[str, Key]] | None = None
        self._whole: LocalParameters | None = None
        self._named_keys: dict[bool, list[NamedKeys]] = {}

    def ask_adapters(self, question: Callable[[Adapter], _Answer]) -> list[_Answer]:
        try:
            return [question(adapter) for adapter in self.adapters]
        except AttributeError as error:
            raise unknown_torch(error) from error

    @property
    def ids(self) -> set[int]:
        if self._ids is None:
            self._ids = set(ids_of(self.params))
        return self._ids

    @property
    def whole(self) -> LocalParameters:
        """The parameters of the whole models that the sources lie within."""
        if self._whole is None:
            self._whole = LocalParameters([*self.within])
        return self._whole

    @property
    def originals(self) -> dict[int, list[Original]]:
        """The unwrapped model's parameters inside each joined parameter, by its id."""
        if self._originals is None:
            self._originals = _merged(self.ask_adapters(lambda each: each.originals())) if self.joins_parameters else {}
        return self._originals

    def replica_groups(self, in_lockstep: bool = False) -> dict[int, Axis]:
        """By id, the group in which a wrapper replicates each parameter that does not show it."""
        return _merged(self.ask_adapters(lambda each: each.replica_groups(in_lockstep)))

    def unreduced(self, clips: bool) -> str | None:
        """The cause and the cure, if a wrapper has yet to reduce some of the gradients."""
        return next(filter(None, self.ask_adapters(lambda each: each.unreduced(self.params, clips))), None)

    def reduced_in_the_pass(self) -> dict[int, frozenset[int]]:
        """By id, those whose gradients a wrapper hands over during the pass, with the ranks that reduce together."""
        return _merged(self.ask_adapters(lambda each: each.reduced_in_the_pass()))

    def unfit_for_steps_in_the_pass(self) -> str | None:
        """The cause and the cure, if a wrapper will not hand over each final gradient during the coming pass."""
        return next(filter(None, self.ask_adapters(lambda each: each.unfit_for_steps_in_the_pass(self.marks))), None)

    def refuse_partial_model(self) -> None:
        if self.modules:
            self.ask_adapters(lambda each: each.refuse_partial_model())

    def rows_of(self, params: list[Tensor]) -> Iterator[Row]:
        originals = self.originals
        for param in params:
            # NO_SHARD leaves the originals in shape.
            if not originals or id(param) not in originals or param.ndim != 1:
                yield Row(param)
            else:
                for position, original in enumerate(originals[id(param)]):
                    yield Row(param, position, original)

    def leaves(self, wanted: set[int] | None = None) -> list[Leaf]:
        """The leaves of the parameters that train, or of those with the `wanted` ids, as far as they exist yet."""
        # The ids are tested first, since `requires_grad` is slow to read on a DTensor.
        params = {id(p): p for p in self.params if (wanted is None or id(p) in wanted) and p.requires_grad}
        leaves = [*chain.from_iterable(self.ask_adapters(lambda each: [*each.leaves_(params)]))]
        return leaves + [Leaf(p, [p]) for p in params.values() if not isinstance(p, nn.UninitializedParameter)]

    # Names

    def own_keys(self, module: nn.Module) -> dict[str, Key]:
        """The rows of a module's own parameters, by their names in it."""
        keys: dict[str, Key] = {}
        for name, param in own_parameters(module).items():
            if id(param) not in self.originals:
                keys[name] = self._behind_stand_ins(param)
        return keys | self._taken_from(module)

    def _behind_stand_ins(self, param: Tensor) -> int:
        for adapter in self.adapters:
            param = adapter.stand_ins.get(id(param), param)
        return id(param)

    def _taken_from(self, module: nn.Module) -> dict[str, Key]:
        if self._taken is None:
            self._taken = {}
            for holder, inside in self.originals.items():
                for position, original in enumerate(inside):
                    for owner, name in original.owners:
                        self._taken.setdefault(id(owner), {})[name] = key_of(holder, position)
        return self._taken.get(id(module), {})

    def named_keys(self, repeats: bool = False) -> list[NamedKeys]:
        """The names in each module, and then in each model around them. A shared module may come with `repeats`."""
        if repeats not in self._named_keys:
            self._named_keys[repeats] = [self._named_keys_in(root, repeats) for root in self.modules]
            if self.within and (len(self.modules) < len(self.sources) or repeats):
                self._named_keys[repeats] += self.whole.named_keys(repeats)
        return self._named_keys[repeats]

    def _named_keys_in(self, root: nn.Module, repeats: bool) -> NamedKeys:
        inside = self.found.modules if len(self.modules) == 1 and self.found.modules else modules.below([root])
        own: Sequence[Mapping[str, Any]]
        all_keys: Sequence[Key]
        if self.joins_parameters or adapters.may_hide_parameters() or any(each.stand_ins for each in self.adapters):
            own = [self.own_keys(module) for module in inside]
            all_keys = [key for each in own for key in each.values()]
        else:
            own = modules.parameter_dicts(inside)
            all_keys = ids_of([param for each in own for param in each.values()])
        indices, names = full_names(inside, own, repeats)
        keys = [all_keys[index] for index in indices]
        if NO_ID in keys:
            names = tuple([name for name, key in zip(names, keys, strict=True) if key != NO_ID])
            keys = [key for key in keys if key != NO_ID]
        if lists_its_own_parameters(root):
            listed = [*root.named_parameters()]
            if not repeats:  # A number stands in for a name, but no pattern should match it.
                listed += [(f"#{index}", param) for index, param in enumerate(root.parameters())]
            listed = [(name, param) for name, param in listed if id(param) not in self.originals]
            keys += [self._behind_stand_ins(param) for _, param in listed]
            names += tuple([name for name, _ in listed])
        return NamedKeys(keys, names)

    def names(self) -> dict[Key, str]:
        """The unwrapped model's names, in its order. Bare tensors have none, unless they lie within known models."""
        named = self.named_keys()
        if len(named) == 1:
            names = dict(zip(*named[0], strict=True))
            if len(names) == len(named[0].keys) and names.keys() <= self.ids:
                return names
        return {key: name for key, (_, name) in self._homes().items()}

    def distinct_names(self) -> dict[Key, str]:
        """As `names`, but a name that several modules have gets its module's index in front."""
        homes = self._homes()
        qualified = [f"{index}.{name}" for index, name in homes.values()]
        names = distinct_names([name for _, name in homes.values()], qualified.__getitem__)
        return dict(zip(homes, names, strict=True))

    def labels(self) -> dict[Key, str]:
        """A distinct name for every row, for people to read. A bare tensor gets its position in the list."""
        names = self.distinct_names()
        for position, row in enumerate(self.rows_of(self.params)):
            names.setdefault(row.key, str(position))
        if len(set(names.values())) < len(names):  # A position has met a name that is a number.
            names |= {key: f"{index}.{name}" for key, (index, name) in self._homes().items()}
        return names

    def _homes(self) -> dict[Key, tuple[int, str]]:
        """Each row's first name, behind the index of the module that has it."""
        homes: dict[Key, tuple[int, str]] = {}
        for index, (keys, names) in enumerate(self.named_keys()):
            # The models around the sources come last, and are numbered from zero again.
            number = index if index < len(self.modules) else index - len(self.modules)
            for key, name in zip(keys, names, strict=True):
                if holder_of(key) in self.ids:
                    homes.setdefault(key, (number, name))
        return homes


def attributes_of(params: list[Tensor]) -> set[str]:
    if torch.compiler.is_compiling():
        marks = [kind.mark for kind in adapters.ADAPTERS if kind.mark]
        return {mark for mark in marks if any(hasattr(param, mark) for param in params)}
    return set[str]().union(*[param.__dict__ for param in params])


def _merged(dicts: list[dict[int, _Answer]]) -> dict[int, _Answer]:
    return functools.reduce(operator.or_, dicts)
