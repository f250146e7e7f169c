"""Simulate one rank of a Llama-3-70B job: python benchmarks/scale.py

The `fake` backend's collectives carry no data and meta tensors have none, so this shows what a call sends and what
it costs the host. It shows nothing of network or kernel time.
"""

import argparse
import logging
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # older releases have no meta collectives without it
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import distclip
from processes import first_of, in_new_process

WIDTH, KEYS, HIDDEN, VOCABULARY, LAYERS, STAGES = 8192, 1024, 28672, 128256, 80, 4
# Each shape, with the dimension that tensor parallelism cuts. The norms are left out of that plan.
ATTENTION = [((WIDTH, WIDTH), 0), ((KEYS, WIDTH), 0), ((KEYS, WIDTH), 0), ((WIDTH, WIDTH), 1), ((WIDTH,), None)]
MLP = [((HIDDEN, WIDTH), 0), ((HIDDEN, WIDTH), 0), ((WIDTH, HIDDEN), 1), ((WIDTH,), None)]
EMBEDDING, HEAD = [((VOCABULARY, WIDTH), 0)], [((WIDTH,), None), ((VOCABULARY, WIDTH), 0)]
LAYOUTS = ["FSDP2", "HSDP", "FSDP2 + TP + PP"]


class Observer(TorchDispatchMode):
    """Counts collectives and their bytes, and the time in meta kernels, which are Python and stand for nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []
        self.kernel_seconds = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # DTensor turns the call into local ones, which come back here.
        if "c10d" in func.namespace and any(
            word in func.__name__ for word in ("reduce", "gather", "broadcast", "to_all")
        ):
            self.sizes.append(sum(leaf.nbytes for leaf in tree_leaves(args) if isinstance(leaf, Tensor)))
        start = time.perf_counter()
        result = func(*args, **(kwargs or {}))
        self.kernel_seconds += time.perf_counter() - start
        return result


def build(layout: str, world: int, layers: int) -> tuple[list[Tensor], distclip.Topology | None]:
    """Rank 0's parameters, as the real `fully_shard` lays them out, each with a gradient."""
    blocks, tp, topology = [EMBEDDING, *[ATTENTION + MLP] * layers, HEAD], None, None
    if layout == "FSDP2":
        dp = dist.init_device_mesh("cpu", (world,))
    elif layout == "HSDP":
        dp = dist.init_device_mesh("cpu", (world // 8, 8), mesh_dim_names=("replica", "shard"))
    else:
        grid = dist.init_device_mesh("cpu", (STAGES, world // STAGES // 8, 8), mesh_dim_names=("pp", "dp", "tp"))
        blocks, dp, tp, topology = blocks[: 1 + layers // STAGES], grid["dp"], grid["tp"], distclip.Topology(grid["pp"])
    params = []
    for block in blocks:
        module = nn.Module()
        for index, (shape, dim) in enumerate(block):
            tensor = torch.empty(shape, device="meta")
            tensor = tensor if tp is None or dim is None else distribute_tensor(tensor, tp, [Shard(dim)])
            module.register_parameter(f"p{index}", nn.Parameter(tensor))
        params += fully_shard(module, mesh=dp).parameters()
    for param in params:
        param.grad = torch.empty_like(param)
    return params, topology


def torch_clip(params: list[Tensor], topology: distclip.Topology | None, stages: Any) -> None:
    """torch's own call. Where it cannot serve, the usual repair: a norm for each mesh, then a sum over the stages."""
    if topology is None:
        nn.utils.clip_grad_norm_(params, 1.0).full_tensor()
        return
    by_mesh: dict[Any, list[Tensor]] = {}
    for param in params:
        by_mesh.setdefault(param.device_mesh, []).append(param)
    norms = [nn.utils.get_total_norm([param.grad for param in alike]).full_tensor() for alike in by_mesh.values()]
    dist.all_reduce(square := torch.stack(norms).square().sum(), group=stages)
    for alike in by_mesh.values():
        nn.utils.clip_grads_with_norm_(alike, 1.0, square.sqrt())


def observe(call: Callable[[], object], rounds: int) -> tuple[int, int, float]:
    """The collectives of a call, their bytes, and its median milliseconds on the host outside kernels."""
    times = []
    for _ in range(1 + rounds):
        with Observer() as observer:
            start = time.perf_counter()
            call()
            times.append(1000 * (time.perf_counter() - start - observer.kernel_seconds))
    return len(observer.sizes), sum(observer.sizes), statistics.median(times[1:])


def simulate(layout: str, world: int, layers: int = LAYERS, rounds: int = 5) -> dict[str, tuple[int, int, float]]:
    logging.disable(logging.WARNING)  # DTensor's advice on torch's two all-reduces
    with first_of(world):
        params, topology = build(layout, world, layers)
        stages = topology and dist.new_group(list(range(0, world, world // STAGES)))
        return {
            "distclip": observe(lambda: distclip.clip_grad_norm_(params, 1.0, topology=topology), rounds),
            "torch": observe(lambda: torch_clip(params, topology, stages), rounds),
        }


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    columns = [f"{who}: {what}" for who in ("distclip", "torch") for what in ("collectives", "bytes", "host ms")]
    print(f"| Layout | Ranks | {' | '.join(columns)} |\n" + "| --- " * 8 + "|")
    for layout in LAYOUTS:
        for world in (64, 512, 4096):
            results = in_new_process(simulate, layout, world)
            cells = [f"{count} | {size:,} | {milliseconds:.1f}" for count, size, milliseconds in results.values()]
            print(f"| {layout} | {world:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
