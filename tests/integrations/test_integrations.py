"""What the integrations need around them. The examples' tests start each framework by its real launcher."""

import importlib
import os
import re
import sys

import pytest
from cases import needs_fsdp2_plugin

from distclip.integrations._releases import RANGES, requirement
from ranks import ROOT, command, run

pytestmark = pytest.mark.slow


def _launched_with(config):
    """What `accelerate launch` makes of a config, up to the plugin that a rank would build."""
    from accelerate import FullyShardedDataParallelPlugin
    from accelerate.commands.launch import _validate_launch_command, launch_command_parser
    from accelerate.utils import prepare_multi_gpu_env

    words = ["--config_file", str(config), "--main_process_port", "0", "script.py"]
    args = _validate_launch_command(launch_command_parser().parse_args(words))[0]
    if not args.use_fsdp:
        return args.multi_gpu
    os.environ.update(prepare_multi_gpu_env(args), FSDP_SYNC_MODULE_STATES="false")  # That one needs a GPU.
    plugin = FullyShardedDataParallelPlugin()
    return plugin.reshard_after_forward if getattr(plugin, "fsdp_version", 1) == 2 else plugin.sharding_strategy.name


@pytest.mark.preload("accelerate.commands.launch")
@pytest.mark.parametrize(
    ("name", "edit", "expected"),
    [
        ("ddp", ("", ""), True),
        ("fsdp1", (": FULL_SHARD", ": HYBRID_SHARD"), "HYBRID_SHARD"),
        pytest.param("fsdp2", ("forward: true", "forward: false"), False, marks=needs_fsdp2_plugin),
    ],
)
def test_accelerate_obeys_the_gpu_configs(name, edit, expected, tmp_path):
    text = (ROOT / "launch" / "accelerate" / f"{name}.yaml").read_text("utf-8")
    (config := tmp_path / "config.yaml").write_text(text.replace(*edit))
    assert run(1, _launched_with, config) == [expected]


def oldest_pins():
    pins = re.findall(r"^([\w-]+)==([\d.]+)", (ROOT / "launch" / "oldest-frameworks.txt").read_text("utf-8"), re.M)
    return {name.replace("-", "_"): version for name, version in pins}


@pytest.mark.parametrize("package", RANGES)
def test_the_extras_and_the_oldest_tested_releases_state_the_supported_range(package):
    assert f'"{requirement(package).replace("_", "-")}"' in (ROOT / "pyproject.toml").read_text("utf-8")
    assert requirement(package).startswith(f"{package}>={oldest_pins()[package].rpartition('.')[0]},")


def _versions():
    return {package: importlib.import_module(package).__version__ for package in RANGES}


@pytest.mark.skipif("DISTCLIP_TEST_OLDEST" not in os.environ, reason="launch/oldest.sh runs this")
def test_the_oldest_frameworks_reach_the_ranks():
    assert run(1, _versions)[0].items() <= oldest_pins().items()


@pytest.mark.long
def test_frameworks_are_optional():
    program = """
import sys, distclip, distclip.integrations
names = ["accelerate", "transformers", "lightning"]
assert not sys.modules.keys() & [*names, "pytorch_lightning"]
sys.modules.update(dict.fromkeys([*names, "pytorch_lightning"]))
for name in names:
    try:
        getattr(distclip.integrations, name)
    except ImportError as error:
        print(error)
"""
    output = command(sys.executable, "-c", program)
    assert all(f"`pip install {name}`" in output for name in ("accelerate", "transformers", "lightning"))
