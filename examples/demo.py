"""Train a small transformer language model on several ranks, clip it with distclip, and plot the run.

Three quarters of the way through, the last rank gets a bad batch. The clipper is not told, and its record finds it.
"""

import argparse
import math
import os
import runpy
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from tqdm import tqdm

import distclip
from corpus import encode, read_text, sample
from job import joined, torchrun_command
from language_model import CONTEXT, Block, LanguageModel

# The rule for each choice of --clip, and its default --limit.
RULES = {
    "norm": (distclip.Norm, 0.5),
    "value": (distclip.Value, 0.003),
    "agc": (distclip.AGC, 0.02),
    "autoclip": (distclip.AutoClip, 10.0),
    "zclip": (lambda limit: distclip.ZClip(max_norm=limit), 1.0),
    "skipspikes": (lambda limit: distclip.Chain(distclip.SkipSpikes(), distclip.Norm(limit)), 0.5),
}


def parse() -> tuple[argparse.Namespace, str]:
    parser = argparse.ArgumentParser(prog="launch/demo.sh", description=__doc__)
    parser.add_argument("--wrapper", type=str.lower, choices=["ddp", "fsdp1", "fsdp2", "hsdp"], default="fsdp2")
    parser.add_argument("--clip", type=str.lower, choices=list(RULES), help="default: norm")
    parser.add_argument(
        "--rule", metavar="TEXT", help="any rule, such as 'Chain(SkipSpikes, AdaGC)', in place of --clip"
    )
    parser.add_argument("--limit", type=float, help="the rule's limit; for autoclip, the percentile")
    parser.add_argument("--ranks", type=int, help="default: one for each GPU; on CPU 2, or 4 for hsdp")
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's language reference")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", default=Path("outputs/demo.png"), help="the record goes beside it"
    )
    args = parser.parse_args()
    if args.ranks is None:
        args.ranks = (
            int(os.environ.get("WORLD_SIZE", 0)) or torch.cuda.device_count() or 2 + 2 * (args.wrapper == "hsdp")
        )
    try:
        if min(args.ranks, args.steps) < 1:
            raise ValueError("--ranks and --steps must be 1 or more.")
        if args.wrapper == "hsdp" and args.ranks % 2:
            raise ValueError(f"hsdp keeps two replicas, so it needs an even number of --ranks, not {args.ranks}.")
        if args.plot.suffix.lower() not in (".png", ".pdf", ".svg"):
            raise ValueError(f"--plot must end in .png, .pdf or .svg, not {args.plot.name}.")
        args.plot.parent.mkdir(parents=True, exist_ok=True)
        if args.rule is None:
            build, default = RULES[args.clip or "norm"]
            args.rule = build(default if args.limit is None else args.limit)
        elif args.clip is None and args.limit is None:
            args.rule = distclip.parse_rule(args.rule)
        else:
            raise ValueError("--rule replaces --clip and --limit; pass one or the others.")
        return args, read_text(args.text, at_least=CONTEXT + 1)
    except (TypeError, ValueError, OSError) as error:
        sys.exit(str(error))


