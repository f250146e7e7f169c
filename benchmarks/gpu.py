"""Time distclip on one GPU beside torch and the memory floor, on large models, and compare with the H100 targets.

A model named like llama8b/8 is rank 0's share of an FSDP2 job on 8 ranks, on the `fake` backend, so the network is
not timed. DISTCLIP_KERNELS chooses the back end. Without a GPU, --shrink 100 makes a dry run.
"""

import argparse
import json
import logging
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import distclip
from contenders import JOB_OPERATIONS, Case, contenders, floor
from processes import first_of, in_new_process
from shapes import JOBS, local, share
from tables import hardware, table
from targets import compare
from turns import time_case

LONGEST_LOOP = 1000  # On more tensors, the loop that stands for torch's AGC takes seconds.


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="launch/benchmark.sh --gpu", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--cases", nargs="+", choices=JOB_OPERATIONS, default=JOB_OPERATIONS)
    parser.add_argument("--rounds", type=int, default=15, help="timed calls of each contender, 2 or more")
    parser.add_argument("--shrink", type=int, help="divide every side of every tensor by this")
    compiling = {"action": argparse.BooleanOptionalAction, "default": torch.cuda.is_available()}
    parser.add_argument("--compile", **compiling, help="time torch's call compiled too; default: on a GPU")
    parser.add_argument("--compile-seconds", type=int, default=120, help="give up on a compilation after this long")
    parser.add_argument("--output", type=Path, default=Path("outputs/benchmark"), help="a folder")
    args = parser.parse_args()
    if args.shrink is None:
        if not torch.cuda.is_available():
            parser.error(f"torch {torch.__version__} finds no CUDA GPU; for a dry run on CPU, pass --shrink 100")
        args.shrink = 1
    if args.rounds < 2 or min(args.shrink, args.compile_seconds) < 1:
        parser.error("--rounds must be 2 or more, and --shrink and --compile-seconds 1 or more")
    return args


def time_model(name: str, args: argparse.Namespace, record: dict[str, Any]) -> dict[str, Any]:
    """Add a model to the record, and save that after each case, so that a run which is cut off keeps what it has."""
    logging.disable(logging.WARNING)  # DTensor's advice on the loop's all-reduces
    job, device = JOBS[name], torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with first_of(job.ranks), torch.no_grad():
        model = share(job, device, args.shrink)
        params = list(model.parameters())
        entry = record["models"][name] = {
            "tensors": len(params),
            "bytes": sum(local(param).nbytes for param in params),
            "kernels": re.search("kernels: (.*)", distclip.Clipper(params, distclip.Norm(1.0)).describe())[1],
            "quartiles_ms": {},
        }
        for operation in args.cases:
            case = Case(name, operation)
            calls = contenders(case, model, "FSDP2" if job.ranks > 1 else "plain", args.compile)
            calls["floor"] = floor(case, params)
            if "AGC" in operation and len(params) > LONGEST_LOOP:
                del calls["torch"]
            entry["quartiles_ms"][operation] = time_case(case, calls, params, args.rounds, args.compile_seconds)
            (args.output / "gpu.json").write_text(json.dumps(record, indent=1))
            (args.output / "gpu.md").write_text(page(record), "utf-8")
    return record


def heading(record: dict[str, Any]) -> str:
    versions = f"torch {record['torch']}, Triton {record['triton'] or 'absent'}"
    shrunk = f" Every side of every tensor is divided by {record['shrink']}." * (record["shrink"] > 1)
    return f"Milliseconds: median ± half the interquartile range. {record['hardware']}; {versions}.{shrunk}\n"


def section(name: str, entry: dict[str, Any]) -> str:
    title = f"{name}: {entry['tensors']:,} tensors, {entry['bytes'] / 1e9:.2f} GB; kernels: {entry['kernels']}"
    return table(title, entry["quartiles_ms"], digits=2)


def verdict(record: dict[str, Any]) -> str:
    results = {name: entry["quartiles_ms"] for name, entry in record["models"].items()}
    return compare(results, judged="H100" in record["hardware"] and record["shrink"] == 1)


def page(record: dict[str, Any]) -> str:
    return "\n".join([heading(record), *map(section, record["models"], record["models"].values()), verdict(record)])


def main() -> None:
    args = parse()
    args.output.mkdir(parents=True, exist_ok=True)
    # torch's builds bring Triton under several names.
    triton = next(map(metadata.version, metadata.packages_distributions().get("triton", [])), None)
    versions = {"torch": str(torch.__version__), "cuda": torch.version.cuda, "triton": triton}
    record = {"hardware": hardware(), **versions, "shrink": args.shrink, "models": {}}
    print(heading(record), flush=True)
    for name in args.models:
        record = in_new_process(time_model, name, args, record)
        print(section(name, record["models"][name]), flush=True)
    print(f"{verdict(record)}Wrote gpu.md and gpu.json to {args.output}")


if __name__ == "__main__":
    main()
