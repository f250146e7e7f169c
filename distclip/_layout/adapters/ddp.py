"""This is the adapter for DDP and the composable `replicate`. They replicate plain tensors, and hide DTensors.

Around a tensor-parallel model, DDP turns each DTensor parameter into a plain one that carries its spec. Its first
forward pass then unregisters those, and leaves DTensor views of them in the modules.
"""

from __future__ import annotations

import sys
import weakref
from itertools import chain
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from distclip._layout import dtensor
from distclip._layout.adapters.adapter import Adapter, Found
from distclip._layout.sharding import Axis, Sharding, group_axis
from distclip._torch import modules
from distclip._torch.hooks import is_in_backward
from distclip._torch.modes import lasting_tensors

_OVER_DTENSORS = "torch.distributed.tensor.parallel.ddp"  # DDP imports it when it first wraps DTensors.
_REPLICATE = "torch.distributed._composable.replicate"


class Ddp(Adapter):
    wrappers = (DistributedDataParallel, nn.DataParallel)
    child = "module"
    mark = dtensor.HIDDEN_SPEC

    def __init__(self, found: Found) -> None:
        self._found = found
        # A graph that has read `sys.modules` is compiled anew after each import.
        if torch.compiler.is_compiling() or not self.may_hide_parameters():
            return
        names_that_ddp_reads = sys.modules[_OVER_DTENSORS]._reconstruct_dtensor.__code__.co_consts
        if self.mark not in names_that_ddp_reads and self._wrappers():
            raise AttributeError(f"DDP no longer sets {self.mark}")
        for wrapper in found.instances(DistributedDataParallel):
            _require_marks(wrapper, found)
        if DTensor in found.param_kinds:
            found.replace_(list(map(_behind_view, found.params)))

    @staticmethod
    def may_hide_parameters() -> bool:
        return _OVER_DTENSORS in sys.modules

    @staticmethod
    def hidden_parameters(module: nn.Module) -> dict[str, Tensor]:
        views = [(name, value, _behind_view(value)) for name, value in vars(module).items() if type(value) is DTensor]
        return {name: param for name, view, param in views if param is not view}

    @staticmethod
    def refuse_tracing(module: nn.Module) -> None:
        if any(isinstance(value, DTensor) for value in vars(module).values()) and Ddp.may_hide_parameters():
            raise RuntimeError("DDP over DTensors cannot be traced; move the clipping call out of torch.compile.")

    def shardings(self, params: list[Tensor], marks: set[str]) -> dict[int, Sharding]:
        if self.mark not in marks:
            return {}
        return {id(param): dtensor.shown_sharding(param) for param in params if dtensor.hidden_spec(param)}

    def replica_groups(self, in_lockstep: bool = False) -> dict[int, Axis]:
        groups: dict[int, Axis] = {}
        for wrapper in self._wrappers():
            # Under `join()`, a rank that is out of data makes no more calls.
            if wrapper.process_group.size() > 1 and not (in_lockstep and wrapper._join_config.enable):
                groups |= dict.fromkeys(map(id, wrapper._module_parameters), group_axis(wrapper.process_group))
        return groups

    def data_parallel_groups(self) -> list[Axis]:
        return [group_axis(wrapper.process_group) for wrapper in self._wrappers()]

    def unfit_for_steps_in_the_pass(self, marks: set[str]) -> str | None:
        if not self._wrappers() and self.mark not in marks:
            return None
        return (
            "DDP keeps whole gradients in its own buckets until the pass has ended, so stepping during it would save "
            "nothing. Use fully_shard, or call loss.backward() and clipper.step(optimizer)."
        )

    def unreduced(self, params: list[Tensor], clips: bool) -> str | None:
        """Measuring a rank's own gradients is a sound thing to want."""
        # Without a job, or where all parameters are DTensors, DDP reduces none of them. That spares the search.
        if not clips or not dist.is_initialized() or self._found.param_kinds == {DTensor}:
            return None
        for wrapper in self._wrappers():
            if wrapper.process_group.size() == 1:
                continue
            is_inside = not wrapper.require_backward_grad_sync
            is_after = _last_pass_of(wrapper).was_local()
            if not (is_inside or is_after):
                continue
            ids = set(map(id, wrapper._module_parameters))
            replicated = [param for param in params if id(param) in ids]
            if is_inside and replicated:
                return (
                    "This clipping call stands inside DDP's no_sync(), where each rank has only its own gradients, "
                    "so the replicas would drift apart. Clip after a forward and backward pass outside no_sync(). "
                    "For local SGD, pass the module inside the wrapper."
                )
            if any(param.grad is not None for param in replicated):
                return (
                    "The last pass before this clipping call ran under DDP's no_sync(), so each rank has only its own "
                    "gradients, and the replicas would drift apart. Run the last microbatch of each step outside "
                    "no_sync(), also at the end of an epoch. For local SGD, or if you average the gradients yourself, "
                    "pass the module inside the wrapper."
                )
        return None

    def _wrappers(self) -> list[DistributedDataParallel]:
        found = self._found
        if torch.compiler.is_compiling():
            found = Found([], modules=modules.below([*found.roots, *found.within]))
        elif found.within:
            walked = set(map(id, found.roots))
            around = [module for model in found.within if id(model) not in walked for module in _may_reduce(model)]
            found = Found([], modules=[*found.modules, *around]) if around else found
        wrappers = found.instances(DistributedDataParallel)
        if _REPLICATE in sys.modules:
            wrappers += filter(None, map(_behind_replicate, found.instances(sys.modules[_REPLICATE].DDP)))
        return wrappers


