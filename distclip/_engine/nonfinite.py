"""This file finds the tensors that hold NaN or inf, and names them for an error or a warning."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from distclip._kernels import Batch
from distclip._layout.local_tensors import dense_values, local_tensor
from distclip._layout.rows import Key, Row
from distclip._layout.table import ParameterTable
from distclip._util.wording import listed, spoken


def about_nonfinite(table: ParameterTable, tensors_are_grads: bool = False) -> str:
    """Return a sentence on this rank's tensors. It reads them again and waits, but sends nothing."""
    device = table.result_device()
    largest: dict[Key, Tensor] = {}
    for row in [*table.rows_of(table.params), *map(Row, table.stepped_only)]:
        whole = row.param if tensors_are_grads else row.param.grad
        if whole is not None:
            piece = dense_values(row.part_of(local_tensor(whole)))
            largest[row.key] = Batch([piece]).sum_of_powers(math.inf, device)
    values = torch.cat([*largest.values()]).tolist() if largest else []
    broken = {key for key, value in zip(largest, values, strict=True) if not math.isfinite(value)}
    names = [name for key, name in table.labels().items() if key in broken]
    found = [f"tensor {name}" if tensors_are_grads else spoken(name) for name in names]
    others = len(broken) - len(found)
    if others:
        found.append(f"{others} that only an optimizer holds")
    if not found:
        return f"This rank holds no NaN or inf in its {'tensors' if tensors_are_grads else 'gradients'}."
    return f"This rank holds NaN or inf in {'' if tensors_are_grads else 'the gradients of '}{listed(found, most=5)}."


def about_nonfinite_norms(table: ParameterTable, norms: Tensor) -> str:
    """The same from each row's whole norm, for gradients that are gone."""
    broken = {key for key, norm in zip(table.row_keys, norms.tolist(), strict=True) if not math.isfinite(norm)}
    names = [spoken(name) for key, name in table.labels().items() if key in broken]
    if not names:
        return "The gradients of this Clipper's own parameters held no NaN or inf."
    return f"There was NaN or inf in the gradients of {listed(names, most=5)}."
