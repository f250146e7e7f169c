"""These are the functions that clip and measure gradients without keeping state.

Each checks its arguments, lists the parameters in a `ParameterTable`, measures, and then writes.

Two words recur. A *plain* table has nothing sharded and no topology. An *exact* call does torch's own arithmetic on
such a table, so that its results match torch's bit for bit.
"""

from __future__ import annotations

import math

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from distclip._engine.apply import apply_
from distclip._engine.calls import ClippingCall, Observer, checking_mode, tell
from distclip._engine.local_gradients import LocalGradients
from distclip._engine.measure import Meter, total_norm
from distclip._engine.nonfinite import about_nonfinite
from distclip._engine.protocol import Effect, Needs
from distclip._engine.scopes import require_real
from distclip._kernels import Batch, ExactBatch, check_switch, require_foreach
from distclip._layout import dtensor
from distclip._layout.local_tensors import stored_gradients, unshare_
from distclip._layout.parallelisms import refuse_undeclared_pipeline
from distclip._layout.parameters import LocalParameters
from distclip._layout.reach import refuse_unreachable
from distclip._layout.rows import Key
from distclip._layout.sources import Parameters, Selectors, Source, Unordered, as_selection, as_sources, warn_if_spent
from distclip._layout.table import ParameterTable
from distclip._layout.topology import Topology
from distclip._layout.walk import unique
from distclip._reduce.redistribute import whole, without_partials
from distclip._torch.modes import without_cpu_autocast
from distclip._torch.operations import phase, without_autocast
from distclip._util import arguments
from distclip._util.formulas import agc_factors, clip_factor
from distclip._util.warnings import warn, warns_last


