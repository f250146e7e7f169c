"""`GradientClipper` has the interface of Cerebras Model Zoo's class of that name, and works on any layout."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from distclip._functions import clamp_table_, clip_grad_norm_
from distclip._kernels import check_switch
from distclip._layout.sources import Parameters, Source, as_sources
from distclip._layout.table import ParameterTable
from distclip._layout.topology import Topology, checked_topology
from distclip._util import arguments


class GradientClipper:
    """Clip by norm or by value, whichever limit is above zero. It never unscales.

    Args:
        max_gradient_norm: The limit on the global L2 norm. Zero is off.
        max_gradient_value: The limit on each element. Zero is off.
        scaler: A gradient scaler. If it clips by itself (its `max_gradient_norm` is not `None`), this object does not.
        topology: As for `clip_grad_norm_`.

    Attributes:
        max_gradient: The limit that is set, or 0.0.

    Example:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> distclip.GradientClipper(max_gradient_norm=1.0).clip([weight])
        tensor(5.)
    """

    def __init__(
        self,
        max_gradient_norm: float = 0.0,
        max_gradient_value: float = 0.0,
        *,
        scaler: object = None,
        topology: Topology | None = None,
    ) -> None:
        self._scaler = scaler
        self._topology = checked_topology(topology)
        self.set_max_gradients(max_gradient_norm, max_gradient_value)

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("max_gradient_norm", "max_gradient_value", "max_norm") and type(self) is GradientClipper:
            raise AttributeError(
                f"Assigning {name} would not change how a GradientClipper clips; call set_max_gradients."
            )
        super().__setattr__(name, value)

    def set_max_gradients(self, max_gradient_norm: float = 0.0, max_gradient_value: float = 0.0) -> None:
        """Replace both limits. At most one may be above zero."""
        norm = _limit("max_gradient_norm", max_gradient_norm)
        value = _limit("max_gradient_value", max_gradient_value)
        if norm and value:
            raise ValueError("max_gradient_norm and max_gradient_value are both above zero; set one of them to 0.")
        self._scaler_clips(by_value=value > 0)
        self.max_gradient = norm or value
        self._by_value = value > 0

    def check_amp(self) -> None:
        """Raise `ValueError` if the scaler clips by norm while this object clips by value."""
        self._scaler_clips(self._by_value)

    def clip(self, params: Parameters | Mapping[str, Source]) -> Tensor | None:
        """Clip in place. Returns the norm before clipping if it clipped by norm, else `None`."""
        if self._scaler_clips(self._by_value) or not self.max_gradient:
            return None
        sources = as_sources("params", params.values() if isinstance(params, Mapping) else params)
        if not self._by_value:
            return clip_grad_norm_(sources, self.max_gradient, topology=self._topology)
        check_switch()
        # Unsharded, the function follows torch in refusing a model without gradients. Here that is a quiet step.
        clamp_table_(ParameterTable(sources, self._topology, keep_repeats=True), self.max_gradient, may_be_empty=True)
        return None

    __call__ = clip

    def _scaler_clips(self, by_value: bool) -> bool:
        """Tell whether the scaler clips by itself. If it does, and this object would clip `by_value`, raise."""
        clips = getattr(self._scaler, "max_gradient_norm", None) is not None
        if clips and by_value:
            raise ValueError(
                "The scaler clips by norm already, so clipping by value would clip twice; "
                "set max_gradient_value to 0, or the scaler's max_gradient_norm to None."
            )
        return clips


def _limit(name: str, value: float | None) -> float:
    if value is None:
        raise ValueError(f"{name} is None; pass 0 to turn it off.")
    return 0.0 if value is False else arguments.limit(name, value)
