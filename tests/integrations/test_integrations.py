"""What the integrations need around them. The examples' tests start each framework by its real launcher."""

import sys

import pytest

from ranks import ROOT, command

pytestmark = pytest.mark.slow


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
