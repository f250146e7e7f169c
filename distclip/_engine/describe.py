"""This file writes the text of `Clipper.describe`: a table of the layout, and the collectives of a step."""

from __future__ import annotations

from distclip._engine.execution import Execution
from distclip._kernels import kernels_in_use
from distclip._layout.local_tensors import misplaced_parameters
from distclip._layout.sharding import Axis, Sharding
from distclip._util.wording import rank_list


def describe(title: str, execution: Execution) -> str:
    table = execution.table
    rows = [("layout", "tensors", "elements", "on this rank")]
    for sharding, params in table.buckets.items():
        for duplicate in (False, True):
            chosen = [param for param in params if (id(param) in table.duplicates) == duplicate]
            pieces = list(table.rows_of(chosen))
            if pieces:
                elements = sum(piece.shape.numel() for piece in pieces)
                local_elements = sum(piece.value.numel() for piece in pieces)
                label = _label(sharding) + (", duplicate (not counted)" if duplicate else "")
                rows.append((label, f"{len(pieces):,}", f"{elements:,}", f"{local_elements:,}"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [title]
    for label, *numbers in rows:
        lines.append("  ".join([label.ljust(widths[0]), *map(str.rjust, numbers, widths[1:])]))
    if table.pipeline is not None:
        lines.append(f"one stage of a pipeline over {_members(table.pipeline)}")
    values = [piece.value.detach() for piece in table.rows_of(table.params)]
    lines.append(f"kernels: {kernels_in_use(values)}")
    sent = [
        f"  all-reduce over {_members(message.axis)}, for {purpose}"
        for purpose, plan in execution.plans()
        for message in plan.messages
    ]
    lines += [f"collectives in a step: {len(sent) or 'none'}", *sent]
    misplaced = misplaced_parameters(table.params)
    if misplaced:
        lines.append(f"  and before them, redistribution of {len(misplaced)} gradients placed unlike their parameters")
    return "\n".join(lines)


def _label(sharding: Sharding) -> str:
    parts = []
    for cut in sharding.cuts:
        how = "FSDP1 flat shard" if cut.dim is None else f"sharded on dim {cut.dim}"
        parts.append(f"{how} over {_members(cut.axis)}")
    parts += [f"private within {_members(axis)}" for axis in sharding.private]
    parts += [f"replicated over {_members(axis)}" for axis in sharding.copies]
    return ", ".join(parts) or "plain (replicated)"


def _members(axis: Axis) -> str:
    return rank_list(axis.members) if axis.members else f"{axis.size} other ranks"
