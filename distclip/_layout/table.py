"""The parameter table: what this rank holds of the model, under which names, and which groups split it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from distclip._kernels import Stretch, wide
from distclip._layout import arguments, ddp, dtensor, fsdp1, fsdp2
from distclip._layout.arguments import Source
from distclip._layout.declared import declare_, shown_sharding
from distclip._layout.groups import PLAIN, Sharding, message_device_type
from distclip._layout.rows import Key, Row, Run, cut_into_runs
from distclip._layout.topology import Topology, checked_topology
from distclip._layout.walk import lists_its_own_parameters, own_parameters, unique, unwrapped_modules, walk

_Item = TypeVar("_Item")


class Leaf(NamedTuple):
    """A tensor that autograd makes a gradient for, before any wrapper reduces it."""

    tensor: Tensor
    holders: list[Tensor]  # the parameters that get that gradient in the end
    stretches: tuple[tuple[int, int], ...] | None = None  # the parts of it that count. None: all of it

    def has_gradient(self) -> bool:
        return any(holder.grad is not None for holder in self.holders)


class ParameterTable:
    """Each call builds its own, from the parameters and the topology alone, so it cannot go stale.

    Rows and names are worked out when first asked for, since a plain norm needs neither.

    Args:
        keep_repeats: Count a plain tensor as often as it is listed, as torch does.
        stepped: The optimizers' parameters.
        within: The whole models, where the sources are a part of them. They name the parameters, and a topology or a
            rule may speak of all of theirs.
        unitwise: Divide matrices into units, for unit-wise AGC.
        local: Find the parameters, but not how they are split. Such a table has no buckets and no rows.

    Attributes:
        params: The tensors whose `.grad` is clipped, in the order given.
        buckets: The same, by how they are split. The rows come bucket by bucket.
        stepped_only: The optimizers' other parameters. They are not clipped, but an overflow in one must reach every
            rank.
        duplicates: The ids of tied parameters that another stage counts.
        is_plain: Whether nothing is sharded or declared, so that torch's own functions are right.
        warnings: What was noticed on the way, for after the call's last collective.
    """

    params: list[Tensor]
    marks: set[str]
    _kinds: set[type]

    def __init__(
        self,
        sources: list[Source],
        topology: Topology | None = None,
        *,
        keep_repeats: bool = False,
        stepped: Sequence[Tensor] = (),
        within: Sequence[nn.Module] = (),
        unitwise: bool = False,
        local: bool = False,
    ) -> None:
        self.sources, self.topology, self.within = sources, checked_topology(topology), within
        self.pipeline = None if topology is None else topology._pipeline
        self.private = () if topology is None else topology._private
        self.warnings: list[str] = []
        self.duplicates: set[int] = set()
        # Cached by hand, since `torch.compile` cannot trace the lock of a `cached_property`.
        self._ids: set[int] | None = None
        self._rows: list[Row] | None = None
        self._whole: ParameterTable | None = None
        self._aliases: tuple[list[Key], tuple[str, ...]] | None = None

        self._find_parameters()
        has_dtensors = ddp.MARK in self.marks or any(issubclass(kind, DTensor) for kind in self._kinds)
        self.is_plain = topology is None and not has_dtensors and not self.flats.exist and fsdp1.MARK not in self.marks
        if self.modules or not (self.is_plain and keep_repeats):
            self.params = unique(self.params)
        self.stepped = stepped
        self.stepped_only = unique([param for param in stepped if id(param) not in self.ids]) if stepped else []
        if not local:
            self._sort_into_buckets()
            self._arrange_rows(unitwise)

    def _find_parameters(self) -> None:
        """Each adapter replaces what its wrapper shows by the parameters that get the reduced gradients."""
        params, kinds = cast(list[Tensor], self.sources), set(map(type, self.sources))
        self.modules: list[nn.Module] = []  # those among the sources
        self.submodules: list[nn.Module] = []
        self.unlisted: list[Tensor] = []  # what a module's own `parameters()` leaves out
        if any(issubclass(kind, nn.Module) for kind in kinds):
            self.modules = [source for source in self.sources if isinstance(source, nn.Module)]
            params, self.submodules, self.unlisted = walk(self.sources)
        self.flats = fsdp1.FlatParameters(self.submodules)
        if self.flats.exist:
            params = self.flats.replace_views(params, self.unlisted)
        kinds = set(map(type, params)) if self.modules else kinds
        self._lacks_a_wrapper = not self.flats.cover(self.modules, self.submodules, kinds == {DTensor})
        found = ddp.behind_views(params) if DTensor in kinds else params
        kinds = kinds if found is params else set(map(type, found))
        self.fsdp2 = fsdp2.look_up(found, kinds == {DTensor})
        self.params = self.fsdp2.replace_unsharded(found)
        self._kinds = kinds if self.params is found else set(map(type, self.params))
        self.marks = _attributes_of(self.params)

    def require_wrappers(self) -> None:
        if self._lacks_a_wrapper:
            raise fsdp1.missing_wrapper()

    def _sort_into_buckets(self) -> None:
        known = self.flats.shardings()  # by id, where a parameter does not show its own
        if fsdp1.MARK in self.marks and not known.keys() >= self.ids:
            self._lacks_a_wrapper |= any(fsdp1.is_shard(param) for param in self.params if id(param) not in known)
        self.require_wrappers()
        if ddp.MARK in self.marks or (self.stepped_only and ddp.MARK in _attributes_of(self.stepped_only)):
            known |= {id(p): shown_sharding(p) for p in self.params + self.stepped_only if ddp.spec_of(p)}
        if self.topology is not None:
            declare_(self, self.topology, known)
        # No bucket is empty: a rank without parameters must not add a slot that its peers lack.
        self.buckets, self._samples = {PLAIN: self.params}, self.params
        if not (self.is_plain and self.params):
            self.buckets, samples = _by_sharding(self.params, known)
            if self._kinds == {DTensor} and not known:  # Those that share a spec share a dtype.
                self._samples = samples
        self.stepped_only_shardings = [*_by_sharding(self.stepped_only, known)[0]] if self.stepped_only else []
        if len(self.buckets) > 1 and self.is_unordered:
            self.buckets = {key: self.buckets[key] for key in sorted(self.buckets, key=Sharding.sort_key)}
            if len({repr(key.sort_key()) for key in self.buckets}) < len(self.buckets):
                self.require_order("its tensors are spread over ranks in several ways")
        if self.pipeline is not None:
            for sharding in self.buckets:
                sharding.refuse_second_split(self.pipeline, "the pipeline group")

    # The rows

    def _arrange_rows(self, unitwise: bool) -> None:
        self.params_by_bucket: list[Tensor] = []
        for params in self.buckets.values():
            self.params_by_bucket += params
        self._unitwise, self._has_own_order = unitwise, unitwise or self.flats.exist
        self._runs = [Run(key, 0, len(params), len(params), len(params)) for key, params in self.buckets.items()]
        self._unit_counts: list[int] = []

    @property
    def rows(self) -> list[Row]:
        if self._rows is None:
            self._rows, self._runs = [], []
            with dtensor.quick_attributes():
                for sharding, params in self.buckets.items():
                    for run, rows, counts in cut_into_runs(sharding, [*self.rows_of(params)], self._unitwise):
                        self._runs.append(run)
                        self._rows += rows
                        self._unit_counts += counts
        return self._rows

    @property
    def runs(self) -> list[Run]:
        return self._runs if self.row_count else []

    @property
    def unit_counts(self) -> list[int]:
        """How many units each row has on this rank."""
        return self._unit_counts if self.rows else []

    @property
    def row_count(self) -> int:
        return len(self.rows if self._has_own_order else self.params_by_bucket)

    @property
    def row_keys(self) -> list[Key]:
        return (
            [row.key for row in self.rows]
            if self._has_own_order
            else [(id(param), 0) for param in self.params_by_bucket]
        )

    def rows_of(self, params: list[Tensor]) -> Iterator[Row]:
        originals = self.flats.originals if self.flats.exist else {}
        for param in params:
            # NO_SHARD leaves the originals in shape.
            if not originals or id(param) not in originals or param.ndim != 1:
                yield Row(param)
            else:
                for position, original in enumerate(originals[id(param)]):
                    yield Row(param, position, original)

    def for_each_row(self, items: list[_Item]) -> list[_Item]:
        """From an item for each of `params_by_bucket` to one for each row."""
        if not self._has_own_order:
            return items
        places = {id(param): place for place, param in enumerate(self.params_by_bucket)}
        return [items[places[id(row.param)]] for row in self.rows]

    def forms(self, unitwise: bool) -> list[int | Stretch] | None:
        """For the kernels, how each row lies in its parameter: as one unit, or as all of its units."""
        if not self._has_own_order:
            return None
        counts = self.unit_counts if unitwise else [1] * self.row_count
        return [
            count if part is None else Stretch(part.offset, part.length, part.start, max(part.row_stride, 1), count)
            for (_, _, part), count in zip(self.rows, counts, strict=True)
        ]

    def model_order(self) -> Sequence[int]:
        """The rows' numbers in the order of `named_grad_norms`, or of the list that was given."""
        if not self._has_own_order and len(self.buckets) < 2:
            return range(self.row_count)
        listed = self.names() if self.flats.exist else [(id(param), 0) for param in self.params]
        places = {key: place for place, key in enumerate(listed)}
        order = [places.get(key, len(places)) for key in self.row_keys]
        return sorted(range(len(order)), key=order.__getitem__)

    # The names

    def names(self) -> dict[Key, str]:
        """The unwrapped model's names, in its order. Bare tensors have none, unless they lie within known models."""
        return {key: name for key, (_, name) in self.indexed_names().items()}

    def indexed_names(self) -> dict[Key, tuple[int, str]]:
        """Each name, behind the index of the first module that has the tensor."""
        found: dict[Key, tuple[int, str]] = {}
        for index, root in enumerate(self.modules):
            for key, name in self._names_in(root):
                if key[0] in self.ids:
                    found.setdefault(key, (index, name))
        if self.within and len(found) < len(self.params):
            found |= {key: name for key, name in self.whole.indexed_names().items() if key[0] in self.ids}
        return found

    def aliases(self) -> tuple[list[Key], tuple[str, ...]]:
        """Every name in the modules and in the models around them, beside its row. A tied weight has several."""
        if self._aliases is None:
            pairs = [pair for root in self.modules for pair in self._names_in(root, repeats=True)]
            pairs += zip(*self.whole.aliases(), strict=True) if self.within else []
            self._aliases = [key for key, _ in pairs], tuple([name for _, name in pairs])
        return self._aliases

    def _names_in(self, root: nn.Module, repeats: bool = False) -> Iterator[tuple[Key, str]]:
        sharded_id = self.fsdp2.sharded_id
        for prefix, module in unwrapped_modules(root, repeats):
            keys = {name: (sharded_id(param), 0) for name, param in own_parameters(module) if not fsdp1.is_shard(param)}
            for name, key in (keys | self.flats.taken_from(module)).items():
                yield key, prefix + name
        if lists_its_own_parameters(root):
            listed = [*root.named_parameters()]
            if not repeats:  # A number stands in for a name, but no pattern should match it.
                listed += [(f"#{place}", param) for place, param in enumerate(root.parameters())]
            yield from (((sharded_id(param), 0), name) for name, param in listed if not fsdp1.is_shard(param))

    # The table as a whole

    @property
    def whole(self) -> ParameterTable:
        """The table of the models that the sources lie within."""
        if self._whole is None:
            self._whole = ParameterTable([*self.within], local=True)
        return self._whole

    @property
    def ids(self) -> set[int]:
        if self._ids is None:
            self._ids = {id(p) for p in self.params} if torch.compiler.is_compiling() else set(map(id, self.params))
        return self._ids

    @property
    def is_unordered(self) -> bool:
        return isinstance(self.sources, arguments.Unordered) and len(self.sources) > 1

    @property
    def lacks_others_tensors(self) -> bool:
        """Whether other stages or expert ranks hold tensors of the model that this rank has no piece of."""
        return self.pipeline is not None or bool(self.private)

    def require_order(self, purpose: str) -> None:
        if self.is_unordered:
            raise arguments.unordered("parameters", purpose)

    def order(self, norm_type: float | str) -> float:
        """Check the order of a norm. Only plain tensors can have one of zero or below."""
        return arguments.number("norm_type", norm_type) if self.is_plain else arguments.positive_order(norm_type)

    def dtypes(self) -> set[torch.dtype]:
        return dtensor.dtypes(self._samples)

    def result_dtype(self) -> torch.dtype:
        dtypes = self.dtypes()
        return torch.float64 if torch.float64 in dtypes or torch.complex128 in dtypes else torch.float32

    def result_device(self) -> torch.device:
        """Where the parameters are that train; on a rank without any parameter, where its messages are."""
        fallback = None
        for param in self.params:
            device = dtensor.local(param).device
            if device.type != "meta" and param.requires_grad:
                return wide(device)
            if fallback is None or fallback.type == "meta":
                fallback = device
        if fallback is not None:
            return wide(fallback)
        axis = self.pipeline or next(iter(self.private), None)
        return torch.device((axis and message_device_type(axis.name, axis.device_type)) or "cpu")

    def leaves(self, wanted: set[int] | None = None) -> Iterator[Leaf]:
        """The leaves of the parameters that train, or of those with the `wanted` ids, as far as they exist yet."""
        params = {id(p): p for p in self.params if p.requires_grad and (wanted is None or id(p) in wanted)}
        for flat, holders in self.flats.leaves():
            # A frozen original gets a gradient too, as a part of the flat parameter's.
            chosen = [params.pop(id(holder), None) is not None for holder in holders]
            if any(chosen) and flat.requires_grad:
                yield Leaf(flat, holders, None if all(chosen) else fsdp1.stretches(flat, chosen))
        for sharded, unsharded in self.fsdp2.leaves():
            if params.pop(id(sharded), None) is not None and unsharded is not None and unsharded.requires_grad:
                yield Leaf(unsharded, [sharded])
        yield from (Leaf(p, [p]) for p in params.values() if not isinstance(p, nn.UninitializedParameter))


