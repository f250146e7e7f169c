"""`audit` checks a layout against the values that the ranks really hold. `_diagnose/audit/` has its steps."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn

from distclip._diagnose.audit.agreement import Refusal, agreement
from distclip._diagnose.audit.conclusion import Conclusion, conclude
from distclip._diagnose.audit.local_audit import LocalAudit, PlannedMessages
from distclip._layout.reach import refuse_unreachable
from distclip._layout.sharding import Axis, GroupOrMesh, group_axis, user_axis
from distclip._layout.sources import Parameters, Source, as_sources
from distclip._layout.table import ParameterTable
from distclip._layout.topology import Topology
from distclip._reduce.exchange import this_rank
from distclip._reduce.unplanned import ask_leader
from distclip._torch.modes import lasting_tensors
from distclip._util.warnings import warns_last
from distclip._util.wording import counted, rank_list

_WHAT_OK_MEANS = (
    "With these arguments, distclip's norm counts every gradient once. "
    "The script's own clipping was not checked; `distclip run` checks that."
)


@dataclass(frozen=True)
class Audit:
    """What `audit` found. `str()` gives a report. Everything but `norm` is the same on all ranks.

    Attributes:
        true_norm: The L2 norm of the gradients, with copies counted once and all other tensors each.
        norm: The precise norm that distclip gives this rank with the topology. NaN if a clipping call would hang.
        findings: A text for each fault, with its parameters, its ranks and its cure.
    """

    true_norm: float
    norm: float
    findings: list[str]
    _remarks: list[str] = field(default_factory=list, repr=False)

    @property
    def ok(self) -> bool:
        """Whether the gradients could be judged, and nothing was found."""
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        title = "distclip audit: " + ("ok." if self.ok else f"{counted(len(self.findings), 'finding')}.")
        items = [f"{index}. " + finding.replace("\n", "\n   - ") for index, finding in enumerate(self.findings, 1)]
        return "\n".join([" ".join([title, *self._remarks]), *(items or [_WHAT_OK_MEANS])])


@warns_last
def audit(parameters: Parameters, *, topology: Topology | None = None, group: GroupOrMesh | None = None) -> Audit:
    """Check that clipping with this topology counts every gradient once. No value is changed.

    All ranks of `group` call it, once, after a backward pass. They send fingerprints of their weights and gradients to
    the first rank, and wait for its verdict.

    Args:
        parameters: What you pass to the clipping call. A module gives the findings its parameters' names.
        topology: What you pass to the clipping call.
        group: A `ProcessGroup` or a 1-D `DeviceMesh` of all the ranks that train this model. By default, all ranks.

    Example:
        >>> import torch, distclip
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> model(torch.tensor([3.0, 4.0])).backward()
        >>> found = distclip.audit(model)
        >>> found.ok, found.true_norm
        (True, 5.0)
    """
    if group is not None:
        axis: Axis | None = user_axis("the audit's group", group)
    else:
        axis = group_axis(dist.group.WORLD) if dist.is_initialized() and dist.group.WORLD is not None else None
    with lasting_tensors():
        sources: list[Source] = []
        try:
            sources = as_sources("parameters", parameters)
            local = _read(sources, topology, axis)
            messages: PlannedMessages | Refusal = local.planned_messages()
        except Exception as error:
            if axis is not None and axis.size > 1:
                _tell_others(Refusal.of(error), axis, _device_of(sources))
            raise
        device = _device_of(sources)
        mismatches = ask_leader((this_rank(), messages), agreement, axis, device)
        norm = None
        found = Conclusion(math.nan, [], [])
        if not mismatches.gradients:
            local.read_misplaced()
            norm = None if mismatches.norm else local.norm()
            found = ask_leader(local.shards(norm), conclude, axis, device)
    local.table.warn_if_spent()
    findings = [*mismatches.gradients, *mismatches.norm, *found.findings]
    return Audit(found.true_norm, math.nan if norm is None else norm, findings, found.remarks)


def _device_of(sources: list[Source]) -> torch.device | None:
    """The first accelerator that holds a parameter. A rank that could make no table must send from it too."""
    for source in sources:
        for param in source.parameters() if isinstance(source, nn.Module) else [source]:
            if param.device.type not in ("cpu", "meta"):
                return param.device
    return None


def _read(sources: list[Source], topology: Topology | None, axis: Axis | None) -> LocalAudit:
    local = LocalAudit(ParameterTable(sources, topology, keep_repeats=True))
    refuse_unreachable(local.table, clips=False)
    beyond = set() if axis is None else local.spanned() - axis.members
    if beyond:
        raise ValueError(
            f"A part of this model is on {rank_list(beyond)}, outside the audit's group; "
            "pass a group of all the ranks that train it."
        )
    return local


def _tell_others(refusal: Refusal, axis: Axis, device: torch.device | None) -> None:
    """The others would wait for this rank. Its own error says more than the one that comes back, which is dropped."""
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        ask_leader((this_rank(), refusal), agreement, axis, device)
