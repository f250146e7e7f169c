"""Compile the Triton kernels for sm_80 and sm_90, with the arguments of real launches, and read their PTX."""

import itertools
import math
import re
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from distclip._kernels.triton import addresses, kernels, tiling
from distclip._kernels.triton.launcher import Launcher

HALF = torch.tensor(0.5, dtype=torch.float64)
CALLS = [  # the form, the call, and how many aligned loops load and store in its kernel
    (1, lambda launcher: launcher.sum_of_powers(2.0), 1, 0),
    (1, lambda launcher: launcher.sum_of_powers(1.0), 1, 0),
    (1, lambda launcher: launcher.sum_of_powers(math.inf), 1, 0),
    (1, lambda launcher: launcher.square_and_excess(0.5), 1, 0),
    (1, lambda launcher: launcher.read_units(HALF.repeat(1), math.inf), 1, 0),
    (2, lambda launcher: launcher.read_units(HALF.repeat(2), 2.0), 4, 0),
    (1, lambda launcher: launcher.scale_(HALF), 1, 1),
    (1, lambda launcher: launcher.scale_units_(HALF.bfloat16().repeat(1)), 1, 1),
    (2, lambda launcher: launcher.scale_units_(HALF.repeat(2)), 4, 4),
    (1, lambda launcher: launcher.clamp_(0.5, None), 1, 1),
    (1, lambda launcher: launcher.clamp_(0.5, HALF.bool()), 1, 1),
]


class Compiler(Launcher):
    """Compiles where it would launch."""

    def _run(self, name, programs, arguments, warps):
        kernel = getattr(kernels, name).warmup(*arguments, grid=(programs,), num_warps=warps)
        self.code = {**getattr(self, "code", {}), name: kernel.asm["ptx"]}


def pretend(capability):
    """All that Triton asks its driver before it compiles."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )


def main():
    compiled, dtypes = set(), itertools.cycle(kernels.TYPES)  # Each call gets two of the three, to keep this quick.
    for (form, call, loads, stores), capability in itertools.product(CALLS, (80, 90)):
        pretend(capability)
        tensors = [torch.zeros(2, 2 * tiling.CHUNK, dtype=next(dtypes))]
        compiler = Compiler(tensors, addresses.table_of(tensors, (form,), (0,)))
        call(compiler)
        for_each_loop = tiling.BLOCK * tensors[0].element_size() // 16 // (32 * kernels.WARPS)
        for name, code in compiler.code.items():
            assert f".target sm_{capability}" in code and not re.search(r"\b(atom|red)\.global", code)
            found = [len(re.findall(rf"{verb}\.global\.v4\.[bfu]32", code)) for verb in ("ld", "st")]
            assert name == "fold" or found == [loads * for_each_loop, stores * for_each_loop], (name, found)
            compiled.add(name)
    print("compiled", *sorted(compiled))


if __name__ == "__main__":
    main()
