"""This file says what a back end must do. A new one implements `BackEnd` in its own file, and is named in `choice`.

The quickest way to start is to subclass `ForeachBackEnd`, which takes any tensor, and override what can be done
better.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar, Protocol

from torch import Tensor

from distclip._kernels.forms import Form
from distclip._torch.operations import has_foreach


class UnitKernels(Protocol):
    """Reads and scales some tensors unit by unit. Both vectors also cover the units of all other tensors."""

    def read_into(self, powers: Tensor, order: float) -> None:
        """Put each unit's sum of powers into `powers`, a float64 vector that has zeros there."""

    def scale_(self, factors: Tensor) -> None:
        """Multiply each of these tensors' units by its entry of `factors`."""


class BackEnd(ABC):
    """Kernels for a list of strided tensors of one device and dtype. An instance lasts for one call.

    Sums of powers are float64, lie on `float64_device(device)`, and are NaN if an element is. Factors and conditions
    may come from any device. A write bumps the tensors' version counters, and writes tensors that overlap one after
    another.

    Args:
        tensors: At least one.
        foreach: The user's choice between torch's foreach operations and a loop, or `None`.
        ordinary: Whether no tensor is of a subclass.
    """

    name: ClassVar[str]
    on_host: ClassVar[bool] = False  # Whether values may be read on the host. Otherwise no method waits for the device.

    def __init__(self, tensors: list[Tensor], foreach: bool | None, ordinary: bool) -> None:
        self.tensors = tensors
        self.device = tensors[0].device
        self.dtype = tensors[0].dtype
        self.ordinary = ordinary
        self.foreach = ordinary and has_foreach(self.device) if foreach is None else foreach

    @abstractmethod
    def sum_of_powers(self, order: float) -> Tensor:
        """The sum of powers of all elements, as a vector of one element."""

    @abstractmethod
    def excess(self, bound: float) -> Tensor:
        """A 0-dim flag: whether an element lies beyond ±`bound`, as the dtype rounds it. A NaN may hide one."""

    @abstractmethod
    def square_and_excess(self, bound: float) -> tuple[Tensor, Tensor]:
        """`sum_of_powers(2.0)` and `excess(bound)`, in one read if possible."""

    @abstractmethod
    def scale_(self, factor: Tensor) -> None:
        """Multiply by a 0-dim factor. A factor of 1 changes nothing, and a small one does not vanish in float16.

        float64 and complex128 tensors get all the digits of a float64 factor.
        """

    @abstractmethod
    def clamp_(self, bound: float, only_if: Tensor | None) -> None:
        """Clamp to ±`bound`, unless the 0-dim flag `only_if` is false. NaN stays."""

    @abstractmethod
    def by_units(self, forms: list[Form] | None, firsts: list[int] | None) -> list[UnitKernels]:
        """Kernels that together cover the units of all the tensors.

        Args:
            forms: How each tensor divides into units. With `None`, each is one unit.
            firsts: The number of each tensor's first unit. With `None`, tensor `i` is unit `i`.
        """

    @abstractmethod
    def by_rows(self, units: Tensor) -> UnitKernels:
        """Kernels for matrices that are not empty, where `units` names the unit of each row. Rows may share one."""

    @abstractmethod
    def overlaps(self) -> bool:
        """Whether two indices, of one tensor or of two, may name the same element."""

    @abstractmethod
    def pieces(self) -> list[Tensor]:
        """The same elements in as few tensors as are cheap to find."""

    @abstractmethod
    def takes(self, tensor: Tensor) -> bool:
        """Whether this back end handles one of its tensors itself, and does not leave it to foreach."""

    @abstractmethod
    def has_fused_writes(self) -> bool:
        """Whether a kernel of its own writes all the tensors, in float32 arithmetic that is rounded once to nearest.

        `ExactBatch` then uses it in place of torch's operations, wherever that gives the same bits.
        """
