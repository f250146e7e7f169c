"""Every private torch name that distclip relies on, apart from the `torch._foreach_*` kernels."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler, OptState
from torch.distributed import _composable_state, device_mesh
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Placement, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.optim import Optimizer
from torch.utils import _foreach_utils, _python_dispatch

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Kernels, the profiler and the compiler


def by_device_and_dtype(tensors: list[Tensor], with_indices: bool = False) -> list[tuple[list[Tensor], list[int]]]:
    """Group tensors for foreach kernels. The lists of positions are filled only on request."""
    if not tensors:
        return []
    groups: Any = _foreach_utils._group_tensors_by_device_and_dtype([cast(Any, tensors)], with_indices)
    return [(lists[0], indices) for lists, indices in groups.values()]


def has_foreach(device: torch.device) -> bool:
    return _foreach_utils._device_has_foreach_support(device)


def all_ordinary(tensors: list[Tensor]) -> bool:
    """Whether none is of a subclass with kernels of its own."""
    return all(kind in (Tensor, nn.Parameter) for kind in set(map(type, tensors)))


def all_dense(tensors: list[Tensor]) -> bool:
    return all(layout == torch.strided for layout in {tensor.layout for tensor in tensors})


def is_sparse(tensor: Tensor) -> bool:
    """`Tensor.is_sparse` is true for the COO layout alone."""
    return tensor.layout != torch.strided


def unscale_kernel_(tensors: list[Tensor], factor: Tensor) -> None:
    """GradScaler's kernel: the one fused multiplication of float16 tensors by a float32 factor."""
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, torch.zeros_like(factor), factor)


def concatenate(tensors: list[Tensor]) -> Tensor:
    """Join tensors of any shapes into one vector without a Python call for each. It may be a view."""
    return cast(Tensor, torch._utils._flatten_dense_tensors(tensors))


def is_profiling() -> bool:
    return torch._C._autograd._profiler_enabled()


