"""Run a function on several real processes, with a deadline.

Ranks are forked from a server that has imported torch but never used it. That is quick, and safe whatever threads or
devices the test process has started.
"""

import gc
import logging
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
SEARCH_PATH = [str(ROOT / folder) for folder in ("", "tests/helpers", "examples", "benchmarks")]
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
os.environ["PYTHONPATH"] = os.pathsep.join(SEARCH_PATH)
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch._dynamo", "torch.distributed.checkpoint", "distclip", "ranks"])


def device():
    """The device of the rank that asks."""
    return torch.device("cuda", torch.cuda.current_device()) if dist.get_backend() == "nccl" else torch.device("cpu")


def mesh(**sizes):
    return init_device_mesh(device().type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def gathered(item):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, item)
    return everyone


def _main(function, args, rank, world, backend, folder, group_seconds):
    torch.set_num_threads(1)
    gc.freeze()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    try:
        if backend == "nccl":
            torch.cuda.set_device(rank)
        store, timeout = (folder / "store").as_uri(), timedelta(seconds=group_seconds)
        dist.init_process_group(backend, init_method=store, rank=rank, world_size=world, timeout=timeout)
        assert dist.get_world_size() == world
        torch.manual_seed(0)
        (folder / f"result{rank}").write_bytes(pickle.dumps(function(*args)))
    except BaseException:
        (folder / f"fault{rank}").write_text(f"Rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    # Leaving early would close connections that a slower peer is still reading.
    (folder / f"done{rank}").touch()
    while len(list(folder.glob("done*"))) < world and time.monotonic() < float((folder / "deadline").read_text()):
        time.sleep(0.005)
    os._exit(0)


def run(world, function, *args, backend="gloo", seconds=180, group_seconds=None, dying=()):
    """Return each rank's result of `function(*args)`. The ranks in `dying` are expected to exit on their own."""
    if backend == "nccl" and torch.cuda.device_count() < world:
        pytest.skip(f"needs {world} GPUs")
    with tempfile.TemporaryDirectory() as name:
        folder, deadline = Path(name), time.monotonic() + seconds
        (folder / "deadline").write_text(str(deadline))
        for rank in dying:
            (folder / f"done{rank}").touch()
        processes = [
            _CONTEXT.Process(
                target=_main, args=(function, args, rank, world, backend, folder, group_seconds or min(60, seconds))
            )
            for rank in range(world)
        ]
        for process in processes:
            process.start()
        survivors = [process for rank, process in enumerate(processes) if rank not in dying]
        while (running := [p.sentinel for p in survivors if p.exitcode is None]) and time.monotonic() < deadline:
            if any(process.exitcode for process in survivors):
                break
            wait(running, 1)
        codes = [process.exitcode for process in survivors]
        for process in processes:
            process.kill()
            process.join()
        faults = [path.read_text() for path in sorted(folder.glob("fault*"), key=lambda path: path.stat().st_mtime_ns)]
        if faults or any(code != 0 for code in codes):
            pytest.fail("\n".join(faults) or f"Ranks hung or crashed; exit codes {codes}", pytrace=False)
        return [None if r in dying else pickle.loads((folder / f"result{r}").read_bytes()) for r in range(world)]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def start(*words, cwd=ROOT, **variables):
    """Start a program on the CPU, as a user would from a shell."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""} | variables
    return subprocess.Popen(
        [str(word) for word in words], cwd=cwd, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def finish(process, seconds=400, status=0):
    """Return a started program's output, or fail with it."""
    try:
        output, _ = process.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        process.terminate()  # torchrun passes the signal on to its workers
        pytest.fail(f"Timed out:\n{process.communicate(timeout=60)[0]}")
    assert process.returncode == status, output
    return output


def command(*words, status=0, **options):
    return finish(start(*words, **options), status=status)


def torchrun(world, *words, **options):
    return command("torchrun", f"--master-port={free_port()}", f"--nproc-per-node={world}", *words, **options)
