"""This is the adapter for FSDP2. An unsharded module hands out parameters that never get the reduced gradient.

No tensor says that it is such an unsharded parameter, and none knows its module. So all FSDP2 modules of the process
are searched, but only when a call brings a parameter that none has brought before. What is kept is a hint that each
call checks. It holds no weak reference to a tensor, because `Module.to` refuses to swap a tensor that has one.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.distributed import _composable_state
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.tensor import DTensor

from distclip._layout.adapters.adapter import Adapter, Found, Leaf
from distclip._layout.dtensor import quick_attributes
from distclip._layout.sharding import Axis, mesh_facts
from distclip._torch.hooks import is_in_backward
from distclip._torch.modes import compile_time_constant

_SHARDED = attrgetter("sharded_param")
_GROUPS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # FSDP2's groups of parameters
_OWNERS: dict[int, int] = {}  # the id of a group, by the id of each parameter that it has made
_FOREIGN: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # storages that are not FSDP2's


class _Search:
    """What the latest search found of the process as a whole."""

    newest: object = None  # the module that was sharded last
    has_unsharded_dtensors = True  # as under tensor parallelism, or an integer `reshard_after_forward`


class _Managed(NamedTuple):
    """What FSDP2 knows of some parameters."""

    sharded: dict[int, Tensor]  # by the id of each unsharded one among them
    groups: list[Any]  # FSDP2's groups of parameters that own any of them


class Fsdp2(Adapter):
    wrappers = (cast(type[nn.Module], FSDPModule),)

    def __init__(self, found: Found) -> None:
        self.stand_ins, self._groups = _look_up(found.params, only_dtensors=found.param_kinds == {DTensor})
        if self.stand_ins:
            found.replace_([self.stand_ins.get(id(param), param) for param in found.params])
        if not self._groups:
            # This raises if the groups were not found because torch keeps them elsewhere.
            for module in found.instances(FSDPModule):
                _groups_of(module._get_fsdp_state())

    def data_parallel_groups(self) -> list[Axis]:
        meshes = {id(group.mesh_info.mesh): group.mesh_info.mesh for group in self._groups}
        return [axis for mesh in meshes.values() for axis in mesh_facts(mesh).axes]

    def leaves_(self, wanted: dict[int, Tensor]) -> Iterator[Leaf]:
        # Often a single parameter is wanted. Its likely owner comes first, which spares a look at all the others.
        hints = set(map(_OWNERS.get, wanted))
        for group in sorted(self._groups, key=lambda group: id(group) not in hints):
            if not wanted:
                return
            for param in group.fsdp_params:
                if wanted.pop(id(param.sharded_param), None) is None:
                    continue
                unsharded = _unsharded_parameter(param)
                if unsharded is not None and unsharded.requires_grad:
                    yield Leaf(unsharded, [param.sharded_param])

    def reduced_in_the_pass(self) -> dict[int, frozenset[int]]:
        reduced: dict[int, frozenset[int]] = {}
        for group in self._groups:
            ranks = frozenset[int]().union(*[axis.members for axis in mesh_facts(group.mesh_info.mesh).axes])
            reduced.update(dict.fromkeys(_sharded_ids(group), ranks))
        return reduced

    def unfit_for_steps_in_the_pass(self, marks: set[str]) -> str | None:
        if all(group.reduce_grads and group.all_reduce_grads for group in self._groups):
            return None
        return (
            "FSDP2 will not reduce the gradients of this pass, so they cannot be stepped. Call "
            "set_requires_gradient_sync(True) before a step's last microbatch, and loss.backward() for the others."
        )

    def unreduced(self, params: list[Tensor], clips: bool) -> str | None:
        if not self._groups:
            return None
        with quick_attributes():
            if any(map(_awaits_reduction, self._groups)):
                return (
                    "FSDP2 holds gradients that await their reduction, so they cannot be measured or clipped. Clip "
                    "after a backward pass with set_requires_gradient_sync(True) and set_requires_all_reduce(True)."
                )
        contexts = {group.comm_ctx for group in self._groups}
        if any(map(_may_be_reducing, contexts)) and not is_in_backward():
            return (
                "FSDP2 has not waited for the reduction of its gradients, so they cannot be measured or clipped yet. "
                "Call set_is_last_backward(True) before the backward pass that comes last before the clipping call."
            )
        return None


def _look_up(params: list[Tensor], only_dtensors: bool) -> _Managed:
    if torch.compiler.is_compiling():
        if _any_unsharded(tuple(id(param) for param in params if isinstance(param, nn.Parameter))):
            raise RuntimeError("An FSDP2 module is unsharded; call its reshard() before a compiled clipping call.")
        return _Managed({}, [])
    if not _composable_state._module_state_mapping:
        return _Managed({}, [])
    if only_dtensors and not _Search.has_unsharded_dtensors and _Search.newest is _newest_module():
        # None can be unsharded, which spares a look at FSDP2's record of each.
        hints = set(map(_OWNERS.get, map(id, params)))  # With `map`, no Python runs for each tensor.
        owners = [_GROUPS.get(hint or 0) for hint in hints]
        if None not in owners:
            return _Managed({}, owners)
    managed, unknown = _by_hints(params)
    is_outdated = only_dtensors and _Search.newest is not _newest_module()  # A module was sharded since the search.
    if unknown or (is_outdated and managed.groups):
        groups = list(_all_groups())
        _Search.newest = _newest_module()
        _Search.has_unsharded_dtensors = any(map(_makes_unsharded_dtensors, groups))
        _OWNERS.clear()
        for group in groups:
            _GROUPS[id(group)] = group
            _OWNERS.update(dict.fromkeys([*_sharded_ids(group), *_unsharded(group)], id(group)))
        managed, unknown = _by_hints(params)
        _refuse_outdated_shards(unknown, groups)
        _FOREIGN.update({id(storage): storage for storage in map(_storage, unknown)})
    return managed


def _awaits_reduction(group: Any) -> bool:
    if group._partial_reduce_output is not None:
        return True
    # A pass without reduction reaches all the parameters that it uses. So where one has its gradient and nothing is
    # pending for it, the others need no look.
    last = group.fsdp_params[-1]
    is_settled = group.reduce_grads and last.sharded_param.grad is not None and not _is_pending(last)
    return not is_settled and any(map(_is_pending, group.fsdp_params))


def _may_be_reducing(context: Any) -> bool:
    """FSDP2 keeps a reduction's input until the end of a last backward pass has waited for the reduction's stream."""
    if not vars(context):  # The first forward pass fills it.
        return False
    if hasattr(context, "reduce_scatter_states"):
        return bool(context.reduce_scatter_states)
    return context.reduce_scatter_state is not None  # Older releases of torch keep only one.


def _is_pending(param: Any) -> bool:
    unsharded = _unsharded_parameter(param)
    return unsharded is not None and (unsharded.grad is not None or param.unsharded_accumulated_grad is not None)


def _by_hints(params: list[Tensor]) -> tuple[_Managed, list[Tensor]]:
    """What the groups that `_OWNERS` points to confirm, and the parameters that no search has met yet."""
    ids = set(map(id, params))
    hinted = [_GROUPS.get(hint) for hint in set(map(_OWNERS.get, ids)) if hint]
    groups = [group for group in hinted if group is not None]
    sharded: dict[int, Tensor] = {}
    owners = []
    for group in groups:
        before = len(ids)
        ids.difference_update(_sharded_ids(group))
        if len(ids) < before:
            owners.append(group)
    if ids:
        for group in groups:
            found = {key: param for key, param in _unsharded(group).items() if key in ids}
            if found:
                owners.append(group)
                sharded |= found
    others = [param for param in params if id(param) in ids and id(param) not in sharded] if ids else []
    with quick_attributes():
        stored = [param for param in others if torch._C._has_storage(param)]
        unknown = [param for param in stored if id(param.untyped_storage()) not in _FOREIGN]
    return _Managed(sharded, owners), [param for param in unknown if isinstance(param, nn.Parameter)]


def _storage(param: Tensor) -> Any:
    with quick_attributes():
        return param.untyped_storage()


def _all_groups() -> Iterator[Any]:
    for reference in list(_composable_state._module_state_mapping.values()):
        state = reference()
        if isinstance(state, FSDPState):
            yield from _groups_of(state)


def _groups_of(state: Any) -> list[Any]:
    """Older releases of torch have one group for each module."""
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def _unsharded_parameter(param: Any) -> Tensor | None:
    """FSDP2 makes it after the first all-gather, and then keeps it."""
    return param._unsharded_param if param.all_gather_outputs else None


def _newest_module() -> object:
    return next(reversed(cast(Any, _composable_state._module_state_mapping).data), None)


def _makes_unsharded_dtensors(group: Any) -> bool:
    return _smaller_mesh(group) is not None or any(param.is_dtensor for param in group.fsdp_params)


def _smaller_mesh(group: Any) -> Any:
    after = group.post_forward_mesh_info
    return None if after is None or after.mesh is group.mesh_info.mesh else after.mesh


def _sharded_ids(group: Any) -> Iterator[int]:
    return map(id, map(_SHARDED, group.fsdp_params))


def _unsharded(group: Any) -> dict[int, Tensor]:
    sharded: dict[int, Tensor] = {}
    for param in group.fsdp_params:
        stand_ins = [_unsharded_parameter(param)]
        if param.sharded_state.name == "SHARDED_POST_FORWARD" or hasattr(param, "_sharded_post_forward_param"):
            stand_ins.append(param._sharded_post_forward_param)
        sharded |= {id(stand_in): param.sharded_param for stand_in in stand_ins if stand_in is not None}
    return sharded


def _refuse_outdated_shards(params: list[Tensor], groups: list[Any]) -> None:
    """With an integer `reshard_after_forward`, each forward pass makes new parameters and FSDP2 forgets the old."""
    smaller = {id(mesh) for mesh in map(_smaller_mesh, groups) if mesh is not None}
    if any(isinstance(param, DTensor) and id(param.device_mesh) in smaller for param in params):
        raise ValueError(
            "These parameters were taken from an FSDP2 module after a forward pass had resharded it to a smaller mesh, "
            "and they never get a gradient. Pass the module, or call its reshard() before you list its parameters."
        )


@compile_time_constant
def _any_unsharded(ids: tuple[int, ...]) -> bool:
    given = set(ids)
    return any(not given.isdisjoint(_unsharded(group)) for group in _all_groups())
