"""A `Clipper` that 0.1.0 has pickled looks for its watchdog here."""

from distclip._inspect.watchdog import Watchdog

__all__ = ["Watchdog"]
