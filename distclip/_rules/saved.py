"""This file saves and loads a `Clipper`'s state. Every later release must load what it saves.

`torch.distributed.checkpoint` loads into the keys and shapes of today's `state_dict()`, so a rule that has been
released can gain no key and change no shape. It replaces a tuple whole, so new numbers ride in `format`.

Both forms have `format`, `rule` (see `signature`), `skipped` and `skipped_in_a_row`. The rules of format 1 put their
tensors beside these, and AutoClip adds `window`, the length of its `history`. All others nest theirs under `state`,
and under `tensors` by parameter name, so that no key of a user's can collide with ours.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from distclip._engine.protocol import State
from distclip._rules.rule import BuiltIn, Rule, is_in_distclip, is_ours, leaves, signature
from distclip._rules.state import Names, RuleState
from distclip._torch.modes import lasting_tensors
from distclip._util.warnings import warn

FORMAT = 2


def save(rule: Rule, state: RuleState) -> dict[str, Any]:
    # These are copies, because torch.distributed.checkpoint loads into the tensors that it is given.
    counters, shared, by_tensor = map(_copies, (state.counters, state.shared, state.by_tensor))
    saved: dict[str, Any] = {"format": (FORMAT,), "rule": signature(rule), **counters}
    riders = _riders(rule)
    if riders is None:
        named = {}
        for key, vector in by_tensor.items():
            by_name = dict(zip(state.names.get(key, ()), vector, strict=True))
            named[key] = _copies(by_name)
        return saved | {"state": shared, "tensors": named}
    riding = [shared.pop(key).item() for key in riders]
    saved["format"] = (FORMAT, *riding) if riding else 1
    saved |= shared
    if "history" in shared:
        saved["window"] = len(shared["history"])
    return saved


def load(rule: Rule, saved: Mapping[str, Any], strict: bool) -> RuleState:
    extras = _format(saved)
    name = signature(rule)
    blank = RuleState.initial(rule)
    if "rule" in saved and saved["rule"] != name:
        mismatch = f"This state was saved with {saved['rule']}, not {name}"
        if strict:
            raise ValueError(f"{mismatch}; use that rule, or pass strict=False to start this one afresh.")
        with lasting_tensors():
            blank.counters["skipped"] = _checked("skipped", saved.get("skipped"), blank.counters["skipped"], ours=True)
        blank.is_loaded = True
        blank.is_blank = True
        warn(f"{mismatch}, so the rule starts afresh. Only the count of skipped steps was loaded.")
        return blank
    expected = save(rule, blank)
    saved = _with_empty_dicts(saved, expected)
    _require_keys(name, saved, expected)
    riders = _riders(rule)
    if riders is None:
        shared = saved["state"]
        by_tensor = saved["tensors"]
    else:
        shared = _flat_values(saved, blank, riders, extras)
        by_tensor = {}
    _require_keys(name, shared, blank.shared)
    if isinstance(by_tensor, Mapping):
        by_tensor = _with_empty_dicts(by_tensor, expected.get("tensors", {}))
    _require_keys(name, by_tensor, blank.by_tensor)
    ours = tuple(prefix for prefix, leaf, _ in leaves(rule) if is_ours(leaf))
    with lasting_tensors():
        counters = {key: _checked(key, saved[key], like, ours=True) for key, like in blank.counters.items()}
        shared = {key: _checked(key, shared[key], like, key.startswith(ours)) for key, like in blank.shared.items()}
        names, vectors = _vectors(by_tensor)
    return RuleState(counters, shared, vectors, names, is_loaded=True, owners=blank.owners)


def _riders(rule: Rule) -> tuple[str, ...] | None:
    """Return the keys that a rule has gained since format 1, which ride in `format`. A nested state gives `None`."""
    if not isinstance(rule, BuiltIn) or not rule._since_format_1:
        return None
    declarations = (type(rule).initial_state, type(rule).initial_tensor_state)
    return rule._added_in_format_2 if all(map(is_in_distclip, declarations)) else None


def _copies(tensors: State) -> State:
    return {key: value.to("cpu", copy=True) for key, value in tensors.items()}


def _with_empty_dicts(saved: Mapping[str, Any], expected: Mapping[str, Any]) -> dict[str, Any]:
    """A distributed checkpoint stores no empty dict, so a file that was converted from one lacks them."""
    return {key: value for key, value in expected.items() if _holds_nothing(value)} | dict(saved)


def _holds_nothing(value: Any) -> bool:
    return isinstance(value, dict) and all(map(_holds_nothing, value.values()))


def _format(saved: Any) -> tuple[Any, ...]:
    """Check the version, and return what rides behind it."""
    given = saved.get("format") if isinstance(saved, Mapping) else None
    version, *extras = given if isinstance(given, (tuple, list)) and given else (given,)
    if not isinstance(version, int) or version < 1:
        raise ValueError("This is not a Clipper's state, as it has no format version; pass what state_dict() returned.")
    newest = 1 if isinstance(given, int) else FORMAT  # Only format 1 is saved as a bare number.
    if version > newest:
        raise ValueError(
            f"This state has format {given}, which is newer than this release; upgrade distclip to load it."
        )
    return tuple(extras)


def _flat_values(saved: Mapping[str, Any], blank: RuleState, riders: tuple[str, ...], extras: tuple[Any, ...]) -> State:
    has_its_riders = len(extras) == len(riders) and all(isinstance(x, float) for x in extras)
    if saved["format"] != 1 and not has_its_riders:
        raise _damaged(f"its format is {saved['format']}")
    if "window" in saved and getattr(saved["history"], "shape", None) != (saved["window"],):
        raise _damaged(f"history is not a tensor of shape ({saved['window']},)")
    riding = {key: torch.tensor(x, dtype=torch.float64, device="cpu") for key, x in zip(riders, extras, strict=False)}
    return {key: first if key in riders else saved[key] for key, first in blank.shared.items()} | riding


def _require_keys(name: str, found: Any, expected: Mapping[str, Any]) -> None:
    if not isinstance(found, Mapping):
        raise _damaged(f"it holds a {type(found).__name__} in place of a dict")
    missing = expected.keys() - found.keys()
    if missing:
        raise _damaged(f"it lacks {sorted(missing)}")
    unknown = found.keys() - expected.keys()
    if unknown:
        raise _damaged(f"{name} has no {sorted(map(str, unknown))}")


def _checked(key: str, value: Any, like: Tensor, ours: bool) -> Tensor:
    """A built-in rule's vectors are windows, which may have any length, and its numbers are finite and not negative."""
    has_its_shape = isinstance(value, Tensor) and (value.ndim == like.ndim if ours else value.shape == like.shape)
    if not has_its_shape:
        raise _damaged(f"{key} is not a tensor of shape {tuple(like.shape)}")
    is_possible = value.is_floating_point() == like.is_floating_point()
    if is_possible and ours:
        is_possible = ((value >= 0) & (value < math.inf)).all()
    if not is_possible:
        raise _damaged(f"{key} holds values that no run produces")
    copy: Tensor = value.detach().to("cpu", like.dtype, copy=True)
    return copy


def _vectors(by_tensor: Mapping[str, Any]) -> tuple[Names, State]:
    one = torch.zeros((), dtype=torch.float64, device="cpu")
    vectors = {}
    for key, named in by_tensor.items():
        _require_keys(f"the state {key!r}", named, named)
        values = [_checked(f"{key} of {name}", value, one, ours=False) for name, value in named.items()]
        vectors[key] = torch.stack(values) if values else one.new_zeros(0)
    return {key: tuple(named) for key, named in by_tensor.items()}, vectors


def _damaged(cause: str) -> ValueError:
    return ValueError(f"This Clipper state is truncated or damaged: {cause}. Load another checkpoint.")