def compile_time_constant(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that importing the compiler takes."""
    cast(Any, function)._dynamo_marked_constant = True
    return function


def real_tensors() -> AbstractContextManager[Any]:
    """Suspend fake-tensor and other dispatch modes, so that a mesh's ranks can be read."""
    return _python_dispatch._disable_current_modes()


# Process groups, meshes and DTensors


def group_named(name: str) -> dist.ProcessGroup:
    return torch._C._distributed_c10d._resolve_process_group(cast(Any, name))


def backends(group: dist.ProcessGroup) -> dict[str, str]:
    """The name of the backend that serves each device type."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def traceable_all_reduce(tensor: Tensor, op: str, group_name: str) -> Tensor:
    collectives = torch.ops._c10d_functional
    return cast(Tensor, collectives.wait_tensor(collectives.all_reduce(tensor, op, group_name)))


def root_mesh(mesh: DeviceMesh) -> DeviceMesh:
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    return cast(DeviceMesh, cast(Any, device_mesh)._mesh_resources.get_root_mesh(mesh))


def flattened_meshes(root: DeviceMesh) -> list[DeviceMesh]:
    if hasattr(root, "_flatten_mapping"):
        return list(root._flatten_mapping.values())
    return list(cast(Any, device_mesh)._mesh_resources.root_to_flatten_mapping.get(root, {}).values())


def shard_of(placement: Placement) -> tuple[int, int] | None:
    """The dimension that a placement cuts and the number of stripes it cuts it in, if it is a known shard."""
    if isinstance(placement, _StridedShard):
        return placement.dim, int(placement.split_factor)
    return (placement.dim, 1) if type(placement) is Shard else None


def local(tensor: Tensor) -> Tensor:
    """The part of a tensor that this rank holds, sharing its memory."""
    if not isinstance(tensor, DTensor):
        return tensor
    part = tensor._local_tensor
    return part.wait() if type(part) is AsyncCollectiveTensor else part


def ready_gradients(params: list[Tensor]) -> list[Tensor] | None:
    """The local gradients, if all are dense and placed like their parameters, as they nearly always are.

    On small tensors this loop is much of a call's cost, so it makes no function call for each.
    """
    if torch.compiler.is_compiling():
        return None
    if all_ordinary(params):
        grads = [grad for grad in [param.grad for param in params] if grad is not None]
        return grads if all_ordinary(grads) and all_dense(grads) else None
    if set(map(type, params)) != {DTensor}:
        return None
    grads = []
    with _quick_attributes():
        for param in cast(list[Any], params):
            grad = param.grad
            if grad is None:
                continue
            if type(grad) is not DTensor:
                return None
            # FSDP2 gives a gradient its parameter's own spec, which spares the comparison.
            ours, theirs = grad._spec, param._spec
            if ours is not theirs and (ours.mesh is not theirs.mesh or ours.placements != theirs.placements):
                return None
            grads.append(grad._local_tensor)
    return grads if all_ordinary(grads) else None


def dtypes(tensors: list[Tensor]) -> set[torch.dtype]:
    with _quick_attributes():
        return {tensor.dtype for tensor in tensors}


def _quick_attributes() -> AbstractContextManager[Any]:
    """A DTensor has no `__torch_function__`, and looking for one triples the cost of reading an attribute."""
    return nullcontext() if torch.compiler.is_compiling() else cast(Any, torch._C.DisableTorchFunctionSubclass())


def runs_placed_alike(tensors: list[Tensor]) -> list[list[Tensor]]:
    """Cut a list where the mesh or the placements change. Plain tensors make runs of their own."""
    runs: list[list[Tensor]] = []
    mesh, placements, compiling = None, None, torch.compiler.is_compiling()
    for tensor in tensors:
        if not isinstance(tensor, DTensor):
            on, placed = None, None
        elif compiling:
            on, placed = tensor.device_mesh, tensor.placements
        else:
            spec = tensor._spec
            on, placed = spec.mesh, spec.placements
        if not runs or on is not mesh or placed != placements:
            mesh, placements = on, placed
            runs.append([])
        runs[-1].append(tensor)
    return runs


def view_bases(tensors: list[Tensor]) -> list[Tensor | None]:
    return [tensor._base for tensor in tensors]


def gradient_is_in_place(param: Tensor) -> bool:
    """Whether the gradient, if there is one, has its parameter's mesh and placements."""
    grad = param.grad
    if not isinstance(grad, DTensor):
        return grad is None or not isinstance(param, DTensor)
    return isinstance(param, DTensor) and grad.placements == param.placements and grad.device_mesh == param.device_mesh


# Modules and their wrappers


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def wrapped_child(module: nn.Module) -> str | None:
    """The name that a wrapper adds to the names of the parameters inside it."""
    if isinstance(module, FullyShardedDataParallel):
        return "_fsdp_wrapped_module"
    if isinstance(module, ActivationWrapper):
        return "_checkpoint_wrapped_module"
    if isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return "module"
    return "_orig_mod" if "_orig_mod" in module._modules else None


def fsdp2_stand_ins() -> dict[int, Tensor]:
    """Map the id of each parameter that stands in an unsharded FSDP2 module to the one that has the gradient."""
    found: dict[int, Tensor] = {}
    for reference in list(_composable_state._module_state_mapping.values()):
        state = reference()
        groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        for group in groups:
            if group is not None and not group.is_sharded:
                for param in group.fsdp_params:
                    home = param._module_info
                    found[id(getattr(home.module, home.param_name))] = param.sharded_param
    return found


class Original(NamedTuple):
    """A parameter of the unwrapped model, and the stretch of it that this rank's FSDP1 shard holds."""

    homes: list[tuple[nn.Module, str]]  # several, if it is tied
    shape: torch.Size
    row_stride: int
    start: int  # of the stretch, in the flattened original
    offset: int  # of the stretch, in the tensor that holds it
    length: int


class Fsdp1Unit(NamedTuple):
    """One FSDP1 wrapper's flat parameter."""

    holders: list[Tensor]  # the parameters that the optimizer sees: the flat one, or the originals
    shard_group: dist.ProcessGroup | None
    replica_group: dist.ProcessGroup | None
    device_type: str
    over_dtensors: bool
    is_sharded_now: bool
    flat: Any

    def registered(self) -> Iterator[Tensor]:
        """What the modules hold in place of the originals. After a forward pass these may be views."""
        yield self.flat
        if self.flat._params is not None:
            for name, module, *_ in (*self.flat._param_infos, *self.flat._shared_param_infos):
                if (param := module._parameters.get(name)) is not None:
                    yield param

    def originals(self) -> list[list[Original]]:
        """The originals inside each holder."""
        flat, found = self.flat, []
        for index, (name, module, _) in enumerate(flat._param_infos):
            ties = [
                (tie.module, tie.param_name)
                for tie in flat._shared_param_infos
                if tie.prim_module is module and tie.prim_param_name == name
            ]
            shape, part = flat._shapes[index], flat._shard_param_infos[index]
            # A dense tensor is flattened in memory order, so its rows need not be consecutive.
            in_order = len(shape) < 2 or shape[0] == 1 or flat._contiguities[index]
            row_stride = shape[1:].numel() if in_order else flat._strides[index][0]
            offset = part.offset_in_shard if flat._params is None else 0
            stretch = (part.intra_param_start_idx or 0, offset or 0, part.numel_in_shard or 0)
            found.append(Original([(module, name), *ties], shape, row_stride, *stretch))
        return [found] if flat._params is None else [[original] for original in found]


def fsdp1_unit(wrapper: FullyShardedDataParallel) -> Fsdp1Unit | None:
    handle: Any = wrapper._handle
    if handle is None:
        return None
    flat, sharded = handle.flat_param, handle.uses_sharded_strategy
    return Fsdp1Unit(
        holders=[flat] if flat._params is None else flat._params,
        shard_group=handle.process_group if sharded else None,
        replica_group=vars(wrapper).get("_inter_node_pg") if sharded else handle.process_group,
        device_type=handle.device.type,
        over_dtensors=flat._param_extensions.count(None) < len(flat._param_extensions),
        is_sharded_now=all(part is None or part.shape == flat._sharded_size for part in (flat, flat.grad)),
        flat=flat,
    )


def is_fsdp1_shard(tensor: Tensor) -> bool:
    return getattr(tensor, "_fsdp_flattened", False)


def holds_fsdp1_views(module: nn.Module) -> bool:
    """Whether FSDP1 has moved this module's parameters into a flat one and left views of it."""
    bases = (value._base for value in vars(module).values() if isinstance(value, Tensor))
    return any(base is not None and is_fsdp1_shard(base) for base in bases)


# Gradient scalers and optimizers


def loss_scale(scaler: GradScaler) -> Tensor:
    """The scale, created here on a rank that has never called `scale()`."""
    if scaler._scale is None:
        scaler._lazy_init_scale_growth_tracker(torch.device(scaler._device))
    return cast(Tensor, scaler._scale)


class ScalerRecord(NamedTuple):
    stepped: bool
    overflows: Sequence[Tensor]


def scaler_records(scaler: GradScaler) -> dict[Hashable, ScalerRecord]:
    """What the scaler has unscaled since its last update, by the id of the optimizer."""
    return {
        key: ScalerRecord(state["stage"] is OptState.STEPPED, list(state["found_inf_per_device"].values()))
        for key, state in scaler._per_optimizer_states.items()
        if state["stage"] is not OptState.READY
    }


def record_in_scaler(scaler: GradScaler, key: Hashable, overflow: Tensor, stepped: bool) -> None:
    # A copy for each record, because `update` adds them up in place.
    flag = overflow.to(loss_scale(scaler).device, torch.float32, copy=True)
    stage = OptState.STEPPED if stepped else OptState.UNSCALED
    scaler._per_optimizer_states[cast(int, key)] = {"stage": stage, "found_inf_per_device": {flag.device: flag}}


def restore_gradient(param: Tensor, grad: Tensor | None) -> None:
    """Put a gradient back. FSDP1 may keep one in a narrower dtype, which plain assignment refuses."""
    if grad is None or grad.dtype == param.dtype:
        param.grad = grad
    else:
        param.grad = torch.empty_like(param)
        param.grad.data = grad


def forget_in_scaler(scaler: GradScaler, key: Hashable) -> None:
    scaler._per_optimizer_states.pop(cast(int, key), None)


def scaler_always_steps(optimizer: Optimizer) -> bool:
    """Whether `scaler.step` calls the optimizer even after an overflow."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def takes_overflow_flag(optimizer: Optimizer) -> bool:
    """Whether the optimizer's kernel skips a step by itself when `optimizer.found_inf` is set."""
    return scaler_always_steps(optimizer) and all(group.get("fused") for group in optimizer.param_groups)
