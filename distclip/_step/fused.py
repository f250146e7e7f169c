"""Hand a skip to a fused optimizer's kernel, so that the host need not wait for the device."""

from __future__ import annotations

from torch import Tensor
from torch.optim import SGD, Optimizer

from distclip._kernels import on_host
from distclip._layout import dtensor
from distclip._step.optimizers import parameters_of
from distclip._torch import amp


def skips_by_itself(optimizer: Optimizer, skip: Tensor) -> bool:
    has_no_value = skip.is_meta or type(skip) is not Tensor  # Then the host cannot decide.
    if on_host(skip) or not amp.takes_overflow_flag(optimizer, even_a_subclass=has_no_value):
        return False
    if _would_be_stale(skip, optimizer):
        return False
    # A skipped first step would leave state behind that was never filled: fused SGD's momentum is uninitialised.
    return all(
        param.grad is None or optimizer.state.get(param)
        for group in optimizer.param_groups
        if not (isinstance(optimizer, SGD) and group["momentum"] == 0)
        for param in group["params"]
    )


class KernelFlag:
    """A context for one step. A flag from a scaler, or from a wrapper around this one, stays in force."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._attributes = vars(optimizer)
        self._is_set = False
        self._theirs = self._attributes.get("found_inf")
        if isinstance(self._theirs, Tensor) and _would_be_stale(self._theirs, optimizer):
            self._theirs = dtensor.local(self._theirs).cpu()
            self._attributes["found_inf"] = self._theirs

    def set(self, skip: Tensor) -> None:
        if self._theirs is not None:
            skip = skip | (dtensor.local(self._theirs).to(skip.device) > 0).any()
        self._attributes["found_inf"] = skip.float()
        self._is_set = True

    def __enter__(self) -> KernelFlag:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_set and self._theirs is None:
            del self._attributes["found_inf"]
        elif self._is_set:
            self._attributes["found_inf"] = self._theirs


def _would_be_stale(flag: Tensor, optimizer: Optimizer) -> bool:
    """Fused kernels copy the flag to each parameter's device without waiting, so on the CPU they may read it early."""
    return not flag.is_cpu and any(param.is_cpu for param in parameters_of(optimizer))
