"""A call raises here, before anything has changed, if some gradients are unreduced or are kept outside `.grad`."""

from __future__ import annotations

import sys

import torch
from torch import Tensor

from distclip._layout import dtensor
from distclip._layout.parameters import LocalParameters
from distclip._util.warnings import warn

MEGATRONS = ("main_grad", "decoupled_grad")  # Its optimizers step on them, even beside a `.grad`.
_DEEPSPEEDS = ("ds_id", "_hp_mapping")  # on the parameters of ZeRO's stage 3, and of its other stages


def refuse_unreachable(local: LocalParameters, clips: bool) -> None:
    """A call that only measures may want a rank's own gradients."""
    if torch.compiler.is_compiling():
        for name in MEGATRONS:
            if any(param.grad is None and isinstance(getattr(param, name, None), Tensor) for param in local.params):
                raise _kept_elsewhere(name)
        return
    refuse_frameworks_gradients(local)
    cause = local.unreduced(clips)
    if cause:
        raise RuntimeError(cause)


def _belongs_to_deepspeed(local: LocalParameters) -> bool:
    for name in local.marks.intersection(_DEEPSPEEDS):
        if any(param.requires_grad and name in vars(param) for param in local.params):
            return True
    engine = getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", None)
    if engine is None:
        return False
    # Stage 0 marks no parameter. But DeepSpeed keeps the names of its latest engine's, for its own messages.
    named = sys.modules["deepspeed.utils.debug"].param_names
    if named and any(param.requires_grad and param in named for param in local.params):
        return True
    engines = [module for module in local.found.modules if isinstance(module, engine)]
    return any(param.requires_grad for each in engines for param in each.parameters())


def refuse_frameworks_gradients(local: LocalParameters, before_the_pass: bool = False) -> None:
    """Before the pass, a missing `.grad` says nothing."""
    if _belongs_to_deepspeed(local):
        raise RuntimeError(
            "DeepSpeed holds these parameters' gradients and clips them in its own step, so distclip cannot. "
            "Set gradient_clipping in the DeepSpeed configuration, and read engine.get_global_grad_norm()."
        )
    if not local.marks:
        return
    for name in sorted(name for name in local.marks if "grad" in name and not name.startswith("_")):
        if not any(_keeps_gradient_in(param, name) for param in local.params):
            continue
        if name in MEGATRONS:
            raise _kept_elsewhere(name)
        if before_the_pass:
            continue
        warn(  # It may as well be a copy of an earlier step's, on a parameter that this step did not use.
            f"Some parameters have no .grad, but a tensor of its size in `{name}`, and distclip clips only .grad. "
            "If that is their gradient, point .grad at it."
        )


def _kept_elsewhere(name: str) -> RuntimeError:
    return RuntimeError(
        f"Some parameters keep their gradients in `{name}`, as under Megatron-LM or Transformer Engine's fused "
        "accumulation, and distclip clips only .grad. Point .grad at them, or let that framework clip."
    )


def _keeps_gradient_in(param: Tensor, name: str) -> bool:
    kept = vars(param).get(name)
    grad = param.grad
    if not isinstance(kept, Tensor) or kept is grad:
        return False
    if name not in MEGATRONS:  # Beside a `.grad`, any other may well be a copy, such as the last step's.
        return grad is None and param.requires_grad and kept.numel() == param.numel()
    if grad is None or torch.strided != grad.layout or torch.strided != kept.layout:
        return True
    return dtensor.local(kept).data_ptr() != dtensor.local(grad).data_ptr()
