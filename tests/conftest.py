import pytest
import torch

from marks import needs_gpu

pytest.register_assert_rewrite("oracle", "layouts", "models", "rule_oracles", "steps")
torch.set_num_threads(1)


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=needs_gpu)])
def backend(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
