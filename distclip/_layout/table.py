"""The parameter table says what this rank holds of the model, under which names, and which groups split it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from distclip._kernels import Stretch, float64_device
from distclip._layout import dtensor
from distclip._layout.declared import declare_
from distclip._layout.parameters import LocalParameters
from distclip._layout.rows import Key, Row, RowRun, cut_into_runs
from distclip._layout.selection import select
from distclip._layout.sharding import PLAIN, Sharding, message_device_type
from distclip._layout.sources import Source, Spent, Unordered, unordered, warn_if_spent
from distclip._layout.topology import Topology, checked_topology
from distclip._layout.walk import NO_ID, ids_of, unique
from distclip._util import arguments

_Item = TypeVar("_Item")


class ParameterTable(LocalParameters):
    """Each call builds its own, from the parameters and the topology alone, so it cannot go stale.

    Rows and names are worked out when first asked for, since a plain norm needs neither.

    Args:
        stepped: The optimizers' parameters.
        unitwise: Divide matrices into units, for unit-wise AGC.

    Attributes:
        buckets: The parameters, by how they are split. The rows come bucket by bucket.
        stepped_only: The optimizers' other parameters. They are not clipped, but an overflow in one must reach every
            rank.
        duplicates: The ids of tied parameters that another stage counts.
    """

    def __init__(
        self,
        sources: list[Source],
        topology: Topology | None = None,
        *,
        keep_repeats: bool = False,
        stepped: Sequence[Tensor] = (),
        within: Sequence[nn.Module] = (),
        unitwise: bool = False,
    ) -> None:
        super().__init__(sources, keep_repeats=keep_repeats and topology is None, within=within)
        self.topology = checked_topology(topology)
        self.pipeline = None if topology is None else topology._pipeline
        self.private = () if topology is None else topology._private
        self.is_plain = self.is_plain and topology is None
        self.duplicates: set[int] = set()
        self.stepped = stepped
        self.stepped_only = self._others_among(stepped)
        self._rows: list[Row] | None = None
        self._row_keys: list[Key] | None = None
        self.refuse_partial_model()
        self._sort_into_buckets()
        self._arrange_rows(unitwise)

    def _others_among(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if len(tensors) <= len(self.params) and all(map(operator.is_, tensors, self.params)):
            return []
        ids = self.ids
        return unique([tensor for tensor in tensors if id(tensor) not in ids])

    def _known_shardings(self) -> dict[int, Sharding]:
        """The sharding of each parameter that does not show its own, by the parameter's id."""
        known: dict[int, Sharding] = {}
        if not self.is_plain:
            for shardings in self.ask_adapters(lambda adapter: adapter.shardings(self.params, self.marks)):
                known |= shardings
        known |= {id(param): dtensor.shown_sharding(param) for param in self.stepped_only if dtensor.hidden_spec(param)}
        if self.topology is not None:
            self.duplicates = declare_(self, self.stepped_only, self.topology, known)
        return known

    def _sort_into_buckets(self) -> None:
        known = self._known_shardings()
        self.buckets = {PLAIN: self.params}
        self._samples = self.params  # Each dtype of the parameters occurs among these.
        # No bucket is empty: a rank without parameters must not add a slot that its peers lack.
        if not (self.is_plain and self.params):
            self.buckets, samples = _by_sharding(self.params, known)
            if self.found.param_kinds == {DTensor} and not known:  # Those that share a spec share a dtype.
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
        self._unitwise = unitwise
        self._has_own_order = unitwise or self.joins_parameters  # Otherwise the rows are `params_by_bucket`.
        self._runs = [RowRun.of_tensors(key, len(params)) for key, params in self.buckets.items()]
        self._unit_counts: list[int] = []

    @property
    def rows(self) -> list[Row]:
        if self._rows is None:
            self._rows = []
            self._runs = []
            with dtensor.quick_attributes():
                for sharding, params in self.buckets.items():
                    for run, rows, counts in cut_into_runs(sharding, [*self.rows_of(params)], self._unitwise):
                        self._runs.append(run)
                        self._rows += rows
                        self._unit_counts += counts
        return self._rows

    @property
    def runs(self) -> list[RowRun]:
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
        if self._row_keys is None and self._has_own_order:
            self._row_keys = [row.key for row in self.rows]
        elif self._row_keys is None:
            self._row_keys = ids_of(self.params_by_bucket)
        return self._row_keys

    def for_each_row(self, items: list[_Item]) -> list[_Item]:
        """From an item for each of `params_by_bucket` to one for each row."""
        if not self._has_own_order:
            return items
        positions = {id(param): position for position, param in enumerate(self.params_by_bucket)}
        return [items[positions[id(row.param)]] for row in self.rows]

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
        listed = self.names() if self.joins_parameters else [id(param) for param in self.params]
        positions = {key: position for position, key in enumerate(listed)}
        order = [positions.get(key, len(positions)) for key in self.row_keys]
        return sorted(range(len(order)), key=order.__getitem__)

    def select(self, label: str, entries: Sequence[Source | str]) -> set[Key]:
        """The rows that a rule's list stands for. Errors call it by its `label`."""
        return select(self, label, entries, others=self.stepped_only, may_be_elsewhere=self.lacks_others_tensors)

    # The table as a whole

    @property
    def is_unordered(self) -> bool:
        return isinstance(self.sources, Unordered) and len(self.sources) > 1

    @property
    def lacks_others_tensors(self) -> bool:
        """Whether other stages or expert ranks hold tensors of the model that this rank has no piece of."""
        return self.pipeline is not None or bool(self.private)

    def warn_if_spent(self) -> None:
        # A stage or an expert rank may well have no parameters.
        if not self.lacks_others_tensors or isinstance(self.sources, Spent):
            warn_if_spent("parameters", self.sources)

    def require_order(self, purpose: str) -> None:
        if self.is_unordered:
            raise unordered("parameters", purpose)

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
                return float64_device(device)
            if fallback is None or fallback.type == "meta":
                fallback = device
        if fallback is not None:
            return float64_device(fallback)
        axis = self.pipeline or next(iter(self.private), None)
        return torch.device((axis and message_device_type(axis.name, axis.device_type)) or "cpu")


def _by_sharding(params: list[Tensor], known: dict[int, Sharding]) -> tuple[dict[Sharding, list[Tensor]], list[Tensor]]:
    """The buckets, and one tensor of each kind. Most calls have a handful of kinds, and only those are looked at."""
    if known and not torch.compiler.is_compiling():
        # Hashing a sharding for each tensor would be slow, so the id of the one that is known for it stands in.
        kinds = [id(known.get(id(param))) for param in params]
        if NO_ID in kinds:
            shown = dtensor.kinds_of_placement(params)
            kinds = [by_itself if kind == NO_ID else kind for kind, by_itself in zip(kinds, shown, strict=True)]
    else:
        kinds = dtensor.kinds_of_placement(params)
    buckets: dict[Sharding, list[Tensor]] = {}
    samples = dict(zip(kinds, params, strict=True))
    bucket_of = {}
    for kind, param in samples.items():
        sharding = known[id(param)] if known and id(param) in known else dtensor.shown_sharding(param)
        bucket_of[kind] = buckets.setdefault(sharding, [])
    if len(buckets) == 1:
        return dict.fromkeys(buckets, params), [*samples.values()]
    for kind, param in zip(kinds, params, strict=True):
        bucket_of[kind].append(param)
    return buckets, [*samples.values()]
