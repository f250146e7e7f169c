import gc
import os

import pytest
import torch

import ranks

pytest.register_assert_rewrite("oracle", "layouts", "models", "rule_oracles", "steps")
torch.set_num_threads(1)
if not torch.cuda.is_available():  # Triton reads this once, when it is imported, and torch's compiler imports it.
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(params=["gloo", "nccl"])
def backend(request):
    return request.param


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def fresh_compiler():
    """Dynamo remembers the frames that it gave up on, and would skip them in a later test of the same process."""
    torch.compiler.reset()


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if str(params.get("device")) == "cuda" or params.get("backend") == "nccl":
            item.add_marker("gpu")
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"))
        elif not item.get_closest_marker("slow") and not item.get_closest_marker("long"):
            item.add_marker("quick")


def pytest_collection_finish(session):
    gc.freeze()  # Otherwise each full collection walks all of torch and the frameworks.
    if not torch.cuda.is_available():  # An import that asks for CUDA would spoil it for all forked ranks.
        ranks.preload(
            *sorted({name for item in session.items for m in item.iter_markers("preload") for name in m.args})
        )


def pytest_addoption(parser):
    parser.addoption("--failures", metavar="FILE", help="append each failure to this file as it happens")


class FailureLog:
    """Keeps what went wrong in a run that is cut off before pytest's summary."""

    def __init__(self, path):
        self.path = path

    def pytest_runtest_logreport(self, report):
        if report.failed:
            with open(self.path, "a", encoding="utf-8") as file:
                file.write(f"FAILED {report.nodeid}\n{report.longreprtext}\n\n")

    pytest_collectreport = pytest_runtest_logreport


def pytest_configure(config):
    if config.getoption("failures") and not hasattr(config, "workerinput"):  # Workers report to the main process.
        config.pluginmanager.register(FailureLog(config.getoption("failures")))
