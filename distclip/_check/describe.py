"""A layout and its messages as a table for a person."""

from __future__ import annotations

from collections.abc import Sequence

from distclip._engine.protocol import Needs
from distclip._engine.survey import Survey
from distclip._kernels import serving
from distclip._layout.gradients import misplaced_parameters
from distclip._layout.groups import Axis, Sharding
from distclip._reduce.plan import Message


def describe(title: str, survey: Survey, needs: Needs) -> str:
    """`needs` are the rule's own, to which the survey may have added."""
    layout, messages = survey.layout, _messages(survey, needs)
    rows = [("layout", "tensors", "elements", "on this rank")]
    for sharding, params in layout.buckets.items():
        for duplicate in (False, True):
            pieces = list(layout.pieces([param for param in params if (id(param) in layout.duplicates) == duplicate]))
            if pieces:
                sizes = len(pieces), sum(p.shape.numel() for p in pieces), sum(p.value.numel() for p in pieces)
                label = _label(sharding) + (", duplicate (not counted)" if duplicate else "")
                rows.append((label, f"{sizes[0]:,}", f"{sizes[1]:,}", f"{sizes[2]:,}"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [title]
    for label, *numbers in rows:
        lines.append("  ".join([label.ljust(widths[0]), *map(str.rjust, numbers, widths[1:])]))
    if layout.pipeline is not None:
        lines.append(f"one stage of a pipeline over {_ranks(layout.pipeline)}")
    values = [piece.value.detach() for piece in layout.pieces(layout.params)]
    lines.append(f"kernels: {serving(values)}")
    sent = [f"  all-reduce over {_ranks(m.axis)}, for {purpose}" for purpose, some in messages.items() for m in some]
    lines += [f"collectives in a step: {len(sent) or 'none'}", *sent]
    if misplaced := misplaced_parameters(layout.params):
        lines.append(f"  and before them, redistribution of {len(misplaced)} gradients placed unlike their parameters")
    return "\n".join(lines)


def _messages(survey: Survey, needs: Needs) -> dict[str, Sequence[Message]]:
    """A rule whose verdict rests on what only some ranks know takes one more round, for them to agree."""
    everyone = (needs.rows and survey.rows_differ_in_a_stage()) or (bool(needs.clamps) and needs.bound is None)
    is_local = everyone or needs.rows or needs.weight_norms or (needs.complete and needs.norms)
    verdict = survey.later_plan(everyone)[0].messages if is_local else ()
    return {"the norms" if survey.parts else "the norm": survey.plan.messages, "the verdict": verdict}


def _label(sharding: Sharding) -> str:
    parts = [
        f"{'FSDP1 flat shard' if cut.dim is None else f'sharded on dim {cut.dim}'} over {_ranks(cut.axis)}"
        for cut in sharding.cuts
    ]
    parts += [f"private within {_ranks(axis)}" for axis in sharding.private]
    parts += [f"replicated over {_ranks(axis)}" for axis in sharding.copies]
    return ", ".join(parts) or "plain (replicated)"


def _ranks(axis: Axis) -> str:
    ranks = sorted(axis.members)
    if not ranks:
        return f"{axis.size} other ranks"
    return f"ranks {ranks}" if len(ranks) <= 4 else f"{len(ranks)} ranks [{ranks[0]}, {ranks[1]}, ..., {ranks[-1]}]"
