"""What to say when this torch lacks a private name that distclip reads."""

from __future__ import annotations

import torch


def unknown_torch(missing: object) -> RuntimeError:
    return RuntimeError(
        f"distclip does not know the insides of torch {torch.__version__} ({missing}), so it cannot tell shards from "
        "whole tensors. Upgrade distclip, or use a release of torch that it was tested with."
    )
