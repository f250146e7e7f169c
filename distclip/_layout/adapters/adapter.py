"""An `Adapter` tells the parameter table what one kind of wrapper has done to a model's parameters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from distclip._layout.sharding import Axis, Sharding

Spans: TypeAlias = tuple[tuple[int, int], ...]  # the starts and ends of some parts of a flat tensor


class Found:
    """What a call's arguments hold. Each adapter in turn replaces `params` by the parameters behind them."""

    def __init__(
        self,
        params: list[Tensor],
        *,
        roots: Sequence[nn.Module] = (),
        modules: Sequence[nn.Module] = (),
        unlisted: Sequence[Tensor] = (),
        within: Sequence[nn.Module] = (),
    ) -> None:
        self.roots = roots  # the modules that were passed
        self.modules = modules  # those and all below them
        self.module_kinds = set(map(type, modules))
        self.unlisted = unlisted  # what a module's own `parameters()` leaves out
        self.within = within  # the whole models, where the arguments are a part of them
        self.replace_(params)

    def replace_(self, params: list[Tensor]) -> None:
        self.params = params
        self.param_kinds = set(map(type, params))

    def instances(self, base: type) -> list[Any]:
        """A model has many modules of few classes, so each class is looked at once."""
        kinds = {kind for kind in self.module_kinds if issubclass(kind, base)}
        return [module for module in self.modules if type(module) in kinds] if kinds else []


class Original(NamedTuple):
    """A parameter of the unwrapped model, and the stretch of it that this rank's shard holds."""

    owners: list[tuple[nn.Module, str]]  # its module and its name there; several, if it is tied
    shape: torch.Size
    row_stride: int
    start: int  # of the stretch, in the flattened original
    offset: int  # of the stretch, in the tensor that holds it
    length: int


class Leaf(NamedTuple):
    """A tensor that autograd makes a gradient for, before any wrapper reduces it."""

    tensor: Tensor
    holders: list[Tensor]  # the parameters that get that gradient in the end
    spans: Spans | None = None  # the parts of it that count. None: all of it

    def has_gradient(self) -> bool:
        return any(holder.grad is not None for holder in self.holders)


class Adapter:
    """What one kind of wrapper has done to the parameters of one call. Every default says: nothing.

    The constructor replaces the tensors that the wrapper shows by the parameters that get the reduced gradients. It
    runs in every call, so it must be quick where there is no such wrapper.

    Read a wrapper's private attributes without a default. An `AttributeError` then names the release of torch, where a
    default would let shards pass for whole tensors.
    """

    wrappers: ClassVar[tuple[type[nn.Module], ...]] = ()  # the public classes
    child: ClassVar[str | None] = None  # their attribute for the module inside, which is left out of names
    mark: ClassVar[str | None] = None  # an attribute of parameters that look plain and are shards
    has_clipping_method: ClassVar[bool] = False  # whether the classes have a `clip_grad_norm_`, for `distclip run`

    hides_shards = False  # whether `shardings` has any, even if no parameter has the `mark`
    joins_parameters = False  # whether `originals` has any
    stand_ins: Mapping[int, Tensor] = {}  # the parameter behind each tensor that a module shows for it, by that id

    def __init__(self, found: Found) -> None:
        pass

    @staticmethod
    def may_hide_parameters() -> bool:
        """Whether `hidden_parameters` is worth asking of each module."""
        return False

    @staticmethod
    def hidden_parameters(module: nn.Module) -> dict[str, Tensor]:
        """The module's own parameters that the wrapper has unregistered."""
        return {}

    @staticmethod
    def refuse_tracing(module: nn.Module) -> None:
        """Raise if a compiled clipping call could not find this module's parameters."""

    def refuse_partial_model(self) -> None:
        """Raise if the call holds a part of a wrapped model that cannot be clipped without its wrapper."""

    def shardings(self, params: list[Tensor], marks: set[str]) -> dict[int, Sharding]:
        """By id, for the parameters that are shards without being DTensors. `marks` are all their attributes' names."""
        return {}

    def originals(self) -> dict[int, list[Original]]:
        """The unwrapped model's parameters inside each joined parameter, by its id."""
        return {}

    def replica_groups(self, in_lockstep: bool = False) -> dict[int, Axis]:
        """By id, the group that holds replicas of each plain parameter.

        With `in_lockstep`, only the groups whose ranks are sure to make the same calls.
        """
        return {}

    def data_parallel_groups(self) -> list[Axis]:
        """The groups over which the wrapper averages the gradients of DTensors."""
        return []

    def leaves_(self, wanted: dict[int, Tensor]) -> Iterator[Leaf]:
        """The leaves that stand for some of the `wanted` parameters. It takes those parameters out of the dict."""
        return iter(())

    def reduced_in_the_pass(self) -> dict[int, frozenset[int]]:
        """By id, the parameters whose post-accumulate hooks the wrapper calls, with the ranks that reduce together."""
        return {}

    def unfit_for_steps_in_the_pass(self, marks: set[str]) -> str | None:
        """The cause and the cure, if the coming pass will not hand over each final gradient as it goes."""
        return None

    def unreduced(self, params: list[Tensor], clips: bool) -> str | None:
        """The cause and the cure, if some gradients await their reduction and so are no use to this call."""
        return None


def unknown_torch(missing: object) -> RuntimeError:
    return RuntimeError(
        f"distclip does not know the insides of torch {torch.__version__} ({missing}), so it cannot tell shards from "
        "whole tensors. Upgrade distclip, or use a release of torch that it was tested with."
    )
