"""Train one model six times, with bad batches mixed in, and plot each rule's run: python examples/compare_rules.py"""

import argparse
import math
from pathlib import Path

import torch
from matplotlib.figure import Figure

import distclip
from corpus import encode, read_text, sample
from language_model import CONTEXT, LanguageModel

RULES = {
    "no clipping": distclip.Norm(None),
    "Norm(1.0)": distclip.Norm(1.0),
    "AGC(0.1)": distclip.AGC(0.1),
    "AutoClip()": distclip.AutoClip(),
    "ZClip()": distclip.ZClip(),
    "SkipSpikes()": distclip.SkipSpikes(),
}
BAD_EVERY, EVALUATE_EVERY = 40, 5

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=400)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", type=Path, default=Path("outputs/rules.png"))
args = parser.parse_args()

tokens, vocabulary = encode(read_text())
training, held_out = tokens.tensor_split([len(tokens) * 9 // 10])
held_out = sample(held_out, 32, CONTEXT + 1, torch.Generator().manual_seed(0))
figure = Figure(figsize=(16, 5.5), layout="constrained")
columns = figure.subplots(2, len(RULES), sharex=True, sharey="row").T

for (name, rule), (top, bottom) in zip(RULES.items(), columns, strict=True):
    torch.manual_seed(args.seed)
    model, generator = LanguageModel(vocabulary, width=64), torch.Generator().manual_seed(args.seed)
    optimizer, clipper = torch.optim.AdamW(model.parameters(), lr=5e-3), distclip.Clipper(model, rule)
    losses, before, after, skipped = {}, {}, {}, []
    for step in range(1, args.steps + 1):
        windows = sample(training, 16, CONTEXT + 1, generator)
        if step % BAD_EVERY == BAD_EVERY // 2:  # A corrupt document: one random character, over and over.
            windows.fill_(int(torch.randint(vocabulary, (), generator=generator)))
        optimizer.zero_grad()
        model(windows).backward()
        report = clipper.step(optimizer)
        before[step] = report.total_norm.item()
        after[step] = math.nan if report.skipped else distclip.total_grad_norm(model).item()
        if report.skipped:
            skipped.append(step)
        if step % EVALUATE_EVERY == 0 or step == args.steps:
            with torch.no_grad():
                losses[step] = model(held_out).item()
    print(f"{name:12} held-out loss {losses[args.steps]:.3f}, skipped steps {skipped or 'none'}")
    top.plot(list(losses), list(losses.values()))
    top.set_title(f"{name}: ends at {losses[args.steps]:.3f}")
    bottom.semilogy(list(before), list(before.values()), color="tab:red", linewidth=0.8, label="before clipping")
    bottom.semilogy(list(after), list(after.values()), color="tab:green", linewidth=0.8, label="after clipping")
    bottom.semilogy(skipped, [before[step] for step in skipped], "kx", label="skipped")
    bottom.set_xlabel("step")

columns[0, 0].set_ylabel("held-out loss")
columns[0, 1].set_ylabel("gradient norm")
figure.legend(*columns[0, 1].get_legend_handles_labels(), loc="outside lower center", ncols=3)
args.plot.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(args.plot, dpi=100)
print(f"See {args.plot}")
