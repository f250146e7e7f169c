"""Time distclip beside torch and torchtitan, and write a table, JSON and a plot. --gpu --help lists the GPU's flags."""

import argparse
import json
import os
import tempfile
from pathlib import Path

import torch
from matplotlib.figure import Figure

from processes import default_ranks, launch
from shapes import MODELS
from tables import Rows, hardware, speed_up, table


def plot(results: dict[str, Rows], title: str) -> Figure:
    cases = list(dict.fromkeys(case for rows in results.values() for case in rows))
    figure = Figure(figsize=(9, 2 + 0.7 * len(cases)), layout="constrained")
    axes, height = figure.subplots(), 0.85 / len(results)
    for index, (name, rows) in enumerate(results.items()):
        places = [cases.index(case) + (index + 0.5) * height - 0.425 for case in rows]
        ratios = [speed_up(row) for row in rows.values()]
        bars = axes.barh(places, [ratio - 1 for ratio in ratios], height, left=1, label=name)
        axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="torch's median time over distclip's (right of 1: distclip is faster)", title=title)
    axes.set_xlim(0.45, 1.5 * axes.get_xlim()[1])
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(cases)), cases)
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="launch/benchmark.sh", description=__doc__)
    parser.add_argument("--ranks", type=int, default=default_ranks())
    parser.add_argument("--rounds", type=int, default=11, help="timed calls of each contender, 2 or more")
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    layouts = ["FSDP2", "plain", "threads", "FSDP1"]
    parser.add_argument("--layouts", nargs="+", choices=layouts, default=layouts)
    compiling = {"action": argparse.BooleanOptionalAction, "default": torch.cuda.is_available()}
    parser.add_argument("--compile", **compiling, help="time torch's call compiled too; default: on a GPU")
    parser.add_argument("--output", type=Path, default=Path("outputs/benchmark"), help="a folder")
    args = parser.parse_args()
    if args.rounds < 2 or args.ranks < 1:
        parser.error("a spread needs 2 or more --rounds, on 1 or more --ranks")
    args.output.mkdir(parents=True, exist_ok=True)

    results: dict[str, Rows] = {}
    for layout in args.layouts:
        if layout == "threads" and torch.cuda.is_available():
            continue
        ranks = args.ranks if "FSDP" in layout else 1
        threads = (os.cpu_count() or 1) if layout == "threads" else 1
        name = f"{layout}, {ranks} ranks" if "FSDP" in layout else f"One process, {threads} thread{'s' * (threads > 1)}"
        with tempfile.TemporaryDirectory() as folder:
            script, rows = Path(__file__).with_name("timing.py"), Path(folder, "rows.json")
            arguments = layout, args.rounds, ",".join(args.models), int(args.compile), rows
            launch(ranks, script, *arguments, OMP_NUM_THREADS=str(threads))
            results[name] = json.loads(rows.read_text())
        print(table(name, results[name]), flush=True)

    setting = f"{hardware()}; torch {torch.__version__}"
    header = f"Milliseconds on the slowest rank: median ± half the interquartile range. {setting}.\n"
    (args.output / "speed.md").write_text("\n".join([header, *map(table, results, results.values())]), "utf-8")
    (args.output / "speed.json").write_text(json.dumps({"setting": setting, "quartiles_ms": results}, indent=1))
    plot(results, setting).savefig(args.output / "speed.png", dpi=100)
    print(f"{header}Wrote speed.md, speed.json and speed.png to {args.output}")


if __name__ == "__main__":
    main()
