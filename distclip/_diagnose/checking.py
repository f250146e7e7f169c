"""With DISTCLIP_CHECK=1, a call's ranks compare their arguments, parameters and replicas before it does anything."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from distclip._diagnose.accounts import Account, Lists, compare, lists_of
from distclip._engine.execution import Execution
from distclip._kernels import back_end
from distclip._layout.rows import Key
from distclip._layout.sharding import Axis
from distclip._layout.table import ParameterTable
from distclip._reduce import exchange
from distclip._reduce.plan import Slot, visiting_order
from distclip._rules.rule import Rule, described
from distclip._rules.state import RuleState

_SHOWN = 5


def check(table: ParameterTable, operation: str, *, excluded: Collection[Key] = (), **settings: Any) -> None:
    """Raise on every rank if the ranks' calls of a function differ."""
    call = f"{operation}({', '.join(f'{name}={value}' for name, value in settings.items())})"
    _agree(table, call, {}, lists_of(table, excluded, {}))


def check_clipper(execution: Execution, rule: Rule, state: RuleState, settings: str) -> None:
    table = execution.table
    scopes = execution.meter.scopes
    group_numbers = [scopes.group_of_rows(partition) for partition in execution.schedule.needs.partitions]
    groups = dict(zip(table.row_keys, zip(*group_numbers, strict=True), strict=False))
    call = f"Clipper(rule={described(rule)}, {settings})"
    _agree(table, call, _numbers(state.shared), lists_of(table, scopes.excluded(), groups))


def check_answer(execution: Execution, learned: Mapping[str, Tensor]) -> None:
    """Compare the results of a user's rule that are not vectors, before the last write."""
    if not execution.schedule.needs.for_users_rule:
        return
    answer = {"skip": execution.skipped} | {f"state {key!r}": value for key, value in learned.items()}
    for index, outcome in enumerate(execution.outcomes):
        scale = outcome.effect.scale
        threshold = outcome.effect.threshold
        scope = outcome.rule.scope
        where = f" number {index + 1}" if index or scope is not None else ""
        if scope is not None:
            where += f" for {scope.name}"
        if scale is None or not scale.ndim:
            answer[f"scale{where}"] = torch.ones(()) if scale is None else scale
        if threshold is not None:
            answer[f"threshold{where}"] = threshold
    numbers = _numbers(answer) if execution.finite else {}
    _agree(execution.table, "decide", numbers, {}, "Unscaling or an earlier rule may have changed the gradients.")


def _numbers(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """A window of norms is compared by its sum."""
    return {name: tensor.double().sum().item() for name, tensor in tensors.items()}


def _agree(
    table: ParameterTable, call: str, numbers: dict[str, float], lists: Lists, state: str = "No gradient was changed."
) -> None:
    axes = _known_groups(table)
    device = table.result_device()
    kernels = back_end(device) if table.params else ""
    ours = Account(exchange.this_rank(), call, kernels, numbers, [axis.size for axis in table.private], lists)
    faults: set[str] = set()
    for axis in axes:
        account = ours
        if table.pipeline and axis.overlaps(table.pipeline):
            # Stages hold different parameters, so only the call is compared along a pipeline.
            account = ours._replace(kernels="", private_sizes=[], lists={})
        faults.update(finding.text() for finding in compare(exchange.gather_objects(account, axis, device)))
    # The faults go outwards and back in, so that they also reach the groups that only other stages have.
    for axis in [*axes, *reversed(axes[:-1])]:
        faults = set().union(*exchange.gather_objects(faults, axis, device))
    if faults:
        shown = "".join(f"\n- {fault}" for fault in sorted(faults)[:_SHOWN])
        more = f"\n- and {len(faults) - _SHOWN} more" if len(faults) > _SHOWN else ""
        raise RuntimeError(f"DISTCLIP_CHECK found that ranks disagree. {state}{shown}{more}")


def _known_groups(table: ParameterTable) -> list[Axis]:
    slots = [
        Slot((*(cut.axis for cut in sharding.cuts), *sharding.copies), sharding.private, sharding.home)
        for sharding in table.buckets
    ]
    slots += [Slot((axis,)) for axis in dict.fromkeys(table.replica_groups(in_lockstep=True).values())]
    inner = visiting_order(slots, table.private, exchange.this_rank())
    return [*inner, *table.private, *filter(None, [table.pipeline])]
