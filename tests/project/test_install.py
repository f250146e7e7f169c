"""The package works when installed from a wheel or from git."""

import shutil
import sys

import pytest

from ranks import ROOT, command, free_port, torchrun

pytestmark = pytest.mark.long
INSTALLED = """
import importlib.metadata, pathlib, sys, time, torch, torch.distributed as dist, distclip
from torch.distributed.fsdp import fully_shard

assert distclip.__file__.startswith(sys.argv[1]) and pathlib.Path(distclip.__file__).with_name("py.typed").exists()
assert importlib.metadata.version("distclip") == distclip.__version__
assert not sys.modules.keys() & {"accelerate", "transformers", "lightning", "pytorch_lightning", "triton", "matplotlib"}
dist.init_process_group("gloo")
model = fully_shard(torch.nn.Linear(3, 4), mesh=dist.init_device_mesh("cpu", (2,)))
model(torch.ones(3)).sum().backward()
print(f"norms {distclip.clip_grad_norm_(model, 2):.4f} {distclip.total_grad_norm(model):.4f}")
torch.optim.SGD(model.parameters()).step()
dist.destroy_process_group()
time.sleep(0.2)  # as in job.leave
"""
SPAWNING = """
import os, runpy, torch


def train(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    runpy.run_path("train.py")


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2)
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_clips_fsdp2_and_verifies_that(source, tmp_path):
    repository, site = tmp_path / "repository", tmp_path / "site"
    shutil.copytree(ROOT / "distclip", repository / "distclip", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, repository)
    pip, offline = [sys.executable, "-m", "pip"], ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        command(*pip, "wheel", *offline, repository, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        for words in (["init"], ["add", "."], ["commit", "-m", "Add the package"]):
            command("git", *author, *words, cwd=repository)
        package = f"git+{repository.as_uri()}"
    command(*pip, "install", *offline, "--target", site, package, cwd=tmp_path)
    (tmp_path / "train.py").write_text(INSTALLED)
    (tmp_path / "spawning.py").write_text(SPAWNING)
    outside = {"cwd": tmp_path, "PYTHONPATH": str(site)}
    program = site / "bin" / "distclip"
    if source == "wheel":
        output = command(program, "run", "spawning.py", site, MASTER_PORT=free_port(), **outside)
    else:
        output = torchrun(2, "-m", "distclip", "run", "train.py", site, **outside)
    assert output.count("norms 4.0000 2.0000") == 2
    report = command(program, "report", **outside)
    assert report.startswith("verified: ") and "on 2 ranks" in report and "median 4," in report
    torchrun(2, "-m", "distclip", "run", "--record", "again", "train.py", site, **outside)
    assert command(program, "compare", "distclip-record", "again", **outside).startswith("same: ")
