"""What a record costs to write and to read: python benchmarks/records.py [record] [run] [report] [compare]"""

import argparse
import math
import resource
import sys
import tempfile
import time
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import distclip
from distclip._cli.compare import compare
from distclip._cli.report import report
from distclip._diagnose.watch.journal import Settings
from distclip._diagnose.watch.processes import watch
from distclip._history import format
from distclip._history.writer import writer
from processes import default_ranks, in_new_process, join, launch, leave
from shapes import MODELS, build
from tables import Row, hardware, markdown, spread
from turns import take_turns

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from language_model import CONTEXT, LanguageModel

PARTS = ["record", "run", "report", "compare"]
PARAMETERS = 700
STEPS_IN_A_TURN = 5  # A turn ends by writing its steps, so that it pays for the thread's work.


def show(title: str, row: Row) -> None:
    first = next(iter(row.values()))
    lines = [
        [name, spread([each / STEPS_IN_A_TURN for each in times]), f"{times[1] / first[1]:.3f}"]
        for name, times in row.items()
    ]
    if dist.get_rank() == 0:
        print(f"### {title}; ranks: {dist.get_world_size()}; {hardware()}\n")
        print(markdown(["Step", "ms", "Over the first"], lines))


def of_a_clipper(folder: Path, rounds: int, device: torch.device) -> None:
    """The limit is never reached, which makes the step as short as it can be."""
    model = build(MODELS["GPT-2"], "plain", torch.float32, device)

    def turn(**options: object):
        clipper = distclip.Clipper(model, distclip.Norm(1e9), history=1000, **options)
        return lambda: ([clipper.clip() for _ in range(STEPS_IN_A_TURN)], writer().flush())

    show(
        "GPT-2's shapes", take_turns({"history": turn(), "record": turn(record=folder)}, rounds, device, lambda _: None)
    )


def of_run(folder: Path, rounds: int, device: torch.device, by_rank: bool) -> None:
    """Two copies of a plain script take turns, and the watcher is stopped during the first one's."""

    def script(is_watched: bool):
        model = LanguageModel(100).to(device)
        for module in (*model.blocks, model):
            fully_shard(module, mesh=dist.init_device_mesh(device.type, (dist.get_world_size(),)))
        optimizer, windows = torch.optim.AdamW(model.parameters()), torch.randint(100, (16, CONTEXT + 1), device=device)

        def turn() -> None:
            watcher.is_stopped = not is_watched
            for _ in range(STEPS_IN_A_TURN):
                optimizer.zero_grad()
                model(windows).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
            writer().flush()

        return turn

    turns = {"python": script(False)}
    watcher = watch(Settings(str(folder), by_rank, launch="benchmark", script=__file__))
    turns["distclip run" + " --no-by-rank" * (not by_rank)] = script(True)
    show("The demo's model under FSDP2", take_turns(turns, rounds, device, lambda _: None))
    if dist.get_rank() == 0:
        (history,), size = distclip.read_records(folder), next(folder.rglob("rank0-*")).stat().st_size
        print(f"Rank 0's file: {size:,} bytes for {history.next_step} steps of {len(history.norms())} parameters.\n")


