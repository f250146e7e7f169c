"""One step of a history, in words."""

from __future__ import annotations

import math
import statistics

from distclip._history.names import spoken
from distclip._history.ring import ABSENT, Call, Snapshot, medians

_SHOWN = 5
_MOST = 0.9  # the share of the norm that the listed parameters should hold
_STANDS_OUT = 3  # times the norm of the median rank


def about_step(snapshot: Snapshot, row: int, rule: str) -> list[str]:
    call = snapshot.calls[row]
    usual = float(medians(snapshot.norms.new_tensor([each.norm for each in snapshot.calls])))
    ratio = f", {figure(call.norm / usual)} times the median" if math.isfinite(call.norm / usual) else ""
    head = f"Step {call.step:,}: norm {figure(call.norm)}{ratio}. {_action(call, rule)}"
    return [head, *_holders(snapshot, row), *_clipped_most(snapshot, row)]


def about_ranks(norms: list[float]) -> str:
    if ABSENT in norms:
        return f"No rank can be named: {unwatched(norms)}"
    ranked = sorted(range(len(norms)), key=lambda rank: -min(math.inf, norms[rank]))
    usual = statistics.median_low([norm for norm in norms if math.isfinite(norm)] or [0.0])
    count = 1 + sum(not norms[rank] <= _STANDS_OUT * usual for rank in ranked[1:])
    parts = [f"rank {rank} computed {figure(norms[rank])}" for rank in ranked[: min(count, _SHOWN)]]
    parts += [f"{count - _SHOWN} more stand out"] if count > _SHOWN else []
    text = f"Before the reduction, {', '.join(parts)}"
    if not (others := [norms[rank] for rank in ranked[count:]]):
        return f"{text}."
    span = " to ".join(dict.fromkeys([figure(others[-1]), figure(others[0])]))
    calm = " None stands out." if norms[ranked[0]] <= _STANDS_OUT * usual else ""
    return f"{text}; the other{'s' * (len(others) > 1)} {span}.{calm}"


def unwatched(norms: list[float]) -> str:
    return (
        f"rank {norms.index(ABSENT)} ran a backward pass before the Clipper could watch all its parameters. Make the "
        "Clipper after wrapping the model and before the backward pass, and run the model as model(inputs)."
    )


def figure(value: float) -> str:
    """Three digits, without an exponent where people would write none."""
    return f"{value:,.0f}" if 999.5 <= value < 1e7 else f"{value:.3g}"


def _action(call: Call, rule: str) -> str:
    if not math.isfinite(call.norm):
        return "The step was skipped."
    if call.skipped:
        # A Chain reports its least threshold, which need not be that of the rule that skipped.
        is_the_cause = call.norm > call.threshold and rule != "Chain"
        return f"{rule} skipped it" + (f", above {figure(call.threshold)}." if is_the_cause else ".")
    if not call.clipped:
        return f"{rule} left it as it was."
    if math.isnan(call.scale):
        return f"{rule} clipped some gradients."
    return f"{rule} {'clipped' if abs(call.scale) < 1 else 'scaled'} it to {figure(abs(call.scale) * call.norm)}."


def _holders(snapshot: Snapshot, row: int) -> list[str]:
    call, norms, usual = snapshot.calls[row], snapshot.norms[row].tolist(), medians(snapshot.norms).tolist()
    names = [spoken(name) for name in snapshot.names]
    if not math.isfinite(call.norm):
        broken = [(name, figure(norm)) for name, norm in zip(names, norms, strict=True) if not math.isfinite(norm)]
        more = [f"  and {len(broken) - _SHOWN} more that are not finite"] if len(broken) > _SHOWN else []
        elsewhere = "  These parameters' norms are finite: look at other stages, and at what only an optimizer holds."
        return [*_table(broken[:_SHOWN]), *more] or [elsewhere]
    power = 1 if call.order == math.inf else call.order
    of = {1.0: "the norm", 2.0: "the squared norm"}.get(power, f"the norm to the power {power:g}")
    rows: list[tuple[str, str]] = []
    held = 0.0
    for column in sorted(range(len(norms)), key=lambda column: -norms[column])[:_SHOWN]:
        if norms[column] <= 0 or not call.norm or held >= _MOST:
            break
        share, times = (norms[column] / call.norm) ** power, figure(norms[column] / usual[column])
        text = f"{share:4.0%}, {times} times" if rows else f"{share:4.0%} of {of}, {times} times its median"
        rows.append((names[column], text))
        held += share
    return _table(rows)


def _clipped_most(snapshot: Snapshot, row: int) -> list[str]:
    if snapshot.factors is None or snapshot.calls[row].skipped:
        return []
    each = zip(snapshot.factors[row].tolist(), snapshot.norms[row].tolist(), snapshot.names, strict=True)
    clipped = sorted((abs(factor), name) for factor, norm, name in each if norm > 0 and abs(factor) < 1)
    rows = [(spoken(name), f"scaled by {figure(factor)}") for factor, name in clipped[:_SHOWN]]
    return [f"Clipped most, of {len(clipped):,}:", *_table(rows)] if rows else []


def _table(rows: list[tuple[str, str]]) -> list[str]:
    width = max((len(name) for name, _ in rows), default=0)
    return [f"  {name.ljust(width)}  {text}" for name, text in rows]