@warns_last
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
        foreach: Whether to use foreach kernels. `None` picks the quickest kernels that exist.
        topology: Pipelines, hand-cut tensors, private experts and tied weights.
        precise: Accumulate widely when nothing is sharded. Sharded norms always do.

    Returns:
        The norm before clipping, as a plain 0-dim tensor.

    Example:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> distclip.clip_grad_norm_(weight, max_norm=1.0)
        tensor(5.)
        >>> weight.grad
        tensor([0.6000, 0.8000])
    """
    limit = arguments.limit("max_norm", max_norm)
    strict = arguments.flag("error_if_nonfinite", error_if_nonfinite)
    table = _table(parameters, topology, foreach, keep_repeats=True)
    order = table.order(norm_type)
    exact = _is_exact(table, precise)
    has_limit = not _is_known_to_be(max_norm, math.inf)
    refuse_unreachable(table, clips=has_limit)
    if has_limit:
        refuse_undeclared_pipeline(table)
    _compare_ranks(table, "clip_grad_norm_", max_norm=limit, norm_type=order, error_if_nonfinite=strict)
    call = ClippingCall("distclip.clip_grad_norm_", table, limit, order)
    tell(Observer.clipping, call)
    with phase("measure"):
        grads = LocalGradients(table, foreach, exact=exact, unshare=not table.is_plain)
        norm = _norm(table, grads, order, exact, strict)
    # torch multiplies even under a limit of inf, which spreads a NaN, so an exact call does too.
    if exact or has_limit:
        with phase("apply"):
            grads.all().scale_(clip_factor(limit, norm).clamp(max=1.0))
    call.norm = norm
    tell(Observer.clipped, call)
    table.warn_if_spent()
    _warn_of_zero("max_norm", max_norm)
    return norm


@warns_last
@torch.no_grad()
def clip_grad_value_(
    parameters: Parameters, clip_value: float, foreach: bool | None = None, *, topology: Topology | None = None
) -> None:
    """Clamp every gradient element to `[-clip_value, clip_value]`.

    Nothing is sent, unless a gradient is placed unlike its parameter and must be redistributed first. The other
    arguments are those of `clip_grad_norm_`.

    Example:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> weight.grad = torch.tensor([0.5, -4.0])
        >>> distclip.clip_grad_value_(weight, clip_value=1.0)
        >>> weight.grad
        tensor([ 0.5000, -1.0000])
    """
    arguments.limit("clip_value", clip_value)
    clamp_table_(_table(parameters, topology, foreach, keep_repeats=True), clip_value, foreach)


@warns_last
@torch.no_grad()
def clamp_table_(
    table: ParameterTable, clip_value: float, foreach: bool | None = None, may_be_empty: bool = False
) -> None:
    """Do `clip_grad_value_` on a table. Like torch, it refuses a plain one without gradients, unless `may_be_empty`."""
    bound = arguments.limit("clip_value", clip_value)
    if not table.is_plain:
        require_real(table)
    refuse_unreachable(table, clips=True)
    _compare_ranks(table, "clip_grad_value_", clip_value=bound)
    table.warn_if_spent()
    _warn_of_zero("clip_value", clip_value)
    call = ClippingCall("distclip.clip_grad_value_", table, bound, limits="value")
    tell(Observer.clipping, call)
    grads = LocalGradients(table, foreach, exact=table.is_plain)
    try:
        with phase("apply"):
            if grads.exist() or not may_be_empty:
                grads.all().clamp_(bound)
    except RuntimeError:
        if table.is_plain:
            raise
        # An expanded gradient cannot be written. Clamping twice does no harm, so no ordinary call need look for one.
        LocalGradients(table, foreach, unshare=True).all().clamp_(bound)
    tell(Observer.clipped, call)


@warns_last
@torch.no_grad()
def clip_grad_agc_(
    parameters: Parameters,
    clip: float,
    pmin: float = 1e-3,
    foreach: bool | None = None,
    *,
    unitwise: bool = False,
    exclude: Selectors = (),
    topology: Topology | None = None,
) -> None:
    """Adaptive gradient clipping (Brock et al., 2021): scale each gradient `g` to `|g| <= clip * max(|p|, pmin)`.

    The norms are L2 norms of the whole tensor, however it is sharded. The paper is https://arxiv.org/abs/2102.06171.

    Args:
        parameters: As for `clip_grad_norm_`.
        clip: The largest ratio of a gradient's norm to its parameter's.
        pmin: A floor for the parameter's norm, so that parameters that start at zero can move.
        foreach: As for `clip_grad_norm_`.
        unitwise: Clip each index of the first dimension by itself, as timm does. Vectors and scalars stay whole.
        exclude: Parameters, modules or name patterns to leave alone, usually the classifier.
        topology: As for `clip_grad_norm_`.

    Example:
        >>> weight = torch.tensor([6.0, 8.0], requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> distclip.clip_grad_agc_(weight, clip=0.1)
        >>> weight.grad
        tensor([0.6000, 0.8000])
    """
    ratio = arguments.limit("clip", clip)
    pmin = arguments.limit("pmin", pmin)
    by_unit = arguments.flag("unitwise", unitwise)
    excluded = as_selection("exclude", exclude)
    table = _table(parameters, topology, foreach, unitwise=by_unit)
    needs = Needs(total=False, norms=not by_unit, weight_norms=not by_unit, units=by_unit, excludes=(excluded,))
    meter = Meter(table, needs)
    refuse_unreachable(table, clips=True)
    _compare_ranks(table, "clip_grad_agc_", excluded=meter.scopes.excluded(), clip=ratio, pmin=pmin, unitwise=by_unit)
    call = ClippingCall("distclip.clip_grad_agc_", table, ratio, limits="ratio")
    tell(Observer.clipping, call)
    grads = LocalGradients(table, foreach, unshare=True)
    if table.is_plain and not by_unit:
        _clip_by_torchs_norms(grads, meter.scopes.excluded(), ratio, pmin)
    else:
        with phase("measure"):
            norms, weight_norms = meter.measure(grads).vectors.values()
        factors = agc_factors(norms, weight_norms, ratio, pmin)
        factors = meter.scopes.confine(factors, by_unit, scope=None, exclude=excluded)
        with phase("apply"):
            apply_(meter.scopes, grads, [Effect(factors, by_unit=by_unit)])
    tell(Observer.clipped, call)
    table.warn_if_spent()
    _warn_of_zero("clip", clip)


def _clip_by_torchs_norms(grads: LocalGradients, excluded: set[Key], clip: float, pmin: float) -> None:
    """Do tensor-wise AGC on plain tensors, rounding as the formula does in each tensor's own dtype."""
    batch, weights = grads.with_weights(excluded)
    with phase("measure"), without_autocast():
        factors = [agc_factors(*pair, clip, pmin) for pair in batch.norm_pairs(weights)]
    with phase("apply"):
        batch.scale_each_(factors)


@warns_last
@torch.no_grad()
def total_grad_norm(
    parameters: Parameters, norm_type: float | str = 2.0, *, topology: Topology | None = None, precise: bool = False
) -> Tensor:
    """Return the norm that `clip_grad_norm_` would, and clip nothing. The arguments are that function's.

    Example:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> distclip.total_grad_norm(weight)
        tensor(5.)
    """
    table = _table(parameters, topology, None, keep_repeats=True)
    order = table.order(norm_type)
    exact = _is_exact(table, precise)
    refuse_unreachable(table, clips=False)
    _compare_ranks(table, "total_grad_norm", norm_type=order)
    with phase("measure"):
        norm = _norm(table, LocalGradients(table, exact=exact), order, exact, strict=False)
    tell(Observer.norm_taken, order)
    table.warn_if_spent()
    return norm


@warns_last
@torch.no_grad()
def named_grad_norms(
    module: nn.Module, norm_type: float | str = 2.0, *, topology: Topology | None = None
) -> dict[str, Tensor]:
    """Return the precise norm of each parameter's whole gradient, under the name it has in the unwrapped model.

    A parameter without a gradient has a norm of zero. A pipeline stage gets the norms of its own parameters.

    Example:
        >>> model = torch.nn.Linear(2, 1)
        >>> model(torch.tensor([3.0, 4.0])).backward()
        >>> distclip.named_grad_norms(model)
        {'weight': tensor(5.), 'bias': tensor(1.)}
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"named_grad_norms reads names from a module, not a {type(module).__name__}; pass the model.")
    needs = Needs(arguments.positive_order(norm_type), total=False, norms=True, same_on_replicas=True)
    table = _table(module, topology, None)
    meter = Meter(table, needs)
    refuse_unreachable(table, clips=False)
    _compare_ranks(table, "named_grad_norms", norm_type=needs.order)
    with phase("measure"):
        norms = meter.measure(LocalGradients(table)).vectors["norms"].to(table.result_dtype())
    table.warn_if_spent()
    by_key = dict(zip(table.row_keys, norms.unbind(), strict=True))
    return {name: by_key[key] for key, name in table.names().items()}


@warns_last
@torch.no_grad()
def get_total_norm(
    tensors: Parameters,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    dtype: torch.dtype | None = None,
    *,
    precise: bool = False,
) -> Tensor:
    """Return the norm of plain tensors and DTensors, taken as one vector.

    Bare tensors do not show FSDP1 shards, pipelines or missing gradients, and all ranks must pass tensors of the same
    layouts. For the gradients of a model, use `total_grad_norm`. The result has the `dtype`, if one is given, and plain
    tensors are added up in it.

    Example:
        >>> distclip.get_total_norm([torch.tensor([3.0]), torch.tensor([4.0])])
        tensor(5.)
    """
    sources = _own_part("tensors", tensors)
    strict = arguments.flag("error_if_nonfinite", error_if_nonfinite)
    given = [source for source in sources if isinstance(source, Tensor)]
    if len(given) < len(sources):
        raise TypeError("get_total_norm takes tensors; for the gradients of a module, use total_grad_norm.")
    if dtype is not None:
        _check_dtype(dtype, given)
    if any(isinstance(tensor, DTensor) for tensor in given):
        arguments.positive_order(norm_type)
        settled = without_partials(unique(given), in_order=not isinstance(sources, Unordered))
        # The list's class tells whether the tensors came in an order that all ranks share.
        sources = type(sources)(settled)
    table = _table(sources, None, foreach, keep_repeats=True)
    order = table.order(norm_type)
    exact = _is_exact(table, precise)
    with phase("measure"):
        grads = LocalGradients(table, foreach, exact=exact, tensors_are_grads=True)
        norm = _norm(table, grads, order, exact, strict, dtype)
    tell(Observer.norm_taken, order)
    warn_if_spent("tensors", sources)
    return norm


@warns_last
@torch.no_grad()
def clip_grads_with_norm_(
    parameters: Parameters, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """Scale all gradients by `min(1, max_norm / (total_norm + 1e-6))`. This is local, on every layout.

    `total_norm` is what `total_grad_norm` has returned. The other arguments are those of `clip_grad_norm_`, but bare
    FSDP1 parameters will do.

    Example:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> norm = distclip.total_grad_norm(weight)
        >>> distclip.clip_grads_with_norm_(weight, max_norm=1.0, total_norm=norm)
        >>> weight.grad
        tensor([0.6000, 0.8000])
    """
    limit = arguments.limit("max_norm", max_norm)
    sources = _own_part("parameters", parameters)
    if not isinstance(total_norm, Tensor):
        raise TypeError(f"total_norm must be a tensor, as total_grad_norm returns, not {type(total_norm).__name__}.")
    table = LocalParameters(sources, keep_repeats=True)
    table.refuse_partial_model()
    exact = table.is_plain
    params = table.params
    _check_kernels(params, foreach)
    refuse_unreachable(table, clips=True)
    norm = whole(total_norm)
    call = ClippingCall("distclip.clip_grads_with_norm_", table, limit, order=None, norm=norm)
    tell(Observer.clipping, call)
    grads = stored_gradients(params)
    if not exact and unshare_(params, grads):
        grads = stored_gradients(params)
    if exact or not _is_known_to_be(max_norm, math.inf):
        with phase("apply"):
            batch = ExactBatch(grads, foreach) if exact else Batch(grads, foreach)
            batch.scale_(clip_factor(limit, norm).clamp(max=1.0))
    tell(Observer.clipped, call)
    warn_if_spent("parameters", sources)
    _warn_of_zero("max_norm", max_norm)


def _own_part(name: str, given: Parameters) -> list[Source]:
    """List the sources of a call that takes no topology. Among several ranks, a stage or an expert may have none."""
    return as_sources(name, given, may_be_empty=torch.compiler.is_compiling() or dist.is_initialized())


def _table(
    parameters: Parameters,
    topology: Topology | None,
    foreach: bool | None,
    keep_repeats: bool = False,
    unitwise: bool = False,
) -> ParameterTable:
    table = ParameterTable(as_sources("parameters", parameters), topology, keep_repeats=keep_repeats, unitwise=unitwise)
    _check_kernels(table.params, foreach)
    return table


def _compare_ranks(table: ParameterTable, operation: str, **settings: object) -> None:
    """In checking mode, raise unless all ranks make the same call."""
    checking = checking_mode()
    if checking is not None:
        checking.check(table, operation, **settings)


def _warn_of_zero(name: str, limit: float) -> None:
    if _is_known_to_be(limit, 0):
        warn(f"{name} is 0, which erases every gradient. To turn clipping off, pass inf or leave the call out.")


def _check_kernels(params: list[Tensor], foreach: bool | None) -> None:
    check_switch()
    if arguments.flag("foreach", foreach):
        with dtensor.quick_attributes():
            require_foreach([param for param in params if not _is_idle_on_meta(param)])


def _check_dtype(dtype: torch.dtype, tensors: list[Tensor]) -> None:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype or None, not {dtype!r}.")
    for own in dtensor.dtypes(tensors):
        if not (dtype.is_floating_point or dtype.is_complex) or torch.promote_types(own, dtype) != dtype:
            raise RuntimeError(f"A norm of {own} tensors cannot be taken in {dtype}; pass a dtype that holds them.")


def _is_idle_on_meta(param: Tensor) -> bool:
    return isinstance(param, nn.Parameter) and param.is_meta and param.grad is None


def _is_exact(table: ParameterTable, precise: bool) -> bool:
    return not arguments.flag("precise", precise) and table.is_plain


def _is_known_to_be(limit: float, value: float) -> bool:
    """A limit that is a tensor in a compiled graph has no known value."""
    return not arguments.is_traced(limit) and float(limit) == value


def _norm(
    table: ParameterTable,
    grads: LocalGradients,
    order: float,
    exact: bool,
    strict: bool,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if exact or (order <= 0 and grads.exist()):
        with without_cpu_autocast():
            norm = grads.norm_of_norms(order, dtype)
    else:
        # An order of zero or less comes here only without gradients, and then any order gives a norm of zero.
        order = order if order > 0 else 2.0
        norm = total_norm(Meter(table, Needs(order)).measure(grads).total, order)
    # A precise norm is checked in float64, which all ranks have, whatever dtype each returns.
    if strict and not math.isfinite(norm.item()):
        raise RuntimeError(
            f"The total norm of order {order} is non-finite ({norm.item()}), so the gradients were left as they are. "
            f"{about_nonfinite(table, grads.tensors_are_grads)} "
            "Skip this step, or pass error_if_nonfinite=False to scale by that norm anyway."
        )
    return norm if exact else norm.to(dtype or table.result_dtype())
