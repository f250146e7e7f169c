"""Times as Markdown, and the machine that gave them."""

import os
import platform
import re
from pathlib import Path

import torch

from contenders import COMPILED

Row = dict[str, list[float] | str]  # contender: quartiles in milliseconds, or why it has none
Rows = dict[str, Row]
COLUMNS = ["distclip", "Clipper", "torch", "torch, foreach", COMPILED, "torchtitan", "floor"]


def hardware() -> str:
    if torch.cuda.is_available():
        return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{named.group(1) if named else platform.processor()}, {os.cpu_count()} cores"


def speed_up(row: Row, ours: str = "distclip", rival: str = "torch") -> float | None:
    return row[rival][1] / row[ours][1] if isinstance(row.get(rival), list) else None


def markdown(header: list[str], lines: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *lines])


def spread(quartiles: list[float], digits: int = 1) -> str:
    low, median, high = quartiles
    return f"{median:.{digits}f} ± {(high - low) / 2:.{digits}f}"


def table(title: str, rows: Rows, digits: int = 1) -> str:
    columns = [name for name in COLUMNS if any(name in row for row in rows.values())]
    lines, failures = [], ""
    for case, row in rows.items():
        cells = {name: "failed" if isinstance(cell, str) else spread(cell, digits) for name, cell in row.items()}
        ratio = speed_up(row)
        lines.append([case, f"**{ratio:.2f}x**" if ratio else "", *(cells.get(name, "") for name in columns)])
        failures += "".join(f"\n- {case}; {name}: {cell}\n" for name, cell in row.items() if isinstance(cell, str))
    return f"### {title}\n\n{markdown(['Case', 'torch / distclip', *columns], lines)}{failures}"
