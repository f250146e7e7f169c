"""What cannot be stepped in buckets. All of it is refused before anything changes, as far as it can be told."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from distclip._layout import dtensor
from distclip._layout.parallelisms import refuse_undeclared_pipeline
from distclip._layout.reach import refuse_frameworks_gradients
from distclip._layout.table import ParameterTable
from distclip._rules.agc import AGC
from distclip._rules.norm import Norm
from distclip._rules.rule import Rule, is_ours
from distclip._rules.value import Value
from distclip._step.loop import Loop
from distclip._step.optimizers import Held, requires_closure
from distclip._step.scaler import known_scalers
from distclip._step.watchdog import refuse_optimizer_in_backward, refuse_optimizer_with_hooks
from distclip._torch.hooks import IN_BACKWARD_MARK, memory_of
from distclip._util.arguments import number

INSTEAD = "call loss.backward() and clipper.step(optimizer)"
# Words in the names of optimizers that look at all gradients or keep one clock for all.
_WHOLE_STEP_WORDS = ("schedulefree", "prodigy", "dadapt", "lookahead", "zeroredundancy")
_COUNTERS = ("k", "step", "steps", "step_count", "lookahead_step")  # keys of a parameter group, or of the whole state
_COUNTS_STEPS = "counts its steps for many parameters at once"


def checked_cap(bucket_cap_mb: object) -> float:
    cap = number("bucket_cap_mb", bucket_cap_mb)
    if not cap >= 0:
        raise ValueError(f"bucket_cap_mb is {cap}; pass a size in MiB, or 0 for a bucket for each tensor.")
    return cap


def refuse_loss(loss: object) -> None:
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss must be a tensor, not {type(loss).__name__}.")
    if loss.numel() != 1:
        raise ValueError(f"loss has the shape {tuple(loss.shape)}; pass its mean or its sum.")
    if not loss.requires_grad:
        raise ValueError("loss does not require a gradient; compute it outside no_grad, and do not detach it.")


def refuse_rule(rule: Rule, drops_outliers: bool) -> None:
    if not (isinstance(rule, (Norm, Value, AGC)) and is_ours(rule)):
        raise ValueError(
            f"{type(rule).__name__} may need all gradients before it decides, and backward_and_step never has them. "
            f"Use Norm, Value or AGC, or {INSTEAD}."
        )
    if isinstance(rule, Norm) and rule.norm_type != 2:
        raise ValueError(
            f"backward_and_step forecasts only the L2 norm, and norm_type is {rule.norm_type}. Use 2, or {INSTEAD}."
        )
    if drops_outliers:
        raise ValueError(
            "drop_outliers takes a whole pass back, which backward_and_step has partly stepped by then. "
            f"Leave drop_outliers out, or {INSTEAD}."
        )


def refuse_scaler(loop: Loop, optimizers: Sequence[Held]) -> None:
    if known_scalers(loop, [one.inner for one in optimizers]) or any(one.scalers() for one in optimizers):
        raise ValueError(
            "A loss scaler must skip a whole step that overflows, which backward_and_step has partly taken by then. "
            "Train in bfloat16 without a scaler, or call backward() and clipper.step(optimizer, scaler)."
        )


def refuse_optimizer(optimizer: Optimizer) -> None:
    kind: type = type(optimizer)
    spelling = " ".join([base.__name__ for base in kind.__mro__]).lower().replace("_", "")
    refuse_optimizer_with_hooks(optimizer)
    if requires_closure(kind) or any(word in spelling for word in _WHOLE_STEP_WORDS):
        _refuse_whole_steps(optimizer, "needs all gradients at once, or counts its steps for all of them")
    _refuse_known_counters(optimizer)
    if any(group.get("max_grad_norm") for group in optimizer.param_groups):
        _refuse_whole_steps(optimizer, "takes the norm of all gradients for its max_grad_norm")


@contextmanager
def refusing_counters(optimizer: Optimizer) -> Iterator[None]:
    """Around a bucket's step. Some optimizers make their counter only in their first step, and it may have any name."""
    before = _numbers_in_groups(optimizer)
    yield
    _refuse_known_counters(optimizer)
    for old, new in zip(before, _numbers_in_groups(optimizer), strict=False):
        if changed := [key for key, value in new.items() if old.get(key) != value]:
            _refuse_whole_steps(optimizer, f"{_COUNTS_STEPS}, where its step has changed {changed[0]!r}")


