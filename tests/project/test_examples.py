"""The examples and launch scripts, run as a user would."""

import contextlib
import csv
import io
import json
import os
import re
import sys
import warnings

import pytest
import torch.distributed as dist

import distclip
from corpus import read_text
from distclip._cli.main import main
from marks import gloo_pipelines
from ranks import ROOT, command, finish, free_port, run, start, torchrun

pytestmark = pytest.mark.long
TEXT = "“Déjà vu,” she said — for €5.\nA second line.\n" * 3


def assert_trained(output, plot):
    first, last = map(float, re.search(r"Loss ([\d.]+) -> ([\d.]+)", output).groups())
    assert last < first and "gathered in float64" in output
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("wrapper", "flag", "choice", "rule"),
    [("fsdp2", "--rule", "chain(skipspikes, adagc)", "AdaGC(ratio"), ("fsdp1", "--clip", "agc", "with AGC(clip")],
)
def test_the_demo_trains(wrapper, flag, choice, rule, tmp_path):
    (text := tmp_path / "my text.txt").write_text(TEXT, encoding="utf-16")
    flags = ["--wrapper", wrapper, flag, choice, "--steps", 6, "--text", text, "--plot", plot := tmp_path / "run.png"]
    output = command(sys.executable, "examples/demo.py", *flags)
    assert f"{wrapper.upper()} on 2 ranks (gloo), {len(TEXT)} characters" in output
    assert_trained(output, plot)
    assert "distclip audit: ok" in output and "kernels: cpu" in output and rule in output
    assert re.search(
        r"\$ distclip report .*^Steps 0 to 5 of \w+ \(30 parameters\) on 2 ranks", output, re.MULTILINE | re.DOTALL
    )
    assert (tmp_path / "run-history.png").read_bytes().startswith(b"\x89PNG")


def test_the_demo_skips_its_bad_batch_once_the_rule_has_learned(tmp_path):
    flags = ["--clip", "skipspikes", "--wrapper", "ddp", "--steps", 88, "--plot", tmp_path / "run.png"]
    output = command(sys.executable, "examples/demo.py", *flags)
    assert "skipped 1 of 88 steps" in output and re.search(r"Step 65: norm .* skipped it", output)
    assert re.search(r"distclip report .* Spikes: Step 65: norm .* from rank 1\.", " ".join(output.split()))


@pytest.mark.skipif(sys.platform != "linux", reason="Triton exists for Linux only")
def test_the_demo_passes_its_check_through_the_triton_kernels(tmp_path):
    flags = ["--steps", 3, "--plot", tmp_path / "run.png"]
    output = command(sys.executable, "examples/demo.py", *flags, TRITON_INTERPRET="1", DISTCLIP_KERNELS="triton")
    assert "kernels: triton (in its interpreter)\n" in output and "clipped 3 and skipped 0" in output
    assert float(re.search(r"gathered in float64: .* \(off by (.+)\)", output)[1]) <= 1e-5


@pytest.mark.parametrize(
    ("kernels", "has_triton", "installs"), [("triton", False, True), ("triton", True, False), ("auto", False, False)]
)
def test_the_demos_script_installs_triton_only_if_it_is_wanted_and_missing(kernels, has_triton, installs, tmp_path):
    """The environment's pip and python are stand-ins that print their arguments."""
    (tmp_path / "bin").mkdir()
    for name, script in {
        "pip": 'echo pip "$@"',
        "python": f'[ "$1" != -c ] || exit {int(not has_triton)}; echo "$@"',
    }.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    variables = {"DISTCLIP_VENV": str(tmp_path), "DISTCLIP_INSTALL": "1", "DISTCLIP_KERNELS": kernels}
    output = command("launch/demo.sh", "--steps", 3, **variables)
    assert bool(re.search(r"^pip install .* triton$", output, re.MULTILINE)) == installs
    assert output.endswith("examples/demo.py --steps 3\n")


def test_the_demo_refuses_a_missing_file_in_one_line():
    output = command(sys.executable, "examples/demo.py", "--text", "nowhere.txt", status=1)
    assert output == "Cannot read nowhere.txt: No such file or directory.\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_is_read_as_editors_save_it(encoding, newline, tmp_path):
    (path := tmp_path / "text").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(path) == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "too short"), (b"Hi\n", "too short"), (b"\x89PNG\0\0\0", "not text"), (bytes(100), "not text")],
)
def test_unusable_text_is_refused(data, message, tmp_path):
    (path := tmp_path / "text").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_text(path, at_least=65)


def test_two_nodes_train_through_the_slurm_script_and_the_multinode_recipe(tmp_path):
    """Stand-ins for scontrol and srun start one real torchrun agent for each node, on loopback."""
    stand_ins = {
        "scontrol": "echo 127.0.0.1; echo 127.0.0.1",
        "srun": 'while [ "${1#--}" != "$1" ]; do echo "srun got $1"; shift; done\n'
        'SLURM_NODEID=1 "$@" & SLURM_NODEID=0 "$@" && wait $!',
    }
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_NODELIST": "n[0-1]", "SLURM_JOB_NUM_NODES": "2", "SLURM_SUBMIT_DIR": str(ROOT)}
    flags = ["--wrapper", "hsdp", "--clip", "autoclip", "--steps", 6, "--plot", plot := tmp_path / "run.png"]
    submit = ["bash", "-c", 'PATH=$0:$PATH exec "$@"', tmp_path, "launch/slurm.sbatch", "examples/demo.py", *flags]
    output = finish(start(*submit, **slurm, SLURM_CPUS_PER_TASK="7", NPROC_PER_NODE="2", MASTER_PORT=free_port()))
    assert "HSDP on 4 ranks" in output and "srun got --cpus-per-task=7\n" in output
    assert_trained(output, plot)