class _LastPass:
    """Tells whether DDP has reduced the gradients of its last backward pass.

    `require_forward_param_sync` alone cannot. It is also false after an evaluation under `no_grad`, and where a
    pipeline schedule or Lightning's manual optimization starts the reduction. But the reducer notes the time at which
    it takes each gradient, so a pass that leaves those times as they were has not been reduced.
    """

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        # The reducer holds the hooks, in a cycle that the garbage collector could not see.
        self._wrapper = weakref.ref(wrapper)
        self._times_before: list[int] | None = None  # None: the last pass is known to be reduced, or nothing is known
        if wrapper._use_python_reducer or wrapper._delay_all_reduce_all_params:
            return
        count = len(wrapper.reducer.get_backward_stats())
        # Of the passes so far, only the lack of any reduction shows. A static graph's first one notes no times.
        if not wrapper.require_forward_param_sync and not wrapper.static_graph:
            self._times_before = [0] * count
        trained = [param for param in wrapper._module_parameters if param.requires_grad]
        if len(trained) == count:  # Otherwise some may be unknown to the reducer.
            # A hook on each would slow every pass down, and nearly every pass reaches one of the ends.
            for param in (trained[0], trained[-1]):
                with lasting_tensors():
                    get_gradient_edge(param).node.register_prehook(self._before_accumulation)

    def _before_accumulation(self, grads: object) -> None:
        wrapper = None if torch.compiler.is_compiling() else self._wrapper()
        if wrapper is None:
            return
        self._times_before = None if wrapper.require_forward_param_sync else wrapper.reducer.get_backward_stats()

    def was_local(self) -> bool:
        wrapper = self._wrapper()
        if self._times_before is None or wrapper is None or is_in_backward():
            return False
        return bool(wrapper.reducer.get_backward_stats() == self._times_before)


_LAST_PASSES: weakref.WeakKeyDictionary[DistributedDataParallel, _LastPass] = weakref.WeakKeyDictionary()


def _last_pass_of(wrapper: DistributedDataParallel) -> _LastPass:
    if wrapper not in _LAST_PASSES:
        _LAST_PASSES[wrapper] = _LastPass(wrapper)
    return _LAST_PASSES[wrapper]


def _may_reduce(model: nn.Module) -> list[nn.Module]:
    """The modules that may be wrappers. A DDP that ignores no parameter reduces them all, so it needs no walk."""
    reduces_all = isinstance(model, DistributedDataParallel) and not model.parameters_to_ignore
    return [model] if reduces_all else modules.below([model])


def _behind_view(tensor: Tensor) -> Tensor:
    base = tensor._local_tensor._base if type(tensor) is DTensor else None
    return base if base is not None and dtensor.hidden_spec(base) else tensor


def _require_marks(wrapper: DistributedDataParallel, found: Found) -> None:
    """A parameter that DDP reduces, and that a module has only a DTensor view of, must have been found by its mark."""
    lost = set(map(id, wrapper._module_parameters)).difference(map(id, chain(found.params, found.unlisted)))
    views = (value for module in found.modules for value in vars(module).values() if type(value) is DTensor)
    if lost and any(id(view._local_tensor._base) in lost for view in views):
        raise AttributeError(f"a parameter of DDP's has no {Ddp.mark}")


def _behind_replicate(module: nn.Module) -> DistributedDataParallel | None:
    """`replicate` keeps a DDP in its state, from the first forward pass on."""
    state = sys.modules[_REPLICATE].replicate.state(module)
    return cast(DistributedDataParallel, state._ddp) if state.has_initialized else None