@contextmanager
def refusing_steps_outside(optimizer: Optimizer, bucket: list[Tensor]) -> Iterator[None]:
    """Around a bucket's step. One parameter of each group stands for all that have no gradient."""
    versions = []
    with dtensor.quick_attributes():
        for group in optimizer.param_groups:
            idle = next((param for param in group["params"] if param.requires_grad and param.grad is None), None)
            if idle is not None:
                versions.append((idle, dtensor.version(idle)))
    yield
    with dtensor.quick_attributes():
        touched = [idle for idle, old in versions if idle.grad is not None or dtensor.version(idle) != old]
    for param in touched:
        memory = memory_of(dtensor.local(param))
        # Views of one buffer share their count of writes.
        if all(memory_of(dtensor.local(each)) is not memory for each in bucket):
            _refuse_whole_steps(optimizer, "also steps parameters that have no gradient")


def _numbers_in_groups(optimizer: Optimizer) -> list[dict[str, float]]:
    return [
        {key: value for key, value in group.items() if type(value) in (int, float)} for group in optimizer.param_groups
    ]


def _refuse_known_counters(optimizer: Optimizer) -> None:
    places = [*optimizer.param_groups, getattr(optimizer, "state", {})]
    if any(key in place for place in places for key in _COUNTERS):
        _refuse_whole_steps(optimizer, _COUNTS_STEPS)


def _refuse_whole_steps(optimizer: Optimizer, reason: str) -> NoReturn:
    raise ValueError(
        f"{type(optimizer).__name__} {reason}, and backward_and_step calls it once for each bucket. "
        f"Use an optimizer that steps each tensor by itself, such as AdamW or Adafactor, or {INSTEAD}."
    )


def refuse_layout(table: ParameterTable) -> None:
    if table.pipeline is not None:
        raise ValueError(
            "A pipeline's schedule runs the backward passes, and its stages cannot share a limit while it does. "
            "Call clipper.step(optimizer) after the schedule's step."
        )
    if table.private:
        raise ValueError(
            f"Ranks with private experts hold different tensors, so they cannot close the same buckets; {INSTEAD}."
        )
    if cause := table.unfit_for_steps_in_the_pass():
        raise ValueError(cause)
    refuse_frameworks_gradients(table, before_the_pass=True)
    if IN_BACKWARD_MARK in table.marks:
        refuse_optimizer_in_backward(table.params)
    if table.ids.isdisjoint(map(id, table.stepped)):
        raise ValueError(
            "The optimizers hold none of this Clipper's parameters, so no step would be clipped. Pass the model "
            "itself, and make the optimizer after fully_shard, which replaces the parameters. "
            f"With master weights, {INSTEAD}."
        )
    refuse_undeclared_pipeline(table)


def refuse_unseen_ddp(table: ParameterTable) -> None:
    """DDP leaves no mark on bare parameters or on the module inside it, so the heap is searched. That is slow."""
    if dist.is_initialized() and dist.get_world_size() > 1 and _lies_in_ddp(table):
        gc.collect()  # The wrapper may be garbage.
        if _lies_in_ddp(table):
            raise ValueError(
                "These parameters lie in a DDP model, which keeps whole gradients and averages them only after they "
                f"would have been stepped. Use fully_shard, or {INSTEAD}."
            )


def _lies_in_ddp(table: ParameterTable) -> bool:
    wrappers = [each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel)]
    modules = [each.module for each in wrappers if hasattr(each, "module")]
    return any(not table.ids.isdisjoint(map(id, module.parameters())) for module in modules)
