"""Time one layout's contenders. speed.py starts this under torchrun: timing.py LAYOUT ROUNDS MODELS COMPILE OUTPUT"""

import itertools
import json
import sys
from pathlib import Path

import torch.distributed as dist

from contenders import CASES, Case, contenders, floor
from processes import join, leave
from shapes import MODELS, build
from turns import time_case


def applies(case: Case, layout: str) -> bool:
    if case.apart:
        return layout == "FSDP2"
    return layout != "FSDP1" or case.operation.endswith(("clipped", "limit"))  # FSDP1's method only clips norms.


def main(layout: str, rounds: str, models: str, compiled: str, output: str) -> None:
    device, rows = join(), {}
    cases = [case for case in CASES if case.model in models.split(",") and applies(case, layout)]
    for (name, dtype, apart), alike in itertools.groupby(cases, lambda case: (case.model, case.dtype, case.apart)):
        model = build(MODELS[name], layout, dtype, device)
        params = list(model.parameters())
        if apart:
            for param in params:
                param.grad = param.grad.clone()
        for case in alike:
            calls = contenders(case, model, layout, compiled == "1") | {"floor": floor(case, params)}
            # Small models are quick and noisy, so they get more rounds.
            more = 3 if name == "many" and case.operation != "AGC" else 1
            rows[str(case)] = time_case(case, calls, params, more * int(rounds))
    if dist.get_rank() == 0:
        Path(output).write_text(json.dumps(rows))
    leave()


if __name__ == "__main__":
    main(*sys.argv[1:])