def write_job(folder: Path, steps: int, ranks: int) -> None:
    """The files of a sound, fully sharded job under `run`, with a spike in its middle."""
    columns = [f"blocks.{number // 10}.weight{number % 10}" for number in range(PARAMETERS)]
    site = format.CallSite("torch.nn.utils.clip_grad_norm_", "train.py:1", ((0, PARAMETERS),), 2.0, 1e-4)
    site = site._replace(fate=format.Fate.RECEIVED)
    folder.mkdir(exist_ok=True)
    for rank in range(ranks):
        with open(folder / f"rank{rank}{format.SUFFIX}", "wb") as file:
            header = dict(kind="run", rule="The script", by_rank=True, job=folder.name, id="a", time=0)
            shards = [format.Column(name, (4096,), (0,), (), (rank,)) for name in columns]
            file.write(format.PREAMBLE + format.note(**header, process=str(rank), rank=rank, world=ranks))
            file.write(format.note(columns=shards, groups=[[*range(ranks)]], signature="a"))
            file.write(format.note(pattern=1, calls=[site]))
            usual, large = (format.floats([size] * PARAMETERS) for size in (1, 9))
            for step in range(steps):
                local = math.sqrt(PARAMETERS) * (9 if step == steps // 2 else 1)
                fields = [2, 1, 0, 0.1, 1, local, 0, 0]
                fields += format.RunFields(pattern=1, received=1 / math.sqrt(ranks), marks=format.Mark.STEPPED)
                fields += format.CallValues(
                    limit=1, norm=local * math.sqrt(ranks), local=local, loss_scale=1, clipped=True
                )
                payload = format.WIDE.pack(step, math.nan) + format.floats(fields)
                file.write(format.frame(format.ROW, payload + (large if step == steps // 2 else usual)))
            file.write(format.end(files=1))


def time_report(folder: Path, steps: int) -> tuple[float, float]:
    start = time.perf_counter()
    with redirect_stdout(StringIO()) as output:
        status = report(str(folder), None, None, False)
    assert status == 0 and f"Step {steps // 2:,}: norm" in output.getvalue()
    return time.perf_counter() - start, peak_gigabytes()


def time_compare(reference: Path, other: Path) -> tuple[float, float]:
    start = time.perf_counter()
    with redirect_stdout(StringIO()) as output:
        status = compare(str(reference), str(other), 10, 0.02, False)
    assert status == 0 and f"{PARAMETERS} parameters agree" in output.getvalue()
    return time.perf_counter() - start, peak_gigabytes()


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def job_sizes(steps: int) -> list[tuple[int, int]]:
    """The steps and the ranks of each job that is read."""
    return [(steps // 10, 1), (steps, 1), (steps // 500, 51), (steps // 500, 512)]


def of_report(steps: int) -> None:
    lines = []
    for count, ranks in job_sizes(steps):
        with tempfile.TemporaryDirectory() as name:
            write_job(Path(name), count, ranks)
            size = sum(path.stat().st_size for path in Path(name).iterdir())
            seconds, peak = in_new_process(time_report, Path(name), count)
        lines.append([f"{count:,}", str(ranks), f"{size / 1e6:,.0f}", f"{seconds:.1f}", f"{peak:.2f}"])
    print(f"### distclip report on {PARAMETERS} parameters; {hardware()}\n")
    print(markdown(["Steps", "Ranks", "Files, MB", "Seconds, after the imports", "Peak memory, GB"], lines))


def of_compare(steps: int) -> None:
    lines = []
    for count, ranks in job_sizes(steps):
        with tempfile.TemporaryDirectory() as name:
            folders = [Path(name, "reference"), Path(name, "other")]
            for folder in folders:
                write_job(folder, count, ranks)
            seconds, peak = in_new_process(time_compare, *folders)
            reports = sum(in_new_process(time_report, folder, count)[0] for folder in folders)
        lines.append([f"{count:,}", str(ranks), f"{seconds:.1f}", f"{reports:.1f}", f"{peak:.2f}"])
    print(f"### distclip compare on two records of {PARAMETERS} parameters; {hardware()}\n")
    print(markdown(["Steps", "Ranks", "Seconds, after the imports", "report on both", "Peak memory, GB"], lines))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help="default: all four")
    parser.add_argument("--rounds", type=int, default=20, help="timed turns of each contender")
    parser.add_argument("--steps", type=int, default=100_000, help="of the longest record that is read")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.folder is not None:
        (part,), device = args.parts, join()
        if part == "record":
            of_a_clipper(args.folder, args.rounds, device)
        else:
            of_run(args.folder, args.rounds, device, by_rank=part == "run")
        leave()
    elif args.rounds < 2 or args.steps < 15_000 or not set(args.parts) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}; --rounds must be 2 or more, and --steps 15000 or more")
    else:
        for part in [*["record"] * ("record" in args.parts), *["run", "run without ranks"] * ("run" in args.parts)]:
            with tempfile.TemporaryDirectory() as name:
                flags = ["--rounds", args.rounds, "--folder", name]
                launch(1 if part == "record" else default_ranks(), __file__, part, *flags, OMP_NUM_THREADS="1")
        if "report" in args.parts:
            of_report(args.steps)
        if "compare" in args.parts:
            of_compare(args.steps)
