"""The host's time for each call of the GPU benchmark, found without a GPU: python benchmarks/host.py

The Triton back end runs on tiny CPU tensors, as many as the model has, and its launches are counted and dropped.
So this leaves out what a launch costs, and torch's operations are its CPU ones. The function's unsharded norms are
torch's, which on CPU loop over the tensors. It shows where Python grows; it does not predict a time on a GPU.
"""

import argparse
import os
import time
from unittest import mock

import torch

import distclip
from contenders import JOB_OPERATIONS, Case, contenders
from distclip._kernels.triton.launcher import Launcher
from processes import first_of, in_new_process
from shapes import JOBS, share
from tables import markdown

# With no kernel to write them, "clipped" takes the same path as "below the limit".
OPERATIONS = [operation for operation in JOB_OPERATIONS if operation != "clipped"]


def time_model(name: str, rounds: int) -> list[list[str]]:
    job, lines, launches = JOBS[name], [], []
    torch.set_num_threads(1)
    distclip.get_total_norm(torch.ones(1, dtype=job.dtype))  # The check on first use needs real launches.
    stubs = {
        "_run": lambda self, kernel, *_: launches.append(kernel),
        "_empty": lambda self, *shape: torch.zeros(shape, dtype=torch.float64),  # Stale memory might hold a NaN.
    }
    with first_of(job.ranks), mock.patch.multiple(Launcher, **stubs):
        model = share(job, torch.device("cpu"), shrink=1000)
        for operation in OPERATIONS:
            calls, cells = contenders(Case(name, operation), model, "FSDP2" if job.ranks > 1 else "plain"), []
            for call in (calls["distclip"], calls["Clipper"]):
                times = []
                for _ in range(1 + rounds):
                    launches.clear()
                    start = time.thread_time()
                    call()
                    times.append(1000 * (time.thread_time() - start))
                cells += [f"{min(times[1:]):.2f}", str(len(launches))]
            lines.append([name, f"{len(model):,}", operation, *cells])
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=30, help="calls, of which the quickest counts")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more")
    os.environ.update(TRITON_INTERPRET="1", DISTCLIP_KERNELS="triton", CUDA_VISIBLE_DEVICES="")
    lines = [line for name in args.models for line in in_new_process(time_model, name, args.rounds)]
    columns = [f"{who}: {what}" for who in ("distclip", "Clipper") for what in ("host ms", "launches")]
    print(markdown(["Model", "Tensors", "Case", *columns], lines), end="")


if __name__ == "__main__":
    main()
