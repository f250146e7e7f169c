"""accelerate, transformers and Lightning, each under its real launcher. The checks are in frameworks/."""

import sys

import pytest

from ranks import ROOT, command, free_port, torchrun

SCRIPTS = ROOT / "tests" / "integrations"


def assert_both_passed(output):
    assert "rank 0 passed" in output and "rank 1 passed" in output, output


def test_accelerate(tmp_path):
    script = SCRIPTS / "with_accelerate.py"
    assert_both_passed(command("launch/accelerate_cpu.sh", script, tmp_path, MASTER_PORT=free_port()))


@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_trainers(framework, tmp_path):
    assert_both_passed(torchrun(2, SCRIPTS / f"with_{framework}.py", tmp_path))


@pytest.mark.parametrize(("name", "version"), [("ddp", None), ("fsdp1", 1), ("fsdp2", 2)])
def test_accelerate_reads_the_gpu_configs(name, version):
    from accelerate.commands.config.config_args import load_config_from_file

    config = load_config_from_file(str(ROOT / "launch" / "accelerate" / f"{name}.yaml"))
    assert config.distributed_type == ("FSDP" if version else "MULTI_GPU")
    assert config.fsdp_config.get("fsdp_version") == version


def test_frameworks_are_optional():
    program = """
import sys, distclip, distclip.integrations
names = ["accelerate", "transformers", "lightning"]
assert not sys.modules.keys() & names
sys.modules.update(dict.fromkeys(names))
for name in names:
    try:
        getattr(distclip.integrations, name)
    except ImportError as error:
        print(error)
"""
    output = command(sys.executable, "-c", program)
    assert all(f"`pip install {name}`" in output for name in ("accelerate", "transformers", "lightning"))
