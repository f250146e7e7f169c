"""`distclip report`: the verdict first, and then what happened in each record."""

from __future__ import annotations

import json
import math
import sys
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from distclip._cli import findings
from distclip._cli.findings import Finding
from distclip._history.explanation import largest_parameters
from distclip._history.folder import StoredStart, starts_in
from distclip._history.history import MissingStep, place_of
from distclip._history.record import Record
from distclip._history.spikes import WARMUP_STEPS, standing_out
from distclip._util.wording import counted, figure, listed, printable, rank_list, spoken

_WIDTH = 100
_SHOWN = 5  # spikes, and steps that were not finite
_MOST_RECORDS = 10  # of one start
_DETAILED = 100  # steps of each kind that get their parameters and ranks, the last among them


def report(folder: str, step: int | None, plot: str | None, as_json: bool) -> int:
    """Print the report, and return the status. Bad input raises before anything is printed."""
    if not (starts := starts_in(folder)):
        raise ValueError(f"There is no record in {folder}. If the job has only just started, wait for its first step.")
    latest = starts[-1]
    found = [*findings.from_remarks(latest.files)]
    can_add_up = not any(each["remark"] == "partial_gradients" for file in latest.files for each in file.remarks)
    summaries: list[dict[str, Any]] = []
    sections: list[list[str]] = []  # for each start
    explained: list[str] = []
    pictures: list[Any] = []
    spans, calls = [], 0
    for start in starts:
        told: list[tuple[int, list[str]]] = []  # each record's count of steps, and its lines
        for record in start.records():
            summaries.append(summary := _summary(record))
            told.append((len(record.snapshot.calls), [*_about_record(record, summary, start, start is latest)]))
            if start is latest:
                found += findings.from_record(record, can_add_up)
                calls += sum(len(file.patterns) for file in record.files)
                spans.append(f"{summary['first_step']:,} to {summary['last_step']:,}")
                explained += [] if step is None else _explained(record, step)
                pictures += [] if plot is None else [record.history.plot()]
        sections.append([*_longest(told)])
    if step is not None and not explained:
        raise ValueError(f"The latest start has no step {step:,}; it has {listed(spans) or 'none'}.")
    drawn = [] if plot is None else _save(pictures, Path(plot))

    found = findings.distinct(found)
    certain, doubts = ([each for each in found if each.is_certain == wanted] for wanted in (True, False))
    if as_json:
        lists = [[{"kind": each.kind, "text": each.text} for each in some] for some in (certain, doubts)]
        answer = {"findings": lists[0], "undecided": lists[1], "records": summaries}
        print(json.dumps(answer | ({} if step is None else {"step": "\n".join(explained)}), indent=2, allow_nan=False))
    else:
        lines = [*_verdict(latest, certain, doubts, calls), *([""] * bool(explained)), *explained]
        lines += [line for section in reversed(sections) for line in section]
        text = "\n".join(map(printable, [*lines, *([""] * bool(drawn)), *(f"See {path}" for path in drawn)]))
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding))
    return int(bool(certain))


def _verdict(start: StoredStart, certain: list[Finding], doubts: list[Finding], calls: int) -> Iterator[str]:
    if certain:
        yield f"{counted(len(certain), 'finding')}."
    elif doubts:
        yield "No findings, but not everything could be decided."
    elif calls:
        yield "No findings: the script's clipping passed every check."
    elif any(file.kind == "run" for file in start.files):
        yield "No findings: the script makes no clipping call that distclip knows."
    else:
        yield "Not checked: this is a Clipper's record, and only `distclip run` checks a script's clipping."
    for finding in (*certain, *doubts):
        text = printable(f"{finding.kind}{'' if finding.is_certain else ' (undecided)'}: {finding.text}")
        yield from ["", *_wrapped(text, "")]


def _longest(told: list[tuple[int, list[str]]]) -> Iterator[str]:
    """A script that makes an optimizer for each batch has a record for each."""
    for place in sorted(sorted(range(len(told)), key=lambda place: -told[place][0])[:_MOST_RECORDS]):
        yield from ["", *told[place][1]]
    if (rest := len(told) - _MOST_RECORDS) > 0:
        yield from ["", f"This start has {counted(rest, 'more record')} of no more steps than these. --json lists all."]


def _summary(record: Record) -> dict[str, Any]:
    snapshot = record.snapshot
    steps, norms, scaled = map(snapshot.field, ("step", "norm", "scaled"))
    finite, broken = norms[norms.isfinite()].sort().values, (~norms.isfinite()).nonzero().flatten().tolist()
    # Routine overflows come last, so that they do not crowd out the step that ended a job.
    detailed = {*sorted(broken, key=lambda place: bool(scaled[place]))[: _DETAILED - 1], *broken[-1:]}
    summary = {
        "first_step": int(steps.min()),
        "last_step": int(steps.max()),
        "ranks": [file.rank for file in record.files],
        "percentiles": {str(rank): _percentile(finite, rank / 100) for rank in (50, 90, 99)},
        "clipped_fraction": float(snapshot.field("clipped").mean()),
        "spikes": [
            spike._asdict() | _culprits(record, place_of(snapshot, spike.step)) for spike in record.history.spikes()
        ],
        "nonfinite": [
            {"step": int(steps[place])}
            | (_culprits(record, place) if place in detailed else {"parameters": [], "ranks": []})
            | {"scaled": bool(scaled[place])}
            for place in broken
        ],
    }
    drops = [
        {"step": int(step), "rank": file.rank, "passes": int(passes)}
        for file in record.files
        for step, passes in torch.stack([file.field("step"), file.field("dropped")], 1)[
            file.field("dropped") > 0
        ].tolist()
    ]
    extras = {"missing_ranks": record.missing, "dropped": sorted(drops, key=lambda drop: drop["step"])}
    return summary | {key: value for key, value in extras.items() if value}


