"""The rows of the speed table, and who competes in each."""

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

    def __str__(self) -> str:
        return f"{self.model}{' in bfloat16' * (self.dtype == torch.bfloat16)}, {self.operation}"


CASES = [
    Case("many", "clipped"),
    Case("many", "clipped, from the module"),
    Case("many", "AGC"),
    Case("GPT-2", "below the limit"),
    Case("GPT-2", "clipped"),
    Case("GPT-2", "inf norm, below the limit"),
    Case("GPT-2", "inf norm, clipped"),
    Case("GPT-2", "value"),
    Case("GPT-2", "below the limit", torch.bfloat16),
    Case("GPT-2", "clipped", torch.bfloat16),
]


def changes_gradients(case: Case) -> bool:
    return "below the limit" not in case.operation


def contenders(case: Case, model: nn.Module, layout: str) -> dict[str, Callable[[], object]]:
    """`torch` is the baseline: its default call, FSDP1's own method, or for AGC, which it lacks, a loop."""
    params = list(model.parameters())
    # Gradients are standard normal, so the limits below bite unless the row says otherwise.
    given = model.parameters if "module" in case.operation else lambda: params
    ours = model if "module" in case.operation or layout == "FSDP1" else params
    if case.operation == "AGC":
        rule, found = distclip.AGC(0.5), {"distclip": lambda: distclip.clip_grad_agc_(ours, 0.5)}
        found["torch"] = lambda: _agc_loop(params, 0.5)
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
    return found | {"Clipper": distclip.Clipper(ours, rule).clip}


def floor(case: Case, params: list[Tensor]) -> Callable[[], None]:
    """The memory traffic alone, on one flat buffer as large as this rank's gradients."""
    # Viewed as float32 whatever the dtype, so that no conversion counts as traffic.
    size = sum(local(param).nbytes for param in params) // 4
    grads = torch.ones(size, device=local(params[0]).device)
    reads = {"value": [], "AGC": [grads, grads.clone()]}.get(case.operation, [grads])

    def move() -> None:
        for buffer in reads:
            buffer.dot(buffer)
        if changes_gradients(case):
            grads.neg_()

    return move


def _plain(norm: Tensor) -> Tensor:
    return norm.full_tensor() if isinstance(norm, DTensor) else norm


@torch.no_grad()
def _agc_loop(params: list[Tensor], clip: float) -> None:
    for param in params:
        ratio = param.grad.norm() / (param.norm().clamp(min=1e-3) * clip)
        param.grad.mul_(ratio.clamp(min=1).reciprocal())
