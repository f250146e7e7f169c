"""The least that torch's time over ours should be on an H100."""

from contenders import COMPILED
from tables import Rows, markdown, speed_up

_COLUMNS = [
    *[(case, who) for case in ("below the limit", "clipped", "value") for who in ("distclip", "Clipper")],
    ("AGC", "Clipper"),
    ("unit-wise AGC", "distclip"),
]
_ROWS = {
    "gpt2": [1.4, 1.6, 1.0, 1.1, 1.5, 0.9, 7, 6],
    "llama1b-bf16": [2.0, 3.0, 1.1, 1.3, 2.2, 1.5, 2.0, 1.8],
    "lora": [1.2, 2.0, 1.1, 1.8, 1.2, 0.6, 15, 10],
    "llama8b/8": [4.5, 4.5, 1.9, 1.9, 2.0, 1.4, 28, 12],
    "llama8b-bf16/8": [5.5, 5.0, 2.8, 2.7, 2.2, 1.5, 45, 18],
    "llama70b/512": [9, 8, 8, 7, 2.0, 1.4, 130, 40],
    "moe/64": [11, 10, 11, 10, 3, 2.5],  # AGC has no baseline here.
}
TARGETS = {
    (model, *column): target for model, row in _ROWS.items() for column, target in zip(_COLUMNS, row, strict=False)
}


def compare(results: dict[str, Rows], judged: bool) -> str:
    """A line for each target that was timed. Unless it is `judged`, none is called met or missed."""
    lines = []
    for (model, case, who), target in TARGETS.items():
        if row := results.get(model, {}).get(case):
            ratio, over_compiled = speed_up(row, who), speed_up(row, who, COMPILED)
            verdict = ("met" if ratio >= target else "missed") if judged else ""
            compiled = f"{over_compiled:.2f}" if over_compiled else ""
            lines.append([model, case, who, f"{ratio:.2f}", f"{target:g}", verdict, compiled])
    header = ["Model", "Case", "Ours", "torch / ours", "H100 target", "Verdict", "compiled torch / ours"]
    met = sum("met" in line for line in lines)
    outcome = f"{met} met, {len(lines) - met} missed" if judged else "only an H100 at full size can meet them"
    return f"### Targets\n\n{markdown(header, lines)}\n{len(lines)} of {len(TARGETS)} targets timed: {outcome}.\n"