def wrap(model: LanguageModel, wrapper: str, device: torch.device) -> nn.Module:
    if wrapper == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if wrapper == "fsdp1":
        policy = ModuleWrapPolicy([Block])
        return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device, use_orig_params=True)
    world = dist.get_world_size()
    sizes = {"replica": 2, "shard": world // 2} if wrapper == "hsdp" else {"shard": world}
    mesh = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def gathered_norm(model: nn.Module) -> float:
    """The slow and certain way: gather every gradient and add up in float64."""
    with FullyShardedDataParallel.summon_full_params(model, with_grads=True):
        grads = [p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad for p in model.parameters()]
        return math.sqrt(sum(grad.double().square().sum().item() for grad in grads))


def new_record_folder(plot: Path) -> Path:
    """Rank 0's clock names it for all."""
    name = [time.strftime("%Y-%m-%d-%H%M%S")]
    dist.broadcast_object_list(name)
    return plot.with_name(f"{plot.stem}-records") / name[0]


def train(args: argparse.Namespace, text: str, device: torch.device, record: Path) -> None:
    rank, world = dist.get_rank(), dist.get_world_size()
    say = tqdm.write if rank == 0 else lambda line: None
    tokens, vocabulary = encode(text)
    torch.manual_seed(0)
    model = wrap(LanguageModel(vocabulary).to(device), args.wrapper, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    clipper = distclip.Clipper(model, args.rule, history=args.steps, by_rank=True, record=record)
    title = f"{args.wrapper.upper()} on {world} ranks ({dist.get_backend()})"
    say(f"{title}, {len(text):,} characters\n{clipper.describe()}")

    generator, log = torch.Generator().manual_seed(rank), []
    bad_step, bad_rank = 3 * (args.steps - 1) // 4, world - 1
    progress = tqdm(range(args.steps), disable=rank != 0, mininterval=0.1 if sys.stderr.isatty() else 5)
    for step in progress:
        windows = sample(tokens, 16, CONTEXT + 1, generator)
        if (step, rank) == (bad_step, bad_rank):  # A corrupt document: the rarest character, over and over.
            windows.fill_(tokens.bincount().argmin())
        optimizer.zero_grad()
        loss = model(windows.to(device))
        loss.backward()
        if step == 0:
            say(str(distclip.audit(model)))
            reference = gathered_norm(model)

        report = clipper.step(optimizer).as_dict()

        if step == 0:
            error = abs(report["total_norm"] - reference) / (reference or 1)
            say(f"First norm: {report['total_norm']:.7f}; gathered in float64: {reference:.7f} (off by {error:.0e})")
            if not error <= 1e-5:
                sys.exit("The norm disagrees with its reference.")
        dist.all_reduce(loss := loss.detach() / world)
        after = distclip.total_grad_norm(model).item()
        log.append((loss.item(), report["total_norm"], math.nan if report["skipped"] else after, report["clipped"]))
        progress.set_postfix(loss=f"{loss.item():.3f}", norm=f"{report['total_norm']:.3f}", refresh=False)

    if rank == 0:
        losses, before, after, clipped = zip(*log, strict=True)
        counts = f"clipped {sum(clipped)} and skipped {int(clipper.skipped_steps)} of {args.steps} steps"
        say(f"Loss {losses[0]:.3f} -> {losses[-1]:.3f}; {counts}.")
        plot(losses, before, after, f"{title}\n{args.rule}").savefig(args.plot, dpi=120)
        clipper.history.plot().savefig(picture := args.plot.with_stem(f"{args.plot.stem}-history"), dpi=120)
        say(f"See {args.plot} and {picture}\nThe bad batch went to rank {bad_rank} in step {bad_step:,}.")
    # The ranks have the same norms, so they find the same spike, and all take part in naming its rank.
    for spike in clipper.history.spikes(1):
        say(f"The history's largest spike:\n{clipper.history.explain(spike.step, by_rank=True)}")


def plot(losses: tuple[float, ...], before: tuple[float, ...], after: tuple[float, ...], title: str) -> Figure:
    figure = Figure(figsize=(8, 6), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    top.plot(losses, linewidth=1)
    top.set_title(title, fontsize=10)
    top.set_ylabel("loss (nats per character)")
    bottom.plot(before, linewidth=1, color="tab:red", label="before clipping")
    bottom.plot(after, linewidth=1, color="tab:green", label="after clipping")
    bottom.set(xlabel="step", ylabel="gradient norm", yscale="log")
    bottom.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    bottom.yaxis.set_major_formatter("{x:g}")
    bottom.yaxis.set_minor_formatter("")
    bottom.legend()
    return figure


def main() -> None:
    args, text = parse()
    if "LOCAL_RANK" not in os.environ:  # Started by hand. The arguments are sound, so start again under torchrun.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        os.execv(sys.executable, [sys.executable, *torchrun_command(args.ranks), "--", *sys.argv])
    with joined() as device:
        train(args, text, device, record := new_record_folder(args.plot))
    if os.environ["RANK"] == "0":
        time.sleep(1)  # The other ranks' last steps are in their files within a second.
        print(f"\n$ distclip report {record}")
        sys.argv = ["distclip", "report", str(record)]
        runpy.run_module("distclip", run_name="__main__")


if __name__ == "__main__":
    main()