def _as_a_script(example, port, record, folder=ROOT / "examples"):
    """Watch an example with torchrun's variables, in a rank that has imported torch already."""
    dist.barrier()  # A slower rank may still be connecting.
    dist.destroy_process_group()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, CUDA_VISIBLE_DEVICES="")
    if example != "pipeline_fsdp2":
        warnings.filterwarnings("error", "FSDP2-wrapped module .* returned a view tensor")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(["run", "--record", str(record), str(folder / f"{example}.py")])
    return output.getvalue()


def verdict(record, capsys):
    """Or the kinds of the findings."""
    main(["report", str(record), "--json"])
    found = json.loads(capsys.readouterr().out)
    return [each["kind"] for each in found["findings"]] or found["verdict"]


def test_the_loop_with_a_mistake_is_found_out_and_verified_after_the_readmes_cure(tmp_path, capsys):
    run(2, _as_a_script, "wrong_clipping", free_port(), tmp_path)
    assert verdict(tmp_path, capsys) == ["wrong_norm"]
    assert [spike.step for spike in distclip.read_records(tmp_path)[0].spikes(1)] == [70]
    number, cure = re.search(r"Make line (\d+) `(.*?)`", (ROOT / "README.md").read_text("utf-8")).groups()
    lines = (ROOT / "examples" / "wrong_clipping.py").read_text("utf-8").splitlines()
    lines[int(number) - 1] = " " * 8 + cure
    (tmp_path / "cured.py").write_text("\n".join(lines), "utf-8")
    run(2, _as_a_script, "cured", free_port(), tmp_path, tmp_path)
    assert verdict(tmp_path, capsys) == "verified"


@pytest.mark.parametrize("example", [pytest.param("pipeline_fsdp2", marks=gloo_pipelines), "fsdp2_tensor_parallel"])
def test_parallel_examples_match_one_process(example, tmp_path, capsys):
    output = "".join(run(4, _as_a_script, example, free_port(), tmp_path))
    assert "on 4 ranks end with the weights of one process" in output and verdict(tmp_path, capsys) == "verified"


def test_an_agent_with_three_optimizers_on_one_scaler_matches_one_process(tmp_path, capsys):
    output = "".join(run(2, _as_a_script, "dreamer", free_port(), tmp_path))
    assert verdict(tmp_path, capsys) == "verified"
    assert "on 2 ranks end with the weights of one process, and its scale of 32768" in output
    counts = re.findall(r"(.+): clipped [1-9]\d*, skipped (\d+)", output)
    assert counts == [("world model", "0"), ("actor", "0"), ("critic", "1")]


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("tiny")
    tokenizer = Tokenizer(
        models.BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"vocab_size": 256, "n_positions": 64, "n_embd": 16, "n_layer": 1, "n_head": 2}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)
    return folder


def watched(example, record):
    return "-m", "distclip", "run", "--record", record, f"examples/{example}.py"


def test_the_accelerate_example(tiny_model, tmp_path, capsys):
    flags = ["--model", tiny_model, "--steps", 5, "--output", tmp_path]
    script = watched("accelerate_finetune", tmp_path / "record")
    output = command("launch/accelerate_cpu.sh", *script, *flags, MASTER_PORT=free_port())
    assert "step 5 on 2 ranks" in output and (tmp_path / "custom_checkpoint_0.pkl").exists()
    assert verdict(tmp_path / "record", capsys) == "verified"


def test_the_trainer_example(tiny_model, tmp_path, capsys):
    flags = ["--model", tiny_model, "--steps", 15, "--output", tmp_path]  # Its rule has no limit in the first 10.
    assert "clip/total_norm" in torchrun(2, *watched("trainer_finetune", tmp_path / "record"), *flags)
    assert (tmp_path / "checkpoint-15" / "distclip_state.pt").exists()
    assert verdict(tmp_path / "record", capsys) == "verified"


def test_the_lightning_example(tmp_path, capsys):
    command(sys.executable, *watched("lightning_train", tmp_path / "record"), "--steps", 10, "--output", tmp_path)
    rows = list(csv.DictReader(next(tmp_path.rglob("metrics.csv")).read_text().splitlines()))
    assert len(rows) == 2 and all(float(row["grad_norm"]) > 0 for row in rows)
    assert verdict(tmp_path / "record", capsys) == "verified"


def test_the_comparison_of_rules(tmp_path):
    output = command(
        sys.executable, "examples/compare_rules.py", "--steps", 21, "--plot", plot := tmp_path / "rules.png"
    )
    assert len(re.findall(r"held-out loss \d", output)) == 6 and "SkipSpikes()" in output and plot.exists()


def test_the_comparison_of_stepping_in_the_backward_pass():
    output = command(sys.executable, "examples/step_in_backward.py", "--steps", 30, "--seeds", 1)
    assert len(re.findall(r"held-out loss \d", output)) == 4 and int(re.search(r"in (\d+) buckets", output)[1]) >= 10
