"""What each feature costs a training step that the host limits: python benchmarks/step_cost.py

The model has 300 tiny tensors, so its step is Python and dispatch alone, as a short step is on a GPU. Each figure is
the quickest of many whole steps, over the quickest with torch's calls. The contenders take turns.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Callable

import torch
from torch import nn

import distclip
from distclip._history.writer import writer
from tables import hardware, markdown


def training_step(rule: str | None, scaled: bool = False, **options: object) -> Callable[[], None]:
    """Without a rule, the step clips with torch's function."""
    model = nn.Sequential(*[nn.Linear(8, 8) for _ in range(150)])
    optimizer = torch.optim.SGD(model.parameters(), lr=0, fused=True)
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    clipper = None if rule is None else distclip.Clipper(model, rule, **options)
    batch = torch.ones(2, 8)

    def step() -> None:
        optimizer.zero_grad()
        scaler.scale(model(batch).sum()).backward()
        if clipper is not None:
            clipper.step(optimizer, scaler)
        else:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()

    return step


def over_torch(ours: Callable[[], None], torchs: Callable[[], None], rounds: int) -> float:
    quickest = {ours: math.inf, torchs: math.inf}
    for _ in range(rounds):
        for step in quickest:
            step()  # It brings the step's own tensors back into the cache.
            start = time.thread_time()
            step()
            quickest[step] = min(quickest[step], time.thread_time() - start)
    return quickest[ours] / quickest[torchs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200, help="timed steps of each contender")
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be 1 or more")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        features = {
            "`Clipper` with `Norm`": {"rule": "Norm(1)"},
            "`Groups` with name patterns": {"rule": "Groups({'first': ('1*', Norm(1))}, rest=Norm(1))"},
            "`AdaGC`": {"rule": "AdaGC(warmup_steps=1)"},
            "`record`": {"rule": "Norm(1)", "record": folder},
            "a `GradScaler`": {"rule": "Norm(1)", "scaled": True},
            "`by_rank`": {"rule": "Norm(1)", "history": 100, "by_rank": True},
            "`drop_outliers`": {"rule": "Norm(1)", "drop_outliers": True},
        }
        rows = []
        for name, settings in features.items():
            torchs = training_step(None, scaled=settings.get("scaled", False))
            rows.append([name, f"{over_torch(training_step(**settings), torchs, rounds):.2f}"])
        writer().flush()
    print(f"{hardware()}; torch {torch.__version__}\n")
    print(markdown(["Feature", "A step's time over torch's"], rows), end="")


if __name__ == "__main__":
    main()
