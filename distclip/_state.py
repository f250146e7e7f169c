"""The saved form of a `Clipper`'s state.

Format 1 is a flat dict: `format`, `rule` (the class's name), the tensors `skipped` and `skipped_in_a_row`, and the
rule's tensors. AutoClip adds `window`, the length of its `history`. Every later release must load it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from distclip._rules import Rule, State

FORMAT = 1


def initial(rule: Rule, device: torch.device) -> State:
    counters = {name: torch.zeros((), dtype=torch.int64, device=device) for name in ("skipped", "skipped_in_a_row")}
    return counters | rule._initial_state(device)


def save(rule: Rule, state: State) -> dict[str, Any]:
    # Copies, because torch.distributed.checkpoint loads into the tensors that it is given.
    saved: dict[str, Any] = {"format": FORMAT, "rule": type(rule).__name__}
    saved |= {name: value.to("cpu", copy=True) for name, value in state.items()}
    if "history" in state:
        saved["window"] = len(state["history"])
    return saved


def load(rule: Rule, saved: Mapping[str, Any]) -> State:
    if not isinstance(saved, Mapping) or not isinstance(saved.get("format"), int) or saved["format"] < 1:
        raise ValueError("This is not a Clipper's state, as it has no format version; pass what state_dict() returned.")
    if saved["format"] > FORMAT:
        raise ValueError(f"This state has format {saved['format']}, newer than {FORMAT}; upgrade distclip to load it.")
    name = type(rule).__name__
    if "rule" in saved and saved["rule"] != name:
        raise ValueError(f"This state was saved with {saved['rule']}, not {name}; use that rule, or start afresh.")
    blank = initial(rule, torch.device("cpu"))
    expected = save(rule, blank).keys()
    if missing := expected - saved.keys():
        raise _damaged(f"it lacks {sorted(missing)}")
    if unknown := saved.keys() - expected:
        raise _damaged(f"{name} has no {sorted(map(str, unknown))}")
    for key, like in blank.items():
        value, shape = saved[key], (saved["window"],) if key == "history" else ()
        if not isinstance(value, Tensor) or value.shape != shape:
            raise _damaged(f"{key} is not a tensor of shape {shape}")
        if value.is_floating_point() != like.is_floating_point() or not (value.isfinite() & (value >= 0)).all():
            raise _damaged(f"{key} holds values that no run produces")
    return {key: saved[key].detach().to("cpu", like.dtype, copy=True) for key, like in blank.items()}


def _damaged(cause: str) -> ValueError:
    return ValueError(f"This Clipper state is truncated or damaged: {cause}. Load another checkpoint.")
