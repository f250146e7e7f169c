"""Joining and leaving a torchrun job."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist


@contextmanager
def joined() -> Iterator[torch.device]:
    """Use NCCL if this machine has a GPU for each of its ranks, else Gloo on CPU. Gives this rank's device."""
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo")
    yield device
    leave()


def leave() -> None:
    dist.barrier()
    dist.destroy_process_group()
    # A mesh keeps Gloo's threads alive, and one that frees its last tensor while Python shuts down aborts the process.
    time.sleep(0.2)


def torchrun_command(ranks: int) -> list[str]:
    """Arguments for Python that start ranks on this machine alone, on a free port."""
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return ["-m", "torch.distributed.run", *local, f"--nproc-per-node={ranks}"]