def _percentile(ordered: torch.Tensor, share: float) -> float | None:
    if not len(ordered):
        return None
    place = share * (len(ordered) - 1)
    return float(ordered[math.floor(place)].lerp(ordered[math.ceil(place)], place % 1))


def _culprits(record: Record, place: int) -> dict[str, Any]:
    names = [record.snapshot.names[column] for column in largest_parameters(record.snapshot, place)]
    return {"parameters": names, "ranks": sorted(one.rank for one in standing_out(record.ranks_at(place)))}


def _about_record(record: Record, summary: dict[str, Any], start: StoredStart, is_latest: bool) -> Iterator[str]:
    names, count = record.snapshot.names, len(record.snapshot.calls)
    began = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(start.files[0].time))
    yield (
        f"Steps {summary['first_step']:,} to {summary['last_step']:,} of {counted(len(names), 'parameter')} on "
        f"{counted(len(record.files), 'rank')}, {'started' if is_latest else 'from an earlier start at'} {began}"
    )
    if record.missing:
        yield f"  There is no file of {rank_list(record.missing)}, so parts of the norms may be missing."
    if None not in (percentiles := summary["percentiles"]).values():
        median, high, highest = map(figure, percentiles.values())
        yield f"  Norm: median {median}, 90th percentile {high}, 99th {highest}."
        share = summary["clipped_fraction"]
        # A share of less than one step would be an interpolation, and no advice.
        one_percent = f", and {highest} would clip 1%" if count >= 100 else ""
        advice = f" A limit of {high} would clip 10%{one_percent}." if count >= 10 and percentiles["90"] else ""
        yield f"  Clipped {round(share * count):,} of {counted(count, 'step')} ({share:.0%}).{advice}"
    if record.tensors is not None and (unseen := _steps_without_a_call(record)):
        yield from _wrapped(
            f"In {counted(unseen, 'step')} no clipping call was seen to reach these gradients before the optimizer, "
            "so the norm is the one that it got. The script's own code may have clipped already."
        )
    unjudged = f"This record's first {WARMUP_STEPS} steps are not judged."
    yield "  Spikes:" if summary["spikes"] else f"  No spikes. {unjudged}"
    for spike in summary["spikes"]:
        head = f"Step {spike['step']:,}: norm {figure(spike['norm'])}, {figure(spike['ratio'])} times the usual"
        yield from _wrapped(f"{head}{_blame(spike, 3)}", "    ")
    yield from _about_nonfinite(summary["nonfinite"], summary["last_step"])
    if drops := summary.get("dropped"):
        steps = dict.fromkeys(f"{drop['step']:,} (rank {drop['rank']})" for drop in drops)
        rest = " --json lists all." if len(steps) > _SHOWN else ""
        passes = counted(sum(drop["passes"] for drop in drops), "backward pass")
        yield from _wrapped(f"Dropped {passes}, in step{'s' * (len(steps) > 1)} {listed(steps, _SHOWN)}.{rest}")


def _steps_without_a_call(record: Record) -> int:
    called = [
        at[pattern.rows] for file, at in zip(record.files, record.places, strict=True) for pattern in file.patterns
    ]
    return len(record.snapshot.calls) - (len(torch.cat(called).unique()) if called else 0)


def _about_nonfinite(steps: list[dict[str, Any]], last_step: int) -> Iterator[str]:
    if broken := [each for each in steps if not each["scaled"]]:
        yield f"  Not finite, in {counted(len(broken), 'step')}:"
        for each in broken[:_SHOWN]:
            yield from _wrapped(f"Step {each['step']:,}{_blame(each, 3)}", "    ")
    if overflows := [f"{each['step']:,}" for each in steps if each["scaled"]]:
        end = " The last step is among them." * (steps[-1]["step"] == last_step and steps[-1]["scaled"])
        yield f"  Under a loss scaler, {counted(len(overflows), 'step')} overflowed, which may be routine.{end}"


def _blame(step: dict[str, Any], most: int) -> str:
    where = f", in {listed([*map(spoken, step['parameters'])], most)}" if step["parameters"] else ""
    return f"{where}{f', from {rank_list(ranks)}' if (ranks := step['ranks']) else ''}."


def _explained(record: Record, step: int) -> list[str]:
    try:
        is_known = all(
            one.norm >= 0 or math.isnan(one.norm) for one in record.ranks_at(place_of(record.snapshot, step))
        )
    except MissingStep:
        return []
    return record.history.explain(step, by_rank=is_known).splitlines()


def _save(pictures: list[Any], path: Path) -> list[Path]:
    """Further records of the start get a number behind the name."""
    if not pictures:
        raise ValueError("The latest start has no step to draw.")
    paths = [path.with_stem(f"{path.stem}-{number + 1}") if number else path for number in range(len(pictures))]
    for picture, each in zip(pictures, paths, strict=True):
        picture.savefig(each, dpi=120, format=each.suffix[1:] or "png")
    return paths


def _wrapped(text: str, indent: str = "  ") -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=f"{indent}  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
