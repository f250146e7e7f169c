"""A record's norms are those of one replica, and the mistake may be in another."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from distclip._history.record import Record
from distclip._util.formulas import norm_of_norms

_ROUNDING = 1e-3  # the share by which the norms of replicas that agree may differ


def replica_extremes(record: Record) -> Tensor:
    """The lowest and the highest norm that a tensor's replicas have, by step and by tensor. A NaN counts as both."""
    extremes = record.snapshot.matrix.clamp_min(0)[..., None].repeat(1, 1, 2)
    tensors = record.tensors
    if tensors is None or all(map(all, tensors.is_counted)):
        return extremes
    shard_of = [torch.tensor(shards, dtype=torch.int64) for shards in tensors.shard_of]
    tensor_of_shard = torch.zeros(int(torch.cat(shard_of).max()) + 1, dtype=torch.int64)
    lowest = extremes.new_full((len(extremes), len(tensor_of_shard)), math.inf)
    highest = torch.zeros_like(lowest)
    for file, steps, shards, numbers in zip(record.files, record.indices, shard_of, tensors.tensor_of, strict=True):
        tensor_of_shard[shards] = torch.tensor(numbers, dtype=torch.int64)
        for rows, norms in file.norms():
            cells = steps[rows, None], shards
            lowest[cells] = torch.minimum(lowest[cells], norms.clamp_min(0))
            highest[cells] = torch.maximum(highest[cells], norms)
    disagrees = ~torch.isclose(lowest, highest, rtol=_ROUNDING, atol=0).all(0)
    orders = record.snapshot.field("order")
    for tensor in tensor_of_shard[disagrees].unique().tolist():
        for side, norms in enumerate((lowest, highest)):
            extremes[:, tensor, side] = norm_of_norms(norms[:, tensor_of_shard == tensor], orders)
    return extremes