def _attributes_of(params: list[Tensor]) -> set[str]:
    """The names of the attributes that wrappers and frameworks have left on any of the parameters."""
    if torch.compiler.is_compiling():
        return {mark for mark in (fsdp1.MARK, ddp.MARK) if any(hasattr(param, mark) for param in params)}
    return set[str]().union(*map(vars, params))


def _by_sharding(params: list[Tensor], known: dict[int, Sharding]) -> tuple[dict[Sharding, list[Tensor]], list[Tensor]]:
    """The buckets, and one tensor of each kind. Most calls have a handful of kinds, and only those are looked at."""
    if known and not torch.compiler.is_compiling():
        others = iter(dtensor.kinds_of_placement([param for param in params if id(param) not in known]))
        kinds = [id(known[id(param)]) if id(param) in known else next(others) for param in params]
    else:
        kinds = dtensor.kinds_of_placement(params)
    buckets: dict[Sharding, list[Tensor]] = {}
    samples = dict(zip(kinds, params, strict=True))
    bucket_of = {
        kind: buckets.setdefault(known[id(param)] if known and id(param) in known else shown_sharding(param), [])
        for kind, param in samples.items()
    }
    if len(buckets) == 1:
        return dict.fromkeys(buckets, params), [*samples.values()]
    for kind, param in zip(kinds, params, strict=True):
        bucket_of[kind].append(param)
    return buckets, [*samples.values()]
