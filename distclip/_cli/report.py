"""`distclip report` prints the verdict, and then what happened in each record."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from distclip._cli.output import show, wrapped
from distclip._diagnose.finding import Finding
from distclip._diagnose.verdict.judge import KINDS, Judge, LaunchVerdict
from distclip._diagnose.verdict.summary import largest_module, summary_of
from distclip._history.folder import Launch, launches_in
from distclip._history.format import DEEPSPEED, CallSite, Fate
from distclip._history.history import MissingStep, index_of
from distclip._history.record import Record
from distclip._history.spikes import WARMUP_STEPS
from distclip._util.wording import counted, figure, listed, printable, rank_list, spoken

_SHOWN = 5  # The text lists so many steps that were not finite, or that dropped a pass.
_MOST_RECORDS = 10  # It describes so many records of one launch.


def report(folder: str, step: int | None, plot: str | None, as_json: bool, allowed: Sequence[str] = ()) -> int:
    """Print the report, and return the status. Bad input raises before anything is printed."""
    for kind in allowed:
        if kind not in KINDS:
            raise ValueError(f"--allow takes one of {', '.join(KINDS)}, and not {kind!r}. Repeat it for several.")
    launches = launches_in(folder)
    if not launches:
        raise ValueError(f"There is no record in {folder}. If the job has only just begun, wait for its first step.")
    latest = launches[-1]
    judge = Judge(latest)
    summaries: list[dict[str, Any]] = []
    details: list[str] = []  # The latest launch comes first.
    explained: list[str] = []
    pictures: list[Any] = []
    spans: list[str] = []
    is_judged = any(file.kind == "run" for file in latest.files)
    # An earlier launch's figures must not stand below this one's verdict.
    for launch in [latest] if is_judged and not as_json else launches:
        told: list[tuple[int, list[str]]] = []  # Each record has its count of steps and its lines.
        for record in launch.records():
            summary = summary_of(record)
            summaries.append(summary)
            told.append((len(record.snapshot.calls), [*_about_record(record, summary, launch, launch is latest)]))
            if launch is not latest:
                continue
            judge.see(record)
            spans.append(f"{summary['first_step']:,} to {summary['last_step']:,}")
            if step is not None:
                explained += _explained(record, step)
            if plot is not None:
                pictures.append(record.history.plot())
        details[:0] = _longest(told)
    if step is not None and not explained:
        raise ValueError(f"The latest launch has no step {step:,}; it has {listed(spans) or 'none'}.")
    drawn = [] if plot is None else _save(pictures, Path(plot))

    verdict = judge.verdict(sorted(set(allowed)))
    if as_json:
        answer = {
            "verdict": verdict.name,
            "script": latest.script or None,
            "findings": [*map(_as_json, verdict.findings)],
            "undecided": [*map(_as_json, verdict.doubts)],
            "allowed": verdict.allowed,
            "evidence": verdict.evidence,
            "records": summaries,
        }
        if step is not None:
            answer["step"] = "\n".join(explained)
        show(json.dumps(answer, indent=2, allow_nan=False).splitlines())
    else:
        lines = [*_about_verdict(verdict, launches)]
        for paragraph in (explained, details[1:], [f"See {path}" for path in drawn]):
            if paragraph:
                lines += ["", *paragraph]
        show(lines)
    return verdict.status


def _as_json(finding: Finding) -> dict[str, str]:
    return {"kind": finding.kind, "text": finding.text()}


def _about_verdict(verdict: LaunchVerdict, launches: list[Launch]) -> Iterator[str]:
    script = launches[-1].script or "the script"
    if verdict.name is None:
        yield "Not checked: this is a Clipper's record, and only `distclip run` checks a script's clipping."
    elif verdict.name == "verified":
        yield from wrapped(f"verified: {script} clips by the right norm, and its optimizers receive the result.", "")
    elif verdict.name == "findings":
        yield f"{counted(len(verdict.findings), 'finding')} in {script}."
    else:
        yield f"not_verified: nothing is certainly wrong in {script}, but its clipping is not proven right."
    earlier = launches[:-1]
    if earlier:
        scripts = dict.fromkeys(launch.script for launch in earlier if launch.script)
        of = f", of {listed(scripts)}" if scripts else ""
        yield from wrapped(
            f"The folder also holds {counted(len(earlier), 'earlier launch')}{of}. --json lists all.", ""
        )
    problems = [*verdict.findings, *verdict.doubts]
    if problems and not verdict.status:
        yield "All that follows is allowed, so the status is 0."
    paragraphs = [f"{each.kind}{_standing(each, verdict)}: {each.text()}" for each in problems]
    if not verdict.findings:
        paragraphs += verdict.evidence[:_MOST_RECORDS]
    for paragraph in paragraphs:
        yield from ["", *wrapped(printable(paragraph), "")]


def _standing(finding: Finding, verdict: LaunchVerdict) -> str:
    if verdict.is_allowed(finding):
        return " (allowed)"
    return "" if finding.is_certain else " (undecided)"


def _longest(told: list[tuple[int, list[str]]]) -> Iterator[str]:
    """A script that makes an optimizer for each batch has a record for each."""
    for index in sorted(sorted(range(len(told)), key=lambda index: -told[index][0])[:_MOST_RECORDS]):
        yield from ["", *told[index][1]]
    rest = len(told) - _MOST_RECORDS
    if rest > 0:
        yield ""
        yield f"This launch has {counted(rest, 'more record')} of no more steps than these. --json lists all."


def _about_record(record: Record, summary: dict[str, Any], launch: Launch, is_latest: bool) -> Iterator[str]:
    parameters = _about_model(record)
    if _only_kind_of_call(record, lambda site: site.function == DEEPSPEED):
        parameters = "a DeepSpeed engine"
    began = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(launch.files[0].time))
    yield from wrapped(
        f"Steps {summary['first_step']:,} to {summary['last_step']:,} of {parameters} on "
        f"{counted(len(record.files), 'rank')}, {'launched' if is_latest else 'from an earlier launch at'} {began}",
        "",
    )
    if record.missing:
        yield f"  There is no file of {rank_list(record.missing)}, so parts of the norms may be missing."
    if None not in summary["percentiles"].values():
        yield from _about_norms(record, summary)
    unjudged = f"This record's first {WARMUP_STEPS} steps are not judged."
    yield "  Spikes:" if summary["spikes"] else f"  No spikes. {unjudged}"
    for spike in summary["spikes"]:
        head = f"Step {spike['step']:,}: norm {figure(spike['norm'])}, {figure(spike['ratio'])} times the usual"
        yield from wrapped(f"{head}{_blame(spike, 3)}", "    ")
    yield from _about_nonfinite(summary["nonfinite"], summary["last_step"])
    drops = summary.get("dropped")
    if drops:
        steps = dict.fromkeys(f"{drop['step']:,} (rank {drop['rank']})" for drop in drops)
        rest = " --json lists all." if len(steps) > _SHOWN else ""
        passes = counted(sum(drop["passes"] for drop in drops), "backward pass")
        noun = "step" if len(steps) == 1 else "steps"
        yield from wrapped(f"Dropped {passes}, in {noun} {listed(steps, _SHOWN)}.{rest}")


def _about_model(record: Record) -> str:
    """Such as "Agent.actor (6 parameters)". Without a known class, its first parameter stands for it."""
    names = record.snapshot.names
    count = counted(len(names), "parameter")
    models = dict.fromkeys(model for file in record.files for model in file.models)
    if not models:
        return f"{count}, from {spoken(names[0])}," if names else count
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    path = [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
    return f"{printable('.'.join([listed(models, 3), *path]))} ({count})"


def _about_norms(record: Record, summary: dict[str, Any]) -> Iterator[str]:
    count = len(record.snapshot.calls)
    median, high, highest = map(figure, summary["percentiles"].values())
    yield f"  Norm: median {median}, 90th percentile {high}, 99th {highest}."
    share = summary["clipped_fraction"]
    line = f"  Clipped {round(share * count):,} of {counted(count, 'step')} ({share:.0%})."
    is_by_norm = not _only_kind_of_call(record, lambda site: site.limits in ("value", "ratio"))
    # A share of less than one step would be an interpolation, and no advice.
    if is_by_norm and count >= 10 and summary["percentiles"]["90"]:
        one_percent = f", and {highest} would clip 1%" if count >= 100 else ""
        line += f" A limit of {high} would clip 10%{one_percent}."
    yield line
    module = largest_module(record) if is_by_norm and share > 0.5 else None
    if module is not None:
        yield from wrapped(
            f"Most of the norm is in {printable(module.name)}: a median of {figure(module.norm)}, beside "
            f"{figure(module.next_norm)} in {printable(module.next_name)}."
        )


def _only_kind_of_call(record: Record, is_of_kind: Callable[[CallSite], bool]) -> bool:
    """Whether there are calls with a limit, and all are of this kind."""
    sites = [site for pattern in record.files[0].patterns for site in pattern.sites]
    return any(map(is_of_kind, sites)) and all(is_of_kind(site) for site in sites if site.fate == Fate.RECEIVED)


def _about_nonfinite(steps: list[dict[str, Any]], last_step: int) -> Iterator[str]:
    broken = [each for each in steps if not each["scaled"]]
    if broken:
        yield f"  Not finite, in {counted(len(broken), 'step')}:"
        for each in broken[:_SHOWN]:
            yield from wrapped(f"Step {each['step']:,}{_blame(each, 3)}", "    ")
    overflows = [each for each in steps if each["scaled"]]
    if overflows:
        end = " The last step is among them." if steps[-1]["step"] == last_step and steps[-1]["scaled"] else ""
        yield f"  Under a loss scaler, {counted(len(overflows), 'step')} overflowed, which may be routine.{end}"


def _blame(step: dict[str, Any], most: int) -> str:
    where = f", in {listed([*map(spoken, step['parameters'])], most)}" if step["parameters"] else ""
    origin = f", from {rank_list(step['ranks'])}" if step["ranks"] else ""
    return f"{where}{origin}."


def _explained(record: Record, step: int) -> list[str]:
    try:
        is_known = all(
            one.norm >= 0 or math.isnan(one.norm) for one in record.ranks_at(index_of(record.snapshot, step))
        )
    except MissingStep:
        return []
    return record.history.explain(step, by_rank=is_known).splitlines()


def _save(pictures: list[Any], path: Path) -> list[Path]:
    """Further records of the launch get a number behind the name."""
    if not pictures:
        raise ValueError("The latest launch has no step to draw.")
    paths = [path.with_stem(f"{path.stem}-{number + 1}") if number else path for number in range(len(pictures))]
    for picture, each in zip(pictures, paths, strict=True):
        picture.savefig(each, dpi=120, format=each.suffix[1:] or "png")
    return paths
