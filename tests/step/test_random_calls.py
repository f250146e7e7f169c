"""Random calls on two models and one scaler give the true gradients and weights. Only a mixed gradient may raise."""

import collections
import random
import warnings

import pytest
import torch
from torch import nn
from torch.amp import GradScaler
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from distclip import Clipper, Norm
from models import fsdp1, mesh
from oracle import local
from ranks import on_ranks

CALLS = ["backward"] * 5 + ["clip"] * 2 + ["clip without optimizer", "clip by a new Clipper", "step", "step"]
CALLS += ["scaler.step", "edit", "zero", "zero in place", "autograd.grad", "forward"]
WRAPPERS = {
    "ddp": lambda layer: DistributedDataParallel(layer, gradient_as_bucket_view=True),
    "fsdp1": lambda layer: fsdp1(layer, nested=False),
    "fsdp1_orig_params": lambda layer: fsdp1(layer, nested=False, use_orig_params=True),
    "fsdp2": lambda layer: fully_shard(layer, mesh=mesh(dp=2)),
}


class Part:
    """A model of four weights, each with a gradient of 1 in a pass, beside what they would be without a scaler."""

    def __init__(self, scaler, wrap):
        layer = nn.Linear(1, 4, bias=False)
        nn.init.zeros_(layer.weight)
        self.scaler, self.model, self.is_plain = scaler, wrap(layer) if wrap else layer, wrap is None
        self.params = list(self.model.parameters())
        self.optimizer, self.clipper = torch.optim.SGD(self.params, 1), Clipper(self.model, Norm(1e9))
        self.grad = self.weight = 0.0
        self.is_unscaled = self.is_mixed = self.is_left_out = False

    def may(self, call):
        if call == "backward":
            return not self.is_left_out
        return self.is_plain if call == "autograd.grad" else call == "forward" or self.grad != 0

    def do(self, call):
        if call == "backward":
            self.scaler.scale(self.model(torch.ones(1)).sum()).backward()
            self.grad, self.is_mixed = self.grad + 1, self.is_unscaled
        elif call == "autograd.grad":
            torch.autograd.grad(self.model(torch.ones(1)).sum(), self.params)
        elif call == "forward":
            with torch.no_grad():
                self.model(torch.ones(1))
        elif call == "edit":
            self.params[0].grad.mul_(0.5)
            # After an update, a pass onto an edited gradient looks like one onto a zeroed one.
            self.grad, self.is_left_out = self.grad / 2, self.is_unscaled
        elif "zero" in call:
            self.optimizer.zero_grad(set_to_none=call == "zero")
            self.grad, self.is_unscaled, self.is_mixed, self.is_left_out = 0.0, False, False, False
        elif self.is_mixed:
            before = local(self.params[0].grad).clone()
            with pytest.raises(RuntimeError, match="unscaled already"):
                self.use(call)
            assert torch.equal(local(self.params[0].grad), before)
            return "refused"
        else:
            self.use(call)
            return "used"

    def use(self, call):
        if "clip" in call:
            clipper = Clipper(self.model, Norm(1e9)) if "new" in call else self.clipper
            report = clipper.clip(() if "without" in call else self.optimizer, self.scaler)
            assert report.total_norm.item() == pytest.approx(2 * self.grad)
            self.is_unscaled = True
            return
        if call == "step":
            self.clipper.step(self.optimizer, self.scaler)
        else:
            self.scaler.step(self.optimizer), self.scaler.update()
        self.weight -= self.grad
        assert local(self.params[0]).flatten().tolist() == pytest.approx([self.weight] * local(self.params[0]).numel())
        self.do(random.choice(["zero", "zero in place"]))


def run_sequences(seeds, wrap=None):
    outcomes = collections.Counter()
    for seed in seeds:
        random.seed(seed)
        scaler = GradScaler("cpu", init_scale=1024)
        parts, calls = {name: Part(scaler, wrap) for name in "ab"}, []
        while len(calls) < 24:
            name, call = random.choice("aab"), random.choice(CALLS)
            if parts[name].may(call):
                calls.append(f"{name}: {call}")
                try:
                    outcomes[parts[name].do(call)] += 1
                except BaseException as error:
                    raise AssertionError(f"seed {seed}: {'; '.join(calls)}") from error
    assert outcomes["used"] > 3 * len(seeds) and outcomes["refused"] > len(seeds) / 2


def test_random_calls_in_one_process():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run_sequences(range(100))


@pytest.mark.parametrize("wrapper", WRAPPERS)
@on_ranks(2)
def test_random_calls_under_a_wrapper(wrapper):
    run_sequences(range(12), WRAPPERS[wrapper])
