"""The clipping and measuring functions."""

from __future__ import annotations

import math
import types
import warnings

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from distclip import _agc, _arguments, _norms
from distclip._arguments import Parameters
from distclip._checking import check
from distclip._kernels import apply, exact
from distclip._kernels.dispatch import require_foreach
from distclip._layout.collect import Collection, unique
from distclip._layout.layout import Layout
from distclip._layout.topology import Topology
from distclip._ranges import phase
from distclip._reduce.gradients import (
    Gradients,
    existing_gradients,
    local_gradients,
    local_values,
    settle,
    without_partials,
)


@torch.no_grad()
def clip_grad_norm_(
    parameters: Parameters,
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    topology: Topology | None = None,
    precise: bool = False,
) -> Tensor:
    """Scale all gradients by `min(1, max_norm / (norm + 1e-6))`, where the norm is that of the whole model.

    Every rank that holds a part of the model must make the call. With nothing sharded, it sends nothing and gives the
    bits of `torch.nn.utils.clip_grad_norm_`.

    Args:
        parameters: A tensor, a module, or an iterable of them. An FSDP1 model must be passed as a module.
        max_norm: The limit, zero or more.
        norm_type: The order of the norm. Sharded, it must be above zero, or inf.
        error_if_nonfinite: Raise `RuntimeError` on every rank, with gradients untouched, if the norm is NaN or inf.
        foreach: Whether to use foreach kernels. `None` uses them where they exist.
        topology: Pipelines, hand-cut tensors, private experts and tied weights.
        precise: Accumulate widely when nothing is sharded. Sharded norms always do.

    Returns:
        The norm before clipping, as a plain 0-dim tensor.
    """
    max_norm = _arguments.limit("max_norm", max_norm)
    layout = _layout(parameters, topology, foreach, keep_repeats=True)
    order = layout.order(norm_type)
    if isinstance(parameters, types.GeneratorType) and layout.is_plain and not layout.params:
        warnings.warn("`parameters` is an empty generator, no gradient clipping will occur.", stacklevel=3)
    check(layout, "clip_grad_norm_", max_norm=max_norm, norm_type=order, error_if_nonfinite=error_if_nonfinite)
    with phase("measure"):
        grads = settle(layout)
        total_norm = _gradient_norm(layout, grads, order, error_if_nonfinite, foreach, precise)
    factor = _coefficient(max_norm, total_norm)
    with phase("apply"):
        (exact.scale_ if layout.is_plain and not precise else apply.scale_)(grads.all(), factor, foreach)
    return total_norm


@torch.no_grad()
def clip_grad_value_(
    parameters: Parameters, clip_value: float, foreach: bool | None = None, *, topology: Topology | None = None
) -> None:
    """Clamp every gradient element to `[-clip_value, clip_value]`.

    Nothing is sent, unless a gradient is placed unlike its parameter and must be redistributed first. The other
    arguments are those of `clip_grad_norm_`.
    """
    clip_value = _arguments.limit("clip_value", clip_value)
    clamp_layout_(_layout(parameters, topology, foreach, keep_repeats=True), clip_value, foreach)


@torch.no_grad()
def clamp_layout_(layout: Layout, clip_value: float, foreach: bool | None = None) -> None:
    """`clip_grad_value_` for a caller that has read the layout and checked the limit."""
    if not layout.is_plain:
        layout.require_real()
    check(layout, "clip_grad_value_", clip_value=clip_value)
    grads = settle(layout)
    with phase("apply"):
        (exact.clamp_ if layout.is_plain else apply.clamp_)(grads.all(), clip_value, foreach)


@torch.no_grad()
def clip_grad_agc_(
    parameters: Parameters,
    clip: float,
    pmin: float = 1e-3,
    foreach: bool | None = None,
    *,
    unitwise: bool = False,
    exclude: Parameters = (),
    topology: Topology | None = None,
) -> None:
    """Adaptive gradient clipping (Brock et al., 2021): scale each gradient `g` to `|g| <= clip * max(|p|, pmin)`.

    The norms are L2 norms of the whole tensor, however it is sharded.

    Args:
        parameters: As for `clip_grad_norm_`.
        clip: The largest ratio of a gradient's norm to its parameter's.
        pmin: A floor for the parameter's norm, so that parameters that start at zero can move.
        foreach: As for `clip_grad_norm_`.
        unitwise: Clip each index of the first dimension by itself, as timm does. Vectors and scalars stay whole.
        exclude: Parameters or modules to leave alone, usually the classifier.
        topology: As for `clip_grad_norm_`.
    """
    clip, pmin = _arguments.limit("clip", clip), _arguments.limit("pmin", pmin)
    layout = _layout(parameters, topology, foreach)
    excluded = _agc.excluded_keys(layout.collection, _arguments.sources("exclude", exclude))
    check(layout, "clip_grad_agc_", excluded=excluded, clip=clip, pmin=pmin, unitwise=unitwise)
    settle(layout)
    with phase("measure"):
        units = (
            _agc.PlainTensors(layout, excluded)
            if layout.is_plain and not unitwise
            else _agc.Units(layout, unitwise, excluded)
        )
        units.measure(foreach)
    factors = units.factors(clip, pmin)
    with phase("apply"):
        units.apply_(factors, foreach)


