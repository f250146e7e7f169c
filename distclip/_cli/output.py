"""How the commands print."""

from __future__ import annotations

import os
import sys
import textwrap
from collections.abc import Iterable

from distclip._util.wording import printable

_WIDTH = 100


def show(lines: Iterable[str]) -> None:
    """Print names as text, whatever characters they hold. A reader that stops early, as `head` does, is no error."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print("\n".join(map(printable, lines)).encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again at the exit.


def wrapped(text: str, indent: str = "  ") -> list[str]:
    # A flag stays on one line with its value, so that it can be copied.
    lines = textwrap.wrap(
        text.replace("--allow ", "--allow\0"),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=f"{indent}  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace("--allow\0", "--allow ") for line in lines]
