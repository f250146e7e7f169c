"""What each feature costs a training step that the host limits: python benchmarks/step_cost.py

The model has 300 tiny tensors, so its step is Python and dispatch alone, as a short step is on a GPU. Each figure is
the quickest of many whole steps, over the quickest with torch's calls. The contenders take turns.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import nn

import distclip
from tables import hardware, markdown

STEP: list[Callable[[], None]] = []  # the one of this process


def tiny_tensors() -> nn.Module:
    return nn.Sequential(*[nn.Linear(8, 8) for _ in range(150)])


def idle_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    """It leaves the weights as they are, so every step does the same work."""
    return torch.optim.SGD(model.parameters(), lr=0, fused=True)


def training_step(rule: str | None, scaled: bool = False, **options: object) -> Callable[[], None]:
    """Without a rule, the step clips with torch's function."""
    model = tiny_tensors()
    optimizer = idle_optimizer(model)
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


def prepare(**settings: object) -> None:
    torch.set_num_threads(1)
    STEP[:] = [training_step(**settings)]


def time_a_step() -> float:
    (step,) = STEP
    step()  # It brings the step's own tensors back into the cache.
    start = time.thread_time()
    step()
    return time.thread_time() - start


def over_torch(settings: dict[str, object], rounds: int) -> float:
    """Each contender has its own process, since dropping and `by_rank` wrap the entry to autograd for all of it."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as ours, ProcessPoolExecutor(1, spawn) as torchs:
        ready = ours.submit(prepare, **settings), torchs.submit(prepare, rule=None, scaled="scaled" in settings)
        for each in ready:
            each.result()
        times = [[process.submit(time_a_step).result() for process in (ours, torchs)] for _ in range(rounds)]
    our_best, torchs_best = map(min, zip(*times, strict=True))
    return our_best / torchs_best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200, help="timed steps of each contender")
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be 1 or more")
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
        rows = [[name, f"{over_torch(settings, rounds):.2f}"] for name, settings in features.items()]
    print(f"{hardware()}; torch {torch.__version__}\n")
    print(markdown(["Feature", "A step's time over torch's"], rows), end="")


if __name__ == "__main__":
    main()
