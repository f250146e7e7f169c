"""Which releases of the frameworks are supported. pyproject.toml's extras state the same ranges."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

RANGES = {  # the oldest release, and the first major one that is too new
    "accelerate": ((1, 0), 2),
    "transformers": ((4, 57), 6),
    "lightning": ((2, 2), 3),
    "pytorch_lightning": ((2, 2), 3),
}


@contextmanager
def needs(framework: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"distclip.integrations.{framework} needs {error.name}. Install it with `pip install {framework}`, "
            f"or `pip install '.[{framework}]'` in a checkout of distclip.",
            name=error.name,
        ) from error


def release_of(package: str) -> tuple[int, ...]:
    """Its major and minor number, or nothing if it has not been imported."""
    return tuple(map(int, re.findall(r"\d+", getattr(sys.modules.get(package), "__version__", ""))[:2]))


def requirement(package: str) -> str:
    (major, minor), too_new = RANGES[package]
    return f"{package}>={major}.{minor},<{too_new}"


def require_supported(package: str) -> None:
    oldest, too_new = RANGES[package]
    if not oldest <= release_of(package) < (too_new,):
        raise RuntimeError(
            f"distclip supports {requirement(package)}, and this is {sys.modules[package].__version__}; "
            f"run `pip install '{requirement(package)}'`."
        )
