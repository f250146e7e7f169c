"""Which gradients may be stepped before the pass has ended, and the hooks that announce them.

A bucket's all-reduce shares its groups with the model's own collectives. So all ranks must close the same bucket at the
same place in the pass, and only a gradient that is sure to arrive there on all of them may close one:

- Where nothing is spread over ranks, any may.
- FSDP2 reduces its gradients together with its peers, so those arrive alike on the ranks of its mesh.
- Beyond that mesh, as under tensor parallelism, the ranks compare their graphs before the pass.

All other gradients wait for the last bucket, which comes after the pass and holds the same parameters on every rank.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from distclip._engine.messages import plan_of_total, shares_of
from distclip._engine.schedule import Reach
from distclip._layout import dtensor
from distclip._layout.table import ParameterTable
from distclip._reduce.exchange import largest_on_host
from distclip._torch import hooks

_DIGESTS = 2**52  # A message has float64, which holds so many whole numbers.


class Arrivals:
    """Making one sends a message if the ranks must compare their graphs.

    Attributes:
        numels: For each of the table's `params_by_bucket`, the whole tensor's elements, or zero if it is frozen.
        sizes: By id, the whole bytes of each parameter that may be stepped during the pass. It is empty if all of
            them fit in one bucket, which needs no hooks.
        reduced: By id, the parameters whose gradients a wrapper reduces, with the ranks that take part.
    """

    def __init__(self, table: ParameterTable, loss: Tensor, cap: float) -> None:
        self._table = table
        self._accumulators: dict[int, Any] = {}  # the graph's node for each parameter's id, where that is to be hooked
        self.reduced = table.reduced_in_the_pass()
        params = table.params_by_bucket
        lazy = nn.UninitializedParameter
        with dtensor.quick_attributes():
            self.numels = tuple(
                [each.numel() if each.requires_grad and type(each) is not lazy else 0 for each in params]
            )
        early = self._early_ids(loss)
        self.sizes: dict[int, int] = {}
        if sum(self.numels) * max([dtype.itemsize for dtype in table.dtypes()]) > cap:
            with dtensor.quick_attributes():
                self.sizes = {
                    key: numel * param.itemsize
                    for key, param, numel in zip(map(id, params), params, self.numels, strict=True)
                    if numel and key in early
                }

    def hook(self, arrive: Callable[[Tensor], None], undoing: ExitStack) -> None:
        """Call `arrive` with each parameter of `sizes`, whenever its gradient has been put in `.grad`."""
        params = [param for param in self._table.params if id(param) in self.sizes]
        if not self._accumulators:
            undoing.callback(hooks.after_accumulation(params, arrive))
            return
        # A tensor's hook stays silent where a custom function returns None for it, as it may on one rank alone.
        for param in params:
            hook = functools.partial(_after_the_node, arrive, param)
            undoing.callback(self._accumulators[id(param)].register_hook(hook).remove)

    def _early_ids(self, loss: Tensor) -> set[int]:
        table = self._table
        axes = [axis for each in table.buckets for axis in (*[cut.axis for cut in each.cuts], *each.copies)]
        if not axes:
            return table.ids
        peers = frozenset[int]().union(*[axis.members for axis in axes])
        if self.reduced and all(peers <= ranks for ranks in set(self.reduced.values())):
            return set(self.reduced)
        return self._compare_graphs(loss)

    def _compare_graphs(self, loss: Tensor) -> set[int]:
        """The parameters that the graph shows, if all ranks have the same. Reentrant checkpointing hides its own."""
        table = self._table
        positions = {id(param): position for position, param in enumerate(table.params_by_bucket)}
        leaves = table.leaves(set(self.reduced) or None)
        holders = {id(leaf.tensor): id(leaf.holders[0]) for leaf in leaves}
        accumulators = {}
        events: list[int | str] = []
        for node in hooks.in_running_order(hooks.nodes_behind([loss])):
            if not self.reduced:  # FSDP2's ranks have different data, and may well compute differently.
                events.append(node.name())
            for earlier, _ in node.next_functions:
                if (key := holders.get(id(hooks.leaf_of(earlier)))) is not None:
                    accumulators[key] = earlier
                    events.append(positions[key])
        digest = int.from_bytes(hashlib.sha256(repr(events).encode()).digest(), "big") % _DIGESTS

        # Slices that are cut by hand may differ in size, so the largest stands for each.
        slices = [
            math.prod([cut.axis.size for cut in sharding.cuts if cut.is_by_hand])
            for sharding, params in table.buckets.items()
            for _ in params
        ]
        numels = [numel * count for numel, count in zip(self.numels, slices, strict=True)]
        shares = shares_of(table, Reach.REPLICAS)
        ours = [digest, _DIGESTS - digest, *numels]
        highest, mirrored_lowest, *numels = largest_on_host(plan_of_total(table, shares), len(shares), ours)
        self.numels = tuple(numels)
        if highest != _DIGESTS - mirrored_lowest:
            return set()
        if not self.reduced:
            self._accumulators = accumulators
        return set(accumulators)


def _after_the_node(arrive: Callable[[Tensor], None], param: Tensor, inputs: object, outputs: object) -> None:
    arrive(param)
