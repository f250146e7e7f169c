"""Imported once by the server that forks ranks, so that no rank pays for these."""

import contextlib

with contextlib.suppress(ImportError):
    import accelerate  # noqa: F401
