"""Optimizers as users hold them, and a layer whose steps can be worked out in the head."""

import math
from collections import OrderedDict

import torch
from torch import nn

ONES, NANS = torch.ones(1, 4), torch.full((1, 4), math.nan)


def zero_layer(**options):
    """On ONES its gradient is four ones, of norm 2. A step of its optimizer subtracts the gradient."""
    layer = nn.Linear(4, 1, bias=False)
    nn.init.zeros_(layer.weight)
    return layer, torch.optim.SGD(layer.parameters(), lr=1, **options)


def weight(layer):
    (value,) = set(layer.weight.flatten().tolist())
    return round(value, 5)


class Hookless(torch.optim.Optimizer):
    """It never runs `Optimizer.__init__`, so torch fires no step hook, and it shows the inner one's attributes."""

    def __init__(self, inner):
        self.inner, self.calls = inner, 0
        self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = OrderedDict(), OrderedDict()

    def __getattr__(self, name):
        return getattr(vars(self)["inner"], name)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)

    def step(self, closure=None):
        self.calls += 1
        return self.inner.step(closure)


class Masters(torch.optim.Optimizer):
    """It lists copies of the weights, reads the model's gradients by itself, and ignores its closure."""

    def __init__(self, params):
        self.originals = list(params)
        super().__init__([param.detach().clone() for param in self.originals], {})

    @torch.no_grad()
    def step(self, closure=None):
        for param, master in zip(self.originals, self.param_groups[0]["params"], strict=True):
            param.copy_(master.sub_(param.grad))


def fail_once(optimizer, error=torch.OutOfMemoryError):
    """Returns the hook, for a step that may never be called."""

    def fail(*_):
        hook.remove()
        raise error

    hook = optimizer.register_step_pre_hook(fail)
    return hook


def in_accelerate(optimizers, scaler, **options):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, **options)
    accelerator.scaler = scaler  # accelerate makes one only for GPUs.
    return [accelerator.prepare(optimizer) for optimizer in optimizers], accelerator


def in_fabric(optimizers, scaler, **options):
    from lightning.fabric import Fabric
    from lightning.fabric.plugins import MixedPrecision

    plugins = None if scaler is None else MixedPrecision("16-mixed", "cpu", scaler)
    fabric = Fabric(accelerator="cpu", devices=1, plugins=plugins, **options)
    return [fabric.setup_optimizers(optimizer) for optimizer in optimizers], fabric
