"""Start a benchmark script's ranks, and join them from inside."""

import multiprocessing
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore


def launch(ranks: int, *arguments: object, **variables: str) -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--master-port={port}", f"--nproc-per-node={ranks}"]
    subprocess.run([*torchrun, "--", *map(str, arguments)], check=True, env=os.environ | variables)


def join() -> torch.device:
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl", device_id=device)
    return device


@contextmanager
def first_of(ranks: int) -> Iterator[None]:
    """Be rank 0 of a job on the `fake` backend, whose collectives send nothing."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    """Each job needs its own, because torch's DTensor caches outlive the groups that they name."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def leave() -> None:
    dist.destroy_process_group()
    time.sleep(0.2)  # Gloo's threads must free their last tensors before Python shuts down.


def default_ranks() -> int:
    return torch.cuda.device_count() or 2
