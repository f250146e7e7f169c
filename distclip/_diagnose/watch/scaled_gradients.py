"""This tracks which of a watched script's gradients certainly still have a loss scale."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from distclip._kernels import has_values
from distclip._step.snapshots import peaks, with_gradients
from distclip._torch import hooks

_MARK = "distclip"  # A key in the metadata of a scaled loss's node.
_MOST_NODES = 64  # So many are searched for it, since a script may divide or add up its losses after scaling them.


def mark_losses(scaler: GradScaler, scaled: Any) -> None:
    for node in hooks.first_nodes(scaled if isinstance(scaled, (list, tuple)) else [scaled]):
        node.metadata[_MARK] = scaler


def scaler_of(outputs: Sequence[object]) -> GradScaler | None:
    """The scaler of a scaled loss that is among the outputs of a pass, or just behind them."""
    nodes = hooks.first_nodes(outputs)
    for node in islice(nodes, _MOST_NODES):
        if _MARK in node.metadata:
            scaler: GradScaler = node.metadata[_MARK]
            return scaler
        nodes += [earlier for earlier, _ in node.next_functions if earlier is not None]
    return None


class ScaledGradients:
    """It knows parameters by their ids, until their gradients are zeroed or used.

    Attributes:
        ids: The pass of a scaled loss has made their gradients, and no scaler or clipper has unscaled them since.
        unscaled_ids: A scaler or a clipper has unscaled them.
        mixed_ids: They were unscaled, and then a scaled pass has added to them.
    """

    def __init__(self) -> None:
        self.ids: set[int] = set()
        self.unscaled_ids: set[int] = set()
        self.mixed_ids: set[int] = set()
        self._may_be_unscaled_by_hand = True  # This holds until a scaler or a clipper is seen to unscale.
        # Each scaled gradient's largest value at our last look lies in this vector, at this index.
        self._peaks: dict[int, tuple[Tensor, int]] = {}

    def pass_ended(self, reached: list[Tensor], is_scaled: bool) -> None:
        if is_scaled:
            self.ids.update(map(id, reached))
            self.mixed_ids |= self.unscaled_ids.intersection(map(id, reached))
            self.remember(reached)
        else:
            self.ids.difference_update(map(id, reached))

    def remember(self, params: list[Tensor]) -> None:
        """These values still have the scale, if they had it."""
        scaled = with_gradients([param for param in params if id(param) in self.ids])
        if scaled and self._may_be_unscaled_by_hand:
            values = peaks(scaled)
            self._peaks.update({id(param): (values, index) for index, param in enumerate(scaled)})

    def unscaled(self, params: Iterable[Tensor]) -> None:
        ids = self.ids.intersection(map(id, params))
        self.ids -= ids
        self.unscaled_ids |= ids
        self._may_be_unscaled_by_hand = False
        self._peaks = {}

    def forget(self, params: set[int]) -> None:
        for ids in (self.ids, self.unscaled_ids, self.mixed_ids):
            ids -= params

    def have_their_values(self, params: list[Tensor]) -> bool:
        """A script may unscale through `.data`, which shows only in the values."""
        if not params or not all(id(param) in self._peaks for param in params):
            return bool(params)
        now = peaks(params)
        remembered = [self._peaks[id(param)] for param in params]
        then = torch.stack([values[index].to(now.device) for values, index in remembered])
        return not has_values(now) or bool(((now == then) & (now > 0) & (now < math.inf)).any())
