"""Marks that skip a test where it cannot run."""

import pytest
import torch

needs_gpu = pytest.mark.gpu  # conftest.py skips these where there is none.


def torch_at_least(version, why):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"needs torch {version}; before that, {why}")


gloo_pipelines = torch_at_least("2.10", "its pipelines send an int64 into a float32 buffer, which aborts Gloo")


compiles = torch_at_least("2.13", "its compiler cannot trace a clipping call")
