"""Let accelerate load a checkpoint from before a clipper was added.

accelerate refuses a checkpoint that has fewer custom objects than are registered. So the clippers that it lacks are
taken off the register for that load, and put back before the next save or load.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from distclip._util.warnings import warn


def register_for_checkpointing(accelerator: Any, clipper: object) -> None:
    accelerator.register_for_checkpointing(clipper)
    hooks = [getattr(hook, "__self__", None) for hook in accelerator._load_model_state_pre_hook.values()]
    adoption = next((owner for owner in hooks if isinstance(owner, _Adoption)), None) or _Adoption(accelerator)
    adoption.clippers.append(clipper)


class _Adoption:
    def __init__(self, accelerator: Any) -> None:
        self.clippers: list[object] = []
        self._registered: list[object] = accelerator._custom_objects
        self._withdrawn: list[tuple[int, object]] = []
        accelerator.register_save_state_pre_hook(self._put_back)
        accelerator.register_load_state_pre_hook(self._withdraw)

    def _put_back(self, *_: object) -> None:
        for index, clipper in self._withdrawn:
            self._registered.insert(index, clipper)
        self._withdrawn = []

    def _withdraw(self, models: object, folder: str) -> None:
        self._put_back()
        files = list(Path(folder).glob("custom_checkpoint_*.pkl"))
        if len(files) >= len(self._registered):
            return
        ours = [(index, each) for index, each in enumerate(self._registered) if any(each is c for c in self.clippers)]
        lacking = ours[sum(map(_holds_a_clipper, files)) :]
        if len(files) + len(lacking) == len(self._registered):  # Otherwise accelerate's own error is right.
            warn(f"{folder} holds no distclip state, so the rule starts afresh.")
            self._withdrawn = lacking
            for index, _ in reversed(lacking):
                del self._registered[index]


def _holds_a_clipper(path: Path) -> bool:
    state = torch.load(path, map_location="cpu", weights_only=False)  # as accelerate is about to
    return isinstance(state, dict) and {"format", "rule", "skipped_in_a_row"} <= state.keys()
