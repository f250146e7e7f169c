"""The runs whose saved state lies in tests/fixtures/<release>. As a program, it writes a new release's folder."""

import math
import os
import pickle
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

import distclip
from distclip import AGC, AutoClip, Chain, Clipper, Groups, Norm, SkipSpikes, Topology, Value, ZClip
from models import batch, loss, mlp
from own_rules import Damp
from ranks import FIXTURES

SAVED_SIZES = [1.0, 1.1, 0.9, math.nan, 1.0, 1.2, 50.0, 1.0]  # the factors on the loss before the state was saved
LATER_SIZES = [1.0, 80.0, 1.1, 0.9]
STATEFUL = {
    "skip_spikes": lambda model: SkipSpikes(4.0, window=8),
    "chain": lambda model: Chain(SkipSpikes(4.0, window=8), Damp(), Norm(0.2)),
    "groups": lambda model: Groups(
        {"head": (model[4], Chain(Damp(), Norm(0.1))), "first": (model[0], SkipSpikes(4.0, window=8))}, rest=Damp()
    ),
    "own": lambda model: Damp(),
}
RULES = {
    "norm": lambda model: Norm(0.7, 3),
    "value": lambda model: Value(0.2),
    "agc": lambda model: AGC(0.1, 0.5, unitwise=True, exclude=[model[4]]),
    "autoclip": lambda model: AutoClip(25, window=16),
    "zclip": lambda model: ZClip(0.9, 2.0, max_norm=5.0, warmup_steps=3, eps=0.01, patience=2),
    **STATEFUL,
}
SINCE_0_3 = {
    "adagc": "AdaGC(warmup_steps=3)",
    "patterns": "Groups({'head': ('4.*', AdaGC(warmup_steps=3))}, rest=AGC(0.1, exclude='*.bias'))",
}


def backward(model, step, size):
    model.zero_grad()
    (size * loss(model, batch(step % 2, 0))).backward()


def train(model, clipper, sizes):
    """Returns the last report."""
    for step, size in enumerate(sizes):
        backward(model, step, size)
        report = clipper.clip()
    return report


def dropping_run(rule, sizes):
    """A model and its Clipper, which has seen enough passes to drop one."""
    model = mlp()
    clipper = Clipper(model, rule, drop_outliers=True, history=6)
    train(model, clipper, [1.0] * 24 + sizes)
    return model, clipper


def write(folder):
    folder.mkdir()  # A release's files are written once.

    def dump(name, item):
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(item))

    model = mlp()
    dump("rules", (model, {name: make(model) for name, make in RULES.items()}))
    clippers = {name: Clipper(model, make(model)) for name, make in STATEFUL.items()}
    reports = {name: train(model, clipper, SAVED_SIZES) for name, clipper in clippers.items()}
    dump("reports", reports)
    torch.save({name: clipper.state_dict() for name, clipper in clippers.items()}, folder / "states.pt")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # There is no process group.
        dcp.save(clippers, checkpoint_id=folder / "checkpoint")
    for name, make in STATEFUL.items():
        model = mlp()
        clipper = Clipper(model, make(model), topology=Topology(), history=6, by_rank=True)
        train(model, clipper, SAVED_SIZES)
        dump(f"clipper_{name}", (model, clipper))
    dump("history", clipper.history)
    dump("watched_model", model)
    dump("others", [distclip.audit(model), distclip.Decision(torch.tensor(0.5)), distclip.Stats(torch.tensor(2.0))])
    dump("clipper_on_a_set", (model, Clipper(set(model.parameters()), AGC(0.1, exclude=iter([])))))
    runs = {name: dropping_run(rule, SAVED_SIZES) for name, rule in SINCE_0_3.items()}
    dump("dropping_clippers", runs)
    torch.save({name: clipper.state_dict() for name, (_, clipper) in runs.items()}, folder / "dropping_states.pt")

    from distclip.integrations.lightning import ClipCallback

    dump("clip_callback", ClipCallback(Chain(SkipSpikes(), Norm(0.25)), history=4, by_rank=True))


if __name__ == "__main__":
    os.chdir(FIXTURES)  # A distributed checkpoint stores the path that it was given.
    write(Path(distclip.__version__))
