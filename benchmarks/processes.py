"""Start a benchmark script's ranks, and join them from inside."""

import os
import socket
import subprocess
import sys
import time

import torch
import torch.distributed as dist


def launch(ranks: int, *arguments: object, **variables: str) -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--master-port={port}", f"--nproc-per-node={ranks}"]
    subprocess.run([*torchrun, "--", *map(str, arguments)], check=True, env=os.environ | variables)


def join() -> torch.device:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


def leave() -> None:
    dist.destroy_process_group()
    time.sleep(0.2)  # Gloo's threads must free their last tensors before Python shuts down.


def default_ranks() -> int:
    return torch.cuda.device_count() or 2
