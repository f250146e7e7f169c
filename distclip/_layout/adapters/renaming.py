"""These adapters are for wrappers that change nothing but names."""

from __future__ import annotations

from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper

from distclip._layout.adapters.adapter import Adapter


class ActivationCheckpointing(Adapter):
    wrappers = (ActivationWrapper,)
    child = "_checkpoint_wrapped_module"


class Compiled(Adapter):
    wrappers = (nn.Module,)  # To name its class would import the compiler.
    child = "_orig_mod"
