"""The runs whose saved state lies in tests/fixtures/<release>. As a program, it writes a new release's folder."""

import contextlib
import math
import os
import pickle
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import distclip
from distclip import AGC, AutoClip, Chain, Clipper, Groups, Norm, SkipSpikes, Split, Topology, Value, ZClip
from distclip._cli.main import main
from models import batch, loss, mlp
from own_rules import Damp
from ranks import FIXTURES, command, mesh, run, torchrun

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
EVERY_RULE = RULES | {name: lambda model, text=text: text for name, text in SINCE_0_3.items()}
# For each kind of finding, the ranks and the arguments of a script in tests/diagnose/training_scripts.py that has it.
FINDINGS = {
    "wrong_norm": (2, "loop fsdp1 spike"),
    "still_scaled": (1, "scaled too_soon overflow"),
    "left_out": (1, "loop part"),
    "no_effect": (1, "misplaced late"),
    "unsynchronised": (2, "loop ddp no_sync"),
    "none": (2, "loop fsdp2 spike"),
}
FINDINGS_SINCE_0_4 = {
    "mid_accumulation": (1, "accumulating 0"),
    "not_zeroed": (1, "zeroing nowhere"),
    "bad_limit": (1, "limited 0"),
    "nonfinite": (1, "spoiled steps"),
}
# For each record, its ranks, its script, and the kinds of what the report says. A question mark stands for a doubt.
VERDICTS_SINCE_0_5 = {
    "edited": (1, "receiving edit 2", "edited?"),
    "no_gradient": (1, "receiving second", "no_gradient"),
    "extra_gradients": (1, "receiving forgotten", "extra_gradients?"),
    "averaging": (2, "receiving averaging", "unsynchronised"),
    "in_backward": (2, "ours_in_backward fsdp2", ""),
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
    write_every_rule(folder / "every_rule")
    write_records(folder / "records")


def write_every_rule(folder):
    folder.mkdir()
    runs = {}
    for name, make in EVERY_RULE.items():
        model = mlp()
        runs[name] = model, Clipper(model, make(model), history=6)
        train(*runs[name], SAVED_SIZES)
    clippers = {name: clipper for name, (_, clipper) in runs.items()}
    (folder / "clippers.pickle").write_bytes(pickle.dumps(runs))
    torch.save({name: clipper.state_dict() for name, clipper in clippers.items()}, folder / "states.pt")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # There is no process group.
        dcp.save(clippers, checkpoint_id=folder / "checkpoint")
    (folder / "whole_run.pickle").write_bytes(pickle.dumps(scaled_run()))
    (folder / "recording_clipper.pickle").write_bytes(pickle.dumps(Clipper([], Norm(1.0), record="/tmp/records")))
    (folder / "fitted_callback.pickle").write_bytes(run(1, _pickled_after_a_fit)[0])
    for rank, pickled in enumerate(run(2, _pickled_on_a_topology)):
        (folder / f"topology_rank{rank}.pickle").write_bytes(pickled)


def scaled_run():
    """A model that holds its clipper and carries its hooks, with an optimizer and a scaler that distclip has met."""
    model = mlp()
    model.clipper = Clipper(model, "ZClip(warmup_steps=3)", drop_outliers=True, history=6, by_rank=True)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu")
    scaled_steps(model, optimizer, scaler, SAVED_SIZES)
    return model, optimizer, scaler


def scaled_steps(model, optimizer, scaler, sizes):
    for step, size in enumerate(sizes):
        optimizer.zero_grad()
        scaler.scale(size * loss(model, batch(step % 2, 0))).backward()
        model.clipper.clip(optimizer, scaler)
        scaler.step(optimizer)
        scaler.update()


def _pickled_after_a_fit():
    import lightning
    from lightning.pytorch.demos.boring_classes import BoringModel

    from distclip.integrations.lightning import ClipCallback

    callback = ClipCallback("AutoClip(window=8)", log_depth=1, history=4)
    trainer = lightning.Trainer(accelerator="cpu", barebones=True, max_steps=3, callbacks=[callback])
    trainer.fit(task := BoringModel(), torch.utils.data.DataLoader(torch.ones(3, 32)))
    task.trainer = None
    return pickle.dumps(callback)


def _pickled_on_a_topology():
    """Each rank has a slice of one tensor, and a tensor of its own."""
    sliced, private = (torch.nn.Parameter(torch.zeros(4)) for _ in range(2))
    topology = Topology(splits=[Split(sliced, mesh(tp=2), dim=0), Split(private, dist.group.WORLD)])
    return pickle.dumps(([sliced, private], Clipper([sliced, private], Norm(1.0), topology=topology)))


def write_records(folder):
    script = "tests/diagnose/training_scripts.py"
    scripts = FINDINGS | FINDINGS_SINCE_0_4 | VERDICTS_SINCE_0_5
    for kind, (ranks, words, *_) in scripts.items():
        arguments = ["-m", "distclip", "run", "--record", (folder / kind).resolve(), script, *words.split()]
        torchrun(ranks, *arguments) if ranks > 1 else command(sys.executable, *arguments)
    model = mlp()
    clipper = Clipper(model, Norm(1.0), by_rank=True, record=folder / "clipper", drop_outliers=True)
    train(model, clipper, [1.0] * 15 + [30.0] + [1.0] * 10 + [math.nan, 1.0])
    histories = {name: distclip.read_records(folder / name)[0] for name in ("clipper", "none")}
    (folder / "histories.pickle").write_bytes(pickle.dumps(histories))
    for name in [*scripts, "clipper"]:
        with open(folder / f"{name}.json", "w") as file, contextlib.redirect_stdout(file):
            main(["report", str(folder / name), "--json"])


if __name__ == "__main__":
    os.chdir(FIXTURES)  # A distributed checkpoint stores the path that it was given.
    write(Path(distclip.__version__))
