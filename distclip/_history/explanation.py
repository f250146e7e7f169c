"""This file writes the text of `History.explain`, which puts one step into words."""

from __future__ import annotations

import math
from collections.abc import Sequence

from distclip._history.snapshot import ABSENT, Snapshot, StepRow, medians
from distclip._history.spikes import RankStep, above_peers, by_norm, standing_out
from distclip._util.wording import counted, figure, rank_list, spoken

_SHOWN = 5
_MOST = 0.9  # Parameters are listed until they hold this share of the norm.
_COMBINATIONS = ("Chain", "Groups")  # They are not named as if they acted.


def about_step(snapshot: Snapshot, index: int, rule: str) -> list[str]:
    call = snapshot.call(index)
    ratio = call.norm / float(medians(snapshot.field("norm")))
    compared = f", {_times(ratio, 'the')}" if math.isfinite(ratio) else ""
    head = f"Step {call.step:,}: norm {figure(call.norm)}{compared}. {_action(call, rule)}"
    return [head.rstrip(), *_holders(snapshot, index), *_clipped_most(snapshot, index)]


def about_ranks(ranks: Sequence[RankStep]) -> str:
    late = [one.rank for one in ranks if one.norm == ABSENT]
    if late:
        return f"No rank can be named: {unwatched(late[0])}"
    high = standing_out(ranks)
    far = above_peers(ranks)
    named = high or by_norm(ranks)[:1]
    parts = []
    for one in named[:_SHOWN]:
        part = f"rank {one.rank} computed {figure(one.norm)}"
        if high and one.rank not in far:  # It stands out only against its own earlier norms.
            part += f" ({_times(one.ratio, 'its')})"
        parts.append(part)
    if len(named) > _SHOWN:
        parts.append(f"{len(named) - _SHOWN} more stand out")
    text = f"Before the reduction, {', '.join(parts)}"
    taken = {one.rank for one in named}
    others = [one.norm for one in ranks if one.rank not in taken]
    if not others:
        return f"{text}."
    lowest = figure(min(others))
    highest = figure(max(others))
    span = lowest if lowest == highest else f"{lowest} to {highest}"
    text += f"; the other {span}." if len(others) == 1 else f"; the others {span}."
    return text if high else f"{text} None stands out."


def about_drops(ranks: Sequence[RankStep]) -> list[str]:
    dropping = [one for one in ranks if one.dropped]
    lines = [f"Rank {one.rank} dropped {counted(one.dropped, 'backward pass')}." for one in dropping[:_SHOWN]]
    rest = dropping[_SHOWN:]
    if rest:
        lines.append(f"So did {rank_list([one.rank for one in rest])}.")
    return [" ".join(lines)] if lines else []


def unwatched(rank: int) -> str:
    return (
        f"rank {rank} ran a backward pass before the Clipper could watch all its parameters. Make the "
        "Clipper after wrapping the model and before the backward pass, and run the model as model(inputs). "
        "Under SimpleFSDP no rank's own norm can be seen, since the gradients are reduced before any hook gets them."
    )


def largest_parameters(snapshot: Snapshot, index: int) -> list[int]:
    """The columns that hold most of a step's norm, largest first. If it is not finite, all those that are not."""
    call = snapshot.call(index)
    norms = snapshot.norms(index)
    if not math.isfinite(call.norm):
        return [column for column, norm in enumerate(norms) if not math.isfinite(norm)]
    found: list[int] = []
    held = 0.0
    for column in sorted(range(len(norms)), key=lambda column: -norms[column])[:_SHOWN]:
        if norms[column] <= 0 or not call.norm or held >= _MOST:
            break
        found.append(column)
        held += _share(norms[column], call)
    return found


def _share(norm: float, call: StepRow) -> float:
    power = 1 if call.order == math.inf else call.order
    return float(min(norm / call.norm, 1.0) ** power)


def _times(ratio: float, whose: str) -> str:
    return f"at {whose} median" if figure(ratio) == "1" else f"{figure(ratio)} times {whose} median"


def _action(call: StepRow, rule: str) -> str:
    if not math.isfinite(call.norm):
        sentences = ["The step was skipped."] if call.skipped else []
        if call.scaled:
            sentences.append("A loss scaler was at work, so this may be a routine overflow.")
        return " ".join(sentences)
    actor = "The rules" if rule in _COMBINATIONS else rule
    if call.skipped:
        # A Chain reports its least threshold, which need not be that of the rule that skipped.
        is_the_cause = call.norm > call.threshold and rule != "Chain"
        return f"{actor} skipped it" + (f", above {figure(call.threshold)}." if is_the_cause else ".")
    if not call.clipped:
        return f"{actor} left it as it was."
    if math.isnan(call.scale):
        return f"{actor} clipped some gradients."
    verb = "clipped" if abs(call.scale) < 1 else "scaled"
    return f"{actor} {verb} it to {figure(abs(call.scale) * call.norm)}."


def _holders(snapshot: Snapshot, index: int) -> list[str]:
    """Write a line for each of the parameters that hold most of the norm."""
    call = snapshot.call(index)
    norms = snapshot.norms(index)
    columns = largest_parameters(snapshot, index)
    names = [spoken(snapshot.names[column]) for column in columns[:_SHOWN]]
    if set(norms) <= {ABSENT}:
        return ["  No parameter's own norm is known."]
    if not math.isfinite(call.norm):
        if not columns:
            return ["  These parameters' norms are finite: look at other stages, and at what only an optimizer holds."]
        lines = _table([(name, figure(norms[column])) for name, column in zip(names, columns, strict=False)])
        if len(columns) > _SHOWN:
            lines.append(f"  and {len(columns) - _SHOWN} more that are not finite")
        return lines
    usual_orders = {1.0: "the norm", 2.0: "the squared norm", math.inf: "the norm"}
    whole = usual_orders.get(call.order, f"the norm to the power {call.order:g}")
    rows: list[tuple[str, str]] = []
    for name, column in zip(names, columns, strict=True):
        share = f"{_share(norms[column], call):4.0%}"
        times = _times(norms[column] / float(medians(snapshot.series([column]))), "its")
        if rows:
            rows.append((name, f"{share}, {times.replace('times its median', 'times')}"))
        else:
            rows.append((name, f"{share} of {whole}, {times}"))
    return _table(rows)


def _clipped_most(snapshot: Snapshot, index: int) -> list[str]:
    if snapshot.factors is None or snapshot.call(index).skipped:
        return []
    factors = snapshot.factors[int(snapshot.rows[index])].tolist()
    each = zip(factors, snapshot.norms(index), snapshot.names, strict=True)
    clipped = sorted((abs(factor), name) for factor, norm, name in each if norm > 0 and abs(factor) < 1)
    rows = [(spoken(name), f"scaled by {figure(factor)}") for factor, name in clipped[:_SHOWN]]
    return [f"Clipped most, of {len(clipped):,}:", *_table(rows)] if rows else []


def _table(rows: list[tuple[str, str]]) -> list[str]:
    width = max((len(name) for name, _ in rows), default=0)
    return [f"  {name.ljust(width)}  {text}" for name, text in rows]
