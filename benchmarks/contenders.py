"""The rows of the speed tables, and who competes in each."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

import distclip
from shapes import local

try:
    from torchtitan.distributed.utils import clip_grad_norm_ as titan_clip
except ImportError:
    titan_clip = None


class Case(NamedTuple):
    model: str
    operation: str
    dtype: torch.dtype = torch.float32
    apart: bool = False  # Each gradient has a buffer of its own, where FSDP2 leaves one for each block.

    def __str__(self) -> str:
        model = self.model + " in bfloat16" * (self.dtype == torch.bfloat16)
        return f"{model}, {self.operation}{', gradients apart' * self.apart}"


CASES = [
    Case("many", "clipped"),
    Case("many", "clipped, from the module"),
    Case("many", "AGC"),
    Case("many", "clipped", apart=True),
    Case("GPT-2", "below the limit"),
    Case("GPT-2", "clipped"),
    Case("GPT-2", "inf norm, below the limit"),
    Case("GPT-2", "inf norm, clipped"),
    Case("GPT-2", "value"),
    Case("GPT-2", "below the limit", torch.bfloat16),
    Case("GPT-2", "clipped", torch.bfloat16),
]
JOB_OPERATIONS = ["below the limit", "clipped", "value", "AGC", "unit-wise AGC"]
COMPILED = "torch, compiled"
Calls = dict[str, Callable[[], object]]


def changes_gradients(case: Case) -> bool:
    return "below the limit" not in case.operation


def contenders(case: Case, model: nn.Module, layout: str, compiled: bool = False) -> Calls:
    """`torch` is the baseline: its default call, FSDP1's own method, or for AGC, which it lacks, a loop."""
    params = list(model.parameters())
    # Gradients are standard normal, so the limits below bite unless the row says otherwise.
    given = model.parameters if "module" in case.operation else lambda: params
    ours = model if "module" in case.operation or layout == "FSDP1" else params
    if "AGC" in case.operation:
        unitwise = "unit-wise" in case.operation
        rule = distclip.AGC(0.5, unitwise=unitwise)
        found = {"distclip": lambda: distclip.clip_grad_agc_(ours, 0.5, unitwise=unitwise)}
        found["torch"] = lambda: _agc_loop(params, 0.5, unitwise)
    elif case.operation == "value":
        rule, found = distclip.Value(0.5), {"distclip": lambda: distclip.clip_grad_value_(ours, 0.5)}
        found["torch"] = lambda: nn.utils.clip_grad_value_(params, 0.5)
        found["torch, foreach"] = lambda: nn.utils.clip_grad_value_(params, 0.5, foreach=True)
    else:
        limit, order = 1.0 if changes_gradients(case) else 1e9, math.inf if "inf norm" in case.operation else 2.0
        rule, found = distclip.Norm(limit, order), {"distclip": lambda: distclip.clip_grad_norm_(ours, limit, order)}
        if layout == "FSDP1":
            found["torch"] = lambda: model.clip_grad_norm_(limit, order)
        else:
            found["torch"] = lambda: _plain(nn.utils.clip_grad_norm_(given(), limit, order))
            found["torch, foreach"] = lambda: _plain(nn.utils.clip_grad_norm_(given(), limit, order, foreach=True))
            if titan_clip is not None:
                found["torchtitan"] = lambda: titan_clip(given(), limit, order, foreach=True)
    if compiled and "AGC" not in case.operation and layout != "FSDP1":
        torch.compiler.reset()  # Rows share their code, and would use up its recompilations.
        # A broken graph would time uncompiled code under this name.
        found[COMPILED] = torch.compile(found["torch"], fullgraph=True, dynamic=False)
    return found | {"Clipper": distclip.Clipper(ours, rule).clip}


def two_norms(model: nn.Module, limit: float) -> distclip.Groups:
    """The matrices and the rest, which alternate through the model as they do under Muon."""
    matrices = [param for param in model.parameters() if param.ndim > 1]
    return distclip.Groups({"matrices": (matrices, distclip.Norm(limit))}, rest=distclip.Norm(limit))


def floor(case: Case, params: list[Tensor]) -> Callable[[], None]:
    """The memory traffic alone, on one flat buffer as large as this rank's gradients."""
    # Viewed as float32 whatever the dtype, so that no conversion counts as traffic.
    size = sum(local(param).nbytes for param in params) // 4
    grads = torch.ones(size, device=local(params[0]).device)
    reads = [grads, grads.clone()] if "AGC" in case.operation else [] if case.operation == "value" else [grads]

    def move() -> None:
        for buffer in reads:
            buffer.dot(buffer)
        if changes_gradients(case):
            grads.neg_()

    return move


def _plain(norm: Tensor) -> Tensor:
    return norm.full_tensor() if isinstance(norm, DTensor) else norm


@torch.no_grad()
def _agc_loop(params: list[Tensor], clip: float, unitwise: bool) -> None:
    for param in params:
        units = {"dim": tuple(range(1, param.ndim)), "keepdim": True} if unitwise and param.ndim > 1 else {}
        allowed = param.norm(**units).clamp(min=1e-3) * clip
        param.grad.mul_(allowed.div(param.grad.norm(**units)).clamp(max=1))
