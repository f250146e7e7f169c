"""A small language model, and what stepping in buckets must do to it, worked out in Python's own floats."""

import math

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import distclip
from oracle import norm_of, whole

LIMIT = 0.5
SMALL_BUCKETS = 500 / 2**20  # Most hold two or three tensors of a `Net`.


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 12), nn.Linear(12, 6)
        self.reentrant = None

    def forward(self, x):
        return self.inner(x) if self.reentrant is None else checkpoint(self.inner, x, use_reentrant=self.reentrant)

    def inner(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    """Its head is tied, one layer is unused and one is frozen. It runs the blocks that `route` lists."""

    def __init__(self, reentrant=None, route=(0, 1, 2)):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.head, self.unused = nn.Embedding(7, 6), nn.Linear(6, 7), nn.Linear(2, 2)
        self.head.weight = self.tokens.weight
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.blocks[1].norm.requires_grad_(False)
        self.route = route
        for block in self.blocks:
            block.reentrant = reentrant

    def forward(self, tokens):
        x = self.tokens(tokens)
        for index in self.route:
            x = self.blocks[index](x)
        return nn.functional.cross_entropy(self.head(x).float(), tokens.roll(1))


def tokens(step, replica=0):
    return torch.randint(7, (8,), generator=torch.Generator().manual_seed(100 * step + replica))


def weights(model):
    return [whole(param.detach()).clone() for param in model.parameters()]


def note_buckets(optimizer, params):
    """A list that gets, for each call of the optimizer, the positions of the parameters that have a gradient."""
    buckets = []
    optimizer.register_step_pre_hook(
        lambda *_: buckets.append([index for index, param in enumerate(params) if param.grad is not None])
    )
    return buckets


class Budget:
    def __init__(self, params):
        sizes = [param.numel() * param.requires_grad for param in params]
        self.by_size = [size / sum(sizes) for size in sizes]
        self.shares = self.by_size
        self.steps = 0

    def factors(self, squares, buckets, limit):
        factors = {}
        left, so_far, usual = limit**2, 0.0, 0.0
        for bucket in buckets:
            square = sum(squares[index] for index in bucket)
            so_far += square
            usual += sum(max(self.shares[index], self.by_size[index] / 100) for index in bucket)
            rest = 0 if bucket is buckets[-1] else so_far * max(1 - usual, 0) / usual
            factor = min(1, math.sqrt(left / (square + rest))) if square else 1
            left = max(left - factor**2 * square, 0)
            factors |= dict.fromkeys(bucket, factor)
        self.steps += 1
        rate = max(0.1, 1 / self.steps)
        self.shares = [(1 - rate) * old + rate * new / so_far for old, new in zip(self.shares, squares, strict=True)]
        return factors


def assert_budgeted(model, twin, *, replica=0, replicas=1, steps=3, passes=1, call=None, before=None, **options):
    """Step `model` in buckets, and its plain `twin` by the oracle. Returns the last step's buckets."""
    params, twins = list(model.parameters()), list(twin.parameters())
    optimizer = torch.optim.SGD(params, 1, foreach=False)
    clipper = distclip.Clipper(model, distclip.Norm(LIMIT), **options)
    buckets, budget, call = note_buckets(optimizer, params), Budget(twins), model if call is None else call
    for step in range(steps):
        buckets.clear()
        for earlier in range(1, passes):
            if before:
                before(False)
            call(tokens(step + 50 * earlier, replica)).backward()
        if before:
            before(True)
        report = clipper.backward_and_step(call(tokens(step, replica)), optimizer, bucket_cap_mb=SMALL_BUCKETS)

        twin.zero_grad()
        losses = [twin(tokens(step + 50 * number, each)) for number in range(passes) for each in range(replicas)]
        (sum(losses) / replicas).backward()
        squares = [0.0 if param.grad is None else norm_of([param.grad]) ** 2 for param in twins]
        assert sorted(index for bucket in buckets for index in bucket) == [i for i, s in enumerate(squares) if s]
        assert math.isclose(report.total_norm, math.sqrt(sum(squares)), rel_tol=1e-5)
        assert report.finite and report.clipped and not report.skipped and report.scale is None
        assert all(param.grad is None for param in params)
        factors = budget.factors(squares, buckets, LIMIT)
        with torch.no_grad():
            for index, factor in factors.items():
                twins[index] -= factor * twins[index].grad
        torch.testing.assert_close(weights(model), weights(twin), rtol=1e-4, atol=1e-5)
    return buckets
