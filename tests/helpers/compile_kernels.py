"""Compile the Triton kernels for sm_80 and sm_90, which needs no GPU, and read their PTX."""

import itertools
import re

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from distclip._kernels.triton import kernels, plans

POINTERS = dict(addresses="*i64", entries="*i64", owners="*i32", partials="*fp64", powers="*fp64", only_if="*u1")
SIGNATURE = POINTERS | dict(factors="*fp64", bound="fp32")
VARIANTS = [  # the kernel, its constants, and its aligned loops that load and that store
    ("read", dict(bound=None, ORDER=2), 1, 0),
    ("read", dict(bound=None, ORDER=1), 1, 0),
    ("read", dict(bound=None, ORDER=0), 1, 0),
    ("read", dict(ORDER=2), 1, 0),
    ("read_units", dict(ROWS=False, ORDER=0), 1, 0),
    ("read_units", dict(ROWS=True, ORDER=2), 4, 0),
    ("scale", dict(ROUND=False), 1, 1),
    ("scale_units", dict(ROWS=False, ROUND=True), 1, 1),
    ("scale_units", dict(ROWS=True, ROUND=False), 4, 4),
    ("clamp", {}, 1, 1),
    ("clamp", dict(only_if=None), 1, 1),
]


def ptx(name, constants, capability, warps):
    kernel = getattr(kernels, name)
    signature = {
        argument: "constexpr" if argument in constants else SIGNATURE[argument] for argument in kernel.arg_names
    }
    target = GPUTarget("cuda", capability, 32)
    return triton.compile(ASTSource(kernel, signature, constants), target, {"num_warps": warps}).asm["ptx"]


def main():
    types = itertools.cycle(kernels.TYPES.values())  # Each variant gets two of the three, to keep this quick.
    for (name, constants, loads, stores), capability in itertools.product(VARIANTS, (80, 90)):
        kind = next(types)
        code = ptx(name, constants | {"TYPE": kind}, capability, kernels.WARPS)
        for_each_loop = plans.BLOCK * kind.primitive_bitwidth // 128 // (32 * kernels.WARPS)
        found = [len(re.findall(rf"{verb}\.global\.v4\.[bfu]32", code)) for verb in ("ld", "st")]
        assert found == [loads * for_each_loop, stores * for_each_loop], (name, constants, kind, found)
        assert not re.search(r"\b(atom|red)\.global", code)
    for largest, capability in itertools.product((False, True), (80, 90)):
        assert f".target sm_{capability}" in ptx("fold", {"LARGEST": largest}, capability, kernels.FOLD_WARPS)
    print("compiled")


if __name__ == "__main__":
    main()
