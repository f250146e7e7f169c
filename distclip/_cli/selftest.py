"""`distclip selftest`: whether the kernels are right on this machine, and whether Triton's are the quicker ones."""

from __future__ import annotations

import torch

from distclip._kernels.interface import BackEnd
from distclip._selftest.machine import Machine, this_machine
from distclip._selftest.results import checks_by_group, first_failure
from distclip._selftest.times import advice_from, gpt2_gradients, time_cases


def main() -> int:
    machine = this_machine()
    print(machine.description, end="\n\n", flush=True)
    for kind in machine.kinds:
        if failure := _first_failure(kind, machine.device):
            print(f"FAILED: {failure}")
            print(f"Do not set DISTCLIP_KERNELS=triton or trust the {kind.name} kernels here, and please report this.")
            return 1
    times = _time(machine)
    print(f"\n{machine.advice or advice_from(times)}")
    return 0


def _first_failure(kind: type[BackEnd], device: torch.device) -> str | None:
    for group, checks in checks_by_group(kind, device).items():
        if failure := first_failure(checks, device):
            return f"{kind.name} kernels, {group}, {failure}"
        print(f"{kind.name} kernels, {group}: all {len(checks)} checks pass", flush=True)
    return None


def _time(machine: Machine) -> list[dict[str, float]]:
    """Print a table of median times, and return its rows."""
    buffer, params = gpt2_gradients(machine.memory, machine.device)
    columns = ["torch", *[kind.name for kind in reversed(machine.kinds)], "floor"]
    print(f"\nMilliseconds for {len(params)} float32 gradients after GPT-2's shapes, {buffer.nbytes / 2**20:.2f} MiB.")
    print("The floor is the memory traffic alone, on one tensor.")
    print(f"{'':34}" + "".join(f"{column:>10}" for column in columns))
    table = []
    for label, seconds in time_cases(buffer, params, machine.kinds):
        table.append(seconds)
        print(f"{label:34}" + "".join(f"{1000 * seconds[column]:10.3f}" for column in columns), flush=True)
    return table
