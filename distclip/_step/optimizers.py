"""Optimizers as users hold them: bare, or inside the wrappers of accelerate, Fabric and Lightning.

The wrappers are known by name, so that no framework need be imported.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import LBFGS, Optimizer

from distclip._kernels import on_host
from distclip._layout.sources import has_ended
from distclip._torch.hooks import never_compiled

Optimizers: TypeAlias = Optimizer | Iterable[Optimizer]

_ACCELERATE = "AcceleratedOptimizer"
_FABRIC = "_FabricOptimizer"
_LIGHTNING = "LightningOptimizer"
_CLIPS_ITSELF = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}


class Held(NamedTuple):
    wrappers: tuple[Any, ...]  # from the outside in
    inner: Optimizer  # the one that a scaler is given

    @property
    def outer(self) -> Any:
        return self.wrappers[0] if self.wrappers else self.inner

    def is_accumulating(self) -> bool:
        return any(_is(wrapper, _ACCELERATE) and not wrapper.gradient_state.sync_gradients for wrapper in self.wrappers)

    def microbatches(self) -> int:
        """How many accelerate accumulates for a step. Its `backward` divides each loss by that."""
        counts = [wrapper.gradient_state.num_steps for wrapper in self.wrappers if _is(wrapper, _ACCELERATE)]
        return max(counts, default=1)

    def scalers(self) -> list[GradScaler]:
        """Those that the wrappers' own `step` goes through."""
        owners = [wrapper if _is(wrapper, _ACCELERATE) else _precision(wrapper) for wrapper in self.wrappers]
        scalers = [active(getattr(owner, "scaler", None)) for owner in owners]
        return [scaler for scaler in scalers if scaler is not None]

    def report(self, skipped: Tensor | None) -> None:
        """Let accelerate's `step_was_skipped`, and with it the schedulers, know. On a device, it stays a tensor."""
        for wrapper in self.wrappers:
            if _is(wrapper, _ACCELERATE):
                wrapper._is_overflow = bool(skipped) if skipped is None or on_host(skipped) else skipped


def held(optimizer: Any) -> Held:
    wrappers = []
    while _is(optimizer, _ACCELERATE, _FABRIC, _LIGHTNING):
        wrappers.append(optimizer)
        optimizer = optimizer.optimizer
    return Held(tuple(wrappers), optimizer)


def all_held(optimizers: Optimizers) -> list[Held]:
    """Each optimizer once, inside the most wrappers that it was given with."""
    # Containers of optimizers may be Optimizers themselves, and then step as one.
    is_one = hasattr(optimizers, "step") or not isinstance(optimizers, Iterable)
    if not is_one and isinstance(optimizers, Iterator) and not torch.compiler.is_compiling() and has_ended(optimizers):
        raise ValueError("optimizers is an iterator that has been read before, so none would step; pass a list.")
    found: dict[int, Held] = {}
    given = [optimizers] if is_one or not isinstance(optimizers, Iterable) else optimizers
    for optimizer in given:
        if not (hasattr(optimizer, "step") and hasattr(optimizer, "param_groups")):
            raise TypeError(f"optimizers must be an Optimizer or a sequence of them, not {type(optimizer).__name__}.")
        one = held(optimizer)
        for wrapper in one.wrappers:
            is_accelerates = _is(wrapper, _ACCELERATE)
            refuse_engine(wrapper.accelerator_state.distributed_type if is_accelerates else wrapper._strategy)
        if id(one.inner) not in found or len(one.wrappers) > len(found[id(one.inner)].wrappers):
            found[id(one.inner)] = one
    return list(found.values())


def with_wrappers(optimizers: list[Held]) -> list[Any]:
    """A scaler may have been given any of these."""
    return [each for one in optimizers for each in (one.inner, *one.wrappers)]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


@never_compiled
def refuse_required_closure(optimizer: Optimizer) -> None:
    kind: type = type(optimizer)
    if requires_closure(kind):
        raise TypeError(
            f"{kind.__name__}.step needs a closure, which Clipper.step cannot give it. Call "
            "optimizer.step(closure) yourself, with clipper.clip(optimizer) at the end of the closure."
        )


@functools.lru_cache(maxsize=64)
def requires_closure(kind: type) -> bool:
    step = getattr(kind, "step", None)
    closure = inspect.signature(step).parameters.get("closure") if inspect.isfunction(step) else None
    return issubclass(kind, LBFGS) or (closure is not None and closure.default is closure.empty)


def active(scaler: GradScaler | None) -> GradScaler | None:
    if scaler is not None and not isinstance(scaler, GradScaler):
        raise TypeError(f"scaler must be a torch.amp.GradScaler or None, not {type(scaler).__name__}.")
    return scaler if scaler is not None and scaler.is_enabled() else None


def refuse_engine(engine: Any) -> None:
    """`engine` is accelerate's `distributed_type`, or a strategy of Lightning's or Fabric's."""
    kinds = "".join(kind.__name__ for kind in engine.__class__.__mro__)
    name = _CLIPS_ITSELF.get(engine) if isinstance(engine, str) else None
    if "DeepSpeed" in kinds:
        name = "DeepSpeed"
    if name:
        raise ValueError(
            f"{name} keeps gradients out of .grad and clips them itself, so distclip cannot; "
            f"set gradient_clipping in the {name} configuration, or Lightning's gradient_clip_val, instead."
        )
    if engine == "XLA" if isinstance(engine, str) else "XLA" in kinds:
        raise ValueError(
            "On XLA the framework averages the gradients inside its own clipping call or step, so distclip would clip "
            "each rank's own; use the framework's clipping there."
        )


def _is(optimizer: Any, *names: str) -> bool:
    return any(kind.__name__ in names for kind in type(optimizer).__mro__)


def _precision(wrapper: Any) -> Any:
    return getattr(wrapper._strategy, "precision" if _is(wrapper, _FABRIC) else "precision_plugin", None)
