"""Train with 2% bad batches, clipped in four ways and from three seeds: python examples/step_in_backward.py"""

import argparse
import random
import statistics

import torch
from torch import Tensor, nn

import distclip
from corpus import encode, read_text, sample
from language_model import CONTEXT, LanguageModel

EXACT, IN_BACKWARD, EACH, NONE = "Exact clipping", "backward_and_step", "Each tensor to the limit", "No clipping"
FAULTS = ["repeated", "loud"]
LIMIT, BAD_SHARE, WINDOWS = 1.0, 0.02, 8
BUCKET_MB = 0.01  # The whole model has half a MiB.


def bad_loss(model: nn.Module, windows: Tensor, fault: str, token: int) -> Tensor:
    if fault == "repeated":  # A corrupt document: one character, over and over.
        return model(torch.full_like(windows, token))
    return 100 * model(windows)


def train(way: str, seed: int, args: argparse.Namespace) -> tuple[float, float]:
    """The held-out loss, and the optimizer's calls in a step. Every way gets the same weights, data and faults."""
    tokens, vocabulary = encode(read_text())
    training, held_out = tokens.tensor_split([len(tokens) * 9 // 10])
    held_out = sample(held_out, 256, CONTEXT + 1, torch.Generator().manual_seed(0))
    torch.manual_seed(seed)
    model = LanguageModel(vocabulary, width=64)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, fused=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    clipper = distclip.Clipper(model, distclip.Norm(LIMIT))
    calls: list[None] = []
    optimizer.register_step_post_hook(lambda *_: calls.append(None))

    generator, chance = torch.Generator().manual_seed(seed), random.Random(seed)
    bad_steps = set(chance.sample(range(args.steps), round(BAD_SHARE * args.steps)))
    for step in range(args.steps):
        windows = sample(training, WINDOWS, CONTEXT + 1, generator)
        if step in bad_steps:
            loss = bad_loss(model, windows, chance.choice(args.faults), chance.randrange(vocabulary))
        else:
            loss = model(windows)
        if way == IN_BACKWARD:
            clipper.backward_and_step(loss, optimizer, bucket_cap_mb=BUCKET_MB)
        else:
            loss.backward()
            if way == EXACT:
                nn.utils.clip_grad_norm_(model.parameters(), LIMIT)
            elif way == EACH:
                for param in model.parameters():
                    nn.utils.clip_grad_norm_(param, LIMIT)
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()
    with torch.no_grad():
        return model(held_out).item(), len(calls) / args.steps


def main(args: argparse.Namespace) -> None:
    means = {}
    for way in (EXACT, IN_BACKWARD, EACH, NONE):
        losses, calls = zip(*(train(way, seed, args) for seed in range(args.seeds)), strict=True)
        means[way] = statistics.mean(losses)
        line = f"{way:25} held-out loss {means[way]:.3f} ({', '.join(f'{loss:.3f}' for loss in losses)})"
        line += "" if way == EXACT else f", {means[way] - means[EXACT]:+.3f} over exact clipping"
        print(line + (f", in {min(calls):.0f} buckets" if way == IN_BACKWARD else ""), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS, help="a bad batch has one of these")
    args = parser.parse_args()
    if min(args.steps, args.seeds) < 1:
        parser.error("--steps and --seeds must be 1 or more")
    main(args)
