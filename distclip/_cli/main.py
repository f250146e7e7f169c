"""The command line. Each command's module is imported only when it is asked for."""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="distclip", description="Check and record a training job's clipping.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("selftest", help="check distclip on this machine's devices")
    parser.parse_args(arguments)
    return int(importlib.import_module("distclip._cli.selftest").main())
