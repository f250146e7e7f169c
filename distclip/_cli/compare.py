"""`distclip compare`: the answer first, then its usual causes, and then what was compared."""

from __future__ import annotations

import json
import math
from typing import Any

from distclip._cli.output import show, wrapped
from distclip._diagnose.compare.differences import Comparison, compare_runs
from distclip._diagnose.compare.paragraphs import paragraphs
from distclip._diagnose.compare.runs import read_runs
from distclip._util.arguments import whole_number
from distclip._util.wording import printable


def compare(reference: str, other: str, steps: int, tolerance: float, as_json: bool) -> int:
    """Print the comparison, and return the status. Bad input raises before anything is printed."""
    whole_number("--steps", steps, least=1, most=2**53)
    if not 0 <= tolerance < math.inf:
        raise ValueError(f"--tolerance is {tolerance:g}; pass a finite share of 0 or more, such as 0.02 for 2%.")
    comparison = compare_runs(*read_runs(reference, other, steps), steps, tolerance)
    if as_json:
        show(json.dumps(_as_json(comparison), indent=2, allow_nan=False).splitlines())
    else:
        lines = [line for text in paragraphs(comparison) for line in ("", *wrapped(printable(text), ""))]
        show(lines[1:])
    return 0 if comparison.first_step is None else 1


def _as_json(comparison: Comparison) -> dict[str, Any]:
    return {
        "verdict": "same" if comparison.first_step is None else "differs",
        "first_step": comparison.first_step,
        "differences": [
            {"factor": each.factor, "parameters": [change.gradient.reported for change in each.changes]}
            for each in comparison.differences
        ],
        "steps": comparison.steps,
        "not_compared": [each.reported for each in (*comparison.not_compared, *comparison.partial)],
        "unmatched": {
            "reference": [each.reported for each in comparison.matches.only_reference],
            "other": [each.reported for each in comparison.matches.only_other],
        },
    }
