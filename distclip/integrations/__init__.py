"""distclip inside accelerate, transformers and Lightning. Each module loads its framework on first use."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name in ("accelerate", "lightning", "transformers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