@torch.no_grad()
def total_grad_norm(
    parameters: Parameters, norm_type: float | str = 2.0, *, topology: Topology | None = None, precise: bool = False
) -> Tensor:
    """Return the norm that `clip_grad_norm_` would, and clip nothing."""
    layout = _layout(parameters, topology, None, keep_repeats=True)
    order = layout.order(norm_type)
    check(layout, "total_grad_norm", norm_type=order)
    with phase("measure"):
        return _gradient_norm(layout, settle(layout), order, False, None, precise)


@torch.no_grad()
def named_grad_norms(
    module: nn.Module, norm_type: float | str = 2.0, *, topology: Topology | None = None
) -> dict[str, Tensor]:
    """Return the precise norm of each parameter's whole gradient, under the name it has in the unwrapped model.

    A parameter without a gradient has a norm of zero. A pipeline stage gets the norms of its own parameters.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"named_grad_norms reads names from a module, not a {type(module).__name__}; pass the model.")
    order = _arguments.positive_order(norm_type)
    layout = _layout(module, topology, None)
    check(layout, "named_grad_norms", norm_type=order)
    with phase("measure"):
        settle(layout)
        norms = _norms.tensor_norms(layout, order)
    return {name: norms[key] for key, name in layout.collection.names().items()}


@torch.no_grad()
def get_total_norm(
    tensors: Parameters,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    precise: bool = False,
) -> Tensor:
    """Return the norm of plain tensors and DTensors, taken as one vector.

    Bare tensors do not show FSDP1 shards, pipelines or missing gradients, and all ranks must pass tensors of the same
    layouts. For the gradients of a model, use `total_grad_norm`.
    """
    sources = _arguments.sources("tensors", tensors)
    given = [source for source in sources if isinstance(source, Tensor)]
    if len(given) < len(sources):
        raise TypeError("get_total_norm takes tensors; for the gradients of a module, use total_grad_norm.")
    if any(isinstance(tensor, DTensor) for tensor in given):
        _arguments.positive_order(norm_type)
        given = without_partials(unique(given))
    layout = _layout(given, None, foreach, keep_repeats=True)
    order = layout.order(norm_type)
    with phase("measure"):
        if layout.is_plain:
            return _required(_norms.unsharded_norm(layout, given, order, foreach, precise), order, error_if_nonfinite)
        values = Gradients({sharding: local_values(members) for sharding, members in layout.buckets.items()}, [])
        return _gradient_norm(layout, values, order, error_if_nonfinite, foreach, precise)


@torch.no_grad()
def clip_grads_with_norm_(
    parameters: Parameters, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """Scale all gradients by `min(1, max_norm / (total_norm + 1e-6))`. This is local, on every layout."""
    max_norm = _arguments.limit("max_norm", max_norm)
    if not isinstance(total_norm, Tensor):
        raise TypeError(f"total_norm must be a tensor, as total_grad_norm returns, not {type(total_norm).__name__}.")
    collection = Collection(_arguments.sources("parameters", parameters))
    params = unique(collection.params) if collection.is_sharded() else collection.params
    if foreach:
        require_foreach(params)
    factor = _coefficient(max_norm, total_norm.full_tensor() if isinstance(total_norm, DTensor) else total_norm)
    with phase("apply"):
        (apply.scale_ if collection.is_sharded() else exact.scale_)(local_gradients(params), factor, foreach)


def _layout(
    parameters: Parameters, topology: Topology | None, foreach: bool | None, keep_repeats: bool = False
) -> Layout:
    layout = Layout(_arguments.sources("parameters", parameters), topology, keep_repeats)
    if foreach:
        require_foreach(layout.params)
    return layout


def _gradient_norm(
    layout: Layout, grads: Gradients, order: float, error_if_nonfinite: bool, foreach: bool | None, precise: bool
) -> Tensor:
    if layout.is_plain:
        tensors = existing_gradients(layout.params)
        return _required(_norms.unsharded_norm(layout, tensors, order, foreach, precise), order, error_if_nonfinite)
    # Checked in float64, which all ranks have, whatever dtype each returns.
    norm = _norms.global_norm(layout, grads, order, foreach).norm
    return _required(norm, order, error_if_nonfinite).to(layout.result_dtype())


def _required(norm: Tensor, order: float, must_be_finite: bool) -> Tensor:
    if must_be_finite and not math.isfinite(value := norm.item()):
        raise RuntimeError(
            f"The total norm of order {order} is non-finite ({value}), so the gradients were left as they are. "
            "Skip this step, or pass error_if_nonfinite=False to scale by that norm anyway."
        )
    return norm


def _coefficient(max_norm: float, total_norm: Tensor) -> Tensor:
    return torch.clamp(max_norm / (total_norm + 1e-6), max=1.0)
