"""DISTCLIP_CHECK=1: before a call does anything, its ranks compare their arguments, parameters and replicas."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from distclip._check.comparing import compare
from distclip._check.statements import Lists, Statement, lists_of
from distclip._engine.draft import Draft
from distclip._engine.survey import Survey, result_device
from distclip._kernels import back_end
from distclip._layout.collect import Key
from distclip._layout.groups import Axis, group_axis
from distclip._layout.layout import Layout
from distclip._reduce import exchange
from distclip._reduce.plan import Slot, visiting_order
from distclip._rules.consult import Verdict
from distclip._rules.rule import Rule, described
from distclip._rules.state import RuleState
from distclip._torch import modules

_OFF = ("0", "", "false", "no", "off")
_SHOWN = 5


def check(layout: Layout, operation: str, *, excluded: Collection[Key] = (), **settings: Any) -> None:
    """Raise on every rank if ranks differ. Like the other checks, it does nothing unless the mode is on."""
    if _is_on():
        call = f"{operation}({', '.join(f'{name}={value}' for name, value in settings.items())})"
        _agree(layout, call, {}, lists_of(layout, excluded, {}))


def check_clipper(survey: Survey, rule: Rule, state: RuleState, settings: str) -> None:
    if _is_on():
        groups = dict(zip(survey.entries.keys(), zip(*survey.labels, strict=True), strict=False))
        call = f"Clipper(rule={described(rule)}, {settings})"
        _agree(survey.layout, call, _numbers(state.shared), lists_of(survey.layout, survey.excluded(), groups))


def check_answer(draft: Draft, verdict: Verdict, learned: Mapping[str, Tensor]) -> None:
    """Compare the results of a user's rule that are not vectors, before any gradient is scaled."""
    if draft.survey.needs.complete and _is_on():
        scales = [write.factor for write in draft.writes if write.factor is not None and not write.factor.ndim]
        answer = {f"state {key!r}": value for key, value in learned.items()}
        answer |= {f"scale number {place + 1}" if place else "scale": scale for place, scale in enumerate(scales)}
        for name, inner in [("", verdict), *[(f" for {name}", inner) for name, (_, inner) in verdict.groups.items()]]:
            answer |= {} if inner.threshold is None else {f"threshold{name}": inner.threshold}
        _agree(draft.survey.layout, "decide", _numbers(answer) if draft.finite else {}, {})


def _is_on() -> bool:
    return not torch.compiler.is_compiling() and os.environ.get("DISTCLIP_CHECK", "0").strip().lower() not in _OFF


def _numbers(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """A window of norms is compared by its sum."""
    return {name: tensor.double().sum().item() for name, tensor in tensors.items()}


def _agree(layout: Layout, call: str, numbers: dict[str, float], lists: Lists) -> None:
    axes = _known_groups(layout)
    kernels = back_end(result_device(layout)) if layout.params else ""
    mine = Statement(exchange.this_rank(), call, kernels, numbers, [axis.size for axis in layout.private], lists)
    faults: set[str] = set()
    for axis in axes:
        # Stages hold different parameters, so only the call is compared along a pipeline.
        statement = (
            mine._replace(kernels="", private_sizes=[], lists={})
            if layout.pipeline and axis.overlaps(layout.pipeline)
            else mine
        )
        faults.update(compare(exchange.gather_objects(statement, axis)))
    # Outwards and back in, so that a fault also reaches the groups that only other stages have.
    for axis in [*axes, *reversed(axes[:-1])]:
        faults = set().union(*exchange.gather_objects(faults, axis))
    if faults:
        shown = "".join(f"\n- {fault}" for fault in sorted(faults)[:_SHOWN])
        more = f"\n- and {len(faults) - _SHOWN} more" if len(faults) > _SHOWN else ""
        raise RuntimeError(f"DISTCLIP_CHECK found that ranks disagree. No gradient was changed.{shown}{more}")


def _known_groups(layout: Layout) -> list[Axis]:
    slots = [
        Slot((*(cut.axis for cut in sharding.cuts), *sharding.copies), sharding.private, sharding.home)
        for sharding in layout.buckets
    ]
    slots += [
        Slot((group_axis(module.process_group),))
        for root in layout.collection.modules
        for module in root.modules()
        if isinstance(module, nn.parallel.DistributedDataParallel) and not modules.is_joining(module)
    ]
    inner = visiting_order(slots, layout.private, exchange.this_rank())
    return [*inner, *layout.private, *filter(None, [layout.pipeline])]
