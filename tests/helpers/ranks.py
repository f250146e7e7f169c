"""Run a function on several real processes, with a deadline.

Ranks are forked from a server that has imported torch but never used it. That is quick, and safe whatever threads or
devices the test process has started.
"""

import functools
import gc
import importlib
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
_INHERITED = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))  # such as the oldest frameworks
os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([*SEARCH_PATH, *_INHERITED]))
_CONTEXT = multiprocessing.get_context("forkserver")
# The warnings that a rank may give, by the start of their text. All are other projects'; any other fails the test.
EXPECTED_WARNINGS = [
    r"barrier\(\): using the device under current context",
    "No device id is provided via `init_process_group` or `barrier",
    r"`torch.jit.\w+` is deprecated",
    "The `NO_SHARD` sharding strategy is deprecated",
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    r"You are trying to `self.log\(\)` but `Trainer\(barebones=True\)`",
    "`training_step` returned `None`",
    "The 'train_dataloader' does not have many workers",
    "GPU available but not used",
    "TypedStorage is deprecated",
    "FSDP2-wrapped module .* returned a view tensor",
    "The number of training batches .* is smaller than the logging interval",
    "Starting from v1.9.0, `tensorboardX` has been removed",
    "Deallocating Tensor that still has live PyObject references",  # torch 2.9, when it collects a wrapped model
    "Conversion of an array with ndim > 0 to a scalar",  # the interpreter of Triton 3.5
]


def preload(*modules):
    """Have the server import `modules` once for all ranks. This counts only before the first `run`."""
    _CONTEXT.set_forkserver_preload(["torch._dynamo", "torch.distributed.checkpoint", "distclip", "ranks", *modules])


preload()


def device():
    """The device of the rank that asks."""
    return torch.device("cuda", torch.cuda.current_device()) if dist.get_backend() == "nccl" else torch.device("cpu")


def mesh(**sizes):
    return init_device_mesh(device().type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def gathered(item):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, item)
    return everyone


def _join(rank, world, backend, folder, group_seconds):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    if backend == "nccl":
        cards = torch.cuda.device_count()
        if cards < world:  # NCCL lets ranks share a card only if each takes itself for another host.
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
            os.environ["LOCAL_RANK"] = str(rank % cards)
        torch.cuda.set_device(rank % cards)
    store, timeout = (folder / "store").as_uri(), timedelta(seconds=group_seconds)
    dist.init_process_group(backend, init_method=store, rank=rank, world_size=world, timeout=timeout)
    assert dist.get_world_size() == world


def _without_stray_warnings(function, args):
    # Recorded and not raised: an exception would change what the code does, and could be caught.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for message in EXPECTED_WARNINGS:
            warnings.filterwarnings("ignore", message)
        result = function(*args)
    stray = sorted({f"{each.filename}:{each.lineno}: {each.category.__name__}: {each.message}" for each in caught})
    assert not stray, "The test's checks passed, but with stray warnings:\n" + "\n".join(stray)
    return result


def _main(function, args, rank, world, backend, folder, group_seconds):
    torch.set_num_threads(1)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Otherwise accelerate sets its own number, and warns.
    gc.freeze()
    logging.disable(logging.WARNING)
    try:
        _join(rank, world, backend, folder, group_seconds)
        torch.manual_seed(0)
        (folder / f"result{rank}").write_bytes(pickle.dumps(_without_stray_warnings(function, args)))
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


def _undecorated(module, name, arguments, variables):
    os.environ.update(variables)
    getattr(importlib.import_module(module), name).__wrapped__(**arguments)


def on_ranks(world, **variables):
    """Make a test's body run on `world` ranks, with these environment variables, and on its `backend` if it has one."""

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            backend = arguments.get("backend", "gloo")
            run(world, _undecorated, body.__module__, body.__name__, arguments, variables, backend=backend)

        return test

    return decorate


# What the frameworks' launchers set for two processes on CPU. The group exists already, so no port is opened.
in_cpu_job = on_ranks(
    2, ACCELERATE_USE_CPU="true", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0"
)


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
