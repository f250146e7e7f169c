import pytest
import torch

pytest.register_assert_rewrite("oracle", "layouts", "models")
torch.set_num_threads(1)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=needs_gpu)])
def backend(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def torch_at_least(version, why):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"needs torch {version}; before that, {why}")
